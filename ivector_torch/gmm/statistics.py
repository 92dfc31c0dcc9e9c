"""Baum-Welch statistics, and the interface of the models that collect them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import kernel, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.model import Model


@dataclass(frozen=True)
class Statistics:
    """Of B utterances. Adding two batches joins their audio, row by row, and a factor weighs that audio."""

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
        seconds = [batch.second for batch in batches if batch.second is not None]
        second = torch.stack(seconds).sum(0) if len(seconds) == len(batches) else None
        counts, first = torch.cat([b.counts for b in batches]), torch.cat([b.first for b in batches])
        return Statistics(counts, first, second, _common_ubm(batches))

    def __add__(self, other: "Statistics") -> "Statistics":
        second = None if self.second is None or other.second is None else self.second + other.second
        return Statistics(self.counts + other.counts, self.first + other.first, second, _common_ubm([self, other]))

    def __mul__(self, factor: float) -> "Statistics":
        second = None if self.second is None else factor * self.second
        return Statistics(factor * self.counts, factor * self.first, second, self.ubm)

    __rmul__ = __mul__

    def pool(self, groups: Tensor, count: int) -> "Statistics":
        """Add the utterances of each group, such as a speaker."""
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


def _common_ubm(batches: Sequence[Statistics]) -> str:
    if len(known := {batch.ubm for batch in batches} - {""}) > 1:
        raise InputError("these statistics were collected with different UBMs")
    return "".join(known)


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


class Aligner(Model):
    """Shares each frame among C classes, such as a UBM's Gaussians. Calling it gives the posteriors [N, C]."""

    if TYPE_CHECKING:  # each kind declares or computes these

        @property
        def means(self) -> Tensor:
            """[C, D], about which the statistics are taken."""

        @property
        def variances(self) -> Tensor:
            """[C, D], in the units of the statistics."""

    def statistics(self, frames: Frames, second_order: bool = True) -> Statistics:
        raise NotImplementedError

    def statistics_of_batch(self, features: Tensor) -> Statistics:
        """Without the second order, of utterances of one length [B, N, D]."""
        return self.statistics(Frames.pack(features.unbind()), second_order=False)

    def log_likelihood(self, frames: Tensor) -> Tensor:
        """[N, D] to [N]."""
        raise NotImplementedError


@kernel
def collect_statistics(ubm: Aligner, frames: Frames, second_order: bool = True) -> Statistics:
    """Each utterance's statistics, marked with the UBM so that another UBM's subspace refuses them."""
    statistics = ubm.statistics(frames, second_order)
    return statistics if torch.compiler.is_compiling() else replace(statistics, ubm=ubm.fingerprint())
