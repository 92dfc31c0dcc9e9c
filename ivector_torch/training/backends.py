"""Training what follows the embedders: back ends, cohorts, and a calibration on held-out speakers."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ivector_torch.adaptation import coral
from ivector_torch.backend import fit_calibration, fit_norm
from ivector_torch.backend.held_out import Fold, folds, sessions_of
from ivector_torch.backend.labels import number_speakers
from ivector_torch.frontend import SpeechDetector
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import CachedStatistics, EmbeddedCorpus, embed_dataset
from ivector_torch.runs.run import Observer
from ivector_torch.systems.combiners import WeightedSum
from ivector_torch.systems.embedders import Embedder, IVectorExtractor
from ivector_torch.systems.embeddings import Embeddings
from ivector_torch.systems.subsystem import Subsystem
from ivector_torch.systems.verifier import Verifier
from ivector_torch.training.kinds import KINDS
from ivector_torch.training.pretrained import with_reliance
from ivector_torch.training.recipe import Recipe
from ivector_torch.tv import spectral_subspace

_SPEAKERS_PER_DIMENSION = 5  # with more, no single speaker shapes T


def embed_source(
    source: Dataset,
    embedders: Sequence[Embedder],
    detector: SpeechDetector | None,
    recipe: Recipe,
    recolour_as: Embeddings | None = None,
) -> EmbeddedCorpus:
    """What back ends and cohorts are trained on. With `recolour_as`, CORAL gives it those embeddings' covariance."""
    part = KINDS[recipe.system.kind].training_part(source, recipe)
    utterances, embeddings = embed_dataset(part, embedders, detector).with_labels()
    if recolour_as is not None:
        items = [coral(*pair) for pair in zip(embeddings.items, recolour_as.items, strict=True)]
        embeddings = Embeddings(items, embeddings.conditions, embeddings.routing)
    return EmbeddedCorpus(utterances, embeddings)


def train_backends(
    source: Dataset,
    embedders: Sequence[Embedder],
    detector: SpeechDetector | None,
    recipe: Recipe,
    trained_on_source: bool,
    recolour_as: Embeddings | None = None,
) -> Verifier:
    """The whole system around `embedders`. `trained_on_source` says that their T has seen the source, and only that."""
    corpus = embed_source(source, embedders, detector, recipe, recolour_as)
    speakers, console = corpus.speakers, source.run.console
    recipe = with_reliance(recipe, source, embedders, corpus)

    def fit(embeddings: Embeddings, labels: Tensor | None, observe: Observer | None = None) -> Verifier:
        parts = []
        for index, (embedder, items) in enumerate(zip(embedders, embeddings.items, strict=True)):
            scorer = KINDS[recipe.system.kind].fit_scorer(items, labels, embedder, recipe, None if index else observe)
            parts.append(Subsystem(embedder, scorer, fit_norm(scorer, items, labels, recipe.norm, recipe.seed)))
        return Verifier(parts, WeightedSum.of([1 / len(parts)] * len(parts)), detector)

    with console.stage(stage := f"back end, {source.name}"):
        system = fit(corpus.embeddings, speakers, console.observer(stage))
    if not recipe.calibration_folds or speakers is None:
        return system
    scores, is_target = [], []
    sessions = sessions_of([utterance.id for utterance in corpus.utterances])
    with console.stage(f"calibration, {source.name}", recipe.calibration_folds):
        for fold in islice(folds(speakers, sessions, 4, recipe.seed), recipe.calibration_folds):
            is_biased = trained_on_source and recolour_as is None
            embeddings = _as_if_unseen(corpus, fold, source, embedders, detector) if is_biased else corpus.embeddings
            held_out, tested = (
                fit(embeddings[fold.training], number_speakers(speakers[fold.training])),
                embeddings[fold.tested],
            )
            scores.append(held_out.score(held_out.enroll(tested), tested)[fold.enroll, fold.test])
            is_target.append(fold.is_target)
            console.advance()
        found = fit_calibration(torch.cat(scores), torch.cat(is_target)) if scores else None
    return system.recalibrated(float(found.weights), float(found.offset)) if found and found.weights > 0 else system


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
