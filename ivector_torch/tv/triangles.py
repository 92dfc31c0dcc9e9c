"""A batch of symmetric R×R matrices, at about half the memory and arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ivector_torch.linalg import matmul
from ivector_torch.parallel import for_blocks, map_blocks

STRIP_ROWS = 16


def strip_rows(rank: int) -> list[slice]:
    return [slice(top, min(top + STRIP_ROWS, rank)) for top in range(0, rank, STRIP_ROWS)]


@dataclass(frozen=True)
class Triangles:
    """The upper triangles of n matrices, cut into strips of rows.

    Each strip [n, rows, R − top] is dense, so sums over Gaussians or utterances are plain matrix products.
    """

    strips: Sequence[Tensor]

    @staticmethod
    def elements(rank: int) -> int:
        """The numbers that one matrix takes."""
        return sum((rows.stop - rows.start) * (rank - rows.start) for rows in strip_rows(rank))

    @staticmethod
    def viewing(storage: Tensor, count: int, rank: int) -> "Triangles":
        """Strips that share one flat tensor of count × `elements` numbers."""
        shapes = [(count, rows.stop - rows.start, rank - rows.start) for rows in strip_rows(rank)]
        pieces = storage.split([count * height * width for count, height, width in shapes])
        return Triangles([piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)])

    @staticmethod
    def combination(weights: Tensor, strip: Callable[[slice], Tensor], rank: int) -> "Triangles":
        """Σ_c weights[b, c] M_c, where `strip(rows)` gives one strip of the M_c: they need not exist all at once."""

        def combine(rows: slice) -> Tensor:
            terms = strip(rows)
            return matmul(weights, terms.flatten(1)).unflatten(1, terms.shape[1:])

        return Triangles(list(map_blocks(combine, strip_rows(rank), weights.device)))

    def __getitem__(self, which: slice) -> "Triangles":
        return Triangles([strip[which] for strip in self.strips])

    def accumulate(self, weights: Tensor, terms: "Triangles") -> None:
        """M_c += Σ_b weights[b, c] terms_b."""
        transposed = weights.T.contiguous()

        def add(index: int) -> None:
            self.strips[index].flatten(1).add_(matmul(transposed, terms.strips[index].flatten(1)))

        for_blocks(add, range(len(self.strips)), weights.device)

    def add_identity(self, scales: Tensor | float) -> None:
        """M_c += scales[c] I, for scales [n, 1] or one number."""
        for strip in self.strips:
            strip.diagonal(dim1=1, dim2=2).add_(scales)

    def dense(self) -> Tensor:
        """The whole matrices [n, R, R]."""
        rank = self.strips[0].shape[2]
        upper = torch.cat([torch.nn.functional.pad(strip, (rank - strip.shape[2], 0)) for strip in self.strips], 1)
        return upper.triu() + upper.triu(1).mT
