"""The CPU's form of statistics from shortlists: frames are sorted by list, so that no other Gaussian is computed."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ivector_torch.core.spans import round_up
from ivector_torch.kernels.densities import Densities
from ivector_torch.kernels.narrow import operand, products
from ivector_torch.kernels.products import matmul


class ShortlistKernel:
    """For `lists` [K, S] of Gaussians, whose log₂ likelihoods are coefficients [C, 2D + 1] times [1, x, x²]."""

    def __init__(self, lists: Tensor, coefficients: Tensor) -> None:
        self.lists, self.coefficients, self.components = lists, coefficients[lists], len(coefficients)
        gaussians, self.places = lists.flatten().sort(stable=True)
        self.starts = torch.searchsorted(gaussians, torch.arange(self.components))  # of each Gaussian's places

    def moments(
        self, expanded: Tensor, choices: Tensor, lengths: Tensor, second_order: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Σ γ [1, x] of each utterance, and Σ γ x² of all, for packed frames [N, 2D + 1] that chose lists [N].

        The frames go into tiles, each of one list and one utterance, whose statistics are then one batched product.
        """
        (count, size), dimension = self.lists.shape, expanded.shape[1] // 2
        tile = 32 if len(expanded) >= 32 * count * len(lengths) else 16
        slots, tiles = _tiled(choices, lengths, count, tile)
        columns = min(round_up(1 + dimension, 16), expanded.shape[1])  # whole SIMD vectors are faster
        sums, squares = (
            expanded.new_zeros(count, len(lengths), size, columns),
            expanded.new_zeros(self.components, dimension),
        )
        for index, own in enumerate(slots.split(tiles.sum(1).tolist())):
            if not len(own):
                continue
            frames = expanded.index_select(0, own.flatten().clamp_min(0))
            relative, total, _ = Densities.of(matmul(self.coefficients[index], frames.T))
            frames *= ((own.flatten() >= 0) / total)[:, None]
            by_tile = frames.new_empty(len(own), size, columns)
            left, right = relative.view(size, -1, tile).transpose(0, 1), frames.unflatten(0, own.shape)[..., :columns]
            products(operand(left), operand(right), operand(by_tile))
            sums[index].index_add_(0, torch.repeat_interleave(tiles[index]), by_tile)
            if second_order:
                squares.index_add_(0, self.lists[index], matmul(relative, frames[:, 1 + dimension :]))
        return self._by_gaussian(sums)[..., : 1 + dimension], squares if second_order else None

    def _by_gaussian(self, sums: Tensor) -> Tensor:
        """Add up each Gaussian's places in the lists: [K, B, S, columns] to [B, C, columns]."""
        count, batch, size, columns = sums.shape
        places, utterances = self.places, torch.arange(batch)[:, None]
        rows = (places // size * batch + utterances) * size + places % size
        offsets = self.starts + utterances * count * size
        return embedding_bag(rows.flatten(), sums.view(-1, columns), offsets.flatten(), mode="sum").unflatten(
            0, (batch, -1)
        )


def _tiled(choices: Tensor, lengths: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor]:
    """Frame numbers [tiles, tile] by list and then utterance, padded with −1, and the number of tiles [K, B]."""
    cells, order = (choices * len(lengths) + torch.repeat_interleave(lengths)).sort(stable=True)
    frames = cells.bincount(minlength=count * len(lengths))
    padding = -frames % tile
    slots = order.new_full((len(order) + int(padding.sum()),), -1)
    slots[torch.arange(len(order)) + (padding.cumsum(0) - padding)[cells]] = order
    return slots.view(-1, tile), ((frames + padding) // tile).view(count, -1)
