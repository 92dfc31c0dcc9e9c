"""A ragged batch of feature frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ivector_torch.errors import InputError
from ivector_torch.memory import send


@dataclass(frozen=True)
class Frames:
    values: Tensor  # [frames, D], one utterance after another
    lengths: Tensor  # [B], on the CPU so that planning a batch never waits for the device

    def __post_init__(self) -> None:
        if self.values.dim() != 2 or int(self.lengths.sum()) != len(self.values):
            raise InputError(
                f"packed frames must be [{int(self.lengths.sum())}, D] to match their lengths, "
                f"not {list(self.values.shape)}"
            )

    @staticmethod
    def pack(utterances: Sequence[Tensor]) -> "Frames":
        """From one [frames, D] matrix per utterance."""
        return Frames(torch.cat(list(utterances)), torch.tensor([len(frames) for frames in utterances]))

    @staticmethod
    def concatenate(batches: Sequence["Frames"]) -> "Frames":
        return Frames(torch.cat([b.values for b in batches]), torch.cat([b.lengths for b in batches]))

    def unpack(self) -> tuple[Tensor, ...]:
        return self.values.split(self.lengths.tolist()) if len(self) else ()

    def to(self, device: torch.device | str) -> "Frames":
        return Frames(send(self.values, torch.device(device)), self.lengths)

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Tensor | slice) -> "Frames":
        """The utterances at some positions."""
        index = index.cpu() if isinstance(index, Tensor) else index
        lengths, ends = self.lengths[index], self.lengths.cumsum(0)[index]
        pieces = [self.values[end - length : end] for length, end in zip(lengths.tolist(), ends.tolist(), strict=True)]
        return Frames(torch.cat([self.values[:0], *pieces]), lengths)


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
