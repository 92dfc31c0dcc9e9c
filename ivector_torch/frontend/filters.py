"""The fixed filters of the front end, as torchaudio designs them: mel banks, the DCT and the resampler."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import similar_lengths
from ivector_torch.core.linalg import kernel
from ivector_torch.core.memory import block_size
from ivector_torch.frontend.padded import full_scale, full_scales, stacked
from ivector_torch.kernels import is_tuned_for
from ivector_torch.kernels.polyphase import TILE_PHASES, tiled_resampler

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
_FEWEST_MEL_BANDS = 4  # torchaudio's limit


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
    if is_tuned_for(waveform) and ratio.numerator < TILE_PHASES:
        return tiled_resampler(resampler)(waveform)[: math.ceil(len(waveform) * ratio)]
    return resampler(waveform)


@kernel
def resample_all(waveforms: Sequence[Tensor], rate: int, new_rate: int, like: Tensor) -> list[Tensor]:
    """`resample` for 16-bit integers or floats. The results are of the kind of `like`, with full scale at 1."""
    if like.is_cpu or not waveforms:
        scaled = (one.to(like) if one.is_floating_point() else one.to(like).mul_(full_scale(one)) for one in waveforms)
        return [resample(one, rate, new_rate) for one in scaled]
    found, ratio, sizes = list(waveforms), _ratio(rate, new_rate), [len(waveform) for waveform in waveforms]
    for group in similar_lengths(sizes, block_size(16, like.device)):
        own = [waveforms[position] for position in group]
        # The rows are longer than they need be, since torchaudio rounds the length of its result to single precision.
        rows = stacked(own, like, 0, sizes[group[0]] + rate // 100).to(like.dtype) * full_scales(own, like.device)
        for position, row in zip(group, resample(rows, rate, new_rate), strict=True):
            found[position] = row[: math.ceil(sizes[position] * ratio)]
    return found


def _ratio(rate: int, new_rate: int) -> Fraction:
    return Fraction(new_rate, rate).limit_denominator(1000)  # exact for every standard rate


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _resampler(ratio: Fraction, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    return torchaudio.transforms.Resample(
        ratio.denominator, ratio.numerator, "sinc_interp_kaiser", _ZERO_CROSSINGS, _CUTOFF, _KAISER_BETA
    ).to(device, dtype)
