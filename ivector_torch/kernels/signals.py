"""Long Fourier transforms, the powers of spectra, and resampling by a simple ratio."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.memory import block_size
from ivector_torch.core.spans import spans
from ivector_torch.kernels import is_tuned_for
from ivector_torch.kernels.products import matmul

TILE_PHASES = 64  # output samples per row: enough columns for an efficient product


def magnitudes(spectra: Tensor) -> Tensor:
    """NumPy's complex `abs` is vectorised, and takes a sixth of the time of torch's on the CPU."""
    if is_tuned_for(spectra) and type(spectra) is Tensor:
        return torch.from_numpy(np.abs(spectra.numpy()))
    return spectra.abs()


def logarithms(values: Tensor) -> Tensor:
    """On AMD processors NumPy takes a third of the time of torch, which calls MKL."""
    if is_tuned_for(values) and type(values) is Tensor:
        return torch.from_numpy(np.log(values.numpy()))
    return values.log()


def powers(spectra: Tensor) -> Tensor:
    if is_tuned_for(spectra):
        return magnitudes(spectra).square_()
    return spectra.real.square() + spectra.imag.square()  # unlike the magnitude, this is smooth at zero


def long_transform(signals: Tensor, size: int | None = None) -> Tensor:
    """`torch.fft.rfft` of whole recordings. On the CPU torch plans each anew, which takes longer than running it."""
    if is_tuned_for(signals):
        return torch.from_numpy(scipy.fft.rfft(signals.numpy(), size))
    return torch.fft.rfft(signals, size)


def long_inverse(spectra: Tensor) -> Tensor:
    return torch.from_numpy(scipy.fft.irfft(spectra.numpy())) if is_tuned_for(spectra) else torch.fft.irfft(spectra)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def tiled_resampler(resampler: Any) -> Callable[[Tensor], Tensor]:
    """What a `torchaudio.transforms.Resample` computes of [samples], with a few samples too many at the end.

    By a ratio such as 48 to 16 kHz its convolution has only one or two output channels, and takes ten times as long
    on a CPU as a matrix product that applies the filter at many positions at once.
    """
    taps, stride, reach = resampler.kernel[:, 0].T, resampler.orig_freq, resampler.width  # [inputs, phases]
    repeats = math.ceil(TILE_PHASES / taps.shape[1])
    tiled = torch.cat([pad(taps, (0, 0, n * stride, (repeats - 1 - n) * stride)) for n in range(repeats)], 1)
    step = repeats * stride

    def apply(waveform: Tensor) -> Tensor:
        windows = pad(waveform, (reach, -len(waveform) % step + reach)).unfold(0, len(tiled), step)
        blocks = spans(len(windows), block_size(4 * len(tiled), waveform.device))
        return torch.cat([matmul(windows[block].contiguous(), tiled) for block in blocks]).flatten()

    return apply
