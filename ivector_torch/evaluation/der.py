"""The diarization error rate (DER), and the offline page that shows a timeline for each recording."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from ivector_torch.core.trials import Reference, Span, Turn
from ivector_torch.evaluation.report import template

COLLAR_SECONDS = 0.25  # By default this much is forgiven on each side of a boundary of the reference.
_PART_SECONDS = 600  # A longer recording is also shown in parts of this length, in which single turns can be seen.
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_MOST_TICKS = 10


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
    reference: Reference, hypothesis: Sequence[Turn], collar: float = COLLAR_SECONDS
) -> DiarizationErrors:
    """Of one recording, under the best one-to-one mapping of the speakers."""
    boundaries = (time for start, end, _ in reference.turns if end > start for time in (start, end))
    unscored = [*reference.unscored, *((time - collar, time + collar) for time in boundaries)]
    spans = [span[:2] for spans in (reference.turns, hypothesis, unscored, *reference.regions) for span in spans]
    # Nothing changes between two neighbouring edges, so each such interval is scored as a whole.
    if len(edges := np.unique(np.nan_to_num(spans))) < 2:
        return DiarizationErrors()
    seconds = np.diff(edges) * (_activity(unscored, edges).sum(0) == 0)
    for regions in reference.regions:
        seconds *= _activity(regions, edges).sum(0)
    expected, given = _activity(reference.turns, edges), _activity(hypothesis, edges)
    together = ((expected * seconds) @ given.T).toarray()
    correct = together[linear_sum_assignment(together, maximize=True)].sum()
    expected_count, given_count = expected.sum(0), given.sum(0)
    matched = np.minimum(expected_count, given_count)
    speech, missed, false_alarm = (
        float(seconds @ count) for count in (expected_count, expected_count - matched, given_count - matched)
    )
    return DiarizationErrors(speech, missed, false_alarm, max(0.0, float(seconds @ matched - correct)))


def _activity(turns: Sequence[Turn | Span], edges: np.ndarray) -> sparse.csr_array:
    """[speakers, intervals]: 1 where a turn of the speaker covers the interval between two edges. Spans share a row."""
    names, numbers = np.unique(np.array([getattr(turn, "speaker", "") for turn in turns], object), return_inverse=True)
    first, last = np.searchsorted(edges, np.nan_to_num([turn[:2] for turn in turns]).reshape(-1, 2)).T
    sizes = last - first
    intervals = np.arange(sizes.sum()) + np.repeat(last - sizes.cumsum(), sizes)
    cover = np.ones(len(intervals)), (np.repeat(numbers, sizes), intervals)
    return sparse.csr_array(cover, shape=(len(names), len(edges) - 1)).minimum(1)


class Diarized(NamedTuple):
    id: str
    seconds: float
    turns: Sequence[Turn]
    reference: Sequence[Turn]
    rates: Mapping[str, float] | None  # the DER and its parts, if it has a reference


class _Lane(NamedTuple):
    speaker: str
    colour: int | None  # None: a speaker of the reference
    turns: list[Turn]  # cut to the chart

    @property
    def seconds(self) -> float:
        return sum(turn.end - turn.start for turn in self.turns)


class _Chart(NamedTuple):
    start: float
    seconds: float
    lanes: list[_Lane]

    @property
    def ticks(self) -> range:
        least = self.seconds / _MOST_TICKS
        step = next((tick for tick in _TICK_SECONDS if tick >= least), 3600 * math.ceil(least / 3600))
        return range(int(self.start), math.ceil(self.start + 0.96 * self.seconds), step)  # The last label needs room.


def render_timelines(
    recordings: Sequence[Diarized], total: Mapping[str, float] | None, notes: Sequence[str], problems: Sequence[str]
) -> str:
    """`total` holds the DER of all the recordings with its collar, and `problems` says why others were unusable."""
    return template("timeline.html").render(
        recordings=[(recording, *_charts(recording)) for recording in recordings],
        total=total,
        notes=notes,
        problems=problems,
        clock=_clock,
    )


def _charts(recording: Diarized) -> tuple[_Chart, list[_Chart]]:
    """The whole recording, and the parts of a long one."""
    colours = {name: colour for colour, name in enumerate(dict.fromkeys(turn.speaker for turn in recording.turns))}

    def chart(start: float, seconds: float) -> _Chart:
        keys = [*colours.items(), *dict.fromkeys((turn.speaker, None) for turn in recording.reference)]
        lanes, end = {key: _Lane(*key, []) for key in keys}, start + seconds
        for turns, its_colours in ((recording.turns, colours), (recording.reference, {})):
            for first, last, name in turns:
                if first < end and last > start:
                    lanes[name, its_colours.get(name)].turns.append(Turn(max(first, start), min(last, end), name))
        return _Chart(start, seconds, [lane for lane in lanes.values() if lane.turns])

    starts = range(0, math.ceil(recording.seconds), _PART_SECONDS) if recording.seconds > _PART_SECONDS else ()
    return chart(0, recording.seconds), [part for start in starts if (part := chart(start, _PART_SECONDS)).lanes]


def _clock(seconds: float) -> str:
    """Such as 0:07, 12:30 or 2:05:00."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
