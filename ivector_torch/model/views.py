"""One chain from audio to scores. A whole system combines one or more of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ivector_torch.backend import BaseNorm, Scorer
from ivector_torch.backend.scorer import Items
from ivector_torch.core.model import Model
from ivector_torch.model.combiners import Pairs
from ivector_torch.model.embedders import Embedder


class Prepared(NamedTuple):
    """Models or tests, ready to be scored any number of times."""

    rows: list[Any]  # for each scorer
    moments: Tensor | None  # against the cohort


class Subsystem(Model):
    embedder: Embedder
    scorer: Scorer
    norm: BaseNorm | None  # of `scorer`
    clean_scorer: Scorer | None  # a second opinion on the same embeddings, trained without simulated channels

    def __init__(
        self, embedder: Embedder, scorer: Scorer, norm: BaseNorm | None = None, clean_scorer: Scorer | None = None
    ) -> None:
        super().__init__(embedder=embedder, scorer=scorer, norm=norm, clean_scorer=clean_scorer)

    @property
    def scorers(self) -> list[Scorer]:
        return [self.scorer] if self.clean_scorer is None else [self.scorer, self.clean_scorer]

    def enroll(self, items: Items, groups: Tensor | None = None) -> Prepared:
        rows = [scorer.enroll(items, groups) for scorer in self.scorers]
        return Prepared(rows, None if self.norm is None else self.norm.enroll_moments(self.scorer, rows[0]))

    def probe(self, items: Items) -> Prepared:
        rows = [scorer.probe(items) for scorer in self.scorers]
        return Prepared(rows, None if self.norm is None else self.norm.test_moments(self.scorer, rows[0]))

    def scores(self, models: Prepared, probes: Prepared, pairs: Pairs = None) -> Iterator[Tensor]:
        """For each scorer [models, probes], or the scores of some `pairs` of their positions."""
        for is_clean, (scorer, enrolled, tested) in enumerate(zip(self.scorers, models.rows, probes.rows, strict=True)):
            scores = scorer.pairs(enrolled, tested, *pairs) if pairs else scorer.matrix(enrolled, tested)
            if self.norm is None or models.moments is None or probes.moments is None or is_clean:
                yield scores
            elif pairs:
                yield self.norm(
                    scores, models.moments.index_select(0, pairs[0]), probes.moments.index_select(0, pairs[1])
                )
            else:
                yield self.norm(scores, models.moments[:, None], probes.moments)


def scores_among(parts: Sequence[Subsystem], items: Sequence[Items], pairs: Pairs) -> Iterator[Tensor]:
    """Each scorer's scores for `pairs` of the same recordings. `items` holds them as each subsystem reads them."""
    for part, own in zip(parts, items, strict=True):
        yield from part.scores(part.enroll(own), part.probe(own), pairs)
