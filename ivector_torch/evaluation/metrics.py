"""Detection metrics: each alone, and all those of a scored trial list with intervals from resampling speakers.

They take tensors or arrays, and sort on the CPU with NumPy, which is far faster at it.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ivector_torch.core.errors import InputError
from ivector_torch.core.options import Natural, option_set
from ivector_torch.core.trials import Label, Trials

Values = Any  # a tensor on any device, an array or a list; torch is not imported, so that `evaluate` starts quickly

CLASSES = (Label.NONTARGET, Label.TARGET, Label.KNOWN)  # the labels that errors are counted for
SpeakerNumbers = tuple[np.ndarray, np.ndarray] | None  # of each enrolment id, and of each test id

_ENDS = (0.025, 0.975)  # of a 95% interval
_CORNERS = 500  # target scores that serve as thresholds: the EER is interpolated between them
_FALSE_ACCEPT_RATES = (0.01, 0.001)


class Preset(NamedTuple):
    """A detection cost with C_fa = 1, averaged over its priors."""

    priors: tuple[float, ...]
    miss_cost: float = 1.0
    balances_impostors: bool = False  # P_fa is the mean of the known and the unknown impostors' rates
    equalizes_partitions: bool = False  # P_miss and P_fa are the means of the partitions' rates, at one threshold

    def weights(self, normalized: bool) -> list[tuple[float, float]]:
        """What P_miss and P_fa are multiplied by, for each prior."""
        pairs = [(self.miss_cost * prior, 1 - prior) for prior in self.priors]
        return [(miss / min(miss, alarm), alarm / min(miss, alarm)) for miss, alarm in pairs] if normalized else pairs


PRESETS = {
    "sre08": Preset((0.01,), miss_cost=10),
    "sre10": Preset((0.001,)),
    "sre12": Preset((0.01, 0.001), balances_impostors=True),
    "sre16": Preset((0.01, 0.005), equalizes_partitions=True),
    "voxceleb": Preset((0.01,)),
    "voxsrc": Preset((0.05,)),
}


class ErrorRates:
    """Miss and false-alarm rates along the last axis, from how many trials of each class each threshold rejects.

    `rejected` is [3, ..., thresholds], from a threshold that rejects nothing to one that rejects all.
    """

    def __init__(self, rejected: np.ndarray) -> None:
        unknown, targets, known = rejected
        self.miss = _share(targets)
        self.false_alarm = self.balanced_false_alarm = 1 - _share(unknown + known)
        both_kinds = (unknown[..., -1:] > 0) & (known[..., -1:] > 0)
        if both_kinds.any():
            self.balanced_false_alarm = np.where(
                both_kinds, 1 - (_share(unknown) + _share(known)) / 2, self.false_alarm
            )

    def eer(self) -> np.ndarray:
        """Where the straight lines between operating points cross P_miss = P_fa."""
        gap = self.miss - self.false_alarm
        after = (gap >= 0).argmax(-1)[..., None]
        gaps, misses = ([np.take_along_axis(v, i, -1)[..., 0] for i in (after - 1, after)] for v in (gap, self.miss))
        return misses[0] + (misses[1] - misses[0]) * gaps[0] / (gaps[0] - gaps[1])

    def costs(self, preset: Preset, normalized: bool) -> list[np.ndarray]:
        """The cost at every threshold, for each prior."""
        false_alarm = self.balanced_false_alarm if preset.balances_impostors else self.false_alarm
        return [miss * self.miss + alarm * false_alarm for miss, alarm in preset.weights(normalized)]

    def min_dcf(self, preset: Preset, normalized: bool = True) -> np.ndarray:
        return np.mean([cost.min(-1) for cost in self.costs(preset, normalized)], 0)


def _share(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts[..., -1:], 1)


class DetectionCurve:
    """Every metric of one set of trials, from one sort. Labels are booleans, or `Label` values.

    A trial is accepted if its score is at least the threshold, so equal scores always fall on the same side.
    `weights` come from `partition_weights`, and only the presets that equalise partitions use them.
    """

    def __init__(self, scores: Values, labels: Values, weights: np.ndarray | None = None) -> None:
        scores, labels = _array(scores), _array(labels)
        if scores.shape != labels.shape or scores.ndim != 1:
            raise InputError(f"scores {list(scores.shape)} and labels {list(labels.shape)} must be equally long lists")
        if not np.isfinite(scores).all():
            raise InputError(f"score {np.isfinite(scores).argmin() + 1} is NaN or infinite")
        members = [labels == int(label) for label in CLASSES]
        self.classes = [np.sort(scores[member]).astype(np.float64) for member in members]
        # For each class, the total weight of its lowest 0, 1, 2, … scores.
        self.weight_below = None
        if weights is not None:
            self.weight_below = [np.pad(weights[m][scores[m].argsort()].cumsum(), (1, 0)) for m in members]
        self.targets = len(self.classes[Label.TARGET])
        self.nontargets = len(scores) - self.targets
        if sum(map(len, self.classes)) != len(scores):
            raise InputError("labels must be 1 for a target, 0 for a non-target, or 2 for a known impostor")
        if not self.targets or not self.nontargets:
            raise InputError(
                f"metrics need both kinds of trial: there are {self.targets} targets and {self.nontargets} non-targets"
            )
        # The curve has corners only just below and just above the targets' scores.
        targets = self.classes[Label.TARGET]
        self.corners = targets[np.diff(targets, prepend=-np.inf) > 0]
        self.rejected = self._rejected(_edges_around(self.corners))
        self.rates = ErrorRates(self.rejected)

    def _rates(self, rejected: np.ndarray, preset: Preset) -> ErrorRates:
        if self.weight_below is not None and preset.equalizes_partitions:
            return ErrorRates(np.stack([total[n] for total, n in zip(self.weight_below, rejected, strict=True)]))
        return self.rates if rejected is self.rejected else ErrorRates(rejected)

    def _rejected(self, thresholds: ArrayLike) -> np.ndarray:
        padded = np.concatenate([[-np.inf], thresholds, [np.inf]])
        return np.stack([scores.searchsorted(padded) for scores in self.classes])

    def eer(self) -> float:
        return float(self.rates.eer())

    def min_dcf(self, preset: str = "voxceleb", normalized: bool = True) -> float:
        chosen = _preset(preset)
        return float(self._rates(self.rejected, chosen).min_dcf(chosen, normalized))

    def actual_dcf(self, preset: str = "voxceleb", normalized: bool = True) -> float:
        """The cost at the Bayes threshold, reading the scores as natural log-likelihood ratios."""
        chosen = _preset(preset)
        thresholds = [math.log(alarm / miss) for miss, alarm in chosen.weights(normalized)]
        rates = self._rates(self._rejected(thresholds), chosen)
        return float(np.mean([cost[1 + index] for index, cost in enumerate(rates.costs(chosen, normalized))]))

    def errors_at(self, threshold: float) -> tuple[float, float]:
        """The rates of misses and of false accepts."""
        rates = ErrorRates(self._rejected([threshold]))
        return float(rates.miss[1]), float(rates.false_alarm[1])

    def threshold_for(self, false_accepts: float) -> float:
        """The lowest threshold that accepts at most this share of the non-targets."""
        impostors = np.concatenate([self.classes[Label.NONTARGET], self.classes[Label.KNOWN]])
        rank = len(impostors) - 1 - math.floor(false_accepts * len(impostors) + 1e-9)  # the highest to be rejected
        # Scores are written in single precision, and the threshold must also lie above that form of this one.
        return float(np.nextafter(np.float32(np.partition(impostors, rank)[rank]), np.float32(np.inf)))

    def cllr(self) -> float:
        """The logarithmic cost in bits, reading the scores as natural log-likelihood ratios."""
        unknown, targets, known = self.classes
        of_impostors = (np.logaddexp(0, unknown).sum() + np.logaddexp(0, known).sum()) / self.nontargets
        return float(np.logaddexp(0, -targets).mean() + of_impostors) / (2 * math.log(2))

    def min_cllr(self) -> float:
        """Cllr after the best monotone map of the scores, found by pooling adjacent violators."""
        from scipy.optimize import isotonic_regression  # a slow import that EER and minDCF do not need

        targets, impostors = np.diff(self.rates.miss), -np.diff(self.rates.false_alarm)
        filled = targets + impostors > 0
        targets, impostors = targets[filled], impostors[filled]
        posterior = isotonic_regression(targets / (targets + impostors), weights=targets + impostors).x
        losses = targets * np.log2(posterior.clip(1e-300)) + impostors * np.log2((1 - posterior).clip(1e-300))
        return abs(float(losses.sum())) / 2


def partition_weights(partitions: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Weights [trials] under which each partition's targets sum to 1, and so do its non-targets. None for just one."""
    if partitions.min() == partitions.max():
        return None
    groups = 2 * partitions + (labels == Label.TARGET)
    return (1 / np.bincount(groups).clip(1))[groups]


def _edges_around(scores: np.ndarray) -> np.ndarray:
    """For ascending scores, the thresholds that just accept and just reject each."""
    return np.stack([scores, np.nextafter(scores, np.inf)], 1).ravel()


def _array(values: Values) -> np.ndarray:
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else np.asarray(values)


def _preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"there is no cost preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def eer(scores: Values, labels: Values) -> float:
    """The equal error rate, as a fraction."""
    return DetectionCurve(scores, labels).eer()


def min_dcf(scores: Values, labels: Values, preset: str = "voxceleb", normalized: bool = True) -> float:
    return DetectionCurve(scores, labels).min_dcf(preset, normalized)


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
    """All the metrics, in the shape of metrics.json. Without `speakers`, the target trials imply them."""
    options, labels = options or MetricOptions(), require_both_kinds(trials)
    bona_fide = trials.without_spoofs()
    spoofs = {} if bona_fide is trials else {"spoofs": _spoof_metrics(scores, trials)}
    genuine, partitions = scores[trials.bona_fide], _partitions(bona_fide)
    weights = partition_weights(partitions, labels)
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
    edges = _edges_around(corners[np.unique(np.linspace(0, len(corners) - 1, _CORNERS).round().astype(int))])
    bins, speakers = len(edges) + 1, int(sides.max()) + 1
    pairs, pair_of_trial = np.unique(sides[0].astype(np.int64) * speakers + sides[1], return_inverse=True)
    cells = labels.astype(np.int32) * bins + edges.searchsorted(scores, "right").astype(np.int32)
    # The equalised weights are the imaginary part, so that trials are gathered by pair and cell only once.
    mass = np.ones(len(scores), np.float32) if weights is None else (1 + 1j * weights).astype(np.complex64)
    histogram = csr_array((mass, (pair_of_trial, cells)), (len(pairs), len(CLASSES) * bins)).T
    first, second = np.divmod(pairs, speakers)
    generator, counts, at_once = np.random.default_rng(0), [], max(1, 2**23 // max(len(pairs), speakers))
    for done in range(0, resamples, at_once):
        draws = generator.multinomial(speakers, np.full(speakers, 1 / speakers), min(at_once, resamples - done))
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
