"""The subspace, and the latent-Gaussian kernel behind extraction, training, adaptation and JFA."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.errors import InputError
from ivector_torch.gmm import Statistics
from ivector_torch.linalg import kernel, matmul
from ivector_torch.memory import allocate, batch_size, block_size, shrinking
from ivector_torch.model import Model
from ivector_torch.parallel import MAX_TASKS, for_blocks, map_blocks
from ivector_torch.spans import spans
from ivector_torch.thin import operand, products
from ivector_torch.tv.cholesky import Cholesky, system_blocks
from ivector_torch.tv.triangles import Triangles, strip_rows

_SMALL_GRAM = 2**25  # numbers


class Posterior(NamedTuple):
    means: Tensor  # E[w] [B, R]
    evidence: Tensor  # ½ E[w]ᵀ L E[w] − ½ log|L| [B]
    second_moments: Triangles | None  # E[w wᵀ]


class Subspace(Model):
    matrix: Tensor  # T [C, D, R]
    variances: Tensor  # Σ [C, D]
    ubm_variances: Tensor  # [C, D], the scale of Σ's floor and of a fresh start
    ubm_digest: Tensor  # `ubm` as bytes, so that it travels in the state dict
    counts: Tensor | None  # [C], the frames that it was trained on: the weight of its prior in a MAP update

    def __init__(
        self,
        matrix: Tensor,
        variances: Tensor,
        ubm_variances: Tensor | None = None,
        ubm: str = "",
        counts: Tensor | None = None,
    ) -> None:
        if matrix.dim() != 3 or matrix.shape[:2] != variances.shape:
            raise InputError("a subspace needs a matrix [C, D, R] and variances [C, D]")
        ubm_variances = variances if ubm_variances is None else ubm_variances
        super().__init__(matrix=matrix.contiguous(), variances=variances, ubm_variances=ubm_variances, counts=counts)
        self.register_buffer(
            "ubm_digest", torch.tensor(list(ubm.encode().ljust(16)), dtype=torch.uint8, device=matrix.device)
        )

    @property
    def ubm(self) -> str:
        """The fingerprint of the UBM whose statistics it reads, if known."""
        return self.derived("ubm", lambda: bytes(self.ubm_digest.tolist()).decode().strip())

    @property
    def rank(self) -> int:
        return self.matrix.shape[2]

    @property
    def batch_size(self) -> int:
        """Utterances at a time, within the memory budget."""
        item = self.matrix.element_size() * (self.rank**2 + 2 * self.variances.numel())
        return batch_size(item, self.matrix.device)

    @shrinking
    @kernel
    def forward(self, statistics: Statistics) -> Tensor:
        """The i-vectors [B, R]."""
        vectors = [self.posterior(statistics[batch]).means for batch in spans(len(statistics), self.batch_size)]
        return torch.cat([self.matrix.new_empty(0, self.rank), *vectors])

    @kernel
    def posterior(self, statistics: Statistics, second_moments: bool = False) -> Posterior:
        """The posterior of w for one batch. One Cholesky factor gives the mean, the determinant and the inverse."""
        self._check(statistics)
        statistics = statistics.to(self.matrix.device)
        precisions = self._precisions(statistics.counts.to(self.matrix.dtype), training=second_moments)
        linear = project(statistics.first.to(self.matrix.dtype), self.variances.reciprocal(), self.matrix)

        def infer(block: slice) -> tuple[Tensor, Tensor]:
            matrices = precisions[block]  # the second moments take their place
            factors = Cholesky(matrices, linear[block, :, None])
            means = factors.second_moments(matrices) if second_moments else factors.solve()
            evidence, sound = factors.quadratic_forms[:, 0] / 2 - factors.half_log_determinants, factors.definite
            return means[..., 0].where(sound[:, None], torch.nan), evidence.where(sound, torch.nan)

        blocks = system_blocks(len(linear), self.rank, linear.device)
        means, evidence = map(torch.cat, zip(*map_blocks(infer, blocks, linear.device), strict=True))
        return Posterior(means, evidence, precisions if second_moments else None)

    def _precisions(self, counts: Tensor, training: bool) -> Triangles:
        """L = I + Σ_c N_c T_cᵀ Σ_c⁻¹ T_c."""

        def gram(rows: slice) -> Tensor:
            scaled = self.matrix[..., rows] / self.variances[..., None]
            strip = allocate(scaled, len(scaled), scaled.shape[2], self.rank - rows.start)
            products(operand(scaled.mT), operand(self.matrix[..., rows.start :]), operand(strip))
            return strip

        def whole_gram() -> dict[int, Tensor]:
            strips = strip_rows(self.rank)
            return dict(zip((rows.start for rows in strips), map_blocks(gram, strips, counts.device), strict=True))

        # Training holds a second array of the size of TᵀΣ⁻¹T. Making a large one anew for each batch, strip by
        # strip, takes a tenth more time and halves the memory.
        is_large = len(self.matrix) * Triangles.elements(self.rank) > _SMALL_GRAM
        kept = self._derived.get("gram") if training and is_large else self.derived("gram", whole_gram)
        precisions = Triangles.combination(counts, lambda rows: kept[rows.start] if kept else gram(rows), self.rank)
        precisions.add_identity(1)
        return precisions

    def offsets(self, latent: Tensor) -> Tensor:
        """T w: [B, R] to [B, C, D]."""
        return matmul(latent, self.matrix.flatten(0, 1).T).unflatten(1, self.variances.shape)

    def _check(self, statistics: Statistics) -> None:
        if statistics.first.shape[1:] != self.variances.shape:
            found, expected = (" × ".join(map(str, t.shape[-2:])) for t in (statistics.first, self.variances))
            raise InputError(f"the statistics are {found} (Gaussians × dimensions), but the subspace is {expected}")
        if statistics.ubm and self.ubm and self.ubm != statistics.ubm:
            raise InputError("the statistics were collected with another UBM than the subspace was trained with")


def _gaussian_blocks(matrix: Tensor) -> list[slice]:
    size = block_size(4 * matrix.shape[1] * max(256, matrix.shape[2]), matrix.device)
    return spans(len(matrix), max(size, len(matrix) // MAX_TASKS))


def project(first: Tensor, scale: Tensor, matrix: Tensor) -> Tensor:
    """Σ_c (first_bc ∘ scale_bc) matrix_c: [B, C, D] and [C, D, R] to [B, R]. `scale` is [C, D] or [B, C, 1]."""

    def part(block: slice) -> Tensor:
        return matmul((first[:, block] * scale[..., block, :]).flatten(1), matrix[block].flatten(0, 1))

    return functools.reduce(torch.add, list(map_blocks(part, _gaussian_blocks(matrix), first.device)))


def add_outer(total: Tensor, first: Tensor, latent: Tensor, scale: Tensor | None = None) -> None:
    """total += Σ_b latent_b ⊗ (first_b ∘ scale_b), into [R, C, D]: in that order no large array is transposed."""
    transposed = latent.T.contiguous()

    def add(block: slice) -> None:
        scaled = first[:, block] if scale is None else first[:, block] * scale[:, block]
        total[:, block].flatten(1).add_(matmul(transposed, scaled.flatten(1)))

    for_blocks(add, _gaussian_blocks(total.permute(1, 2, 0)), first.device)
