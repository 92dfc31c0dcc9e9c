"""Speaker labels, and the scatter of embeddings within and between speakers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ivector_torch.backend.scorer import group_means
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import seeded_permutation
from ivector_torch.core.memory import send

Labels = Tensor | Sequence[Hashable]


def number_speakers(labels: Labels) -> Tensor:
    """Any labels as 0 … S − 1, on the CPU."""
    if isinstance(labels, Tensor):
        return labels.cpu().unique(return_inverse=True)[1]
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels], dtype=torch.long)


def require_trainable(speakers: Tensor) -> None:
    sizes = speakers.bincount()
    if len(sizes) < 2:
        raise InputError(f"a back end needs at least two speakers, and the labels name {len(sizes)}")
    if int(sizes.max()) < 2:
        raise InputError(
            f"every one of the {len(sizes)} speakers has one utterance: a back end learns how a speaker varies "
            "from speakers with several. Without labels, the system scores by cosine"
        )


def balanced_order(speakers: Tensor, seed: int) -> Tensor:
    """A shuffle that takes one utterance of every speaker before a second of any."""
    shuffled = seeded_permutation(seed, len(speakers))
    ordered, by_speaker = speakers[shuffled].sort(stable=True)
    turns = torch.empty_like(shuffled)
    turns[by_speaker] = torch.arange(len(speakers)) - torch.searchsorted(ordered, ordered)
    return shuffled[turns.argsort(stable=True)]


@dataclass(frozen=True)
class Scatter:
    """All that PLDA training needs to know of the embeddings."""

    means: Tensor  # [S, R]
    sizes: Tensor  # [S, 1]
    within: Tensor  # Σ_s Σ_i (w_si − w̄_s)(w_si − w̄_s)ᵀ

    @staticmethod
    def of(vectors: Tensor, speakers: Tensor) -> "Scatter":
        means, sizes = group_means(vectors, speakers)
        residuals = means.index_select(0, send(speakers, vectors.device)).sub_(vectors)  # negated, which cancels
        return Scatter(means, sizes, residuals.T @ residuals)

    def to(self, device: torch.device) -> "Scatter":
        return Scatter(self.means.to(device), self.sizes.to(device), self.within.to(device))

    @property
    def utterances(self) -> int:
        return int(self.sizes.sum())

    @property
    def freedom(self) -> int:
        """The number of independent residuals behind `within`."""
        return self.utterances - len(self.means)
