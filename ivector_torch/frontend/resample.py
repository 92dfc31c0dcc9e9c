"""Sample-rate conversion that runs on any device and passes gradients."""

import functools
import math
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.linalg import kernel, matmul
from ivector_torch.memory import block_size
from ivector_torch.spans import spans

_ZERO_CROSSINGS = 96  # flat to 95% of the lower Nyquist frequency, where the mel bands end
_CUTOFF = 0.975
_KAISER_BETA = 8.0  # about 80 dB of stop-band attenuation


@kernel
def resample(waveform: Tensor, rate: int, new_rate: int) -> Tensor:
    """Polyphase windowed-sinc interpolation of [samples]."""
    if rate == new_rate or not len(waveform):
        return waveform
    taps, step, reach = _filters(rate, new_rate)
    taps = taps.to(waveform)
    length = math.ceil(len(waveform) * taps.shape[1] / step)
    rows = math.ceil(length / taps.shape[1])
    windows = pad(waveform, (reach, rows * step + reach - len(waveform))).unfold(0, len(taps), step)
    blocks = spans(rows, block_size(4 * len(taps), waveform.device))
    return torch.cat([matmul(windows[block].contiguous(), taps) for block in blocks]).flatten()[:length]


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _filters(rate: int, new_rate: int) -> tuple[Tensor, int, int]:
    """Taps [step + 2 reach, outputs] that turn each `step` input samples into `outputs` new ones."""
    ratio = Fraction(new_rate, rate).limit_denominator(1000)  # exact for every standard rate
    repeat = math.ceil(64 / ratio.numerator)  # enough columns for an efficient product
    outputs, step = ratio.numerator * repeat, ratio.denominator * repeat
    band = _CUTOFF * min(1.0, float(ratio))
    reach = math.ceil(_ZERO_CROSSINGS / band)
    inputs = torch.arange(-reach, step + reach, dtype=torch.float64)
    lag = band * (inputs[:, None] - torch.arange(outputs, dtype=torch.float64) * step / outputs)
    inside = (1 - (lag / _ZERO_CROSSINGS) ** 2).clamp_min(0)
    window = torch.i0(_KAISER_BETA * inside.sqrt()) / torch.i0(torch.tensor(_KAISER_BETA)) * (inside > 0)
    return band * torch.sinc(lag) * window, step, reach
