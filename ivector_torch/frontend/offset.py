"""Removing a constant or slowly drifting offset, which cheap microphones and sound cards add.

The lowest mel band of speech is nearly empty, so an offset of a hundredth of the signal already moves an i-vector.
"""

import functools

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.linalg import kernel

_STEP_MS = 10  # between the points of the trend
_WINDOW_STEPS = 40  # nearly any speech has a pause or a weak sound within so many steps
_REACH = 10  # points on each side of a local fit: the trend follows a drift of up to about 2 Hz
# Beside the signal's root mean square. Most clean recordings of read speech and commands stay below both.
_NEGLIGIBLE_CONSTANT, _NEGLIGIBLE_DRIFT = 0.002, 0.01
_STANDARD_ERRORS = 3


@kernel
def remove_offset(samples: Tensor, rate: int) -> Tensor:
    """[samples], as int16 or with full scale at 1. Audio without an offset comes back as it is, bit for bit."""
    step, dtype = rate // 1000 * _STEP_MS, torch.promote_types(samples.dtype, torch.float32)
    if len(samples) < _WINDOW_STEPS * step:
        return samples
    # The quietest step of each window shows the offset best: loud sounds have slow parts of their own. It is found on
    # the host, where NumPy takes a fifth of torch's time for so few values.
    steps, hop = samples.unfold(0, step, step), _WINDOW_STEPS // 2
    sparse = steps.detach()[:, :: step // 10].to("cpu", dtype).numpy()
    with np.errstate(all="ignore"):
        powers = sliding_window_view(np.square(np.diff(sparse)).mean(1), _WINDOW_STEPS)[::hop]
    rows = torch.from_numpy(powers.argmin(1) + hop * np.arange(len(powers)))
    quietest = steps.index_select(0, rows.to(steps.device)).to(dtype)
    means = quietest.mean(1)
    constant, level = means.median(), float(powers.mean() / 2) ** 0.5
    deviation = float((quietest - means[:, None]).detach().norm(dim=1).median()) / (step - 1) ** 0.5
    chance = _STANDARD_ERRORS * deviation / step**0.5  # what noise alone does to a mean
    scale = 1 if samples.is_floating_point() else 2**-15
    if (means - constant).abs().median() > max(_NEGLIGIBLE_DRIFT * level, chance):
        return _without_trend(samples, step, dtype).mul_(scale)
    if constant.abs() > max(_NEGLIGIBLE_CONSTANT * level, chance / len(means) ** 0.5):
        return samples.to(dtype, copy=True).sub_(constant).mul_(scale)
    return samples


def _without_trend(samples: Tensor, step: int, dtype: torch.dtype) -> Tensor:
    """The trend is the slow part of the samples, from a parabola that is fitted around every step."""
    (ramps, fits), count = _filters(step, dtype, samples.device), len(samples) // step
    steps = pad(samples.to(dtype), (0, (count + 1) * step - len(samples))).view(-1, step)
    # Overlapping triangles, because plain block means would turn a pitch near 100 Hz into a slow wave.
    rising, falling = (steps[:-1] @ ramps).unbind(1)
    means = (rising[:-1] + falling[1:]) / (step // _STEP_MS)  # at the boundaries between the steps
    windows = means.unfold(0, 2 * _REACH + 1, 1)
    points = torch.cat([fits[: _REACH + 1] @ windows[0], windows @ fits[_REACH + 1], fits[_REACH + 2 :] @ windows[-1]])
    slopes, progress = pad(points.diff(), (0, 1)), torch.arange(step, dtype=dtype, device=samples.device) / step
    return (steps - points[:, None]).addcmul_(slopes[:, None], progress, value=-1).flatten()[: len(samples)]


@functools.cache
@torch.inference_mode(False)
def _filters(step: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The two halves of a triangle [step, 2], and rows that evaluate a window's weighted parabola at each point.

    The middle row serves inside the recording, and the others at its ends, which lie one point outside the window.
    """
    rising = ((torch.arange(_STEP_MS) + 0.5) / _STEP_MS**2).repeat_interleave(step // _STEP_MS)
    powers = torch.linalg.vander(torch.arange(-_REACH - 1, _REACH + 2, dtype=torch.float64), N=3)
    weights = torch.hann_window(2 * _REACH + 3, periodic=False, dtype=torch.float64)[1:-1].sqrt()
    fits = powers @ torch.linalg.pinv(weights[:, None] * powers[1:-1]) * weights
    return torch.stack([rising, rising.flip(0)], 1).to(device, dtype), fits.to(device, dtype)
