"""Score normalisation against a cohort, for any scorer."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ivector_torch.backend.plda import PLDA
from ivector_torch.backend.projection import Cosine
from ivector_torch.backend.scorer import Items, Labels, Scorer, balanced_order, number_speakers
from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, kernel
from ivector_torch.core.memory import spans
from ivector_torch.core.model import Model, require, tensor
from ivector_torch.core.options import option_set

_BLOCK_CELLS = 2**22


@option_set
class NormOptions:
    # of normalising scores against a cohort: none, z, t, zt, s or as
    method: Literal["none", "z", "t", "zt", "s", "as"] = "none"
    cohort: Annotated[int, Field(ge=2)] = 1000  # training utterances, spread evenly over the speakers
    top: Annotated[int, Field(ge=2)] = 200  # as: the closest cohort members of each side


class Cohort(NamedTuple):
    """A cohort as one scorer has prepared it."""

    models: Tensor
    probes: Any
    model_moments: Tensor | None  # zt: each cohort model against the other speakers in the cohort


class BaseNorm(Model):
    """Each side's mean and deviation against the cohort, as [n, 2], are computed once and applied to any trial."""

    options: NormOptions

    def cohort(self, scorer: Scorer) -> Cohort:
        raise NotImplementedError

    @kernel
    def enroll_moments(self, scorer: Scorer, models: Tensor) -> Tensor:
        if self.options.method == "t":
            return models.new_zeros(len(models), 2)
        cohort = self.cohort(scorer)
        return self._moments(lambda block: scorer.matrix(models[block], cohort.probes), len(models), cohort)

    @kernel
    def test_moments(self, scorer: Scorer, probes: Any) -> Tensor:
        cohort = self.cohort(scorer)
        if self.options.method == "z":
            return cohort.models.new_zeros(len(probes), 2)

        def against_cohort(block: slice) -> Tensor:
            scores = scorer.matrix(cohort.models, probes[block]).T
            return scores if cohort.model_moments is None else _standardize(scores, cohort.model_moments)

        return self._moments(against_cohort, len(probes), cohort)

    def _moments(self, scores_of: Callable[[slice], Tensor], count: int, cohort: Cohort) -> Tensor:
        moments = []
        for block in spans(count, max(1, _BLOCK_CELLS // len(cohort.models))):
            scores = scores_of(block)
            if self.options.method == "as" and self.options.top < scores.shape[1]:
                scores = scores.topk(self.options.top, sorted=False).values
            moments.append(torch.stack([scores.mean(1), scores.std(1, correction=0)], 1))
        return torch.cat(moments)

    def forward(self, scores: Tensor, enroll_moments: Tensor, test_moments: Tensor) -> Tensor:
        """Normalise `scores`. The moments [..., 2] broadcast against them."""
        if self.options.method == "z":
            return _standardize(scores, enroll_moments)
        if self.options.method == "t":
            return _standardize(scores, test_moments)
        if self.options.method == "zt":
            return _standardize(_standardize(scores, enroll_moments), test_moments)
        return (_standardize(scores, enroll_moments) + _standardize(scores, test_moments)) / 2


class ScoreNorm(BaseNorm):
    """It keeps the cohort as prepared rows, for the scorers whose enrolment is slow. Their rows need no basis."""

    models: Tensor = tensor("N, W")  # the cohort, enrolled
    probes: Tensor = tensor("rows, width")  # the cohort, prepared as tests: as `models`, or packed frames
    probe_lengths: Tensor | None = tensor("N", default=None, integers=True, positive=True)  # of packed frames
    model_moments: Tensor | None = tensor("N, 2", default=None)

    def cohort(self, scorer: Scorer) -> Cohort:
        probes = self.probes if self.probe_lengths is None else Frames(self.probes, self.probe_lengths.cpu())
        return Cohort(self.models, probes, self.model_moments)

    def _check_stored(self) -> None:
        if self.probe_lengths is None:
            require(self.probes.shape == self.models.shape, "the cohort's models and probes differ in shape")
        else:
            require(self.probe_lengths.sum() == len(self.probes), "the cohort's lengths do not add up to its frames")


class EmbeddingNorm(BaseNorm):
    """It keeps the cohort's embeddings, so it stays right in any eigenbasis and after the scorer is trained further."""

    embeddings: Tensor = tensor("N, R")
    speakers: Tensor | None = tensor("N", default=None, integers=True)  # for zt
    # A cohort from format version 1 has lost its speakers, and its embeddings from before PLDA's projection.
    model_moments: Tensor | None = tensor("N, 2", default=None)
    projected: bool = False

    def cohort(self, scorer: Scorer) -> Cohort:
        def prepare() -> Cohort:
            rows = self.embeddings
            if self.projected and isinstance(scorer, PLDA):
                return Cohort(scorer.enroll_projected(rows), scorer.probe_projected(rows), self.model_moments)
            return _prepare(scorer, rows, self.speakers)

        if torch.is_grad_enabled() and self.embeddings.requires_grad:
            return prepare()
        # The scorer keeps the rows, so that they are dropped together with the basis that they are in.
        return scorer._derived(f"cohort {self.fingerprint()}", prepare)

    def _check_stored(self) -> None:
        require(self.speakers is None or len(self.speakers.unique()) > 1, "the cohort has one speaker")


def _prepare(scorer: Scorer, items: Items, speakers: Tensor | None) -> Cohort:
    """With `speakers`, each model also gets its moments against the other speakers."""
    models, probes = scorer.enroll(items), scorer.probe(items)
    if speakers is None:
        return Cohort(models, probes, None)
    speakers = speakers.to(models.device)
    scores, others = scorer.matrix(models, probes), speakers[:, None] != speakers
    count = others.sum(1, keepdim=True)
    mean = (scores * others).sum(1, keepdim=True) / count
    deviation = (((scores - mean) * others).square().sum(1, keepdim=True) / count).sqrt()
    return Cohort(models, probes, torch.cat([mean, deviation], 1))


def _standardize(scores: Tensor, moments: Tensor) -> Tensor:
    return (scores - moments[..., 0]) / moments[..., 1].clamp_min(1e-9)


@fitting
def fit_norm(
    scorer: Scorer, items: Items, labels: Labels | None, options: NormOptions, seed: int = 0
) -> BaseNorm | None:
    """Draw a cohort from `items`. Without labels, every utterance counts as its own speaker."""
    if options.method == "none":
        return None
    speakers = torch.arange(len(items)) if labels is None else number_speakers(labels)
    chosen = balanced_order(speakers, seed)[: options.cohort]
    speakers, cohort = speakers[chosen], items[chosen]
    if len(speakers) - int(speakers.bincount().max()) < 2:
        raise InputError(
            f"norm={options.method} needs a larger cohort than {len(chosen)} utterances of so few speakers"
        )
    labelled = speakers if options.method == "zt" else None
    if isinstance(scorer, PLDA | Cosine) and isinstance(cohort, Tensor):
        return EmbeddingNorm(options, cohort, labelled).to(scorer.projection.mean.device)
    models, probes, moments = _prepare(scorer, cohort, labelled)
    if isinstance(probes, Frames):
        return ScoreNorm(options, models, probes.values, probes.lengths.to(models.device), moments)
    return ScoreNorm(options, models, probes, None, moments)
