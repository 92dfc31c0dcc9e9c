"""From a recording to short cells of speech, each with a vector that describes the voice around it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, repeat

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from ivector_torch.backend import PLDA, Scorer
from ivector_torch.core.errors import UnusableAudio
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, identity, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.precision import fastest_rounding, precision, precision_in_force
from ivector_torch.core.trials import Span
from ivector_torch.kernels.products import matmul
from ivector_torch.model import windows
from ivector_torch.model.analyzer import no_speech
from ivector_torch.model.embedders import Embedder, Embeddings, IVectorExtractor
from ivector_torch.model.extraction import measures_of, speech_check_of, vector_embedders
from ivector_torch.model.recordings import LongRecording, Recording
from ivector_torch.model.scoring import is_fused
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import scores_among, within_one_domain

Channels = Sequence[Recording | LongRecording]  # each with its own speech, on one clock

CHANNEL_SECONDS = 2.0**24  # Each channel's cells come so much later than the last one's, so all are one sequence.
_CHANNEL_WEIGHT = 0.5  # A cell's channel is a further dimension: strong evidence, though a voice may be on several.
PAUSE_SECONDS = 0.15  # A longer pause ends a phrase. No window crosses it, and another speaker may well begin there.
_CELL_SECONDS = 0.55  # Speech is cut into cells of up to this length, and each cell gets one speaker.
_WINDOW_SECONDS = 1.3  # A cell's vector comes from the cells whose middles lie in a window around its own.
_EMPHASIS = 0.35  # Each direction of a PLDA is scaled by its between-speaker variance to this power.
_LEAST_BETWEEN_VARIANCE = 0.5  # Our PLDAs are smoothed to this, and an imported one is not.
_VOICE_SECONDS = 20.0  # A voice's i-vector has the precision of so much speech,
_RATED_SECONDS = 5.0  # and is scored as at most so much: a fusion has seen few longer recordings.
_ROOM_SHARE = 0.5  # So much of the voices' mean is taken for what they share, where no back end knows of channels.
_USUAL_RATIO = 2.0  # About what a fusion gives two voices that are in doubt.


@dataclass(frozen=True)
class Cells:
    starts: Tensor  # [T], in seconds, on the CPU
    ends: Tensor  # [T]
    vectors: Tensor  # [T, K], of unit length, about the recording's mean
    embeddings: Sequence[Tensor]  # [T, R] for each view. Their mean over a voice's cells is that voice's embedding
    system: IVectorSystem  # whose they are

    @property
    def seconds(self) -> Tensor:
        """Of each cell, beside the vectors."""
        return send(self.ends - self.starts, self.vectors.device).to(self.vectors.dtype)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, span: slice) -> "Cells":
        embeddings = [view[span] for view in self.embeddings]
        return Cells(self.starts[span], self.ends[span], self.vectors[span], embeddings, self.system)


@fitting
def speech_cells(system: IVectorSystem, channels: Channels, segments: Sequence[Span] = ()) -> Cells:
    """Of each channel in turn. Silero finds the speech within any `segments`, whatever the system's own detector."""
    chosen = networks_of(system) or range(len(system.subsystems))
    embedders = [vector_embedders(system)[number] for number in chosen]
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
    seconds, reach = send(ends - starts, system.device).float(), _window_cells(starts, ends)
    coordinates, embeddings = [], []
    for number, embedder, values in zip(chosen, embedders, columns, strict=True):
        # A recording has one channel, so its windows take the back end that was trained without simulated ones.
        scorer, of_cells = system.subsystems[number].scorers[-1], values
        if extractor := embedder.extractor:
            offsets, of_cells = _cell_ivectors(extractor, values, seconds)
            values = _window_means(offsets, seconds, *reach)
            if projection := getattr(scorer, "projection", None):
                values = values + projection.mean  # which it takes off again
        embeddings.append(of_cells)
        if embedder.role.scores_wide_band:
            coordinates.append(voice_coordinates(scorer, values))
    vectors = centred_directions(coordinates, seconds)
    if (numbers := (ends / CHANNEL_SECONDS).long()).any():
        vectors = torch.cat([vectors, send(_CHANNEL_WEIGHT * one_hot(numbers), vectors.device).to(vectors)], 1)
    return Cells(starts, ends, vectors, embeddings, system)


def compare_voices(system: IVectorSystem, voices: list[Tensor], seconds: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and the log-likelihood ratios [S, S] of whole voices, from their `Cells.embeddings` [S, R].

    The ratios are a fusion's, which has learned to tell a change of channel from one of voice, or else a guess. They
    are those from before any adapting, and have no ceiling: it is there for strangers who share a channel by chance.
    """
    judge, is_network = system.domain.former if system.domain else system, bool(networks_of(system))
    if is_network:
        directions = centred_directions([normalize(rows) for rows in voices], seconds, _ROOM_SHARE)
    else:
        robust = [embedder.role.is_robust and embedder.role.scores_wide_band for embedder in system.embedders]
        views = compress(zip(judge.subsystems, voices, strict=True), robust if any(robust) else repeat(True))
        directions = centred_directions([voice_coordinates(view.scorer, rows) for view, rows in views], seconds, 0)
    cosines = directions @ directions.T
    if is_network or not is_fused(judge):
        return cosines, torch.full_like(cosines, _USUAL_RATIO)
    embeddings = embeddings_of_excerpts(system, voices, seconds.clamp_max(_RATED_SECONDS))
    combiner = within_one_domain(judge.combiner)
    traits = combiner.prepare(embeddings, None)
    return cosines, combiner(scores_among(judge.subsystems, voices, None), traits, traits, None).to(cosines)


def embeddings_of_excerpts(system: IVectorSystem, vectors: list[Tensor], seconds: Tensor) -> Embeddings:
    """From each view's vectors [N, R]. The band is unknown, and a system that routes by gender takes the first."""
    conditions = torch.stack([seconds, torch.full_like(seconds, torch.nan)], 1)
    return Embeddings(vectors, conditions, seconds.new_zeros(len(seconds), len(measures_of(system)) - len(vectors)))


def _measured(embedders: Sequence[Embedder], features: Sequence[Frames], bounds: Tensor) -> list[Tensor]:
    """For each embedder the sums of the cells with these `bounds` [2, T], or else the vectors of their windows."""
    has_plain_view = not all(embedder.role.is_robust for embedder in embedders)
    (first, last), columns = _window_cells(*bounds), []
    for embedder, frames in zip(embedders, features, strict=True):
        if extractor := embedder.extractor:
            frames = _less_phrase_means(frames) if has_plain_view and embedder.role.is_robust else frames
            with precision(precision_in_force(fastest_rounding(frames.values.device))):  # A cell is far noisier.
                columns.append(windows.cell_sums(extractor, frames, *windows.rows_at(frames, bounds)))
        else:
            columns.append(windows.embed_spans(embedder, frames, torch.stack([bounds[0, first], bounds[1, last - 1]])))
    return columns


def networks_of(system: IVectorSystem) -> list[int]:
    """The positions of its pretrained views. They diarize without the help of any others."""
    return [number for number, embedder in enumerate(system.embedders) if embedder.is_pretrained]


def pauses_before(starts: Tensor, ends: Tensor) -> Tensor:
    """The seconds without speech before each cell. Before the first they are infinite."""
    return starts - pad(ends, (1, 0), value=-torch.inf)[:-1]


def _cut(times: Tensor, segments: Sequence[Span]) -> Tensor:
    """Each unbroken run of frames becomes equal cells. Returns their starts and their ends, [2, T]."""
    times = times[torch.searchsorted(times.new_tensor(segments or [(0, torch.inf)]).flatten(), times) % 2 == 1]
    hop = float(times.diff().median()) if len(times) > 1 else 0.01  # A user's front end does not state its hop.
    begins_run = pauses_before(times, times) > 1.5 * hop
    run_starts, run_ends = times[begins_run] - hop / 2, times[begins_run.roll(-1)] + hop / 2
    counts = ((run_ends - run_starts) / _CELL_SECONDS).ceil().long()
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


def _cell_ivectors(extractor: IVectorExtractor, sums: Tensor, seconds: Tensor) -> tuple[Tensor, Tensor]:
    """[T, R] twice: about how far each cell's i-vector lies from the recording's, and the cell's `Cells.embeddings`.

    All cells share one precision matrix, that of the recording's mix of sounds, so their i-vectors can be averaged.
    The statistics are first centred on the recording, so that its channel adds no error.
    """
    subspace = extractor.subspace
    counts, projected = sums.split([len(subspace.matrix), subspace.rank], 1)
    of_all, prior = subspace.precisions(counts.sum(0, keepdim=True)).dense()[0], identity(subspace.rank, sums)
    whole = torch.linalg.solve(of_all, projected.sum(0))[None]
    explained = ((subspace.offsets(whole)[0] / subspace.variances)[:, None] @ subspace.matrix)[:, 0]  # [C, R]
    rates, per_second = (projected - counts @ explained) / seconds[:, None], (of_all - prior) / seconds.sum()
    of_cells, of_voices = (matmul(rates, (per_second + prior / t).inverse()) for t in (_CELL_SECONDS, _VOICE_SECONDS))
    return subspace.read_out(of_cells), subspace.read_out(whole + of_voices)


def _window_means(values: Tensor, seconds: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Of the cells [T, R] from `first` [T] up to `last` [T]. A window's own cell counts twice, which sharpens turns."""
    weighted = pad(values, (1, 0), value=1) * seconds[:, None]
    totals = windows.sums_between(weighted, first, last) + weighted
    return totals[:, 1:] / totals[:, :1]


def voice_coordinates(scorer: Scorer, vectors: Tensor, emphasis: float = _EMPHASIS) -> Tensor:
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
