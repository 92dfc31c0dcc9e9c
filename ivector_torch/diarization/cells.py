"""From a recording to short cells of speech, each with a vector that describes the voice around it."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.backend import PLDA, Projection
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import send
from ivector_torch.diarization.settings import Settings
from ivector_torch.frontend.views import roles_of
from ivector_torch.systems.analysis import Piece
from ivector_torch.systems.embedders import IVectorExtractor, analyzer_for
from ivector_torch.systems.recordings import LongRecording, Recording
from ivector_torch.systems.subsystem import Subsystem
from ivector_torch.systems.verifier import Verifier
from ivector_torch.systems.windows import analyse_one, cell_sums, frame_times, ivectors_of, sums_between

_ENOUGH_VIEWS = 4
_LEAST_BETWEEN_VARIANCE = 0.5  # Our PLDAs are smoothed to this, and an imported one is not.


@dataclass(frozen=True)
class Cells:
    starts: Tensor  # [T], in seconds, on the CPU
    ends: Tensor  # [T]
    vectors: Tensor  # [T, K], of unit length, about the recording's mean

    @property
    def seconds(self) -> Tensor:
        """Of each cell, beside the vectors."""
        return send(self.ends - self.starts, self.vectors.device).to(self.vectors.dtype)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: slice) -> "Cells":
        return Cells(self.starts[which], self.ends[which], self.vectors[which])


def pauses_before(starts: Tensor, ends: Tensor) -> Tensor:
    """The seconds without speech before each cell. Before the first they are infinite."""
    return starts - pad(ends, (1, 0), value=-torch.inf)[:-1]


@fitting
def speech_cells(system: Verifier, recording: Recording | LongRecording, settings: Settings) -> Cells:
    """Silero says where the speech is, also for a system that was trained with another detector."""
    parts = _subsystems_for_cells(system)
    analyzer = analyzer_for([part.embedder for part in parts], system.guard or system.detector)
    analyzer = dataclasses.replace(analyzer, measures_band=False)
    found = [_cells_of(parts, piece, settings) for piece in analyse_one(analyzer, recording).pieces]
    starts, ends, *views = (torch.cat(column) for column in zip(*found, strict=True))
    del found
    return Cells(starts, ends, centred_directions(views, send(ends - starts, system.device).float()))


def _subsystems_for_cells(system: Verifier) -> list[Subsystem]:
    """The default system's four small views tell one recording's voices apart nearly as well as all its views do."""
    roles = roles_of(len(system.subsystems))
    small = [part for part, role in zip(system.subsystems, roles, strict=True) if role.is_small]
    return small if len(small) >= _ENOUGH_VIEWS else list(system.subsystems)


def centred_directions(views: list[Tensor], weights: Tensor) -> Tensor:
    """Each view's vectors [..., T, R] lose their mean under `weights` [..., T], and then all views count alike.

    The mean holds the room and the microphone that the speakers share. This overwrites the views.
    """
    shares = (weights / weights.sum(-1, keepdim=True))[..., None, :]
    for vectors in views:
        vectors -= shares @ vectors
        vectors /= vectors.norm(dim=-1, keepdim=True).clamp_min(1e-12) * len(views) ** 0.5
    return torch.cat(views, -1)


def voice_coordinates(subsystem: Subsystem, ivectors: Tensor, emphasis: float) -> Tensor:
    """The i-vectors [N, R] as the back end sees them, with more weight on the directions that tell speakers apart.

    A recording has one channel, so a back end that was trained without simulated channels suits it better.
    """
    scorer = subsystem.scorers[-1]
    if isinstance(scorer, PLDA):
        coordinates, between_variances = scorer.diagonal_coordinates(ivectors)
        return (coordinates * between_variances.clamp_min(_LEAST_BETWEEN_VARIANCE) ** emphasis).float()
    projection = getattr(scorer, "projection", None)
    return (projection(ivectors) if isinstance(projection, Projection) else ivectors).float()


def _cells_of(parts: list[Subsystem], piece: Piece, settings: Settings) -> list[Tensor]:
    """The starts, the ends, and each view's vectors."""
    extractors = [part.embedder for part in parts if isinstance(part.embedder, IVectorExtractor)]
    frames = [piece.frames[one.frontend.identity] for one in extractors]
    starts, ends = _cut(frame_times(frames[0]), extractors[0].frontend.hop_seconds, settings.cell_seconds)
    # Each pause is stretched to a whole window's length, so that no window reaches across it.
    pauses = (pauses_before(starts, ends) > settings.pause_seconds).cumsum(0)
    middles, half = (starts + ends) / 2 + pauses * settings.window_seconds, settings.window_seconds / 2
    first, last = torch.searchsorted(middles, middles - half), torch.searchsorted(middles, middles + half)
    views = []
    for subsystem, extractor, own in zip(parts, extractors, frames, strict=True):
        sums = cell_sums(extractor, own, *torch.searchsorted(frame_times(own), torch.stack([starts, ends])))
        ivectors = ivectors_of(extractor, sums_between(sums, first, last))
        views.append(voice_coordinates(subsystem, ivectors, settings.emphasis))
    return [starts, ends, *views]


def _cut(times: Tensor, hop: float, cell_seconds: float) -> tuple[Tensor, Tensor]:
    """Each unbroken run of frames becomes equal cells. Returns their starts and their ends."""
    hop = max(hop, float(times.diff().min())) if len(times) > 1 else hop  # A user's front end does not state its hop.
    begins_run = pauses_before(times, times) > 1.5 * hop
    run_starts, run_ends = times[begins_run] - hop / 2, times[begins_run.roll(-1)] + hop / 2
    counts = ((run_ends - run_starts) / cell_seconds).round().clamp_min(1).long()
    runs = torch.repeat_interleave(counts)
    places = torch.arange(len(runs)) - (counts.cumsum(0) - counts)[runs]
    lengths = ((run_ends - run_starts) / counts)[runs]
    return run_starts[runs] + places * lengths, run_starts[runs] + (places + 1) * lengths
