"""All the metrics of a scored trial list, in the shape of metrics.json, with intervals from resampling speakers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ivector_torch.core.errors import InputError
from ivector_torch.core.options import Natural, option_set
from ivector_torch.core.spans import spans
from ivector_torch.core.trials import Label, Trials
from ivector_torch.evaluation import metrics
from ivector_torch.evaluation.metrics import CLASSES, PRESETS, DetectionCurve, ErrorRates

SpeakerNumbers = tuple[np.ndarray, np.ndarray] | None  # of each enrolment id, and of each test id

_ENDS = (0.025, 0.975)  # of a 95% interval
_CORNERS = 500  # target scores that serve as thresholds: the EER is interpolated between them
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
    scores: np.ndarray, trials: Trials, options: MetricOptions | None = None, speakers: SpeakerNumbers = None
) -> dict[str, Any]:
    """Without `speakers`, the target trials imply them."""
    options, labels = options or MetricOptions(), require_both_kinds(trials)
    bona_fide = trials.without_spoofs()
    spoofs = {} if bona_fide is trials else {"spoofs": _spoof_metrics(scores, trials)}
    genuine, partitions = scores[trials.bona_fide], _partitions(bona_fide)
    weights = metrics.partition_weights(partitions, labels)
    summary = _metrics(DetectionCurve(genuine, labels, weights))
    if options.resamples:
        drawn = resampled_rates(scores, trials, options.resamples, speakers, weights)
        summary["confidence"] = drawn and _intervals(*drawn)
    summary["conditions"] = {
        name: _condition(genuine[rows], labels[rows], partitions[rows]) for name, rows in _conditions(bona_fide)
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
    return _metrics(DetectionCurve(scores, labels, metrics.partition_weights(partitions, labels)))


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


def linked_speakers(trials: Trials) -> tuple[np.ndarray, np.ndarray]:
    """A speaker number for each enrolment and each test id: those joined by target trials are one speaker."""
    from scipy.sparse import coo_array, csgraph

    nodes = {name: node for node, name in enumerate(dict.fromkeys(trials.enroll.names + trials.test.names))}
    enroll, test = (np.array([nodes[name] for name in side.names]) for side in (trials.enroll, trials.test))
    same = trials.labels == Label.TARGET
    links = (enroll[trials.enroll.codes[same]], test[trials.test.codes[same]])
    _, speakers = csgraph.connected_components(
        coo_array((np.ones(len(links[0])), links), (len(nodes),) * 2), directed=False
    )
    return speakers[enroll], speakers[test]


def _intervals(pooled: ErrorRates, equalized: ErrorRates, speakers: int) -> dict[str, Any]:
    rates = {name: equalized if preset.equalizes_partitions else pooled for name, preset in PRESETS.items()}
    costs = {name: np.quantile(rates[name].min_dcf(preset), _ENDS).tolist() for name, preset in PRESETS.items()}
    return {"level": 0.95, "speakers": speakers, "eer": np.quantile(pooled.eer(), _ENDS).tolist(), "min_dcf": costs}


def resampled_rates(
    scores: np.ndarray, trials: Trials, resamples: int, owners: SpeakerNumbers, weights: np.ndarray | None = None
) -> tuple[ErrorRates, ErrorRates, int] | None:
    """The error rates under each draw of the speakers, plain and with the partitions' `weights`; the speakers' count.

    Trials that share a speaker are far from independent, so each counts as often as the product of its two speakers'
    draws. Those depend on the trials alone, so two systems' rates pair up. None if the speakers are too few for most
    draws to hold both kinds of trial.
    """
    from scipy.sparse import csr_array

    scores, labels = scores[trials.bona_fide], require_both_kinds(trials)
    if owners is None:
        owners = linked_speakers(trials := trials.without_spoofs())
    sides = np.stack([owners[0][trials.enroll.codes], owners[1][trials.test.codes]])[:, trials.bona_fide]
    corners = np.unique(scores[labels == Label.TARGET]).astype(np.float64)
    edges = metrics.edges_around(corners[np.unique(np.linspace(0, len(corners) - 1, _CORNERS).round().astype(int))])
    bins, speakers = len(edges) + 1, int(sides.max()) + 1
    pairs, pair_of_trial = np.unique(sides[0].astype(np.int64) * speakers + sides[1], return_inverse=True)
    cells = labels.astype(np.int32) * bins + edges.searchsorted(scores, "right").astype(np.int32)
    # The equalised weights are the imaginary part, so that trials are gathered by pair and cell only once.
    mass = np.ones(len(scores), np.float32) if weights is None else (1 + 1j * weights).astype(np.complex64)
    histogram = csr_array((mass, (pair_of_trial, cells)), (len(pairs), len(CLASSES) * bins)).T
    first, second = np.divmod(pairs, speakers)
    generator, counts = np.random.default_rng(0), []
    for block in spans(resamples, max(1, 2**23 // max(len(pairs), speakers))):
        draws = generator.multinomial(speakers, np.full(speakers, 1 / speakers), block.stop - block.start)
        draws = np.ascontiguousarray(draws.T, np.float32)
        counts.append(histogram @ (draws[first] * np.where((first == second)[:, None], np.float32(1), draws[second])))
    drawn = np.concatenate(counts, 1).reshape(len(CLASSES), bins, -1).transpose(0, 2, 1)  # [classes, resamples, bins]
    unknown, targets, known = drawn.real.sum(2)
    whole = (targets > 0) & (unknown + known > 0)
    if speakers < 3 or whole.mean() < 0.5:
        return None

    def rates_of(counted: np.ndarray) -> ErrorRates:
        rejected = np.zeros((len(CLASSES), whole.sum(), bins + 1))
        rejected[..., 1:] = counted[:, whole]
        return ErrorRates(rejected.cumsum(2, out=rejected))

    pooled = rates_of(drawn.real)
    return pooled, pooled if weights is None else rates_of(drawn.imag), speakers
