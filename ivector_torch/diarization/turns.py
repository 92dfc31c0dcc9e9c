"""Who spoke when in one recording: each channel's voices, their turns, and the names of those that are enrolled."""

import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.trials import Span, Turn
from ivector_torch.diarization.cells import CHANNEL_SECONDS, Cells, Channels, pauses_before, speech_cells
from ivector_torch.diarization.clustering import Settings, label_cells
from ivector_torch.model.analyzer import in_batches
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.extraction import analyzer_of, embed_batches, measures_of, routed, speech_check_of
from ivector_torch.model.recordings import LongRecording, Recording, load
from ivector_torch.model.speakers import Speakers
from ivector_torch.model.system import IVectorSystem

MOST_SPEAKERS = 100  # that can be asked for
_BRIDGED_SECONDS = 1.3  # A turn goes on through a pause of up to this length.
_MARGIN_SECONDS = 0.1  # A turn reaches so far into the pauses around it.
_SAMPLE_SECONDS, _EXCERPT_SECONDS = 30.0, 10.0  # A voice is named on so much of its speech, and of each turn.


@dataclass(frozen=True)
class Diarizer:
    """The question that `diarize` asks of each recording. It is checked once, here."""

    system: IVectorSystem
    speakers: Speakers | None = None
    num_speakers: int | None = None
    min_speakers: int | None = None
    max_speakers: int | None = None
    unknown_prior: float = 0.5

    def __post_init__(self) -> None:
        for key in ("num_speakers", "min_speakers", "max_speakers"):
            count = getattr(self, key)
            if count is not None and not (isinstance(count, numbers.Integral) and 1 <= int(count) <= MOST_SPEAKERS):
                raise InputError(f"{key}={count!r}: must be a whole number from 1 to {MOST_SPEAKERS}")
        given = [count for count in (self.min_speakers, self.num_speakers, self.max_speakers) if count]
        if given != sorted(given):
            raise InputError("min_speakers, num_speakers and max_speakers contradict each other")
        if self.speakers is None:
            return
        if not isinstance(self.speakers, Speakers):
            raise InputError(f"speakers={self.speakers!r}: expected a Speakers or its file. A count is num_speakers=")
        if not len(self.speakers):
            raise InputError("speakers: nobody is enrolled")
        if not self.speakers.system.calibrated:
            raise InputError(
                "this model's scores are not calibrated, so it cannot tell enrolled speakers from strangers: "
                "calibrate it first, or leave out speakers="
            )

    @torch.no_grad()
    def __call__(self, channels: Channels, segments: Sequence[Span] = ()) -> list[Turn]:
        """By their start. Only turns on different channels overlap. With `segments`, nothing outside them is heard."""
        cells = speech_cells(self.system, channels, segments)
        least, most = self.num_speakers or self.min_speakers or 1, self.num_speakers or self.max_speakers or len(cells)
        labels = label_cells(cells, least, most, Settings())
        inside = [(start, min(end, channels[0].seconds)) for start, end in segments or [(0, math.inf)]]
        by_channel = [turns_of(cells, labels, inside, number) for number in range(len(channels))]
        samples = _voice_samples(channels, by_channel) if self.speakers else {}
        names = enrolled_names(samples, self.speakers, self.unknown_prior) if self.speakers else {}
        stem, taken = ("unknown", set(self.speakers.names)) if self.speakers else ("speaker", set())
        spare = (name for number in itertools.count(1) if (name := f"{stem}{number}") not in taken)
        for turn in (turns := _without_repeats(sorted(itertools.chain(*by_channel)))):
            names[turn.speaker] = names.get(turn.speaker) or next(spare)
        return [turn._replace(speaker=names[turn.speaker]) for turn in turns]


def turns_of(cells: Cells, labels: Tensor, segments: Sequence[Span], channel: int = 0) -> list[Turn]:
    """Runs of cells with one label, to the millisecond, cut to the `segments`, which are in order and apart."""
    labels, pauses, origin = labels.cpu(), pauses_before(cells.starts, cells.ends), channel * CHANNEL_SECONDS
    is_first = (labels != labels.roll(1)) | (pauses > _BRIDGED_SECONDS)
    margins = (pauses[is_first] / 2).clamp(0, _MARGIN_SECONDS)
    starts = (cells.starts[is_first] - margins - origin).round(decimals=3)
    ends = (cells.ends[is_first.roll(-1)] + margins.roll(-1) - origin).round(decimals=3)
    ends[:-1] = ends[:-1].minimum(starts[1:])
    runs, turns = list(map(Turn, starts.tolist(), ends.tolist(), map(str, labels[is_first].tolist()))), []
    for first, last in segments:
        inside = runs[int(torch.searchsorted(ends, first)) : int(torch.searchsorted(starts, last))]
        first, last = round(first, 3), int(1000 * last + 1e-6) / 1000
        turns += [Turn(max(start, first), min(end, last), voice) for start, end, voice in inside]
    return [turn for turn in turns if turn.start < turn.end]


def _without_repeats(turns: Sequence[Turn]) -> list[Turn]:
    """A voice that two channels hear at once has one turn."""
    joined, latest = list[Turn](), dict[str, int]()
    for turn in turns:
        if (row := latest.get(turn.speaker)) is not None and turn.start <= joined[row].end:
            joined[row] = joined[row]._replace(end=max(turn.end, joined[row].end))
        else:
            latest[turn.speaker] = len(joined)
            joined.append(turn)
    return joined


def enrolled_names(samples: dict[str, Recording], speakers: Speakers, unknown_prior: float) -> dict[str, str]:
    """What `identify` calls each voice's sample, if anything. A name goes to the one voice that scores best.

    The samples are embedded anew, so that they are normalised as any recording of one speaker is.
    """
    system, voices, embedded = speakers.system, [], []
    analyzer = analyzer_of(system, speech_check=speech_check_of(system))
    for group in in_batches(samples, lambda voice: samples[voice].seconds):
        batch = analyzer([load(samples[voice]) for voice in group])
        voices += [voice for position, voice in enumerate(group) if position not in batch.problems]
        embedded.append(routed(system, embed_batches([batch], measures_of(system))))
    answers = zip(voices, speakers.identify_each(Embeddings.concatenate(embedded), 1, unknown_prior), strict=True)
    owners = {answer.speaker: voice for voice, answer in sorted(answers, key=lambda pair: pair[1].ranking[0].score)}
    return {voice: name for name, voice in owners.items() if name}


def _voice_samples(channels: Channels, turns: Sequence[Sequence[Turn]]) -> dict[str, Recording]:
    """From the middle of each voice's longest turns, which are the least likely to hold another voice."""
    taken, parts = defaultdict[str, float](float), defaultdict(list)
    for recording, its_turns in zip(channels, turns, strict=True):
        excerpts, offset = [], 0
        for start, end, voice in sorted(its_turns, key=lambda turn: turn.start - turn.end):
            if taken[voice] < _SAMPLE_SECONDS:
                taken[voice] += (length := min(end - start, _EXCERPT_SECONDS))
                excerpts.append(Turn((start + end - length) / 2, (start + end + length) / 2, voice))
        for piece in recording.pieces() if isinstance(recording, LongRecording) else [recording]:
            for start, end, voice in sorted(excerpts):
                first, last = (max(0, round(time * recording.rate) - offset) for time in (start, end))
                parts[voice].append(piece.samples[first:last].clone())  # A view would keep the whole piece alive.
            offset += len(piece.samples)
    return {voice: Recording(voice, torch.cat(samples), channels[0].rate) for voice, samples in parts.items()}
