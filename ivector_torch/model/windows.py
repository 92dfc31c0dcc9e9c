"""The i-vectors of overlapping windows, from one pass over the frames.

An i-vector needs only the counts N [C] and the projected statistics Σ_c T_cᵀ Σ_c⁻¹ F_c [R], and both add over time.
So the frames are cut into cells that no window divides, each cell is aligned and projected once, and a window is the
difference of two running sums of C + R numbers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import kernel
from ivector_torch.core.memory import send, shrinking
from ivector_torch.core.parallel import map_blocks
from ivector_torch.core.spans import spans
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND
from ivector_torch.gmm import Aligner, DiagonalGMM, Statistics
from ivector_torch.kernels.products import project
from ivector_torch.model.analyzer import MIN_FRAMES, Analyzer, Batch, Piece
from ivector_torch.model.embedders import IVectorExtractor, only_ivectors
from ivector_torch.model.extraction import analyzer_of
from ivector_torch.model.recordings import LongRecording, Recording
from ivector_torch.model.system import IVectorSystem

LEAST_SECONDS = MIN_FRAMES / DECISIONS_PER_SECOND  # A window with less speech has no vector, as for `embed`.
_LEAST_HOP = 1 / DECISIONS_PER_SECOND
_FRAMES_AT_ONCE = 2**14  # This bounds the posteriors in memory when the cells are long.


def extractors_of(system: IVectorSystem) -> list[IVectorExtractor]:
    return only_ivectors(system.embedders, "windows and diarization need i-vectors")


def analyse_one(analyzer: Analyzer, recording: Recording | LongRecording) -> Batch:
    return analyzer([recording]).require_usable()


def frame_times(frames: Frames) -> Tensor:
    """On the CPU, where windows are planned, and in double precision."""
    assert frames.times is not None
    return frames.times.detach().cpu().double()


@shrinking
@kernel
def cell_sums(extractor: IVectorExtractor, frames: Frames, first: Tensor, last: Tensor) -> Tensor:
    """The counts and the projected statistics [n, C + R] of the frames from `first` [n] up to `last` [n]."""
    subspace, device = extractor.subspace, extractor.subspace.matrix.device
    lengths = last - first
    longest = max(1, int(lengths.max())) if len(lengths) else 1

    def project_block(block: slice) -> Tensor:
        rows = (first[block, None] + torch.arange(longest)).clamp_max(len(frames.values) - 1)
        statistics = _statistics(extractor.ubm, frames.values[send(rows, device)], lengths[block])
        projected = project(statistics.first, subspace.variances.reciprocal(), subspace.matrix)
        return torch.cat([statistics.counts, projected], 1)

    size = subspace.batch_size if device.type != "cpu" else min(subspace.batch_size, _FRAMES_AT_ONCE // longest + 1)
    nothing = subspace.matrix.new_zeros(len(lengths), len(subspace.matrix) + subspace.rank)
    if not (len(frames.values) and len(lengths)):
        return nothing
    return torch.cat(list(map_blocks(project_block, spans(len(lengths), size), device)))


def _statistics(ubm: Aligner, padded: Tensor, lengths: Tensor) -> Statistics:
    """Of cells [n, longest, D]. A mixture's own `statistics` is made for a few long utterances, and is slower here."""
    is_real = send(torch.arange(padded.shape[1]) < lengths[:, None], padded.device)
    if not isinstance(ubm, DiagonalGMM):
        return ubm.statistics(Frames(padded[is_real], lengths), second_order=False)
    posteriors = ubm(padded.flatten(0, 1)).contiguous().unflatten(0, is_real.shape) * is_real[..., None]
    counts = posteriors.sum(1)
    return Statistics(counts, (posteriors.mT @ padded).addcmul_(counts[..., None], ubm.means, value=-1))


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
    solved = (subspace.precisions(counts[one].contiguous()).solve(projected[one].contiguous()) for one in blocks)
    return torch.cat([projected[:0], *(solution.values for solution in solved)])


class _Cells(NamedTuple):
    """Of one extractor: the cells with speech that unfinished windows still need."""

    starts: Tensor  # [n], in seconds
    sums: Tensor  # [n, C + R]

    def since(self, seconds: float) -> "_Cells":
        first = int(torch.searchsorted(self.starts, seconds))
        return _Cells(self.starts[first:], self.sums[first:])

    def within(self, starts: Tensor, ends: Tensor) -> Tensor:
        return sums_between(self.sums, torch.searchsorted(self.starts, starts), torch.searchsorted(self.starts, ends))


def windows(
    system: IVectorSystem, recording: Recording | LongRecording, window: float, hop: float
) -> tuple[Tensor, Tensor]:
    """The middle [N] in seconds and the i-vector [N, R] of each window that has speech."""
    for name, seconds, least in (("window", window, LEAST_SECONDS), ("hop", hop, _LEAST_HOP)):
        if not least <= seconds < math.inf:
            raise InputError(f"{name}={seconds}: must be {least} seconds or more, and finite")
    extractors, window = extractors_of(system), min(window, recording.seconds)
    starts = hop * torch.arange(int((recording.seconds - window) / hop + 1e-6) + 1, dtype=torch.float64)
    starts, ends = starts.round(decimals=6), (starts + window).round(decimals=6)  # An end may equal a later start.
    pieces = iter(analyse_one(analyzer_of(system), recording).pieces)
    times, vectors = [], []
    for finished, cells in _finished_windows(extractors, pieces, starts, ends):
        sums = [own.within(starts[finished], ends[finished]) for own in cells]
        speech = sums[0][:, : len(extractors[0].ubm.means)].sum(1) * extractors[0].frontend.hop_seconds
        spoken = (speech > LEAST_SECONDS - 1e-3).nonzero()[:, 0]
        times.append(send(starts[finished] + window / 2, spoken.device)[spoken])
        vectors.append(torch.cat([ivectors_of(e, own[spoken]) for e, own in zip(extractors, sums, strict=True)], 1))
    return torch.cat(times), torch.cat(vectors)


def _finished_windows(
    extractors: Sequence[IVectorExtractor], pieces: Iterator[Piece], starts: Tensor, ends: Tensor
) -> Iterator[tuple[slice, list[_Cells]]]:
    """After each piece: the windows that no later frame falls into, and each extractor's cells for them."""
    edges, done = torch.cat([starts, ends]).unique(), 0
    cells = [_Cells(edges[:0], own.ubm.means.new_empty(0, len(own.ubm.means) + own.dimension)) for own in extractors]
    for piece in pieces:
        latest = 0.0
        for index, extractor in enumerate(extractors):
            times = frame_times(frames := piece.frames[extractor.frontend.identity])
            numbers, lengths = (torch.searchsorted(edges, times, right=True) - 1).unique_consecutive(return_counts=True)
            last = lengths.cumsum(0)
            new = edges[numbers], cell_sums(extractor, frames, last - lengths, last)
            cells[index] = _Cells(*map(torch.cat, zip(cells[index], new, strict=True)))
            latest = max([latest, *times[-1:].tolist()])
        finished = slice(done, done := int(torch.searchsorted(ends, latest)))
        yield finished, cells
        cells = [own.since(float(starts[done]) if done < len(starts) else math.inf) for own in cells]
    yield slice(done, int(torch.searchsorted(starts, latest, right=True))), cells
