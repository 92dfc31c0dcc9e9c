"""A corpus as conversations: whole recordings, each with what its lists and the files beside it say of its speakers."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.trials import Reference, Span
from ivector_torch.io.audio.clips import Clip
from ivector_torch.io.audio.encoded import is_audio
from ivector_torch.io.lists import columns, corpus, rttm
from ivector_torch.io.lists.corpus import Utterance, locate, read_keyed
from ivector_torch.io.lists.table import Table

T = TypeVar("T")
Sources = dict[Path, list[str]]  # files, each with the conversations that it was made for if that is known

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
    utterance: Utterance
    clip: Clip  # its audio: the recording, or the part of it that holds all its segments
    segments: list[Span]  # in seconds of the clip, in order and apart
    counts: list[int] = field(default_factory=list)  # of its speakers, from each of its rows; 0 for none
    reference: Reference | None = None
    file_id: str = ""  # in the RTTM file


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

    def join(self, records: Mapping[str, T], path: Path, owners: Sequence[str] = ()) -> Iterator[tuple[str, str, T]]:
        """Each conversation that a file has records for, with the id that it has there and those records."""
        index, owners = _Index(owners) if owners else self, list(dict.fromkeys(owners))
        for file_id, values in records.items():
            names = owners if owners and len(records) == 1 else index.matches(file_id)
            if not owners and len({name.rpartition("/")[0] for name in names}) > 1:
                raise InputError(f"{path}: {file_id!r} could be {names[0]!r} or {names[1]!r}: write the whole id")
            yield from ((name, file_id, values) for name in names)


def read_conversations(
    path: Path, options: corpus.ReadingOptions, reference: Path | None, uem: Path | None
) -> tuple[dict[str, Conversation], list[str]]:
    """By id, with notes on all that looks like a reference or a count and is not used. The paths may be folders."""
    options = replace(options, channel=None) if options.channel == "all" else options  # that is the default here
    data, parts = corpus.read_corpus(path, options, labels=False, must_exist=False), defaultdict(list)
    if data.kind != "audio":
        raise InputError(f"{path}: holds {data.kind}, and diarization needs audio")
    for utterance in data.utterances:
        parts[utterance.recording or utterance.id].append(utterance)
    talks = {name: _joined(name, segments) for name, segments in parts.items()}
    index, nearby, notes = _Index(talks), _files_in(data.folder, deep=path.is_dir()), list[str]()
    named: dict[str, Sources] = {"rttm": {}, "uem": {}}
    if not (path.is_dir() or is_audio(path)):
        notes += _read_manifest(corpus.manifest_table(path), [u.recording for u in data.utterances], talks, named)
    if (counts := data.folder / _COUNTS) in nearby:
        table = read_keyed(counts, "recording speakers")
        for name, _, count in index.join(dict(zip(table.text(0), _counts(table, 1), strict=True)), counts):
            talks[name].counts = [count]
    beside = {os.path.splitext(talk.clip.path)[0]: name for name, talk in talks.items()}
    turn_files = _sources("rttm", reference, named["rttm"], nearby, index, beside)
    uem_files = _sources("uem", uem, named["uem"], nearby, index, beside) if turn_files or uem else {}
    notes += _add_references(talks, index, turn_files, uem_files, is_whole=path.is_dir())
    _choose_file_ids(talks)
    used = {file.resolve() for file in (counts, *turn_files, *uem_files)}
    candidates = dict.fromkeys([*named["rttm"], *named["uem"], *nearby])
    if unused := [file for file in candidates if file.resolve() not in used and file.name != RESULT]:
        notes.append(f"Not used: {first_few(unused)}. reference= and uem= name the RTTM and UEM files to score by")
    return talks, notes


def _joined(name: str, parts: Sequence[Utterance]) -> Conversation:
    clips = sorted((part.source for part in parts if isinstance(part.source, Clip)), key=lambda clip: clip.start)
    first, segments = clips[0].start, list[Span]()
    for clip in clips:
        start, end = clip.start - first, math.inf if clip.end is None else clip.end - first
        if segments and start <= segments[-1][1]:
            start, end = segments[-1][0], max(end, segments.pop()[1])
        segments.append((start, end))
    channel = clips[0].channel if len({clip.channel for clip in clips}) == 1 else None
    whole = clips[0]._replace(end=None if end == math.inf else first + end, channel=channel)
    return Conversation(parts[0]._replace(id=name, source=whole), whole, segments)


def _read_manifest(
    table: Table, owners: Sequence[str], talks: Mapping[str, Conversation], named: Mapping[str, Sources]
) -> list[str]:
    """Add each row's count to its owner's, and its files to those `named`. Returns notes."""
    known = {key: table.find(*names) for key, names in _COLUMNS.items()}
    for owner, count in zip(owners, [] if known["count"] is None else _counts(table, known["count"]), strict=False):
        talks[owner].counts.append(count)
    for kind, sources in named.items():
        for row, cell in enumerate(table.cells(*_COLUMNS[kind])):
            if cell:
                sources.setdefault(Path(locate(cell, table.path.parent, table.place(row))), []).append(owners[row])
    alike = (column for column, name in enumerate(table.header) if _LIKE_A_COLUMN.fullmatch(name))
    return [str(table.column_error(c, "is not used")) for c in alike if c not in known.values() and any(table.text(c))]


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
    kind: str, given: Path | None, named: Sources, nearby: Sequence[Path], index: _Index, beside: Mapping[str, str]
) -> Sources:
    """The `rttm` or the `uem` files: the `given`, or the `named`, or those nearby that are for all or for one."""
    if given and not given.is_dir():
        return {given: []}
    if named and not given:
        return named
    files = [file for file in (_files_in(given, True) if given else nearby) if file.name.lower().endswith(kind)]
    if given and not files:
        raise InputError(f"{given}: holds no .{kind} files")
    if for_all := [file for file in files if file.stem.lower() in ("reference", "ref", "all", kind)]:
        return {min(for_all, key=lambda file: len(file.parts)): []}
    owners = {file: beside.get(os.path.abspath(file.with_suffix(""))) for file in files}
    return {file: [name] if name else [] for file, name in owners.items() if name or given or index.matches(file.stem)}


def _add_references(
    talks: Mapping[str, Conversation], index: _Index, turn_files: Sources, uem_files: Sources, is_whole: bool
) -> list[str]:
    """Returns notes. Unless the corpus `is_whole`, it may be a part of what the files cover, also of a recording."""
    others, regions = dict[str, None](), defaultdict[str, list[Span]](list)
    for path, owners in uem_files.items():
        for name, _, spans in index.join(rttm.read_uem(path), path, owners):
            regions[name] += spans
    for path, owners in turn_files.items():
        others |= dict.fromkeys(references := rttm.read_references(path))
        for name, file_id, reference in index.join(references, path, owners):
            if (talk := talks[name]).reference and talk.reference.turns != reference.turns:
                raise InputError(f"{path}: has other turns for {name!r} than an earlier file or id. Keep one reference")
            part = [(talk.clip.start + start, talk.clip.start + end) for start, end in talk.segments]
            limits = regions.get(name), None if is_whole or part == [(0, math.inf)] else part
            talk.reference, talk.file_id = reference._replace(regions=list(filter(None, limits))), file_id
            others.pop(file_id, None)
    unscored = [name for name, talk in talks.items() if not talk.reference]
    remarks = {
        "Not scored, since the reference has no turns for them": unscored if turn_files or uem_files else [],
        "Not scored, since only the reference has them": list(others) if is_whole or unscored else [],
        "Scored whole, since the UEM lacks them": sorted(talks.keys() - {*unscored, *regions}) if uem_files else [],
    }
    return [f"{remark}: {first_few(names)}" for remark, names in remarks.items() if names]


def _choose_file_ids(talks: Mapping[str, Conversation]) -> None:
    """The reference's, so that other scorers join the two, or else the id without its suffix. Twins keep their ids."""
    rttm.require_distinct_fields(talks)
    choices = {name: [talk.file_id, columns.without_suffix(name), name] for name, talk in talks.items()}
    uses = Counter(spelled for ids in choices.values() for spelled in set(map(rttm.as_field, ids)))
    for name, ids in choices.items():
        unique = (spelled for spelled in map(rttm.as_field, ids) if spelled and uses[spelled] == 1)
        talks[name].file_id = next(unique, rttm.as_field(name))
