"""From recordings to timed frames: one speech decision per recording, then each distinct front end once."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError, UnusableAudio, first_few
from ivector_torch.core.frames import Frames
from ivector_torch.core.parallel import read_ahead
from ivector_torch.frontend import BaseFrontend, EnergyDetector, SpeechDetector
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, decision_count
from ivector_torch.systems.recordings import (
    PIECE_SECONDS,
    Audio,
    Loaded,
    LongRecording,
    Recording,
    StaticFeatures,
    load,
)

T = TypeVar("T")

MIN_FRAMES = 10
BATCH_SECONDS = 1200
BATCH_UTTERANCES = 256


@dataclass(frozen=True)
class Rereadable(Generic[T]):
    """A generator that can be read again."""

    start: Callable[[], Iterator[T]]

    def __iter__(self) -> Iterator[T]:
        return self.start()


class Piece(NamedTuple):
    """What embedders read: several whole recordings, or one stretch of a long one."""

    frames: dict[str, Frames]  # by the front end's identity
    waveforms: Sequence[Tensor]  # none for stored features
    rate: int
    share: float = 1.0  # of its recording's speech


class Batch(NamedTuple):
    pieces: Iterable[Piece]  # of the usable recordings
    conditions: Tensor  # [usable recordings, 1]: the seconds of speech
    problems: dict[int, str]  # why each of the others is unusable, by position

    def total(self, measure: Callable[[Piece], list[Any]]) -> list[Any]:
        """What `measure` gives, such as statistics, added up over the pieces."""
        return functools.reduce(lambda sums, more: list(map(operator.add, sums, more)), map(measure, self.pieces))


@dataclass(frozen=True)
class Analyzer:
    frontends: Sequence[BaseFrontend]  # all different, and at one sample rate
    detector: SpeechDetector | None  # None: each front end decides by itself what is speech
    sample_rate: Callable[[], int]  # not asked of a system that reads stored features
    like: Tensor  # gives the device and the precision

    @property
    def identity(self) -> list[Any]:
        return [[frontend.identity for frontend in self.frontends], self.detector and self.detector.identity]

    def __call__(self, loaded: Sequence[Loaded]) -> Batch:
        """A long recording must come alone, as `in_batches` arranges."""
        if len(loaded) == 1 and isinstance(loaded[0], LongRecording):
            return self._in_pieces(loaded[0])
        problems = {position: one for position, one in enumerate(loaded) if isinstance(one, str)}
        good = {position: one for position, one in enumerate(loaded) if not isinstance(one, str)}
        if stored := [one for one in good.values() if isinstance(one, StaticFeatures)]:
            if not self.frontends:
                raise InputError("this model reads audio, so it cannot read feats.scp")
            values, decisions = [one.values for one in stored], [one.speech for one in stored]
            piece, speech = Piece({f.identity: f.from_statics(values, decisions) for f in self.frontends}, [], 0), None
        else:
            rate = self.sample_rate() if good else 0
            waveforms = [_whole(one).at_rate(rate, self.like) for one in good.values()]
            speech = self.detector(waveforms, rate) if self.detector else None
            piece = self._piece(waveforms, rate, speech)

        counts = [frames.lengths for frames in piece.frames.values()]
        if speech is not None:
            seconds = torch.tensor([float(decisions.sum()) for decisions in speech]) / DECISIONS_PER_SECOND
        elif counts:
            seconds = counts[0] * self.frontends[0].hop_seconds
        else:
            seconds = torch.tensor([one.seconds for one in good.values()])
        usable = torch.stack([*counts, (seconds * DECISIONS_PER_SECOND).round().long()]).amin(0) >= MIN_FRAMES
        for (position, one), enough in zip(good.items(), usable.tolist(), strict=True):
            if not enough:
                problems[position] = _too_little_speech(one.name)
        if not usable.all():
            waveforms = [one for one, enough in zip(piece.waveforms, usable.tolist(), strict=False) if enough]
            piece = Piece({key: frames[usable] for key, frames in piece.frames.items()}, waveforms, piece.rate)
        return Batch([piece], seconds[usable, None].to(self.like.device), dict(sorted(problems.items())))

    def _piece(self, waveforms: list[Tensor], rate: int, speech: Sequence[Tensor] | None) -> Piece:
        return Piece({frontend.identity: frontend(waveforms, speech) for frontend in self.frontends}, waveforms, rate)

    def _in_pieces(self, recording: LongRecording) -> Batch:
        """Speech is decided over the whole recording. Each piece is then normalised by itself."""
        rate = self.sample_rate()
        detector = self.detector or (self.frontends[0].own_detector if self.frontends else None)
        detector = detector or EnergyDetector(margin_db=0).to(self.like.device)  # it drops only silence

        def waveforms() -> Iterator[Tensor]:
            return (piece.at_rate(rate, self.like) for piece in recording.pieces() if piece.seconds >= 0.1)

        try:
            speech = detector.decide(torch.cat([detector.speech_scores([one], rate)[0] for one in waveforms()]))
        except UnusableAudio as problem:
            return self([str(problem)])
        if (total := int(speech.sum())) < MIN_FRAMES:
            return self([_too_little_speech(recording.name)])

        def pieces() -> Iterator[Piece]:
            start = 0
            for waveform in waveforms():
                own = speech[start : start + decision_count(len(waveform), rate)]
                if own.any():
                    piece, seconds = self._piece([waveform], rate, [own]), start / DECISIONS_PER_SECOND
                    frames = {key: found.delayed(seconds) for key, found in piece.frames.items()}
                    yield piece._replace(frames=frames, share=int(own.sum()) / total)
                start += len(own)

        return Batch(Rereadable(pieces), torch.tensor([[total / DECISIONS_PER_SECOND]], device=self.like.device), {})

    def batches(self, recordings: Sequence[Audio], sample_rate: int | None, channel: int | None) -> Iterator[Batch]:
        """Files are decoded while the last batch is in use. An unusable recording is an error."""

        def read(position: int) -> Recording | LongRecording | str:
            return load(recordings[position], f"audio {position}", sample_rate, channel)

        # Tensors need this thread's gradient mode.
        in_thread = len(recordings) < 8 or any(isinstance(one, Tensor) for one in recordings)
        positions = range(len(recordings))
        loaded = map(read, positions) if in_thread else read_ahead(read, positions, 64)
        for group in in_batches(loaded, lambda one: 0 if isinstance(one, str) else one.seconds):
            if (batch := self(group)).problems:
                raise UnusableAudio(first_few(list(batch.problems.values()), "\n"))
            self.warn_if_narrow({one.name: one.rate for one in group if not isinstance(one, str)})
            yield batch

    def warn_if_narrow(self, rates: dict[str, int]) -> None:
        """Name the recordings whose sample rate leaves much of the model's band empty."""
        highest = max((frontend.highest_frequency for frontend in self.frontends if rates), default=0)
        if narrow := {name: rate for name, rate in rates.items() if rate / 2 < 0.85 * highest}:
            lowest = min(narrow.values())
            warnings.warn(
                f"audio at {lowest} Hz meets a {self.sample_rate()} Hz model, and its empty upper band makes the "
                f"scores poor: {first_few(narrow)}. A model for such audio comes from "
                f"ivector-torch train data.train=SOURCE frontend.sample_rate={max(lowest, 4000)}",
                stacklevel=4,
            )


def _whole(recording: Recording | LongRecording | StaticFeatures) -> Recording:
    """A recording that turned out longer than its header said can share a batch with others."""
    if isinstance(recording, LongRecording):
        return Recording(recording.name, torch.cat([piece.samples for piece in recording.pieces()]), recording.rate)
    assert isinstance(recording, Recording)
    return recording


def _too_little_speech(name: str) -> str:
    return f"{name}: too little speech: fewer than {MIN_FRAMES} frames"


def in_batches(items: Iterable[T], seconds_of: Callable[[T], float]) -> Iterator[list[T]]:
    """Consecutive runs that are small enough to process at once. There is always one, if an empty one."""
    batch: list[T] = []
    seconds = 0.0
    for item in items:
        is_long = seconds_of(item) > PIECE_SECONDS
        if batch and (is_long or len(batch) >= BATCH_UTTERANCES or seconds >= BATCH_SECONDS):
            yield batch
            batch, seconds = [], 0.0
        batch.append(item)
        seconds += BATCH_SECONDS if is_long else seconds_of(item)
    yield batch
