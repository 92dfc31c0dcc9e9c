"""Corpora as lists of utterances with their speakers: folders, manifests, Kaldi directories and files of embeddings."""

import json
import math
import os
import re
import shlex
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa

from ivector_torch.core.errors import ChannelsDiffer, InputError, UnusableAudio, first_few, warn
from ivector_torch.core.options import Natural, option_set
from ivector_torch.core.parallel import read_ahead
from ivector_torch.io.audio.clips import Clip, header_if_usable, own_channels, read_blocks, read_header
from ivector_torch.io.audio.encoded import AUDIO_SUFFIXES, is_audio
from ivector_torch.io.kaldi import Location, read_archive
from ivector_torch.io.lists import columns
from ivector_torch.io.lists.columns import COLUMN_NAMES, as_spans, read_channels, read_seconds
from ivector_torch.io.lists.table import MAX_COLUMNS, Form, Row, Table, listed, numbered_lines, read_table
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


def _from_wav_scp(folder: Path, allow_commands: bool, must_exist: bool = True) -> list[Utterance]:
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


def _from_feats_scp(folder: Path) -> list[Utterance]:
    features = _locations(folder / "feats.scp")
    speech = _locations(folder / "vad.scp") if (folder / "vad.scp").exists() else {}
    if speech and (missing := [name for name in features if name not in speech]):
        raise InputError(f"{folder / 'vad.scp'}: no entry for {len(missing):,} utterances: {first_few(missing)}")
    return [
        Utterance(name, StoredFeatures(location, speech[name][0] if speech else None), origin=place)
        for name, (location, place) in features.items()
    ]


def _from_embeddings(path: Path) -> list[Utterance]:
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
    return Corpus(path, utterances)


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
            return _from_embeddings(path)
        if is_audio(path):
            return [Utterance(path.name, Clip(str(path.absolute())))]
        return _from_manifest(path, labels, must_exist)
    if options.use_features or ((path / "feats.scp").exists() and not (path / "wav.scp").exists()):
        return _from_feats_scp(path)
    if (path / "wav.scp").exists():
        return _from_wav_scp(path, options.allow_commands, must_exist)
    if audio := _from_folder(path, labels):
        return audio
    if embeddings := next((path / name for name in _EMBEDDING_FILES if (path / name).exists()), None):
        return _from_embeddings(embeddings)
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
