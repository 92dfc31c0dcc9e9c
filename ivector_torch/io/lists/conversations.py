"""A corpus as conversations: whole recordings, each with what its lists and the files beside it say of its speakers."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.trials import Reference, Span
from ivector_torch.io.audio.clips import Clip
from ivector_torch.io.audio.encoded import is_audio
from ivector_torch.io.lists import columns, corpus, listings, rttm
from ivector_torch.io.lists.listings import Utterance, locate
from ivector_torch.io.lists.table import Table

T = TypeVar("T")

RESULT = "diarization.rttm"
_COUNTS = "reco2num_spk"
_COLUMNS = {
    "count": ("numspeakers", "nspeakers", "numspk", "speakercount"),
    "rttm": ("rttmfilepath", "rttm"),
    "uem": ("uemfilepath", "uem"),
}
# What a file or a column is called if it may be meant as a reference or a number of speakers.
_LIKE_A_FILE = re.compile(r"(?i)(.*[._])?(rttm|uem|mdtm|stm|textgrid|lab)|.*num_?(spk|speaker).*")
_LIKE_A_COLUMN = re.compile(r".*(rttm|uem|reference|(num|min|max).*(spk|speaker)|speakers|speakercount).*")


@dataclass
class Conversation:
    utterance: Utterance  # the recording, or the part of it that holds all its segments
    segments: list[Span] = field(default_factory=list)  # in seconds of that part, in order and apart
    offset: float = 0.0  # where that part starts in the recording, whose times the turns have
    counts: list[int] = field(default_factory=list)  # of its speakers, from each row that gives a number
    files: list[tuple[str, Path]] = field(default_factory=list)  # that its rows name: "rttm" or "uem", and the path
    reference: Reference | None = None
    file_id: str = ""  # in the RTTM file

    @property
    def clip(self) -> Clip:
        return _clip(self.utterance)


def read_conversations(
    path: Path, options: corpus.ReadingOptions, reference: Path | None, uem: Path | None
) -> tuple[dict[str, Conversation], list[str]]:
    """By id, with notes on all that looks like a reference or a count and is not used. The paths may be folders."""
    notes: list[str] = []
    data = corpus.read_corpus(path, replace(options, channel=None), labels=False, must_exist=False)
    if data.kind != "audio":
        raise InputError(f"{path}: holds {data.kind}, and diarization needs audio")
    if (path / "wav.scp").exists() and (path / "segments").exists():
        listed = _of_segments(path, data.utterances, options)
    elif path.is_dir() or is_audio(path):
        listed = [Conversation(utterance) for utterance in data.utterances]
    else:
        listed = _of_manifest(corpus.manifest_table(path), data.utterances, notes)
    conversations = {conversation.utterance.id: conversation for conversation in listed}
    if isinstance(options.channel, int):
        for conversation in listed:
            conversation.utterance = corpus.with_channel(conversation.utterance, options.channel)

    nearby = _files_in(data.folder, deep=path.is_dir())
    used = {data.folder / _COUNTS} & set(nearby)
    for counts in used:
        table = listings.read_keyed(counts, "recording speakers")
        for name, _, count in _matched(dict(zip(table.text(0), _counts(table, 1), strict=True)), counts, conversations):
            conversations[name].counts = [count] * bool(count)
    turn_files = _sources("rttm", reference, conversations, nearby)
    uem_files = _sources("uem", uem, conversations, nearby) if turn_files or uem else {}
    notes += _add_references(conversations, turn_files, uem_files, is_whole=path.is_dir())
    _choose_file_ids(conversations)
    used = {file.resolve() for file in (*used, *turn_files, *uem_files)}
    named = [file for talk in listed for _, file in talk.files]
    if unused := {file: None for file in (*named, *nearby) if file.resolve() not in used and file.name != RESULT}:
        notes.append(f"Not used: {first_few(unused)}. reference= and uem= name the RTTM and UEM files to score by")
    return conversations, notes


def _of_segments(folder: Path, segments: Sequence[Utterance], options: corpus.ReadingOptions) -> list[Conversation]:
    recordings = {whole.id: whole for whole in listings.from_wav_scp(folder, options.allow_commands, False, whole=True)}
    parts = defaultdict(list)
    for name, segment in zip(listings.read_segments(folder).text(1), segments, strict=True):
        parts[name].append(segment)
    return [_joined(recordings[name], segments, _clip(recordings[name]).start) for name, segments in parts.items()]


def _of_manifest(table: Table, utterances: Sequence[Utterance], notes: list[str]) -> list[Conversation]:
    """Rows without an id that name one file are its segments."""
    known = {key: table.find(*names) for key, names in _COLUMNS.items()}
    for column, name in enumerate(table.header):
        if column not in known.values() and _LIKE_A_COLUMN.fullmatch(name) and any(table.text(column)):
            notes.append(str(table.column_error(column, "is not used")))
    cells = {key: table.cells(*names) for key, names in _COLUMNS.items()}
    counts = [0] * len(table) if known["count"] is None else _counts(table, known["count"])
    rows_of = defaultdict(list)
    for row, entry in enumerate(zip(table.cells(*columns.ID_COLUMNS), table.cells(*columns.PATH_COLUMNS), strict=True)):
        rows_of[entry[0] or entry[1]].append(row)
    conversations = []
    for name, rows in rows_of.items():
        conversations.append(joined := _joined(utterances[rows[0]]._replace(id=name), [utterances[i] for i in rows], 0))
        joined.counts = [counts[row] for row in rows] if all(counts[row] for row in rows) else []
        named = ((kind, cells[kind][row], table.place(row)) for kind in ("rttm", "uem") for row in rows)
        joined.files = [(kind, Path(locate(cell, table.path.parent, place))) for kind, cell, place in named if cell]
    return conversations


def _clip(utterance: Utterance) -> Clip:
    assert isinstance(utterance.source, Clip)
    return utterance.source


def _joined(recording: Utterance, parts: Sequence[Utterance], origin: float) -> Conversation:
    """`origin` is the second of the file from which the recording's times count."""
    clips = sorted(map(_clip, parts), key=lambda clip: clip.start)
    first, segments = clips[0].start, list[Span]()
    for clip in clips:
        start, end = clip.start - first, np.inf if clip.end is None else clip.end - first
        if segments and start <= segments[-1][1]:
            start, end = segments[-1][0], max(end, segments.pop()[1])
        segments.append((start, end))
    channel = clips[0].channel if len({clip.channel for clip in clips}) == 1 else None
    whole = clips[0]._replace(end=None if end == np.inf else first + end, channel=channel)
    return Conversation(recording._replace(source=whole), segments, first - origin)


def _counts(table: Table, column: int) -> list[int]:
    """0 for an empty cell."""
    counts = table.numbers(column, "number of speakers", "0")
    table.require((counts % 1 == 0) & (counts >= 0) & (counts <= 100), "a whole number of speakers, up to 100")
    return counts.astype(int).tolist()


def _files_in(folder: Path, deep: bool) -> list[Path]:
    """Those that may be meant as references or counts."""
    files = folder.glob("**/[!.]*" if deep else "[!.]*")
    return sorted(file for file in files if _LIKE_A_FILE.fullmatch(file.name) and file.is_file())


def _sources(
    kind: str, given: Path | None, conversations: Mapping[str, Conversation], nearby: Sequence[Path]
) -> dict[Path, list[str]]:
    """The `rttm` or the `uem` files to read, each with the conversations that it was made for, if it says so."""
    sources: dict[Path, list[str]] = defaultdict(list)
    for name, conversation in conversations.items():
        for file in dict.fromkeys(file for its_kind, file in conversation.files if its_kind == kind):
            sources[file].append(name)
    if given and not given.is_dir():
        return {given: []}
    if sources and not given:
        return sources
    files = [file for file in (_files_in(given, True) if given else nearby) if f".{file.name}".lower().endswith(kind)]
    if given and not files:
        raise InputError(f"{given}: holds no .{kind} files")
    beside = {os.path.splitext(talk.clip.path)[0]: name for name, talk in conversations.items()}
    index = _Index(conversations)
    for_all = [file for file in files if file.stem.lower() in ("reference", "ref", "all", kind)]
    if for_all:
        return {min(for_all, key=lambda file: len(file.parts)): []}
    owners = {file: beside.get(os.path.abspath(file.with_suffix(""))) for file in files}
    return {file: [name] if name else [] for file, name in owners.items() if name or given or index.matches(file.stem)}


class _Index(columns.IdIndex):
    """A reference may also leave out what follows a dot: AMI's `ES2004a` is `ES2004a.Mix-Headset.wav`."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._by_field = {rttm.as_field(name): name for name in ids}
        self._by_head = defaultdict(list)
        for spelled in self._by_field:
            self._by_head[spelled.rpartition("/")[2].partition(".")[0]].append(spelled)
        super().__init__(self._by_field)

    def matches(self, name: str) -> list[str]:
        spelled = rttm.as_field(name)
        return [self._by_field[match] for match in super().matches(spelled) or self._by_head.get(spelled, [])]


def _matched(
    records: Mapping[str, T], path: Path, conversations: Mapping[str, Conversation], owners: Sequence[str] = ()
) -> Iterator[tuple[str, str, T]]:
    """Each conversation that a file has records for, with the id that it has there and those records."""
    index = _Index(owners or conversations)
    for file_id, values in records.items():
        names = owners if owners and len(records) == 1 else index.matches(file_id)
        if not owners and len({name.rpartition("/")[0] for name in names}) > 1:
            raise InputError(f"{path}: {file_id!r} could be {names[0]!r} or {names[1]!r}: write the whole id")
        yield from ((name, file_id, values) for name in names)


def _add_references(
    conversations: Mapping[str, Conversation],
    turn_files: Mapping[Path, list[str]],
    uem_files: Mapping[Path, list[str]],
    is_whole: bool,
) -> list[str]:
    """Returns notes. Unless the corpus `is_whole`, it may be a part of what the files cover, also of a recording."""
    others, regions = dict[str, None](), defaultdict[str, list[Span]](list)
    for path, owners in turn_files.items():
        others |= dict.fromkeys(references := rttm.read_references(path))
        for name, file_id, reference in _matched(references, path, conversations, owners):
            if (earlier := conversations[name].reference) and earlier != reference:
                raise InputError(f"{path}: has other turns for {name!r} than an earlier file or id. Keep one reference")
            conversations[name].reference, conversations[name].file_id = reference, file_id
            others.pop(file_id, None)
    for path, owners in uem_files.items():
        for name, _, spans in _matched(rttm.read_uem(path), path, conversations, owners):
            regions[name] += spans
    for name, talk in conversations.items():
        if talk.reference:
            part = [(talk.offset + start, talk.offset + end) for start, end in talk.segments if not is_whole]
            talk.reference = talk.reference._replace(regions=[spans for spans in (regions.get(name), part) if spans])
    scored = [name for name, talk in conversations.items() if talk.reference]
    unscored = [name for name, talk in conversations.items() if not talk.reference]
    remarks = {
        "Not scored, since the reference has no turns for them": unscored if turn_files or uem_files else [],
        "Not scored, since only the reference has them": list(others) if is_whole or unscored else [],
        "The UEM has no regions for these": [name for name in scored if uem_files and name not in regions],
    }
    return [f"{remark}: {first_few(names)}" for remark, names in remarks.items() if names]


def _choose_file_ids(conversations: Mapping[str, Conversation]) -> None:
    """The reference's, so that other scorers join the two, or else the id without its suffix. Twins keep their ids."""
    rttm.require_distinct_fields(conversations)
    for shorter in (lambda name: conversations[name].file_id, columns.without_suffix):
        ids = {name: rttm.as_field(conversations[name].file_id or shorter(name)) for name in conversations}
        uses = Counter([*ids.values(), *(rttm.as_field(name) for name in ids if rttm.as_field(name) != ids[name])])
        for name, file_id in ids.items():
            conversations[name].file_id = file_id if uses[file_id] == 1 else ""
    for name, talk in conversations.items():
        talk.file_id = talk.file_id or rttm.as_field(name)
