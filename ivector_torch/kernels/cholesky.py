"""Solving a batch of positive definite systems, a strip of rows at a time.

Nearly all the arithmetic is in batched products, which run much faster than LAPACK does at these sizes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.linalg import identity
from ivector_torch.core.memory import allocate
from ivector_torch.core.spans import round_up
from ivector_torch.kernels.narrow import Operand, as_tensor, operand, products, transposed

STRIP_ROWS = 16
_VECTOR = 16  # products are much faster on rows of whole SIMD vectors, so the right-hand sides are padded with zeros


def strip_rows(rank: int) -> list[slice]:
    return [slice(top, min(top + STRIP_ROWS, rank)) for top in range(0, rank, STRIP_ROWS)]


class Cholesky:
    """A = UᵀU for the strips of matrices A [n, R, R], together with Z = U⁻ᵀB for right-hand sides B [n, R, K].

    Where a matrix is not positive definite, `definite` says so and its other results mean nothing.
    """

    @np.errstate(all="ignore")
    def __init__(self, strips: Sequence[Tensor], right: Tensor) -> None:
        count, self.rank, self.sides = right.shape
        rank, end = self.rank, self.rank + self.sides
        width = round_up(end, _VECTOR)
        self._work = allocate(right, count, width, width)  # [U Z]; the rows below are room for `second_moments`
        self._scratch = right.new_empty(count, STRIP_ROWS, width)
        self._steps: list[tuple[slice, Operand]] = []  # each strip's rows, and −U⁻ᵀ of its diagonal block
        work, scratch, targets = operand(self._work), operand(self._scratch), operand(right)
        negative_identity, failures = -identity(STRIP_ROWS, right), []
        for rows, strip in zip(strip_rows(rank), strips, strict=True):
            top, height = rows.start, rows.stop - rows.start
            excess = scratch[:, :height]  # what the rows above explain, less [A B]
            products(transposed(work[:, :top, rows]), work[:, :top, top:], excess[..., top:])
            excess[..., top:rank] -= operand(strip)
            excess[..., rank:end] -= targets[:, rows]
            block, failure = torch.linalg.cholesky_ex(as_tensor(transposed(-excess[..., rows])))
            if height < STRIP_ROWS:
                negative_identity = negative_identity[:height, :height]
            inverse = operand(torch.linalg.solve_triangular(block, negative_identity, upper=False))
            products(inverse, excess[..., top:], work[:, rows, top:])
            self._steps.append((rows, inverse))
            failures.append(failure)
        self.half_log_determinants = self._work.diagonal(dim1=1, dim2=2)[:, :rank].log().sum(1)  # ½ log|A| [n]
        self.definite = ~torch.stack(failures).any(0) & self.half_log_determinants.isfinite()  # [n]
        self.quadratic_forms = self._work[:, :rank, rank:end].square().sum(1)  # the diagonal of BᵀA⁻¹B [n, K]

    @np.errstate(all="ignore")
    def solve(self) -> Tensor:
        """A⁻¹B [n, R, K], from [U Z] [X; −I] = 0."""
        end, columns = self.rank + self.sides, 1 if self.sides == 1 else round_up(self.sides, _VECTOR)
        solution = self._work.new_empty(len(self._work), end, columns)
        solution[:, self.rank :] = -identity(columns, solution)[: self.sides]
        work, found = operand(self._work), operand(solution)
        scratch = operand(solution.new_empty(len(solution), STRIP_ROWS, columns))
        for rows, inverse in reversed(self._steps):
            known = scratch[:, : rows.stop - rows.start]
            products(work[:, rows, rows.stop : end], found[:, rows.stop :], known)
            products(transposed(inverse), known, found[:, rows])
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
            products(transposed(known[..., rest]), corner, work[:, rest, rows])  # cheaper than transposing the rows
            products(work[:, rows, rest], work[:, rest, rows], corner)
            corner += inverse
            products(transposed(inverse), known[..., rows.start :], work[:, rows, rows.start :])
            operand(strip)[:] = work[:, rows, rows.start : rank]
        return -self._work[:, :rank, rank : rank + self.sides]
