"""Mel-frequency cepstral coefficients, and the options of a front end."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.memory import block_size
from ivector_torch.core.options import Count, Fraction, NonNegative, Positive, option_set
from ivector_torch.core.spans import round_up
from ivector_torch.frontend.filters import dct_matrix, filter_bank, frame_spectra
from ivector_torch.frontend.padded import Normalization
from ivector_torch.kernels.products import matmul, reused_size
from ivector_torch.kernels.signals import powers

_MEL_FLOOR = 1e-7  # for a waveform with peak 1: about the quantisation noise of 16-bit audio
_FRAME_STEP = 128
_GROUP_BANDS = 16  # one SIMD vector. The filter bank is mostly zeros, which groups of bands skip


@option_set
class FrontendOptions:
    # None: 16000, or 8000 if a quarter or more of the training or adaptation audio is below 16 kHz
    sample_rate: Annotated[int, Field(ge=4000, le=192000)] | None = None
    frame_ms: Annotated[float, Field(ge=5, le=200)] = 25.0  # the length of a frame
    hop_ms: Annotated[float, Field(ge=1, le=100)] = 10.0  # from one frame to the next
    preemphasis: Fraction = 0.97  # the share of the previous sample that is subtracted, which lifts the treble
    mel_bands: Annotated[int, Field(ge=1, le=4096)] = 30  # in the filter bank
    scale: Literal["mel", "linear"] = "mel"  # how the bands are spaced: mel or linear
    low_hz: NonNegative = 20.0  # where the lowest band starts
    high_hz: Positive | None = None  # where the highest band ends. None: 95% of half the sample rate
    denoise: Annotated[float, Field(ge=0, le=1e6)] = 0.0  # this many times each band's noise floor is subtracted
    cepstra: Count = 24  # per frame, with c0
    deltas: Annotated[int, Field(ge=0, le=3)] = 2  # orders of slopes over time to append
    delta_window: Annotated[int, Field(ge=1, le=100)] = 2  # frames on each side of a slope
    detect_speech: bool = True  # leave out the frames without speech
    speech_margin_db: NonNegative = 6.0  # how far speech stands above the noise floor, for detection by energy
    hangover: Annotated[int, Field(ge=0, le=10000)] = 10  # frames kept on each side of speech, when detecting by energy
    drop_quietest: Fraction = 0.0  # the share of the detected frames to leave out
    normalize: tuple[Normalization, ...] = ("mean",)  # steps from mean, sliding_mean, warp, mva and heq, in order
    window: Annotated[int, Field(ge=2, le=10000)] = 301  # frames, for sliding_mean and warp

    def __post_init__(self) -> None:
        if self.cepstra > self.mel_bands:
            raise ValueError(f"cepstra ({self.cepstra}) cannot exceed mel_bands ({self.mel_bands})")

    @property
    def dimension(self) -> int:
        return self.cepstra * (self.deltas + 1)


class Analysis(NamedTuple):
    frame: int  # samples
    hop: int
    preemphasis: float
    window: Tensor  # [FFT size], zero after the frame
    filters: list[tuple[slice, Tensor]]  # the bins that each group of bands covers, and its [bins, bands] weights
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


def band_powers(samples: Tensor, layout: Layout, analyses: Sequence[Analysis]) -> tuple[list[Tensor], Tensor]:
    """For each analysis the power per band [B, T, bands], and the power in all [B, T], of samples [hops, hop].

    Each row is scaled to a peak of 1. The analyses differ only in their filters, so one transform serves them all.
    """
    (frame, hop, preemphasis, window, *_), dtype = analyses[0], analyses[0].window.dtype
    rows, size = layout.by_row(samples).flatten(1), len(window)
    peaks = torch.maximum(rows.amax(1).to(dtype), -rows.amin(1).to(dtype)).clamp_min(1e-20)
    scales = peaks.new_zeros(len(samples), 1)
    layout.by_row(scales).copy_(peaks.reciprocal()[:, None, None])
    step = round_up(block_size(10 * size, samples.device), _FRAME_STEP)
    blocks = []
    for start in range(0, layout.starts, step):
        count = min(step, layout.starts - start)
        hops = slice(start, start + count + layout.overhang)
        scaled = samples[hops].to(dtype, copy=True).mul_(scales[hops]).flatten()
        raw = scaled.detach()[1:].unfold(0, frame, hop)[:count]
        spread = torch.linalg.vector_norm(raw - raw.mean(1, keepdim=True), dim=1)
        emphasised = torch.sub(scaled[1:], scaled[:-1], alpha=preemphasis)
        blocks.append([spread, *_filter(emphasised.unfold(0, size, hop)[:count], analyses)])
    spread, *bands = (layout.by_row(torch.cat(column))[:, : layout.frames] for column in zip(*blocks, strict=True))
    return [power + _MEL_FLOOR for power in bands], spread.square() / frame


def _filter(frames: Tensor, analyses: Sequence[Analysis]) -> list[Tensor]:
    """One block's band powers. Its large temporaries end here, so the next block reuses memory that is in cache."""
    highest = max(analysis.filters[-1][0].stop for analysis in analyses)
    power = powers(frame_spectra(frames * analyses[0].window)[:, :highest])
    return [torch.cat([matmul(power[:, used], filters) for used, filters in bank.filters], 1) for bank in analyses]


def to_cepstra(bands: Tensor, analysis: Analysis) -> Tensor:
    """[B, T, bands] to [B, T, cepstra]."""
    rows = bands.flatten(0, 1)
    logs = pad(rows, (0, 0, 0, reused_size(len(rows)) - len(rows)), value=1).log_()
    return matmul(logs, analysis.dct)[: len(rows)].unflatten(0, bands.shape[:2])
