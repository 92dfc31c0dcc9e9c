"""The UBM of an imported Kaldi extractor: pruned posteriors, and full covariances."""

import torch
from torch import Tensor

from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import kernel, sum_by
from ivector_torch.core.memory import shrinking
from ivector_torch.core.spans import spans
from ivector_torch.gmm.mixture import DiagonalGMM
from ivector_torch.gmm.statistics import Aligner, Statistics
from ivector_torch.kernels.densities import LN2

_FRAMES_PER_BLOCK = 2**16


class PrunedGMM(Aligner):
    """Its statistics are whitened by the extractor's own covariances, so the diagonal subspace kernel reads them."""

    trainable = ("means",)
    selector: DiagonalGMM  # shortlists the Gaussians
    precision_roots: Tensor | None  # [C, D, D], R Rᵀ = Σ⁻¹ of the full UBM; None if the selector is all there is
    means: Tensor  # [C, D], the extractor's
    whiteners: Tensor  # [C, D, D], W Wᵀ = Σ⁻¹ of the extractor
    top: int
    min_posterior: float

    def __init__(
        self,
        selector: DiagonalGMM,
        precision_roots: Tensor | None,
        means: Tensor,
        whiteners: Tensor,
        top: int = 20,
        min_posterior: float = 0.025,
    ) -> None:
        super().__init__(
            selector=selector,
            precision_roots=precision_roots,
            means=means,
            whiteners=whiteners,
            top=top,
            min_posterior=min_posterior,
        )

    @property
    def variances(self) -> Tensor:  # type: ignore[override]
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
        blocks = [
            selector.log2_joint(selector.expand(block)).T.topk(top) for block in frames.split(selector.block_frames)
        ]
        joint, gaussians = LN2 * torch.cat([b.values for b in blocks]), torch.cat([b.indices for b in blocks])
        if roots is not None:
            order, whitened = _whitened(
                frames,
                gaussians.flatten(),
                torch.arange(len(frames), device=frames.device).repeat_interleave(top),
                selector.means,
                roots,
                squared_norms=True,
            )
            constant = selector.weights.log() + roots.diagonal(dim1=1, dim2=2).log().sum(1)
            joint = constant[gaussians] - whitened[order.argsort()].view_as(gaussians) / 2
        posteriors = joint.softmax(1)
        posteriors = posteriors * (posteriors >= posteriors.amax(1, keepdim=True).clamp_max(self.min_posterior))
        return gaussians, posteriors / posteriors.sum(1, keepdim=True)

    @shrinking
    @kernel
    def statistics(self, frames: Frames, second_order: bool = True) -> Statistics:
        (components, dimension), device = self.means.shape, self.means.device
        values = frames.to(device).values.to(self.means.dtype)
        owners = torch.repeat_interleave(frames.lengths).to(device)
        counts, first = (
            values.new_zeros(len(frames) * components),
            values.new_zeros(len(frames) * components, dimension),
        )
        second = torch.zeros_like(self.means, dtype=torch.float64)
        for block in spans(len(values), _FRAMES_PER_BLOCK):
            gaussians, posteriors = self.shortlist(values[block])
            rows, slots = posteriors.nonzero(as_tuple=True)
            order, whitened = _whitened(values[block], gaussians[rows, slots], rows, self.means, self.whiteners)
            rows, slots = rows[order], slots[order]
            chosen, weights = gaussians[rows, slots], posteriors[rows, slots]
            cells, weighted = owners[block][rows] * components + chosen, weights[:, None] * whitened
            counts.index_add_(0, cells, weights)
            first.index_add_(0, cells, weighted)
            second += sum_by((weighted * whitened).detach(), chosen, components)
        return Statistics(counts.view(-1, components), first.view(-1, components, dimension), second)


def _whitened(
    frames: Tensor, gaussians: Tensor, rows: Tensor, means: Tensor, roots: Tensor, squared_norms: bool = False
) -> tuple[Tensor, Tensor]:
    """(frames[row] − means[c]) @ roots[c] for pairs (c, row), one product per Gaussian. Returns the order used too."""
    order = gaussians.argsort(stable=True)
    results = []
    for mean, root, own in zip(
        means, roots, rows[order].split(gaussians.bincount(minlength=len(means)).tolist()), strict=True
    ):
        if len(own):
            product = (frames.index_select(0, own) - mean) @ root
            results.append(product.square().sum(1) if squared_norms else product)
    return order, torch.cat(results)
