"""One chain from audio to scores. A whole system combines one or more of them."""

from typing import Any, NamedTuple

from torch import Tensor

from ivector_torch.backend import BaseNorm, Scorer
from ivector_torch.backend.scorer import Items
from ivector_torch.core.model import Model
from ivector_torch.systems.combiners import Pairs
from ivector_torch.systems.embedders import Embedder


class Prepared(NamedTuple):
    """Models or tests, ready to be scored any number of times."""

    rows: Any
    moments: Tensor | None  # against the cohort


class Subsystem(Model):
    embedder: Embedder
    scorer: Scorer
    norm: BaseNorm | None

    def __init__(self, embedder: Embedder, scorer: Scorer, norm: BaseNorm | None = None) -> None:
        super().__init__(embedder=embedder, scorer=scorer, norm=norm)

    def enroll(self, items: Items, groups: Tensor | None = None) -> Prepared:
        models = self.scorer.enroll(items, groups)
        return Prepared(models, None if self.norm is None else self.norm.enroll_moments(self.scorer, models))

    def probe(self, items: Items) -> Prepared:
        probes = self.scorer.probe(items)
        return Prepared(probes, None if self.norm is None else self.norm.test_moments(self.scorer, probes))

    def score(self, models: Prepared, probes: Prepared, pairs: Pairs = None) -> Tensor:
        """[models, probes], or the scores of some `pairs` of their positions."""
        scores = (
            self.scorer.pairs(models.rows, probes.rows, *pairs)
            if pairs
            else self.scorer.matrix(models.rows, probes.rows)
        )
        if self.norm is None or models.moments is None or probes.moments is None:
            return scores
        if pairs:
            return self.norm(scores, models.moments.index_select(0, pairs[0]), probes.moments.index_select(0, pairs[1]))
        return self.norm(scores, models.moments[:, None], probes.moments)
