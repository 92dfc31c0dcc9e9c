"""What the columns of published lists can mean: a recording's id, its channel or side, and its span."""

import os
import re
from collections.abc import Collection
from functools import cached_property

import numpy as np

from ivector_torch.io.audio.encoded import AUDIO_SUFFIXES
from ivector_torch.io.lists.table import Table

OpenSpan = tuple[float, float | None]  # None: to the end

PATH_COLUMNS: tuple[str, ...] = ("path", "file", "filename", "filepath", "wav", "audio")
PATH_COLUMNS += ("audiofilepath", "audiopath", "audiofile", "wavpath")
ID_COLUMNS = ("id", "utt", "uttid", "utterance", "utteranceid", "uniqid")
SPEAKER_COLUMNS = ("speaker", "speakerid", "spk", "spkid", "speakername", "clientid", "label")
CHANNEL_COLUMNS = ("channel", "chan", "channelid", "channelindex", "channelselector")
GENDER_COLUMNS = ("gender", "sex")
COLUMN_NAMES = {*PATH_COLUMNS, *ID_COLUMNS, *SPEAKER_COLUMNS, *CHANNEL_COLUMNS, *GENDER_COLUMNS, "start", "end"}

SIDE_LETTERS = {"a": 0, "b": 1}
_SIDE_WORDS = {*SIDE_LETTERS, "0", "1", "2"}

_ROLES = {
    **dict.fromkeys(("start", "begin", "beg", "onset", "offset"), "start"),
    **dict.fromkeys(("end", "stop"), "end"),
    **dict.fromkeys(("duration", "dur"), "duration"),
}
_UNITS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "milliseconds"),
    **dict.fromkeys(("sample", "samples"), "samples"),
}
_TIME_COLUMN = re.compile(rf"(?:segment|seg|time|t)?({'|'.join(_ROLES)})(?:time)?(?:in)?({'|'.join(_UNITS)})")
_BOUNDARY = re.compile(
    r"(start|begin|onset|offset|finish).*|.*(start|begin|onset|offset|stop)|end(s|ing|pos|frame|point|idx|index)?|beg"
    r"|from|to|until|till|t[012se]|[tx]m(in|ax)|st|et"
)
_TIME = re.compile(r"time(s|stamps?|code)?|span|interval|seek")
_TIME_IF_ALONE = ("range", "position", "in", "out")  # but not in names such as `age_range`
_LENGTH = re.compile(r"dur.*|len|length|frames|samples|seconds")


def with_side(call: str, side: int) -> str:
    return f"{call}_{chr(ord('a') + side) if side < 26 else side}"


def split_side(name: str) -> tuple[str, int] | None:
    """The call and the side of `call_a`, or of NIST's `call.sph:A`."""
    match = re.fullmatch(r"(.+)[_:]([abAB])", name)
    return (match[1], "ab".index(match[2].lower())) if match else None


def without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in AUDIO_SUFFIXES else name


class IdIndex:
    """Finds an id as it is, or else with another audio suffix or none, or else below further folders."""

    def __init__(self, ids: Collection[str]) -> None:
        self.ids = ids

    def matches(self, name: str) -> list[str]:
        if name in self.ids:
            return [name]
        stem = without_suffix(name)
        return self._by_stem.get(stem) or self._by_stem.get(f"*/{stem}", [])

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        """`a/b/c.wav` stands under `a/b/c`, `*/b/c` and `*/c`."""
        ids_of: dict[str, list[str]] = {}
        for name in self.ids:
            ids_of.setdefault(tail := without_suffix(name), []).append(name)
            while tail := tail.partition("/")[2]:
                ids_of.setdefault(f"*/{tail}", []).append(name)
        return ids_of


def read_channels(table: Table, column: int | None) -> list[int | None]:
    """Counted from 0, or A and B. None for an empty cell."""
    if column is None:
        return [None] * len(table)
    cells = [str(SIDE_LETTERS.get(cell.lower(), cell.removesuffix(".0"))) for cell in table.text(column)]
    valid = np.array([bool(re.fullmatch(r"[0-9]{0,2}", cell)) for cell in cells])
    table.require(valid, "a channel counted from 0, or A or B")
    return [int(cell) if cell else None for cell in cells]


def find_side_column(table: Table, *prefixes: str) -> int | None:
    """The column `side`, or a column `channel` that holds sides and not kinds of channel such as `telephone`."""
    side = table.find(*(f"{prefix}side" for prefix in prefixes))
    channel = table.find(*(prefix + name for prefix in prefixes for name in ("channel", "chan", "channelid")))
    if side is not None or channel is None:
        return side
    words = {word.lower() for word in table.categories(channel)[0]}
    return channel if words & _SIDE_WORDS and all(len(word) <= 1 for word in words) else None


def read_sides(table: Table, column: int) -> np.ndarray:
    """0 for side a and 1 for side b. Digits count from 1, as NIST's do, unless there is a 0."""
    written, codes = table.categories(column)
    words = [word.lower() for word in written]
    if set(words) == {"1"} and table.header and not table.header[column].endswith("side"):
        raise table.column_error(column, "holds only 1, which may be the first channel or the second; write a or b")
    meanings = SIDE_LETTERS | ({"0": 0, "1": 1} if "0" in words else {"1": 0, "2": 1})
    sides = np.array([meanings.get(word, -1) for word in words], np.int8)[codes]
    table.require(sides >= 0, "the side a or b")
    return sides


def find_time_columns(table: Table) -> dict[str, tuple[int, str]]:
    """The column and unit of the start, end and duration. One that may be a time and is not understood is refused."""
    by_role: dict[str, tuple[int, str]] = {}
    names = {column: match for column, name in enumerate(table.header) if (match := _TIME_COLUMN.fullmatch(name))}
    has_onset = any(match[1] == "onset" for match in names.values())
    for column, match in names.items():
        role = "end" if match[1] == "offset" and has_onset else _ROLES[match[1]]
        if role in by_role and role != "duration":
            raise table.column_error(column, f"gives a second {role}; remove one of the two")
        by_role.setdefault(role, (column, _UNITS[match[2]]))
    lacks_end = by_role.keys() == {"start"}
    for column in range(len(table.header)):
        if column not in names and _may_be(table, column, _BOUNDARY, _TIME, *[_LENGTH] * lacks_end):
            raise table.column_error(
                column,
                "may be a time, and is not understood. Call it start, end or duration if it is in seconds, "
                "start_ms or start_sample and so on if not, or remove it",
            )
    return by_role


def refuse_times(table: Table, reason: str) -> None:
    for column, name in enumerate(table.header):
        if (match := _TIME_COLUMN.fullmatch(name)) and _ROLES[match[1]] != "duration" and _has_times(table, column):
            raise table.column_error(column, f"is a time. {reason}")


def _may_be(table: Table, column: int, *patterns: re.Pattern[str]) -> bool:
    """Whether a word of the column's name is one for a time, and its values could be times."""
    assert table.titles
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", table.titles[column])]
    # Short words such as `to` are part of many other names, so they count only as a column's first or last.
    words = [table.header[column], *words[:1], *words[-1:], *(word for word in words if len(word) > 2)]
    is_named = words[0] in _TIME_IF_ALONE or any(pattern.fullmatch(word) for pattern in patterns for word in words)
    return is_named and _has_times(table, column)


def _has_times(table: Table, column: int) -> bool:
    """Numbers, clock times or pairs of them, such as 1.5, 0:30, 2s or [1, 2]. Dates and words are not times."""
    cells = [cell for cell in table.categories(column)[0] if not re.match(r"\d+([-/.])\d+\1\d+(?!\.)", cell)]
    return any(re.fullmatch(r"[\[( ]*\.?\d[-–\d.,:; hmsec\])]*", cell) for cell in cells)


def read_times(table: Table, column: int, role: str) -> np.ndarray:
    """An empty start is 0. An empty end or duration is −1, which reaches to the recording's end."""
    return table.numbers(column, role, "0" if role == "start" else "-1")


def read_seconds(table: Table, column: int, role: str) -> np.ndarray:
    """Of a column that its place makes the start or the end. A header must not say that it holds anything else."""
    match = _TIME_COLUMN.fullmatch(table.header[column]) if column < len(table.header) else None
    if match and (_ROLES[match[1]], _UNITS[match[2]]) != (role, "seconds"):
        raise table.column_error(column, f"stands where the {role} in seconds belongs")
    return read_times(table, column, role)


def as_spans(table: Table, starts: np.ndarray, ends: np.ndarray) -> list[OpenSpan]:
    table.require((starts >= 0) & ((ends > starts) | (ends == -1)), "a start of 0 or more, and a later end or -1")
    return [(first, None if last < 0 else last) for first, last in zip(starts.tolist(), ends.tolist(), strict=True)]
