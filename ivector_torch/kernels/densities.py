"""Frame posteriors from log-likelihoods, and the products in which each frame meets only a few Gaussians."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ivector_torch.core.linalg import sum_by
from ivector_torch.core.memory import round_up
from ivector_torch.core.precision import Rounding
from ivector_torch.kernels.products import matmul, operand, products

LN2 = math.log(2)
_NEGLIGIBLE = -60.0  # log₂ of the least posterior: smaller ones lead to denormal numbers, which slow the next product
_LEAST_TILE, _LARGEST_TILE = 16, 256  # rows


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

    def of_each(self, count: int) -> "Densities":
        """[C, N] as `count` equal runs of frames, [count, C, N / count]."""
        return Densities(*(part.unflatten(-1, (count, -1)).movedim(-2, 0) for part in self))

    def log_likelihood(self) -> Tensor:
        return self.total.log() + LN2 * self.log2_largest

    def weigh(self, values: Tensor, weights: Tensor | float = 1.0, rounding: Rounding = "float32") -> Tensor:
        """Σ_t γ_tc weights_t values_t: [..., N, K] to [..., C, K]. Scaling the values is cheaper than forming γ."""
        return matmul(self.relative, values * (weights / self.total)[..., None], rounding)


class ShortlistKernel:
    """For `lists` [K, S] of Gaussians, whose log₂ likelihoods are coefficients [C, 2D + 1] times [1, x, x²]."""

    def __init__(self, lists: Tensor, coefficients: Tensor) -> None:
        self.lists, self.coefficients, self.components = lists, coefficients[lists], len(coefficients)
        gaussians, self.places = lists.flatten().sort(stable=True)
        self.starts = torch.searchsorted(gaussians, torch.arange(self.components))  # of each Gaussian's places

    def moments(self, expanded: Tensor, choices: Tensor, lengths: Tensor, second_order: bool) -> tuple[Tensor, Tensor]:
        """Σ γ [1, x] of each utterance, and Σ γ x² of all, for packed frames [N, 2D + 1] that chose lists [N].

        The frames go into tiles, each of one list and one utterance, whose statistics are then one batched product.
        """
        (count, size), dimension = self.lists.shape, expanded.shape[1] // 2
        tile = 32 if len(expanded) >= 32 * count * len(lengths) else 16
        slots, tiles = _tiled(choices, lengths, count, tile)
        columns = min(round_up(1 + dimension, 16), expanded.shape[1])  # whole SIMD vectors are faster
        sums = expanded.new_zeros(count, len(lengths), size, columns)
        squares = expanded.new_zeros(self.components, dimension if second_order else 0)
        for index, list_slots in enumerate(slots.split(tiles.sum(1).tolist())):
            if not len(list_slots):
                continue
            frames = expanded.index_select(0, list_slots.flatten().clamp_min(0))
            relative, total, _ = Densities.of(matmul(self.coefficients[index], frames.T))
            frames *= ((list_slots.flatten() >= 0) / total)[:, None]
            by_tile = frames.new_empty(len(list_slots), size, columns)
            left, right = relative.view(size, -1, tile).transpose(0, 1), frames.unflatten(0, (-1, tile))[..., :columns]
            products(operand(left), operand(right), operand(by_tile))
            sums[index].index_add_(0, torch.repeat_interleave(tiles[index]), by_tile)
            if second_order:
                squares.index_add_(0, self.lists[index], matmul(relative, frames[:, 1 + dimension :]))
        return self._by_gaussian(sums)[..., : 1 + dimension], squares

    def _by_gaussian(self, sums: Tensor) -> Tensor:
        """Add up each Gaussian's places in the lists: [K, B, S, columns] to [B, C, columns]."""
        count, batch, size, columns = sums.shape
        places, utterances = self.places, torch.arange(batch)[:, None]
        rows = (places // size * batch + utterances) * size + places % size
        offsets = self.starts + utterances * count * size
        totals = embedding_bag(rows.flatten(), sums.view(-1, columns), offsets.flatten(), mode="sum")
        return totals.unflatten(0, (batch, -1))


def _tiled(choices: Tensor, lengths: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor]:
    """Frame numbers [tiles, tile] by list and then utterance, padded with −1, and the number of tiles [K, B]."""
    cells, order = (choices * len(lengths) + torch.repeat_interleave(lengths)).sort(stable=True)
    frames = cells.bincount(minlength=count * len(lengths))
    padding = -frames % tile
    slots = order.new_full((len(order) + int(padding.sum()),), -1)
    slots[torch.arange(len(order)) + (padding.cumsum(0) - padding)[cells]] = order
    return slots.view(-1, tile), ((frames + padding) // tile).view(count, -1)


class Groups:
    """P items in `count` groups, sorted into S slots so that each group's slots are consecutive.

    A CPU then takes one group at a time, which stays in its cache. For a GPU the groups are padded to whole tiles, and
    all tiles go through one batched product. The same code serves both by broadcasting:

        for key, rows in zip(groups.keys, groups.split(values[groups.items])):
            rows @ matrices[key]
    """

    items: Tensor  # [S]: the item in each slot. Padding repeats an item
    slots: Tensor  # [P]: each item's slot
    keys: Sequence[int | Tensor]  # each part's group, or on a GPU one tensor with the group of each tile

    def __init__(self, groups: Tensor, count: int) -> None:
        ordered, order = groups.sort(stable=True)
        self._count, positions = count, torch.arange(len(groups), device=groups.device)
        if groups.is_cpu:
            sizes = {group: size for group, size in enumerate(groups.bincount().tolist()) if size} or {0: 0}
            self.items, self.keys, self._sizes, self._tile = order, list(sizes), list(sizes.values()), 0
        else:
            self._tile = tile = min(_LARGEST_TILE, max(_LEAST_TILE, len(groups) // count // _LEAST_TILE * _LEAST_TILE))
            padding = -sum_by(torch.ones_like(groups), groups, count) % tile  # `bincount` would wait for the device
            positions += (padding.cumsum(0) - padding)[ordered]
            tiles = len(groups) // tile + min(count, len(groups))  # enough, however the items fall
            self.items = order.new_zeros(tiles * tile).index_copy_(0, positions, order)
            self.keys = [groups[self.items[::tile]]]
        self.slots = torch.empty_like(order).index_copy_(0, order, positions)

    @property
    def is_filled(self) -> Tensor:
        """[S]: false for padding."""
        return torch.zeros_like(self.items, dtype=torch.bool).index_fill_(0, self.slots, True)

    def totals(self, matrices: Sequence[Tensor]) -> Tensor:
        """[count, M, N], from a matrix for each key: [M, N] for a group, or [tiles, M, N]."""
        if self._tile:
            return sum_by(matrices[0], cast(Tensor, self.keys[0]), self._count)
        return sum_by(torch.stack(list(matrices)), torch.tensor(self.keys), self._count)

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Views of [S, ...], one for each key: [rows, ...] for a group, or [tiles, rows, ...]."""
        return (values.unflatten(0, (-1, self._tile)),) if self._tile else values.split(self._sizes)
