"""The UBM of an imported Kaldi extractor: pruned posteriors, and full covariances."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import kernel, sum_by
from ivector_torch.core.memory import block_size, send, shrinking
from ivector_torch.core.model import require, setting, tensor
from ivector_torch.core.spans import spans
from ivector_torch.gmm.mixture import DiagonalGMM
from ivector_torch.gmm.statistics import Aligner, Statistics
from ivector_torch.kernels.densities import LN2, Groups

_FRAMES_PER_BLOCK = 2**16  # on a CPU, where each Gaussian should get many of them


class PrunedGMM(Aligner):
    """Its statistics are whitened by the extractor's own covariances, so the diagonal subspace kernel reads them."""

    selector: DiagonalGMM  # shortlists the Gaussians
    precision_roots: Tensor | None = tensor(
        "C, D, D"
    )  # R Rᵀ = Σ⁻¹ of the full UBM; None if the selector is all there is
    means: Tensor = tensor("C, D", trainable=True)  # the extractor's
    whiteners: Tensor = tensor("C, D, D")  # W Wᵀ = Σ⁻¹ of the extractor
    top: int = setting(default=20, positive=True)
    min_posterior: float = 0.025

    @property
    def variances(self) -> Tensor:
        return torch.ones_like(self.means)

    def log_likelihood(self, frames: Tensor) -> Tensor:
        return self.selector.log_likelihood(frames)

    def forward(self, frames: Tensor) -> Tensor:
        gaussians, posteriors = self.shortlist(frames)
        return posteriors.new_zeros(len(frames), len(self.means)).scatter(1, gaussians, posteriors)

    @kernel
    def shortlist(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's shortlist of Gaussians [N, top], and their posteriors, of which most are zero."""
        selector, roots, top = self.selector, self.precision_roots, min(self.top, len(self.means))
        frames = send(frames, self.means.device).to(self.means.dtype)
        blocks = [
            selector.log2_joint(selector.expand(block)).T.topk(top) for block in frames.split(selector.block_frames)
        ]
        joint, gaussians = LN2 * torch.cat([b.values for b in blocks]), torch.cat([b.indices for b in blocks])
        if roots is not None:
            groups = Groups(gaussians.flatten(), len(roots))
            distances = _whitened(frames, groups, groups.items // top, selector.means, roots, squared_norms=True)
            constant = selector.weights.log() + roots.diagonal(dim1=1, dim2=2).log().sum(1)
            joint = constant[gaussians] - distances[groups.slots].view_as(gaussians) / 2
        posteriors = joint.softmax(1)
        posteriors = posteriors * (posteriors >= posteriors.amax(1, keepdim=True).clamp_max(self.min_posterior))
        return gaussians, posteriors / posteriors.sum(1, keepdim=True)

    @shrinking
    @kernel
    def statistics(self, frames: Frames, second_order: bool = True) -> Statistics:
        (components, dimension), device = self.means.shape, self.means.device
        values = frames.to(device).values.to(self.means.dtype)
        owners = send(torch.repeat_interleave(frames.lengths), device)
        counts, first = (
            values.new_zeros(len(frames) * components),
            values.new_zeros(len(frames) * components, dimension),
        )
        second = torch.zeros_like(self.means, dtype=torch.float64)
        size = _FRAMES_PER_BLOCK if values.is_cpu else block_size(16 * self.top * dimension, device)
        for block in spans(len(values), size):
            gaussians, posteriors = self.shortlist(values[block])
            rows, places = posteriors.nonzero(as_tuple=True)
            groups = Groups(gaussians[rows, places], components)
            rows, places = rows[groups.items], places[groups.items]
            whitened = _whitened(values[block], groups, rows, self.means, self.whiteners)
            chosen, weights = gaussians[rows, places], posteriors[rows, places] * groups.is_filled
            cells, weighted = owners[block][rows] * components + chosen, weights[:, None] * whitened
            counts.index_add_(0, cells, weights)
            first.index_add_(0, cells, weighted)
            second += sum_by((weighted * whitened).detach(), chosen, components)
        return Statistics(counts.view(-1, components), first.view(-1, components, dimension), second)

    def _check_stored(self) -> None:
        require(self.selector.means.shape == self.means.shape, "the selector is of another size than its UBM")
        require(0 <= self.min_posterior < 1, "min_posterior is not a probability")
        roots = self.precision_roots
        require(roots is None or roots.diagonal(dim1=1, dim2=2).min() > 0, "a precision is not positive definite")


def _whitened(
    frames: Tensor, groups: Groups, rows: Tensor, means: Tensor, roots: Tensor, squared_norms: bool = False
) -> Tensor:
    """(frames[row] − means[c]) @ roots[c] for each slot, whose group is the Gaussian c and whose frame `rows` gives."""
    results, centres = [], means[:, None]
    for gaussian, its_rows in zip(groups.keys, groups.split(rows), strict=True):
        product = ((embedding(its_rows, frames) - centres[gaussian]) @ roots[gaussian]).flatten(0, -2)
        results.append(product.square().sum(1) if squared_norms else product)
    return torch.cat(results)
