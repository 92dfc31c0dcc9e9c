"""Confidence intervals by resampling speakers: trials that share a speaker are far from independent."""

from typing import Any

import numpy as np

from ivector_torch.core.spans import spans
from ivector_torch.core.trials import Label, Trials
from ivector_torch.evaluation.metrics import CLASSES, PRESETS, DetectionCurve, ErrorRates, edges_around

_CORNERS = 500  # target scores that serve as thresholds: the EER is interpolated between them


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


def confidence_intervals(
    curve: DetectionCurve,
    scores: np.ndarray,
    labels: np.ndarray,
    enroll_speakers: np.ndarray,
    test_speakers: np.ndarray,
    resamples: int,
    weights: np.ndarray | None = None,
    seed: int = 0,
) -> dict[str, Any] | None:
    """95% intervals of EER and minDCF. A trial counts as often as the product of its two speakers' draws.

    `weights` equalise the partitions, for the presets that ask for it.
    None if the speakers are too few for most resamples to hold both kinds of trial.
    """
    from scipy.sparse import csr_array

    edges = edges_around(curve.corners[np.unique(np.linspace(0, len(curve.corners) - 1, _CORNERS).round().astype(int))])
    bins, speakers = len(edges) + 1, int(max(enroll_speakers.max(), test_speakers.max())) + 1
    pairs, pair_of_trial = np.unique(enroll_speakers.astype(np.int64) * speakers + test_speakers, return_inverse=True)
    cells = labels.astype(np.int32) * bins + edges.searchsorted(scores, "right").astype(np.int32)
    # The equalised weights are the imaginary part, so that trials are gathered by pair and cell only once.
    mass = np.ones(len(scores), np.float32) if weights is None else (1 + 1j * weights).astype(np.complex64)
    histogram = csr_array((mass, (pair_of_trial, cells)), (len(pairs), len(CLASSES) * bins)).T
    first, second = np.divmod(pairs, speakers)
    generator, counts = np.random.default_rng(seed), []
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
        return ErrorRates(np.pad(counted[:, whole].cumsum(2, np.float64), ((0, 0), (0, 0), (1, 0))))

    def interval(values: np.ndarray) -> list[float]:
        return np.quantile(values, [0.025, 0.975]).tolist()

    pooled = rates_of(drawn.real)
    equalized = pooled if weights is None else rates_of(drawn.imag)
    costs = {
        name: interval((equalized if preset.equalizes_partitions else pooled).min_dcf(preset))
        for name, preset in PRESETS.items()
    }
    return {"level": 0.95, "speakers": speakers, "eer": interval(pooled.eer()), "min_dcf": costs}
