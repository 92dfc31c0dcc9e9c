"""A Gaussian mixture with diagonal covariances."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.errors import InputError
from ivector_torch.linalg import kernel, matmul, reused_size
from ivector_torch.memory import block_size
from ivector_torch.model import Model

LN2 = math.log(2)
_NEGLIGIBLE = -60.0  # log₂ of the least posterior: smaller ones lead to denormal numbers, which slow the next product


class Densities(NamedTuple):
    """Each Gaussian's weighted density, relative to the frame's largest. The posteriors are relative / total."""

    relative: Tensor  # [..., C, N]
    total: Tensor  # [..., N]
    log2_largest: Tensor  # [..., N]

    @staticmethod
    def of(log2_joint: Tensor) -> "Densities":
        """This overwrites its argument."""
        # In two stages, which read along the rows: torch's own walk down the columns is up to twice as slow.
        folded = log2_joint.detach().unflatten(-2, (math.gcd(log2_joint.shape[-2], 32), -1))
        best = folded.amax(-3).amax(-2, keepdim=True)
        relative = log2_joint.sub_(best).clamp_min_(_NEGLIGIBLE).exp2_()
        return Densities(relative, relative.sum(-2), best.squeeze(-2))

    def log_likelihood(self) -> Tensor:
        return self.total.log() + LN2 * self.log2_largest

    def weigh(self, values: Tensor) -> Tensor:
        """Σ_t γ_tc values_t: [..., N, K] to [..., C, K]. Dividing the values is cheaper than forming γ."""
        return matmul(self.relative, values / self.total[..., None])


class Moments(NamedTuple):
    """Sums of γ times the expanded frames."""

    linear: Tensor  # of [1, x], per utterance: [B, C, 1 + D]
    squares: Tensor | None  # of x², over all of them: [C, D]

    def plus(self, other: "Moments") -> "Moments":
        squares = None if self.squares is None or other.squares is None else self.squares + other.squares
        return Moments(self.linear + other.linear, squares)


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

    @property
    def block_frames(self) -> int:
        """How many frames to process at a time."""
        frames = block_size(4 * max(len(self.means), 2 * self.means.shape[1]), self.means.device)
        return reused_size(frames - frames // 16)

    def expand(self, frames: Tensor) -> Tensor:
        """[1, x, x²] about the centre: [..., D] to [..., 2D + 1]. Log-likelihoods and statistics are linear in it."""
        if frames.shape[-1] != self.means.shape[1]:
            raise InputError(f"the features have {frames.shape[-1]} dimensions, but the UBM has {self.means.shape[1]}")
        centred = frames.to(self.means.dtype) - self.centre
        return torch.cat([torch.ones_like(centred[..., :1]), centred, centred * centred], -1)

    def log2_joint(self, expanded: Tensor) -> Tensor:
        """log₂ π_c N(x; m_c, Σ_c) of expanded frames: [..., N, 2D + 1] to [..., C, N].

        Base 2 because exp2 is the cheapest exponential; Gaussians first because the statistics then need no transpose.
        """
        return matmul(self.derived("coefficients", lambda: self.coefficients_about(self.centre)), expanded.mT)

    def coefficients_about(self, centre: Tensor) -> Tensor:
        """[C, 2D + 1], for frames that were expanded about `centre`."""
        means, variances = (self.means - centre).double(), self.variances.double()
        normalizer = (means.square() / variances + (2 * math.pi * variances).log()).sum(1) / 2
        constant = self.weights.double().clamp_min(1e-30).log() - normalizer
        return (torch.cat([constant[:, None], means / variances, -0.5 / variances], 1) / LN2).to(self.means.dtype)

    def densities(self, expanded: Tensor) -> Densities:
        return Densities.of(self.log2_joint(expanded))

    @property
    def batch_limits(self) -> tuple[int, int]:
        """The most frames for one call of `moments`, and the least that an utterance counts as."""
        return self.block_frames, 0

    def moments(self, utterances: Sequence[Tensor], second_order: bool) -> Moments:
        """Of utterances of similar length."""
        first = 1 + self.means.shape[1]
        padded = utterances[0].new_zeros(
            len(utterances), reused_size(max(1, *map(len, utterances))), utterances[0].shape[1]
        )
        for row, frames in enumerate(utterances):
            padded[row, : len(frames)] = frames
        expanded = self.expand(padded)
        for row, frames in enumerate(utterances):
            expanded[row, len(frames) :] = 0  # padding adds nothing, whatever its posteriors
        sums = self.densities(expanded).weigh(expanded if second_order else expanded[..., :first])
        return Moments(sums[..., :first], sums.detach()[..., first:].sum(0) if second_order else None)

    @kernel
    def log_likelihood(self, frames: Tensor) -> Tensor:
        """[N, D] to [N]."""
        return self.densities(self.expand(frames)).log_likelihood()

    @kernel
    def forward(self, frames: Tensor) -> Tensor:
        """Frame posteriors: [N, D] to [N, C]."""
        relative, total, _ = self.densities(self.expand(frames))
        return (relative / total).T
