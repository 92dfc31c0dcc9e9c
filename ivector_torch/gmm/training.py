"""Training the UBM by EM, growing it by splitting."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ivector_torch.distributed import ALONE, World
from ivector_torch.errors import InputError
from ivector_torch.gmm.mixture import DiagonalGMM, posteriors
from ivector_torch.linalg import fitting, matmul, seeded_normal, seeded_permutation
from ivector_torch.memory import block_size
from ivector_torch.options import Count, Positive, option_set
from ivector_torch.parallel import map_blocks
from ivector_torch.spans import spans

MIN_FRAMES_PER_GAUSSIAN = 10


@option_set
class UBMOptions:
    components: Count | None = None  # None: from the amount of speech
    iterations: Count = 6  # at the full size
    growth_iterations: Count = 4  # at each size on the way
    frames_per_gaussian: Count = 2000  # the sample at the full size
    growth_frames_per_gaussian: Count = 400
    variance_floor: Positive = 0.001  # a share of the overall variance

    def components_for(self, frames: int) -> int:
        """The chosen size, or the power of two that leaves each Gaussian a minute of speech or more."""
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
        self.moments = gmm.means.new_zeros(2 * dimension + 1, components, dtype=torch.float64)  # Σ γ [1, x, x²]
        self.log_likelihood = gmm.means.new_zeros((), dtype=torch.float64)

    @fitting
    def add(self, frames: Tensor, world: World = ALONE) -> None:
        """Add frames [N, D]. In a `world`, every process passes the same frames and adds its share of them."""
        blocks = spans(len(frames), min(8192 * 64, block_size(4 * sum(self.moments.shape), frames.device)))
        mine = [frames[blocks[i]] for i in world.share(len(blocks))]
        for moments, log_likelihood in map_blocks(self._block, mine, frames.device):
            self.moments += moments
            self.log_likelihood += log_likelihood

    def _block(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        expanded = self.gmm.expand(frames)
        log_joint = self.gmm.log_joint(expanded)
        best = log_joint.amax(1)
        weights = posteriors(log_joint)
        log_likelihood = (best - weights.amax(1).log()).sum(dtype=torch.float64)  # p(x) = p(x, c) / p(c | x)
        return matmul(expanded.T.contiguous(), weights), log_likelihood

    @property
    def objective(self) -> float:
        """The mean log-likelihood of a frame."""
        return float(self.log_likelihood / self.moments[0].sum())

    @fitting
    def maximize(self, variance_floor: Tensor) -> DiagonalGMM:
        """The M-step. A Gaussian that saw next to nothing keeps its mean and variance."""
        gmm, dimension = self.gmm, self.gmm.means.shape[1]
        counts, linear, square = self.moments.T.split([1, dimension, dimension], 1)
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
) -> DiagonalGMM:
    """Fit a mixture to frames [N, D], doubling it on a growing random sample.

    `observe` gets the objective before each update at the full size.
    """
    options = options or UBMOptions()
    components = options.components_for(len(frames))
    chosen = seeded_permutation(seed, len(frames))[: components * options.frames_per_gaussian]
    frames = frames.index_select(0, chosen.to(frames.device))
    variance, mean = torch.var_mean(frames[:50_000], 0, keepdim=True)
    if not frames.sum(0).isfinite().all():
        raise InputError("the features hold NaN or infinite values")
    variance = variance.where(variance > 0, 1.0)
    gmm = DiagonalGMM(frames.new_ones(1), mean, variance)

    def step(gmm: DiagonalGMM, sample: Tensor, observe: Callable[[float], None] | None = None) -> DiagonalGMM:
        accumulator = GMMAccumulator(gmm)
        accumulator.add(sample, world)
        world.add(accumulator.moments, accumulator.log_likelihood)
        if observe:
            observe(accumulator.objective)
        return accumulator.maximize(options.variance_floor * variance)

    while len(gmm.weights) < components:
        gmm = _split(gmm, min(components, 2 * len(gmm.weights)), seed)
        for _ in range(options.growth_iterations):
            gmm = step(gmm, frames[: max(16, len(gmm.weights)) * options.growth_frames_per_gaussian])
    for _ in range(options.iterations):
        gmm = step(gmm, frames, observe)
    return gmm


def _split(gmm: DiagonalGMM, components: int, seed: int) -> DiagonalGMM:
    """Halve the heaviest Gaussian until there are enough, moving the halves apart in a random direction."""
    weights, means, variances = (part.cpu() for part in (gmm.weights, gmm.means, gmm.variances))
    size, dimension = means.shape
    weights, means, variances = (torch.cat([part, part])[:components] for part in (weights, means, variances))
    directions = seeded_normal(seed + components, means, components, dimension) / math.sqrt(dimension)
    for new in range(size, components):
        old = int(weights[:new].argmax())
        shift = directions[new] * variances[old].sqrt()
        weights[new] = weights[old] = weights[old] / 2
        variances[new] = variances[old]
        means[new] = means[old] + shift
        means[old] -= shift
    return DiagonalGMM(weights, means, variances).to(gmm.means.device)
