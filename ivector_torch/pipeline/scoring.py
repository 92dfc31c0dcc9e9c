"""The stage that trains what follows the extractors: back ends, cohorts and the calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ivector_torch.backend import Scorer, fit_backend, fit_calibration, fit_norm
from ivector_torch.backend.held_out import Fold, folds, sessions_of
from ivector_torch.backend.speakers import balanced_order, number_speakers
from ivector_torch.baselines import GMMUBM, fit_jfa, fit_supervector_svm
from ivector_torch.errors import InputError
from ivector_torch.gmm import DiagonalGMM
from ivector_torch.io.sources import Utterance
from ivector_torch.pipeline.config import Recipe
from ivector_torch.pipeline.dataset import Dataset
from ivector_torch.subsystem import Extractor, Subsystem
from ivector_torch.system import IVectorSystem
from ivector_torch.tv import spectral_subspace

_SPEAKERS_PER_DIMENSION = 5  # with more, no speaker has a say in T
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
    material: Material, source: Dataset, extractors: Sequence[Extractor | None], recipe: Recipe, in_sample: bool
) -> tuple[list[Subsystem], bool]:
    """The subsystems, whose scores add, and whether that sum is calibrated. `in_sample`: T was trained on `source`."""
    speakers, console = material.speakers, source.run.console

    def fit(
        items: Any, extractor: Extractor | None, rows: Tensor | slice, observe: Callable[[float], None] | None = None
    ) -> Subsystem:
        items, labels = items[rows], None if speakers is None else number_speakers(speakers[rows])
        scorer = _fit_scorer(items, labels, extractor, recipe, observe)
        return Subsystem(extractor, scorer, fit_norm(scorer, items, labels, recipe.norm, recipe.seed))

    with console.stage(stage := f"back end, {source.name}"):
        pairs = enumerate(zip(material.items, extractors, strict=True))
        parts = [fit(*pair, slice(None), None if index else console.observer(stage)) for index, pair in pairs]
    scale, offset, calibrated = 1 / len(parts), 0.0, False
    if recipe.calibration_folds and speakers is not None:
        scores, labels = [], []
        sessions = sessions_of([utterance.id for utterance in material.utterances])
        with console.stage(f"calibration, {source.name}", recipe.calibration_folds):
            for fold in islice(folds(speakers, sessions, 4, recipe.seed), recipe.calibration_folds):
                unbiased = _without_speakers(material, source, extractors, fold) if in_sample else material
                total: Any = 0
                for items, extractor in zip(unbiased.items, extractors, strict=True):
                    part, tested = fit(items, extractor, fold.training), items[fold.tested]
                    total = total + part.score(part.enroll(tested), part.probe(tested))
                scores.append(total[fold.enroll, fold.test])
                labels.append(fold.is_target)
                console.advance()
            if scores and float((found := fit_calibration(torch.cat(scores), torch.cat(labels))).weights) > 0:
                scale, offset, calibrated = float(found.weights), float(found.offset), True
    return [part.replace(scale=scale, offset=offset / len(parts)) for part in parts], calibrated


def _without_speakers(
    material: Material, source: Dataset, extractors: Sequence[Extractor | None], fold: Fold
) -> Material:
    """The source's i-vectors under subspaces that are turned away from the held-out speakers.

    With few speakers, T has directions of its own for each, and their impostor scores are unlike any new speaker's.
    """
    subspaces = [extractor.subspace for extractor in extractors if extractor and extractor.subspace]
    if not subspaces or len({u.speaker for u in material.utterances}) > _SPEAKERS_PER_DIMENSION * subspaces[0].rank:
        return material
    held = {u.id for u in material.utterances} - {material.utterances[row].id for row in fold.training.tolist()}
    turned = [
        e.replace(subspace=spectral_subspace(subspace, source.cached_statistics(e, held), source.run.world))
        for e, subspace in zip(filter(None, extractors), subspaces, strict=True)
    ]
    return Material.of(source, turned, None)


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
