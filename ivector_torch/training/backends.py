"""Training what follows the embedders: back ends, cohorts, and a fusion or calibration on held-out speakers."""

import dataclasses
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ivector_torch.adaptation import coral
from ivector_torch.backend import Cosine, Projection, Scorer, calibration, fit_backend, fit_calibration, fit_norm
from ivector_torch.backend.ceiling import Ceiling, PairMeasures, VoiceSpace, fit_ceiling
from ivector_torch.backend.fit import reliance_errors
from ivector_torch.backend.fusion import fit_fusion
from ivector_torch.backend.scorer import balanced_order, number_speakers
from ivector_torch.core.parallel import map_blocks
from ivector_torch.frontend import SpeechDetector
from ivector_torch.frontend.band import least_known_band, measure_bands
from ivector_torch.model.baselines import GMMUBM, fit_jfa, fit_supervector_svm
from ivector_torch.model.embedders import Embedder, Embeddings, extractors_among
from ivector_torch.model.scoring import marked_calibrated, recalibrated
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import FusedScores, Subsystem, WeightedSum, scores_among
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import CachedStatistics, EmbeddedCorpus, embed_dataset
from ivector_torch.runs.run import Observer
from ivector_torch.simulation.copies import is_close
from ivector_torch.training.recipe import Recipe
from ivector_torch.tv import spectral_subspace

_FRAME_SCORED = 600  # gmm_ubm keeps frames in memory, and needs only so many utterances for a calibration
_SPEAKERS_PER_DIMENSION = 5  # with more, no single speaker shapes T
_BAND_SAMPLE, _BAND_SECONDS = 100, 10.0  # recordings, and of each, that show the source's band
_SMOOTHING_WITH_COPIES = 0.3  # of backend.smoothing: the channels already spread each speaker
# Held-out speakers share the source's channels, and so flatter a back end. A gain of less than this does not count.
_SAME_ERROR = 1.05


def embed_source(
    source: Dataset,
    embedders: Sequence[Embedder],
    detector: SpeechDetector | None,
    recipe: Recipe,
    recolour_as: Embeddings | None = None,
) -> EmbeddedCorpus:
    """What back ends and cohorts are trained on. With `recolour_as`, CORAL gives it those embeddings' covariance."""
    part = _cohort_and_calibration_part(source, recipe) if recipe.system.kind == "gmm_ubm" else source
    corpus = embed_dataset(part, embedders, detector).with_labels()
    if recolour_as is None:
        return corpus
    items = [coral(*pair) for pair in zip(corpus.embeddings.items, recolour_as.items, strict=True)]
    return corpus._replace(embeddings=dataclasses.replace(corpus.embeddings, items=items))


def _cohort_and_calibration_part(source: Dataset, recipe: Recipe) -> Dataset:
    """A cohort wants many speakers, and a calibration several utterances of each."""
    speakers = number_speakers([utterance.speaker or utterance.id for utterance in source.utterances])
    cohort = balanced_order(speakers, recipe.seed)[: recipe.norm.cohort * (recipe.norm.method != "none")]
    repeated = (speakers.bincount()[speakers] > 1).nonzero()[:, 0]
    repeated = repeated[speakers[repeated].unique(return_inverse=True)[1] < _FRAME_SCORED // 8]
    repeated = repeated[balanced_order(speakers[repeated], recipe.seed)[:_FRAME_SCORED]]
    chosen = torch.cat([torch.zeros(1).long(), cohort, repeated]).unique()
    return source.part(source.entries[row] for row in chosen.tolist())


def train_backends(
    source: Dataset,
    embedders: Sequence[Embedder],
    detector: SpeechDetector | None,
    recipe: Recipe,
    trained_on_source: bool,
    recolour_as: Embeddings | None = None,
) -> IVectorSystem:
    """The whole system around `embedders`. `trained_on_source` says that their T has seen the source, and only that."""
    corpus, console = embed_source(source, embedders, detector, recipe, recolour_as), source.run.console
    recipe, has_copies = _with_reliance(recipe, source, embedders, corpus), bool(corpus.channels.any())
    can_hold_out = corpus.speakers is not None and recipe.calibration_folds
    fused = _train_fusion(source, corpus, embedders, recipe) if has_copies and can_hold_out else None
    with console.stage(stage := f"back end, {source.name}"):
        parts = _fit_subsystems(corpus, embedders, recipe, fused is not None, console.observer(stage))
    if fused:  # its ceiling guards every band
        system = IVectorSystem(parts, fused[0], detector, least_known_band=0.0, pools_enrolments=True, ceiling=fused[1])
        return marked_calibrated(system)
    weights = [embedder.role.weight for embedder in embedders]
    mean = WeightedSum.of([weight / sum(weights) for weight in weights])
    system = IVectorSystem(parts, mean, detector, least_known_band=_least_known_band(source, embedders[0], recipe))
    if has_copies or corpus.speakers is None or not recipe.calibration_folds:
        return system

    scores, is_target, is_biased = [], [], trained_on_source and recolour_as is None
    sessions = calibration.sessions_of([utterance.id for utterance in corpus.utterances])
    with console.stage(f"calibration, {source.name}", recipe.calibration_folds):
        for fold in islice(calibration.folds(corpus.speakers, sessions, recipe.seed), recipe.calibration_folds):
            embeddings = _as_if_unseen(corpus, fold, source, system, recipe) if is_biased else corpus.embeddings
            training, tested = corpus._replace(embeddings=embeddings).at(fold.training), embeddings[fold.tested]
            held_out = system.replace(subsystems=_fit_subsystems(training, embedders, recipe, False))
            scores.append(held_out.score(held_out.enroll(tested), tested)[fold.enroll, fold.test])
            is_target.append(fold.is_target)
            console.advance()
        line = fit_calibration(torch.cat(scores), torch.cat(is_target)) if scores else None
    return recalibrated(system, float(line.weights), float(line.offset)) if line and line.weights > 0 else system


def _fit_subsystems(
    corpus: EmbeddedCorpus, embedders: Sequence[Embedder], recipe: Recipe, fused: bool, observe: Observer | None = None
) -> list[Subsystem]:
    """`observe` follows the first view's EM. Only a `fused` system can weigh a second, clean back end."""
    speakers, is_clean = corpus.speakers, corpus.channels == calibration.UNCHANGED
    smoothing = recipe.backend.smoothing * (1 if is_clean.all() else _SMOOTHING_WITH_COPIES)
    for_copies = dataclasses.replace(recipe, backend=dataclasses.replace(recipe.backend, smoothing=smoothing))
    has_two = fused and recipe.backend.kind == "plda" and recipe.norm.method == "none"

    def of_view(index: int) -> Subsystem:
        embedder, items, clean_scorer = embedders[index], corpus.embeddings.items[index], None
        if embedder.role.has_clean_backend and has_two and speakers is not None:
            clean_scorer = _fit_scorer(items[is_clean], speakers[is_clean], embedder, recipe)
        scorer = _fit_scorer(items, speakers, embedder, for_copies, None if index else observe)
        return Subsystem(embedder, scorer, fit_norm(scorer, items, speakers, recipe.norm, recipe.seed), clean_scorer)

    return list(map_blocks(of_view, range(len(embedders)), corpus.embeddings.conditions.device))


def _fit_scorer(items: Any, speakers: Any, embedder: Any, recipe: Recipe, observe: Observer | None = None) -> Scorer:
    match recipe.system.kind:
        case "gmm_ubm":
            return GMMUBM(embedder.ubm, recipe.system.relevance, recipe.system.top_gaussians)
        case "gsv_svm":
            return fit_supervector_svm(embedder.ubm, items, speakers, recipe.system, recipe.backend, recipe.seed)
        case "jfa":
            return fit_jfa(embedder.ubm, items, speakers, recipe.system, recipe.tv, recipe.seed)
    return fit_backend(items, speakers, recipe.backend, recipe.seed, observe)


def _train_fusion(
    source: Dataset, corpus: EmbeddedCorpus, embedders: Sequence[Embedder], recipe: Recipe
) -> tuple[FusedScores, Ceiling] | None:
    """Both are fitted on the same held-out trials. None if the speakers are too few to hold any out."""
    recordings, items, console = _labels(source, corpus), corpus.embeddings.items, source.run.console
    vectors, scores, measures = torch.cat(items, 1), [], []

    def voice_space(is_training: Tensor) -> VoiceSpace:
        is_clean = is_training & (recordings.channels == calibration.UNCHANGED)
        return VoiceSpace.of([rows[is_clean] for rows in items], recordings.speakers[is_clean])

    with console.stage(f"calibration, {source.name}", recipe.calibration_folds):
        folds = list(islice(calibration.held_out_trials(recordings, vectors, recipe.seed), recipe.calibration_folds))
        if not folds or not (trials := calibration.FusionTrials.joined(folds)).are_of_both_answers:
            return None
        for is_training, held_out in folds:
            parts = _fit_subsystems(corpus.at(is_training.nonzero()[:, 0]), embedders, recipe, True)
            rows, pairs = held_out.among_their_recordings(vectors.device)
            tested, space = corpus.embeddings[rows], voice_space(is_training)
            scores.append(_raw_scores(parts, tested.items, pairs))
            measures.append(space.measure(side := space.prepare(tested.items, tested.speech_seconds), side, pairs))
            console.advance()
        measured = PairMeasures(*map(torch.cat, zip(*measures, strict=True)))
        space = voice_space(recordings.speakers >= 0)
        conditions, routes = corpus.embeddings.conditions, torch.cat([_routes(part) for part in parts], 1)
        fusion = fit_fusion(vectors, conditions, recordings, trials, torch.cat(scores), routes, recipe.seed)
        usual = float(measured.distance[trials.balanced(len(trials.kinds), recipe.seed)].mean())
        return FusedScores(fusion, len(parts), None, space, usual), fit_ceiling(space, trials, measured)


def _routes(part: Subsystem) -> Tensor:
    """[2, scorers]: its weights in wide-band trials, and in narrow-band ones, which a clean back end does not know."""
    role = part.embedder.role
    uses = torch.tensor([[role.scores_wide_band, role.scores_wide_band], [role.scores_narrow_band, False]])
    return role.weight * uses[:, : len(part.scorers)]


def _labels(source: Dataset, corpus: EmbeddedCorpus) -> calibration.RecordingLabels:
    assert source.augmentation and corpus.speakers is not None
    ids = [utterance.id for utterance in corpus.utterances]
    numbers, channels = corpus.channels.unique(return_inverse=True)
    close = torch.tensor([is_close(n, source.augmentation.rate, source.augmentation.seed) for n in numbers.tolist()])
    seconds = corpus.embeddings.speech_seconds.cpu()
    return calibration.RecordingLabels(
        corpus.speakers, calibration.sessions_of(ids), number_speakers(ids), corpus.channels, close[channels], seconds
    )


def _raw_scores(parts: list[Subsystem], items: list[Tensor], pairs: tuple[Tensor, Tensor]) -> Tensor:
    """[trials, scorers]."""

    def of_part(index: int) -> Tensor:
        return torch.stack(list(scores_among([parts[index]], [items[index]], pairs)), 1).float()

    return torch.cat(list(map_blocks(of_part, range(len(parts)), items[0].device)), 1)


def _least_known_band(source: Dataset, embedder: Embedder, recipe: Recipe) -> float | None:
    if source.kind != "audio":
        return None
    excerpts = source.excerpts(_BAND_SAMPLE, _BAND_SECONDS, embedder.sample_rate, recipe.seed)
    return least_known_band(measure_bands(excerpts, embedder.sample_rate, None, torch.empty(0))) if excerpts else None


def _as_if_unseen(
    corpus: EmbeddedCorpus, fold: calibration.Fold, source: Dataset, system: IVectorSystem, recipe: Recipe
) -> Embeddings:
    """The source's embeddings under subspaces that are estimated again without the held-out speakers.

    With few speakers, T has directions of its own for each, and their impostor scores are unlike any new speaker's.
    """
    embedders, detector, extractors = system.embedders, system.detector, extractors_among(system.embedders)
    speakers = {utterance.speaker for utterance in corpus.utterances}
    if not extractors or len(speakers) > _SPEAKERS_PER_DIMENSION * extractors[0].dimension:
        return corpus.embeddings
    ids = [utterance.id for utterance in corpus.utterances]
    held = set(ids) - {ids[row] for row in fold.training.tolist()}
    cached = CachedStatistics(source, embedders, detector, recipe.tv)
    unbiased = [
        view.replace(subspace=spectral_subspace(view.extractor.subspace, cached.of(view, held), source.run.world))
        if view.extractor
        else view
        for view in embedders
    ]
    return embed_dataset(source, unbiased, detector).with_labels().embeddings


def are_pretrained(embedders: Sequence[Embedder]) -> bool:
    return all(embedder.is_pretrained for embedder in embedders)


def plain_cosine(system: IVectorSystem) -> IVectorSystem:
    """The same embedders with no back end. The cosines of several are averaged."""
    unchanged = (Projection(torch.zeros(view.dimension), torch.eye(view.dimension)) for view in system.embedders)
    parts = list(map(Subsystem, system.embedders, (Cosine(projection).to(system.device) for projection in unchanged)))
    return IVectorSystem(parts, WeightedSum.of([1 / len(parts)] * len(parts)), system.detector)


def _with_reliance(recipe: Recipe, source: Dataset, embedders: Sequence[Embedder], corpus: EmbeddedCorpus) -> Recipe:
    """The least `backend.reliance` that is about as good as any, unless the user has chosen it or another back end."""
    options, speakers, console = recipe.backend, corpus.speakers, source.run.console
    if speakers is None or options.reliance is not None or not (options.is_plain_plda and are_pretrained(embedders)):
        return recipe
    sessions = calibration.sessions_of([utterance.id for utterance in corpus.utterances])
    with console.stage(f"comparing back ends, {source.name}"):
        held_out, world = list(calibration.folds(speakers, sessions, recipe.seed)), source.run.world
        errors = reliance_errors(corpus.embeddings.items, speakers, held_out, options) if world.leads else {}
    errors = world.gather(errors)[0]  # one process decides for all
    chosen = min(reliance for reliance, error in errors.items() if error <= _SAME_ERROR * min(errors.values()))
    if held_out:
        here, cosine, full = (f"{100 * errors[reliance]:.2f}%" for reliance in (chosen, 0, 1))
        reason = f"held-out speakers have an EER of {here}, beside {cosine} by centred cosine and {full} by full PLDA"
    else:
        reason = "the speakers are too few to show that anything beats the cosine"
    console.say(f"backend.reliance={chosen:g}: {reason}.")
    return dataclasses.replace(recipe, backend=dataclasses.replace(options, reliance=chosen))
