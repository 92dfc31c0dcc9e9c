"""A UBM with full covariances, as Kaldi's recipes train and use it: each frame meets only its best few Gaussians."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, identity, kernel, sum_by
from ivector_torch.core.memory import block_size, send, shrinking, spans
from ivector_torch.core.model import setting, tensor
from ivector_torch.core.parallel import map_blocks
from ivector_torch.distributed import ALONE, World
from ivector_torch.gmm.mixture import Aligner, DiagonalGMM, Statistics
from ivector_torch.kernels import is_tuned_for
from ivector_torch.kernels.densities import LN2, Groups
from ivector_torch.kernels.products import matmul, operand, products

_FRAMES_PER_BLOCK = 2**16  # on a CPU, where each Gaussian should get many of them
_LARGEST_CORRELATION = 0.999  # of two features, since float32 sums cannot tell more from a singular covariance


class PrunedGMM(Aligner):
    """Its statistics are whitened by the extractor's covariances, so the diagonal subspace kernel reads them.

    An imported extractor has means and covariances of its own. One that is trained here has those of the UBM.
    """

    selector: DiagonalGMM  # the UBM without its correlations, which shortlists the Gaussians
    precision_roots: Tensor | None = tensor("C, D, D")  # R Rᵀ = Σ⁻¹ of the UBM; None if the selector is all there is
    means: Tensor = tensor("C, D", trainable=True)  # the extractor's
    whiteners: Tensor = tensor("C, D, D")  # W Wᵀ = Σ⁻¹ of the extractor
    top: int = setting(default=20, positive=True)  # Gaussians in a frame's shortlist
    min_posterior: float = 0.025  # smaller ones are dropped

    @staticmethod
    def of(weights: Tensor, means: Tensor, covariances: Tensor, top: int = 20) -> "PrunedGMM":
        """From weights [C], means [C, D] and covariances [C, D, D]."""
        factors = torch.linalg.cholesky_ex(covariances.double()).L
        roots = torch.linalg.solve_triangular(factors.mT, identity(means.shape[1], factors), upper=True)
        roots, variances = (part.to(means).contiguous() for part in (roots, covariances.diagonal(dim1=1, dim2=2)))
        return PrunedGMM(DiagonalGMM(weights, means, variances), roots, means.clone(), roots.clone(), top)

    @property
    def variances(self) -> Tensor:
        return torch.ones_like(self.means)

    @property
    def block_frames(self) -> int:
        """How many frames to process at a time."""
        frame_bytes = 16 * self.top * self.means.shape[1]
        return _FRAMES_PER_BLOCK if self.means.is_cpu else block_size(frame_bytes, self.means.device)

    def log_likelihood(self, frames: Tensor) -> Tensor:
        return self.selector.log_likelihood(frames)

    def forward(self, frames: Tensor) -> Tensor:
        """Frame posteriors: [N, D] to [N, C]."""
        gaussians, log_joint = self.shortlist(frames)
        return log_joint.new_zeros(frames.shape[0], len(self.means)).scatter(1, gaussians, self.pruned(log_joint))

    @kernel
    def shortlist(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's best Gaussians [N, top], and log π_c N(x; m_c, Σ_c) of each."""
        selector, roots, top = self.selector, self.precision_roots, min(self.top, len(self.means))
        frames = send(frames, self.means.device).to(self.means.dtype)
        coefficients = self._derived("coefficients", lambda: selector.coefficients_about(selector.centre).T)
        is_graph = torch.compiler.is_compiling()  # nothing in a graph may depend on N
        blocks = [frames] if is_graph else frames.split(selector.block_frames)
        best = [_largest(matmul(selector.expand(block), coefficients), top) for block in blocks]
        log2_joint, gaussians = map(torch.cat, zip(*best, strict=True))
        if roots is None:
            return gaussians, LN2 * log2_joint
        if is_graph:
            distances = ((frames[:, None] - selector.means[gaussians])[:, :, None] @ roots[gaussians]).norm(dim=(2, 3))
        else:
            groups = Groups(gaussians.flatten(), len(roots))
            distances = _whitened(frames, groups, groups.items // top, selector.means, roots, lengths_only=True)
            distances = distances[groups.slots].view_as(gaussians)
        peaks = selector.weights.log() + (roots.diagonal(dim1=1, dim2=2) / math.sqrt(2 * math.pi)).log().sum(1)
        return gaussians, peaks[gaussians] - distances.square() / 2

    def pruned(self, log_joint: Tensor) -> Tensor:
        """The posteriors [..., top] of the shortlists, of which most are zero."""
        posteriors = log_joint.softmax(-1)
        posteriors = posteriors * (posteriors >= posteriors.amax(-1, keepdim=True).clamp_max(self.min_posterior))
        return posteriors / posteriors.sum(-1, keepdim=True)

    def alignment(self, gaussians: Tensor, log_joint: Tensor) -> tuple[Groups, Tensor, Tensor, Tensor]:
        """The shortlists' posteriors that are not zero, by Gaussian: each slot's frame, Gaussian and posterior."""
        posteriors = self.pruned(log_joint)
        rows, places = posteriors.nonzero(as_tuple=True)
        groups = Groups(gaussians[rows, places], len(self.means))
        rows, places = rows[groups.items], places[groups.items]
        return groups, rows, gaussians[rows, places], posteriors[rows, places] * groups.is_filled

    @shrinking
    @kernel
    def statistics(self, frames: Frames, second_order: bool = True) -> Statistics:
        (components, dimension), device = self.means.shape, self.means.device
        values = frames.to(device).values.to(self.means.dtype)
        owners = send(torch.repeat_interleave(frames.lengths), device)

        def whitened_rows(block: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            groups, rows, gaussians, weights = self.alignment(*self.shortlist(values[block]))
            whitened = _whitened(values[block], groups, rows, self.means, self.whiteners)
            return owners[block][rows], gaussians, weights, whitened

        counts = values.new_zeros(len(frames) * components)
        first = values.new_zeros(len(frames) * components, dimension)
        second = torch.zeros_like(self.means, dtype=torch.float64) if second_order else None
        blocks = spans(len(values), self.block_frames)
        for utterances, gaussians, weights, whitened in map_blocks(whitened_rows, blocks, device):
            cells, weighted = utterances * components + gaussians, weights[:, None] * whitened
            counts.index_add_(0, cells, weights)
            first.index_add_(0, cells, weighted)
            if second is not None:
                second += sum_by((weighted * whitened).detach(), gaussians, components)
        return Statistics(counts.view(-1, components), first.view(-1, components, dimension), second)

    def statistics_of_batch(self, features: Tensor) -> Statistics:
        found = super().statistics_of_batch(features)
        if not torch.compiler.is_compiling():  # `statistics` has whitened them
            return found
        return Statistics(found.counts, torch.einsum("bcd,cde->bce", found.first, self.whiteners))


@fitting
def refine_full_covariances(
    gmm: DiagonalGMM | PrunedGMM,
    frames: Tensor,
    iterations: int,
    variance_floor: Tensor,
    world: World = ALONE,
    observe: Callable[[float], None] | None = None,
    top: int = 20,
) -> PrunedGMM:
    """EM on frames [N, D], from a mixture of either kind. `observe` gets the objective before each update."""
    if isinstance(gmm, DiagonalGMM):
        gmm = PrunedGMM.of(gmm.weights, gmm.means, gmm.variances.diag_embed(), top)
    for _ in range(iterations):
        moments, log_likelihood = _e_step(gmm, world.rows_of(frames))
        world.add(moments, log_likelihood)
        if observe:
            observe(float(log_likelihood) / len(frames))
        gmm = _m_step(gmm, moments, variance_floor)
    return gmm


@shrinking
def _e_step(gmm: PrunedGMM, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Σ γ y yᵀ [C, 1 + D, 1 + D] with y = [1, x − m_c], and the summed log-likelihood of the shortlists."""
    (components, dimension), device = gmm.means.shape, gmm.means.device
    origins = pad(gmm.selector.means, (1, 0))[:, None]

    def sums(block: Tensor) -> tuple[Tensor, Tensor]:
        shortlists, log_joint = gmm.shortlist(block)
        groups, rows, _, weights = gmm.alignment(shortlists, log_joint)
        extended, scatters = pad(block, (1, 0), value=1), []
        for gaussian, its_rows, scales in zip(groups.keys, *map(groups.split, (rows, weights.sqrt())), strict=True):
            scaled = (embedding(its_rows, extended) - origins[gaussian]) * scales[..., None]
            scatters.append(scaled.mT @ scaled)
        return groups.totals(scatters), log_joint.logsumexp(1).sum(dtype=torch.float64)

    moments = gmm.means.new_zeros(components, 1 + dimension, 1 + dimension, dtype=torch.float64)
    total = moments.new_zeros(1)
    for scatter, log_likelihood in map_blocks(sums, frames.split(gmm.block_frames) if len(frames) else [], device):
        moments += scatter
        total += log_likelihood
    return moments, total


def _m_step(gmm: PrunedGMM, moments: Tensor, variance_floor: Tensor) -> PrunedGMM:
    """Each covariance also counts D frames without correlations, so that it can be inverted however few it saw.

    A Gaussian that saw next to nothing keeps its mean and variances.
    """
    old, dimension = gmm.selector, gmm.means.shape[1]
    seen, counts = moments[:, 0, :1] > 2, moments[:, 0, :1].clamp_min(1e-6)
    offsets = moments[:, 0, 1:] / counts * seen
    covariances = moments[:, 1:, 1:] / counts[..., None] - offsets[..., None] * offsets[:, None]
    variances = covariances.diagonal(dim1=1, dim2=2).maximum(variance_floor).where(seen, old.variances)
    shares = (seen * counts / (counts + dimension)).clamp_max(_LARGEST_CORRELATION)
    covariances = torch.diagonal_scatter(shares[..., None] * covariances, variances, dim1=1, dim2=2)
    weights, means = (part.to(old.means) for part in (counts[:, 0] / counts.sum(), old.means + offsets))
    return PrunedGMM.of(weights, means, covariances, gmm.top)


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest of each row and their columns, in any order. NumPy finds them five times as fast."""
    if is_tuned_for(values):
        array = values.numpy()
        places = np.flatnonzero(array >= np.partition(array, -count)[:, -count, None])
        if len(places) == count * len(array) and not np.isnan(array[:, 0]).any():  # or else there are ties
            by_row = places.reshape(-1, count)
            return torch.from_numpy(array.take(by_row)), torch.from_numpy(by_row % array.shape[1])
    return values.topk(count)


def _whitened(
    frames: Tensor, groups: Groups, rows: Tensor, means: Tensor, roots: Tensor, lengths_only: bool = False
) -> Tensor:
    """(frames[row] − means[c]) @ roots[c] for each slot, whose group is the Gaussian c and whose frame `rows` gives."""
    results, centres, is_tuned, factors = [], means[:, None], is_tuned_for(frames), operand(roots)
    for gaussian, its_rows in zip(groups.keys, groups.split(rows), strict=True):
        offsets = embedding(its_rows, frames).sub_(centres[gaussian])
        if is_tuned:
            product = torch.empty_like(offsets)
            products(operand(offsets[None]), factors[gaussian], operand(product[None]))
        else:
            product = (offsets @ roots[gaussian]).flatten(0, -2)
        results.append(torch.linalg.vector_norm(product, dim=1) if lengths_only else product)
    return torch.cat(results)
