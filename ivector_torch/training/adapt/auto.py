"""`+adapt=auto`, and the calibration for the new domain that ends every adaptation."""

import dataclasses

import torch

from ivector_torch.adaptation import Shift, adapt_by_evidence, measure_shift
from ivector_torch.adaptation.backend import MIN_SPEAKERS, MIN_UTTERANCES
from ivector_torch.backend import PLDA
from ivector_torch.core.errors import InputError
from ivector_torch.model.combiners import WeightedSum
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.scoring import is_fused, marked_calibrated, recalibrated, with_known_bands
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem
from ivector_torch.training.adapt import self_training
from ivector_torch.training.adapt.channel import MIXED_SHARE
from ivector_torch.training.adapt.self_training import Clustered, familiar_with, with_view_weights
from ivector_torch.training.adapt.stages import Adaptation, adapt_extractors, adapt_scorers

_CALIBRATION_SHARE = 0.7  # of the fitted change that a fused system takes, since its own calibration is nearly right


def calibrated_for_new_domain(state: Adaptation) -> Adaptation:
    system, options = state.system, state.recipe.adapt
    clusters, found = state.clusters or _clusters(state), None
    if clusters:
        with state.new.run.console.stage(f"calibration, {state.new.name}"):
            found = self_training.calibration_without_labels(clusters, state.adapted_on or (lambda _: system))
    if clusters and found:
        # Clusters leave out a speaker's hardest recordings, so they never justify more confidence than there was.
        scale, offset = (value / max(1.0, found[0] * system.calibrated) for value in found)
        if is_fused(system):
            scale, offset = 1 + _CALIBRATION_SHARE * (scale - 1), _CALIBRATION_SHARE * offset
        system = recalibrated(
            with_known_bands(system.replace(pools_enrolments=True), clusters.embeddings.bands), scale, offset
        )
        note = f"Calibrated for the new domain without labels, on {clusters.recurring} clusters of recordings."
        return dataclasses.replace(state, system=system).noting(note)

    cause = "Calibrating without labels takes several recordings each of about ten speakers"
    if state.source is None and not isinstance(system.scorer, PLDA):
        cause += ", and PLDA or data.train"
    if is_fused(system) and not options.changes_scorers and (state.source or options.method == "none"):
        return state.noting(f"{cause}, so the calibration stays that of the simulated channels.")
    return dataclasses.replace(state, system=marked_calibrated(system, False)).noting(f"{cause}.")


def _clusters(state: Adaptation) -> Clustered | None:
    """None if the voices are too few, or if nothing can tell them apart."""
    new = state.new_embeddings()
    judges = state.judges(new)
    if judges is None or not (shift := measure_shift(judges, new.items)).enough:
        return None
    judge = state.system
    if not is_fused(
        judge
    ):  # its calibration does not hold in another domain, but a centred PLDA's own ratios come near
        parts = [Subsystem(one, plda.replace(scoring="llr")) for one, plda in zip(judge.embedders, judges, strict=True)]
        judge = IVectorSystem(parts, WeightedSum.mean_of(len(parts)))
    return self_training.find_speakers(judge, self_training.clusterable(new), shift.weight)


_CONVINCING_RECORDINGS = 80  # with fewer, a channel counts only if several voices share it
_FUSED_SHARE = 0.5  # that a fused system keeps beside the one that is trained through the matched channel


def adapt_automatically(original: Adaptation) -> Adaptation:
    is_alone = original.recipe.adapt.stages == ["auto"]  # other stages were asked for, and are never undone
    original, first_shift = _measured(original, before := original.new_embeddings(), "before adapting")
    state, new, shift = adapt_scorers(adapt_extractors(original)), before, first_shift
    if state.system is not original.system:
        moment = "after matching the channel" if state.match else "after the other stages"
        state, shift = _measured(state, new := state.new_embeddings(), moment)
    if not (is_alone and state.match):
        return _adapt_backends(state, new, shift)
    if shift.speakers < MIN_SPEAKERS and shift.utterances < _CONVINCING_RECORDINGS:
        undone = dataclasses.replace(original, notes=state.notes, shifts=state.shifts)
        return undone.noting("That channel comes from too few speakers to stand for a domain, so nothing is adapted.")

    share = state.match.unchanged
    if state.recipe.gender_dependent or (share < MIXED_SHARE and not is_fused(original.system)):
        return _adapt_backends(state, new, shift)
    if not is_fused(original.system):
        state = _beside(original, _adapt_backends(state, new, shift), share)
        return state.noting(f"{share:.0%} of the recordings sound like the source: the old system keeps that share.")
    old = _adapt_backends(dataclasses.replace(original, notes=state.notes, shifts=state.shifts), before, first_shift)
    state = _beside(old, dataclasses.replace(state, notes=old.notes, shifts=old.shifts), _FUSED_SHARE)
    return state.noting(f"The system for the matched channel gives {1 - _FUSED_SHARE:.0%} of each score.")


def _beside(old: Adaptation, matched: Adaptation, share: float) -> Adaptation:
    """The weighted mean of the two systems' scores, with `share` for the old one."""

    def blend(first: IVectorSystem, second: IVectorSystem = matched.system) -> IVectorSystem:
        combiner = WeightedSum.of([share, 1 - share], parts=[first.combiner, second.combiner])
        both = first.replace(subsystems=[*first.subsystems, *second.subsystems], combiner=combiner)
        limits = [one.least_known_band for one in (first, second) if one.least_known_band is not None]
        return marked_calibrated(
            both.replace(least_known_band=min(limits, default=None)), first.calibrated and second.calibrated
        )

    state = dataclasses.replace(matched, system=blend(old.system), trained_on_source=False, adapted_on=None)
    if not (old.clusters and (adapted_on := old.adapted_on)):
        return state
    own, sample = slice(len(old.system.subsystems)), self_training.clusterable(state.new_embeddings())
    if not torch.equal(sample.speech_seconds, old.clusters.embeddings.speech_seconds):  # one system found fewer usable
        return state
    return dataclasses.replace(
        state,
        clusters=old.clusters._replace(embeddings=sample),
        adapted_on=lambda part: blend(adapted_on(part._replace(embeddings=part.embeddings.of_subsystems(own)))),
    )


def _adapt_backends(state: Adaptation, new: Embeddings, shift: Shift) -> Adaptation:
    found = f"{shift.utterances:,} utterances of effectively {shift.speakers:.0f} speakers"
    if not shift.enough:
        return state.noting(
            f"The back end is not adapted: {found}, and it takes {MIN_UTTERANCES} and {MIN_SPEAKERS:.0f}."
        )
    found += f" lie {shift.distance / shift.chance:.1f} times as far from the source as chance would put them"
    if is_fused(state.system) and not any(part.norm for part in state.system.subsystems):
        return _self_trained(state, new, shift, found)
    if not shift.weight:
        return state.noting(f"The back end is not adapted: {found}.")

    def adapted_on(part: Embeddings, before: Adaptation = state) -> Adaptation:
        return before.with_scorers(adapt_by_evidence(*before.scorers_with(part), shift.weight), part)

    with state.new.run.console.stage(f"adapting the back end, {state.new.name}"):
        state = dataclasses.replace(adapted_on(new), adapted_on=lambda part: adapted_on(part.embeddings).system)
    state, _ = _measured(state, new, "after adapting the back end")
    return state.noting(f"The back end is adapted {shift.weight:.0%} of the way: {found}.")


def _self_trained(state: Adaptation, new: Embeddings, shift: Shift, found: str) -> Adaptation:
    """A fused system clusters well enough in any domain that the clusters help even where nothing has moved."""
    sample, is_calibrated = self_training.clusterable(new), state.system.calibrated
    system = familiar_with(state.system, sample)

    def adapted_on(part: Clustered) -> IVectorSystem:
        return marked_calibrated(self_training.self_trained(system, part, shift.weight), is_calibrated)

    with state.new.run.console.stage(f"adapting the back end, {state.new.name}"):
        clusters = self_training.find_speakers(system, sample, shift.weight)
        # Without enough clusters to calibrate on, the fusion keeps its caution toward strange channels.
        system = system.replace(combiner=with_view_weights(system, clusters, adapted_on) or state.system.combiner)
        state = dataclasses.replace(state, system=adapted_on(clusters), clusters=clusters, adapted_on=adapted_on)
    state, _ = _measured(state, new, "after adapting the back end")
    return state.noting(f"The back ends are adapted to {clusters.recurring} clusters of recordings: {found}.")


def _measured(state: Adaptation, new: Embeddings, moment: str) -> tuple[Adaptation, Shift]:
    """The shift that is left, which is also recorded under `moment`."""
    if (scorers := state.judges(new)) is None:
        raise InputError("data.train is missing: without a PLDA back end, +adapt=auto needs it to measure the shift")
    with state.new.run.console.stage(f"measuring the shift, {state.new.name}"):
        shift = measure_shift(scorers, new.items)
    return dataclasses.replace(state, shifts={**state.shifts, f"{state.new.name}, {moment}": shift}), shift
