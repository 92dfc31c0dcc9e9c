"""Gaussian mixtures with diagonal covariances, the Baum-Welch statistics that they collect, and their interface."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames, similar_lengths
from ivector_torch.core.linalg import kernel, sum_by
from ivector_torch.core.memory import allocate, block_size, send, shrinking, spans
from ivector_torch.core.model import Model, require, tensor
from ivector_torch.core.parallel import MAX_TASKS, add_blocks
from ivector_torch.core.precision import Rounding, rounding_for
from ivector_torch.kernels import is_tuned_for
from ivector_torch.kernels.densities import LN2, Densities, Groups, ShortlistKernel
from ivector_torch.kernels.products import matmul, reused_size

_BLOCKS_AT_ONCE = 16  # a block of frames is divided among the lists, and each part should still be large
_LEAST_FRAMES = 512  # an utterance's sums take as much memory as so many frames do
_LEAST_ROUNDED = 64  # Gaussians. With fewer, the products are a small part of the time
_FURTHEST_ROUNDED = 100  # |(m − centre)² / Σ| of a Gaussian. TF32 moves its log-densities by about 1/2000 of that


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
        if not torch.compiler.is_compiling():
            return self.statistics(Frames.pack(features.unbind()), second_order=False)
        features, centre = features.to(self.means), self.means.detach().mean(0)  # an offset then costs no precision
        posteriors = self(features.flatten(0, 1)).unflatten(0, features.shape[:2])  # a graph leaves these sizes open
        counts = posteriors.sum(1)
        return Statistics(counts, posteriors.mT @ (features - centre) - counts[..., None] * (self.means - centre))

    def log_likelihood(self, frames: Tensor) -> Tensor:
        """[N, D] to [N]."""
        raise NotImplementedError


@kernel
def collect_statistics(ubm: Aligner, frames: Frames, second_order: bool = True) -> Statistics:
    """Each utterance's statistics, marked with the UBM so that another UBM's subspace refuses them."""
    statistics = ubm.statistics(frames, second_order)
    return statistics if torch.compiler.is_compiling() else replace(statistics, ubm=ubm.fingerprint())


class DiagonalGMM(Aligner):
    weights: Tensor = tensor("C")
    means: Tensor = tensor("C, D", trainable=True)
    variances: Tensor = tensor("C, D", positive=True)

    @property
    def centre(self) -> Tensor:
        """The mixture's mean [D]. Squares are taken about it, so an offset in the features costs no precision."""
        return self._derived("centre", lambda: (self.weights[:, None] * self.means.detach()).sum(0))

    @property
    def block_frames(self) -> int:
        """How many frames to process at a time."""
        frames = block_size(4 * max(len(self.means), 2 * self.means.shape[1]), self.means.device)
        return reused_size(frames - frames // 16)

    @property
    def rounding(self) -> Rounding:
        """Of the statistics; EM would amplify it. A log-density is a difference too fine for bfloat16."""
        rounding = rounding_for(self.means)
        if rounding == "float32" or (rounding == "bfloat16" and self.means.is_cpu) or len(self.means) < _LEAST_ROUNDED:
            return "float32"
        furthest = self._derived(
            "furthest", lambda: float(((self.means - self.centre).square() / self.variances).norm(dim=1).max())
        )
        return "tf32" if furthest < _FURTHEST_ROUNDED else "float32"

    def expand(self, frames: Tensor) -> Tensor:
        """[1, x, x²] about the centre: [..., D] to [..., 2D + 1]. Log-likelihoods and statistics are linear in it."""
        if frames.shape[-1] != self.means.shape[1]:
            raise InputError(f"the features have {frames.shape[-1]} dimensions, but the UBM has {self.means.shape[1]}")
        centred = send(frames, self.means.device).to(self.means.dtype) - self.centre
        return torch.cat([torch.ones_like(centred[..., :1]), centred, centred * centred], -1)

    def log2_joint(self, expanded: Tensor, rounding: Rounding = "float32") -> Tensor:
        """log₂ π_c N(x; m_c, Σ_c) of expanded frames: [..., N, 2D + 1] to [..., C, N].

        Base 2 because exp2 is the cheapest exponential; Gaussians first because the statistics then need no transpose.
        With `rounding`, the constant that all share is left out, so that the features' scale costs no precision.
        """
        coefficients = self._derived("coefficients", lambda: self.coefficients_about(self.centre))
        if rounding != "float32":
            constants = coefficients[:, :1]
            coefficients = torch.cat([constants - self.weights @ constants, coefficients[:, 1:]], 1)
        return matmul(coefficients, expanded.mT, rounding)

    def coefficients_about(self, centre: Tensor) -> Tensor:
        """[C, 2D + 1], for frames that were expanded about `centre`."""
        means, variances = (self.means - centre).double(), self.variances.double()
        normalizer = (means.square() / variances + (2 * math.pi * variances).log()).sum(1) / 2
        constant = self.weights.double().clamp_min(1e-30).log() - normalizer
        return (torch.cat([constant[:, None], means / variances, -0.5 / variances], 1) / LN2).to(self.means.dtype)

    def densities(self, expanded: Tensor, rounding: Rounding = "float32") -> Densities:
        return Densities.of(self.log2_joint(expanded, rounding))

    @shrinking
    @kernel
    def statistics(self, frames: Frames, second_order: bool = True) -> Statistics:
        """Posteriors and their sums in one pass, a block at a time: the posteriors of a whole batch never exist."""
        frames = frames.to(self.means.device)
        if torch.compiler.is_compiling():
            return self.statistics_given(frames, self(frames.values))
        (components, dimension), device, (capacity, least) = self.means.shape, self.means.device, self.batch_limits
        ends = frames.lengths.cumsum(0)
        values = frames.values if len(frames.values) else frames.values.new_zeros(1, dimension)  # to pad with
        offsets = self.means - self.centre
        counts, first = offsets.new_empty(len(frames), components), allocate(offsets, len(frames), *offsets.shape)

        def pieces(lengths: Tensor, ends: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            """Some utterances as [B, T, D], and which of those frames are real. Long ones come in several pieces."""
            for piece in spans(max(1, int(lengths.max())), capacity):
                steps = piece.start + torch.arange(reused_size(piece.stop - piece.start))
                rows = ((ends - lengths)[:, None] + steps).minimum(ends[:, None] - 1).clamp_min(0)
                yield embedding(send(rows, device), values), steps < lengths.clamp_max(piece.stop)[:, None]

        def collect(groups: list[list[int]]) -> Tensor:
            total = offsets.new_zeros(components, 1 + 2 * dimension if second_order else 0)
            for group in groups:
                rows = torch.tensor(group)
                parts = (self.moments(*piece, second_order) for piece in pieces(frames.lengths[rows], ends[rows]))
                linear, squares = next(parts)
                for more_linear, more_squares in parts:
                    linear, squares = linear + more_linear, squares + more_squares
                for whole, part in zip((counts, first), _about_the_means(linear, offsets), strict=True):
                    whole.index_copy_(0, send(rows, device), part)
                if second_order:
                    total += torch.cat([linear.detach().sum(0), squares], 1)
            return total

        groups = similar_lengths(frames.lengths.clamp_min(least).tolist(), capacity)
        tasks = min(len(groups), MAX_TASKS)
        total = add_blocks(collect, [groups[i::tasks] for i in range(tasks)] or [[]], device)
        return Statistics(counts, first, _second_order(total, offsets) if second_order else None)

    def statistics_given(self, frames: Frames, posteriors: Tensor) -> Statistics:
        """The plain form of `statistics`, from posteriors [frames, C] that are packed like the frames."""
        expanded, offsets = self.expand(frames.values), self.means - self.centre
        if torch.compiler.is_compiling():  # a graph cannot split by the lengths, so each utterance masks the others
            ends = frames.lengths.to(expanded.device).cumsum(0)[:, None]
            position = torch.arange(expanded.shape[0], device=expanded.device)
            is_inside = (position < ends) & (position >= ends - frames.lengths.to(ends)[:, None])
            moments = torch.einsum("tc,btk->bck", posteriors, is_inside[..., None] * expanded)
        else:
            groups = Groups(send(torch.repeat_interleave(frames.lengths), expanded.device), len(frames))
            sides = map(groups.split, (posteriors[groups.items], expanded[groups.items] * groups.is_filled[:, None]))
            moments = groups.totals([weights.mT @ values for weights, values in zip(*sides, strict=True)])
        second = _second_order(moments.sum(0, dtype=torch.float64), offsets)
        return Statistics(*_about_the_means(moments[..., : 1 + offsets.shape[1]], offsets), second)

    @property
    def batch_limits(self) -> tuple[int, int]:
        """The most frames for one call of `moments`, and the least that an utterance counts as."""
        return self.block_frames, 0

    def moments(self, padded: Tensor, is_real: Tensor, second_order: bool) -> tuple[Tensor, Tensor]:
        """Σ γ [1, x] of each utterance [B, C, 1 + D], and Σ γ x² of all [C, D] or [C, 0], from frames [B, T, D]."""
        first, expanded, rounding = 1 + self.means.shape[1], self.expand(padded), self.rounding
        densities = self.densities(expanded.flatten(0, 1), rounding).of_each(len(padded))
        values = expanded if second_order else expanded[..., :first]
        sums = densities.weigh(values, send(is_real, padded.device), rounding)
        return sums[..., :first], sums.detach()[..., first:].sum(0)

    @kernel
    def log_likelihood(self, frames: Tensor) -> Tensor:
        return torch.cat([self.densities(self.expand(b)).log_likelihood() for b in frames.split(self.block_frames)])

    @kernel
    def forward(self, frames: Tensor) -> Tensor:
        """Frame posteriors: [N, D] to [N, C]."""
        relative, total, _ = self.densities(self.expand(frames))
        return (relative / total).T

    def _check_stored(self) -> None:
        require(self.weights.min() >= 0 and abs(float(self.weights.sum()) - 1) < 0.01, "the weights do not add up to 1")


def _about_the_means(linear: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """N = Σ γ and F = Σ γ (x − offset), from Σ γ [1, x]."""
    return linear[..., 0], torch.addcmul(linear[..., 1:], linear[..., :1], offsets, value=-1)


def _second_order(moments: Tensor, offsets: Tensor) -> Tensor:
    """S = Σ γ (x − offset)² from Σ γ [1, x, x²]. Only EM reads it, so it has no gradient."""
    count, linear, square = moments.split([1, offsets.shape[1], offsets.shape[1]], 1)
    return (square - offsets * (2 * linear - count * offsets)).detach()


class ShortlistGMM(DiagonalGMM):
    """The best Gaussian of a small `selector` picks a frame's list. The posteriors of all other Gaussians are zero."""

    selector: DiagonalGMM  # of K Gaussians
    lists: Tensor = tensor("K, S", integers=True)

    def __post_init__(self) -> None:
        fits = self.selector.means.shape == (len(self.lists), self.means.shape[1])
        require(fits, "shortlists need a selector with means [K, D], and lists [K, S]")

    def choose(self, expanded: Tensor) -> Tensor:
        """Each frame's list: [..., 2D + 1] to [...]."""
        coefficients = self._derived("selection", lambda: self.selector.coefficients_about(self.centre).T.contiguous())
        return matmul(expanded.detach(), coefficients).argmax(-1)

    def densities(self, expanded: Tensor, rounding: Rounding = "float32") -> Densities:
        """Of all Gaussians, masked afterwards. On a GPU that is fast, and it never waits for the device."""

        def masks() -> Tensor:
            return self.means.new_full((len(self.lists), len(self.means)), -math.inf).scatter_(1, self.lists, 0)

        return Densities.of(
            self.log2_joint(expanded, rounding) + self._derived("masks", masks)[self.choose(expanded)].mT
        )

    @property
    def batch_limits(self) -> tuple[int, int]:
        sorts_frames = is_tuned_for(self.means)
        return (_BLOCKS_AT_ONCE * self.block_frames, _LEAST_FRAMES) if sorts_frames else super().batch_limits

    def moments(self, padded: Tensor, is_real: Tensor, second_order: bool) -> tuple[Tensor, Tensor]:
        if not is_tuned_for(self.means):
            return super().moments(padded, is_real, second_order)
        tuned = self._derived("kernel", lambda: ShortlistKernel(self.lists, self.coefficients_about(self.centre)))
        expanded = self.expand(padded.flatten(0, 1).index_select(0, is_real.flatten().nonzero()[:, 0]))
        return tuned.moments(expanded, self.choose(expanded), is_real.sum(1), second_order)

    def _check_stored(self) -> None:
        super()._check_stored()
        require(0 <= self.lists.min() <= self.lists.max() < len(self.means), "a shortlist names no Gaussian")
