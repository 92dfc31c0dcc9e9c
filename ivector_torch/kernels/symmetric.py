"""Batches of symmetric R×R matrices, with the operations that the total-variability model needs of them."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ivector_torch.core.linalg import identity
from ivector_torch.core.memory import batch_size
from ivector_torch.core.spans import spans


class Solution(NamedTuple):
    """Of systems A x = b. Where a matrix is not positive definite, its other results mean nothing."""

    values: Tensor  # x = A⁻¹b
    quadratic_forms: Tensor  # bᵀA⁻¹b
    half_log_determinants: Tensor  # ½ log|A| [n]
    definite: Tensor  # [n]


class SymmetricBatch(Protocol):
    """n matrices A_i. `DenseBatch` is the plain form, and `kernels.strips.StripBatch` the tuned one."""

    @classmethod
    def zeros(cls, count: int, rank: int, like: Tensor) -> Self: ...

    @classmethod
    def gram(cls, matrix: Tensor, variances: Tensor, transient: bool = False) -> Self:
        """T_iᵀ Σ_i⁻¹ T_i, for T [n, D, R] and diagonal Σ [n, D]. If `transient`, memory matters more than time."""

    @property
    def storage(self) -> Tensor:
        """Of a batch made by `zeros`: one tensor that holds all its numbers, to be summed over processes."""

    def __getitem__(self, which: slice) -> Self: ...

    def dense(self) -> Tensor:
        """[n, R, R]."""

    def weighted_sums(self, weights: Tensor) -> Self:
        """Σ_i weights[b, i] A_i, for each row b."""

    def add_weighted_sums(self, weights: Tensor, terms: Self) -> None:
        """A_i += Σ_b weights[b, i] terms_b."""

    def add_identity(self, scales: Tensor | float) -> None:
        """A_i += scales[i] I, for scales [n, 1] or one number."""

    def solve(self, right: Tensor, into_second_moments: bool = False) -> Solution:
        """For one right-hand side each, [n, R]. With `into_second_moments`, each A becomes A⁻¹ + x xᵀ."""

    def solve_rows(self, rows: Tensor, lower: Tensor | None, out: Tensor) -> Solution:
        """out = rows A⁻¹ lower, for rows [n, K, R] and a lower triangular matrix. None stands for the identity."""


@dataclass
class DenseBatch:
    storage: Tensor  # [n, R, R]

    @classmethod
    def zeros(cls, count: int, rank: int, like: Tensor) -> Self:
        return cls(like.new_zeros(count, rank, rank))

    @classmethod
    def gram(cls, matrix: Tensor, variances: Tensor, transient: bool = False) -> Self:
        return cls((matrix / variances[..., None]).mT @ matrix)

    def __getitem__(self, which: slice) -> Self:
        return type(self)(self.storage[which])

    def dense(self) -> Tensor:
        return self.storage

    def weighted_sums(self, weights: Tensor) -> Self:
        return type(self)((weights @ self.storage.flatten(1)).unflatten(1, self.storage.shape[1:]))

    def add_weighted_sums(self, weights: Tensor, terms: Self) -> None:
        self.storage.flatten(1).addmm_(weights.T, terms.storage.flatten(1))

    def add_identity(self, scales: Tensor | float) -> None:
        self.storage.diagonal(dim1=1, dim2=2).add_(scales)

    def solve(self, right: Tensor, into_second_moments: bool = False) -> Solution:
        factor, (values, quadratic_forms, *rest) = self._solve(right[..., None])
        if into_second_moments:
            inverse_factor = torch.linalg.solve_triangular(factor, identity(factor.shape[1], factor), upper=False)
            self.storage = (inverse_factor.mT @ inverse_factor).addcmul_(values, values.mT)
        return Solution(values[..., 0], quadratic_forms[:, 0], *rest)

    def solve_rows(self, rows: Tensor, lower: Tensor | None, out: Tensor) -> Solution:
        def solve_block(block: slice) -> tuple[Tensor, ...]:
            _, (values, *rest) = self[block]._solve(rows[block].mT)
            out[block] = values.mT if lower is None else values.mT @ lower
            return tuple(rest)

        count, sides, rank = rows.shape
        blocks = spans(count, batch_size(rows.element_size() * rank * (2 * rank + 4 * sides), rows.device))
        return Solution(out, *map(torch.cat, zip(*map(solve_block, blocks), strict=True)))

    def _solve(self, right: Tensor) -> tuple[Tensor, Solution]:
        factor, failures = torch.linalg.cholesky_ex(self.storage)
        halfway = torch.linalg.solve_triangular(factor, right, upper=False)
        values = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
        half_log_determinants = factor.diagonal(dim1=1, dim2=2).log().sum(1)
        definite = (failures == 0) & half_log_determinants.isfinite()
        return factor, Solution(values, halfway.square().sum(1), half_log_determinants, definite)
