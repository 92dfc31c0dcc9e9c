"""From a recording to short cells of speech, each with a vector that describes the voice around it."""

import dataclasses
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.backend import PLDA, Projection
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import send
from ivector_torch.model.analyzer import Piece
from ivector_torch.model.embedders import embedder_analyzer, extractors_among
from ivector_torch.model.extraction import speech_check_of
from ivector_torch.model.recordings import LongRecording, Recording
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem
from ivector_torch.model.windows import analyse_one, cell_sums, frame_times, ivectors_of, sums_between


@dataclass(frozen=True)
class Settings:
    """Chosen on the development conversations of docs/diarization.md. scripts/tune_diarization.py searches again."""

    cell_seconds: float = 0.5  # Speech is cut into cells of about this length, and each cell gets one speaker.
    window_seconds: float = 1.4  # A cell's vector comes from the cells whose middles lie in a window around its own.
    pause_seconds: float = 0.15  # A longer pause ends a window, and is a likely place for another speaker to begin.
    emphasis: float = 0.5  # Each direction of the PLDA is scaled by its between-speaker variance to this power.

    block_seconds: float = 150.0  # So much speech is clustered at once. The speakers of the blocks are then linked.
    initial_seconds: float = 5.0  # A block starts with a cluster for every so much speech.
    kept_per_round: float = 0.7  # Between two runs of VBx, merges leave at least this share of the clusters.
    # The mean of n seconds of one voice lies at a squared distance of about noise_seconds / n from the true voice.
    noise_seconds: float = 1.0
    least_distance: float = 0.24  # Clusters merge if their squared distance, less that noise, is below this,
    split_distance: float = 6.0  # plus this over the dimension: in few dimensions, halves of one voice lie far apart.
    # With less speech than is ample they do too, so this times (1 / seconds − 1 / ample_seconds) is also added.
    short_distance: float = 5.0
    ample_seconds: float = 20.0
    linking_distance: float = 0.16  # The same across blocks, where no search for a split has widened the distances.
    least_share: float = 0.03  # Of a block's speech. A smaller cluster is mostly a repeated word, and not a voice.

    iterations: int = 2  # Of VBx, in each run.
    evidence_per_second: float = 60.0  # This scales the log-likelihoods, as VBx's F_A does.
    prior_seconds: float = 2.0  # The prior on a voice weighs as much as this much speech, as VBx's F_B / F_A does.
    stay_in_speech: float = 0.98  # The probability that a cell keeps the last speaker; otherwise one is drawn anew.
    stay_over_pause: float = 0.8

    # Voices closer than this are scored by the whole system, each on a sample. They merge if the log-likelihood ratio
    # reaches the least one, which grows with their distance beyond `least_distance`.
    doubtful_distance: float = 0.48
    sample_seconds: float = 15.0
    least_ratio: float = -0.5
    ratio_per_distance: float = 25.0
    uncalibrated_distance: float = 0.31  # For a system without such ratios, voices merge below this.
    single_view_share: float = 0.8  # Voices lie closer in a system with one view, so its distances are this share.

    bridged_seconds: float = 1.3  # A turn goes on through a pause of up to this length.
    margin_seconds: float = 0.1  # A turn reaches so far into the pauses around it.

    def for_single_view(self) -> "Settings":
        names = "least_distance", "linking_distance", "doubtful_distance", "uncalibrated_distance"
        return replace(self, **{name: self.single_view_share * getattr(self, name) for name in names})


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
def speech_cells(system: IVectorSystem, recording: Recording | LongRecording, settings: Settings) -> Cells:
    """Silero says where the speech is, also for a system that was trained with another detector."""
    parts = _subsystems_for_cells(system)
    analyzer = embedder_analyzer([part.embedder for part in parts], speech_check_of(system) or system.detector)
    analyzer = dataclasses.replace(analyzer, measures_band=False)
    found = [_cells_of(parts, piece, settings) for piece in analyse_one(analyzer, recording).pieces]
    starts, ends, *views = (torch.cat(column) for column in zip(*found, strict=True))
    del found
    return Cells(starts, ends, centred_directions(views, send(ends - starts, system.device).float()))


def _subsystems_for_cells(system: IVectorSystem) -> list[Subsystem]:
    """The default system's four small views tell one recording's voices apart nearly as well as all its views do."""
    small = [view for view in system.subsystems if view.embedder.role.is_small]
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
    extractors = extractors_among([part.embedder for part in parts])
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
