"""Frame posteriors from log-likelihoods, without a pass that only normalises them."""

import math
from typing import NamedTuple

from torch import Tensor

from ivector_torch.kernels.products import matmul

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

    def weigh(self, values: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        """Σ_t γ_tc weights_t values_t: [..., N, K] to [..., C, K]. Scaling the values is cheaper than forming γ."""
        return matmul(self.relative, values * (weights / self.total)[..., None])
