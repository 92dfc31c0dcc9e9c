"""What every scorer offers, and what training one takes: speaker labels and scatter matrices."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import kernel, seeded_permutation, sum_by
from ivector_torch.core.memory import block_size, send, spans
from ivector_torch.core.model import Model
from ivector_torch.gmm import Statistics
from ivector_torch.kernels.products import matmul

# What a scorer reads: embeddings [N, R], or for the compared systems statistics or frames.
Items = Tensor | Statistics | Frames
Pairs = tuple[Tensor, Tensor] | None  # positions of models and of tests; None: every model against every test

_CELLS_PER_PAIR = 64  # a matrix product is about this much faster per score than gathering rows


class Scorer(Model):
    """Unless a subclass says otherwise, a score is the dot product of a model's row and a probe's row."""

    def enroll(self, items: Any, groups: Tensor | None = None) -> Tensor:
        """One row per model. `groups` [N] gives each item's model, from 0; by default each is its own."""
        raise NotImplementedError

    def probe(self, items: Any) -> Any:
        """The test side, prepared."""
        raise NotImplementedError

    def embed(self, items: Any) -> Tensor:
        """One vector per utterance."""
        return items

    @kernel
    def matrix(self, models: Tensor, probes: Any) -> Tensor:
        """[models, probes]."""
        return matmul(models, probes.to(models.dtype).T)

    @kernel
    def pairs(self, models: Tensor, probes: Any, enroll: Tensor, test: Tensor) -> Tensor:
        """The score of models[enroll[i]] against probes[test[i]], for every i."""
        if isinstance(probes, Tensor) and len(models) * len(probes) > _CELLS_PER_PAIR * len(enroll):
            blocks = spans(len(enroll), block_size(128 * models.shape[1], models.device))
            sides = ((models.index_select(0, enroll[b]), probes.index_select(0, test[b])) for b in blocks)
            return torch.cat([models.new_empty(0), *((left * right).sum(1) for left, right in sides)])
        width = max(1, 2**23 // len(models)) if isinstance(probes, Tensor) else 32
        if width >= len(probes):
            return self.matrix(models, probes)[enroll, test]
        scores, column = models.new_empty(len(enroll)), test // width
        for index, chosen in enumerate(column.argsort(stable=True).split(column.bincount().tolist())):
            if len(chosen):
                used, rows = enroll[chosen].unique(return_inverse=True)
                block = self.matrix(models[used], probes[index * width : (index + 1) * width])
                scores[chosen] = block[rows, test[chosen] % width]
        return scores

    def forward(self, enroll: Any, test: Any) -> Tensor:
        """Every item of `enroll` against every item of `test`."""
        return self.matrix(self.enroll(enroll), self.probe(test))


def group_means(vectors: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each group's mean [G, R] and size [G, 1]."""
    if groups is None:
        return vectors, vectors.new_ones(len(vectors), 1)
    sizes = send(groups.bincount(), vectors.device).to(vectors.dtype)[:, None]
    return sum_by(vectors, groups, len(sizes)) / sizes, sizes


def sides(models: Tensor, tests: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
    """A value of each model and of each test, laid out as the scores are."""
    return (models[pairs[0]], tests[pairs[1]]) if pairs else (models[:, None], tests)


def pooled(statistics: Statistics, groups: Tensor | None) -> Statistics:
    return statistics if groups is None else statistics.pool(groups, int(groups.max()) + 1)


def concatenate(batches: Sequence[Any]) -> Any:
    """Join batches of one kind of `Items`."""
    return torch.cat(list(batches)) if isinstance(batches[0], Tensor) else type(batches[0]).concatenate(batches)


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
