"""A mixture in which each frame sees only a shortlist of the Gaussians."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ivector_torch.errors import InputError
from ivector_torch.gmm.mixture import Densities, DiagonalGMM, Moments
from ivector_torch.linalg import matmul
from ivector_torch.spans import round_up
from ivector_torch.thin import operand, products

_BLOCKS_AT_ONCE = 16  # a block of frames is divided among the lists, and each part should still be large
_LEAST_FRAMES = 512  # an utterance's sums take as much memory as so many frames do


class ShortlistGMM(DiagonalGMM):
    """The best Gaussian of a small `selector` picks a frame's list. The posteriors of all other Gaussians are zero."""

    selector: DiagonalGMM  # of K Gaussians
    lists: Tensor  # [K, S]

    def __init__(self, weights: Tensor, means: Tensor, variances: Tensor, selector: DiagonalGMM, lists: Tensor) -> None:
        super().__init__(weights, means, variances)
        if lists.dim() != 2 or selector.means.shape != (len(lists), means.shape[1]):
            raise InputError("shortlists need a selector with means [K, D], and lists [K, S]")
        self.selector = selector
        self.register_buffer("lists", lists)

    def choose(self, expanded: Tensor) -> Tensor:
        """Each frame's list: [..., 2D + 1] to [...]."""
        coefficients = self.derived("selection", lambda: self.selector.coefficients_about(self.centre).T.contiguous())
        return matmul(expanded.detach(), coefficients).argmax(-1)

    def densities(self, expanded: Tensor) -> Densities:
        """Of all Gaussians, masked afterwards. On a GPU that is fast, and it never waits for the device."""

        def masks() -> Tensor:
            return self.means.new_full((len(self.lists), len(self.means)), -math.inf).scatter_(1, self.lists, 0)

        return Densities.of(self.log2_joint(expanded) + self.derived("masks", masks)[self.choose(expanded)].mT)

    @property
    def _sorts_frames(self) -> bool:
        return self.means.is_cpu and not torch.is_grad_enabled()

    @property
    def batch_limits(self) -> tuple[int, int]:
        return (_BLOCKS_AT_ONCE * self.block_frames, _LEAST_FRAMES) if self._sorts_frames else super().batch_limits

    def moments(self, utterances: Sequence[Tensor], second_order: bool) -> Moments:
        """On a CPU the frames are sorted by list, so that no other Gaussian is computed.

        They go into tiles, each of one list and one utterance, whose statistics are then one batched product.
        """
        if not self._sorts_frames:
            return super().moments(utterances, second_order)
        (count, size), dimension = self.lists.shape, self.means.shape[1]
        coefficients = self.derived("listed", lambda: self.coefficients_about(self.centre)[self.lists])
        expanded, lengths = self.expand(torch.cat(list(utterances))), torch.tensor([len(one) for one in utterances])
        tile = 32 if len(expanded) >= 32 * count * len(lengths) else 16
        slots, tiles = _tiled(self.choose(expanded), lengths, count, tile)
        columns = min(round_up(1 + dimension, 16), expanded.shape[1])  # whole SIMD vectors are faster
        sums, squares = expanded.new_zeros(count, len(lengths), size, columns), torch.zeros_like(self.means)
        for index, own in enumerate(slots.split(tiles.sum(1).tolist())):
            if not len(own):
                continue
            frames = expanded.index_select(0, own.flatten().clamp_min(0))
            relative, total, _ = Densities.of(matmul(coefficients[index], frames.T))
            frames *= ((own.flatten() >= 0) / total)[:, None]
            by_tile = frames.new_empty(len(own), size, columns)
            left, right = relative.view(size, -1, tile).transpose(0, 1), frames.unflatten(0, own.shape)[..., :columns]
            products(operand(left), operand(right), operand(by_tile))
            sums[index].index_add_(0, torch.repeat_interleave(tiles[index]), by_tile)
            if second_order:
                squares.index_add_(0, self.lists[index], matmul(relative, frames[:, 1 + dimension :]))
        return Moments(self._by_gaussian(sums)[..., : 1 + dimension], squares if second_order else None)

    def _by_gaussian(self, sums: Tensor) -> Tensor:
        """Add up each Gaussian's places in the lists: [K, B, S, columns] to [B, C, columns]."""
        count, batch, size, columns = sums.shape
        gaussians, places = self.derived("places", lambda: self.lists.flatten().sort(stable=True))
        starts, utterances = torch.searchsorted(gaussians, torch.arange(len(self.means))), torch.arange(batch)[:, None]
        rows = (places // size * batch + utterances) * size + places % size
        offsets = starts + utterances * count * size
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
