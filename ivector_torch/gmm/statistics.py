"""Baum-Welch statistics."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ivector_torch.errors import InputError
from ivector_torch.frames import Frames, similar_lengths
from ivector_torch.gmm.mixture import DiagonalGMM, Moments
from ivector_torch.gmm.pruned import PrunedGMM
from ivector_torch.linalg import kernel, sum_by
from ivector_torch.memory import allocate, send, shrinking
from ivector_torch.parallel import MAX_TASKS, add_blocks
from ivector_torch.spans import spans

UBM = DiagonalGMM | PrunedGMM


@dataclass(frozen=True)
class Statistics:
    counts: Tensor  # N [B, C]
    first: Tensor  # F [B, C, D], about the UBM's means
    second: Tensor | None = None  # S [C, D], about the means and summed over the batch; only training needs it
    ubm: str = ""  # the fingerprint of the UBM that they were collected with, if known

    def __post_init__(self) -> None:
        if self.first.dim() != 3 or self.first.shape[:2] != self.counts.shape:
            raise InputError(
                "statistics need counts [B, C] and first order [B, C, D], "
                f"not {list(self.counts.shape)} and {list(self.first.shape)}"
            )

    @staticmethod
    def concatenate(batches: Sequence["Statistics"]) -> "Statistics":
        if len(batches) == 1:
            return batches[0]
        if len({batch.ubm for batch in batches}) > 1:
            raise InputError("these statistics were collected with different UBMs")
        seconds = [batch.second for batch in batches if batch.second is not None]
        second = torch.stack(seconds).sum(0) if len(seconds) == len(batches) else None
        counts, first = torch.cat([b.counts for b in batches]), torch.cat([b.first for b in batches])
        return Statistics(counts, first, second, batches[0].ubm)

    def pool(self, groups: Tensor, count: int) -> "Statistics":
        """Add the utterances of each group, such as a speaker."""
        groups = groups.to(self.counts.device)
        return Statistics(sum_by(self.counts, groups, count), sum_by(self.first, groups, count), self.second, self.ubm)

    def to(self, device: torch.device | str) -> "Statistics":
        device = torch.device(device)
        second = None if self.second is None else send(self.second, device)
        return Statistics(send(self.counts, device), send(self.first, device), second, self.ubm)

    @property
    def requires_grad(self) -> bool:
        return self.counts.requires_grad or self.first.requires_grad

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: Tensor | slice) -> "Statistics":
        """Some of the utterances. The second order is a sum over all of them, so it is left behind."""
        return Statistics(self.counts[index], self.first[index], None, self.ubm)


def merged(batches: Statistics | Iterable[Statistics], size: int) -> Iterator[Statistics]:
    """Join batches until each has at least half of `size` utterances, for efficient products."""
    waiting: list[Statistics] = []
    for batch in [batches] if isinstance(batches, Statistics) else batches:
        waiting.append(batch)
        if 2 * sum(map(len, waiting)) >= size:
            yield Statistics.concatenate(waiting)
            waiting = []
    if waiting:
        yield Statistics.concatenate(waiting)


@shrinking
@kernel
def collect_statistics(ubm: UBM, frames: Frames, second_order: bool = True) -> Statistics:
    """Posteriors and statistics in one pass, a block at a time: the posteriors of a whole batch never exist."""
    if isinstance(ubm, PrunedGMM):
        return Statistics(*ubm.moments(frames), ubm.fingerprint())
    components, dimension = ubm.means.shape
    device = ubm.means.device
    utterances = frames.to(device).unpack()
    capacity, least = ubm.batch_limits
    offsets = ubm.means - ubm.centre
    counts, first = ubm.means.new_empty(len(frames), components), allocate(offsets, len(frames), components, dimension)

    def collect(groups: list[list[int]]) -> Tensor:
        total = offsets.new_zeros(components, 1 + 2 * dimension if second_order else 0)
        for group in groups:
            linear, squares = _moments(ubm, [utterances[i] for i in group], second_order, capacity)
            rows = group[0] if len(group) == 1 else send(torch.tensor(group), device)
            counts[rows] = linear[..., 0]
            first[rows] = torch.addcmul(linear[..., 1:], linear[..., :1], offsets, value=-1)
            if squares is not None:
                total += torch.cat([linear.detach().sum(0), squares], 1)
        return total

    groups = similar_lengths(frames.lengths.clamp_min(least).tolist(), capacity)
    tasks = min(len(groups), MAX_TASKS)
    total = add_blocks(collect, [groups[i::tasks] for i in range(tasks)] or [[]], device)
    return Statistics(counts, first, centred_second_order(total, offsets) if second_order else None, ubm.fingerprint())


def centred_second_order(moments: Tensor, offsets: Tensor) -> Tensor:
    """Σ γ (x − offset)² from Σ γ [1, x, x²]."""
    count, linear, square = moments.split([1, offsets.shape[1], offsets.shape[1]], 1)
    return square - offsets * (2 * linear - count * offsets)


def _moments(ubm: DiagonalGMM, utterances: list[Tensor], second_order: bool, capacity: int) -> Moments:
    """Long utterances are taken `capacity` frames at a time."""
    pieces = spans(max(1, *map(len, utterances)), capacity)
    parts = (ubm.moments([frames[piece] for frames in utterances], second_order) for piece in pieces)
    return functools.reduce(Moments.plus, parts)
