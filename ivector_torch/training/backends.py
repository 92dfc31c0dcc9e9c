"""Training what follows the embedders: back ends, cohorts, and a calibration on held-out speakers."""

import dataclasses
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivector_torch.adaptation import coral
from ivector_torch.backend import fit_calibration, fit_norm
from ivector_torch.backend.fusion_trials import UNCHANGED
from ivector_torch.backend.held_out import Fold, folds, sessions_of
from ivector_torch.core.parallel import map_blocks
from ivector_torch.frontend import SpeechDetector
from ivector_torch.frontend.band import least_known_band, measure_bands
from ivector_torch.frontend.views import ANY_VIEW, View, roles_of
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import CachedStatistics, EmbeddedCorpus, embed_dataset
from ivector_torch.runs.run import Observer
from ivector_torch.systems.combiners import WeightedSum
from ivector_torch.systems.embedders import Embedder, IVectorExtractor
from ivector_torch.systems.embeddings import Embeddings
from ivector_torch.systems.subsystem import Subsystem
from ivector_torch.systems.verifier import Verifier
from ivector_torch.training.fusion import train_fusion
from ivector_torch.training.kinds import KINDS
from ivector_torch.training.pretrained import with_reliance
from ivector_torch.training.recipe import Recipe
from ivector_torch.tv import spectral_subspace

_SPEAKERS_PER_DIMENSION = 5  # with more, no single speaker shapes T
_BAND_SAMPLE, _BAND_SECONDS = 100, 10.0  # recordings, and of each, that show the source's band
_SMOOTHING_WITH_COPIES = 0.3  # of backend.smoothing: the channels already spread each speaker


def embed_source(
    source: Dataset,
    embedders: Sequence[Embedder],
    detector: SpeechDetector | None,
    recipe: Recipe,
    recolour_as: Embeddings | None = None,
) -> EmbeddedCorpus:
    """What back ends and cohorts are trained on. With `recolour_as`, CORAL gives it those embeddings' covariance."""
    part = KINDS[recipe.system.kind].training_part(source, recipe)
    corpus = embed_dataset(part, embedders, detector).with_labels()
    if recolour_as is None:
        return corpus
    items = [coral(*pair) for pair in zip(corpus.embeddings.items, recolour_as.items, strict=True)]
    return corpus._replace(embeddings=dataclasses.replace(corpus.embeddings, items=items))


def train_backends(
    source: Dataset,
    embedders: Sequence[Embedder],
    detector: SpeechDetector | None,
    recipe: Recipe,
    trained_on_source: bool,
    recolour_as: Embeddings | None = None,
) -> Verifier:
    """The whole system around `embedders`. `trained_on_source` says that their T has seen the source, and only that."""
    corpus, console = embed_source(source, embedders, detector, recipe, recolour_as), source.run.console
    has_copies = bool(corpus.channels.any())
    views = sum(isinstance(embedder, IVectorExtractor) for embedder in embedders)
    roles = roles_of(views) + [ANY_VIEW] * (len(embedders) - views)
    recipe = with_reliance(recipe, source, embedders, corpus)

    def subsystems(part: EmbeddedCorpus, is_fused: bool, observe: Observer | None = None) -> list[Subsystem]:
        speakers = part.speakers

        def of_embedder(index: int) -> Subsystem:
            role, items = roles[index] if is_fused else ANY_VIEW, part.embeddings.items[index]
            labelled = _Labelled(items, speakers, part.channels)
            return _fit_subsystem(embedders[index], labelled, role, recipe, None if index else observe)

        return list(map_blocks(of_embedder, range(len(embedders)), source.run.device))

    fusion = None
    if has_copies and corpus.speakers is not None and recipe.calibration_folds:
        fusion = train_fusion(source, corpus, roles, lambda part: subsystems(part, True), recipe)
    with console.stage(stage := f"back end, {source.name}"):
        parts = subsystems(corpus, fusion is not None, console.observer(stage))
    combiner = fusion or WeightedSum.mean_of(len(parts))
    system = Verifier(
        parts, combiner, detector, least_known_band=_least_known_band(source, corpus, embedders[0], recipe)
    )
    if has_copies or corpus.speakers is None or not recipe.calibration_folds:
        return system.replace(pools_enrolments=fusion is not None).marked_calibrated(fusion is not None)

    scores, is_target = [], []
    sessions = sessions_of([utterance.id for utterance in corpus.utterances])
    with console.stage(f"calibration, {source.name}", recipe.calibration_folds):
        for fold in islice(folds(corpus.speakers, sessions, 4, recipe.seed), recipe.calibration_folds):
            is_biased = trained_on_source and recolour_as is None
            embeddings = _as_if_unseen(corpus, fold, source, embedders, detector) if is_biased else corpus.embeddings
            training, tested = corpus._replace(embeddings=embeddings).at(fold.training), embeddings[fold.tested]
            held_out = system.replace(subsystems=subsystems(training, False))
            scores.append(held_out.score(held_out.enroll(tested), tested)[fold.enroll, fold.test])
            is_target.append(fold.is_target)
            console.advance()
        found = fit_calibration(torch.cat(scores), torch.cat(is_target)) if scores else None
    return system.recalibrated(float(found.weights), float(found.offset)) if found and found.weights > 0 else system


def _least_known_band(source: Dataset, corpus: EmbeddedCorpus, embedder: Embedder, recipe: Recipe) -> float | None:
    if source.kind != "audio":
        return None
    if source.measures_bands:
        return least_known_band(corpus.embeddings.bands)
    excerpts = source.excerpts(_BAND_SAMPLE, _BAND_SECONDS, embedder.sample_rate, recipe.seed)
    return least_known_band(measure_bands(excerpts, embedder.sample_rate, None, torch.empty(0))) if excerpts else None


class _Labelled(NamedTuple):
    items: Any  # what one embedder gave
    speakers: Tensor | None
    channels: Tensor


def _fit_subsystem(
    embedder: Embedder, corpus: _Labelled, role: View, recipe: Recipe, observe: Observer | None
) -> Subsystem:
    items, speakers, options = corpus.items, corpus.speakers, recipe.backend
    has_copies, clean_scorer = bool(corpus.channels.any()), None
    fit_scorer = KINDS[recipe.system.kind].fit_scorer
    if role.has_clean_backend and options.kind == "plda" and recipe.norm.method == "none" and speakers is not None:
        is_clean = corpus.channels == UNCHANGED
        clean_scorer = fit_scorer(items[is_clean], speakers[is_clean], embedder, recipe, None)
    if has_copies:
        options = dataclasses.replace(options, smoothing=_SMOOTHING_WITH_COPIES * options.smoothing)
    scorer = fit_scorer(items, speakers, embedder, dataclasses.replace(recipe, backend=options), observe)
    norm = fit_norm(scorer, items, speakers, recipe.norm, recipe.seed)
    return Subsystem(embedder, scorer, norm, clean_scorer)


def _as_if_unseen(
    corpus: EmbeddedCorpus, fold: Fold, source: Dataset, embedders: Sequence[Embedder], detector: SpeechDetector | None
) -> Embeddings:
    """The source's embeddings under subspaces that are estimated again without the held-out speakers.

    With few speakers, T has directions of its own for each, and their impostor scores are unlike any new speaker's.
    """
    extractors = [embedder for embedder in embedders if isinstance(embedder, IVectorExtractor)]
    speakers = {utterance.speaker for utterance in corpus.utterances}
    if not extractors or len(speakers) > _SPEAKERS_PER_DIMENSION * extractors[0].dimension:
        return corpus.embeddings
    held = {one.id for one in corpus.utterances} - {corpus.utterances[row].id for row in fold.training.tolist()}
    cached = CachedStatistics(source, embedders, detector)
    unbiased = [
        one.replace(subspace=spectral_subspace(one.subspace, cached.of(one, held), source.run.world))
        if isinstance(one, IVectorExtractor)
        else one
        for one in embedders
    ]
    return embed_dataset(source, unbiased, detector).with_labels().embeddings
