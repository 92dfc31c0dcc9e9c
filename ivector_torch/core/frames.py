"""Ragged batches: packed feature frames, and working on items of similar length together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import round_up, send
from ivector_torch.core.parallel import map_blocks

T = TypeVar("T")


@dataclass(frozen=True)
class Frames:
    values: Tensor  # [frames, D], one utterance after another
    lengths: Tensor  # [B], on the CPU so that planning a batch never waits for the device
    times: Tensor | None = None  # [frames]: the middle of each, in seconds from the start of its recording

    def __post_init__(self) -> None:
        if torch.compiler.is_compiling():
            return
        if self.values.dim() != 2 or int(self.lengths.sum()) != len(self.values):
            raise InputError(
                f"packed frames must be [{int(self.lengths.sum())}, D] to match their lengths, "
                f"not {list(self.values.shape)}"
            )

    @staticmethod
    def pack(utterances: Sequence[Tensor] | Tensor, times: Sequence[Tensor] | None = None) -> "Frames":
        """From one [frames, D] matrix per utterance."""
        lengths = torch.stack([torch.full((), frames.shape[0], device="cpu") for frames in utterances])
        return Frames(torch.cat(list(utterances)), lengths, None if times is None else torch.cat(list(times)))

    @staticmethod
    def concatenate(batches: Sequence["Frames"]) -> "Frames":
        times = [batch.times for batch in batches if batch.times is not None]
        values, lengths = torch.cat([b.values for b in batches]), torch.cat([b.lengths for b in batches])
        return Frames(values, lengths, torch.cat(times) if len(times) == len(batches) else None)

    def unpack(self) -> tuple[Tensor, ...]:
        return self.values.split(self.lengths.tolist()) if len(self) else ()

    def to(self, device: torch.device | str) -> "Frames":
        return self._with(lambda rows: send(rows, torch.device(device)), self.lengths)

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Tensor | slice) -> "Frames":
        """The utterances at some positions."""
        index = index.cpu() if isinstance(index, Tensor) else index
        lengths, ends = self.lengths[index], self.lengths.cumsum(0)[index]
        ranges = [slice(end - length, end) for length, end in zip(lengths.tolist(), ends.tolist(), strict=True)]
        return self._with(lambda rows: torch.cat([rows[:0], *(rows[span] for span in ranges)]), lengths)

    def __add__(self, later: "Frames") -> "Frames":
        """Each utterance, followed by its row of `later`."""
        in_turn = Frames.concatenate([self, later])[torch.arange(2 * len(self), device="cpu").view(2, -1).T.flatten()]
        return Frames(in_turn.values, self.lengths + later.lengths, in_turn.times)

    def delayed(self, seconds: float) -> "Frames":
        return Frames(self.values, self.lengths, None if self.times is None else self.times + seconds)

    def _with(self, change: Callable[[Tensor], Tensor], lengths: Tensor) -> "Frames":
        return Frames(change(self.values), lengths, None if self.times is None else change(self.times))


def similar_lengths(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group positions so that each group, padded to its longest member, holds at most `capacity` (or one member)."""
    groups: list[list[int]] = []
    for position in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[groups[-1][0]] if groups else 0
        if groups and (len(groups[-1]) + 1) * longest <= capacity and 4 * lengths[position] >= 3 * longest:
            groups[-1].append(position)
        else:
            groups.append([position])
    return groups


def map_groups(function: Callable[[list[int]], Iterable[T]], groups: list[list[int]], device: torch.device) -> list[T]:
    """`function` gives a result for each position of a group. They are returned in the order of the positions."""
    results = dict(zip(chain(*groups), chain(*map_blocks(function, groups, device)), strict=True))
    return [results[position] for position in range(len(results))]


def coarse_size(count: int) -> int:
    """The next of two sizes to an octave. cuFFT keeps a plan for each shape, so shapes must be few."""
    return round_up(count, 2 ** max(0, count.bit_length() - 2))
