"""Work in which each row meets only the matrix of its own group, such as a frame and one Gaussian of its shortlist."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ivector_torch.core.linalg import sum_by

_LEAST_TILE, _LARGEST_TILE = 16, 256  # rows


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
        positions = torch.arange(len(groups), device=groups.device)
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

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Views of [S, ...], one for each key: [rows, ...] for a group, or [tiles, rows, ...]."""
        return (values.unflatten(0, (-1, self._tile)),) if self._tile else values.split(self._sizes)
