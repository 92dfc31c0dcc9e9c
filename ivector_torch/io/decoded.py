"""A compressed recording after decoding, in which any range of samples can be read."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ivector_torch.io.spool import Writer


class _Run(NamedTuple):
    """Consecutive samples with one count of channels, which may change within a recording."""

    start: int  # samples
    byte: int
    channels: int


class Decoded:
    def __init__(self, blocks: Iterable[np.ndarray], rate: int, write: Writer) -> None:
        """The blocks are [samples, channels], all of one type."""
        self.rate, self.length, self.channels = rate, 0, 1
        self.dtype = np.dtype(np.float32)
        self._runs: list[_Run] = []
        self._extent = write(self._chunks(blocks))

    def _chunks(self, blocks: Iterable[np.ndarray]) -> Iterator[bytes]:
        byte = 0
        for block in blocks:
            if not self._runs or self._runs[-1].channels != block.shape[1]:
                self._runs.append(_Run(self.length, byte, block.shape[1]))
            self.dtype, self.channels = block.dtype, max(self.channels, block.shape[1])
            self.length, byte = self.length + len(block), byte + block.nbytes
            yield block.tobytes()

    def read(self, start: int, stop: int) -> np.ndarray:
        """[samples, channels]. A stretch of mono fills every channel."""
        samples = np.zeros((stop - start, self.channels), self.dtype)
        position = start
        while position < stop:
            following = bisect.bisect_right(self._runs, position, key=lambda run: run.start)
            run = self._runs[following - 1]
            run_stop = self._runs[following].start if following < len(self._runs) else self.length
            count, width = min(stop, run_stop, position + 2**20) - position, run.channels * self.dtype.itemsize
            data = self._extent.read(run.byte + (position - run.start) * width, count * width)
            rows = samples[position - start : position - start + count]
            rows[:, : None if run.channels == 1 else run.channels] = np.frombuffer(data, self.dtype).reshape(count, -1)
            position += count
        return samples
