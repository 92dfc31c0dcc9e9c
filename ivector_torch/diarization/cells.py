"""From a recording to short cells of speech, each with a vector that describes the voice around it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ivector_torch.backend import PLDA, Scorer
from ivector_torch.core.errors import UnusableAudio
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.trials import Span
from ivector_torch.model import windows
from ivector_torch.model.analyzer import no_speech
from ivector_torch.model.embedders import Embedder, IVectorExtractor
from ivector_torch.model.extraction import speech_check_of, vector_embedders
from ivector_torch.model.recordings import LongRecording, Recording
from ivector_torch.model.system import IVectorSystem

Channels = Sequence[Recording | LongRecording]  # each with its own speech, on one clock

CHANNEL_SECONDS = 2.0**24  # Each channel's cells come so much later than the last one's, so all are one sequence.
_CHANNEL_WEIGHT = 0.5  # A cell's channel is a further dimension: strong evidence, though a voice may be on several.
PAUSE_SECONDS = 0.15  # A longer pause ends a phrase. No window crosses it, and another speaker may well begin there.
_CELL_SECONDS = 0.5  # Speech is cut into cells of about this length, and each cell gets one speaker.
_WINDOW_SECONDS = 1.4  # A cell's vector comes from the cells whose middles lie in a window around its own.
_EMPHASIS = 0.3  # Each direction of a PLDA is scaled by its between-speaker variance to this power.
_LEAST_BETWEEN_VARIANCE = 0.5  # Our PLDAs are smoothed to this, and an imported one is not.


class CellSums(NamedTuple):
    """One view's statistics, which give the i-vector of any set of cells."""

    extractor: IVectorExtractor
    scorer: Scorer
    sums: Tensor  # [T, C + R]

    def voices(self, labels: Tensor, count: int) -> Tensor:
        """[count, K]: the i-vector of all the cells with each label, as the back end sees it."""
        ivectors = windows.ivectors_of(self.extractor, sum_by(self.sums, labels, count))
        return voice_coordinates(self.scorer, ivectors, _EMPHASIS)


@dataclass(frozen=True)
class Cells:
    starts: Tensor  # [T], in seconds, on the CPU
    ends: Tensor  # [T]
    vectors: Tensor  # [T, K], of unit length, about the recording's mean
    views: tuple[CellSums, ...] = ()  # none unless the vectors are i-vectors

    @property
    def seconds(self) -> Tensor:
        """Of each cell, beside the vectors."""
        return send(self.ends - self.starts, self.vectors.device).to(self.vectors.dtype)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, span: slice) -> "Cells":
        views = tuple(view._replace(sums=view.sums[span]) for view in self.views)
        return Cells(self.starts[span], self.ends[span], self.vectors[span], views)


@fitting
def speech_cells(system: IVectorSystem, channels: Channels, segments: Sequence[Span] = ()) -> Cells:
    """Of each channel in turn. Silero finds the speech within any `segments`, whatever the system's own detector."""
    chosen, all_embedders = _chosen_views(system), vector_embedders(system)
    embedders, views = [all_embedders[number] for number in chosen], [system.subsystems[number] for number in chosen]
    detector, pieces, problems = speech_check_of(system) or system.detector, [], []
    for number, recording in enumerate(channels):
        try:
            for features in windows.timed_frames(embedders, recording, detector):
                if (bounds := _cut(windows.frame_times(features[0]), segments)).numel():
                    pieces.append([*(bounds + number * CHANNEL_SECONDS), *_measured(embedders, features, bounds)])
        except UnusableAudio as problem:
            problems.append(problem)
    if not pieces:
        raise problems[0] if problems else no_speech(channels[0].name)
    starts, ends, *columns = map(torch.cat, zip(*pieces, strict=True))
    del pieces
    coordinates, sums = [], []
    for view, values in zip(views, columns, strict=True):
        # A recording has one channel, so its windows take the back end that was trained without simulated ones.
        if extractor := view.embedder.extractor:
            sums.append(CellSums(extractor, view.scorer, values))
            values = _window_offsets(extractor, values, *_window_cells(starts, ends))
            if projection := getattr(view.scorers[-1], "projection", None):
                values = values + projection.mean  # which it takes off again
        coordinates.append(voice_coordinates(view.scorers[-1], values, _EMPHASIS))
    vectors = centred_directions(coordinates, send(ends - starts, system.device).float())
    if (numbers := (ends / CHANNEL_SECONDS).long()).any():
        vectors = torch.cat([vectors, send(_CHANNEL_WEIGHT * one_hot(numbers), vectors.device).to(vectors)], 1)
    # Whole voices are compared in the views that serve in any band, which know the most channels.
    judges = [view for view in sums if view.extractor.role.scores_narrow_band and view.extractor.role.has_clean_backend]
    return Cells(starts, ends, vectors, tuple(judges or sums))


def _measured(embedders: Sequence[Embedder], features: Sequence[Frames], bounds: Tensor) -> Iterator[Tensor]:
    """For each embedder the sums of the cells with these `bounds` [2, T], or else the vectors of their windows."""
    has_plain_view = not all(embedder.role.is_robust for embedder in embedders)
    first, last = _window_cells(*bounds)
    for embedder, frames in zip(embedders, features, strict=True):
        if extractor := embedder.extractor:
            frames = _less_phrase_means(frames) if has_plain_view and embedder.role.is_robust else frames
            yield windows.cell_sums(extractor, frames, *windows.rows_at(frames, bounds))
        else:
            yield windows.embed_spans(embedder, frames, torch.stack([bounds[0, first], bounds[1, last - 1]]))


def _chosen_views(system: IVectorSystem) -> list[int]:
    """A pretrained network needs no help. Of several views, the large ones of the wide band add more time than use."""
    roles = [embedder.role for embedder in system.embedders]
    pretrained = [number for number, embedder in enumerate(system.embedders) if embedder.is_pretrained]
    quick = [n for n, role in enumerate(roles) if (role.is_small or role.scores_narrow_band) and role.scores_wide_band]
    return pretrained or quick or list(range(len(roles)))


def pauses_before(starts: Tensor, ends: Tensor) -> Tensor:
    """The seconds without speech before each cell. Before the first they are infinite."""
    return starts - pad(ends, (1, 0), value=-torch.inf)[:-1]


def _cut(times: Tensor, segments: Sequence[Span]) -> Tensor:
    """Each unbroken run of frames becomes equal cells. Returns their starts and their ends, [2, T]."""
    times = times[torch.searchsorted(times.new_tensor(segments or [(0, torch.inf)]).flatten(), times) % 2 == 1]
    hop = float(times.diff().median()) if len(times) > 1 else 0.01  # A user's front end does not state its hop.
    begins_run = pauses_before(times, times) > 1.5 * hop
    run_starts, run_ends = times[begins_run] - hop / 2, times[begins_run.roll(-1)] + hop / 2
    counts = ((run_ends - run_starts) / _CELL_SECONDS).round().clamp_min(1).long()
    runs = torch.repeat_interleave(counts)
    places = torch.arange(len(runs)) - (counts.cumsum(0) - counts)[runs]
    return run_starts[runs] + torch.stack([places, places + 1]) * ((run_ends - run_starts) / counts)[runs]


def _window_cells(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's window runs from the first of these cells [T] up to the second."""
    # Each pause is stretched to a whole window's length, so that no window reaches across it.
    middles = (starts + ends) / 2 + _WINDOW_SECONDS * (pauses_before(starts, ends) > PAUSE_SECONDS).cumsum(0)
    half = _WINDOW_SECONDS / 2
    return torch.searchsorted(middles, middles - half), torch.searchsorted(middles, middles + half)


def _less_phrase_means(frames: Frames) -> Frames:
    """The recording's mean would leave in each speaker's own microphone, which a robust view is there to ignore."""
    times = windows.frame_times(frames)
    phrases = (pauses_before(times, times) > PAUSE_SECONDS).cumsum(0) - 1
    sizes = send(phrases.bincount(), frames.values.device)
    means = sum_by(frames.values, phrases, len(sizes)) / sizes[:, None]
    return Frames(frames.values - means[send(phrases, means.device)], frames.lengths, frames.times)


def _window_offsets(extractor: IVectorExtractor, sums: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """[T, R]: about how far each window's i-vector lies from the whole recording's.

    All windows share one precision matrix, that of a window with the recording's mix of sounds, which saves a
    factorisation for each. The statistics are first centred on the recording, so that its channel adds no error.
    """
    subspace = extractor.subspace
    counts, projected = sums.split([len(subspace.matrix), subspace.rank], 1)
    whole = subspace.precisions(counts.sum(0, keepdim=True)).solve(projected.sum(0, keepdim=True)).values
    explained = torch.einsum("cd,cdr->cr", subspace.offsets(whole)[0] / subspace.variances, subspace.matrix)
    totals = windows.sums_between(torch.cat([counts.sum(1, True), projected - counts @ explained], 1), first, last)
    usual_frames = totals[:, 0].mean()
    precision = subspace.precisions(counts.sum(0, keepdim=True) * usual_frames / counts.sum()).dense()[0]
    scaled = totals[:, 1:] * usual_frames / totals[:, :1].clamp_min(1)
    return subspace.read_out(torch.linalg.solve(precision, scaled, left=False))


def voice_coordinates(scorer: Scorer, vectors: Tensor, emphasis: float) -> Tensor:
    """The vectors [N, R] as the back end sees them, with more weight on the directions that tell speakers apart."""
    if isinstance(scorer, PLDA):
        coordinates, between_variances = scorer.diagonal_coordinates(vectors)
        return (coordinates * between_variances.clamp_min(_LEAST_BETWEEN_VARIANCE) ** emphasis).float()
    projection = getattr(scorer, "projection", None)
    return (projection(vectors) if projection else vectors).float()


def centred_directions(views: list[Tensor], weights: Tensor, share: float = 1.0) -> Tensor:
    """Each view's vectors [..., T, R] lose a `share` of their mean under `weights` [..., T], and then count alike.

    The mean holds the room and the microphone that the speakers share. This overwrites the views.
    """
    shares = (share * weights / weights.sum(-1, keepdim=True))[..., None, :]
    for vectors in views:
        vectors -= shares @ vectors
        vectors /= vectors.norm(dim=-1, keepdim=True).clamp_min(1e-12) * len(views) ** 0.5
    return torch.cat(views, -1)
