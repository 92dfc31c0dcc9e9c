"""Utterances, and Kaldi's lists of them: wav.scp with its pipes, segments, feats.scp and files of embeddings."""

import math
import os
import re
import shlex
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ivector_torch.core.errors import ChannelsDiffer, InputError, UnusableAudio, first_few
from ivector_torch.io.audio.clips import Clip
from ivector_torch.io.audio.read import read_blocks, read_header
from ivector_torch.io.kaldi import Location, read_archive
from ivector_torch.io.lists.columns import COLUMN_NAMES, read_channels, read_spans, require_start_and_end
from ivector_torch.io.lists.table import Form, Row, Table, read_table
from ivector_torch.io.lists.vectors import extractor_of, own_archive

MAX_NPZ_BYTES = 2**34
_COLUMN_NAMES = {*COLUMN_NAMES, "recording", "recordingid", "segment", "segmentid"}
_ALLOW_COMMANDS = "If you trust the file, set data.allow_commands=true"
_WIDE_BAND = 16000  # resampling to this rate or above keeps all that a model reads

# The options that are understood: with None an option takes no value, and otherwise one that matches the pattern.
_ANY, _COUNT, _RATE = ".*", r"[1-9]\d*", r"\d+(\.\d+)?k?"
_LOSSLESS = "wav|flac|sph|aiff?"
_WITH_HEADER = f"{_LOSSLESS}|au|ogg|vorbis|opus|mp3|aac|m4a|mp4|mov|webm|matroska"
_Options = dict[str, str | None]
_SPH2PIPE: _Options = {"-p": None, "-f": "wav|rif|sph|aif|mac|au", "-c": _COUNT, "-t": _ANY}
_FLAC: _Options = dict.fromkeys(("-c", "-d", "-s", "-f", "--stdout", "--decode", "--silent", "--totally-silent"))
_SOX: _Options = dict.fromkeys(("-G", "-D", "-R", "-q", "-V", "-V0", "-V1", "-V2", "--no-dither"))
_SOX_INPUT = _SOX | {"-t": _WITH_HEADER}
_SOX_OUTPUT = _SOX | {"-t": _LOSSLESS, "-r": _RATE, "-b": "16|24|32", "-e": "signed(-integer)?|float(ing-point)?"}
_SOX_OUTPUT |= {"-c": _COUNT}
_SOX_EFFECTS: _Options = {"remix": _COUNT, "channels": _COUNT, "rate": _RATE}
_SOX_LONG_NAMES = {"--type": "-t", "--rate": "-r", "--bits": "-b", "--encoding": "-e", "--channels": "-c"}
_FFMPEG: _Options = dict.fromkeys(("-nostdin", "-y", "-vn", "-hide_banner", "-nostats"))
_FFMPEG |= {"-v": _ANY, "-loglevel": _ANY, "-threads": _ANY}
_FFMPEG_INPUT = _FFMPEG | {"-f": _WITH_HEADER}
_FFMPEG_OUTPUT = _FFMPEG | {"-f": _LOSSLESS, "-ar": _RATE, "-ac": _COUNT, "-map_channel": r"0\.0\.\d+"}
_FFMPEG_OUTPUT |= dict.fromkeys(("-acodec", "-c:a", "-codec:a"), "pcm_(s16|s24|s32|f32)[lb]e|flac")
_FFMPEG_OUTPUT |= {"-ab": _ANY, "-b:a": _ANY}  # lossless codecs ignore a bit rate
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1")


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


def locate(entry: str, folder: Path, place: str, must_exist: bool = True) -> str:
    """A relative path counts from the working directory, as in Kaldi, or from the list's own folder."""
    existing = [path for path in dict.fromkeys([entry, os.path.join(folder, entry)]) if os.path.isfile(path)]
    if not (existing or must_exist):
        return os.path.abspath(os.path.join(folder, entry))
    if not existing:
        raise InputError(f"{place}: no such file: {entry}")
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
    rate: float = math.inf  # the lowest that it resamples to
    channels: float = math.inf  # the fewest that it mixes down to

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
    if re.search(r"[$`*?~\\]", command):
        return None
    try:
        lexer = shlex.shlex(command.removesuffix("|"), posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        words_by_stage: list[list[str]] = [[]]
        for word in lexer:
            if word == "|":
                words_by_stage.append([])
            elif re.fullmatch(r"[();<>|&]+", word):
                return None
            else:
                words_by_stage[-1].append(word)
        stages = [_PROGRAMS[os.path.basename(program)](words) for program, *words in words_by_stage]
    except (ValueError, KeyError):  # the parsers' answers to anything that might do more than convert
        return None
    first, *later = (stage.clip for stage in stages)
    if first.path in _STANDARD_STREAMS or any(clip not in map(Clip, _STANDARD_STREAMS) for clip in later):
        return None
    return Conversion(first, min(stage.rate for stage in stages), min(stage.channels for stage in stages))


def _parse(words: list[str], known: _Options, until_operand: bool = False) -> tuple[dict[str, str], list[str]]:
    """The options, and the other words. With `until_operand`, options end at the first of those."""
    options, rest, remaining = dict[str, str](), list[str](), iter(words)
    for word in remaining:
        if word not in known and (word == "-" or not word.startswith("-")):
            rest += [word, *remaining] if until_operand else [word]
            continue
        pattern = known[word]
        (value,) = [""] if pattern is None else islice(remaining, 1)
        if word in options or not re.fullmatch(pattern or "", value):
            raise ValueError(word)
        options[word] = value
    return options, rest


def _lowest(options: dict[str, str], names: Collection[str]) -> float:
    """Of rates such as 8000 or 16k, or of counts."""
    return min((float(options[name].replace("k", "e3")) for name in names if name in options), default=math.inf)


def _channel(number_from_one: str | None) -> int | None:
    return None if number_from_one is None else int(number_from_one) - 1


def _cat(words: list[str]) -> Conversion:
    (path,) = words
    return Conversion(Clip(path))


def _sph2pipe(words: list[str]) -> Conversion:
    options, (path,) = _parse(words, _SPH2PIPE)
    start, end = options.get("-t", ":").split(":")
    clip = Clip(path, float(start or 0), float(end) if end else None, _channel(options.get("-c")))
    if not 0 <= clip.start < (1e9 if clip.end is None else clip.end) <= 1e9:
        raise ValueError(words)
    return Conversion(clip)


def _flac(words: list[str]) -> Conversion:
    letters = [[f"-{letter}" for letter in word[1:]] if re.fullmatch(r"-\w+", word) else [word] for word in words]
    _, (path,) = _parse([word for group in letters for word in group], _FLAC)
    return Conversion(Clip(path))


def _sox(words: list[str]) -> Conversion:
    """sox [options] input [options] - [effects]"""
    _, (path, *words) = _parse([_SOX_LONG_NAMES.get(word, word) for word in words], _SOX_INPUT, until_operand=True)
    options, (output, *words) = _parse(words, _SOX_OUTPUT, until_operand=True)
    effects, others = _parse(words, _SOX_EFFECTS)
    mixed_first = {"channels", "remix"} <= effects.keys() and words.index("channels") < words.index("remix")
    # Without a type, sox encodes its output as the input was, which for MP3 loses sound again.
    if output != "-" or others or mixed_first or not ("-t" in options or re.search(rf"\.({_LOSSLESS})$", path)):
        raise ValueError(words)
    settings, clip = options | effects, Clip(path, channel=_channel(effects.get("remix")))
    return Conversion(clip, _lowest(settings, ("-r", "rate")), _lowest(settings, ("-c", "channels")))


def _ffmpeg(words: list[str]) -> Conversion:
    """ffmpeg [options] -i input [options] -"""
    position = words.index("-i")
    _, before = _parse(words[:position], _FFMPEG_INPUT)
    options, (path, output) = _parse(words[position + 1 :], _FFMPEG_OUTPUT)
    if before or output not in _STANDARD_STREAMS or "-f" not in options:
        raise ValueError(words)
    channel = int(options["-map_channel"].removeprefix("0.0.")) if "-map_channel" in options else None
    return Conversion(Clip(path, channel=channel), _lowest(options, ["-ar"]), _lowest(options, ["-ac"]))


_PROGRAMS = {"cat": _cat, "sph2pipe": _sph2pipe, "flac": _flac, "sox": _sox, "ffmpeg": _ffmpeg}
