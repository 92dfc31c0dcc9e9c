"""Clusters of unlabelled recordings, taken for speakers: `+adapt=auto`, and the calibration that ends every stage."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivector_torch.adaptation.backend import (
    MIN_SPEAKERS,
    MIN_UTTERANCES,
    WHITENED_STEPS,
    Shift,
    adapt_by_evidence,
    center,
    interpolate,
    measure_shift,
    widen,
)
from ivector_torch.backend import PLDA, Scorer, fit_calibration
from ivector_torch.backend.calibration import voice_types
from ivector_torch.backend.clustering import agglomerate
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import seeded_permutation
from ivector_torch.model.combiners import FusedScores, WeightedSum
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.scoring import is_fused, marked_calibrated, pair_scores, recalibrated, with_known_bands
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem, scores_among
from ivector_torch.training.adapt.channel import MIXED_SHARE
from ivector_torch.training.adapt.stages import Adaptation, ScorerStage, Stage, chosen_stages

_MOST_RECORDINGS = 2500  # all their pairs are scored
_FOLDS = 3
_LEAST_CLUSTERS, _LEAST_MEMBERS = 8, 3  # to calibrate, so many clusters need so many recordings each,
_LEAST_RECURRING_SHARE = 0.5  # and together this share of all: among single recordings, clusters are chance likenesses

# These were chosen on the development trials of eight tasks.
_LEAST_CENTRING = 0.5
_ENOUGH_CLUSTERS = 20
_ROUNDS = 2
_CONVINCING_RECORDINGS = 80  # with fewer, a channel counts only if several voices share it
_FUSED_SHARE = 0.5  # that a fused system keeps beside the one that is trained through the matched channel
_RECALIBRATED_SHARE = 0.7  # of the fitted change that a fused system takes, since its own calibration is nearly right


class Clustered(NamedTuple):
    embeddings: Embeddings
    speakers: Tensor  # [N], from 0

    def at(self, rows: Tensor) -> "Clustered":
        return Clustered(self.embeddings[rows], self.speakers[rows].unique(return_inverse=True)[1])

    @property
    def recurring(self) -> int:
        """How many clusters have several recordings."""
        return int((self.speakers.bincount() >= _LEAST_MEMBERS).sum())

    @property
    def variety(self) -> float:
        """From 0 to 1: how far so many voices can stand for a domain."""
        return min(1.0, self.recurring / _ENOUGH_CLUSTERS)

    @property
    def can_calibrate(self) -> bool:
        sizes = self.speakers.bincount()
        recurring_share = float(sizes[sizes >= _LEAST_MEMBERS].sum() / sizes.sum())
        return self.recurring >= _LEAST_CLUSTERS and recurring_share >= _LEAST_RECURRING_SHARE


def clusterable(new: Embeddings) -> Embeddings:
    return new[seeded_permutation(0, len(new))[:_MOST_RECORDINGS].sort().values]


def clustered_by(system: IVectorSystem, new: Embeddings) -> Clustered:
    """By the system's own scores, read as log-likelihood ratios."""
    return Clustered(new, agglomerate(pair_scores(system, new)))


def self_trained(system: IVectorSystem, new: Clustered, shift: float) -> IVectorSystem:
    """Each back end centred, widened by the `shift` (0 to 1), and mixed with the clusters' covariances."""
    voices = new.variety
    residuals = len(new.speakers) - int(new.speakers.max()) - 1

    def adapt(scorer: Scorer, vectors: Tensor) -> Scorer:
        scorer = _moved(scorer, vectors, shift, voices)
        if not isinstance(scorer, PLDA):
            return scorer
        share = voices * min(1.0, residuals / (3 * len(scorer.mean)))
        within, between = share * WHITENED_STEPS.cluster_within, share * WHITENED_STEPS.cluster_between
        return interpolate(scorer, vectors, new.speakers, within, between)

    return _with_each_scorer(system, new.embeddings.items, adapt)


def find_speakers(system: IVectorSystem, new: Embeddings, shift: float) -> Clustered:
    """For a system whose scores are near log-likelihood ratios. Each round clusters with what the last one learned."""
    found = clustered_by(_with_each_scorer(system, new.items, lambda scorer, own: _moved(scorer, own, shift, 1.0)), new)
    for _ in range(_ROUNDS - 1):
        found = clustered_by(self_trained(system, found, shift), new)
    return found


def _moved(scorer: Scorer, vectors: Tensor, shift: float, voices: float) -> Scorer:
    scorer = center(scorer, vectors, max(shift, _LEAST_CENTRING * voices))  # type: ignore[type-var]
    share, margin = shift * WHITENED_STEPS.excess_share, WHITENED_STEPS.excess_margin
    return widen(scorer, vectors, share, share, margin) if share and isinstance(scorer, PLDA) else scorer


def _with_each_scorer(
    system: IVectorSystem, items: Sequence[Tensor], change: Callable[[Scorer, Tensor], Scorer]
) -> IVectorSystem:
    parts = [
        part.replace(scorer=change(part.scorer, own), clean_scorer=part.clean_scorer and change(part.clean_scorer, own))
        for part, own in zip(system.subsystems, items, strict=True)
    ]
    return system.replace(subsystems=parts)


def held_out_pairs(
    new: Clustered, adapted_on: Callable[[Clustered], IVectorSystem]
) -> Iterator[tuple[IVectorSystem, Embeddings, tuple[Tensor, Tensor], Tensor]]:
    """For each third of the clusters: the system adapted on the others, its recordings, their pairs, and the answers.

    A back end rates the clusters that it was adapted on far too highly. Only voices of one type are paired.
    """
    folds = (new.speakers.bincount().argsort(descending=True, stable=True).argsort() % _FOLDS)[new.speakers]
    types = voice_types(torch.cat(new.embeddings.items, 1), new.speakers)
    for fold in range(_FOLDS):
        system = marked_calibrated(adapted_on(new.at((folds != fold).nonzero()[:, 0])), False)
        rows = (folds == fold).nonzero()[:, 0]
        enroll, test = (types[rows, None] == types[rows]).triu(1).nonzero().T
        is_same = new.speakers[rows[enroll]] == new.speakers[rows[test]]
        yield system, new.embeddings[rows], (enroll.to(system.device), test.to(system.device)), is_same


def calibration_without_labels(
    new: Clustered, adapted_on: Callable[[Clustered], IVectorSystem]
) -> tuple[float, float] | None:
    """The scale and offset that make a system's scores log-likelihood ratios. None if the clusters are too few."""
    if not new.can_calibrate:
        return None
    folds = [
        (system.score(system.enroll(held), held, pairs).cpu(), is_same)
        for system, held, pairs, is_same in held_out_pairs(new, adapted_on)
    ]
    scores, is_same = map(torch.cat, zip(*folds, strict=True))
    found = None if is_same.all() else fit_calibration(scores, is_same, 0.5)
    return (float(found.weights), float(found.offset)) if found and found.weights > 0 else None


# These were chosen on the development trials of eight tasks.
_LEAST_PAIRS = 200  # of each answer, in a band
_INVERSE_PENALTY = 500.0  # on the weights of standardised scores, against the mean loss
_SHARE = 0.7  # of the result. The rest stays the fusion's ratio, which knows the durations and channels


def familiar_with(system: IVectorSystem, new: Embeddings) -> IVectorSystem:
    """The system with its trained fusion alone, to which the new channels are not strange. A blend stays as it is."""
    for one in system.combiner.modules():
        if isinstance(one, FusedScores) and one.count == len(system.subsystems):
            traits = one.fusion.traits.familiar_with(torch.cat(new.items, 1), new.conditions)
            return system.replace(combiner=FusedScores(one.fusion.replace(traits=traits), one.count))
    return system


def with_view_weights(
    system: IVectorSystem, new: Clustered, adapted_on: Callable[[Clustered], IVectorSystem]
) -> FusedScores | None:
    """The system's fusion with weights for the domain. None if it has no single fusion, or the clusters are too few."""
    if not (isinstance(fused := system.combiner, FusedScores) and new.can_calibrate):
        return None
    folds = []
    for fold, held, pairs, is_same in held_out_pairs(new, adapted_on):
        scores, traits = scores_among(fold.subsystems, held.items, pairs), fused.prepare(held, None)
        folds.append(
            (fused.terms(scores, traits, traits, pairs).cpu(), fused.is_narrow(traits, traits, pairs).cpu(), is_same)
        )
    terms, is_narrow, is_same = map(torch.cat, zip(*folds, strict=True))
    share = _SHARE * new.variety
    rows = [_fit(terms[is_narrow == band], is_same[is_narrow == band], share) for band in (False, True)]
    return fused.replace(domain_weights=torch.stack(rows).to(fused.fusion.output))


def _fit(terms: Tensor, is_same: Tensor, share: float) -> Tensor:
    """A weight for each of the terms [pairs, V + 1], and an offset. The sum keeps the scale of the first, the ratio."""
    from sklearn.linear_model import LogisticRegression  # a slow import

    unchanged = torch.eye(terms.shape[1] + 1)[0]
    if min(int(is_same.sum()), int((~is_same).sum())) < _LEAST_PAIRS:
        return unchanged
    deviations, ratios = terms.std(0).clamp_min(1e-6), terms[:, 0]
    regression = LogisticRegression(C=_INVERSE_PENALTY / len(terms), class_weight="balanced", max_iter=1000)
    weights = (
        torch.tensor(regression.fit((terms / deviations).numpy(), is_same.numpy()).coef_[0]).to(terms) / deviations
    )
    sums = terms @ weights

    # The two answers' means stay where the ratios have them, so the calibration is still nearly right.
    low, high = (
        torch.stack([values[is_same == answer].mean() for values in (ratios, sums)]) for answer in (False, True)
    )
    scale = (high - low)[0] / (high - low)[1].clamp_min(1e-6)
    fitted = torch.cat([scale * weights, (low[0] - scale * low[1])[None]])
    return unchanged.lerp(fitted.float(), share) if scale > 0 else unchanged


class Auto(Stage):
    name, order = "auto", 90

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        original, unmatched = job.original, job.unmatched
        before = new = job.embed(original)
        first_shift = shift = _measured(
            original, unmatched or dataclasses.replace(job, recoloured=False), new, "before adapting"
        )
        if system is not original:
            moment = "after matching the channel" if unmatched else "after the other stages"
            shift = _measured(system, job, new := job.embed(system), moment)
        if not unmatched or self.options.stages != ["auto"]:  # other stages were asked for, and are never undone
            return _adapt_backends(system, job, new, shift)
        if shift.speakers < MIN_SPEAKERS and shift.utterances < _CONVINCING_RECORDINGS:
            job.source, job.subspace_data = unmatched.source, unmatched.subspace_data
            job.note("That channel comes from too few speakers to stand for a domain, so nothing is adapted.")
            return original

        share = job.source.channel.unchanged  # type: ignore[union-attr]
        if self.recipe.gender_dependent or (share < MIXED_SHARE and not is_fused(original)):
            return _adapt_backends(system, job, new, shift)
        if not is_fused(original):
            system = _beside(original, unmatched, _adapt_backends(system, job, new, shift), job, share)
            job.note(f"{share:.0%} of the recordings sound like the source: the old system keeps that share.")
            return system
        system = _beside(
            _adapt_backends(original, unmatched, before, first_shift), unmatched, system, job, _FUSED_SHARE
        )
        job.note(f"The system for the matched channel gives {1 - _FUSED_SHARE:.0%} of each score.")
        return system


def _beside(
    old: IVectorSystem, unmatched: Adaptation, matched: IVectorSystem, job: Adaptation, share: float
) -> IVectorSystem:
    """The weighted mean of the two systems' scores, with `share` for the old one."""

    def blend(first: IVectorSystem) -> IVectorSystem:
        combiner = WeightedSum.of([share, 1 - share], parts=[first.combiner, matched.combiner])
        limits = [system.least_known_band for system in (first, matched) if system.least_known_band is not None]
        both = first.replace(
            subsystems=[*first.subsystems, *matched.subsystems],
            combiner=combiner,
            least_known_band=min(limits, default=None),
        )
        return marked_calibrated(both, first.calibrated and matched.calibrated)

    system, job.subspace_data, job.adapted_on = blend(old), [], None
    if unmatched.clusters and (adapted_on := unmatched.adapted_on):
        old_views, sample = slice(len(old.subsystems)), clusterable(job.embed(system))
        if torch.equal(sample.speech_seconds, unmatched.clusters.embeddings.speech_seconds):  # the same are usable
            job.clusters = unmatched.clusters._replace(embeddings=sample)
            job.adapted_on = lambda part: blend(
                adapted_on(part._replace(embeddings=part.embeddings.of_subsystems(old_views)))
            )
    return system


def _adapt_backends(system: IVectorSystem, job: Adaptation, new: Embeddings, shift: Shift) -> IVectorSystem:
    evidence = f"{shift.utterances:,} utterances of effectively {shift.speakers:.0f} speakers"
    if not shift.enough:
        job.note(f"The back end is not adapted: {evidence}, and it takes {MIN_UTTERANCES} and {MIN_SPEAKERS:.0f}.")
        return system
    evidence += f" lie {shift.distance / shift.chance:.1f} times as far from the source as chance would put them"
    is_self_trained = is_fused(system) and not any(part.norm for part in system.subsystems)
    if not (is_self_trained or shift.weight):
        job.note(f"The back end is not adapted: {evidence}.")
        return system

    def by_evidence(scorers: list[Any], vectors: list[torch.Tensor]) -> list[Any]:
        return adapt_by_evidence(scorers, vectors, shift.weight)

    with job.new.run.console.stage(f"adapting the back end, {job.new.name}"):
        if is_self_trained:
            adapted, clusters = _with_clusters(system, job, new, shift)
            job.note(f"The back ends are adapted to {clusters.recurring} clusters of recordings: {evidence}.")
        else:
            adapted = job.with_scorers(system, by_evidence, new)
            job.adapted_on = lambda part: job.with_scorers(system, by_evidence, part.embeddings)
            job.note(f"The back end is adapted {shift.weight:.0%} of the way: {evidence}.")
    _measured(adapted, job, new, "after adapting the back end")
    return adapted


def _with_clusters(
    fused: IVectorSystem, job: Adaptation, new: Embeddings, shift: Shift
) -> tuple[IVectorSystem, Clustered]:
    """A fused system clusters well enough in any domain that the clusters help even where nothing has moved."""
    sample = clusterable(new)
    system = familiar_with(fused, sample)

    def adapted_on(part: Clustered) -> IVectorSystem:
        return marked_calibrated(self_trained(system, part, shift.weight), fused.calibrated)

    clusters = find_speakers(system, sample, shift.weight)
    # Without enough clusters to calibrate on, the fusion keeps its caution toward strange channels.
    system = system.replace(combiner=with_view_weights(system, clusters, adapted_on) or fused.combiner)
    job.clusters, job.adapted_on = clusters, adapted_on
    return adapted_on(clusters), clusters


def _measured(system: IVectorSystem, job: Adaptation, new: Embeddings, moment: str) -> Shift:
    """The shift that is left, which is also recorded under `moment`."""
    if (shift := job.shift(system, new)) is None:
        raise InputError("data.train is missing: without a PLDA back end, +adapt=auto needs it to measure the shift")
    job.shifts[f"{job.new.name}, {moment}"] = shift
    return shift


def calibrated_for_new_domain(system: IVectorSystem, job: Adaptation) -> IVectorSystem:
    """Calibrated on clusters of the new audio if they allow it. Otherwise most systems stop deciding."""
    clusters, calibration = job.clusters or _clusters(system, job), None
    if clusters:
        with job.new.run.console.stage(f"calibration, {job.new.name}"):
            calibration = calibration_without_labels(clusters, job.adapted_on or (lambda _: system))
    if clusters and calibration:
        scale, offset = calibration
        if system.calibrated and scale > 1:  # clusters leave out a speaker's hardest recordings
            scale, offset = 1.0, offset / scale
        if is_fused(system):
            scale, offset = 1 + _RECALIBRATED_SHARE * (scale - 1), _RECALIBRATED_SHARE * offset
        job.note(f"Calibrated for the new domain without labels, on {clusters.recurring} clusters of recordings.")
        return recalibrated(
            with_known_bands(system.replace(pools_enrolments=True), clusters.embeddings.bands), scale, offset
        )

    cause = "Calibrating without labels takes several recordings each of about ten speakers"
    if job.source is None and not isinstance(system.scorer, PLDA):
        cause += ", and PLDA or data.train"
    changes_scorers = any(isinstance(stage, ScorerStage) for stage in chosen_stages(job.recipe))
    if is_fused(system) and not changes_scorers and (job.source or job.recipe.adapt.method == "none"):
        job.note(f"{cause}, so the calibration stays that of the simulated channels.")
        return system
    job.note(f"{cause}.")
    return marked_calibrated(system, False)


def _clusters(system: IVectorSystem, job: Adaptation) -> Clustered | None:
    """None if the voices are too few, or if nothing can tell them apart."""
    new = job.embed(system)
    judges = job.judges(system, new)
    if judges is None or not (shift := measure_shift(judges, new.items)).enough:
        return None
    if not is_fused(system):  # its calibration does not hold in another domain, but a centred PLDA's ratios come near
        pairs = zip(system.embedders, judges, strict=True)
        parts = [Subsystem(embedder, plda.replace(scoring="llr")) for embedder, plda in pairs]
        system = IVectorSystem(parts, WeightedSum.mean_of(len(parts)))
    return find_speakers(system, clusterable(new), shift.weight)
