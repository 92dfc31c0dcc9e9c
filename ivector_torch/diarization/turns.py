"""Who spoke when, in one recording."""

import numbers

import torch
from torch import Tensor

from ivector_torch.backend.labels import number_speakers
from ivector_torch.core.errors import InputError
from ivector_torch.core.turns import Turn
from ivector_torch.diarization.cells import Cells, pauses_before, speech_cells
from ivector_torch.diarization.clustering import find_speakers
from ivector_torch.diarization.names import with_names
from ivector_torch.diarization.settings import Settings
from ivector_torch.systems.recordings import LongRecording, Recording
from ivector_torch.systems.speakers import Speakers
from ivector_torch.systems.verifier import Verifier
from ivector_torch.systems.windows import extractors_of

MOST_SPEAKERS = 100  # That can be asked for.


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
    cells = speech_cells(system, recording, settings)
    turns = turns_of(cells, find_speakers(cells, num_speakers, settings), recording.seconds, settings)
    return turns if speakers is None else with_names(turns, recording, speakers)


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
