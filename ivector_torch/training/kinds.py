"""What each choice of `system=` extracts, and how its scorer is trained."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ivector_torch.backend import Scorer, fit_backend
from ivector_torch.backend.labels import balanced_order, number_speakers
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.run import Observer
from ivector_torch.systems.baselines import GMMUBM, fit_jfa, fit_supervector_svm
from ivector_torch.systems.embedders import FrameExtractor, StatisticsExtractor
from ivector_torch.training.damping import directions_to_read
from ivector_torch.training.recipe import Recipe

_FRAME_SCORED = 600  # gmm_ubm keeps frames in memory, and needs only so many utterances for a calibration


class SystemKind(NamedTuple):
    extractor: type[StatisticsExtractor]  # on the UBM; an i-vector system then adds T
    fit_scorer: Callable[[Any, Any, Any, Recipe, Observer | None], Scorer]  # items, speakers, embedder, …
    needs_speakers: bool = False
    training_part: Callable[[Dataset, Recipe], Dataset] = lambda source, recipe: source


def _cohort_and_calibration_part(source: Dataset, recipe: Recipe) -> Dataset:
    """A cohort wants many speakers, and a calibration several utterances of each."""
    speakers = number_speakers([utterance.speaker or utterance.id for utterance in source.utterances])
    cohort = balanced_order(speakers, recipe.seed)[: recipe.norm.cohort * (recipe.norm.method != "none")]
    repeated = (speakers.bincount()[speakers] > 1).nonzero()[:, 0]
    repeated = repeated[speakers[repeated].unique(return_inverse=True)[1] < _FRAME_SCORED // 8]
    repeated = repeated[balanced_order(speakers[repeated], recipe.seed)[:_FRAME_SCORED]]
    chosen = torch.cat([torch.zeros(1).long(), cohort, repeated]).unique()
    return source.part(source.entries[row] for row in chosen.tolist())


KINDS = {
    "ivector": SystemKind(
        StatisticsExtractor,
        lambda items, speakers, embedder, recipe, observe: fit_backend(
            items, speakers, recipe.backend, recipe.seed, observe, directions_to_read(embedder, recipe)
        ),
    ),
    "gmm_ubm": SystemKind(
        FrameExtractor,
        lambda _, __, embedder, recipe, ___: GMMUBM(embedder.ubm, recipe.system.relevance, recipe.system.top_gaussians),
        training_part=_cohort_and_calibration_part,
    ),
    "gsv_svm": SystemKind(
        StatisticsExtractor,
        lambda items, speakers, embedder, recipe, _: fit_supervector_svm(
            embedder.ubm, items, speakers, recipe.system, recipe.backend, recipe.seed
        ),
        needs_speakers=True,
    ),
    "jfa": SystemKind(
        StatisticsExtractor,
        lambda items, speakers, embedder, recipe, _: fit_jfa(
            embedder.ubm, items, speakers, recipe.system, recipe.tv, recipe.seed
        ),
        needs_speakers=True,
    ),
}
