"""The processes that share a job. Training functions take a `World`; the default is one process alone."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @staticmethod
    def current() -> "World":
        """The default process group of `torch.distributed`, which must be initialised."""
        return World(dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This process's part of range(count). The parts are disjoint and consecutive, and may be empty."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def rows_of(self, values: Tensor) -> Tensor:
        """This process's share of the rows that all of them hold."""
        share = self.share(len(values))
        return values[share.start : share.stop]

    def add(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order. Tensors in it should be on the CPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


ALONE = World()
