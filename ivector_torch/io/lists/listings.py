"""Utterances, and Kaldi's lists of them: wav.scp with its pipes, segments, feats.scp and files of embeddings."""

import math
import os
import re
import shlex
import zipfile
import zlib
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from ivector_torch.core.errors import ChannelsDiffer, InputError, UnusableAudio, first_few
from ivector_torch.io.audio.clips import Clip, read_blocks, read_header
from ivector_torch.io.kaldi import Location, read_archive
from ivector_torch.io.lists.columns import COLUMN_NAMES, as_spans, read_channels, read_seconds
from ivector_torch.io.lists.table import Form, Row, Table, read_table
from ivector_torch.io.lists.vectors import extractor_of, own_archive

MAX_NPZ_BYTES = 2**34
_COLUMN_NAMES = {*COLUMN_NAMES, "recording", "recordingid", "segment", "segmentid"}
_ALLOW_COMMANDS = "If you trust the file, set data.allow_commands=true"
_WIDE_BAND = 16000  # resampling to this rate or above keeps all that a model reads

# The commands that only convert, as patterns of their words. Any other option may change the sound.
_INPUT, _COUNT, _RATE = r"(?P<path>-|[^-\s]\S*)", r"[1-9]\d*", r"\d+(\.\d+)?k?"
_LOSSLESS = "wav|flac|sph|aiff?"
_WITH_HEADER = f"{_LOSSLESS}|au|ogg|vorbis|opus|mp3|aac|m4a|mp4|mov|webm|matroska"
_SPH2PIPE = rf" -p| -f (wav|rif|sph|aif|mac|au)| -c {_COUNT}| -t [\d.]*:[\d.]*"
_FLAC = " -[cdsf]+| --(stdout|decode|silent|totally-silent)"
_SOX = " -[GDRq]| -V[012]?| --no-dither"
_SOX_OUTPUT = f"{_SOX}| (-t|--type) ({_LOSSLESS})| (-r|--rate) {_RATE}| (-c|--channels) {_COUNT}"
_SOX_OUTPUT += "| (-b|--bits) (16|24|32)| (-e|--encoding) (signed(-integer)?|float(ing-point)?)"
# Without a type, sox encodes its output as the input was, which for MP3 loses sound again.
_STAYS_LOSSLESS = r"((?=.* (-t|--type) )|(?<=\.(wav|sph|aif))|(?<=\.(flac|aiff)))"
_SOX_EFFECTS = f"( rate {_RATE})*( remix {_COUNT})?( rate {_RATE}| channels {_COUNT})*"
_FFMPEG = r" -(nostdin|y|vn|hide_banner|nostats)| -(v|loglevel|threads) \S+"
_FFMPEG_OUTPUT = rf"{_FFMPEG}| -f ({_LOSSLESS})| -ar {_RATE}| -ac {_COUNT}"
_FFMPEG_OUTPUT += r"| -map_channel 0\.0\.\d+| -(acodec|c:a|codec:a) (pcm_(s16|s24|s32|f32)[lb]e|flac)"
_FFMPEG_OUTPUT += r"| -(ab|b:a) \S+"  # lossless codecs ignore a bit rate
_CONVERSIONS = (
    f"cat {_INPUT}",
    f"sph2pipe({_SPH2PIPE})* {_INPUT}({_SPH2PIPE})*",
    f"flac({_FLAC})* {_INPUT}({_FLAC})*",
    f"sox({_SOX}| (-t|--type) ({_WITH_HEADER}))* {_INPUT}{_STAYS_LOSSLESS}({_SOX_OUTPUT})* -{_SOX_EFFECTS}",
    f"ffmpeg({_FFMPEG}| -f ({_WITH_HEADER}))* -i {_INPUT}({_FFMPEG_OUTPUT})* (-|pipe:1?)",
)
_STANDARD_INPUT = ("-", "pipe:", "pipe:0")


class StoredFeatures(NamedTuple):
    features: Location
    speech: Location | None = None  # from vad.scp


@dataclass(frozen=True, repr=False, eq=False)
class Embedding:
    values: np.ndarray
    extractor: str | None = None  # its digest, if `extract` wrote the vector

    def __repr__(self) -> str:
        return f"Embedding({zlib.crc32(self.values.tobytes())})"  # caches are keyed by repr


Source = Clip | StoredFeatures | Embedding
KINDS = {Clip: "audio", StoredFeatures: "features", Embedding: "embeddings"}
GENDERS = {"m": "m", "male": "m", "male_masculine": "m", "f": "f", "female": "f", "female_feminine": "f"}


class Utterance(NamedTuple):
    id: str
    source: Source
    speaker: str | None = None
    gender: str | None = None
    origin: str = ""  # the file and line that list it
    recording: str = ""  # the id of the recording that it is a segment of, if it has one

    def on_channel(self, channel: int | None) -> "Utterance":
        return self._replace(source=self.source.on_channel(channel)) if isinstance(self.source, Clip) else self


def locate(entry: str, folder: Path, place: str, must_exist: bool = True) -> str:
    """A relative path counts from the working directory, as in Kaldi, or from the list's own folder."""
    existing = [path for path in dict.fromkeys([entry, os.path.join(folder, entry)]) if os.path.isfile(path)]
    if not (existing or must_exist):
        return os.path.abspath(os.path.join(folder, entry))
    if not existing:
        raise InputError(f"{place}: no such file: {entry or 'the path is empty'}")
    if len(existing) == 2 and not os.path.samefile(*existing):
        raise InputError(f"{place}: {entry} exists both in the working directory and in {folder}; give the full path")
    return os.path.abspath(existing[0])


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
    if (conversion := plain_conversion(entry)) is None:
        raise InputError(f"{place}: {entry!r} is a shell command that may change the sound. {_ALLOW_COMMANDS}")
    clip = conversion.clip._replace(path=locate(conversion.clip.path, folder, place, must_exist))
    if os.path.isfile(clip.path) and (change := conversion.change_to(clip)):
        raise InputError(f"{place}: {entry!r} is a shell command that {change}. {_ALLOW_COMMANDS}")
    return clip


def _segments(path: Path, recordings: dict[str, Utterance]) -> list[Utterance]:
    table = read_keyed(path, "utterance recording start end [channel]")
    spans = as_spans(table, read_seconds(table, 2, "start"), read_seconds(table, 3, "end"))
    channels, utterances = read_channels(table, 4 if len(table.columns) > 4 else None), []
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
        clip = whole._replace(start=whole.start + start, end=min(ends, default=None)).on_channel(channel)
        utterances.append(Utterance(name, clip, origin=table.place(row), recording=recording))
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


class Conversion(NamedTuple):
    clip: Clip
    rate: float  # the lowest that it resamples to
    channels: float  # the fewest that it mixes down to

    def change_to(self, clip: Clip) -> str | None:
        """What resampling or mixing would do to the sound of this file, if anything."""
        try:
            if self.rate < _WIDE_BAND and self.rate < (rate := read_header(clip).rate):
                return f"narrows {rate} Hz audio to {self.rate:g} Hz"
            if clip.channel is None and self.channels < math.inf and read_header(clip).channels > self.channels:
                next(read_blocks(clip, 1))  # channels that are the same are read as one, and others are refused
        except ChannelsDiffer:
            return "mixes channels that differ"
        except UnusableAudio:  # it is named when the audio is surveyed
            pass
        return None


def plain_conversion(command: str) -> Conversion | None:
    """What a command such as `sph2pipe -f wav -c 2 a.sph |` does, or None if only running it can tell."""
    lexer = shlex.shlex(command.removesuffix("|"), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
        if re.search(r"[$`*?~\\]", command) or any(word != "|" and re.fullmatch(r"[();<>|&]+", word) for word in words):
            return None
        stages = [_stage(*group) for is_pipe, group in groupby(words, "|".__eq__) if not is_pipe]
        first, *later = (stage.clip for stage in stages)
    except ValueError:
        return None
    if first.path in _STANDARD_INPUT or any(clip not in map(Clip, _STANDARD_INPUT) for clip in later):
        return None
    return Conversion(first, min(stage.rate for stage in stages), min(stage.channels for stage in stages))


def _stage(executable: str, *words: str) -> Conversion:
    """One program of a pipe. It raises ValueError if that might do more than convert."""
    line = " ".join([program := os.path.basename(executable), *(quote(word, safe="/:") for word in words)])
    (match,) = filter(None, (re.fullmatch(pattern, line) for pattern in _CONVERSIONS))

    def values(*options: str) -> list[str]:
        return [value for option, value in pairwise(words) if f"{program} {option}" in options]

    first, last = [":", *values("sph2pipe -t")][-1].split(":")
    start, end = float(first or 0), float(last) if last else None
    if end is not None and end <= start:
        raise ValueError(line)
    chosen = [None, *(int(number) - 1 for number in values("sph2pipe -c", "sox remix"))]
    chosen += [int(stream.removeprefix("0.0.")) for stream in values("ffmpeg -map_channel")]
    rates = [float(rate.replace("k", "e3")) for rate in values("sox -r", "sox --rate", "sox rate", "ffmpeg -ar")]
    counts = map(float, values("sox -c", "sox --channels", "sox channels", "ffmpeg -ac"))
    clip = Clip(unquote(match["path"]), start, end, chosen[-1])
    return Conversion(clip, min(rates, default=math.inf), min(counts, default=math.inf))
