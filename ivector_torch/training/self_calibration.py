"""The last step of every adaptation: a calibration for the new domain, or an end to decisions."""

import dataclasses

from ivector_torch.adaptation import measure_shift
from ivector_torch.backend import PLDA
from ivector_torch.systems.combiners import WeightedSum
from ivector_torch.systems.subsystem import Subsystem
from ivector_torch.systems.verifier import Verifier
from ivector_torch.training import pseudo_labels
from ivector_torch.training.pseudo_labels import Clustered
from ivector_torch.training.stages import Adaptation

_FUSED_SHARE = 0.7  # of the fitted change that a fused system takes, since its own calibration is nearly right


def calibrated_for_new_domain(state: Adaptation) -> Adaptation:
    system, options = state.system, state.recipe.adapt
    clusters, found = state.clusters or _clusters(state), None
    if clusters:
        with state.new.run.console.stage(f"calibration, {state.new.name}"):
            found = pseudo_labels.calibration_without_labels(clusters, state.adapted_on or (lambda _: system))
    if clusters and found:
        # Clusters leave out a speaker's hardest recordings, so they never justify more confidence than there was.
        scale, offset = (value / max(1.0, found[0] * system.calibrated) for value in found)
        if system.is_fused:
            scale, offset = 1 + _FUSED_SHARE * (scale - 1), _FUSED_SHARE * offset
        system = system.replace(pools_enrolments=True).knowing(clusters.embeddings.bands).recalibrated(scale, offset)
        note = f"Calibrated for the new domain without labels, on {clusters.recurring} clusters of recordings."
        return dataclasses.replace(state, system=system).noting(note)

    cause = "Calibrating without labels takes several recordings each of about ten speakers"
    if state.source is None and not isinstance(system.scorer, PLDA):
        cause += ", and PLDA or data.train"
    if system.is_fused and not options.changes_scorers and (state.source or options.method == "none"):
        return state.noting(f"{cause}, so the calibration stays that of the simulated channels.")
    return dataclasses.replace(state, system=system.marked_calibrated(False)).noting(f"{cause}.")


def _clusters(state: Adaptation) -> Clustered | None:
    """None if the voices are too few, or if nothing can tell them apart."""
    new = state.new_embeddings()
    judges = state.judges(new)
    if judges is None or not (shift := measure_shift(judges, new.items)).enough:
        return None
    judge = state.system
    if not judge.is_fused:  # its calibration does not hold in another domain, but a centred PLDA's own ratios come near
        parts = [Subsystem(one, plda.replace(scoring="llr")) for one, plda in zip(judge.embedders, judges, strict=True)]
        judge = Verifier(parts, WeightedSum.mean_of(len(parts)))
    return pseudo_labels.find_speakers(judge, pseudo_labels.clusterable(new), shift.weight)
