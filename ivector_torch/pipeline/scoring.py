"""The stage that trains what follows the extractors: back ends, cohorts and the calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ivector_torch.backend import Scorer, fit_backend, fit_calibration, fit_norm
from ivector_torch.backend.held_out import folds, sessions_of
from ivector_torch.backend.speakers import balanced_order, number_speakers
from ivector_torch.baselines import GMMUBM, fit_jfa, fit_supervector_svm
from ivector_torch.errors import InputError
from ivector_torch.gmm import DiagonalGMM
from ivector_torch.io.sources import Utterance
from ivector_torch.pipeline.config import Recipe
from ivector_torch.pipeline.console import Console
from ivector_torch.pipeline.dataset import Dataset
from ivector_torch.subsystem import Extractor, Subsystem
from ivector_torch.system import IVectorSystem

_FRAME_SCORED = 600  # gmm_ubm keeps frames in memory, and needs only so many for a calibration


@dataclass(frozen=True)
class Material:
    """Utterances as each subsystem's scorer reads them."""

    utterances: list[Utterance]
    items: list[Any]

    @property
    def speakers(self) -> Tensor | None:
        labels = [utterance.speaker for utterance in self.utterances]
        return None if None in labels else number_speakers(labels)

    @staticmethod
    def of(
        dataset: Dataset,
        extractors: Sequence[Extractor | None],
        stored: IVectorSystem | None,
        stage: str = "extraction",
    ) -> "Material":
        """Where some utterances have labels, only those."""
        if dataset.survey.kind == "embeddings":
            vectors = dataset.embeddings()
            items = [vectors] if stored is None else stored.evidence_of_vectors(vectors).items
        else:
            items = dataset.extract([extractor for extractor in extractors if extractor], stage)
        labelled = [row for row, utterance in enumerate(dataset.usable) if utterance.speaker is not None]
        if len(labelled) in (0, len(dataset.usable)):
            return Material(dataset.usable, items)
        return Material([dataset.usable[row] for row in labelled], [found[torch.tensor(labelled)] for found in items])


def source_material(
    source: Dataset, extractors: Sequence[Extractor | None], recipe: Recipe, stored: IVectorSystem | None
) -> Material:
    if recipe.system.kind != "gmm_ubm":
        return Material.of(source, extractors, stored)
    readable = source.survey.readable
    speakers = number_speakers([utterance.speaker or utterance.id for utterance, _ in readable])
    # A cohort wants many speakers, and a calibration several utterances of each.
    cohort = balanced_order(speakers, recipe.seed)[: recipe.norm.cohort * (recipe.norm.method != "none")]
    repeated = (speakers.bincount()[speakers] > 1).nonzero()[:, 0]
    repeated = repeated[speakers[repeated].unique(return_inverse=True)[1] < _FRAME_SCORED // 8]
    chosen = torch.cat(
        [torch.zeros(1).long(), cohort, repeated[balanced_order(speakers[repeated], recipe.seed)[:_FRAME_SCORED]]]
    )
    part = source.part(source.survey.part(readable[row] for row in chosen.unique().tolist()))
    material = Material.of(part, extractors, stored)
    source.problems |= part.problems
    return material


def train_scoring(
    source: Material, extractors: Sequence[Extractor | None], recipe: Recipe, console: Console, name: str
) -> tuple[list[Subsystem], bool]:
    """The subsystems, whose scores add, and whether that sum is calibrated."""
    speakers = source.speakers

    def fit(index: int, rows: Tensor | slice, observe: Callable[[float], None] | None = None) -> Subsystem:
        items, labels = source.items[index][rows], None if speakers is None else number_speakers(speakers[rows])
        scorer = _fit_scorer(items, labels, extractors[index], recipe, observe)
        return Subsystem(extractors[index], scorer, fit_norm(scorer, items, labels, recipe.norm, recipe.seed))

    count, scale, offset, calibrated = len(extractors), 1 / len(extractors), 0.0, False
    with console.stage(stage := f"back end, {name}"):
        parts = [fit(index, slice(None), None if index else console.observer(stage)) for index in range(count)]
    if recipe.calibrate and speakers is not None:
        is_quick = recipe.system.kind == "ivector" and recipe.backend.kind != "svm"
        sessions = sessions_of([utterance.id for utterance in source.utterances])
        scores, labels = [], []
        with console.stage(f"calibration, {name}"):
            for fold in folds(speakers, sessions, 4 if is_quick else 2, recipe.seed):
                total: Any = 0
                for index, items in enumerate(source.items):
                    part, tested = fit(index, fold.training), items[fold.tested]
                    total = total + part.score(part.enroll(tested), part.probe(tested))
                scores.append(total[fold.enroll, fold.test])
                labels.append(fold.is_target)
            if scores and float((found := fit_calibration(torch.cat(scores), torch.cat(labels))).weights) > 0:
                scale, offset, calibrated = float(found.weights), float(found.offset), True
    return [part.replace(scale=scale, offset=offset / count) for part in parts], calibrated


def _fit_scorer(
    items: Any,
    speakers: Tensor | None,
    extractor: Extractor | None,
    recipe: Recipe,
    observe: Callable[[float], None] | None,
) -> Scorer:
    system = recipe.system
    if system.kind == "ivector":
        return fit_backend(items, speakers, recipe.backend, recipe.seed, observe)
    ubm = extractor and extractor.ubm
    assert isinstance(ubm, DiagonalGMM)
    if system.kind == "gmm_ubm":
        return GMMUBM(ubm, system.relevance, system.top_gaussians)
    if speakers is None:
        raise InputError(f"system={system.kind} needs speaker labels in data.train")
    if system.kind == "jfa":
        return fit_jfa(ubm, items, speakers, system, recipe.tv, recipe.seed)
    return fit_supervector_svm(ubm, items, speakers, system, recipe.backend, recipe.seed)
