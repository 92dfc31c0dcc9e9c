"""Training the UBM by EM and splitting, or from frame posteriors of the user's own."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, kernel, seeded_normal, seeded_sample
from ivector_torch.core.memory import send, shrinking, spans
from ivector_torch.core.options import Count, Natural, Positive, option_set
from ivector_torch.core.parallel import MAX_TASKS, add_blocks
from ivector_torch.distributed import ALONE, World
from ivector_torch.gmm.mixture import DiagonalGMM, ShortlistGMM, Statistics
from ivector_torch.gmm.pruned import PrunedGMM, refine_full_covariances

MIN_FRAMES_PER_GAUSSIAN = 10
_SCALE_FRAMES = 5000  # enough for the overall mean and variance
_LISTS = 16  # with more, too few of an utterance's frames share a list
_LISTING_FRAMES_PER_GAUSSIAN = 100


@option_set
class UBMOptions:
    components: Count | None = None  # Gaussians. None: from the amount of speech
    iterations: Natural = 4  # of EM at the full size
    growth_iterations: Count = 4  # of EM at each smaller size on the way
    frames_per_gaussian: Count = 1000  # in the sample that trains the full size
    growth_frames_per_gaussian: Count = 400  # in the sample that trains each smaller size
    variance_floor: Positive = 0.001  # as a share of the overall variance
    shortlist: Count | None = None  # Gaussians per frame in the statistics. None: all of them, which is exact
    # diagonal, or full as in Kaldi's recipes: the iterations at the full size then estimate correlations too
    covariance: Literal["diagonal", "full"] = "diagonal"
    top: Count = 20  # full: the best Gaussians of each frame, by their diagonals, whose full densities are computed

    def __post_init__(self) -> None:
        if self.covariance == "full" and self.shortlist:
            raise ValueError("a UBM with full covariances takes ubm.top, and no shortlist")

    def components_for(self, frames: int) -> int:
        """The chosen size, or the power of two that gives each Gaussian at least a minute of speech to train on."""
        components = self.components or 2 ** min(11, max(3, int(math.log2(max(1, frames / 6000)))))
        if frames < MIN_FRAMES_PER_GAUSSIAN * components:
            raise InputError(
                f"ubm.components={components} needs at least {MIN_FRAMES_PER_GAUSSIAN * components:,} frames of "
                f"speech, and the training data has {frames:,}"
            )
        return components


class GMMAccumulator:
    """The sums of an E-step under one mixture. They add over batches and processes."""

    def __init__(self, gmm: DiagonalGMM) -> None:
        components, dimension = gmm.means.shape
        self.gmm = gmm
        self.sums = gmm.means.new_zeros(components * (2 * dimension + 1) + 1, dtype=torch.float64)
        self.moments = self.sums[:-1].view(components, -1)  # Σ γ [1, x, x²]; the last sum is the log-likelihood

    @fitting
    def add(self, frames: Tensor, world: World = ALONE) -> None:
        """Add frames [N, D]. In a `world`, every process passes the same frames and adds its share of them."""
        frames, size = world.rows_of(frames), self.gmm.block_frames  # the size may differ between the processes
        tasks = frames.split(size * min(64, math.ceil((len(frames) + 1) / size / MAX_TASKS)))
        for some in spans(len(tasks), MAX_TASKS):
            self.sums += add_blocks(self._sums, tasks[some], self.sums.device)

    @shrinking
    def _sums(self, frames: Tensor) -> Tensor:
        sums = torch.zeros_like(self.sums, dtype=self.gmm.means.dtype)
        moments, log_likelihood = sums[:-1].view_as(self.moments), sums[-1]
        for block in frames.split(self.gmm.block_frames):
            expanded = self.gmm.expand(send(block, sums.device))
            densities = self.gmm.densities(expanded)
            moments += densities.weigh(expanded)
            log_likelihood += densities.log_likelihood().sum()
            del densities  # so that the next block gets the same memory, which is in the cache
        return sums

    @property
    def objective(self) -> float:
        """The mean log-likelihood of a frame."""
        return float(self.sums[-1] / self.moments[:, 0].sum())

    @fitting
    def maximize(self, variance_floor: Tensor) -> DiagonalGMM:
        """The M-step. A Gaussian that saw next to nothing keeps its mean and variance."""
        gmm, dimension = self.gmm, self.gmm.means.shape[1]
        counts, linear, square = self.moments.split([1, dimension, dimension], 1)
        seen, counts = counts > 2, counts.clamp_min(1e-6)
        offsets = linear / counts
        means = torch.where(seen, offsets + gmm.centre, gmm.means)
        variances = torch.where(seen, (square / counts - offsets.square()).maximum(variance_floor), gmm.variances)
        return DiagonalGMM(
            *(part.to(gmm.means.dtype).contiguous() for part in (counts[:, 0] / counts.sum(), means, variances))
        )


@fitting
def train_ubm(
    frames: Tensor,
    options: UBMOptions | None = None,
    seed: int = 0,
    world: World = ALONE,
    observe: Callable[[float], None] | None = None,
) -> Any:
    """Fit a `DiagonalGMM`, or for full covariances a `PrunedGMM`, to frames [N, D]. It doubles on a growing sample.

    `observe` gets the objective before each update at the full size.
    """
    options = options or UBMOptions()
    components = options.components_for(len(frames))
    frames = seeded_sample(seed, frames, components * options.frames_per_gaussian)
    if not frames.sum(0).isfinite().all():
        raise InputError("the features hold NaN or infinite values")
    gmm = DiagonalGMM(frames.new_ones(1), frames[:_SCALE_FRAMES].mean(0, keepdim=True), _variance(frames))
    growing = dataclasses.replace(options, iterations=options.growth_iterations, covariance="diagonal")
    while len(gmm.weights) < components:
        gmm = _split(gmm, min(components, 2 * len(gmm.weights)), seed)
        sample = frames[: max(16, len(gmm.weights)) * options.growth_frames_per_gaussian]
        gmm = refine_ubm(gmm, sample, growing, world)
    gmm = refine_ubm(gmm, frames, options, world, observe)
    return with_shortlists(gmm, frames, options.shortlist, seed, world) if options.shortlist else gmm


@fitting
def with_shortlists(gmm: DiagonalGMM, frames: Tensor, size: int, seed: int = 0, world: World = ALONE) -> DiagonalGMM:
    """Divide frames [N, D] into regions, and list for each the `size` Gaussians that explain most of it."""
    exact = DiagonalGMM(gmm.weights, gmm.means, gmm.variances)
    if size >= len(gmm.means):
        return exact
    frames = send(seeded_sample(seed, frames, len(gmm.means) * _LISTING_FRAMES_PER_GAUSSIAN), gmm.means.device)
    selector = train_ubm(frames, UBMOptions(components=min(_LISTS, len(gmm.means))), seed, world)
    world.add(counts := _counts_by_region(exact, selector, world.rows_of(frames)))
    return ShortlistGMM(gmm.weights, gmm.means, gmm.variances, selector, counts.topk(size).indices.sort().values)


@shrinking
def _counts_by_region(gmm: DiagonalGMM, selector: DiagonalGMM, frames: Tensor) -> Tensor:
    """[K, C]: each Gaussian's posteriors, summed over the frames that each of the selector's explains best."""
    counts = gmm.means.new_zeros(len(selector.means), len(gmm.means), dtype=torch.float64)
    for block in frames.split(gmm.block_frames):
        regions = selector(block).argmax(1, keepdim=True) == torch.arange(len(counts), device=counts.device)
        counts += gmm.densities(gmm.expand(block)).weigh(regions.to(gmm.means.dtype)).T
    return counts


@fitting
def refine_ubm(
    gmm: DiagonalGMM | PrunedGMM,
    frames: Tensor,
    options: UBMOptions,
    world: World = ALONE,
    observe: Callable[[float], None] | None = None,
) -> Any:
    """Run `options.iterations` of EM from `gmm`, which stays as it is. The result is no `ShortlistGMM`."""
    frames = send(frames, gmm.means.device)
    floor = options.variance_floor * _variance(frames)
    if options.covariance == "full" or isinstance(gmm, PrunedGMM):
        return refine_full_covariances(gmm, frames, options.iterations, floor, world, observe, options.top)
    gmm = DiagonalGMM(gmm.weights, gmm.means, gmm.variances)
    for _ in range(options.iterations):
        accumulator = GMMAccumulator(gmm)
        accumulator.add(frames, world)
        world.add(accumulator.sums)
        if observe:
            observe(accumulator.objective)
        gmm = accumulator.maximize(floor)
    return gmm


def _variance(frames: Tensor) -> Tensor:
    """[1, D], and 1 for a constant dimension."""
    variance = frames[:: len(frames) // _SCALE_FRAMES + 1].var(0, keepdim=True)
    return variance.where(variance > 0, 1.0)


def _split(gmm: DiagonalGMM, components: int, seed: int) -> DiagonalGMM:
    """Halve the heaviest Gaussian until there are enough, moving the halves apart in a random direction.

    All that weigh over half as much as the heaviest have their turn before any half does, so they are split at once.
    """
    weights, means, variances = (part.to("cpu", copy=True) for part in (gmm.weights, gmm.means, gmm.variances))
    directions = seeded_normal(seed + components, means, components, means.shape[1]).sign() / math.sqrt(means.shape[1])
    while (size := len(weights)) < components:
        ordered, order = weights.sort(descending=True, stable=True)
        old = order[: min(components - size, max(1, int((ordered > ordered[0] / 2).sum())))]
        shifts = directions[size : size + len(old)] * variances[old].sqrt()
        weights[old] /= 2
        weights, variances = torch.cat([weights, weights[old]]), torch.cat([variances, variances[old]])
        means = torch.cat([means, means[old] + shifts])
        means[old] -= shifts
    return DiagonalGMM(*(send(part, gmm.means.device) for part in (weights, means, variances)))


@fitting
def gmm_from_posteriors(frames: Tensor, posteriors: Tensor, variance_floor: float = 0.001) -> DiagonalGMM:
    """Each class's weight, mean and variance, from frames [N, D] and posteriors [N, C]."""
    _check(frames, posteriors)
    classes, (variance, mean) = posteriors.shape[1], torch.var_mean(frames, 0)
    overall = DiagonalGMM(
        frames.new_full((classes,), 1 / classes), mean.repeat(classes, 1), variance.repeat(classes, 1)
    )
    accumulator = GMMAccumulator(overall)
    accumulator.moments += posteriors.to(frames).T @ overall.expand(frames)
    return accumulator.maximize(variance_floor * variance)


@kernel
def statistics_from_posteriors(gmm: DiagonalGMM, frames: Frames, posteriors: Tensor) -> Statistics:
    """Statistics about the means of `gmm`, from posteriors [frames, C] that are packed like the frames."""
    _check(frames.values, posteriors, len(gmm.means))
    return dataclasses.replace(gmm.statistics_given(frames, posteriors.to(gmm.means)), ubm=gmm.fingerprint())


def _check(frames: Tensor, posteriors: Tensor, classes: int | None = None) -> None:
    if posteriors.dim() != 2 or len(posteriors) != len(frames) or classes not in (None, posteriors.shape[1]):
        raise InputError(f"expected posteriors [{len(frames)}, {classes or 'C'}], not {list(posteriors.shape)}")
    if not (posteriors >= 0).all():
        raise InputError("posteriors must be probabilities: these hold negative or NaN values, as logits would")
