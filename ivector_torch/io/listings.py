"""Kaldi's lists of utterances, which are wav.scp, segments and feats.scp, and files of embeddings."""

import os
import re
import zipfile
from pathlib import Path

import numpy as np

from ivector_torch.core.errors import InputError, first_few
from ivector_torch.io.audio import Clip
from ivector_torch.io.kaldi import Location, read_archive
from ivector_torch.io.layout import Form, Row
from ivector_torch.io.manifest import COLUMN_NAMES
from ivector_torch.io.paths import locate
from ivector_torch.io.pipes import plain_conversion
from ivector_torch.io.sides import read_channels
from ivector_torch.io.sources import Embedding, StoredFeatures, Utterance
from ivector_torch.io.table import Table, read_table
from ivector_torch.io.times import read_spans, require_start_and_end
from ivector_torch.io.vectors import extractor_of, own_archive

MAX_NPZ_BYTES = 2**34
_COLUMN_NAMES = {*COLUMN_NAMES, "recording", "recordingid", "segment", "segmentid"}
_ALLOW_COMMANDS = "If you trust the file, set data.allow_commands=true"


def read_keyed(path: Path, form: str, last_takes_rest: bool = False) -> Table:
    """A list whose lines have the fields of `form`, and start with a key of their own. A [field] is optional."""
    most = len(form.split())
    least = most - form.count("[")

    def is_data(row: Row, below: list[Row]) -> bool:
        if last_takes_rest:
            return any(re.search(r"[./|]", cell) for cell in row[1:])
        return least <= len(row) <= most and any(re.search(r"\d", cell) for cell in row)

    table = read_table(path, Form(_COLUMN_NAMES, is_data), most if last_takes_rest else None)
    table.require_width(least, most, form)
    table.require_unique(0, form.split()[0])
    return table


def from_wav_scp(folder: Path, allow_commands: bool, must_exist: bool = True) -> list[Utterance]:
    table, recordings = read_keyed(folder / "wav.scp", "recording path", last_takes_rest=True), {}
    for row, (name, entry) in enumerate(zip(table.text(0), table.text(1), strict=True)):
        place = table.place(row)
        recordings[name] = Utterance(name, _recording(entry, folder, place, allow_commands, must_exist), origin=place)
    if (folder / "segments").exists():
        return _segments(folder / "segments", recordings)
    return list(recordings.values())


def _recording(entry: str, folder: Path, place: str, allow_commands: bool, must_exist: bool) -> Clip:
    if not entry.endswith("|"):
        archived = re.fullmatch(r"(.+):(\d{1,18})", entry)
        if archived and not any(os.path.isfile(path) for path in (entry, os.path.join(folder, entry))):
            return Clip(locate(archived[1], folder, place), offset=int(archived[2]))
        return Clip(locate(entry, folder, place, must_exist))
    if allow_commands:
        return Clip(entry.removesuffix("|").strip(), is_command=True)
    conversion = plain_conversion(entry)
    if conversion is None:
        raise InputError(f"{place}: {entry!r} is a shell command that may change the sound. {_ALLOW_COMMANDS}")
    clip = conversion.clip._replace(path=locate(conversion.clip.path, folder, place, must_exist))
    if os.path.isfile(clip.path) and (change := conversion.change_to(clip)):
        raise InputError(f"{place}: {entry!r} is a shell command that {change}. {_ALLOW_COMMANDS}")
    return clip


def _segments(path: Path, recordings: dict[str, Utterance]) -> list[Utterance]:
    table = read_keyed(path, "utterance recording start end [channel]")
    require_start_and_end(table, 2, 3)
    spans, channels = read_spans(table, 2, 3), read_channels(table, 4 if len(table.columns) > 4 else None)
    utterances = []
    for row, (name, recording) in enumerate(zip(table.text(0), table.text(1), strict=True)):
        if recording not in recordings:
            raise InputError(f"{table.place(row)}: the recording {recording!r} is not in wav.scp")
        whole, (start, end), channel = recordings[recording].source, spans[row], channels[row]
        assert isinstance(whole, Clip)
        if whole.channel is not None and channel:
            raise InputError(f"{table.place(row)}: wav.scp leaves {recording!r} one channel, so none is {channel}")
        if whole.end is not None and whole.start + start >= whole.end:
            raise InputError(f"{table.place(row)}: the segment starts after the end of {recording!r}")
        ends = [time for time in (whole.end, None if end is None else whole.start + end) if time is not None]
        clip = whole._replace(
            start=whole.start + start,
            end=min(ends, default=None),
            channel=channel if whole.channel is None else whole.channel,
        )
        utterances.append(Utterance(name, clip, origin=table.place(row)))
    return utterances


def _locations(path: Path) -> dict[str, tuple[Location, str]]:
    table, files = read_keyed(path, "utterance archive:offset", last_takes_rest=True), {}
    locations = {}
    for row, (name, entry) in enumerate(zip(table.text(0), table.text(1), strict=True)):
        if entry.endswith("|"):
            raise InputError(f"{table.place(row)}: {entry!r} is a shell command; only wav.scp may hold those")
        location = Location.parse(entry)
        if location.path not in files:
            files[location.path] = locate(own_archive(location.path, path.parent), path.parent, table.place(row))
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


def from_embeddings(path: Path) -> list[Utterance]:
    """An scp or ark of vectors, or an npz with `ids` and `vectors`."""
    if path.suffix.lower() == ".npz":
        rows = [(name, values, str(path), str(path)) for name, values in _read_npz(path)]
    elif path.suffix.lower() == ".ark":
        rows = [(name, values, str(path), str(path)) for name, values in read_archive(path)]
    else:
        rows = [(name, location.read(), place, location.path) for name, (location, place) in _locations(path).items()]
    utterances: dict[str, Utterance] = {}
    extractors = {file: extractor_of(file) for file in {row[3] for row in rows}}
    for name, values, place, file in rows:
        if values.size != rows[0][1].size or values.size not in values.shape or not values.size:
            raise InputError(f"{place}: {name} is {list(values.shape)}, not a vector of {rows[0][1].shape[-1]} values")
        with np.errstate(over="ignore"):
            vector = values.astype(np.float32).ravel()
        if not np.isfinite(vector).all():
            raise InputError(f"{place}: {name} holds NaN or infinite values")
        if name in utterances:
            raise InputError(f"{place}: the id {name!r} occurs twice")
        utterances[name] = Utterance(name, Embedding(vector, extractors[file]), origin=place)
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
