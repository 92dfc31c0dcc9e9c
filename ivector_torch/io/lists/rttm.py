"""Files of speakers' turns. NIST's RTTM and UEM are read; RTTM, subtitles and editors' labels are written.

A line of RTTM is `SPEAKER recording 1 start duration <NA> <NA> speaker <NA> <NA>`.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

import numpy as np

from ivector_torch.core.errors import InputError, warn
from ivector_torch.core.trials import Reference, Span, Turn
from ivector_torch.io.lists.table import Form, Table, read_table, write_csv

_FORM = "SPEAKER recording channel start duration <NA> <NA> speaker"
_RECORDING, _CHANNEL, _START, _DURATION, _WORD, _SPEAKER = 1, 2, 3, 4, 5, 7
_MOST_FIELDS = 16
_OTHER_TYPES = {"SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER", "EDIT"}
_OTHER_TYPES |= {"IP", "SU", "CB", "A/P", "SPKR-INFO"}
_COLUMN_NAMES = {"type", "file", "fileid", "channel", "chnl", "start", "onset", "tbeg", "duration", "tdur", "name"}
EXPORT_SUFFIXES = {"srt": ".srt", "vtt": ".vtt", "textgrid": ".TextGrid", "audacity": ".txt", "csv": ".csv"}
_NUMBER = r"[-+]?\d*[.,]?\d+"


def as_field(name: str) -> str:
    """An id or a name as RTTM spells it: what would split the line, or open a quotation, is percent-encoded."""
    return re.sub(r'[\s"\x00-\x1f\x7f]', lambda match: quote(match[0]), name)


def require_distinct_fields(names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(as_field(name), name)) != name:
            raise InputError(f"{other!r} and {name!r} would both be {as_field(name)} in the RTTM file: rename one")


def rttm_lines(file_id: str, turns: Iterable[Turn], channel: str = "1") -> str:
    head = f"SPEAKER {as_field(file_id)} {channel}"
    return "".join(
        f"{head} {t.start:.3f} {t.end - t.start:.3f} <NA> <NA> {as_field(t.speaker)} <NA> <NA>\n" for t in turns
    )


def read_references(path: Path) -> dict[str, Reference]:
    """An RTTM file, by recording."""
    whole = read_table(path, Form(_COLUMN_NAMES, lambda row, _: _has_times(row)), _MOST_FIELDS)
    table = _speaker_records(whole)
    table.require_width(_SPEAKER + 1, _MOST_FIELDS, _FORM)
    # A space inside the recording's id would move the duration into the next field.
    is_in_place = [not re.fullmatch(_NUMBER, word) for word in table.text(_WORD)]
    table.require(np.array(is_in_place), f"'{_FORM}', with %20 for a space in the recording's id")
    tails = zip(*map(table.text, range(_SPEAKER, len(table.columns))), strict=True)
    names = [_speaker_name(tail[: width - _SPEAKER]) for tail, width in zip(tails, table.widths.tolist(), strict=True)]
    table.require(np.array([name.upper() not in ("", "<NA>") for name in names]), "a speaker in the eighth field")
    turns, channels, unscored = defaultdict(list), defaultdict(set), defaultdict(list)
    for (recording, span), channel, name in zip(_spans(table), table.text(_CHANNEL), names, strict=True):
        turns[recording].append(Turn(*span, name))
        channels[recording].add(as_field(channel) or "1")
    for recording, span in _spans(whole.subset(np.char.upper(whole.text(0)) == "NOSCORE")):
        unscored[recording].append(span)
    return {name: Reference(turns[name], unscored[name], (), min(channels[name])) for name in turns}


def _spans(table: Table) -> list[tuple[str, Span]]:
    """Each record's recording and span."""
    starts, durations = table.numbers(_START, "start"), table.numbers(_DURATION, "duration")
    table.require((starts >= 0) & (durations >= 0), "a start and a duration of 0 or more")
    spans = zip(starts.tolist(), (starts + durations).tolist(), strict=True)
    return list(zip(table.text(_RECORDING), spans, strict=True))


def read_uem(path: Path) -> dict[str, list[Span]]:
    """The regions to score, by recording."""
    table = read_table(path, Form({*_COLUMN_NAMES, "recording", "end"}, lambda row, _: row[-1][-1:].isdigit()))
    table = table.subset(np.array([word[:1] not in ("", ";") for word in table.text(0)]))
    if not len(table):
        raise InputError(f"{path}: the file has no entries")
    table.require_width(4, 4, "recording channel start end")
    starts, ends = table.numbers(2, "start"), table.numbers(3, "end")
    table.require((starts >= 0) & (ends >= starts), "a start of 0 or more, and an end that is not before it")
    regions = defaultdict(list)
    for recording, start, end in zip(table.text(0), starts.tolist(), ends.tolist(), strict=True):
        regions[recording].append((start, end))
    return regions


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
    return table.subset(is_turn)


def _speaker_name(fields: Sequence[str]) -> str:
    """Up to two fields follow the name, a confidence and a look-ahead. Any others are the name's further words."""
    words = list(fields)
    for _ in range(2):
        if len(words) > 1 and re.fullmatch(rf"(?i)<NA>|NA|{_NUMBER}|", words[-1]):
            words.pop()
    return " ".join(words)


def export_turns(path: Path, form: str, turns: Sequence[Turn], seconds: float) -> None:
    """In a form of `EXPORT_SUFFIXES`. Whatever a name holds, it is shown as text, on one line."""
    if form == "csv":
        return write_csv(path, Turn._fields, turns)
    turns = [turn._replace(speaker=re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]", " ", turn.speaker)) for turn in turns]
    if form == "srt":
        # SubRip has no escapes. An invisible word joiner keeps players from seeing a tag, a command or an arrow.
        texts = [re.sub(r"([<{\\&]|--)", "\\1\u2060", turn.speaker) for turn in turns]
        lines = [f"{row + 1}\n{_cue(turn, ',')}\n{texts[row]}\n" for row, turn in enumerate(turns)]
    elif form == "vtt":
        lines = ["WEBVTT\n", *(f"{_cue(turn, '.')}\n{html.escape(turn.speaker, quote=False)}\n" for turn in turns)]
    elif form == "audacity":
        lines = [f"{start:.3f}\t{end:.3f}\t{speaker}" for start, end, speaker in turns]
    else:
        lines = _text_grid(turns, max(round(seconds, 3), *(turn.end for turn in turns)))
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8", "backslashreplace", "\n")


def _cue(turn: Turn, decimal_mark: str) -> str:
    times = (round(1000 * seconds) for seconds in (turn.start, turn.end))
    clock = "{:02}:{:02}:{:02}" + decimal_mark + "{:03}"
    return " --> ".join(clock.format(ms // 3_600_000, ms // 60_000 % 60, ms // 1000 % 60, ms % 1000) for ms in times)


def _text_grid(turns: Sequence[Turn], seconds: float) -> list[str]:
    """Praat's long text form, with a tier for each speaker. A tier's intervals must cover the whole recording."""
    speakers, extent = dict.fromkeys(turn.speaker for turn in turns), f"xmin = 0\nxmax = {seconds}"
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"\n', extent, "tiers? <exists>"]
    lines += [f"size = {len(speakers)}", "item []:"]
    for tier, speaker in enumerate(speakers, 1):
        name, spans = speaker.replace('"', '""'), {turn[:2] for turn in turns if turn.speaker == speaker}
        edges = sorted({0, seconds}.union(*spans))
        lines += [f"item [{tier}]:", 'class = "IntervalTier"', f'name = "{name}"', extent]
        lines.append(f"intervals: size = {len(edges) - 1}")
        for number, span in enumerate(pairwise(edges), 1):
            text = name if span in spans else ""
            lines += [f"intervals [{number}]:", f"xmin = {span[0]}", f"xmax = {span[1]}", f'text = "{text}"']
    return lines
