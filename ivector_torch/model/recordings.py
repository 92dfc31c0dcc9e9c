"""From files, bytes and tensors to mono recordings, with a cause for each one that is unusable."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.core.memory import send_all
from ivector_torch.frontend.filters import remove_offset, resample_all
from ivector_torch.io.audio.channels import to_mono, to_parties
from ivector_torch.io.audio.clips import RATES, Clip, own_channels, read_audio, read_blocks, read_encoded, read_header

if TYPE_CHECKING:  # the list readers import Arrow, which is slow
    from ivector_torch.io.lists.corpus import StoredFeatures

Audio = str | os.PathLike[str] | Clip | bytes | BinaryIO | Tensor | np.ndarray
Recordings = Audio | Sequence[Audio]

PIECE_SECONDS = 600  # a longer recording is analysed in pieces, so that memory does not grow with its length
_SHORT_FILE_BYTES = 2**20  # no codec fits much more than a piece into this, so the header need not be read first
_MAX_CHANNELS = 64


class Recording(NamedTuple):
    name: str
    samples: Tensor  # mono; int16, or floats with full scale at 1
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at_rate(self, rate: int, like: Tensor) -> Tensor:
        return all_at_rate([self], rate, like)[0]


def all_at_rate(recordings: Sequence[Recording], rate: int, like: Tensor) -> list[Tensor]:
    """The samples as a front end takes them: at its rate, and without an offset."""
    waveforms = [remove_offset(recording.samples, recording.rate) for recording in recordings]
    for other in sorted({recording.rate for recording in recordings} - {rate}):
        rows = [row for row, recording in enumerate(recordings) if recording.rate == other]
        for row, samples in zip(rows, resample_all([waveforms[row] for row in rows], other, rate, like), strict=True):
            waveforms[row] = samples
    return waveforms


class LongRecording(NamedTuple):
    name: str
    seconds: float
    rate: int
    blocks: Callable[[int], Iterator[Tensor]]  # the samples in blocks of so many seconds; it can be called again

    def pieces(self) -> Iterator[Recording]:
        """Of about equal length. All but the last are whole seconds long."""
        seconds = math.ceil(self.seconds / math.ceil(self.seconds / (PIECE_SECONDS / 2)))
        return (Recording(self.name, samples, self.rate) for samples in self.blocks(seconds))


class StaticFeatures(NamedTuple):
    name: str
    values: Tensor  # [frames, dimensions], as stored
    speech: Tensor | None

    @property
    def seconds(self) -> float:
        """For planning batches, at the usual 10 ms a frame."""
        return len(self.values) / 100


Loaded = Recording | LongRecording | StaticFeatures | UnusableAudio


def load(
    audio: Audio | Recording, name: str = "audio", sample_rate: int | None = None, channel: int | None = None
) -> Recording | LongRecording | UnusableAudio:
    """The recording, or why it is unusable. A tensor is [samples] or [channels, samples], of floats or integers."""
    try:
        recording = decode(audio, name, sample_rate, channel)
    except UnusableAudio as problem:
        return problem.with_traceback(None)  # or it would keep the samples alive
    if isinstance(recording, LongRecording):
        return recording
    name, samples, rate = recording
    if recording.seconds < 0.1:
        return UnusableAudio(f"{name}: too short: {len(samples)} samples ({math.floor(1000 * recording.seconds)} ms)")
    if not any((part != samples[0]).any() for part in (samples[::97], samples)):  # the first test nearly always ends it
        return UnusableAudio(f"{name}: silent: every sample is the same")
    if recording.seconds > PIECE_SECONDS:
        return LongRecording(name, recording.seconds, rate, lambda seconds: iter(samples.split(seconds * rate)))
    return recording


def decode(
    audio: Audio | Recording, name: str, sample_rate: int | None, channel: int | None
) -> Recording | LongRecording:
    if isinstance(audio, Recording):
        return audio
    if not isinstance(audio, str | os.PathLike | Clip):
        samples, rate = _in_memory(audio, name, sample_rate)
        return Recording(name, to_mono(samples, rate, channel, name), rate)
    clip = as_clip(audio, channel)
    is_small = not clip.is_command and os.path.isfile(clip.path) and os.path.getsize(clip.path) < _SHORT_FILE_BYTES
    is_short = is_small or (clip.end is not None and clip.end - clip.start <= PIECE_SECONDS)
    if not is_short and (header := read_header(clip)).seconds > PIECE_SECONDS:
        return LongRecording(clip.name, header.seconds, header.rate, lambda seconds: read_blocks(clip, seconds))
    return Recording(clip.name, *read_audio(clip))


def speech_channels(
    audio: Audio, name: str = "audio", sample_rate: int | None = None, channel: int | None = None
) -> list[Recording | LongRecording]:
    """A recording for each channel with its own speech, in which the others' is muted; or for the chosen channel."""
    sides: Sequence[Audio | Recording] = [audio]
    if isinstance(audio, str | os.PathLike | Clip):
        if (clip := as_clip(audio, channel)).channel is None:
            sides = [clip._replace(channel=side, without_crosstalk=True) for side in own_channels(clip)]
    elif channel is None:
        samples, rate = _in_memory(audio, name, sample_rate)
        sides = [Recording(name, side, rate) for side in to_parties(samples, rate, name)]
    loaded = [load(side, name, sample_rate, channel) for side in sides]
    if not (usable := [side for side in loaded if not isinstance(side, UnusableAudio)]):
        raise cast(UnusableAudio, loaded[0])
    return usable


def as_clip(audio: str | os.PathLike[str] | Clip, channel: int | None) -> Clip:
    """`channel` applies unless the clip names its own."""
    clip = audio if isinstance(audio, Clip) else Clip(os.fspath(audio))
    return clip._replace(path=os.fspath(clip.path)).on_channel(channel)


def _in_memory(audio: Any, name: str, sample_rate: int | None) -> tuple[Tensor, int]:
    """[channels, samples] as floats or int16, and their rate: of samples, or of a file's content."""
    if is_single(audio):
        return read_encoded(audio, name)
    if not isinstance(audio, Tensor | np.ndarray):
        raise InputError(f"{name}: expected a path, a Clip, bytes, a file object or samples, not {type(audio)}")
    if isinstance(sample_rate, Sequence) or len(getattr(sample_rate, "shape", ())):
        raise InputError("sample_rate must be one number. Give a padded batch its lengths as lengths=")
    if (rate := int(sample_rate or 0)) not in RATES:
        raise InputError(f"{name}: samples need sample_rate=, from {RATES[0]} to {RATES[-1]} Hz")
    samples = torch.atleast_2d(audio if isinstance(audio, Tensor) else torch.from_numpy(audio.copy()))
    if samples.dim() != 2 or len(samples) > _MAX_CHANNELS:
        raise InputError(f"{name}: expected [samples] or [channels, samples], not {list(samples.shape)}")
    if not samples.is_floating_point() and samples.dtype != torch.int16:
        limits = torch.iinfo(samples.dtype)
        samples = (samples.float() - (limits.max + limits.min + 1) / 2) / ((limits.max - limits.min + 1) / 2)
    return samples, rate


def load_features(stored: "StoredFeatures") -> StaticFeatures | UnusableAudio:
    name, values = f"{stored.features.path}:{stored.features.offset}", stored.features.read()
    speech = stored.speech.read() if stored.speech else None
    if not values.size or not np.isfinite(values).all():
        return UnusableAudio(f"{name}: holds no frames, or NaN or infinite values")
    if values.ndim != 2:
        raise InputError(f"{name}: is a vector, not a matrix of features")
    if speech is not None and speech.shape != values.shape[:1]:
        raise InputError(f"{name}: has {len(values)} frames, but vad.scp gives {list(speech.shape)} decisions")
    decisions = None if speech is None else torch.from_numpy(speech > 0)
    return StaticFeatures(name, torch.from_numpy(values).float(), decisions)


def on_the_host(recordings: Sequence[Audio]) -> list[Audio]:
    """Samples are checked one recording at a time. Those on a GPU come over in one copy, so that no check waits."""
    away = {row: audio for row, audio in enumerate(recordings) if isinstance(audio, Tensor) and audio.is_cuda}
    copies = send_all([audio.flatten() for audio in away.values()], torch.device("cpu"))
    here = {row: copy.view(audio.shape) for (row, audio), copy in zip(away.items(), copies, strict=True)}
    return [here.get(row, audio) for row, audio in enumerate(recordings)]


def is_single(audio: object) -> bool:
    """Whether this is one file, in any of its forms, though it may be iterable."""
    return isinstance(audio, str | os.PathLike | Clip | bytes | bytearray | memoryview) or hasattr(audio, "read")


def as_list(
    audio: Recordings, rows_are_channels: bool = False, lengths: Sequence[int] | Tensor | None = None
) -> list[Audio]:
    """The rows of a matrix are recordings, unless they are channels. `lengths` cuts the padding off each recording."""
    if isinstance(audio, Tensor | np.ndarray):
        if audio.ndim > 1 and audio.shape[-1] <= 8 < audio.shape[-2]:
            raise InputError(f"audio of shape {list(audio.shape)} looks like [samples, channels]: put the samples last")
        listed: list = [audio] if audio.ndim <= 1 + rows_are_channels else list(audio)
    else:
        listed = [audio] if is_single(audio) else list(cast(Sequence[Audio], audio))
    if lengths is None:
        return listed
    counts = torch.as_tensor(lengths).flatten().cpu()
    sizes = torch.tensor([row.shape[-1] if isinstance(row, Tensor | np.ndarray) else -1 for row in listed])
    if counts.is_floating_point() or counts.shape != sizes.shape or (counts > sizes).any() or (counts < 0).any():
        raise InputError(f"lengths must give each of the {len(listed)} waveforms its whole number of real samples")
    return [row[..., :count] for row, count in zip(listed, counts.tolist(), strict=True)]
