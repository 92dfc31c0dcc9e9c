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
from ivector_torch.core.memory import send, send_all, shrinking
from ivector_torch.core.parallel import read_ahead
from ivector_torch.frontend import BaseFrontend, EnergyDetector, SileroDetector, SpeechDetector
from ivector_torch.frontend.band import measure_bands
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, decision_count, on_host
from ivector_torch.frontend.frontend import frames_of
from ivector_torch.model.recordings import (
    PIECE_SECONDS,
    Audio,
    Loaded,
    LongRecording,
    Recording,
    StaticFeatures,
    all_at_rate,
    load,
    on_the_host,
)

T = TypeVar("T")

Spoken = tuple[Tensor, Tensor]  # samples, and a speech decision for every 10 ms
Copier = Callable[[dict[int, Spoken]], dict[int, list[Spoken]]]  # from recordings to their copies, by position

NO_SPEECH = "holds no speech, only other sound"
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
    pieces: Iterable[Piece]  # of the usable recordings, each followed by its copies
    conditions: Tensor  # a row for each of those: the seconds of speech, and the band in hertz or NaN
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
    guard: SpeechDetector | None = None  # refuses what holds no speech, and changes nothing else
    measures_band: bool = True
    knows_narrow_band: bool = False

    @property
    def identity(self) -> list[Any]:
        return [
            [frontend.identity for frontend in self.frontends],
            [one and one.identity for one in (self.detector, self.guard)],
            *([] if self.measures_band else ["without the band"]),
        ]

    @shrinking
    def __call__(self, loaded: Sequence[Loaded], copier: Copier | None = None) -> Batch:
        """A long recording must come alone, as `in_batches` arranges."""
        if len(loaded) == 1 and isinstance(loaded[0], LongRecording) and copier is None:
            return self._in_pieces(loaded[0])
        problems = {position: one for position, one in enumerate(loaded) if isinstance(one, str)}
        good = {position: one for position, one in enumerate(loaded) if not isinstance(one, str)}
        rows_of_each, is_refused = torch.ones(len(good), dtype=torch.long), [False] * len(good)
        if stored := [one for one in good.values() if isinstance(one, StaticFeatures)]:
            if not self.frontends:
                raise InputError("this model reads audio, so it cannot read feats.scp")
            values, decisions = [one.values for one in stored], [one.speech for one in stored]
            piece, speech = Piece({f.identity: f.from_statics(values, decisions) for f in self.frontends}, [], 0), None
        else:
            rate = self.sample_rate() if good else 0
            waveforms = all_at_rate([_whole(one) for one in good.values()], rate, self.like)
            if not copier:  # one copy to the device serves every reader. A copier first crops the samples
                waveforms = send_all(waveforms, self.like.device)
            speech = on_host(self.detector(waveforms, rate)) if self.detector else None
            if self.guard or isinstance(self.detector, SileroDetector):
                is_refused = [not own.any() for own in (self.guard(waveforms, rate) if self.guard else speech or [])]
            if copier:
                waveforms, speech, rows_of_each = _with_copies(list(good), waveforms, speech, rate, copier)
            piece = self._piece(send_all(waveforms, self.like.device), rate, speech)

        conditions = self._conditions(piece, speech)
        # The least is counted in frames of 10 ms, so a longer hop does not ask for more speech.
        counts = [piece.frames[one.identity].lengths * max(1, 100 * one.hop_seconds) for one in self.frontends]
        has_enough = torch.stack([*counts, conditions[:, 0] * DECISIONS_PER_SECOND]).round().amin(0) >= MIN_FRAMES
        usable = has_enough[rows_of_each.cumsum(0) - rows_of_each] & ~torch.tensor(is_refused, dtype=torch.bool)
        for (position, one), is_usable, has_none in zip(good.items(), usable.tolist(), is_refused, strict=True):
            if not is_usable:
                problems[position] = f"{one.name}: {NO_SPEECH}" if has_none else _too_little_speech(one.name)
        if not (usable := usable.repeat_interleave(rows_of_each)).all():  # a copy shares its original's fate
            waveforms = [one for one, enough in zip(piece.waveforms, usable.tolist(), strict=False) if enough]
            piece = Piece({key: frames[usable] for key, frames in piece.frames.items()}, waveforms, piece.rate)
        return Batch([piece], send(conditions[usable], self.like.device), dict(sorted(problems.items())))

    def _conditions(self, piece: Piece, speech: Sequence[Tensor] | None) -> Tensor:
        if speech is not None:
            seconds = torch.tensor([float(decisions.sum()) for decisions in speech]) / DECISIONS_PER_SECOND
        elif piece.frames:
            seconds = next(iter(piece.frames.values())).lengths * self.frontends[0].hop_seconds
        else:
            seconds = torch.tensor([len(waveform) / piece.rate for waveform in piece.waveforms])
        bands = torch.full((len(seconds),), torch.nan)
        if self.measures_band and piece.waveforms:
            bands = measure_bands(piece.waveforms, piece.rate, speech, self.like)
        return torch.stack([seconds.float(), bands.float()], 1)

    def _piece(self, waveforms: list[Tensor], rate: int, speech: Sequence[Tensor] | None) -> Piece:
        identities = [frontend.identity for frontend in self.frontends]
        return Piece(dict(zip(identities, frames_of(self.frontends, waveforms, speech), strict=True)), waveforms, rate)

    def _in_pieces(self, recording: LongRecording) -> Batch:
        """Speech is decided over the whole recording. Each piece is then normalised by itself."""
        rate = self.sample_rate()
        detector = self.detector or (self.frontends[0].own_detector if self.frontends else None)
        detector = detector or EnergyDetector(margin_db=0).to(self.like.device)  # it drops only silence

        def waveforms() -> Iterator[Tensor]:
            return (piece.at_rate(rate, self.like) for piece in recording.pieces() if piece.seconds >= 0.1)

        def decisions(of: SpeechDetector) -> Tensor:
            return of.decide(torch.cat([of.speech_scores([one], rate)[0] for one in waveforms()]))

        try:
            speech = decisions(detector)
            is_refused = not decisions(self.guard).any() if self.guard else False
        except UnusableAudio as problem:
            return self([str(problem)])
        if is_refused or (isinstance(detector, SileroDetector) and not speech.any()):
            return self([f"{recording.name}: {NO_SPEECH}"])
        if (total := int(speech.sum())) < MIN_FRAMES:
            return self([_too_little_speech(recording.name)])

        def spoken() -> Iterator[tuple[Tensor, Tensor, float]]:
            """The pieces with speech: their samples, their decisions and the second at which they start."""
            start = 0
            for waveform in waveforms():
                if (own := speech[start : start + decision_count(len(waveform), rate)]).any():
                    yield waveform, own, start / DECISIONS_PER_SECOND
                start += len(own)

        def pieces() -> Iterator[Piece]:
            for waveform, own, start in spoken():
                piece = self._piece([waveform], rate, [own])
                frames = {key: found.delayed(start) for key, found in piece.frames.items()}
                yield piece._replace(frames=frames, share=int(own.sum()) / total)

        waveform, own, _ = next(spoken())
        band = float(measure_bands([waveform], rate, [own], self.like)) if self.measures_band else torch.nan
        conditions = torch.tensor([[total / DECISIONS_PER_SECOND, band]], device=self.like.device)
        return Batch(Rereadable(pieces), conditions, {})

    def batches(self, recordings: Sequence[Audio], sample_rate: int | None, channel: int | None) -> Iterator[Batch]:
        """Files are decoded while the last batch is in use. An unusable recording is an error."""
        recordings = on_the_host(recordings)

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
        highest = min(highest, 4000) if self.knows_narrow_band else highest
        if narrow := {name: rate for name, rate in rates.items() if rate / 2 < 0.85 * highest}:
            lowest = min(narrow.values())
            warnings.warn(
                f"audio at {lowest} Hz meets a {self.sample_rate()} Hz model, and its empty upper band makes the "
                f"scores poor: {first_few(narrow)}. A model for such audio comes from "
                f"ivector-torch train data.train=SOURCE frontend.sample_rate={max(lowest, 4000)}",
                stacklevel=4,
            )


def _with_copies(
    positions: list[int], waveforms: list[Tensor], speech: list[Tensor] | None, rate: int, copier: Copier
) -> tuple[list[Tensor], list[Tensor] | None, Tensor]:
    """Each waveform followed by its copies, their decisions, and how many rows each recording has."""
    decisions = speech or [torch.ones(decision_count(len(one), rate), dtype=torch.bool) for one in waveforms]
    originals = dict(zip(positions, zip(waveforms, decisions, strict=True), strict=True))
    copies = copier({position: one for position, one in originals.items() if one[1].sum() >= MIN_FRAMES})
    families = [[original, *copies.get(position, [])] for position, original in originals.items()]
    rows, sizes = [row for own in families for row in own], torch.tensor([len(own) for own in families]).long()
    return [samples for samples, _ in rows], None if speech is None else [own for _, own in rows], sizes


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
