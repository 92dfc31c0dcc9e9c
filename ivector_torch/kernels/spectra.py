"""Long Fourier transforms, and the powers and magnitudes of complex spectra."""

import numpy as np
import scipy
import torch
from torch import Tensor

from ivector_torch.kernels import is_tuned_for


def magnitudes(spectra: Tensor) -> Tensor:
    """NumPy's complex `abs` is vectorised, and takes a sixth of the time of torch's on the CPU."""
    if is_tuned_for(spectra) and type(spectra) is Tensor:
        return torch.from_numpy(np.abs(spectra.numpy()))
    return spectra.abs()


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
