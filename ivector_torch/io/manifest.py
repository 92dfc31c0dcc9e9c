"""Manifests: a table or JSON lines with a row for each utterance, as SpeechBrain, NeMo and Common Voice write them."""

import json
import os
import unicodedata
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.io.audio import Clip, Header, read_header
from ivector_torch.io.ids import without_suffix
from ivector_torch.io.layout import Form
from ivector_torch.io.lines import numbered_lines
from ivector_torch.io.paths import locate
from ivector_torch.io.sides import find_side_column, read_channels, read_sides
from ivector_torch.io.sources import GENDERS, Utterance
from ivector_torch.io.table import MAX_COLUMNS, Table, read_table
from ivector_torch.io.times import Span, find_time_columns, read_spans

_PATH = ("path", "file", "filename", "filepath", "wav", "audio", "audiofilepath", "audiopath", "audiofile", "wavpath")
_ID = ("id", "utt", "uttid", "utterance", "utteranceid", "uniqid")
_SPEAKER = ("speaker", "speakerid", "spk", "spkid", "speakername", "clientid", "label")
_CHANNEL = ("channel", "chan", "channelid", "channelindex", "channelselector")
_GENDER = ("gender", "sex")
COLUMN_NAMES = {*_PATH, *_ID, *_SPEAKER, *_CHANNEL, *_GENDER, "start", "end"}
_FORM = Form(COLUMN_NAMES, lambda row, below: any(without_suffix(cell) != cell for cell in row), _PATH)


def from_manifest(path: Path, labels: bool, must_exist: bool = True) -> list[Utterance]:
    is_json = path.is_file() and next(numbered_lines(path), (0, ""))[1].startswith("{")
    table = _read_json_lines(path) if is_json else read_table(path, _FORM)
    path_column = table.find(*_PATH)
    if path_column is None:
        raise InputError(
            f"{path}: a manifest needs a header with the column 'path' (in JSON lines, the key 'audio_filepath'), "
            "and optionally id, speaker, start, end, channel, gender"
        )
    table.require_width(path_column + 1, len(table.header), " ".join(table.header))

    def cells(names: tuple[str, ...], wanted: bool = True) -> list[str]:
        column = table.find(*names) if wanted else None
        return [""] * len(table) if column is None else table.text(column)

    if labels and not is_json and table.find(*_SPEAKER[:-1]) is None and "label" in table.header:
        warnings.warn(f"{path}: the column 'label' is taken as the speaker", stacklevel=2)
    entries, ids, speakers, genders = cells(_PATH), cells(_ID), cells(_SPEAKER, labels), cells(_GENDER, labels)
    _warn_of_like_speakers(table, speakers)
    files = _files(table, entries, must_exist)
    spans, channels, repeats = _spans(table, files, is_json), _channels(table), Counter(entries)
    utterances: dict[str, Utterance] = {}
    for row, (entry, (start, end)) in enumerate(zip(entries, spans, strict=True)):
        # NeMo's manifests have no ids, so the parts of one file are named by where they start.
        name = ids[row] or (f"{entry}@{start:.10g}" if is_json and repeats[entry] > 1 else entry)
        if name in utterances:
            remedy = "" if ids[row] else "; add a column 'id' to tell the parts of one file apart"
            raise InputError(f"{table.place(row)}: {name!r} is already listed at {utterances[name].origin}{remedy}")
        clip, gender = Clip(files[row], start, end, channels[row]), GENDERS.get(genders[row].lower())
        utterances[name] = Utterance(name, clip, speakers[row] or None, gender, table.place(row))
    return list(utterances.values())


def _read_json_lines(path: Path) -> Table:
    """An object on each line. Numbers keep their spelling, and null is an empty cell."""
    records, lines, keys = [], [], dict[str, None]()
    for number, line in numbered_lines(path):
        try:
            record = json.loads(line, parse_int=str, parse_float=str)
            cells = {key: "" if value is None else str(value).strip() for key, value in record.items()}
            "".join([*cells, *cells.values()]).encode()  # JSON can spell half a character
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: expected one JSON object on each line: {error}") from None
        keys |= dict.fromkeys(cells)
        if len(keys) > MAX_COLUMNS:
            raise InputError(f"{path}, line {number}: more than the limit of {MAX_COLUMNS} keys")
        records.append(cells)
        lines.append(number)
    columns = [pa.chunked_array([[record.get(key, "") for record in records]]) for key in keys]
    return Table(path, None, list(keys), columns, np.full(len(lines), len(keys)), np.array(lines))


def _warn_of_like_speakers(table: Table, speakers: list[str]) -> None:
    """Labels are text, so `Bob` and `bob.` are two speakers. In a typed list that is rarely meant."""
    spellings: dict[str, str] = {}
    for speaker in dict.fromkeys(speakers):
        other = spellings.setdefault(unicodedata.normalize("NFKC", speaker).casefold().rstrip("."), speaker)
        if other != speaker:
            place = table.place(speakers.index(speaker))
            warnings.warn(f"{place}: {speaker!r} and {other!r} are taken as two speakers", stacklevel=2)
            return


def _files(table: Table, entries: list[str], must_exist: bool) -> list[str]:
    folder, found = table.path.parent, dict[str, str]()
    clips = folder / "clips"  # where Common Voice keeps the files that its lists name
    has_clips = clips.is_dir()
    for row, entry in enumerate(entries):
        if entry not in found:
            in_clips = has_clips and not os.path.isfile(os.path.join(folder, entry))
            found[entry] = locate(entry, clips if in_clips else folder, table.place(row), must_exist)
    return [found[entry] for entry in entries]


def _channels(table: Table) -> list[int | None]:
    channel = table.find(*_CHANNEL)
    if channel is None and (side := find_side_column(table, "")) is not None:
        return read_sides(table, side).tolist()
    return read_channels(table, channel)


def _spans(table: Table, files: list[str], is_json: bool) -> list[Span]:
    times = find_time_columns(table)
    # Beside an end, or in a table with no start, a duration only describes the file. NeMo reads just that much of it.
    if "end" in times or not ("start" in times or is_json):
        times.pop("duration", None)
    header_of = cache(_header)
    units = dict(times.values())
    if {"wav", "start", "stop"} <= set(table.header):
        # SpeechBrain reads to the end where the two are equal. It counts them in samples, but others fill its columns
        # with seconds. Samples show in stops that, as seconds, all lie past the ends of their files.
        start_column, stop_column = times["start"].column, times["end"].column
        table = table.without_cells(stop_column, equal_to=start_column)
        starts, stops = table.numbers(start_column, "start", "0"), table.numbers(stop_column, "stop", "0")
        ends = ((end, header_of(file)) for end, file in zip(np.maximum(starts, stops), files, strict=True) if end > 0)
        whole_numbers = not (starts % 1).any() and not (stops % 1).any()
        if whole_numbers and all(header is None or end > header.seconds + 1 for end, header in ends):
            units = dict.fromkeys(units, "samples")
    per_second: dict[int, float | np.ndarray] = {}
    for column, unit in units.items():
        if unit == "samples":
            per_second[column] = np.array([header.rate if (header := header_of(file)) else 1 for file in files])
        elif unit == "milliseconds":
            per_second[column] = 1000
    start, end, duration = (times[role].column if role in times else None for role in ("start", "end", "duration"))
    return read_spans(table, start, end, duration, per_second)


def _header(file: str) -> Header | None:
    """None for an unusable file, which is named when the audio is surveyed."""
    try:
        return read_header(Clip(file))
    except UnusableAudio:
        return None
