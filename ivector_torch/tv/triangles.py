"""One symmetric R×R matrix per Gaussian, at about half the memory and arithmetic."""

import torch
from torch import Tensor

from ivector_torch.linalg import identity, matmul
from ivector_torch.memory import allocate
from ivector_torch.parallel import for_blocks

STRIP_ROWS = 16


class Triangles:
    """The upper triangles of C matrices, cut into strips of rows.

    Each strip [C, rows, R − top] is a dense matrix, so sums over Gaussians or utterances are plain matrix
    products, and packing is a copy of rows with no index table. All strips are views of `storage`.
    """

    def __init__(self, count: int, rank: int, like: Tensor) -> None:
        self.rank = rank
        self.tops = range(0, rank, STRIP_ROWS)
        self.shapes = [(count, min(STRIP_ROWS, rank - top), rank - top) for top in self.tops]
        self.starts = [0]
        for _, rows, columns in self.shapes:
            self.starts.append(self.starts[-1] + count * rows * columns)
        self.storage = allocate(like, self.starts[-1])

    def _strip(self, index: int) -> Tensor:
        return self.storage[self.starts[index] : self.starts[index + 1]].view(self.shapes[index])

    def _region(self, matrices: Tensor, index: int) -> Tensor:
        top = self.tops[index]
        return matrices[:, top : top + STRIP_ROWS, top:]

    @staticmethod
    def gram(factors: Tensor) -> "Triangles":
        """A_cᵀ A_c for each matrix of [C, D, R]."""
        result = Triangles(len(factors), factors.shape[2], factors)

        def fill(index: int) -> None:
            top = result.tops[index]
            result._strip(index).baddbmm_(factors[..., top : top + STRIP_ROWS].mT, factors[..., top:], beta=0)

        for_blocks(fill, range(len(result.tops)), factors.device)
        return result

    def combine(self, weights: Tensor) -> Tensor:
        """Σ_c weights[b, c] M_c as [B, R, R], of which only the upper triangles are set."""
        matrices = allocate(weights, len(weights), self.rank, self.rank)

        def fill(index: int) -> None:
            strip = self._strip(index)
            self._region(matrices, index).copy_(matmul(weights, strip.flatten(1)).unflatten(1, strip.shape[1:]))

        for_blocks(fill, range(len(self.tops)), weights.device)
        return matrices

    def accumulate(self, weights: Tensor, matrices: Tensor) -> None:
        """M_c += Σ_b weights[b, c] matrices[b], reading only their upper triangles."""
        transposed = weights.T.contiguous()

        def add(index: int) -> None:
            self._strip(index).flatten(1).add_(matmul(transposed, self._region(matrices, index).flatten(1)))

        for_blocks(add, range(len(self.tops)), weights.device)

    def add_identity(self, scales: Tensor) -> None:
        """M_c += scales[c] I."""
        for index in range(len(self.tops)):
            self._strip(index).diagonal(dim1=1, dim2=2).add_(scales[:, None])

    def unpack(self, which: slice) -> Tensor:
        """Some of the matrices as [n, R, R], of which only the upper triangles are set."""
        matrices = self.storage.new_empty(which.stop - which.start, self.rank, self.rank)
        for index in range(len(self.tops)):
            self._region(matrices, index).copy_(self._strip(index)[which])
        return matrices


def factorize(upper: Tensor) -> tuple[Tensor, Tensor]:
    """Lower Cholesky factors of matrices given by their upper triangles, and whether [n] each is positive definite."""
    if upper.requires_grad:
        upper = upper.triu() + upper.triu(1).mT  # the backward pass assumes that both halves were read
    factors, failures = torch.linalg.cholesky_ex(upper.mT)  # the transpose is LAPACK's own layout
    return factors, failures == 0


def solve(factors: Tensor, right: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹ right. Unlike `cholesky_solve`, this copies no factor and never waits for the device."""
    half = torch.linalg.solve_triangular(factors, right, upper=False)
    return torch.linalg.solve_triangular(factors.mT, half, upper=True)


def invert(factors: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹. LAPACK's own routine does a third of the arithmetic, but on a GPU torch's waits for the device."""
    return torch.cholesky_inverse(factors).mT if factors.device.type == "cpu" else invert_by_products(factors)


def invert_by_products(factors: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factors, identity(factors.shape[1], factors), upper=False)
    return half.mT @ half
