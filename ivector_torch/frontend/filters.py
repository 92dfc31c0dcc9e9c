"""The fixed filters of the front end: mel banks, the DCT, the resampler, and the removal of an offset.

The lowest mel band of speech is nearly empty, so an offset of a hundredth of the signal already moves an i-vector.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import map_groups, similar_lengths
from ivector_torch.core.linalg import kernel
from ivector_torch.core.memory import block_size
from ivector_torch.frontend.padded import full_scale, full_scales, stacked
from ivector_torch.kernels import is_tuned_for
from ivector_torch.kernels.products import matmul

try:
    import torchaudio
except (ImportError, OSError, RuntimeError) as error:
    _INDEX = " --index-url https://download.pytorch.org/whl/cpu" * torch.__version__.endswith("+cpu")
    raise ImportError(
        f"torchaudio does not load beside torch {torch.__version__}. "
        f"Install a matching pair: pip install --upgrade --force-reinstall torch torchaudio{_INDEX}"
    ) from error

_ZERO_CROSSINGS = 96  # flat to 95% of the lower Nyquist frequency, where the mel bands end
_CUTOFF = 0.975
_KAISER_BETA = 8.0  # about 80 dB of stop-band attenuation
_TILE_PHASES = 64  # output samples per row: enough columns for an efficient product
_FEWEST_MEL_BANDS = 4  # torchaudio's limit

_STEP_MS = 10  # between the points of an offset's trend
_WINDOW_STEPS = 40  # nearly any speech has a pause or a weak sound within so many steps
_REACH = 10  # points on each side of a local fit: the trend follows a drift of up to about 2 Hz
# Beside the signal's root mean square. Most clean recordings of read speech and commands stay below both.
_NEGLIGIBLE_CONSTANT, _NEGLIGIBLE_DRIFT = 0.002, 0.01
_STANDARD_ERRORS = 3


def filter_bank(bands: int, low: float, high: float, rate: int, size: int, linear: bool = False) -> Tensor:
    """Evenly spaced triangles, [bins, bands]."""
    if not low < high <= rate / 2:
        raise InputError(
            f"the front end's low_hz ({low:g}) and high_hz ({high:g}) must rise, and end by {rate / 2:g} Hz"
        )
    if linear:
        bank = torchaudio.functional.linear_fbanks(size // 2 + 1, low, high, bands, rate)
    elif bands < _FEWEST_MEL_BANDS:
        raise InputError(f"frontend.mel_bands={bands}: a mel scale needs at least {_FEWEST_MEL_BANDS} bands")
    else:
        # Kaldi's triangles are straight on the mel scale. The function wants an even size and leaves out the last bin.
        doubled, _ = torchaudio.compliance.kaldi.get_mel_banks(bands, 2 * size, rate, low, high, low, high, 1.0)
        bank = torch.nn.functional.pad(doubled, (0, 1)).T[::2]
    if not bank.any(0).all():
        raise InputError(f"frontend.mel_bands={bands} leaves empty bands at {rate} Hz: use fewer")
    return bank


def dct_matrix(bands: int, cepstra: int) -> Tensor:
    """The orthonormal DCT-II, [bands, cepstra]."""
    return torchaudio.functional.create_dct(cepstra, bands, "ortho").contiguous()


@kernel
def resample(waveform: Tensor, rate: int, new_rate: int) -> Tensor:
    """Windowed-sinc interpolation of [samples], on any device and with gradients. A GPU also takes [B, samples]."""
    ratio = _ratio(rate, new_rate)
    if ratio == 1 or not len(waveform):
        return waveform
    resampler = _resampler(ratio, waveform.device, waveform.dtype)
    if not is_tuned_for(waveform) or ratio.numerator >= _TILE_PHASES:
        return resampler(waveform)
    tiled, reach = _tiled_taps(resampler), resampler.width
    step = int(tiled.shape[1] / ratio)
    windows = pad(waveform, (reach, -len(waveform) % step + reach)).unfold(0, len(tiled), step)
    blocks = windows.split(block_size(4 * len(tiled), waveform.device))
    resampled = torch.cat([matmul(block.contiguous(), tiled) for block in blocks]).flatten()
    return resampled[: math.ceil(len(waveform) * ratio)]


@kernel
def resample_all(waveforms: Sequence[Tensor], rate: int, new_rate: int, like: Tensor) -> list[Tensor]:
    """`resample` for 16-bit integers or floats. The results are of the kind of `like`, with full scale at 1."""
    if like.is_cpu or not waveforms:
        scaled = (row.to(like) if row.is_floating_point() else row.to(like).mul_(full_scale(row)) for row in waveforms)
        return [resample(waveform, rate, new_rate) for waveform in scaled]
    ratio, sizes = _ratio(rate, new_rate), [len(waveform) for waveform in waveforms]

    def resample_group(group: list[int]) -> Sequence[Tensor]:
        members = [waveforms[position] for position in group]
        # The rows are longer than they need be, since torchaudio rounds the length of its result to single precision.
        rows = stacked(members, like, 0, sizes[group[0]] + rate // 100).to(like.dtype)
        return resample(rows * full_scales(members, like.device), rate, new_rate).unbind()

    rows = map_groups(resample_group, similar_lengths(sizes, block_size(16, like.device)), like.device)
    return [row[: math.ceil(size * ratio)] for row, size in zip(rows, sizes, strict=True)]


def _ratio(rate: int, new_rate: int) -> Fraction:
    return Fraction(new_rate, rate).limit_denominator(1000)  # exact for every standard rate


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _resampler(ratio: Fraction, device: torch.device, dtype: torch.dtype) -> torchaudio.transforms.Resample:
    return torchaudio.transforms.Resample(
        ratio.denominator, ratio.numerator, "sinc_interp_kaiser", _ZERO_CROSSINGS, _CUTOFF, _KAISER_BETA
    ).to(device, dtype)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _tiled_taps(resampler: torchaudio.transforms.Resample) -> Tensor:
    """Its filter at many positions at once, [inputs, outputs].

    By a ratio such as 48 to 16 kHz its own convolution has only one or two output channels, and takes ten times as
    long on a CPU as a matrix product with these.
    """
    taps, stride = resampler.kernel[:, 0].T, resampler.orig_freq  # [inputs, phases]
    repeats = math.ceil(_TILE_PHASES / taps.shape[1])
    return torch.cat([pad(taps, (0, 0, n * stride, (repeats - 1 - n) * stride)) for n in range(repeats)], 1)


def remove_offset(samples: Tensor, rate: int) -> Tensor:
    """[samples], as int16 or with full scale at 1. Audio without an offset comes back as it is, bit for bit."""
    step, dtype = rate // 1000 * _STEP_MS, torch.promote_types(samples.dtype, torch.float32)
    if len(samples) < _WINDOW_STEPS * step:
        return samples
    steps, scale = samples.unfold(0, step, step), full_scale(samples)
    on_host = steps.detach().to("cpu", dtype if samples.is_floating_point() else None).numpy()
    drifts, showing_constant = _offset_in(on_host)
    if drifts:
        return _without_trend(samples, step, dtype, scale)
    if showing_constant is None:
        return samples
    return samples.to(dtype, copy=True).sub_(steps[showing_constant].to(dtype).mean()).mul_(scale)


@np.errstate(all="ignore")
def _offset_in(steps: np.ndarray) -> tuple[bool, int | None]:
    """Whether the steps [N, samples] drift, and if not, the one whose mean is their offset, if they have any.

    The quietest step of each window shows the offset best: loud sounds have slow parts of their own. NumPy takes a
    fifth of torch's time for so few values.
    """
    step, dtype = steps.shape[1], np.promote_types(steps.dtype, np.float32)
    sparse = np.ascontiguousarray(steps[:, :: step // 10].T, dtype)
    powers = np.square(sparse[1:] - sparse[:-1]).sum(0) / (len(sparse) - 1)
    starts = np.arange(0, len(steps) - _WINDOW_STEPS + 1, _WINDOW_STEPS // 2)
    windows = powers[starts[:, None] + np.arange(_WINDOW_STEPS)]
    rows = starts + windows.argmin(1)
    quietest, middle = steps[rows].astype(dtype), (len(rows) - 1) // 2
    means = quietest.sum(1) / step
    median, level = means.argsort()[middle], (windows.sum() / windows.size / 2) ** 0.5
    variance = np.sort(np.square(quietest - means[:, None]).sum(1))[middle] / (step - 1)
    chance = _STANDARD_ERRORS * (variance / step) ** 0.5  # what noise alone does to a mean
    drifts = np.sort(np.abs(means - means[median]))[middle] > max(_NEGLIGIBLE_DRIFT * level, chance)
    is_constant = abs(means[median]) > max(_NEGLIGIBLE_CONSTANT * level, chance / len(means) ** 0.5)
    return bool(drifts), int(rows[median]) if is_constant else None


@kernel
def _without_trend(samples: Tensor, step: int, dtype: torch.dtype, scale: float) -> Tensor:
    """The trend is the slow part of the samples, from a parabola that is fitted around every step."""
    (ramps, fits, progress), count = _trend_filters(step, dtype, samples.device), len(samples) // step
    steps = pad(samples, (0, (count + 1) * step - len(samples))).to(dtype).mul_(scale).view(-1, step)
    # Overlapping triangles, because plain block means would turn a pitch near 100 Hz into a slow wave.
    rising, falling = (steps[:-1] @ ramps).unbind(1)
    means = (rising[:-1] + falling[1:]) / (step // _STEP_MS)  # at the boundaries between the steps
    windows = means.unfold(0, 2 * _REACH + 1, 1)
    points = torch.cat([fits[: _REACH + 1] @ windows[0], windows @ fits[_REACH + 1], fits[_REACH + 2 :] @ windows[-1]])
    lines = torch.stack([points, pad(points.diff(), (0, 1))], 1)  # each step's start and slope
    return steps.addmm_(lines, progress, alpha=-1).flatten()[: len(samples)]


@functools.cache
@torch.inference_mode(False)
def _trend_filters(step: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """A triangle's two halves [step, 2], rows that evaluate a weighted parabola at each point, and [1, t] of a step.

    The middle row serves inside the recording, and the others at its ends, which lie one point outside the window.
    """
    rising = ((torch.arange(_STEP_MS) + 0.5) / _STEP_MS**2).repeat_interleave(step // _STEP_MS)
    powers = torch.linalg.vander(torch.arange(-_REACH - 1, _REACH + 2, dtype=torch.float64), N=3)
    weights = torch.hann_window(2 * _REACH + 3, periodic=False, dtype=torch.float64)[1:-1].sqrt()
    fits = powers @ torch.linalg.pinv(weights[:, None] * powers[1:-1]) * weights
    progress = torch.stack([torch.ones(step), torch.arange(step) / step])
    return tuple(table.to(device, dtype) for table in (torch.stack([rising, rising.flip(0)], 1), fits, progress))
