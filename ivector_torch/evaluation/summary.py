"""All the metrics of a scored trial list, in the shape of metrics.json."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ivector_torch.core.errors import InputError
from ivector_torch.core.options import Natural, option_set
from ivector_torch.core.trials import Label, Trials
from ivector_torch.evaluation.bootstrap import confidence_intervals, linked_speakers
from ivector_torch.evaluation.metrics import PRESETS, DetectionCurve, partition_weights

_FALSE_ACCEPT_RATES = (0.01, 0.001)


@option_set
class MetricOptions:
    resamples: Natural = 500  # of the speakers, for confidence intervals; 0 leaves them out


def require_both_kinds(trials: Trials) -> np.ndarray:
    """The labels of the trials that are not spoofs, if metrics can be computed from them."""
    if trials.labels is None:
        raise InputError(
            f"{trials.path}: metrics need a key: lines 'enroll test target|nontarget' or '1|0 enroll test'"
        )
    labels = trials.labels[trials.bona_fide]
    targets = int((labels == Label.TARGET).sum())
    if targets in (0, len(labels)):
        raise InputError(f"{trials.path}: there are no {'non-target' if targets else 'target'} trials, so no metrics")
    return labels


def summarize(
    scores: np.ndarray,
    trials: Trials,
    options: MetricOptions | None = None,
    speakers: tuple[np.ndarray, np.ndarray] | None = None,
) -> dict[str, Any]:
    """`speakers` numbers the speaker of each enrolment and test id; by default the target trials imply them."""
    options, labels = options or MetricOptions(), require_both_kinds(trials)
    bona_fide = trials.without_spoofs()
    spoofs = {} if bona_fide is trials else {"spoofs": _spoof_metrics(scores, trials)}
    scores, partitions = scores[trials.bona_fide], _partitions(bona_fide)
    weights = partition_weights(partitions, labels)
    curve = DetectionCurve(scores, labels, weights)
    summary = _metrics(curve)
    if options.resamples:
        numbered = bona_fide if speakers is None else trials
        enroll, test = speakers or linked_speakers(bona_fide)
        sides = enroll[numbered.enroll.codes[numbered.bona_fide]], test[numbered.test.codes[numbered.bona_fide]]
        summary["confidence"] = confidence_intervals(curve, scores, labels, *sides, options.resamples, weights)
    summary["conditions"] = {
        name: _condition(scores[rows], labels[rows], partitions[rows]) for name, rows in _conditions(bona_fide)
    }
    return summary | spoofs


def _conditions(trials: Trials) -> Iterator[tuple[str, np.ndarray]]:
    """The name of each condition, and a mask of its trials."""
    for column, (values, codes) in trials.conditions.items():
        for code, value in sorted(enumerate(values), key=lambda item: item[1]):
            if value:
                yield value if column == "condition" else f"{column}={value}", codes == code


def _partitions(trials: Trials) -> np.ndarray:
    """A number for each trial, equal for those that agree in every column of conditions."""
    partitions: np.ndarray = np.zeros(len(trials), np.int32)
    for values, codes in trials.conditions.values():
        partitions = partitions * np.int64(len(values)) + codes
        if partitions.max() > len(trials):  # most combinations of many columns do not occur
            partitions = np.unique(partitions, return_inverse=True)[1]
    return partitions


def _condition(scores: np.ndarray, labels: np.ndarray, partitions: np.ndarray) -> dict[str, Any]:
    targets = int((labels == Label.TARGET).sum())
    if targets in (0, len(labels)):
        return {"eer": None, "targets": targets, "nontargets": len(labels) - targets}
    return _metrics(DetectionCurve(scores, labels, partition_weights(partitions, labels)))


def _spoof_metrics(scores: np.ndarray, trials: Trials) -> dict[str, Any]:
    """The EER of the targets against all spoofs, and against those of each condition, such as an attack."""
    assert trials.labels is not None
    is_target, is_spoof = trials.labels == Label.TARGET, trials.labels == Label.SPOOF

    def against(spoofs: np.ndarray) -> dict[str, Any]:
        rows = is_target | spoofs
        return {"trials": int(spoofs.sum()), "eer": DetectionCurve(scores[rows], is_target[rows]).eer()}

    attacks = {name: against(rows & is_spoof) for name, rows in _conditions(trials) if (rows & is_spoof).any()}
    return against(is_spoof) | {"conditions": attacks}


def _metrics(curve: DetectionCurve) -> dict[str, Any]:
    return {
        "eer": curve.eer(),
        "min_dcf": {name: curve.min_dcf(name) for name in PRESETS},
        "min_dcf_unnormalized": {name: curve.min_dcf(name, normalized=False) for name in PRESETS},
        "actual_dcf": {name: curve.actual_dcf(name) for name in PRESETS},
        "actual_dcf_unnormalized": {name: curve.actual_dcf(name, normalized=False) for name in PRESETS},
        "cllr": curve.cllr(),
        "min_cllr": curve.min_cllr(),
        "at_even_odds": dict(zip(("misses", "false_accepts"), curve.errors_at(0), strict=True)),
        "thresholds": {f"{rate:g}": _operating_point(curve, rate) for rate in _FALSE_ACCEPT_RATES},
        "targets": curve.targets,
        "nontargets": curve.nontargets,
    }


def _operating_point(curve: DetectionCurve, false_accepts: float) -> dict[str, float] | None:
    """None where the non-targets are too few to show so low a rate."""
    if curve.nontargets * false_accepts < 1:
        return None
    threshold = curve.threshold_for(false_accepts)
    return {"threshold": threshold, "misses": curve.errors_at(threshold)[0]}
