"""Score normalisation against a cohort, for any scorer."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from ivector_torch.backend.scorer import Items, Scorer
from ivector_torch.backend.speakers import Labels, balanced_order, number_speakers
from ivector_torch.errors import InputError
from ivector_torch.frames import Frames
from ivector_torch.linalg import fitting, kernel
from ivector_torch.model import Model
from ivector_torch.options import option_set
from ivector_torch.spans import spans

_BLOCK_CELLS = 2**22


@option_set
class NormOptions:
    method: Literal["none", "z", "t", "zt", "s", "as"] = "none"
    cohort: Annotated[int, Field(ge=2)] = 1000  # training utterances, spread evenly over the speakers
    top: Annotated[int, Field(ge=2)] = 200  # as: the closest cohort members of each side


class ScoreNorm(Model):
    """Each side's mean and deviation against the cohort, as [n, 2], are computed once and applied to any trial."""

    options: NormOptions
    models: Tensor  # the cohort, enrolled
    probes: Tensor  # the cohort, prepared as tests
    probe_lengths: Tensor | None  # where the probes are packed frames
    model_moments: Tensor | None  # zt: each cohort model against the other speakers in the cohort

    def __init__(
        self,
        options: NormOptions,
        models: Tensor,
        probes: Tensor,
        probe_lengths: Tensor | None = None,
        model_moments: Tensor | None = None,
    ) -> None:
        super().__init__(
            options=options, models=models, probes=probes, probe_lengths=probe_lengths, model_moments=model_moments
        )

    @kernel
    def enroll_moments(self, scorer: Scorer, models: Tensor) -> Tensor:
        if self.options.method == "t":
            return models.new_zeros(len(models), 2)
        cohort = self.probes if self.probe_lengths is None else Frames(self.probes, self.probe_lengths.cpu())
        return self._moments(lambda block: scorer.matrix(models[block], cohort), len(models))

    @kernel
    def test_moments(self, scorer: Scorer, probes: Any) -> Tensor:
        if self.options.method == "z":
            return self.models.new_zeros(len(probes), 2)

        def against_cohort(block: slice) -> Tensor:
            scores = scorer.matrix(self.models, probes[block]).T
            return scores if self.model_moments is None else _standardize(scores, self.model_moments)

        return self._moments(against_cohort, len(probes))

    def _moments(self, scores_of: Callable[[slice], Tensor], count: int) -> Tensor:
        moments = []
        for block in spans(count, max(1, _BLOCK_CELLS // len(self.models))):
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


def _standardize(scores: Tensor, moments: Tensor) -> Tensor:
    return (scores - moments[..., 0]) / moments[..., 1].clamp_min(1e-9)


@fitting
def fit_norm(
    scorer: Scorer, items: Items, labels: Labels | None, options: NormOptions, seed: int = 0
) -> ScoreNorm | None:
    """Draw a cohort from `items`. Without labels, every utterance counts as its own speaker."""
    if options.method == "none":
        return None
    speakers = torch.arange(len(items)) if labels is None else number_speakers(labels)
    chosen = balanced_order(speakers, seed)[: options.cohort]
    speakers, cohort = speakers[chosen], items[chosen]
    others = speakers[:, None] != speakers
    if int(others.sum(1).min()) < 2:
        raise InputError(
            f"norm={options.method} needs a larger cohort than {len(chosen)} utterances of so few speakers"
        )
    models, probes = scorer.enroll(cohort), scorer.probe(cohort)
    moments = None
    if options.method == "zt":
        scores = scorer.matrix(models, probes).where(others.to(models.device), torch.nan)
        mean = scores.nanmean(1, keepdim=True)
        moments = torch.cat([mean, (scores - mean).square().nanmean(1, keepdim=True).sqrt()], 1)
    if isinstance(probes, Frames):
        return ScoreNorm(options, models, probes.values, probes.lengths.to(models.device), moments)
    return ScoreNorm(options, models, probes, None, moments)
