"""Mel-frequency cepstral coefficients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.memory import block_size
from ivector_torch.core.spans import round_up
from ivector_torch.frontend.filters import dct_matrix, filter_bank
from ivector_torch.frontend.options import FrontendOptions
from ivector_torch.kernels.products import matmul, reused_size

MEL_FLOOR = 1e-7  # for a waveform with peak 1: about the quantisation noise of 16-bit audio
_FRAME_STEP = 128
_GROUP_BANDS = 16  # one SIMD vector. The filter bank is mostly zeros, which groups of bands skip


class Analysis(NamedTuple):
    frame: int  # samples
    hop: int
    preemphasis: float
    window: Tensor  # [FFT size], zero after the frame
    filters: list[tuple[slice, Tensor]]  # the bins that each group of bands covers, and its [2 bins, bands] weights
    dct: Tensor  # [bands, cepstra]

    def frames_in(self, samples: int) -> int:
        return max(0, (samples - self.frame) // self.hop + 1)


def design_analysis(options: FrontendOptions, rate: int, like: Tensor) -> Analysis:
    frame, hop = round(rate * options.frame_ms / 1000), round(rate * options.hop_ms / 1000)
    size = 2 ** math.ceil(math.log2(frame))
    mel = filter_bank(
        options.mel_bands, options.low_hz, options.high_hz or 0.475 * rate, rate, size, options.scale == "linear"
    )
    window = pad(torch.hamming_window(frame, periodic=False, dtype=torch.float64), (0, size - frame))
    dct = dct_matrix(options.mel_bands, options.cepstra)
    return Analysis(frame, hop, options.preemphasis, window.to(like), _filter_groups(mel, like), dct.to(like))


def _filter_groups(mel: Tensor, like: Tensor) -> list[tuple[slice, Tensor]]:
    groups = []
    for filters in mel.split(_GROUP_BANDS, 1):
        first, last = filters.any(1).nonzero()[[0, -1], 0].tolist()
        groups.append((slice(first, last + 1), filters[first : last + 1].to(like).contiguous()))
    return groups


class Layout(NamedTuple):
    """A batch of waveforms as one signal, so that it is analysed in blocks of the same few shapes whatever the lengths.

    Each row starts with a zero and goes on to the end of its last FFT: the window does the zero-padding.
    """

    rows: int
    frames: int  # per row
    overhang: int  # the hops that an FFT reads after its first

    @staticmethod
    def of(lengths: Sequence[int], analysis: Analysis) -> "Layout":
        frames = max(1, analysis.frames_in(max(lengths)))
        return Layout(len(lengths), frames, math.ceil(len(analysis.window) / analysis.hop))

    @property
    def starts(self) -> int:
        """The number of frames that are analysed, with those between the rows and after them."""
        return round_up(self.rows * (self.frames + self.overhang), _FRAME_STEP)

    def by_row(self, values: Tensor) -> Tensor:
        """[hops, ...] to [rows, hops of a row, ...]."""
        return values[: self.rows * (self.frames + self.overhang)].unflatten(0, (self.rows, -1))


def band_powers(samples: Tensor, layout: Layout, analysis: Analysis) -> tuple[Tensor, Tensor]:
    """The power per band [B, T, bands] and in all [B, T] of samples [hops, hop], each row scaled to a peak of 1."""
    frame, hop, size, dtype = analysis.frame, analysis.hop, len(analysis.window), analysis.window.dtype
    rows = layout.by_row(samples).flatten(1)
    peaks = torch.maximum(rows.amax(1).to(dtype), -rows.amin(1).to(dtype)).clamp_min(1e-20)
    scales = peaks.new_zeros(len(samples), 1)
    layout.by_row(scales).copy_(peaks.reciprocal()[:, None, None])
    step = round_up(block_size(5 * size, samples.device), _FRAME_STEP)
    bands, spreads = [], []
    for start in range(0, layout.starts, step):
        count = min(step, layout.starts - start)
        hops = slice(start, start + count + layout.overhang)
        scaled = samples[hops].to(dtype, copy=True).mul_(scales[hops]).flatten()
        raw = scaled.detach()[1:].unfold(0, frame, hop)[:count]
        spreads.append(torch.linalg.vector_norm(raw - raw.mean(1, keepdim=True), dim=1))
        emphasised = torch.sub(scaled[1:], scaled[:-1], alpha=analysis.preemphasis)
        bands.append(_filter(emphasised.unfold(0, size, hop)[:count], analysis))
    power, spread = (layout.by_row(torch.cat(blocks))[:, : layout.frames] for blocks in (bands, spreads))
    return power + MEL_FLOOR, spread.square() / frame


def _filter(frames: Tensor, analysis: Analysis) -> Tensor:
    """One block's band powers. Its large temporaries end here, so the next block reuses memory that is in cache."""
    parts = torch.view_as_real(torch.fft.rfft(frames * analysis.window)).flatten(1)
    return torch.cat([matmul(parts[:, used].square(), filters) for used, filters in analysis.filters], 1)


def to_cepstra(bands: Tensor, analysis: Analysis) -> Tensor:
    """[B, T, bands] to [B, T, cepstra]."""
    rows = bands.flatten(0, 1)
    logs = pad(rows, (0, 0, 0, reused_size(len(rows)) - len(rows)), value=1).log_()
    return matmul(logs, analysis.dct)[: len(rows)].unflatten(0, bands.shape[:2])
