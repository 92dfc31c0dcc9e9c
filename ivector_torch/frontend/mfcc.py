"""Mel-frequency cepstral coefficients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.errors import InputError
from ivector_torch.frontend.options import FrontendOptions
from ivector_torch.linalg import matmul
from ivector_torch.memory import block_size
from ivector_torch.spans import spans

MEL_FLOOR = 1e-7  # for a waveform with peak 1: about the quantisation noise of 16-bit audio


class Analysis(NamedTuple):
    frame: int  # samples
    hop: int
    preemphasis: float
    window: Tensor  # [FFT size], zero after the frame
    mel: Tensor  # [2 bins, bands], for the bins that any band uses
    dct: Tensor  # [bands, cepstra]
    used: slice  # those bins, counting real and imaginary parts


def design_analysis(options: FrontendOptions, rate: int, like: Tensor) -> Analysis:
    frame, hop = round(rate * options.frame_ms / 1000), round(rate * options.hop_ms / 1000)
    size = 2 ** math.ceil(math.log2(frame))
    mel = mel_bank(
        options.mel_bands, options.low_hz, options.high_hz or 0.475 * rate, rate, size, options.scale == "linear"
    )
    window = pad(torch.hamming_window(frame, periodic=False, dtype=torch.float64), (0, size - frame))
    first, last = mel.any(1).nonzero()[[0, -1], 0].tolist()
    used, dct = slice(first, last + 1), dct_matrix(options.mel_bands, options.cepstra)
    return Analysis(frame, hop, options.preemphasis, window.to(like), mel[used].to(like), dct.to(like), used)


def mel_bank(bands: int, low: float, high: float, rate: int, size: int, linear: bool = False) -> Tensor:
    """Evenly spaced triangles, [2 bins, bands]: each bin's row twice, for its squared real and imaginary parts."""
    if not low < high <= rate / 2:
        raise InputError(
            f"the front end's low_hz ({low:g}) and high_hz ({high:g}) must rise, and end by {rate / 2:g} Hz"
        )
    position = torch.clone if linear else _mel
    low_mel, high_mel = position(torch.tensor([low, high], dtype=torch.float64))
    peaks = torch.linspace(low_mel, high_mel, bands + 2, dtype=torch.float64)
    bins = position(torch.arange(size // 2 + 1, dtype=torch.float64) * rate / size)
    mel = (1 - (bins[:, None] - peaks[1:-1]).abs() / (peaks[1] - peaks[0])).clamp_min(0)
    if not mel.any(0).all():
        raise InputError(f"frontend.mel_bands={bands} leaves empty bands at {rate} Hz: use fewer")
    return mel.repeat_interleave(2, 0)


def dct_matrix(bands: int, cepstra: int) -> Tensor:
    """The orthonormal DCT-II, [bands, cepstra]."""
    index = torch.arange(bands, dtype=torch.float64)
    cosines = torch.cos(math.pi / bands * (index[:, None] + 0.5) * index[:cepstra])
    return cosines / cosines.norm(dim=0)


def _mel(hertz: Tensor) -> Tensor:
    return 1127 * torch.log1p(hertz / 700)


def band_powers(waveforms: Tensor, analysis: Analysis) -> tuple[Tensor, Tensor]:
    """The power per band [B, T, bands] and in all [B, T], of every whole frame of [B, samples].

    The waveform is pre-emphasised once, which also all but removes a constant offset.
    """
    frame, hop, size = analysis.frame, analysis.hop, len(analysis.window)
    raw = waveforms.detach().unfold(1, frame, hop)
    bands, power = [], []
    for block in spans(raw.shape[1], block_size(16 * size * len(waveforms), waveforms.device)):
        # Reading on to the FFT size lets the window do the zero-padding.
        start, stop = block.start * hop, (block.stop - 1) * hop + size
        samples = waveforms[:, max(start - 1, 0) : stop]
        if start == 0 or stop > waveforms.shape[1]:
            samples = pad(samples, (int(start == 0), max(0, stop - waveforms.shape[1])))
        emphasised = torch.sub(samples[:, 1:], samples[:, :-1], alpha=analysis.preemphasis)
        spectrum = torch.fft.rfft(emphasised.unfold(1, size, hop) * analysis.window)
        parts = torch.view_as_real(spectrum).view(-1, size + 2)[:, analysis.used]
        bands.append(matmul(parts * parts, analysis.mel).unflatten(0, (len(waveforms), -1)))
        centred = raw[:, block] - raw[:, block].mean(2, keepdim=True)
        power.append(torch.linalg.vector_norm(centred, dim=2))
    return torch.cat(bands, 1).add_(MEL_FLOOR), torch.cat(power, 1).square() / frame
