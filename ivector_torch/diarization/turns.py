"""Who spoke when in one recording, with the names of enrolled speakers.

A voice is embedded anew from its own audio, so that it is normalised as any recording of one speaker is, and its
scores are calibrated.
"""

import dataclasses
import itertools
import numbers
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ivector_torch.backend.clustering import agglomerate
from ivector_torch.backend.scorer import number_speakers
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import send
from ivector_torch.core.trials import Turn
from ivector_torch.diarization.cells import Cells, Settings, pauses_before, speech_cells
from ivector_torch.diarization.clustering import Voices, find_speakers
from ivector_torch.model.analyzer import in_batches
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.extraction import analyzer_of, embed_batch, speech_check_of
from ivector_torch.model.recordings import LongRecording, Recording, load
from ivector_torch.model.speakers import Speakers
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.windows import extractors_of

_TURN_SECONDS = 10.0  # At most so much is taken of one turn.


def embed_voices(
    system: IVectorSystem, recording: Recording | LongRecording, turns: Sequence[Turn], seconds: float
) -> tuple[list[str], Embeddings]:
    """From about `seconds` of each voice. Returns the voices that have enough speech, and a row for each of them."""
    analyzer, voices, embedded = dataclasses.replace(analyzer_of(system), speech_check=speech_check_of(system)), [], []
    samples = [Recording(voice, own, recording.rate) for voice, own in _samples(recording, turns, seconds).items()]
    for group in in_batches(samples, lambda one: one.seconds):
        batch = analyzer(list(map(load, group)))
        voices += [one.name for position, one in enumerate(group) if position not in batch.problems]
        embedded.append(embed_batch(system, batch))
    return voices, Embeddings.concatenate(embedded)


def _samples(recording: Recording | LongRecording, turns: Sequence[Turn], seconds: float) -> dict[str, Tensor]:
    """From the middle of each voice's longest turns, which are the least likely to hold another voice."""
    taken: dict[str, float] = defaultdict(float)
    excerpts = []
    for start, end, voice in sorted(turns, key=lambda turn: turn.start - turn.end):
        if taken[voice] < seconds:
            taken[voice] += (length := min(end - start, _TURN_SECONDS))
            excerpts.append(Turn((start + end - length) / 2, (start + end + length) / 2, voice))
    parts, offset = defaultdict(list), 0
    for piece in recording.pieces() if isinstance(recording, LongRecording) else [recording]:
        for start, end, voice in sorted(excerpts):
            first, last = (max(0, round(time * recording.rate) - offset) for time in (start, end))
            parts[voice].append(piece.samples[first:last].clone())  # A view would keep the whole piece alive.
        offset += len(piece.samples)
    return {voice: torch.cat(own) for voice, own in parts.items()}


_SAMPLE_SECONDS = 30.0  # A voice is judged on so much of its speech.
# A recording has several voices that could each be mistaken, so a name needs more than even odds.
_LEAST_PROBABILITY = 0.9


def with_names(turns: Sequence[Turn], recording: Recording | LongRecording, speakers: Speakers) -> list[Turn]:
    """Each name goes to one voice at most. The other voices become unknown1, unknown2 and so on."""
    voices, embeddings = embed_voices(speakers.system, recording, turns, _SAMPLE_SECONDS)
    best = {voice: one.ranking[0] for voice, one in zip(voices, speakers.identify_each(embeddings, top=1), strict=True)}
    names: dict[str, str] = {}
    for voice in sorted(best, key=lambda voice: -best[voice].score):
        if (best[voice].probability or 0) >= _LEAST_PROBABILITY and best[voice].name not in names.values():
            names[voice] = best[voice].name
    enrolled = set(speakers.names)
    strangers = (name for number in itertools.count(1) if (name := f"unknown{number}") not in enrolled)
    for turn in turns:
        names[turn.speaker] = names.get(turn.speaker) or next(strangers)
    return [turn._replace(speaker=names[turn.speaker]) for turn in turns]


MOST_SPEAKERS = 100  # The largest `num_speakers`.
_NEVER = -1e6  # A score that no mean with others lifts to zero.


def require_diarizable(system: IVectorSystem, speakers: Speakers | None, num_speakers: int | None) -> None:
    extractors_of(system)
    if num_speakers is not None and not (
        isinstance(num_speakers, numbers.Integral) and 1 <= num_speakers <= MOST_SPEAKERS
    ):
        raise InputError(f"num_speakers={num_speakers!r}: must be a whole number from 1 to {MOST_SPEAKERS}")
    if speakers is None:
        return
    if not isinstance(speakers, Speakers):
        raise InputError(f"speakers={speakers!r}: expected a Speakers or its file. A count goes in num_speakers=")
    if not len(speakers):
        raise InputError("speakers: nobody is enrolled")
    if not speakers.system.calibrated:
        raise InputError(
            "this model's scores are not calibrated, so it cannot tell enrolled speakers from strangers: "
            "calibrate it first, or leave out speakers="
        )


@torch.no_grad()
def diarize(
    system: IVectorSystem, recording: Recording | LongRecording, speakers: Speakers | None, num_speakers: int | None
) -> list[Turn]:
    """In order of time, and without overlap. The arguments have passed `require_diarizable`."""
    settings = Settings()
    turns = find_turns(system, recording, speech_cells(system, recording, settings), num_speakers, settings)
    return turns if speakers is None else with_names(turns, recording, speakers)


@fitting
def find_turns(
    system: IVectorSystem, recording: Recording | LongRecording, cells: Cells, count: int | None, settings: Settings
) -> list[Turn]:
    """From the recording's cells. With `count` there are that many speakers."""
    settings = settings.for_single_view() if len(system.subsystems) == 1 else settings
    labels = number_speakers(find_speakers(cells, count, settings).tolist())
    if count is None:
        distances = Voices.of(cells, send(labels, system.device), settings).distances().cpu().double()
        if system.calibrated:
            turns = turns_of(cells, labels, recording.seconds, settings)
            margins = _margins_by_score(system, recording, turns, distances, settings)
        else:
            margins = settings.uncalibrated_distance - distances
        labels = agglomerate(margins)[labels]
    return turns_of(cells, labels, recording.seconds, settings)


def _margins_by_score(
    system: IVectorSystem,
    recording: Recording | LongRecording,
    turns: list[Turn],
    distances: Tensor,
    settings: Settings,
) -> Tensor:
    """[S, S]: positive for two voices that are fairly close, and that the whole system takes for one speaker's.

    A voice moves when its speaker changes their place or their tone, and the system is trained to overlook that.
    """
    is_close, ratios = distances < settings.doubtful_distance, torch.zeros_like(distances)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(turn.speaker for turn in turns))}
    is_doubtful = is_close.any(1).tolist()
    if doubtful := [turn for turn in turns if is_doubtful[numbers[turn.speaker]]]:
        voices, embeddings = embed_voices(system, recording, doubtful, settings.sample_seconds)
        if len(voices) > 1:
            rows = torch.tensor([numbers[voice] for voice in voices])
            ratios[rows[:, None], rows] = system.score(system.enroll(embeddings), embeddings).to(ratios)
    needed = settings.least_ratio + settings.ratio_per_distance * (distances - settings.least_distance).clamp_min(0)
    return (ratios - needed).where(is_close, _NEVER)


def turns_of(cells: Cells, labels: Tensor, duration: float, settings: Settings) -> list[Turn]:
    """Runs of cells with one speaker, to the millisecond. The speakers are numbered in the order that they appear."""
    labels, pauses = labels.cpu(), pauses_before(cells.starts, cells.ends)
    is_first = (labels != labels.roll(1)) | (pauses > settings.bridged_seconds)
    margins = (pauses[is_first] / 2).clamp(0, settings.margin_seconds)
    starts = (cells.starts[is_first] - margins).clamp_min(0).round(decimals=3)
    ends = (cells.ends[is_first.roll(-1)] + margins.roll(-1)).round(decimals=3)
    ends = ends.minimum(torch.cat([starts[1:], starts.new_tensor([int(1000 * duration) / 1000])]))
    names = [f"speaker{number + 1}" for number in number_speakers(labels[is_first].tolist()).tolist()]
    return list(map(Turn, starts.tolist(), ends.tolist(), names))
