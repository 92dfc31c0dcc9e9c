"""Fourier transforms of frames and of whole recordings, and the powers of spectra."""

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.frames import coarse_size
from ivector_torch.kernels import is_tuned_for


def frame_spectra(frames: Tensor) -> Tensor:
    """`torch.fft.rfft` of frames [..., size]. On a GPU their number is padded, so that few plans serve all."""
    if frames.is_cpu:
        return torch.fft.rfft(frames)
    rows = frames.flatten(0, -2)
    spectra = torch.fft.rfft(pad(rows, (0, 0, 0, coarse_size(len(rows)) - len(rows))))
    return spectra[: len(rows)].unflatten(0, frames.shape[:-1])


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
