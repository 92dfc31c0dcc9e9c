"""What a system keeps of some utterances in order to enrol or to test them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ivector_torch.backend.scorer import Items, concatenate
from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.gmm import Statistics
from ivector_torch.systems.embedders import Embedder

CONDITIONS = 2


@dataclass(frozen=True)
class Embeddings:
    items: list[Any]  # for each subsystem: vectors [N, R], or for the compared systems statistics or frames
    conditions: Tensor  # [N, CONDITIONS], as `Batch` gives them; NaN where they are not known
    routing: Tensor  # [N, K]: what a combiner that routes trials has measured, such as each gender's likelihood

    @staticmethod
    def of_vectors(vectors: Tensor, embedders: Sequence[Embedder]) -> "Embeddings":
        """From the embedders' vectors side by side, [N, R]."""
        sizes = [embedder.dimension for embedder in embedders]
        if not all(sizes):
            raise InputError("this system scores statistics or frames, so it needs audio and not embeddings")
        if vectors.shape[1:] != (sum(sizes),) or not vectors.isfinite().all():
            raise InputError(
                f"the model reads finite embeddings [N, {sum(sizes)}], and these are {list(vectors.shape)}"
            )
        unknown = torch.full((len(vectors), CONDITIONS), torch.nan, device=vectors.device)
        return Embeddings(list(vectors.split(sizes, 1)), unknown, unknown[:, :0])

    @staticmethod
    def concatenate(parts: Sequence["Embeddings"]) -> "Embeddings":
        items = [concatenate(column) for column in zip(*(part.items for part in parts), strict=True)]
        return Embeddings(items, torch.cat([p.conditions for p in parts]), torch.cat([p.routing for p in parts]))

    @property
    def speech_seconds(self) -> Tensor:
        return self.conditions[:, 0]

    @property
    def bands(self) -> Tensor:
        """Where each recording's speech ends, in hertz."""
        return self.conditions[:, 1]

    def of_subsystems(self, which: slice) -> "Embeddings":
        return Embeddings(self.items[which], self.conditions, self.routing)

    def to(self, device: torch.device | str) -> "Embeddings":
        return Embeddings(
            [items.to(device) for items in self.items], self.conditions.to(device), self.routing.to(device)
        )

    def __len__(self) -> int:
        return len(self.conditions)

    def __getitem__(self, index: Tensor | slice) -> "Embeddings":
        return Embeddings([items[index] for items in self.items], self.conditions[index], self.routing[index])


def as_tensors(items: Items) -> dict[str, Tensor]:
    """For a file of tensors."""
    fields = {"vectors": items} if isinstance(items, Tensor) else vars(items)
    return {name: value for name, value in fields.items() if isinstance(value, Tensor)}


def from_tensors(tensors: dict[str, Tensor]) -> Items:
    if "vectors" in tensors:
        return tensors["vectors"]
    if "counts" in tensors:
        return Statistics(tensors["counts"], tensors["first"], tensors.get("second"))
    return Frames(tensors["values"], tensors["lengths"].cpu(), tensors.get("times"))
