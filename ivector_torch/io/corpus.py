"""Corpora as lists of utterances: Kaldi data directories and folders of audio. No audio is read here."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ivector_torch.errors import InputError, first_few
from ivector_torch.io.audio import Clip
from ivector_torch.io.table import Table, listed, read_table

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".sph", ".aif", ".aiff", ".au")
_HEADER_WORDS = {
    *("id", "utt", "uttid", "utterance", "utteranceid", "recording", "recordingid", "path", "file", "wav"),
    *("speaker", "speakerid", "spk", "start", "end", "gender", "sex", "model", "modelid", "segment", "segmentid"),
}
_GENDERS = {"m": "m", "male": "m", "f": "f", "female": "f"}


class Utterance(NamedTuple):
    id: str
    clip: Clip
    speaker: str | None = None
    gender: str | None = None
    origin: str = ""  # the file and line that list it


@dataclass(frozen=True)
class Corpus:
    path: Path
    utterances: list[Utterance]

    @property
    def labelled(self) -> bool:
        return any(utterance.speaker is not None for utterance in self.utterances)

    def subset(self, utterances: Iterable[Utterance]) -> "Corpus":
        return Corpus(self.path, list(utterances))


def read_corpus(path: Path, labels: bool = True, genders: bool = False, channel: int | None = None) -> Corpus:
    """Without `labels`, no file of speakers is opened."""
    if not path.is_dir():
        raise InputError(f"{path}: {'not a' if path.exists() else 'no such'} data directory or folder of audio")
    utterances = _kaldi_directory(path) if (path / "wav.scp").exists() else _audio_folder(path, labels)
    if labels and (path / "utt2spk").exists():
        speakers = _mapping(path / "utt2spk", "utterance speaker")
        if missing := [u.id for u in utterances if listed(u.id) not in speakers]:
            raise InputError(f"{path / 'utt2spk'}: no speaker for {len(missing):,} utterances: {first_few(missing)}")
        utterances = [u._replace(speaker=speakers[listed(u.id)]) for u in utterances]
    if labels and genders and (path / "spk2gender").exists():
        known = _genders(path / "spk2gender")
        if missing := sorted({u.speaker for u in utterances if u.speaker and listed(u.speaker) not in known}):
            raise InputError(f"{path / 'spk2gender'}: no gender for {len(missing):,} speakers: {first_few(missing)}")
        utterances = [u._replace(gender=known.get(listed(u.speaker or ""))) for u in utterances]
    if channel is not None:
        utterances = [
            u._replace(clip=u.clip._replace(channel=channel)) if u.clip.channel is None else u for u in utterances
        ]
    return Corpus(path, utterances)


def read_enrollment(path: Path) -> dict[str, tuple[list[str], str]]:
    """Each model's utterances and where it is listed, from one or more lines `model utt1 utt2 …`."""
    table = read_table(path, _HEADER_WORDS, fields=2)
    table.require_width(2, 2, "model utterance …")
    models: dict[str, tuple[list[str], str]] = {}
    for row, (model, rest) in enumerate(zip(table.text(0), table.text(1), strict=True)):
        members, _ = models.setdefault(listed(model), ([], table.place(row)))
        members.extend(table.split(rest))
    return models


def _keyed(path: Path, form: str, fields: int | None = None) -> Table:
    table = read_table(path, _HEADER_WORDS, fields)
    table.require_width(len(form.split()), len(form.split()), form)
    table.require_unique(0, form.split()[0])
    return table


def _mapping(path: Path, form: str) -> dict[str, str]:
    table = _keyed(path, form)
    return dict(zip(map(listed, table.text(0)), table.text(1), strict=True))


def _genders(path: Path) -> dict[str, str]:
    table = _keyed(path, "speaker gender")
    genders = [_GENDERS.get(word.lower(), "") for word in table.text(1)]
    table.require(np.array(genders) != "", "the gender m or f")
    return dict(zip(map(listed, table.text(0)), genders, strict=True))


def _kaldi_directory(folder: Path) -> list[Utterance]:
    table = _keyed(folder / "wav.scp", "recording path", fields=2)
    recordings = {
        name: Utterance(name, Clip(_locate(entry, folder, table.place(row))), origin=table.place(row))
        for row, (name, entry) in enumerate(zip(table.text(0), table.text(1), strict=True))
    }
    if not (folder / "segments").exists():
        return list(recordings.values())
    table = _keyed(folder / "segments", "utterance recording start end")
    starts, ends = table.numbers(2, "start"), table.numbers(3, "end")
    table.require((starts >= 0) & ((ends > starts) | (ends == -1)), "a start of 0 or more, and a later end or -1")
    utterances = []
    for row, (name, recording) in enumerate(zip(table.text(0), table.text(1), strict=True)):
        if recording not in recordings:
            raise InputError(f"{table.place(row)}: the recording {recording!r} is not in wav.scp")
        clip = recordings[recording].clip._replace(
            start=float(starts[row]), end=None if ends[row] < 0 else float(ends[row])
        )
        utterances.append(Utterance(name, clip, origin=table.place(row)))
    return utterances


def _locate(entry: str, folder: Path, place: str) -> str:
    """A relative path counts from the working directory, as in Kaldi, or from the data directory."""
    if entry.endswith("|"):
        raise InputError(f"{place}: {entry!r} is a shell command, and commands are not run. List the audio file itself")
    found = [path for path in dict.fromkeys([entry, os.path.join(folder, entry)]) if os.path.isfile(path)]
    if not found:
        raise InputError(f"{place}: no such audio file: {entry}")
    if len(found) == 2 and not os.path.samefile(*found):
        raise InputError(f"{place}: {entry} exists both in the working directory and in {folder}; give the full path")
    return os.path.abspath(found[0])


def _audio_folder(folder: Path, labels: bool) -> list[Utterance]:
    """The first folder level is the speaker, and an utterance's id is its relative path."""
    utterances: list[Utterance] = []

    def visit(path: str, prefix: str, above: frozenset[str]) -> None:
        if (real := os.path.realpath(path)) in above:  # a link back up the tree
            return
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                visit(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif entry.name.lower().endswith(AUDIO_SUFFIXES):
                name = os.fsencode(prefix + entry.name).decode(errors="backslashreplace")
                utterances.append(Utterance(name, Clip(entry.path), name.split("/")[0] if labels and prefix else None))

    visit(os.path.abspath(folder), "", frozenset())
    if not utterances:
        raise InputError(f"{folder}: has neither a wav.scp nor audio files ({', '.join(AUDIO_SUFFIXES)})")
    return utterances
