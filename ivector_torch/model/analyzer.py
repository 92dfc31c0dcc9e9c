"""From recordings to timed frames: one speech decision per recording, then each distinct front end once."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError, NoSpeech, UnusableAudio, first_few, warn
from ivector_torch.core.frames import Frames
from ivector_torch.core.memory import send, send_all, shrinking
from ivector_torch.core.parallel import read_ahead
from ivector_torch.frontend import BaseFrontend, EnergyDetector, SileroDetector, SpeechDetector
from ivector_torch.frontend.band import measure_bands
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, decision_count, on_host
from ivector_torch.frontend.frontend import frames_of
from ivector_torch.model import recordings as reading
from ivector_torch.model.recordings import PIECE_SECONDS, Audio, Loaded, LongRecording, Recording, StaticFeatures

T = TypeVar("T")

Spoken = tuple[Tensor, Tensor]  # samples, and a speech decision for every 10 ms
Copier = Callable[[dict[int, Spoken]], dict[int, list[Spoken]]]  # from recordings to their copies, by position

MIN_FRAMES = 10
BATCH_SECONDS = 1200
BATCH_UTTERANCES = 256
_BAND_FRAMES, _BAND_FRAMES_IN_TRAINING = 1000, 80  # Among thousands of copies, a misjudged band does no harm.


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
    problems: dict[int, UnusableAudio]  # why each of the others is unusable, by position

    def require_usable(self) -> "Batch":
        if problems := list(self.problems.values()):
            raise type(problems[0])(first_few(problems, "\n"))
        return self

    def total(self, measure: Callable[[Piece], list[Any]]) -> list[Any]:
        """What `measure` gives, such as statistics, added up over the pieces."""
        return functools.reduce(lambda sums, more: list(map(operator.add, sums, more)), map(measure, self.pieces))


@dataclass(frozen=True)
class Analyzer:
    frontends: Sequence[BaseFrontend]  # all different, and at one sample rate
    detector: SpeechDetector | None  # None: each front end decides by itself what is speech
    sample_rate: Callable[[], int]  # not asked of a system that reads stored features
    like: Tensor  # gives the device and the precision
    speech_check: SpeechDetector | None = None  # refuses what holds no speech, and changes nothing else
    measures_band: bool = True
    knows_narrow_band: bool = False

    @property
    def identity(self) -> list[Any]:
        parts = *self.frontends, self.detector, self.speech_check
        return [*(part and part.identity for part in parts), self.measures_band]

    @shrinking
    def __call__(self, loaded: Sequence[Loaded], copier: Copier | None = None) -> Batch:
        """A long recording must come alone, as `in_batches` arranges."""
        if len(loaded) == 1 and isinstance(loaded[0], LongRecording) and copier is None:
            return self._in_pieces(loaded[0])
        problems = {position: entry for position, entry in enumerate(loaded) if isinstance(entry, UnusableAudio)}
        readable = {position: entry for position, entry in enumerate(loaded) if not isinstance(entry, UnusableAudio)}
        rows_of_each, lacks_speech = torch.ones(len(readable), dtype=torch.long), [False] * len(readable)
        if stored := [entry for entry in readable.values() if isinstance(entry, StaticFeatures)]:
            if not self.frontends:
                raise InputError("this model reads audio, so it cannot read feats.scp")
            values, decisions = [features.values for features in stored], [features.speech for features in stored]
            piece, speech = Piece({f.identity: f.from_statics(values, decisions) for f in self.frontends}, [], 0), None
        else:
            rate = self.sample_rate() if readable else 0
            waveforms = reading.all_at_rate([_whole(recording) for recording in readable.values()], rate, self.like)
            if not copier:  # one copy to the device serves every reader. A copier first crops the samples
                waveforms = send_all(waveforms, self.like.device)
            speech = on_host(self.detector(waveforms, rate)) if self.detector else None
            if self.speech_check or isinstance(self.detector, SileroDetector):
                heard = self.speech_check(waveforms, rate) if self.speech_check else speech or []
                lacks_speech = [not is_speech.any() for is_speech in heard]
            if copier:
                waveforms, speech, rows_of_each = _with_copies(list(readable), waveforms, speech, rate, copier)
            piece = self._piece(send_all(waveforms, self.like.device), rate, speech)

        conditions = self._conditions(piece, speech, _BAND_FRAMES_IN_TRAINING if copier else _BAND_FRAMES)
        # The least is counted in frames of 10 ms, so a longer hop does not ask for more speech.
        counts = [piece.frames[f.identity].lengths * max(1, 100 * f.hop_seconds) for f in self.frontends]
        has_enough = torch.stack([*counts, conditions[:, 0] * DECISIONS_PER_SECOND]).round().amin(0) >= MIN_FRAMES
        usable = has_enough[rows_of_each.cumsum(0) - rows_of_each] & ~torch.tensor(lacks_speech, dtype=torch.bool)
        for (position, entry), is_usable, has_none in zip(readable.items(), usable.tolist(), lacks_speech, strict=True):
            if not is_usable:
                problems[position] = no_speech(entry.name) if has_none else _too_little_speech(entry.name)
        if not (usable := usable.repeat_interleave(rows_of_each)).all():  # a copy shares its original's fate
            frames = {key: rows[usable] for key, rows in piece.frames.items()}
            piece = Piece(frames, list(compress(piece.waveforms, usable.tolist())), piece.rate)
        return Batch([piece], send(conditions[usable], self.like.device), dict(sorted(problems.items())))

    def _conditions(self, piece: Piece, speech: Sequence[Tensor] | None, band_frames: int) -> Tensor:
        if speech is not None:
            seconds = torch.tensor([float(decisions.sum()) for decisions in speech]) / DECISIONS_PER_SECOND
        elif piece.frames:
            seconds = next(iter(piece.frames.values())).lengths * self.frontends[0].hop_seconds
        else:
            seconds = torch.tensor([len(waveform) / piece.rate for waveform in piece.waveforms])
        bands = torch.full((len(seconds),), torch.nan)
        if self.measures_band and piece.waveforms:
            bands = measure_bands(piece.waveforms, piece.rate, speech, self.like, band_frames)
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
            return of.decide(torch.cat([of.speech_scores([waveform], rate)[0] for waveform in waveforms()]))

        try:
            speech = decisions(detector)
            is_refused = not decisions(self.speech_check).any() if self.speech_check else False
        except UnusableAudio as problem:
            return self([problem])
        if is_refused or (isinstance(detector, SileroDetector) and not speech.any()):
            return self([no_speech(recording.name)])
        if (total := int(speech.sum())) < MIN_FRAMES:
            return self([_too_little_speech(recording.name)])

        def spoken() -> Iterator[tuple[Tensor, Tensor, float]]:
            """The pieces with speech: their samples, their decisions and the second at which they start."""
            start = 0
            for waveform in waveforms():
                if (is_speech := speech[start : start + decision_count(len(waveform), rate)]).any():
                    yield waveform, is_speech, start / DECISIONS_PER_SECOND
                start += len(is_speech)

        def pieces() -> Iterator[Piece]:
            for waveform, is_speech, start in spoken():
                piece = self._piece([waveform], rate, [is_speech])
                frames = {key: rows.delayed(start) for key, rows in piece.frames.items()}
                yield piece._replace(frames=frames, share=int(is_speech.sum()) / total)

        waveform, is_speech, _ = next(spoken())
        band = float(measure_bands([waveform], rate, [is_speech], self.like)) if self.measures_band else torch.nan
        conditions = torch.tensor([[total / DECISIONS_PER_SECOND, band]], device=self.like.device)
        return Batch(Rereadable(pieces), conditions, {})

    def batches(self, recordings: Sequence[Audio], sample_rate: int | None, channel: int | None) -> Iterator[Batch]:
        """Files are decoded while the last batch is in use."""
        recordings = reading.on_the_host(recordings)

        def read(position: int) -> Recording | LongRecording | UnusableAudio:
            return reading.load(recordings[position], f"audio {position}", sample_rate, channel)

        # Tensors need this thread's gradient mode.
        in_thread = len(recordings) < 8 or any(isinstance(audio, Tensor) for audio in recordings)
        positions = range(len(recordings))
        loaded = map(read, positions) if in_thread else read_ahead(read, positions, 64)
        for group in in_batches(loaded, lambda entry: 0 if isinstance(entry, UnusableAudio) else entry.seconds):
            yield self(group)
            self.warn_if_narrow({entry.name: entry.rate for entry in group if not isinstance(entry, UnusableAudio)})

    def warn_if_narrow(self, rates: dict[str, int]) -> None:
        """Name the recordings whose sample rate leaves much of the model's band empty."""
        highest = max((frontend.highest_frequency for frontend in self.frontends if rates), default=0)
        highest = min(highest, 4000) if self.knows_narrow_band else highest
        if narrow := {name: rate for name, rate in rates.items() if rate / 2 < 0.85 * highest}:
            lowest = min(narrow.values())
            warn(
                f"audio at {lowest} Hz meets a {self.sample_rate()} Hz model, and its empty upper band makes the "
                f"scores poor: {first_few(narrow)}. A model for such audio comes from "
                f"ivector-torch train data.train=SOURCE frontend.sample_rate={max(lowest, 4000)}"
            )


def _with_copies(
    positions: list[int], waveforms: list[Tensor], speech: list[Tensor] | None, rate: int, copier: Copier
) -> tuple[list[Tensor], list[Tensor] | None, Tensor]:
    """Each waveform followed by its copies, their decisions, and how many rows each recording has."""
    decisions = speech or [torch.ones(decision_count(len(samples), rate), dtype=torch.bool) for samples in waveforms]
    originals = dict(zip(positions, zip(waveforms, decisions, strict=True), strict=True))
    copies = copier({position: spoken for position, spoken in originals.items() if spoken[1].sum() >= MIN_FRAMES})
    families = [[original, *copies.get(position, [])] for position, original in originals.items()]
    rows, sizes = list(chain(*families)), torch.tensor(list(map(len, families))).long()
    return [samples for samples, _ in rows], None if speech is None else [is_speech for _, is_speech in rows], sizes


def _whole(recording: Recording | LongRecording | StaticFeatures) -> Recording:
    """A recording that turned out longer than its header said can share a batch with others."""
    if isinstance(recording, LongRecording):
        return Recording(recording.name, torch.cat([piece.samples for piece in recording.pieces()]), recording.rate)
    assert isinstance(recording, Recording)
    return recording


def no_speech(name: str) -> NoSpeech:
    return NoSpeech(f"{name}: holds no speech, only other sound")


def _too_little_speech(name: str) -> UnusableAudio:
    return UnusableAudio(f"{name}: too little speech: fewer than {MIN_FRAMES} frames")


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
