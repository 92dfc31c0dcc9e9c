"""RTTM, the format of speaker turns: `SPEAKER recording 1 start duration <NA> <NA> speaker <NA> <NA>`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import numpy as np

from ivector_torch.core.errors import InputError, warn
from ivector_torch.core.trials import Turn
from ivector_torch.io.lists.columns import IdIndex
from ivector_torch.io.lists.table import Form, Table, read_table

_FORM = "SPEAKER recording channel start duration <NA> <NA> speaker"
_RECORDING, _START, _DURATION, _WORD, _SPEAKER = 1, 3, 4, 5, 7
_MOST_FIELDS = 16
# The other records of NIST's format say nothing about who speaks.
_OTHER_TYPES = {
    *("SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P", "SPKR-INFO"),
}
_COLUMN_NAMES = {"type", "file", "fileid", "channel", "chnl", "start", "onset", "tbeg", "duration", "tdur", "name"}
_NUMBER = r"[-+]?\d*[.,]?\d+"


def as_field(name: str) -> str:
    """An id or a name as RTTM spells it: what would split the line, or open a quotation, is percent-encoded."""
    return re.sub(r'[\s"\x00-\x1f\x7f]', lambda match: quote(match[0]), name)


def require_distinct_fields(names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(as_field(name), name)) != name:
            raise InputError(f"{other!r} and {name!r} would both be {as_field(name)} in the RTTM file: rename one")


def write_rttm(path: Path, turns: Mapping[str, Sequence[Turn]]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(
            f"SPEAKER {as_field(recording)} 1 {start:.3f} {end - start:.3f} <NA> <NA> {as_field(speaker)} <NA> <NA>\n"
            for recording, its_turns in turns.items()
            for start, end, speaker in its_turns
        )


def read_rttm(path: Path) -> dict[str, list[Turn]]:
    """By recording."""
    table = _speaker_records(read_table(path, Form(_COLUMN_NAMES, lambda row, _: _has_times(row)), _MOST_FIELDS))
    table.require_width(_SPEAKER + 1, _MOST_FIELDS, _FORM)
    # A space inside the recording's id would move the duration into the next field.
    is_in_place = [not re.fullmatch(_NUMBER, word) for word in table.text(_WORD)]
    table.require(np.array(is_in_place), f"'{_FORM}', with %20 for a space in the recording's id")
    starts, durations = table.numbers(_START, "start"), table.numbers(_DURATION, "duration")
    table.require((starts >= 0) & (durations >= 0), "a start and a duration of 0 or more")
    tails = zip(*map(table.text, range(_SPEAKER, len(table.columns))), strict=True)
    names = [_speaker_name(tail[: width - _SPEAKER]) for tail, width in zip(tails, table.widths.tolist(), strict=True)]
    table.require(np.array([name.upper() not in ("", "<NA>") for name in names]), "a speaker in the eighth field")
    turns: dict[str, list[Turn]] = {}
    listed = map(Turn, starts.tolist(), (starts + durations).tolist(), names)
    for recording, turn in zip(table.text(_RECORDING), listed, strict=True):
        turns.setdefault(recording, []).append(turn)
    return turns


def read_reference(path: Path, ids: Iterable[str]) -> tuple[dict[str, list[Turn]], list[str]]:
    """The turns by utterance id, and the file's other recordings. It may leave out an id's folders and suffix."""
    by_field = {as_field(name): name for name in ids}
    index, others = IdIndex(by_field), []
    turns: dict[str, list[Turn]] = {}
    for recording, its_turns in read_rttm(path).items():
        matches = index.matches(as_field(recording))
        if len(matches) > 1:
            raise InputError(f"{path}: {recording!r} could be {matches[0]!r} or {matches[1]!r}: write the whole id")
        if matches:
            turns.setdefault(by_field[matches[0]], []).extend(its_turns)
        else:
            others.append(recording)
    return turns, others


def _has_times(row: Sequence[str]) -> bool:
    return any(re.fullmatch(r"\d+[.,]\d+", cell) for cell in row[_START:])


def _speaker_records(table: Table) -> Table:
    """Without comments, which start with a semicolon, records of other types, and a title."""
    types = [word.upper() for word in table.text(0)]
    is_turn = np.array([word == "SPEAKER" for word in types])
    is_known = is_turn | np.array([word in _OTHER_TYPES or word[:1] in ("", ";") for word in types])
    for row in range(int((is_turn & (table.widths > _SPEAKER)).argmax())):
        cells = [column[row].as_py() for column in table.columns]
        if (is_turn[row] or not is_known[row]) and not _has_times(cells):
            warn(f"{table.place(row)}: taken as a title: {' '.join(cells).strip()[:80]!r}")
            is_turn[row], is_known[row] = False, True
    table.require(is_known, f"'{_FORM}'")
    if not is_turn.any():
        raise InputError(f"{table.path}: has no SPEAKER lines")
    columns = [column.filter(is_turn) for column in table.columns]
    return replace(table, columns=columns, widths=table.widths[is_turn], lines=table.lines[is_turn])


def _speaker_name(fields: Sequence[str]) -> str:
    """Up to two fields follow the name, a confidence and a look-ahead. Any others are the name's further words."""
    words = list(fields)
    for _ in range(2):
        if len(words) > 1 and re.fullmatch(rf"(?i)<NA>|NA|{_NUMBER}|", words[-1]):
            words.pop()
    return " ".join(words)
