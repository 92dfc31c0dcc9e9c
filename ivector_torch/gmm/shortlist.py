"""A mixture in which each frame sees only a shortlist of the Gaussians."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.gmm.mixture import DiagonalGMM, Moments
from ivector_torch.kernels import is_tuned_for
from ivector_torch.kernels.densities import Densities
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.shortlists import ShortlistKernel

_BLOCKS_AT_ONCE = 16  # a block of frames is divided among the lists, and each part should still be large
_LEAST_FRAMES = 512  # an utterance's sums take as much memory as so many frames do


class ShortlistGMM(DiagonalGMM):
    """The best Gaussian of a small `selector` picks a frame's list. The posteriors of all other Gaussians are zero."""

    selector: DiagonalGMM  # of K Gaussians
    lists: Tensor  # [K, S]

    def __init__(self, weights: Tensor, means: Tensor, variances: Tensor, selector: DiagonalGMM, lists: Tensor) -> None:
        super().__init__(weights, means, variances)
        if lists.dim() != 2 or selector.means.shape != (len(lists), means.shape[1]):
            raise InputError("shortlists need a selector with means [K, D], and lists [K, S]")
        self.add_parts(selector=selector, lists=lists)

    def choose(self, expanded: Tensor) -> Tensor:
        """Each frame's list: [..., 2D + 1] to [...]."""
        coefficients = self.derived("selection", lambda: self.selector.coefficients_about(self.centre).T.contiguous())
        return matmul(expanded.detach(), coefficients).argmax(-1)

    def densities(self, expanded: Tensor) -> Densities:
        """Of all Gaussians, masked afterwards. On a GPU that is fast, and it never waits for the device."""

        def masks() -> Tensor:
            return self.means.new_full((len(self.lists), len(self.means)), -math.inf).scatter_(1, self.lists, 0)

        return Densities.of(self.log2_joint(expanded) + self.derived("masks", masks)[self.choose(expanded)].mT)

    @property
    def batch_limits(self) -> tuple[int, int]:
        sorts_frames = is_tuned_for(self.means)
        return (_BLOCKS_AT_ONCE * self.block_frames, _LEAST_FRAMES) if sorts_frames else super().batch_limits

    def moments(self, utterances: Sequence[Tensor], second_order: bool) -> Moments:
        if not is_tuned_for(self.means):
            return super().moments(utterances, second_order)
        tuned = self.derived("kernel", lambda: ShortlistKernel(self.lists, self.coefficients_about(self.centre)))
        expanded, lengths = self.expand(torch.cat(list(utterances))), torch.tensor([len(one) for one in utterances])
        return Moments(*tuned.moments(expanded, self.choose(expanded), lengths, second_order))
