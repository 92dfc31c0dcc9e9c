"""From files and tensors to features, with a cause for each recording that gives none."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivector_torch.errors import InputError, UnusableAudio
from ivector_torch.frames import Frames
from ivector_torch.frontend import Frontend, FrontendOptions, resample
from ivector_torch.io.audio import RATES, Clip, read_audio, to_mono
from ivector_torch.memory import send

Audio = str | os.PathLike[str] | Clip | Tensor | np.ndarray
MIN_FRAMES = 10
BATCH_SECONDS = 1200
BATCH_UTTERANCES = 256
_MAX_CHANNELS = 64


class Recording(NamedTuple):
    name: str
    samples: Tensor  # mono
    rate: int


class Features(NamedTuple):
    frames: dict[FrontendOptions, Frames]  # of the usable recordings, for each front end
    problems: dict[int, str]  # why each of the others is unusable, by position


def load(
    audio: Audio, name: str = "audio", sample_rate: int | None = None, channel: int | None = None
) -> Recording | str:
    """The recording, or why it is unusable. A tensor is [samples] or [channels, samples], of floats or integers."""
    try:
        if not isinstance(audio, Tensor | np.ndarray):
            clip = audio if isinstance(audio, Clip) else Clip(os.fspath(audio), channel=channel)
            return Recording(clip.path, *read_audio(clip))
        if sample_rate is None or int(sample_rate) not in RATES:
            raise InputError(f"{name}: samples need sample_rate=, from {RATES[0]} to {RATES[-1]} Hz")
        samples = torch.atleast_2d(audio if isinstance(audio, Tensor) else torch.from_numpy(audio.copy()))
        if samples.dim() != 2 or len(samples) > _MAX_CHANNELS:
            raise InputError(f"{name}: expected [samples] or [channels, samples], not {list(samples.shape)}")
        return Recording(name, to_mono(samples, channel, name), int(sample_rate))
    except UnusableAudio as problem:
        return str(problem)


def in_batches(recordings: Iterable[Recording | str]) -> Iterator[list[Recording | str]]:
    """Consecutive runs that are small enough to process at once."""
    batch: list[Recording | str] = []
    seconds = 0.0
    for recording in recordings:
        batch.append(recording)
        seconds += 0 if isinstance(recording, str) else len(recording.samples) / recording.rate
        if batch_is_full(len(batch), seconds):
            yield batch
            batch, seconds = [], 0.0
    if batch:
        yield batch


def batch_is_full(utterances: int, seconds: float) -> bool:
    return utterances >= BATCH_UTTERANCES or seconds >= BATCH_SECONDS


def compute_features(recordings: Sequence[Recording | str], frontends: Sequence[Frontend]) -> Features:
    """The front ends share one sample rate. Equal ones run once."""
    rate, placement = frontends[0].sample_rate, frontends[0].placement
    problems = {i: recording for i, recording in enumerate(recordings) if isinstance(recording, str)}
    decoded = {i: recording for i, recording in enumerate(recordings) if not isinstance(recording, str)}
    waveforms = [
        r.samples if r.rate == rate else resample(send(r.samples, placement.device).to(placement), r.rate, rate)
        for r in decoded.values()
    ]
    frames = {options: frontend(waveforms) for options, frontend in {f.options: f for f in frontends}.items()}
    usable = torch.stack([found.lengths for found in frames.values()]).amin(0) >= MIN_FRAMES
    for (position, recording), good in zip(decoded.items(), usable.tolist(), strict=True):
        if not good:
            problems[position] = f"{recording.name}: {_why_no_speech(recording)}"
    if not usable.all():
        frames = {options: found[usable] for options, found in frames.items()}
    return Features(frames, dict(sorted(problems.items())))


def _why_no_speech(recording: Recording) -> str:
    samples, seconds = recording.samples, len(recording.samples) / recording.rate
    if seconds < 0.2:
        return f"too short: {len(samples)} samples ({math.floor(1000 * seconds)} ms)"
    if samples.min() == samples.max():
        return "silent: every sample is the same"
    return f"too little speech: fewer than {MIN_FRAMES} frames"


def warn_if_narrow(rates: Iterable[int], model_rate: int) -> None:
    if (lowest := min(rates, default=model_rate)) < model_rate:
        warnings.warn(
            f"audio at {lowest} Hz meets a {model_rate} Hz model: its band above {lowest // 2} Hz is empty, so "
            f"the scores will be poor. Train with frontend.sample_rate={lowest}",
            stacklevel=3,
        )
