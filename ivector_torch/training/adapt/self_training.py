"""Self-training: clusters of unlabelled recordings stand in for speakers, to adapt back ends and to calibrate on.

It reads only embeddings and a system's own scores, at any scale, so it serves every kind of system. The constants
were chosen on the development trials of eight tasks.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.adaptation.backend import as_plda, center, interpolate, measure_shift, widen
from ivector_torch.backend import PLDA, fit_calibration, fit_norm
from ivector_torch.backend.calibration import speaker_folds, voice_types
from ivector_torch.backend.clustering import Dendrogram, distinctness
from ivector_torch.backend.fit import is_near_cosine
from ivector_torch.backend.scorer import group_means
from ivector_torch.core.linalg import fitting, seeded_permutation
from ivector_torch.evaluation import DetectionCurve
from ivector_torch.model.domain import Reweighted, Voices, confined, suited_to, terms_of
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.scoring import is_fused, marked_calibrated, pair_scores, recalibrated, with_known_bands
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import scores_among, within_one_domain

_LEAST_RECORDINGS, _LEAST_VOICES = 50, 8
TOO_FEW = f"Too few people recur in the audio to learn from: that takes {_LEAST_RECORDINGS} recordings of about ten."
_MOST_RECORDINGS = 2500  # all their pairs are scored
_LARGEST_SHARE = 0.2  # of the recordings. A larger cluster is one voice, which must not stand for the domain
_ONE_VOICE = 1.5  # the mean ratio within such a cluster
_LEAST_DISTINCTNESS, _DOUBT = 1.25, 7.5  # where nobody recurs, it stayed below the first + the second / √recordings
_NEAREST_BY_CHANCE = 0.3
_ENOUGH_VOICES = 16  # with fewer, the back ends move less, and one wrong cluster can outweigh the gain
_FOLDS = 3
_FALSE_ACCEPTS = 0.01

_FIRST_CENTRING, _CENTRING = 0.5, 0.75  # before any clusters are known, and after
_CLUSTER_WITHIN, _CLUSTER_BETWEEN = 0.6, 0.3  # the clusters' shares of PLDA's covariances
_CHANNEL_SHARE, _CHANNEL_MARGIN = 2.0, 1.6  # see `find_speakers`
_SPHERE_MARGIN = 6.0  # the voices alone exceed a sphere in many directions
_PENALTY = 0.002  # on the views' weights
_LIFTS, _COST_OF_CEILING = (0, 1, 2, 3, 5, 8), 1.1  # as a factor of the Cllr
_PULL, _CAUTION = 0.4, 0.35  # see `Voices`


class Clusters(NamedTuple):
    embeddings: Embeddings
    speakers: Tensor  # [N], from 0

    def at(self, rows: Tensor) -> "Clusters":
        return Clusters(self.embeddings[rows], self.speakers[rows].unique(return_inverse=True)[1])

    @property
    def voices(self) -> int:
        """How many clusters have several recordings."""
        return int((self.speakers.bincount() > 1).sum())


class _Trials(NamedTuple):
    pairs: Tensor  # [P, 2], of recordings
    is_same: Tensor  # [P]: whether the two share a cluster
    terms: Tensor  # [P, V + 1], as `Reweighted` reads them


class SelfAdapted(NamedTuple):
    system: IVectorSystem
    note: str  # what was found and done, for the user
    is_adapted: bool


AdaptedOn = Callable[[Clusters], IVectorSystem]  # adapts a system on a part of the new domain


def self_adapted(system: IVectorSystem, archive: Embeddings) -> SelfAdapted:
    """For the recordings that it is about to score. Where that cannot safely help, the system stays as it is."""
    if not all(embedder.dimension for embedder in system.embedders) or system.gender_dependent:
        return SelfAdapted(system, "This kind of system does not adapt itself.", False)
    result = self_trained(system, system, archive[~archive.is_empty])
    if result.is_adapted and system.calibrated and result.system.info["threshold"]["speakers"] < _ENOUGH_VOICES:
        return SelfAdapted(
            system, f"The model is used as it is: adapting takes {_ENOUGH_VOICES} people who recur.", False
        )
    return result


@fitting
def self_trained(system: IVectorSystem, former: IVectorSystem, new: Embeddings) -> SelfAdapted:
    """`+adapt=auto`. Outside the domain of `new`, the result gives the answers of `former`."""
    start, sample = _starting_point(system, new)
    if (clusters := find_speakers(start, sample)) is None:
        return SelfAdapted(system, TOO_FEW, False)
    # A back end that labelled speech has fitted to one channel is better than the clusters', unless the audio differs.
    is_specific = system.calibrated and not is_fused(system)
    weight = measure_shift([view.scorer for view in start.subsystems], sample.items) if is_specific else 1.0
    adapted = _trained_on(start, clusters, weight)
    trials = _held_out_trials(clusters, lambda part: _trained_on(start, part, weight))
    weighing = fit_calibration(trials.terms, trials.is_same, 0.5, _PENALTY)
    calibration = fit_calibration(sums := weighing(trials.terms)[:, None], trials.is_same, 0.5)  # undoes its timidity
    combiner = Reweighted(calibration.weights * weighing.weights, calibration(weighing.offset), [adapted.combiner])
    adapted, ratios = _guarded(adapted.replace(combiner=combiner), clusters, trials, calibration(sums))
    adapted = confined(adapted, former, *clusters, _voices(adapted, clusters))

    strangers = ratios[~trials.is_same]
    threshold = round(float(strangers.kthvalue(math.ceil((1 - _FALSE_ACCEPTS) * len(strangers))).values), 2)
    adapted.info["threshold"] = {"score": threshold, "false_accepts": _FALSE_ACCEPTS, "speakers": clusters.voices}
    note = f"Found about {clusters.voices:,} speakers in {len(sample):,} recordings, and adapted the model to them."
    return SelfAdapted(adapted, note, True)


def self_calibrated(
    system: IVectorSystem, former: IVectorSystem, new: Embeddings, adapted_on: AdaptedOn
) -> IVectorSystem | None:
    """A system that other stages have adapted, calibrated for the domain of `new`. None if too few people recur."""
    if (clusters := find_speakers(*_starting_point(system, new))) is None:
        return None
    trials = _held_out_trials(clusters, adapted_on)
    fit = fit_calibration(scores := trials.terms[:, :1], trials.is_same, 0.5)
    if fit.weights <= 0:
        return None
    calibrated = recalibrated(system, float(fit.weights), float(fit.offset))
    return confined(_guarded(calibrated, clusters, trials, fit(scores))[0], former, *clusters)


def find_speakers(system: IVectorSystem, new: Embeddings) -> Clusters | None:
    """None if the clusters are few, or no clearer than by chance.

    A few rooms or devices would make clearer clusters than the voices do. They show as directions in which the audio
    varies far more than the model expects, and those are discounted. Clustering again after training gains nothing.
    """

    def without_channels(plda: PLDA, vectors: Tensor) -> PLDA:
        plda = center(plda, vectors, _FIRST_CENTRING)
        by_chance = (1 + math.sqrt(len(plda.mean) / len(vectors))) ** 2  # the largest ratio in a sample of this size
        margin = _SPHERE_MARGIN if is_near_cosine(plda) else _CHANNEL_MARGIN
        return widen(plda, vectors, _CHANNEL_SHARE, 0.0, margin * by_chance)

    if len(new) < _LEAST_RECORDINGS:
        return None
    tree = Dendrogram(pair_scores(_with_each_plda(system, new, without_channels), new))
    least_distinctness = _LEAST_DISTINCTNESS + _DOUBT / math.sqrt(len(new))
    for chance in (0.0, _NEAREST_BY_CHANCE):  # in poor audio, pairs of neighbours can outdo the speakers
        clusters = Clusters(new, tree.clearest_cut(_LEAST_VOICES // 2, _LARGEST_SHARE, chance))
        if distinctness(tree.scores(), clusters.speakers) >= least_distinctness:
            return clusters if clusters.voices >= _LEAST_VOICES else None
    return None


def _starting_point(system: IVectorSystem, new: Embeddings) -> tuple[IVectorSystem, Embeddings]:
    """The system with a PLDA for each scorer and no guard, and a sample of the recordings in which nobody dominates."""
    sample = new[seeded_permutation(0, len(new))[:_MOST_RECORDINGS].sort().values]
    suited = suited_to(system, sample)
    start = marked_calibrated(suited.replace(combiner=within_one_domain(suited.combiner), domain=None), False)
    if len(sample) < _LEAST_RECORDINGS:
        return start, sample
    start = _with_each_plda(start, sample, lambda plda, _: plda)
    if system.calibrated and is_fused(system):  # its ratios tell a voice from a room, in any domain
        groups = Dendrogram(pair_scores(start, sample)).cut(_ONE_VOICE)
    else:
        centred = _with_each_plda(start, sample, partial(center, weight=_FIRST_CENTRING))
        groups = Dendrogram(pair_scores(centred, sample)).clearest_cut(_LEAST_VOICES)
    return start, sample[groups.bincount()[groups] <= _LARGEST_SHARE * len(sample)]


def _trained_on(system: IVectorSystem, clusters: Clusters, weight: float) -> IVectorSystem:
    """Each back end centred on the recordings, and mixed with the clusters' covariances. Few count less."""
    variety = weight * min(1.0, clusters.voices / _ENOUGH_VOICES)
    residuals = len(clusters.speakers) - int(clusters.speakers.max()) - 1

    def trained(plda: PLDA, vectors: Tensor) -> PLDA:
        share = variety * min(1.0, residuals / (3 * len(plda.mean)))
        centred = center(plda, vectors, variety * _CENTRING)
        return interpolate(centred, vectors, clusters.speakers, share * _CLUSTER_WITHIN, share * _CLUSTER_BETWEEN)

    return _with_each_plda(system, clusters.embeddings, trained)


def _with_each_plda(system: IVectorSystem, new: Embeddings, change: Callable[[PLDA, Tensor], PLDA]) -> IVectorSystem:
    """A view that normalises its scores gets its cohort from `new`."""
    views = []
    for view, vectors in zip(system.subsystems, new.items, strict=True):
        scorer, *clean = (change(as_plda(scorer, vectors), vectors) for scorer in view.scorers)
        norm = view.norm and fit_norm(scorer, vectors, None, view.norm.options)
        views.append(view.replace(scorer=scorer, clean_scorer=clean[0] if clean else None, norm=norm))
    return system.replace(subsystems=views)


def _held_out_trials(clusters: Clusters, adapted_on: AdaptedOn) -> _Trials:
    """Pairs of voices of one type. A back end rates the clusters that it was adapted on far too highly, so each fold
    is scored by one that was adapted on the others.
    """
    embeddings, speakers = clusters
    types, folds = voice_types(torch.cat(embeddings.items, 1), speakers), []
    for is_held in speaker_folds(speakers, _FOLDS, 0):
        system = adapted_on(clusters.at(~is_held))
        pairs = (is_held[:, None] & is_held & (types[:, None] == types)).triu(1).nonzero()
        enroll, test = pairs.to(system.device).T
        scores = scores_among(system.subsystems, embeddings.items, (enroll, test))
        traits = system.combiner.prepare(embeddings, None)
        terms = terms_of(system.combiner, scores, traits, traits, (enroll, test))
        folds.append((pairs, torch.stack([term.float().cpu() for term in terms], 1)))
    pairs, all_terms = map(torch.cat, zip(*folds, strict=True))
    return _Trials(pairs, speakers[pairs[:, 0]] == speakers[pairs[:, 1]], all_terms)


def _guarded(
    system: IVectorSystem, clusters: Clusters, trials: _Trials, ratios: Tensor
) -> tuple[IVectorSystem, Tensor]:
    """The system as a calibrated one, and its `ratios` of the trials under its ceiling.

    That is lifted only as far as these trials need, since some audio of other kinds passes for the new domain's.
    """
    new, ceiling = clusters.embeddings, system.ceiling
    system = with_known_bands(system.replace(pools_enrolments=True, ceiling=None), new.bands)
    if ceiling is None:
        return marked_calibrated(system), ratios

    rows, pairs = ceiling.space.prepare(new.items, new.speech_seconds), tuple(trials.pairs.to(system.device).T)
    highest_cost = DetectionCurve(ratios.numpy(), trials.is_same.numpy()).cllr() * _COST_OF_CEILING
    for lift in _LIFTS:
        lifted = ceiling.replace(line=ceiling.line + ceiling.line.new_tensor([0, lift]))
        limited = lifted(ratios.to(system.device), rows, rows, pairs).cpu()
        if DetectionCurve(limited.numpy(), trials.is_same.numpy()).cllr() <= highest_cost:
            return marked_calibrated(system.replace(ceiling=lifted)), limited
    return marked_calibrated(system), ratios


def _voices(system: IVectorSystem, clusters: Clusters) -> Voices:
    """A member's score against the nearest other voice shows what someone who is not among them would score."""
    embeddings, speakers = clusters.at(clusters.speakers.bincount()[clusters.speakers] > 1)
    voices = Voices(group_means(torch.cat(embeddings.items, 1), speakers)[0], 0.0, 0.0, _PULL, _CAUTION)
    scores = voices.scores(system.subsystems, embeddings).cpu()
    members, others = scores.gather(1, speakers[:, None])[:, 0], scores.scatter(1, speakers[:, None], -math.inf).amax(1)
    fit = fit_calibration(torch.cat([members, others]), torch.arange(2 * len(members)) < len(members), 0.5)
    return voices.replace(slope=float(fit.weights), offset=float(fit.offset))
