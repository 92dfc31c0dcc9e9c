"""Batches of symmetric R×R matrices: the plain form, and the CPU's in strips at about half the memory and work.

In strips, each matrix is its upper triangle, cut into groups of rows. A strip of the whole batch, [n, rows, R − top],
is dense, so sums over Gaussians or utterances are plain matrix products. So is nearly all the arithmetic of solving,
which runs much faster than LAPACK does at these sizes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.linalg import identity
from ivector_torch.core.memory import allocate, batch_size, block_size, round_up, spans
from ivector_torch.core.parallel import for_blocks, map_blocks, worker_count
from ivector_torch.core.precision import Rounding
from ivector_torch.kernels.products import Operand, add_product, as_factor, as_tensor, matmul, operand, products

_STRIP_ROWS = 16
_VECTOR = 16  # products are much faster on rows of whole SIMD vectors, so the right-hand sides are padded with zeros
_FEW_UNKNOWNS = 1600  # in a batch. Up to here LAPACK beats the strips' many calls: measured at ranks 50 to 600, on AVX2
# Of a squared Cholesky pivot over its diagonal entry. On the principal axes, speech gives 0.05 to 0.6. It is less, and
# rounding errors grow, for a long recording that meets only a few Gaussians.
_LEAST_PIVOT = 0.02


class Solution(NamedTuple):
    """Of systems A x = b. Where a matrix is not positive definite, its other results mean nothing."""

    values: Tensor  # x = A⁻¹b
    quadratic_forms: Tensor  # bᵀA⁻¹b
    pivots: Tensor  # the diagonal of A's Cholesky factor [n, R]
    definite: Tensor  # [n]

    def tolerates_rounding(self, diagonal: Tensor) -> bool:
        """Whether all the matrices, whose diagonals [n, R] these are, are far enough from singular."""
        return bool(((self.pivots.square() >= _LEAST_PIVOT * diagonal).all(1) & self.definite).all())


class SymmetricBatch:
    """n matrices A_i, in the plain form."""

    def __init__(self, storage: Tensor) -> None:
        self.storage = storage  # [n, R, R]. In any form that `zeros` made, it holds all the numbers

    @classmethod
    def zeros(cls, count: int, rank: int, like: Tensor) -> Self:
        return cls(like.new_zeros(count, rank, rank))

    @classmethod
    def gram(cls, matrix: Tensor, variances: Tensor, transient: bool = False, rounding: Rounding = "float32") -> Self:
        """T_iᵀ Σ_i⁻¹ T_i, for T [n, D, R] and diagonal Σ [n, D]. If `transient`, memory matters more than time."""
        return cls(as_factor((matrix / variances[..., None]).mT @ matrix, rounding))

    def __getitem__(self, which: slice) -> Self:
        return type(self)(self.storage[which])

    def dense(self) -> Tensor:
        return self.storage

    def weighted_sums(self, weights: Tensor, rounding: Rounding = "float32") -> Self:
        """Σ_i weights[b, i] A_i, for each row b."""
        sums = matmul(weights, self.storage.flatten(1), rounding).to(weights.dtype)
        return type(self)(sums.unflatten(1, self.storage.shape[1:]))

    def add_weighted_sums(self, weights: Tensor, terms: Self, rounding: Rounding = "float32") -> None:
        """A_i += Σ_b weights[b, i] terms_b."""
        add_product(self.storage.flatten(1), weights.T, terms.storage.flatten(1), rounding)

    def diagonal(self) -> Tensor:
        """A copy, [n, R]."""
        return self.storage.diagonal(dim1=1, dim2=2).clone()

    def add_identity(self, scales: Tensor | float) -> None:
        """A_i += scales[i] I, for scales [n, 1] or one number."""
        self.storage.diagonal(dim1=1, dim2=2).add_(scales)

    def solve(self, right: Tensor, into_second_moments: bool = False) -> Solution:
        """For one right-hand side each, [n, R]. With `into_second_moments`, each A becomes A⁻¹ + x xᵀ."""
        factor, (values, quadratic_forms, *rest) = self._solve(right[..., None])
        if into_second_moments:
            inverse_factor = torch.linalg.solve_triangular(factor, identity(factor.shape[1], factor), upper=False)
            self.storage = (inverse_factor.mT @ inverse_factor).addcmul_(values, values.mT)
        return Solution(values[..., 0], quadratic_forms[:, 0], *rest)

    def solve_rows(self, rows: Tensor, out: Tensor) -> Solution:
        """out = rows A⁻¹, for rows [n, K, R]."""

        def solve_block(block: slice) -> tuple[Tensor, ...]:
            _, (values, *rest) = self[block]._solve(rows[block].mT)
            out[block] = values.mT
            return tuple(rest)

        count, sides, rank = rows.shape
        blocks = spans(count, batch_size(rows.element_size() * rank * (2 * rank + 4 * sides), rows.device))
        return Solution(out, *map(torch.cat, zip(*map(solve_block, blocks), strict=True)))

    def _solve(self, right: Tensor) -> tuple[Tensor, Solution]:
        factor, failures = torch.linalg.cholesky_ex(self.storage)
        halfway = torch.linalg.solve_triangular(factor, right, upper=False)
        values = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
        pivots = factor.diagonal(dim1=1, dim2=2).clone()
        return factor, Solution(values, halfway.square().sum(1), pivots, (failures == 0) & pivots.isfinite().all(1))


def _strip_rows(rank: int) -> list[slice]:
    return [slice(top, min(top + _STRIP_ROWS, rank)) for top in range(0, rank, _STRIP_ROWS)]


class _Cholesky:
    """A = UᵀU for the strips of matrices A [n, R, R], together with Z = U⁻ᵀB for right-hand sides B [n, R, K].

    Where a matrix is not positive definite, `definite` says so and its other results mean nothing.
    """

    @np.errstate(all="ignore")
    def __init__(self, strips: Sequence[Tensor], right: Tensor) -> None:
        count, self.rank, self.sides = right.shape
        rank, end = self.rank, self.rank + self.sides
        width = round_up(end, _VECTOR)
        self._work = allocate(right, count, width, width)  # [U Z]; the rows below are room for `second_moments`
        self._scratch = right.new_empty(count, _STRIP_ROWS, width)
        self._steps: list[tuple[slice, Operand]] = []  # each strip's rows, and −U⁻ᵀ of its diagonal block
        work, scratch, targets = operand(self._work), operand(self._scratch), operand(right)
        negative_identity, failures = -identity(_STRIP_ROWS, right), []
        for rows, strip in zip(_strip_rows(rank), strips, strict=True):
            top, height = rows.start, rows.stop - rows.start
            excess = scratch[:, :height]  # what the rows above explain, less [A B]
            products(work[:, :top, rows].swapaxes(1, 2), work[:, :top, top:], excess[..., top:])
            excess[..., top:rank] -= operand(strip.to(right.dtype))
            excess[..., rank:end] -= targets[:, rows]
            block, failure = torch.linalg.cholesky_ex(as_tensor(-excess[..., rows]).mT)
            if height < _STRIP_ROWS:
                negative_identity = negative_identity[:height, :height]
            inverse = operand(torch.linalg.solve_triangular(block, negative_identity, upper=False))
            products(inverse, excess[..., top:], work[:, rows, top:])
            self._steps.append((rows, inverse))
            failures.append(failure)
        self.pivots = self._work.diagonal(dim1=1, dim2=2)[:, :rank].clone()
        self.definite = ~torch.stack(failures).any(0) & self.pivots.log().sum(1).isfinite()  # [n]
        self.quadratic_forms = self._work[:, :rank, rank:end].square().sum(1)  # the diagonal of BᵀA⁻¹B [n, K]

    @np.errstate(all="ignore")
    def solve(self) -> Tensor:
        """A⁻¹B [n, R, K], from [U Z] [X; −I] = 0."""
        end, columns = self.rank + self.sides, 1 if self.sides == 1 else round_up(self.sides, _VECTOR)
        solution = self._work.new_empty(len(self._work), end, columns)
        solution[:, self.rank :] = -identity(columns, solution)[: self.sides]
        work, unknowns = operand(self._work), operand(solution)
        scratch = operand(solution.new_empty(len(solution), _STRIP_ROWS, columns))
        for rows, inverse in reversed(self._steps):
            known = scratch[:, : rows.stop - rows.start]
            products(work[:, rows, rows.stop : end], unknowns[:, rows.stop :], known)
            products(inverse.swapaxes(1, 2), known, unknowns[:, rows])
        return solution[:, : self.rank, : self.sides]

    @np.errstate(all="ignore")
    def second_moments(self, out: Sequence[Tensor]) -> Tensor:
        """X = A⁻¹B, with A⁻¹ + XXᵀ written to `out`. This uses the factor up.

        With V = [U Z; 0 I], the inverse of VᵀV is [A⁻¹ + XXᵀ, −X; −Xᵀ, I]. It grows upward from that last corner.
        """
        rank, work, scratch = self.rank, operand(self._work), operand(self._scratch)
        self._work[:, rank:, rank:] = identity(work.shape[1] - rank, self._work)
        for (rows, inverse), strip in zip(reversed(self._steps), reversed(out), strict=True):
            rest, known = slice(rows.stop, None), scratch[:, : rows.stop - rows.start]
            products(work[:, rows, rest], work[:, rest, rest], known[..., rest])
            corner = known[..., rows]
            corner[:] = inverse  # in row order, which the next product needs to be fast
            products(known[..., rest].swapaxes(1, 2), corner, work[:, rest, rows])  # cheaper than transposing the rows
            products(work[:, rows, rest], work[:, rest, rows], corner)
            corner += inverse
            products(inverse.swapaxes(1, 2), known[..., rows.start :], work[:, rows, rows.start :])
            strip.copy_(self._work[:, rows, rows.start : rank])
        return -self._work[:, :rank, rank : rank + self.sides]


class StripBatch(SymmetricBatch):
    """The tuned form."""

    def __init__(self, strip: Callable[[int], Tensor], rank: int) -> None:
        self.strip, self.rank, self.indices = strip, rank, range(len(_strip_rows(rank)))

    @classmethod
    def of(cls, strips: Sequence[Tensor]) -> Self:
        return cls(strips.__getitem__, strips[0].shape[2])

    @classmethod
    def zeros(cls, count: int, rank: int, like: Tensor) -> Self:
        shapes = [(count, rows.stop - rows.start, rank - rows.start) for rows in _strip_rows(rank)]
        storage = allocate(like, sum(map(math.prod, shapes))).zero_()
        pieces = storage.split(list(map(math.prod, shapes)))
        batch = cls.of([piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)])
        batch.storage = storage
        return batch

    @classmethod
    def gram(cls, matrix: Tensor, variances: Tensor, transient: bool = False, rounding: Rounding = "float32") -> Self:
        """A transient one computes each strip anew whenever it is read."""
        rank, all_rows = matrix.shape[2], _strip_rows(matrix.shape[2])

        def strip(index: int) -> Tensor:
            rows = all_rows[index]
            scaled = matrix[..., rows] / variances[..., None]
            result = allocate(scaled, len(scaled), scaled.shape[2], rank - rows.start)
            products(operand(scaled.mT), operand(matrix[..., rows.start :]), operand(result))
            return as_factor(result, rounding)

        return cls(strip, rank) if transient else cls.of(list(map_blocks(strip, range(len(all_rows)), matrix.device)))

    def __getitem__(self, which: slice) -> Self:
        return self.of(self._strips(which))

    def _strips(self, which: slice) -> list[Tensor]:
        return [self.strip(index)[which] for index in self.indices]

    def dense(self) -> Tensor:
        strips = map(self.strip, self.indices)
        upper = torch.cat([torch.nn.functional.pad(strip, (self.rank - strip.shape[2], 0)) for strip in strips], 1)
        return upper.triu() + upper.triu(1).mT

    def weighted_sums(self, weights: Tensor, rounding: Rounding = "float32") -> Self:
        factor = as_factor(weights, rounding)

        def combine(index: int) -> Tensor:
            terms = self.strip(index)
            return matmul(factor, terms.flatten(1), rounding).unflatten(1, terms.shape[1:])

        return self.of(list(map_blocks(combine, self.indices, weights.device)))

    def add_weighted_sums(self, weights: Tensor, terms: Self, rounding: Rounding = "float32") -> None:
        factor = as_factor(weights.T, rounding).contiguous()

        def add(index: int) -> None:
            add_product(self.strip(index).flatten(1), factor, terms.strip(index).flatten(1), rounding)

        for_blocks(add, self.indices, weights.device)

    def diagonal(self) -> Tensor:
        return torch.cat([self.strip(index).diagonal(dim1=1, dim2=2) for index in self.indices], 1)

    def add_identity(self, scales: Tensor | float) -> None:
        for index in self.indices:
            self.strip(index).diagonal(dim1=1, dim2=2).add_(scales)

    def solve(self, right: Tensor, into_second_moments: bool = False) -> Solution:
        if right.numel() <= _FEW_UNKNOWNS and not into_second_moments:
            return SymmetricBatch(self.dense().to(right.dtype)).solve(right)
        rows = right[:, None]
        values, quadratic_forms, *rest = self.solve_rows(rows, torch.empty_like(rows), into_second_moments)
        return Solution(values[:, 0], quadratic_forms[:, 0], *rest)

    def solve_rows(self, rows: Tensor, out: Tensor, into_second_moments: bool = False) -> Solution:
        def solve_block(block: slice) -> tuple[Tensor, Tensor, Tensor]:
            factors = _Cholesky(strips := self._strips(block), rows[block].mT)
            out[block] = (factors.second_moments(strips) if into_second_moments else factors.solve()).mT
            return factors.quadratic_forms, factors.pivots, factors.definite

        results = map_blocks(solve_block, system_blocks(len(rows), self.rank, rows.device), rows.device)
        return Solution(out, *map(torch.cat, zip(*results, strict=True)))


def system_blocks(count: int, rank: int, device: torch.device) -> list[slice]:
    """Blocks that are large enough to hide the cost of the many calls, and that leave work for every core."""
    # A step reads a quarter of each matrix at most, and only that has to stay in the cache.
    workers, size = worker_count(device), block_size(rank * (rank + _STRIP_ROWS), device)
    rounds = max(1, math.ceil(count / size / workers))
    return spans(count, max(math.ceil(count / (rounds * workers)), size // 4, 1))
