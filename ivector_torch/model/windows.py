"""The vectors of overlapping windows of one recording.

An i-vector needs only the counts N [C] and the projected statistics Σ_c T_cᵀ Σ_c⁻¹ F_c [R], and both add over time.
So the frames are cut into cells that no window divides, each cell is aligned and projected once, and a window is the
difference of two running sums of C + R numbers. Any other embedder reads each window by itself.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import kernel
from ivector_torch.core.memory import send, shrinking, spans
from ivector_torch.core.parallel import map_blocks
from ivector_torch.frontend import BaseFrontend, SpeechDetector
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND
from ivector_torch.frontend.frontend import ModuleFrontend
from ivector_torch.gmm import DiagonalGMM
from ivector_torch.kernels.products import as_factor, matmul, project
from ivector_torch.model.analyzer import MIN_FRAMES, Piece
from ivector_torch.model.embedders import Embedder, IVectorExtractor, frontend_analyzer
from ivector_torch.model.extraction import vector_embedders
from ivector_torch.model.recordings import LongRecording, Recording
from ivector_torch.model.system import IVectorSystem
from ivector_torch.tv import Subspace

_LEAST_SECONDS = MIN_FRAMES / DECISIONS_PER_SECOND  # A window with less speech has no vector, as for `embed`.
_LEAST_HOP = 1 / DECISIONS_PER_SECOND
_FRAMES_AT_ONCE = 2**13  # This bounds the posteriors in memory when the cells are long.
_WINDOWS_AT_ONCE = 256


def windows(
    system: IVectorSystem, recording: Recording | LongRecording, window: float, hop: float
) -> tuple[Tensor, Tensor]:
    """The middle [N] in seconds and the vector [N, R] of each window that has speech."""
    for name, seconds, least in (("window", window, _LEAST_SECONDS), ("hop", hop, _LEAST_HOP)):
        if not least <= seconds < math.inf:
            raise InputError(f"{name}={seconds}: must be {least} seconds or more, and finite")
    embedders, window = vector_embedders(system), min(window, recording.seconds)
    starts = hop * torch.arange(int((recording.seconds - window) / hop + 1e-6) + 1, dtype=torch.float64)
    bounds = torch.stack([starts, starts + window]).round(decimals=6)  # An end may equal a later start.
    frame_seconds, middles, vectors = _frontend_of(embedders[0]).hop_seconds, [], []
    for finished, views in _finished_windows(timed_frames(embedders, recording, system.detector), bounds):
        speech = rows_at(views[0], finished).diff(dim=0)[0] * frame_seconds
        if (spoken := finished[:, speech > _LEAST_SECONDS - 1e-3]).numel():
            middles.append(spoken[0] + window / 2)
            pairs = zip(embedders, views, strict=True)
            vectors.append(torch.cat([embed_spans(embedder, frames, spoken) for embedder, frames in pairs], 1))
    nothing = torch.empty(0, sum(embedder.dimension for embedder in embedders), device=system.device)
    return send(torch.cat([starts[:0], *middles]), system.device), torch.cat(vectors or [nothing])


def _finished_windows(pieces: Iterator[list[Frames]], bounds: Tensor) -> Iterator[tuple[Tensor, list[Frames]]]:
    """After each piece: the bounds [2, n] of the windows that no later frame falls into, and each view's frames."""
    views = next(pieces)
    for later in pieces:
        done = int((bounds[1] <= frame_times(views[0])[-1:]).sum()) if len(views[0].values) else 0
        yield bounds[:, :done], views
        bounds = bounds[:, done:]
        needed = [frame_times(frames) >= bounds[0, :1].sum() for frames in views]
        views = [
            Frames.pack([old.values[rows]], [frame_times(old)[rows].to(new.values.device)]) + new
            for old, rows, new in zip(views, needed, later, strict=True)
        ]
    yield bounds, views


class _Blocks(nn.Module):
    """Samples as frames, so that they have times and speech decisions as features do."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, samples: Tensor) -> Tensor:
        return samples.unfold(1, self.size, self.size)


def _frontend_of(embedder: Embedder) -> BaseFrontend:
    if embedder.frontends:
        return embedder.frontends[0]
    size = embedder.sample_rate // DECISIONS_PER_SECOND
    return ModuleFrontend(_Blocks(size), embedder.sample_rate, size).to(embedder.get_buffer("placement"))


def timed_frames(
    embedders: Sequence[Embedder], recording: Recording | LongRecording, detector: SpeechDetector | None
) -> Iterator[list[Frames]]:
    """For each piece of the recording, the frames of speech that each embedder reads."""
    frontends = list(map(_frontend_of, embedders))
    analyzer = dataclasses.replace(frontend_analyzer(frontends, detector), measures_band=False)
    for piece in analyzer([recording]).require_usable().pieces:
        yield [piece.frames[frontend.identity] for frontend in frontends]


def frame_times(frames: Frames) -> Tensor:
    """On the CPU, where windows are planned, and in double precision."""
    assert frames.times is not None
    return frames.times.detach().cpu().double()


def rows_at(frames: Frames, seconds: Tensor) -> Tensor:
    """For each time, the first frame that is not before it."""
    return torch.searchsorted(frame_times(frames), seconds.contiguous())


def embed_spans(embedder: Embedder, frames: Frames, bounds: Tensor) -> Tensor:
    """The vectors [n, R] of the frames between the starts and the ends [2, n], which are in seconds."""
    rows = rows_at(frames, bounds)
    if extractor := embedder.extractor:
        edges, cells = rows.unique(return_inverse=True)
        return ivectors_of(extractor, sums_between(cell_sums(extractor, frames, edges[:-1], edges[1:]), *cells))
    vectors: list[Any] = []
    for block in rows.T.split(_WINDOWS_AT_ONCE):
        parts = [frames.values[first:last] for first, last in block.tolist()]
        if embedder.frontends:
            piece = Piece({embedder.frontends[0].identity: Frames.pack(parts)}, [], 0)
        else:
            piece = Piece({}, [part.flatten() for part in parts], embedder.sample_rate)
        vectors.append(embedder.finish(embedder.summarize(piece)))
    return torch.cat(vectors)


@shrinking
@kernel
def cell_sums(extractor: IVectorExtractor, frames: Frames, first: Tensor, last: Tensor) -> Tensor:
    """The counts and the projected statistics [n, C + R] of the frames from `first` [n] up to `last` [n]."""
    ubm, subspace, device = extractor.ubm, extractor.subspace, extractor.subspace.matrix.device
    lengths = last - first
    if not (len(frames.values) and len(lengths)):
        return subspace.matrix.new_zeros(len(lengths), len(subspace.matrix) + subspace.rank)
    # A GPU's scoring rounds by default, which an i-vector tolerates only on the subspace's principal axes.
    steps, rounding = torch.arange(max(1, int(lengths.max()))), subspace.rounding if device.type == "cpu" else "float32"

    def project_block(block: slice) -> Tensor:
        rows = (first[block, None] + steps).clamp_max(len(frames.values) - 1)
        padded, is_real = embedding(send(rows, device), frames.values), steps < lengths[block, None]
        if type(ubm) is DiagonalGMM:  # Its own `statistics` is made for a few long utterances, and is slower here.
            moments, _ = ubm.moments(padded, is_real, second_order=False)
            weights = extractor._derived(rounding, lambda: as_factor(_projection_of_moments(ubm, subspace), rounding))
            return torch.cat([moments[..., 0], matmul(moments.flatten(1), weights, rounding)], 1)
        sums = ubm.statistics(Frames(padded[is_real], lengths[block]), second_order=False)
        return torch.cat([sums.counts, project(sums.first, subspace.variances.reciprocal(), subspace.matrix)], 1)

    size = subspace.batch_size if device.type != "cpu" else min(subspace.batch_size, _FRAMES_AT_ONCE // len(steps) + 1)
    return torch.cat(list(map_blocks(project_block, spans(len(lengths), size), device)))


def _projection_of_moments(ubm: DiagonalGMM, subspace: Subspace) -> Tensor:
    """[C (1 + D), R]: from Σ γ [1, x] about the mixture's centre to the projected statistics, in one product."""
    scaled = subspace.matrix / subspace.variances[..., None]
    return torch.cat([(ubm.centre - ubm.means)[:, None] @ scaled, scaled], 1).flatten(0, 1)


def sums_between(cells: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Of the cells [n, K] from `first` [m] up to `last` [m]. Differences of running sums need double precision."""
    running = pad(cells, (0, 0, 1, 0)).cumsum(0, dtype=torch.float64)
    return (running[send(last, cells.device)] - running[send(first, cells.device)]).to(cells.dtype)


@shrinking
@kernel
def ivectors_of(extractor: IVectorExtractor, sums: Tensor) -> Tensor:
    """From `cell_sums`, or sums of them: [n, C + R] to [n, R]."""
    subspace = extractor.subspace
    counts, projected = sums.split([len(subspace.matrix), subspace.rank], 1)
    blocks = spans(len(sums), subspace.batch_size)
    solved = (subspace.precisions(counts[rows].contiguous()).solve(projected[rows].contiguous()) for rows in blocks)
    return subspace.read_out(torch.cat([projected[:0], *(solution.values for solution in solved)]))
