"""The CPU's form of a batch of symmetric matrices, at about half the memory and arithmetic.

Each matrix is its upper triangle, cut into strips of rows. A strip of the whole batch, [n, rows, R − top], is dense,
so sums over Gaussians or utterances are plain matrix products.
"""

import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.memory import allocate, block_size
from ivector_torch.core.parallel import for_blocks, map_blocks, worker_count
from ivector_torch.core.spans import spans
from ivector_torch.kernels.cholesky import STRIP_ROWS, Cholesky, strip_rows
from ivector_torch.kernels.narrow import operand, products
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.symmetric import DenseBatch, Solution

_PANEL_COLUMNS = 64
_FEW_UNKNOWNS = 1600  # in a batch. Up to here LAPACK beats the strips' many calls: measured at ranks 50 to 600, on AVX2


class StripBatch:
    """See `kernels.symmetric.SymmetricBatch` for what each method computes."""

    storage: Tensor

    def __init__(self, strip: Callable[[int], Tensor], rank: int) -> None:
        self.strip, self.rank, self.indices = strip, rank, range(len(strip_rows(rank)))

    @classmethod
    def of(cls, strips: Sequence[Tensor]) -> Self:
        return cls(strips.__getitem__, strips[0].shape[2])

    @classmethod
    def zeros(cls, count: int, rank: int, like: Tensor) -> Self:
        shapes = [(count, rows.stop - rows.start, rank - rows.start) for rows in strip_rows(rank)]
        storage = allocate(like, sum(map(math.prod, shapes))).zero_()
        pieces = storage.split(list(map(math.prod, shapes)))
        batch = cls.of([piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)])
        batch.storage = storage
        return batch

    @classmethod
    def gram(cls, matrix: Tensor, variances: Tensor, transient: bool = False) -> Self:
        """A transient one computes each strip anew whenever it is read."""
        rank, all_rows = matrix.shape[2], strip_rows(matrix.shape[2])

        def strip(index: int) -> Tensor:
            rows = all_rows[index]
            scaled = matrix[..., rows] / variances[..., None]
            result = allocate(scaled, len(scaled), scaled.shape[2], rank - rows.start)
            products(operand(scaled.mT), operand(matrix[..., rows.start :]), operand(result))
            return result

        return cls(strip, rank) if transient else cls.of(list(map_blocks(strip, range(len(all_rows)), matrix.device)))

    def __getitem__(self, which: slice) -> Self:
        return self.of(self._strips(which))

    def _strips(self, which: slice) -> list[Tensor]:
        return [self.strip(index)[which] for index in self.indices]

    def dense(self) -> Tensor:
        strips = map(self.strip, self.indices)
        upper = torch.cat([torch.nn.functional.pad(strip, (self.rank - strip.shape[2], 0)) for strip in strips], 1)
        return upper.triu() + upper.triu(1).mT

    def weighted_sums(self, weights: Tensor) -> Self:
        def combine(index: int) -> Tensor:
            terms = self.strip(index)
            return matmul(weights, terms.flatten(1)).unflatten(1, terms.shape[1:])

        return self.of(list(map_blocks(combine, self.indices, weights.device)))

    def add_weighted_sums(self, weights: Tensor, terms: Self) -> None:
        transposed = weights.T.contiguous()

        def add(index: int) -> None:
            self.strip(index).flatten(1).add_(matmul(transposed, terms.strip(index).flatten(1)))

        for_blocks(add, self.indices, weights.device)

    def add_identity(self, scales: Tensor | float) -> None:
        for index in self.indices:
            self.strip(index).diagonal(dim1=1, dim2=2).add_(scales)

    def solve(self, right: Tensor, into_second_moments: bool = False) -> Solution:
        if right.numel() <= _FEW_UNKNOWNS and not into_second_moments:
            return DenseBatch(self.dense()).solve(right)
        values = torch.empty_like(right)

        def finish(factors: Cholesky, block: slice) -> None:
            found = factors.second_moments(self._strips(block)) if into_second_moments else factors.solve()
            values[block] = found[..., 0]

        quadratic_forms, *rest = self._factor_in_blocks(right[..., None], finish)
        return Solution(values, quadratic_forms[:, 0], *rest)

    def solve_rows(self, rows: Tensor, lower: Tensor | None, out: Tensor) -> Solution:
        # The triangular matrix as groups of columns, each without the zeros above it, by their first column.
        lefts = range(0, self.rank, _PANEL_COLUMNS)
        panels = {} if lower is None else {n: lower[n:, n : n + _PANEL_COLUMNS].contiguous() for n in lefts}

        @np.errstate(all="ignore")  # the rows of a matrix that is not definite may be NaN
        def finish(factors: Cholesky, block: slice) -> None:
            solved = factors.solve().mT
            if lower is None:
                out[block] = solved
            for left, panel in panels.items():
                products(
                    operand(solved[..., left:]), operand(panel), operand(out[block, :, left:][..., :_PANEL_COLUMNS])
                )

        return Solution(out, *self._factor_in_blocks(rows.mT, finish))

    def _factor_in_blocks(self, right: Tensor, finish: Callable[[Cholesky, slice], None]) -> list[Tensor]:
        """`finish` uses each block's factors while they are in the cache. Returns the last three of a `Solution`."""

        def factor(block: slice) -> tuple[Tensor, Tensor, Tensor]:
            factors = Cholesky(self._strips(block), right[block])
            finish(factors, block)
            return factors.quadratic_forms, factors.half_log_determinants, factors.definite

        results = map_blocks(factor, system_blocks(len(right), self.rank, right.device), right.device)
        return [torch.cat(column) for column in zip(*results, strict=True)]


def system_blocks(count: int, rank: int, device: torch.device) -> list[slice]:
    """Blocks that are large enough to hide the cost of the many calls, and that leave work for every core."""
    # A step reads a quarter of each matrix at most, and only that has to stay in the cache.
    workers, size = worker_count(device), block_size(rank * (rank + STRIP_ROWS), device)
    rounds = max(1, math.ceil(count / size / workers))
    return spans(count, max(math.ceil(count / (rounds * workers)), size // 4, 1))
