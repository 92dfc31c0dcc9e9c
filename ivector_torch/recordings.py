"""From files and tensors to features, with a cause for each recording that gives none."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ivector_torch.errors import InputError, UnusableAudio, first_few
from ivector_torch.frames import Frames
from ivector_torch.frontend import BaseFrontend, KaldiFrontend, resample
from ivector_torch.io.audio import RATES, Clip, read_audio, to_mono
from ivector_torch.io.sources import StoredFeatures
from ivector_torch.memory import send
from ivector_torch.parallel import read_ahead

T = TypeVar("T")
Audio = str | os.PathLike[str] | Clip | Tensor | np.ndarray
Recordings = Audio | Sequence[Audio]
FramesByOptions = dict[Any, Frames]  # for each front end, under its options

MIN_FRAMES = 10
BATCH_SECONDS = 1200
BATCH_UTTERANCES = 256
_MAX_CHANNELS = 64


class Recording(NamedTuple):
    name: str
    samples: Tensor  # mono; int16, or floats with full scale at 1
    rate: int

    def at_rate(self, rate: int, like: Tensor) -> Tensor:
        if rate == self.rate:
            return self.samples
        scale = 1 if self.samples.is_floating_point() else 2**-15
        return resample(send(self.samples, like.device).to(like) * scale, self.rate, rate)


class Statics(NamedTuple):
    name: str
    values: Tensor  # [frames, dimensions], as stored
    speech: Tensor | None


Loaded = Recording | Statics | str  # the text says why there is neither


class Features(NamedTuple):
    frames: FramesByOptions  # of the usable recordings
    problems: dict[int, str]  # why each of the others is unusable, by position


def load(
    audio: Audio, name: str = "audio", sample_rate: int | None = None, channel: int | None = None
) -> Recording | str:
    """The recording, or why it is unusable. A tensor is [samples] or [channels, samples], of floats or integers."""
    try:
        if isinstance(audio, Tensor | np.ndarray):
            recording = Recording(name, _mono_samples(audio, name, channel), int(sample_rate or 0))
            if recording.rate not in RATES:
                raise InputError(f"{name}: samples need sample_rate=, from {RATES[0]} to {RATES[-1]} Hz")
        else:
            clip = audio if isinstance(audio, Clip) else Clip(os.fspath(audio), channel=channel)
            recording = Recording(clip.path, *read_audio(clip))
    except UnusableAudio as problem:
        return str(problem)
    samples, seconds = recording.samples.detach(), len(recording.samples) / recording.rate
    if seconds < 0.1:
        return f"{recording.name}: too short: {len(samples)} samples ({math.floor(1000 * seconds)} ms)"
    if not any((part != samples[0]).any() for part in (samples[::97], samples)):  # the first test nearly always ends it
        return f"{recording.name}: silent: every sample is the same"
    return recording


def _mono_samples(audio: Tensor | np.ndarray, name: str, channel: int | None) -> Tensor:
    samples = torch.atleast_2d(audio if isinstance(audio, Tensor) else torch.from_numpy(audio.copy()))
    if samples.dim() != 2 or len(samples) > _MAX_CHANNELS:
        raise InputError(f"{name}: expected [samples] or [channels, samples], not {list(samples.shape)}")
    if not samples.is_floating_point() and samples.dtype != torch.int16:
        limits = torch.iinfo(samples.dtype)
        samples = (samples.float() - (limits.max + limits.min + 1) / 2) / ((limits.max - limits.min + 1) / 2)
    return to_mono(samples, channel, name)


def load_statics(stored: StoredFeatures) -> Statics | str:
    name, values = f"{stored.features.path}:{stored.features.offset}", stored.features.read()
    speech = stored.speech.read() if stored.speech else None
    if not values.size or not np.isfinite(values).all():
        return f"{name}: holds no frames, or NaN or infinite values"
    if values.ndim != 2:
        raise InputError(f"{name}: is a vector, not a matrix of features")
    if speech is not None and speech.shape != values.shape[:1]:
        raise InputError(f"{name}: has {len(values)} frames, but vad.scp gives {list(speech.shape)} decisions")
    return Statics(name, torch.from_numpy(values).float(), None if speech is None else torch.from_numpy(speech > 0))


def in_batches(items: Iterable[T], seconds_of: Callable[[T], float]) -> Iterator[list[T]]:
    """Consecutive runs that are small enough to process at once. There is always one, if an empty one."""
    batch: list[T] = []
    seconds = 0.0
    for item in items:
        if len(batch) >= BATCH_UTTERANCES or seconds >= BATCH_SECONDS:
            yield batch
            batch, seconds = [], 0.0
        batch.append(item)
        seconds += seconds_of(item)
    yield batch


def compute_features(loaded: Sequence[Loaded], frontends: Sequence[BaseFrontend]) -> Features:
    """The front ends share one sample rate. Equal ones run once."""
    problems = {i: one for i, one in enumerate(loaded) if isinstance(one, str)}
    good = {i: one for i, one in enumerate(loaded) if not isinstance(one, str)}
    distinct, first = {frontend.options: frontend for frontend in frontends}, frontends[0]
    if statics := [one for one in good.values() if isinstance(one, Statics)]:
        if not isinstance(first, KaldiFrontend):
            raise InputError("this model computes its own features from audio, so it cannot read feats.scp")
        frames = {first.options: first.from_statics([one.values for one in statics], [one.speech for one in statics])}
    else:
        waveforms = [
            one.at_rate(first.sample_rate, first.placement) for one in good.values() if isinstance(one, Recording)
        ]
        frames = {options: frontend(waveforms) for options, frontend in distinct.items()}
    usable = torch.stack([found.lengths for found in frames.values()]).amin(0) >= MIN_FRAMES
    for (position, one), enough in zip(good.items(), usable.tolist(), strict=True):
        if not enough:
            problems[position] = f"{one.name}: too little speech: fewer than {MIN_FRAMES} frames"
    if not usable.all():
        frames = {options: found[usable] for options, found in frames.items()}
    return Features(frames, dict(sorted(problems.items())))


def features_in_batches(
    audio: Recordings, frontends: Sequence[BaseFrontend], sample_rate: int | None, channel: int | None
) -> Iterator[FramesByOptions]:
    """Files are decoded while the last batch is in use. An unusable recording is an error."""
    listed = as_list(audio)

    def read(position: int) -> Recording | str:
        return load(listed[position], f"audio {position}", sample_rate, channel)

    # Tensors need this thread's gradient mode.
    in_thread = len(listed) < 8 or any(isinstance(one, Tensor) for one in listed)
    positions = range(len(listed))
    loaded = map(read, positions) if in_thread else read_ahead(read, positions, 64)
    for batch in in_batches(loaded, lambda one: 0 if isinstance(one, str) else len(one.samples) / one.rate):
        frames, problems = compute_features(batch, frontends)
        if problems:
            raise UnusableAudio(first_few(list(problems.values()), "\n"))
        warn_if_narrow((one.rate for one in batch if isinstance(one, Recording)), frontends[0].sample_rate)
        yield frames


def as_list(audio: Recordings) -> list[Audio]:
    if isinstance(audio, Tensor | np.ndarray):
        if audio.ndim > 1 and audio.shape[-1] <= 8 < audio.shape[-2]:
            raise InputError(f"audio of shape {list(audio.shape)} looks like [samples, channels]: put the samples last")
        return [audio] if audio.ndim <= 1 else list(audio)
    return [audio] if isinstance(audio, str | os.PathLike | Clip) else list(audio)


def warn_if_narrow(rates: Iterable[int], model_rate: int) -> None:
    if (lowest := min(rates, default=model_rate)) < model_rate:
        warnings.warn(
            f"audio at {lowest} Hz meets a {model_rate} Hz model: its band above {lowest // 2} Hz is empty, so "
            f"the scores will be poor. Train with frontend.sample_rate={lowest}",
            stacklevel=3,
        )
