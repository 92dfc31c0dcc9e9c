"""All the metrics of a scored trial list, in the shape of metrics.json."""

from typing import Any

import numpy as np

from ivector_torch.errors import InputError
from ivector_torch.evaluation.bootstrap import confidence_intervals, linked_speakers
from ivector_torch.evaluation.metrics import PRESETS, DetectionCurve
from ivector_torch.options import Natural, option_set
from ivector_torch.trials import Label, Trials


@option_set
class MetricOptions:
    resamples: Natural = 500  # of the speakers, for confidence intervals; 0 leaves them out


def require_both_kinds(trials: Trials) -> np.ndarray:
    """The labels, if metrics can be computed from them."""
    if trials.labels is None:
        raise InputError(
            f"{trials.path}: metrics need a key: lines 'enroll test target|nontarget' or '1|0 enroll test'"
        )
    targets = int((trials.labels == Label.TARGET).sum())
    if targets in (0, len(trials)):
        raise InputError(f"{trials.path}: there are no {'non-target' if targets else 'target'} trials, so no metrics")
    return trials.labels


def summarize(
    scores: np.ndarray,
    trials: Trials,
    options: MetricOptions | None = None,
    speakers: tuple[np.ndarray, np.ndarray] | None = None,
) -> dict[str, Any]:
    """`speakers` numbers the speaker of each enrolment and test id; by default the target trials imply them."""
    options, labels = options or MetricOptions(), require_both_kinds(trials)
    curve = DetectionCurve(scores, labels)
    summary = _metrics(curve)
    if options.resamples:
        enroll, test = speakers or linked_speakers(trials)
        sides = enroll[trials.enroll.codes], test[trials.test.codes]
        summary["confidence"] = confidence_intervals(curve, scores, labels, *sides, options.resamples)
    summary["conditions"] = {}
    for column, (values, codes) in trials.conditions.items():
        for code, value in sorted(enumerate(values), key=lambda item: item[1]):
            if value:
                name = value if column == "condition" else f"{column}={value}"
                summary["conditions"][name] = _condition(scores[codes == code], labels[codes == code])
    return summary


def _condition(scores: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    targets = int((labels == Label.TARGET).sum())
    if targets in (0, len(labels)):
        return {"eer": None, "targets": targets, "nontargets": len(labels) - targets}
    return _metrics(DetectionCurve(scores, labels))


def _metrics(curve: DetectionCurve) -> dict[str, Any]:
    return {
        "eer": curve.eer(),
        "min_dcf": {name: curve.min_dcf(name) for name in PRESETS},
        "min_dcf_unnormalized": {name: curve.min_dcf(name, normalized=False) for name in PRESETS},
        "actual_dcf": {name: curve.actual_dcf(name) for name in PRESETS},
        "actual_dcf_unnormalized": {name: curve.actual_dcf(name, normalized=False) for name in PRESETS},
        "cllr": curve.cllr(),
        "min_cllr": curve.min_cllr(),
        "targets": curve.targets,
        "nontargets": curve.nontargets,
    }
