"""Detection metrics. They take tensors or arrays, and sort on the CPU with NumPy, which is far faster at it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ivector_torch.core.errors import InputError
from ivector_torch.core.trials import Label

Values = Any  # a tensor on any device, an array or a list; torch is not imported, so that `evaluate` starts quickly

CLASSES = (Label.NONTARGET, Label.TARGET, Label.KNOWN)  # the labels that errors are counted for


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
        self.rejected = self._rejected(edges_around(self.corners))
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


def edges_around(scores: np.ndarray) -> np.ndarray:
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
