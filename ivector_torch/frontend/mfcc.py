"""Mel-frequency cepstral coefficients, and the options of a front end."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.memory import block_size, send
from ivector_torch.core.options import Count, Fraction, NonNegative, Positive, option_set
from ivector_torch.core.spans import round_up
from ivector_torch.frontend.filters import dct_matrix, filter_bank, frame_spectra
from ivector_torch.frontend.padded import Normalization, stacked
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.signals import logarithms, powers

_MEL_FLOOR = 1e-7  # for a waveform with peak 1: about the quantisation noise of 16-bit audio
_FRAME_STEP = 128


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
    kind: Literal["native", "kaldi"] = "native"  # kaldi: Kaldi's own MFCCs, energy detector and sliding mean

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
    filters: Tensor  # [bins, bands], up to the highest bin that a band covers
    dct: Tensor  # [bands, cepstra]


def design_analysis(options: FrontendOptions, rate: int, like: Tensor) -> Analysis:
    frame, hop = round(rate * options.frame_ms / 1000), round(rate * options.hop_ms / 1000)
    size = 2 ** math.ceil(math.log2(frame))
    mel = filter_bank(
        options.mel_bands, options.low_hz, options.high_hz or 0.475 * rate, rate, size, options.scale == "linear"
    )
    window = pad(torch.hamming_window(frame, periodic=False, dtype=torch.float64), (0, size - frame))
    dct = dct_matrix(options.mel_bands, options.cepstra)
    used = mel[: int(mel.any(1).nonzero()[-1]) + 1].contiguous()
    return Analysis(frame, hop, options.preemphasis, window.to(like), used.to(like), dct.to(like))


def band_powers(waveforms: Sequence[Tensor], analyses: Sequence[Analysis]) -> tuple[Tensor, Tensor, Tensor]:
    """The power in the bands of all analyses [B, over T, bands], the whole power [B, T], and the real frames [B].

    Each waveform is scaled to a peak of 1. The analyses differ only in their filters, so one transform serves them
    all. The batch is read as one signal, in blocks of the same few shapes whatever the lengths.
    """
    frame, hop, preemphasis, window, *_ = analyses[0]
    lengths, size = [max(0, (len(waveform) - frame) // hop + 1) for waveform in waveforms], len(window)
    bins = max(len(analysis.filters) for analysis in analyses)
    filters = torch.cat([pad(analysis.filters, (0, 0, 0, bins - len(analysis.filters))) for analysis in analyses], 1)
    # Each row starts with a zero and goes on to the end of its last FFT: the window does the zero-padding.
    frames, overhang = max(1, *lengths), math.ceil(size / hop)
    rows, used = stacked(waveforms, window, 1, (frames + overhang) * hop), len(waveforms) * (frames + overhang)
    peaks = torch.maximum(rows.amax(1).to(window), -rows.amin(1).to(window)).clamp_min(1e-20)
    samples, scales = rows.view(used, hop), peaks.reciprocal().repeat_interleave(frames + overhang)[:, None]
    blocks, step = [], round_up(block_size(10 * size, window.device), _FRAME_STEP)
    for start in range(0, used, step):
        count = min(step, round_up(used - start, _FRAME_STEP))
        hops = slice(start, start + count + overhang)
        scaled = samples[hops].to(window.dtype, copy=True).mul_(scales[hops]).flatten()
        scaled = pad(scaled, (0, (hops.stop - used) * hop)) if hops.stop > used else scaled
        raw = scaled.detach()[1:].unfold(0, frame, hop)[:count]
        power = torch.linalg.vector_norm(raw - raw.mean(1, keepdim=True), dim=1).square() / frame
        emphasised = torch.sub(scaled[1:], scaled[:-1], alpha=preemphasis)
        blocks.append([_filtered(emphasised.unfold(0, size, hop)[:count] * window, filters), power])
    bands, power = (torch.cat(column)[:used].unflatten(0, (len(rows), -1)) for column in zip(*blocks, strict=True))
    return bands, power[:, :frames], send(torch.tensor(lengths), window.device)


def _filtered(windowed: Tensor, filters: Tensor) -> Tensor:
    """One block's band powers. Its large temporaries end here, so the next block reuses memory that is in cache."""
    return matmul(powers(frame_spectra(windowed)[:, : len(filters)]), filters).add_(_MEL_FLOOR)


def to_cepstra(bands: Tensor, analysis: Analysis) -> Tensor:
    """[B, T, bands] to [B, T, cepstra]."""
    return matmul(logarithms(bands).flatten(0, 1), analysis.dct).unflatten(0, bands.shape[:2])
