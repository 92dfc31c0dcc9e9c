"""Corpora as lists of utterances with their speakers: folders, Kaldi directories and manifests."""

import json
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from ivector_torch.core.errors import InputError, first_few, warn
from ivector_torch.core.options import Natural, option_set
from ivector_torch.core.parallel import read_ahead
from ivector_torch.io.audio.clips import Clip, header_if_usable, own_channels
from ivector_torch.io.audio.encoded import AUDIO_SUFFIXES, is_audio
from ivector_torch.io.lists import columns, listings
from ivector_torch.io.lists.listings import GENDERS, KINDS, Utterance, locate, read_keyed
from ivector_torch.io.lists.table import MAX_COLUMNS, Form, Table, listed, numbered_lines, read_table

_EMBEDDING_FILES = ("ivector.scp", "xvector.scp", "ivectors.npz", "ivectors.scp", "xvectors.scp", "embeddings.npz")
_MANIFEST = Form(
    columns.COLUMN_NAMES, lambda row, _: any(columns.without_suffix(cell) != cell for cell in row), columns.PATH_COLUMNS
)
# Files that corpora hold beside their audio. Any other file may be audio of a kind that is not recognised.
_NOT_AUDIO = (
    *("", ".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".xml", ".html", ".pdf", ".log", ".lst", ".map"),
    *(".scp", ".ark", ".npz", ".rttm", ".uem", ".lab", ".textgrid", ".phn", ".wrd", ".jpg", ".png", ".db", ".ini"),
    *(".mdtm", ".stm", ".srt", ".vtt"),
)


@option_set
class ReadingOptions:
    # Of recordings with several, from 0, where no list names one. `all`: each that has its own speech is a recording
    channel: Natural | Literal["all"] | None = None
    allow_commands: bool = False  # run all of wav.scp's shell commands; otherwise only plain conversions are read
    use_features: bool = False  # read feats.scp even where there is a wav.scp


@dataclass(frozen=True)
class Corpus:
    path: Path
    utterances: list[Utterance]

    @property
    def folder(self) -> Path:
        """Where utt2spk, trials and enroll are."""
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def kind(self) -> str:
        """audio, features or embeddings."""
        return KINDS[type(self.utterances[0].source)]

    def subset(self, utterances: Iterable[Utterance]) -> "Corpus":
        return Corpus(self.path, list(utterances))


def read_corpus(
    path: Path,
    options: ReadingOptions | None = None,
    labels: bool = True,
    genders: bool = False,
    must_exist: bool = True,
) -> Corpus:
    """Without `labels`, no file of speakers is opened. Without `must_exist`, a list may name audio that is missing."""
    options = options or ReadingOptions()
    corpus = Corpus(path, _utterances(path, options, labels, must_exist))
    folder, utterances = corpus.folder, corpus.utterances
    if labels and (folder / "utt2spk").exists() and (path.is_dir() or corpus.kind == "embeddings"):
        table = read_keyed(folder / "utt2spk", "utterance speaker")
        speakers = _look_up([u.id for u in utterances], table, "no speaker for {:,} utterances")
        utterances = [u._replace(speaker=speakers[u.id]) for u in utterances]
    if labels and genders and (folder / "spk2gender").exists():
        table = read_keyed(folder / "spk2gender", "speaker gender")
        table.require(np.array([word.lower() in GENDERS for word in table.text(1)]), "the gender m or f")
        words = _look_up(sorted({u.speaker for u in utterances if u.speaker}), table, "no gender for {:,} speakers")
        utterances = [u._replace(gender=u.speaker and GENDERS[words[u.speaker].lower()]) for u in utterances]
    if options.channel == "all":
        utterances = [side for sides in read_ahead(_sides, utterances, 16) for side in sides]
        if len({utterance.id for utterance in utterances}) < len(utterances):
            raise InputError(f"{path}: a side of a call, such as ID_a, would have the id of another recording")
    elif options.channel is not None:
        utterances = [utterance.on_channel(options.channel) for utterance in utterances]
    return corpus.subset(utterances)


def _sides(utterance: Utterance) -> list[Utterance]:
    """One for each party's channel. A label cannot be that of several parties, so each is a speaker of its own."""
    if not isinstance(clip := utterance.source, Clip) or clip.channel is not None:
        return [utterance]
    try:
        channels = own_channels(clip)
    except InputError:  # it is named when the audio is surveyed
        return [utterance]
    sides = [utterance._replace(source=clip._replace(channel=channel, without_crosstalk=True)) for channel in channels]
    if len(sides) == 1:
        return sides
    names = [columns.with_side(utterance.id, channel) for channel in channels]
    return [s._replace(id=name, speaker=s.speaker and name, gender=None) for s, name in zip(sides, names, strict=True)]


def _utterances(path: Path, options: ReadingOptions, labels: bool, must_exist: bool) -> list[Utterance]:
    if not path.exists():
        raise InputError(f"{path}: no such data directory, folder of audio, manifest or file of embeddings")
    if not path.is_dir():
        if path.name in ("wav.scp", "feats.scp"):
            raise InputError(f"{path}: give the data directory itself, {path.parent}")
        if path.suffix.lower() in (".scp", ".ark", ".npz"):
            return listings.from_embeddings(path)
        if is_audio(path):
            return [Utterance(path.name, Clip(str(path.absolute())))]
        return _from_manifest(path, labels, must_exist)
    if options.use_features or ((path / "feats.scp").exists() and not (path / "wav.scp").exists()):
        return listings.from_feats_scp(path)
    if (path / "wav.scp").exists():
        return listings.from_wav_scp(path, options.allow_commands, must_exist)
    if audio := _from_folder(path, labels):
        return audio
    if embeddings := next((path / name for name in _EMBEDDING_FILES if (path / name).exists()), None):
        return listings.from_embeddings(embeddings)
    raise InputError(f"{path}: holds no audio files, wav.scp, feats.scp or embeddings")


def _look_up(keys: list[str], table: Table, complaint: str) -> dict[str, str]:
    """What a table of two columns gives for each key."""
    values = dict(zip(map(listed, table.text(0)), table.text(1), strict=True))
    if missing := [key for key in keys if listed(key) not in values]:
        raise InputError(f"{table.path}: {complaint.format(len(missing))}: {first_few(missing)}")
    return {key: values[listed(key)] for key in keys}


def _from_folder(folder: Path, labels: bool) -> list[Utterance]:
    """The first folder level is the speaker, and an utterance's id is its relative path."""
    utterances, left_out = [], []
    for name, entry in _files(os.path.abspath(folder), "", frozenset()):
        suffix = os.path.splitext(name)[1].lower()
        if name.startswith(".") or "/." in name:
            if suffix in AUDIO_SUFFIXES and not entry.name.startswith("._"):  # macOS keeps metadata in ._ files
                left_out.append(name)
        elif is_audio(entry.path):
            speaker = name.split("/")[0] if labels and "/" in name else None
            utterances.append(Utterance(name, Clip(entry.path), speaker))
        elif suffix not in _NOT_AUDIO:
            left_out.append(name)
    if utterances and left_out:
        warn(f"{folder}: left out {len(left_out):,} files that are hidden or not known as audio: {first_few(left_out)}")
    return utterances


def _files(path: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file below `path`, with its relative name."""
    if (real := os.path.realpath(path)) in above:  # a link back up the tree
        return
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        name = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
        if not entry.is_dir():
            yield name, entry
        elif "/." not in f"/{name}" or os.access(entry.path, os.R_OK):  # a system's hidden folders may be closed
            yield from _files(entry.path, f"{name}/", above | {real})


def manifest_table(path: Path) -> Table:
    return _read_json_lines(path) if _is_json(path) else read_table(path, _MANIFEST)


def _is_json(path: Path) -> bool:
    return path.is_file() and next(numbered_lines(path), (0, ""))[1].startswith("{")


def _from_manifest(path: Path, labels: bool, must_exist: bool) -> list[Utterance]:
    table, is_json = manifest_table(path), _is_json(path)
    path_column = table.find(*columns.PATH_COLUMNS)
    if path_column is None:
        raise InputError(
            f"{path}: a manifest needs a header with the column 'path' (in JSON lines, the key 'audio_filepath'), "
            "and optionally id, speaker, start, end, channel, gender"
        )
    table.require_width(path_column + 1, len(table.header), " ".join(table.header))
    if labels and not is_json and table.find(*columns.SPEAKER_COLUMNS[:-1]) is None and "label" in table.header:
        warn(f"{path}: the column 'label' is taken as the speaker")
    entries, ids = table.text(path_column), table.cells(*columns.ID_COLUMNS)
    speakers, genders = (table.cells(*names * labels) for names in (columns.SPEAKER_COLUMNS, columns.GENDER_COLUMNS))
    _warn_of_like_speakers(table, speakers)
    files = _named_files(table, entries, must_exist)
    spans, repeats, channel = _spans(table, files, is_json), Counter(entries), table.find(*columns.CHANNEL_COLUMNS)
    side = table.find("side") if channel is None else None
    channels = columns.read_channels(table, channel) if side is None else columns.read_sides(table, side).tolist()
    utterances: dict[str, Utterance] = {}
    for row, (entry, (start, end)) in enumerate(zip(entries, spans, strict=True)):
        # NeMo's manifests have no ids, so the parts of one file are named by where they start.
        name = ids[row] or (f"{entry}@{start:.10g}" if is_json and repeats[entry] > 1 else entry)
        if name in utterances:
            remedy = "" if ids[row] else "; add a column 'id' to tell the parts of one file apart"
            raise InputError(f"{table.place(row)}: {name!r} is already listed at {utterances[name].origin}{remedy}")
        clip, gender = Clip(files[row], start, end, channels[row]), GENDERS.get(genders[row].lower())
        utterances[name] = Utterance(name, clip, speakers[row] or None, gender, table.place(row), ids[row] or entry)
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
    values = [pa.chunked_array([[record.get(key, "") for record in records]]) for key in keys]
    return Table(path, None, list(keys), values, np.full(len(lines), len(keys)), np.array(lines))


def _warn_of_like_speakers(table: Table, speakers: list[str]) -> None:
    """Labels are text, so `Bob` and `bob.` are two speakers. In a typed list that is rarely meant."""
    spellings: dict[str, str] = {}
    for speaker in dict.fromkeys(speakers):
        other = spellings.setdefault(unicodedata.normalize("NFKC", speaker).casefold().rstrip("."), speaker)
        if other != speaker:
            place = table.place(speakers.index(speaker))
            warn(f"{place}: {speaker!r} and {other!r} are taken as two speakers")
            return


def _named_files(table: Table, entries: list[str], must_exist: bool) -> list[str]:
    folder, located = table.path.parent, dict[str, str]()
    clips = folder / "clips"  # where Common Voice keeps the files that its lists name
    has_clips = clips.is_dir()
    for row, entry in enumerate(entries):
        if entry not in located:
            in_clips = has_clips and not os.path.isfile(os.path.join(folder, entry))
            located[entry] = locate(entry, clips if in_clips else folder, table.place(row), must_exist)
    return [located[entry] for entry in entries]


def _spans(table: Table, files: list[str], is_json: bool) -> list[columns.OpenSpan]:
    found = columns.find_time_columns(table)
    # Beside an end, or in a table with no start, a duration only describes the file. NeMo reads just that much of it.
    if "end" in found or not ("start" in found or is_json):
        found.pop("duration", None)
    times = {"start": np.zeros(len(table)), "end": np.full(len(table), -1.0)}
    times |= {role: columns.read_times(table, column, role) for role, (column, _) in found.items()}
    units = {role: unit for role, (_, unit) in found.items()}
    header_of = cache(lambda file: header_if_usable(Clip(file)))
    if {"wav", "start", "stop"} <= set(table.header):
        # SpeechBrain reads to the end where the two are equal. It counts them in samples, but others fill its columns
        # with seconds. Samples show in stops that, as seconds, all lie past the ends of their files.
        starts, stops = times["start"], times["end"]
        times["end"] = np.where(stops == starts, -1, stops)
        ends = ((end, header_of(file)) for end, file in zip(np.maximum(starts, stops), files, strict=True) if end > 0)
        whole_numbers = not (starts % 1).any() and not (stops % 1).any()
        if whole_numbers and all(header is None or end > header.seconds + 1 for end, header in ends):
            units = dict.fromkeys(units, "samples")
    for role, unit in units.items():
        rates = (header.rate if (header := header_of(file)) else 1 for file in files)
        per_second = np.fromiter(rates, float) if unit == "samples" else 1000 if unit == "milliseconds" else 1
        times[role] = np.where(times[role] == -1, -1, times[role] / per_second)
    if (lengths := times.get("duration")) is not None:
        times["end"] = np.where(lengths == -1, -1, times["start"] + np.maximum(lengths, 0))
    return columns.as_spans(table, times["start"], times["end"])
