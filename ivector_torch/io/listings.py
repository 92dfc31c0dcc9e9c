"""Each way to list utterances: wav.scp, feats.scp, a manifest, a folder, and files of embeddings."""

import os
import re
import zipfile
from pathlib import Path

import numpy as np

from ivector_torch.errors import InputError, first_few
from ivector_torch.io.audio import Clip
from ivector_torch.io.kaldi import Location, read_archive
from ivector_torch.io.pipes import plain_conversion
from ivector_torch.io.sources import Embedding, StoredFeatures, Utterance
from ivector_torch.io.table import Table, read_table

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".sph", ".aif", ".aiff", ".au")
GENDERS = {"m": "m", "male": "m", "f": "f", "female": "f"}
MAX_NPZ_BYTES = 2**34
_COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "wav", "audio"),
    "id": ("id", "utt", "uttid", "utterance", "utteranceid"),
    "speaker": ("speaker", "speakerid", "spk", "spkid"),
    "start": ("start",),
    "end": ("end",),
    "channel": ("channel",),
    "gender": ("gender", "sex"),
}
HEADER_WORDS = {word for words in _COLUMNS.values() for word in words} | {
    *("recording", "recordingid", "model", "modelid", "segment", "segmentid")
}


def read_keyed(path: Path, form: str, last_takes_rest: bool = False) -> Table:
    """A list whose lines have the fields of `form`, and start with a key of their own."""
    width = len(form.split())
    table = read_table(path, HEADER_WORDS, width if last_takes_rest else None)
    table.require_width(width, width, form)
    table.require_unique(0, form.split()[0])
    return table


def locate(entry: str, folder: Path, place: str) -> str:
    """A relative path counts from the working directory, as in Kaldi, or from the list's own folder."""
    found = [path for path in dict.fromkeys([entry, os.path.join(folder, entry)]) if os.path.isfile(path)]
    if not found:
        raise InputError(f"{place}: no such file: {entry}")
    if len(found) == 2 and not os.path.samefile(*found):
        raise InputError(f"{place}: {entry} exists both in the working directory and in {folder}; give the full path")
    return os.path.abspath(found[0])


def from_wav_scp(folder: Path, allow_commands: bool) -> list[Utterance]:
    table, recordings = read_keyed(folder / "wav.scp", "recording path", last_takes_rest=True), {}
    for row, (name, entry) in enumerate(zip(table.text(0), table.text(1), strict=True)):
        clip = plain_conversion(entry) if entry.endswith("|") else Clip(entry)
        if clip and (clip.path == entry or not allow_commands or _decodable(clip)):
            clip = clip._replace(path=locate(clip.path, folder, table.place(row)))
        elif allow_commands:
            clip = Clip(entry.removesuffix("|").strip(), is_command=True)
        else:
            raise InputError(
                f"{table.place(row)}: {entry!r} is a shell command. If you trust the file, set data.allow_commands=true"
            )
        recordings[name] = clip, table.place(row)
    if not (folder / "segments").exists():
        return [Utterance(name, clip, origin=place) for name, (clip, place) in recordings.items()]
    table = read_keyed(folder / "segments", "utterance recording start end")
    utterances = []
    for row, (name, recording, (start, end)) in enumerate(
        zip(table.text(0), table.text(1), _times(table, 2, 3), strict=True)
    ):
        if recording not in recordings:
            raise InputError(f"{table.place(row)}: the recording {recording!r} is not in wav.scp")
        whole = recordings[recording][0]
        clip = whole._replace(start=whole.start + start, end=whole.end if end is None else whole.start + end)
        utterances.append(Utterance(name, clip, origin=table.place(row)))
    return utterances


def _decodable(clip: Clip) -> bool:
    """Whether reading the file can stand in for a command that may be run. Shorten and AAC need the command."""
    return os.path.isfile(clip.path) and clip.path.lower().endswith((".wav", ".flac", ".ogg", ".opus", ".mp3"))


def _times(table: Table, start: int | None, end: int | None) -> list[tuple[float, float | None]]:
    starts = np.zeros(len(table)) if start is None else table.numbers(start, "start, in seconds", blank="0")
    ends = np.full(len(table), -1.0) if end is None else table.numbers(end, "end, in seconds", blank="-1")
    table.require((starts >= 0) & ((ends > starts) | (ends == -1)), "a start of 0 or more, and a later end or -1")
    return [(first, None if last < 0 else last) for first, last in zip(starts.tolist(), ends.tolist(), strict=True)]


def _locations(path: Path) -> dict[str, tuple[Location, str]]:
    table, files = read_keyed(path, "utterance archive:offset", last_takes_rest=True), {}
    locations = {}
    for row, (name, entry) in enumerate(zip(table.text(0), table.text(1), strict=True)):
        if entry.endswith("|"):
            raise InputError(f"{table.place(row)}: {entry!r} is a shell command; only wav.scp may hold those")
        location = Location.parse(entry)
        if location.path not in files:
            files[location.path] = locate(location.path, path.parent, table.place(row))
        locations[name] = location._replace(path=files[location.path]), table.place(row)
    return locations


def from_feats_scp(folder: Path) -> list[Utterance]:
    features = _locations(folder / "feats.scp")
    speech = _locations(folder / "vad.scp") if (folder / "vad.scp").exists() else {}
    if speech and (missing := [name for name in features if name not in speech]):
        raise InputError(f"{folder / 'vad.scp'}: no entry for {len(missing):,} utterances: {first_few(missing)}")
    return [
        Utterance(name, StoredFeatures(location, speech[name][0] if speech else None), origin=place)
        for name, (location, place) in features.items()
    ]


def from_manifest(path: Path, labels: bool) -> list[Utterance]:
    table = read_table(path, HEADER_WORDS, key_words=_COLUMNS["path"])
    columns = {name: table.find(*spellings) for name, spellings in _COLUMNS.items()}
    if table.header is None or columns["path"] is None:
        raise InputError(
            f"{path}: a manifest needs a header with the column 'path', and optionally {', '.join(list(_COLUMNS)[1:])}"
        )
    table.require_width(columns["path"] + 1, len(table.header), " ".join(table.header))

    def cells(name: str) -> list[str]:
        column = columns[name]
        return (
            [""] * len(table)
            if column is None or (name in ("speaker", "gender") and not labels)
            else table.text(column)
        )

    channels = [{"a": "0", "b": "1"}.get(cell.lower(), cell.removesuffix(".0")) for cell in cells("channel")]
    table.require(
        np.array([bool(re.fullmatch(r"[0-9]{0,2}", c)) for c in channels]), "a channel counted from 0, or A or B"
    )
    rows = zip(
        cells("path"),
        cells("id"),
        cells("speaker"),
        cells("gender"),
        channels,
        _times(table, columns["start"], columns["end"]),
        strict=True,
    )
    utterances: dict[str, Utterance] = {}
    for row, (entry, name, speaker, gender, channel, (start, end)) in enumerate(rows):
        clip = Clip(locate(entry, path.parent, table.place(row)), start, end, int(channel) if channel else None)
        if (name := name or entry) in utterances:
            remedy = "" if columns["id"] is not None else "; add a column 'id' to tell the parts of one file apart"
            raise InputError(f"{table.place(row)}: {name!r} is already listed at {utterances[name].origin}{remedy}")
        utterances[name] = Utterance(name, clip, speaker or None, GENDERS.get(gender.lower()), table.place(row))
    return list(utterances.values())


def from_folder(folder: Path, labels: bool) -> list[Utterance]:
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
    return utterances


def from_embeddings(path: Path) -> list[Utterance]:
    """An scp or ark of vectors, or an npz with `ids` and `vectors`."""
    if path.suffix.lower() == ".npz":
        rows = [(name, values, str(path)) for name, values in _read_npz(path)]
    elif path.suffix.lower() == ".ark":
        rows = [(name, values, str(path)) for name, values in read_archive(path)]
    else:
        rows = [(name, location.read(), place) for name, (location, place) in _locations(path).items()]
    utterances: dict[str, Utterance] = {}
    for name, values, place in rows:
        if values.size != rows[0][1].size or values.size not in values.shape or not values.size:
            raise InputError(f"{place}: {name} is {list(values.shape)}, not a vector of {rows[0][1].shape[-1]} values")
        with np.errstate(over="ignore"):
            vector = values.astype(np.float32).ravel()
        if not np.isfinite(vector).all():
            raise InputError(f"{place}: {name} holds NaN or infinite values")
        if name in utterances:
            raise InputError(f"{place}: the id {name!r} occurs twice")
        utterances[name] = Utterance(name, Embedding(vector), origin=place)
    if not utterances:
        raise InputError(f"{path}: the file has no entries")
    return list(utterances.values())


def _read_npz(path: Path) -> list[tuple[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_NPZ_BYTES // 2**30} GB")
        with np.load(path, allow_pickle=False) as arrays:
            ids, vectors = arrays["ids"], arrays["vectors"]
        if ids.ndim != 1 or vectors.ndim != 2 or len(ids) != len(vectors) or vectors.dtype.kind not in "fiu":
            raise ValueError(f"they are {list(ids.shape)} and {list(vectors.shape)} of {vectors.dtype}")
        return list(zip(ids.astype(str).tolist(), vectors, strict=True))
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have many errors of their own
        raise InputError(f"{path}: expected the arrays ids [N], as text, and vectors [N, R]: {error}") from None
