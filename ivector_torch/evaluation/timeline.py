"""The report of `diarize`: one offline page with a timeline for each recording. The template escapes all text."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ivector_torch.core.turns import Turn
from ivector_torch.evaluation.der import COLLAR_SECONDS
from ivector_torch.evaluation.report import template

_PART_SECONDS = 600  # A longer recording is also shown in parts of this length, in which single turns can be seen.
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_MOST_TICKS = 10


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
        step = next((one for one in _TICK_SECONDS if one >= least), 3600 * math.ceil(least / 3600))
        return range(int(self.start), math.ceil(self.start + 0.96 * self.seconds), step)  # The last label needs room.


def render_timelines(
    recordings: Sequence[Diarized], total: Mapping[str, float] | None, notes: Sequence[str], problems: Sequence[str]
) -> str:
    """`total` holds the DER of all the recordings, and `problems` says why others were unusable."""
    return template("timeline.html").render(
        recordings=[(one, *_charts(one)) for one in recordings],
        total=total,
        notes=notes,
        problems=problems,
        collar=COLLAR_SECONDS,
        clock=_clock,
    )


def _charts(recording: Diarized) -> tuple[_Chart, list[_Chart]]:
    """The whole recording, and the parts of a long one."""
    lanes = [_Lane(name, colour, own) for colour, (name, own) in enumerate(_by_speaker(recording.turns).items())]
    lanes += [_Lane(name, None, own) for name, own in _by_speaker(recording.reference).items()]
    starts = range(0, math.ceil(recording.seconds), _PART_SECONDS) if recording.seconds > _PART_SECONDS else ()
    parts = [_chart(lanes, start, _PART_SECONDS) for start in starts]
    return _chart(lanes, 0, recording.seconds), [part for part in parts if part.lanes]


def _chart(lanes: Sequence[_Lane], start: float, seconds: float) -> _Chart:
    end, shown = start + seconds, []
    for lane in lanes:
        inside = (turn for turn in lane.turns if turn.start < end and turn.end > start)
        if turns := [turn._replace(start=max(turn.start, start), end=min(turn.end, end)) for turn in inside]:
            shown.append(lane._replace(turns=turns))
    return _Chart(start, seconds, shown)


def _by_speaker(turns: Sequence[Turn]) -> dict[str, list[Turn]]:
    grouped = defaultdict(list)
    for turn in turns:
        grouped[turn.speaker].append(turn)
    return grouped


def _clock(seconds: float) -> str:
    """Such as 0:07, 12:30 or 2:05:00."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
