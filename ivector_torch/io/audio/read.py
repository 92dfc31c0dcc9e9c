"""Reading the mono samples of a clip, whole or in blocks."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import UnusableAudio
from ivector_torch.io.audio import decoders
from ivector_torch.io.audio.channels import BLOCK_SAMPLES, Parties, choose_channel, find_parties, mute, require_finite
from ivector_torch.io.audio.clips import Clip, open_clip, open_data
from ivector_torch.io.audio.decoders import Measured, PcmFile, open_sound
from ivector_torch.io.audio.encoded import SPOOL, Decoded, Encoded, write_unshared

MAX_HOURS = 6
RATES = range(2000, 768_001)
_END_TOLERANCE = 0.5  # seconds by which a segment may overshoot its recording, as in Kaldi
_PADDING_SECONDS = 1  # more than an encoder adds to a recording
_SHORT_SECONDS = 120  # a recording up to this long that is read whole is not kept


class Header(NamedTuple):
    rate: int
    seconds: float  # of the clip; for compressed audio it may be off by the encoder's padding
    stamp: tuple[int, ...]  # changes with the content
    channels: int = 1


class _Part(NamedTuple):
    """A clip that is ready to be read: a range of the samples of `sound`."""

    clip: Clip
    encoded: Encoded
    sound: PcmFile | Decoded
    start: int
    stop: int

    def blocks(self) -> Iterator[np.ndarray]:
        """[samples, channels] each"""
        starts = range(self.start, self.stop, BLOCK_SAMPLES)
        return (self.sound.read(start, min(start + BLOCK_SAMPLES, self.stop)) for start in starts)

    def parties(self, in_doubt: bool = False) -> Parties:
        return self.encoded.remembered(
            ("parties", self.clip.start, self.clip.end, in_doubt),
            lambda: find_parties(lambda: map(np.transpose, self.blocks()), self.sound.rate, self.clip.name, in_doubt),
        )

    def mono(self, size: int) -> Iterator[Tensor]:
        """The clip's channel, in consecutive blocks of `size` samples."""
        channel = choose_channel(self.parties, self.sound.channels, self.clip.channel, self.clip.name)
        crosstalk = self.parties().get(channel) if self.clip.without_crosstalk and self.sound.channels > 1 else None
        for start in range(self.start, self.stop, size):
            stop = min(start + size, self.stop)
            if self.sound.channels == 1:
                samples = self.sound.read(start, stop)[:, 0]
            else:  # The other channels are never held whole.
                samples = np.empty(stop - start, self.sound.dtype)
                for index, block in enumerate(self._replace(start=start, stop=stop).blocks()):
                    samples[index * BLOCK_SAMPLES : (index + 1) * BLOCK_SAMPLES] = block[:, channel]
            require_finite(samples, self.clip.name)
            yield mute(torch.from_numpy(samples), crosstalk, start - self.start)


def read_header(clip: Clip) -> Header:
    with open_clip(clip) as encoded, open_sound(encoded) as sound:
        start, stop = _bounds(sound, clip, encoded)
        return Header(sound.rate, (stop - start) / sound.rate, encoded.stamp, sound.channels)


def header_if_usable(clip: Clip) -> Header | None:
    """For the readers of lists. An unusable recording is named later, when the audio is surveyed."""
    with suppress(UnusableAudio):
        return read_header(clip)
    return None


def own_channels(clip: Clip) -> list[int]:
    """Those that hold someone's own speech, such as the sides of a call. There is always one."""
    if read_header(clip).channels == 1:
        return [0]
    with open_clip(clip) as encoded, _open_part(encoded, clip, is_read_again=True) as part:
        return list(part.parties())


def read_audio(clip: Clip) -> tuple[Tensor, int]:
    """Mono samples, as int16 or as float32 with full scale at 1, and their rate."""
    with open_clip(clip) as encoded, _open_part(encoded, clip, is_read_again=clip.without_crosstalk) as part:
        return next(part.mono(part.stop - part.start)), part.sound.rate


def read_blocks(clip: Clip, seconds: float) -> Iterator[Tensor]:
    """The samples of `read_audio` in consecutive blocks of round(seconds * rate). The last may be shorter."""
    with open_clip(clip) as encoded, _open_part(encoded, clip, is_read_again=True) as part:
        yield from part.mono(max(1, round(seconds * part.sound.rate)))


def read_encoded(data: bytes | IO[bytes], name: str = "audio") -> tuple[Tensor, int]:
    """All channels [channels, samples] of the content of an audio file, in memory or in a file object."""
    with open_data(data, name) as encoded, _open_part(encoded, Clip(name), is_read_again=False) as part:
        return torch.from_numpy(part.sound.read(part.start, part.stop)).T, part.sound.rate


@contextmanager
def _open_part(encoded: Encoded, clip: Clip, is_read_again: bool) -> Iterator[_Part]:
    with open_sound(encoded) as sound:
        start, stop = _bounds(sound, clip, encoded)  # refuses before anything is decoded
        is_kept = is_read_again or clip.start > 0 or clip.end is not None or sound.length > _SHORT_SECONDS * sound.rate

        def decoded(blocks: Iterator[np.ndarray], which: Hashable = "samples") -> Decoded:
            """`blocks` is not started if they were kept before."""
            if is_kept and encoded.key is not None:
                return encoded.remembered(which, lambda: Decoded(blocks, sound.rate, SPOOL.write))
            return Decoded(blocks, sound.rate, write_unshared)

        if isinstance(sound, Measured):  # Only decoding gives its exact length.
            whole = decoded(decoders.decode(encoded, sound.rate))
            part = _Part(clip, encoded, whole, *_bounds(whole, clip, encoded))
        else:
            part = _Part(clip, encoded, sound, start, stop)
            if sound.format == "OGG":  # Seeking in it is slow, and gives other samples than reading through.
                part = part._replace(sound=decoded(part._replace(start=0, stop=sound.length).blocks()))
            elif sound.format == "FLAC" and is_read_again:
                part = _Part(clip, encoded, decoded(part.blocks(), (start, stop)), 0, stop - start)
        if part.start >= part.stop:
            raise encoded.unusable("holds no samples")
        yield part


def _bounds(sound: PcmFile | Decoded | Measured, clip: Clip, encoded: Encoded) -> tuple[int, int]:
    """The clip's first sample, and the one after its last."""
    rate, length = sound.rate, sound.length
    if rate not in RATES:
        raise encoded.unusable(f"a sample rate of {rate} Hz is outside {RATES[0]} to {RATES[-1]}")
    if max(clip.start, (clip.end or 0) - _END_TOLERANCE) > length / rate:
        raise encoded.unusable(f"the segment runs past the end of the recording at {length / rate:.2f} s")
    start = round(clip.start * rate)
    stop = length if clip.end is None else min(length, round(clip.end * rate))
    if stop - start > (MAX_HOURS * 3600 + _PADDING_SECONDS) * rate:
        raise encoded.unusable(f"longer than the limit of {MAX_HOURS} hours; cut it with segments")
    return start, stop
