"""The diarization error rate (DER): missed speech, false speech and confusion, over the reference's speech time."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from ivector_torch.core.turns import Turn

COLLAR_SECONDS = 0.25  # This much is forgiven on each side of a boundary of the reference.


class DiarizationErrors(NamedTuple):
    """In seconds. Where two people speak at once, each counts."""

    speech: float = 0.0
    missed: float = 0.0
    false_alarm: float = 0.0
    confusion: float = 0.0

    @staticmethod
    def total(parts: Iterable["DiarizationErrors"]) -> "DiarizationErrors":
        return DiarizationErrors(*map(sum, zip(*parts, strict=True)))

    def rates(self) -> dict[str, float]:
        """`der` and its parts, as fractions of the speech. If the reference has none, any false speech counts as 1."""
        scale = self.speech or self.false_alarm or 1.0
        parts = {name: getattr(self, name) / scale for name in ("missed", "false_alarm", "confusion")}
        return {"der": sum(parts.values()), **parts, "scored_seconds": self.speech}


def diarization_errors(
    reference: Sequence[Turn], found: Sequence[Turn], collar: float = COLLAR_SECONDS
) -> DiarizationErrors:
    """Of one recording, under the best one-to-one mapping of the speakers."""
    expected_spans, found_spans = (np.array([t[:2] for t in turns]).reshape(-1, 2) for turns in (reference, found))
    collars = expected_spans[expected_spans[:, 1] > expected_spans[:, 0]].reshape(-1, 1) + np.array([-collar, collar])
    # Nothing changes between two neighbouring edges, so each such interval is scored as a whole.
    edges = np.unique(np.concatenate([expected_spans, found_spans, collars]))
    if len(edges) < 2:
        return DiarizationErrors()
    seconds = np.diff(edges) * (_activity(collars, [""] * len(collars), edges).sum(0) == 0)
    expected = _activity(expected_spans, [turn.speaker for turn in reference], edges)
    given = _activity(found_spans, [turn.speaker for turn in found], edges)
    together = ((expected * seconds) @ given.T).toarray()
    correct = together[linear_sum_assignment(together, maximize=True)].sum()
    expected_count, given_count = expected.sum(0), given.sum(0)
    matched = np.minimum(expected_count, given_count)
    speech, missed, false_alarm = (
        float(seconds @ count) for count in (expected_count, expected_count - matched, given_count - matched)
    )
    return DiarizationErrors(speech, missed, false_alarm, max(0.0, float(seconds @ matched - correct)))


def _activity(spans: np.ndarray, speakers: Sequence[str], edges: np.ndarray) -> sparse.csr_array:
    """[speakers, intervals]: 1 where any of the speaker's spans [N, 2] covers the interval between two edges."""
    names, numbers = np.unique(np.array(speakers, dtype=object), return_inverse=True)
    first, last = np.searchsorted(edges, spans).T
    sizes = last - first
    intervals = np.arange(sizes.sum()) + np.repeat(last - sizes.cumsum(), sizes)
    cover = np.ones(len(intervals)), (np.repeat(numbers, sizes), intervals)
    return sparse.csr_array(cover, shape=(len(names), len(edges) - 1)).minimum(1)
