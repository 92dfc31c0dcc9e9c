"""A Gaussian mixture with diagonal covariances."""

import math

import torch
from torch import Tensor
from torch.nn.functional import threshold

from ivector_torch.errors import InputError
from ivector_torch.linalg import kernel, matmul
from ivector_torch.model import Model

NEGLIGIBLE_POSTERIOR = 1e-20  # smaller ones lead to denormal numbers, which slow the next product badly


class DiagonalGMM(Model):
    weights: Tensor  # [C]
    means: Tensor  # [C, D]
    variances: Tensor  # [C, D]

    def __init__(self, weights: Tensor, means: Tensor, variances: Tensor) -> None:
        if means.dim() != 2 or variances.shape != means.shape or weights.shape != means.shape[:1]:
            raise InputError("a mixture needs weights [C], means [C, D] and variances [C, D]")
        super().__init__(weights=weights, means=means, variances=variances)

    @property
    def centre(self) -> Tensor:
        """The mixture's mean [D]. Squares are taken about it, so an offset in the features costs no precision."""
        return self.derived("centre", lambda: (self.weights[:, None] * self.means).sum(0))

    def expand(self, frames: Tensor) -> Tensor:
        """[1, x, x²] about the centre: [..., D] to [..., 2D + 1]. Log-likelihoods and statistics are linear in it."""
        if frames.shape[-1] != self.means.shape[1]:
            raise InputError(f"the features have {frames.shape[-1]} dimensions, but the UBM has {self.means.shape[1]}")
        centred = frames.to(self.means.dtype) - self.centre
        return torch.cat([torch.ones_like(centred[..., :1]), centred, centred * centred], -1)

    def log_joint(self, expanded: Tensor) -> Tensor:
        """log π_c N(x; m_c, Σ_c) of expanded frames: [N, 2D + 1] to [N, C]."""
        return matmul(expanded, self.derived("coefficients", self._coefficients))

    def _coefficients(self) -> Tensor:
        means, variances = (self.means - self.centre).double(), self.variances.double()
        normalizer = (means.square() / variances + (2 * math.pi * variances).log()).sum(1) / 2
        constant = self.weights.double().clamp_min(1e-30).log() - normalizer
        return torch.cat([constant[None], (means / variances).T, -0.5 / variances.T]).to(self.means.dtype)

    @kernel
    def log_likelihood(self, frames: Tensor) -> Tensor:
        """[N, D] to [N]."""
        return self.log_joint(self.expand(frames)).logsumexp(1)

    @kernel
    def forward(self, frames: Tensor) -> Tensor:
        """Frame posteriors: [N, D] to [N, C]."""
        return posteriors(self.log_joint(self.expand(frames)))


def posteriors(log_joint: Tensor) -> Tensor:
    """The softmax over Gaussians, with negligible values zeroed. Overwrites its input unless gradients are needed."""
    if log_joint.requires_grad:
        return threshold(log_joint.softmax(-1), NEGLIGIBLE_POSTERIOR, 0.0)
    return threshold(torch.softmax(log_joint, -1, out=log_joint), NEGLIGIBLE_POSTERIOR, 0.0, inplace=True)
