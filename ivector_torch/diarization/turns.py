"""Who spoke when, in one recording."""

import numbers

import torch
from torch import Tensor

from ivector_torch.backend.clustering import agglomerate
from ivector_torch.backend.labels import number_speakers
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import send
from ivector_torch.core.turns import Turn
from ivector_torch.diarization.cells import Cells, pauses_before, speech_cells
from ivector_torch.diarization.clustering import Voices, find_speakers
from ivector_torch.diarization.names import with_names
from ivector_torch.diarization.settings import Settings
from ivector_torch.diarization.voices import embed_voices
from ivector_torch.systems.recordings import LongRecording, Recording
from ivector_torch.systems.speakers import Speakers
from ivector_torch.systems.verifier import Verifier
from ivector_torch.systems.windows import extractors_of

MOST_SPEAKERS = 100  # The largest `num_speakers`.
_NEVER = -1e6  # A score that no mean with others lifts to zero.


def require_diarizable(system: Verifier, speakers: Speakers | None, num_speakers: int | None) -> None:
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
    system: Verifier, recording: Recording | LongRecording, speakers: Speakers | None, num_speakers: int | None
) -> list[Turn]:
    """In order of time, and without overlap. The arguments have passed `require_diarizable`."""
    settings = Settings()
    turns = find_turns(system, recording, speech_cells(system, recording, settings), num_speakers, settings)
    return turns if speakers is None else with_names(turns, recording, speakers)


@fitting
def find_turns(
    system: Verifier, recording: Recording | LongRecording, cells: Cells, count: int | None, settings: Settings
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
    system: Verifier, recording: Recording | LongRecording, turns: list[Turn], distances: Tensor, settings: Settings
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
