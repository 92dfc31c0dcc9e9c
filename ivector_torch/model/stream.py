"""The i-vector of the audio so far: of a stream that is still arriving, and Kaldi's online i-vectors of recordings.

The front ends and the speech detector look at a whole recording: its level, its noise floor and its mean. A stream
gives them a window of the latest audio as that recording. When the window is full, the statistics of its older frames
are settled, and it moves on. The vector comes from the settled statistics and those of the window's other frames.

Windows start and end at fixed times, so the result cannot depend on the chunks, or on when the vector is read.
Online i-vectors take shorter windows that overlap less, and those of many recordings share a batch.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import entry_points, fitting
from ivector_torch.core.memory import send
from ivector_torch.frontend.padded import full_scale
from ivector_torch.gmm import Statistics
from ivector_torch.io.audio.clips import RATES
from ivector_torch.model.embedders import Embeddings, IVectorExtractor, only_ivectors
from ivector_torch.model.extraction import analyzer_of, speech_check_of
from ivector_torch.model.recordings import LongRecording, Recording, decode, load
from ivector_torch.model.system import IVectorSystem

# Times are counted in ticks. On the development sets, these lengths give the EER of whole recordings.
_TICKS_PER_SECOND = 4
_WINDOW, _MOVE = 32, 16
_LOOKAHEAD = 4  # A frame is settled only when so much audio has followed it.
_EARLY = 16  # Until then the vector follows every tick, and later every second one, when a tick matters less.

# Online i-vectors change at these ticks. The last ends the first whole window, which then moves on in steps.
_ONLINE_START, _ONLINE_STEP = (2, 6, 12), 6
_KALDI_HOP, _KALDI_FRAME = 10, 25  # in ms, of the features that its acoustic models read, whatever the system's are
_BLOCK_SECONDS = 60

_BATCH_WINDOWS = 64
_FORGETTING_FRAMES = 16  # So many frames in a row share one weight.


class _Window(NamedTuple):
    recording: Recording
    start: float  # In seconds from its first sample. The frames before this are settled already.
    end: float = math.inf  # The frames from here on do not count.
    settles: bool = False  # Whether its frames go on counting after it.
    is_first: bool = False  # Whether it begins another recording, to which nothing settled belongs.


@dataclasses.dataclass(frozen=True)
class _Sums:
    """Of the speech up to K points in time."""

    statistics: list[Statistics]  # K rows for each extractor
    speech: Tensor  # [K, 2]: the seconds of speech, and the sum of their bands

    def __getitem__(self, rows: Tensor | slice) -> "_Sums":
        return _Sums([statistics[rows] for statistics in self.statistics], self.speech[rows])


@entry_points
class Stream:
    """`push` samples as they come, and read `vector` at any time. Memory does not grow with the audio."""

    def __init__(self, system: IVectorSystem, sample_rate: int = 16000, half_life: float | None = None) -> None:
        """After `half_life` seconds of later speech, a frame counts half. None: nothing is forgotten."""
        if sample_rate not in RATES:
            raise InputError(f"sample_rate={sample_rate!r}: must be a whole number from {RATES[0]} to {RATES[-1]} Hz")
        if half_life is not None and not half_life > 0:
            raise InputError(f"half_life={half_life}: must be a positive number of seconds")
        self.sample_rate, self.half_life = int(sample_rate), half_life or math.inf
        self._sums = _RunningSums(system, self.half_life)
        self._tick_samples = self.sample_rate // _TICKS_PER_SECOND
        self._pushed = 0  # samples
        self._chunks = [torch.zeros(0)]  # the audio from the window's start
        self._window_start = 0  # in ticks
        self._latest: tuple[int, Embeddings] | None = None  # with its tick

    @torch.no_grad()
    def push(self, samples: Tensor | np.ndarray) -> None:
        """Add any number of mono samples: floats with full scale at 1, or integers."""
        if not isinstance(samples, Tensor | np.ndarray):
            raise InputError(f"a stream takes samples as a tensor or an array, not {type(samples).__name__}")
        if sum(size > 1 for size in samples.shape) > 1:
            raise InputError(f"a stream takes the samples of one channel, not {list(samples.shape)}")
        if len(samples := samples.reshape(-1)):
            chunk = cast(Recording, decode(samples, "the chunk", self.sample_rate, None)).samples
            self._chunks.append(chunk.to("cpu", torch.float32) * full_scale(chunk))  # The caller may reuse its buffer.
            self._pushed += len(samples)
        windows = self._full_windows()
        while batch := list(islice(windows, _BATCH_WINDOWS)):
            self._sums.add(batch)
            if self._tick <= self._window_start + _WINDOW:
                self._chunks[0] = self._chunks[0].clone()  # A view would keep all of a long chunk alive.

    @property
    def vector(self) -> Tensor:
        """The i-vector [R] of the speech so far. Before any speech it is the prior's mean, which is zero."""
        return torch.cat(self.embeddings.items, 1)[0]

    @property
    def speech_seconds(self) -> float:
        """How much speech `vector` rests on. What was forgotten does not count."""
        return float(self.embeddings.speech_seconds)

    @property
    @torch.no_grad()
    def embeddings(self) -> Embeddings:
        """The vector with its duration and band, which a system needs for calibrated scores."""
        if self._latest is None or self._latest[0] != self._tick:
            self._latest = self._tick, self._sums.embeddings(self._sums.add([self._window_until(self._tick)]))
        return self._latest[1]

    def trace(self, samples: Tensor | np.ndarray, positions: Sequence[int]) -> Tensor:
        """`push`, and return what `vector` was at some `positions` inside these samples, [K, R].

        Positions count samples from the start of the stream.
        """
        start, stop, vectors = self._pushed, self._pushed + len(samples), {}
        if not all(start <= position <= stop for position in positions):
            raise InputError(f"positions must lie in these samples, from {start} to {stop}")
        for position in sorted({*map(int, positions), stop}):
            self.push(samples[self._pushed - start : position - start])
            vectors[position] = self.vector
        return torch.stack([vectors[int(position)] for position in (*positions, stop)])[:-1]

    @property
    def _tick(self) -> int:
        """The last at which the vector has changed."""
        tick = self._pushed // self._tick_samples
        return tick if tick < _EARLY else tick - tick % 2

    def _full_windows(self) -> Iterator[_Window]:
        """The window moves on as each is taken."""
        while self._tick > self._window_start + _WINDOW:
            end = (_WINDOW - _LOOKAHEAD) * self._tick_samples / self.sample_rate
            yield self._window_until(self._window_start + _WINDOW)._replace(end=end, settles=True)
            self._chunks[0] = self._chunks[0][_MOVE * self._tick_samples :]
            self._window_start += _MOVE

    def _window_until(self, tick: int) -> _Window:
        if len(self._chunks) > 1:
            self._chunks = [torch.cat(self._chunks)]
        start = _WINDOW - _LOOKAHEAD - _MOVE if self._window_start else 0
        samples = self._chunks[0][: (tick - self._window_start) * self._tick_samples]
        return _Window(Recording("stream", samples, self.sample_rate), start * self._tick_samples / self.sample_rate)


@torch.no_grad()
def online_matrices(
    system: IVectorSystem, recordings: Sequence[Recording | LongRecording], period: int, half_life: float | None
) -> Iterator[Tensor | UnusableAudio]:
    """For each recording [rows, R] on the CPU, or why it is unusable.

    As from ivector-extract-online2, there is a row for every `period` frames that have begun, and row i knows the
    audio up to frame i × `period`.
    """
    sums = _RunningSums(system, half_life or math.inf, measures_band=False)
    lengths: list[int] = []  # in samples. That of a long recording is known only once it has been read
    windows = chain.from_iterable(_online_windows(recording, lengths) for recording in recordings)
    traced = [torch.zeros(0, sum(embedder.dimension for embedder in system.embedders))]
    while batch := list(islice(windows, _BATCH_WINDOWS)):
        traced.append(torch.cat(sums.embeddings(sums.add(batch)).items, 1).float().cpu())
    vectors = torch.cat(traced)
    for recording, length in zip(recordings, lengths, strict=True):
        changes = torch.tensor([0, *_online_changes(recording.rate, 0, length)])
        trace, vectors = pad(vectors[: len(changes) - 1], (0, 0, 1, 0)), vectors[len(changes) - 1 :]
        frame_ends = torch.arange(_KALDI_FRAME, 1000 * length // recording.rate + 1, period * _KALDI_HOP)  # in ms
        rows = trace[torch.searchsorted(1000 * changes, frame_ends * recording.rate, right=True) - 1]
        yield rows if trace.any() else sums.analyzer([recording]).problems.get(0, rows)  # Speech may begin late.


def _online_changes(rate: int, start: int, stop: int) -> list[int]:
    """The samples at which online i-vectors change, after `start` and up to `stop`."""
    later = range(_ONLINE_START[-1] + _ONLINE_STEP, stop * _TICKS_PER_SECOND // rate + 2, _ONLINE_STEP)
    return [end for tick in (*_ONLINE_START, *later) if start < (end := tick * rate // _TICKS_PER_SECOND) <= stop]


def _online_windows(recording: Recording | LongRecording, lengths: list[int]) -> Iterator[_Window]:
    """One up to each change. At its end, the recording's length is added to `lengths`."""
    rate, length, kept = recording.rate, 0, None
    first, *_, size = (tick * rate // _TICKS_PER_SECOND for tick in _ONLINE_START)
    for block in recording.blocks(_BLOCK_SECONDS) if isinstance(recording, LongRecording) else [recording.samples]:
        length, kept = length + len(block), block if kept is None else torch.cat([kept[-size:], block])
        for end in _online_changes(rate, length - len(block), length):
            samples = Recording("stream", kept[: len(kept) - (length - end)][-size:], rate)
            start = (_ONLINE_START[-1] - _ONLINE_STEP) / _TICKS_PER_SECOND if end > size else 0
            yield _Window(samples, start, settles=end >= size, is_first=end == first)
    lengths.append(length)


class _RunningSums:
    """The settled statistics of one recording at a time."""

    def __init__(self, system: IVectorSystem, half_life: float, measures_band: bool = True) -> None:
        self._extractors, self._half_life = only_ivectors(system.embedders, "only i-vectors can be streamed"), half_life
        self.analyzer = analyzer_of(system, speech_check=speech_check_of(system), measures_band=measures_band)
        means = [extractor.ubm.means.detach() for extractor in self._extractors]
        nothing = [Statistics(mean.new_zeros(1, len(mean)), torch.zeros_like(mean)[None]) for mean in means]
        self._nothing = self._settled = _Sums(nothing, means[0].new_zeros(1, 2))

    def embeddings(self, sums: _Sums) -> Embeddings:
        vectors = list(map(IVectorExtractor.finish, self._extractors, sums.statistics))
        seconds, bands = sums.speech.float().T
        conditions = torch.stack([seconds, bands / seconds], 1)
        return Embeddings(vectors, conditions, conditions[:, :0])

    @fitting
    def add(self, windows: list[_Window]) -> _Sums:
        """The sums at the end of each window."""
        within, device = self._sums_within(windows), self._settled.speech.device
        # Row 0 stands for what is settled already. Each row is its own sums plus its recording's settled rows so far.
        settles = torch.tensor([True, *(window.settles for window in windows)])
        recording = torch.tensor([False, *(window.is_first for window in windows)]).cumsum(0)
        counts = (recording[:, None] == recording) & settles
        last_settled, settles = counts[-1].nonzero()[-1:, 0], send(settles, device)
        speech = torch.cat([self._settled.speech, within.speech])
        settled_seconds = (speech[:, 0] * settles).cumsum(0)
        ages = (settled_seconds + speech[:, 0] * ~settles)[:, None] - settled_seconds
        weights = (self._weight(ages.clamp_min(0)) * send(counts, device)).tril(-1).fill_diagonal_(1)
        pairs = zip(self._settled.statistics, within.statistics, strict=True)
        # Speech fades while it lasts, so its seconds count with their mean weight.
        fading = within.speech[:, :1] * (math.log(2) / self._half_life)
        speech[1:] *= torch.where(fading > 0, -torch.expm1(-fading) / fading, 1)
        sums = _Sums([_mixed(weights, Statistics.concatenate(pair)) for pair in pairs], weights @ speech)
        self._settled = sums[last_settled] if len(last_settled) else self._nothing
        return sums[1:]

    def _sums_within(self, windows: list[_Window]) -> _Sums:
        """Of each window's frames from its `start` to its `end`. A window without speech adds nothing."""
        batch = self.analyzer([load(window.recording) for window in windows])
        (piece,), like = batch.pieces, self._settled.speech
        spoken = torch.tensor([row for row in range(len(windows)) if row not in batch.problems], dtype=torch.long)
        bounds = torch.tensor([(window.start, window.end) for window in windows])[spoken]
        frames = {name: _between(whole, bounds) for name, whole in piece.frames.items()}
        first = self._extractors[0].frontend.identity
        seconds = batch.conditions[:, 0] * send(frames[first].lengths / piece.frames[first].lengths, like.device)
        speech = torch.stack([seconds, seconds * batch.conditions[:, 1]], 1).to(like)
        places = send(torch.eye(len(windows))[:, spoken], like.device).to(like)  # [windows, those with speech]
        statistics = [
            self._statistics(view, frames[view.frontend.identity], seconds, places) for view in self._extractors
        ]
        return _Sums(statistics, places @ speech)

    def _statistics(self, extractor: IVectorExtractor, frames: Frames, seconds: Tensor, places: Tensor) -> Statistics:
        """Of each row of `frames`, which lasts `seconds`, in the window that `places` gives it."""
        if math.isfinite(self._half_life):
            owners = torch.repeat_interleave(-(-frames.lengths // _FORGETTING_FRAMES))  # of each short run of frames
            done = (torch.arange(len(owners)) - torch.searchsorted(owners, owners)) * _FORGETTING_FRAMES
            left = frames.lengths[owners] - done
            lengths = left.clamp_max(_FORGETTING_FRAMES)
            later_share = send((left - lengths / 2) / frames.lengths[owners], seconds.device)
            frames = Frames(frames.values, lengths)
            places = places[:, owners] * self._weight(later_share * seconds[owners])
        return _mixed(places, extractor.ubm.statistics(frames, second_order=False))

    def _weight(self, age: Tensor) -> Tensor:
        """Of speech that `age` seconds of speech have followed."""
        return torch.exp2(-age / self._half_life)


def _between(frames: Frames, bounds: Tensor) -> Frames:
    """Each row's frames from one time to another. `bounds` is [B, 2]."""
    assert frames.times is not None
    owners = torch.repeat_interleave(frames.lengths)
    start, end = bounds[owners].T
    keep = (start <= (times := frames.times.cpu())) & (times < end)
    return Frames(frames.values[keep], owners[keep].bincount(minlength=len(frames)))


def _mixed(weights: Tensor, statistics: Statistics) -> Statistics:
    """Weighted sums [K, B] of the B rows."""
    return Statistics(weights @ statistics.counts, torch.tensordot(weights, statistics.first, 1))
