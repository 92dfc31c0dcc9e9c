"""A simulated recording channel: a room, other talkers, clipping, a filter and steady noise."""

import math
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

BANDS = 48
OFF = -60.0  # dB: a level at which an effect is left out
_QUANTISATION_DB = -75.0


class Channel(NamedTuple):
    """Levels are in dB, relative to the speech."""

    decay: float  # the room's T60, in seconds
    reverb: float
    babble: float
    clipped: float  # the share of the samples
    noise: float
    response: Tensor  # [BANDS]
    noise_spectrum: Tensor  # [BANDS]


def band_position(bins: int) -> Tensor:
    """Where each FFT bin lies among the bands, which are narrower at low frequencies."""
    return (BANDS - 1) * torch.log1p(torch.linspace(0, 5, bins)) / math.log(6)


def _gains(decibels: Tensor, bins: int) -> Tensor:
    coarse = band_position(1025)
    low = coarse.long().clamp_max(BANDS - 2)
    gains = 10 ** (torch.lerp(decibels[low], decibels[low + 1], coarse - low) / 20)
    return torch.nn.functional.interpolate(gains[None, None], bins, mode="linear", align_corners=True)[0, 0]


def _room(channel: Channel, rate: int, generator: torch.Generator) -> Tensor:
    """The direct sound, then after a gap a diffuse tail whose treble dies sooner."""
    gap, damping = torch.rand(2, generator=generator).tolist()
    time = torch.arange(int(channel.decay * rate)) / rate
    noise = torch.randn(len(time) + 1, generator=generator)
    fade = (-math.log(1000) / channel.decay * time).exp()
    tail = fade * (noise[1:] + noise[:-1] + (noise[1:] - noise[:-1]) * fade ** (damping**2))
    response = torch.nn.functional.pad(
        tail * (10 ** (channel.reverb / 20) / tail.norm()), (1 + int(0.01 * gap * rate), 0)
    )
    response[0] = 1
    return response


def _transform(samples: Tensor, size: int) -> Tensor:
    """torch plans each long transform anew, which takes longer than running it; SciPy keeps its plans."""
    return torch.from_numpy(scipy.fft.rfft(samples.numpy(), size))


def _restore(spectrum: Tensor) -> Tensor:
    return torch.from_numpy(scipy.fft.irfft(spectrum.numpy()))


def _mix(speech: Tensor, other: Tensor, decibels: float) -> Tensor:
    return speech + other * (10 ** (decibels / 20) * speech.norm() / other.norm().clamp_min(1e-20))


def simulate(samples: Tensor, rate: int, channel: Channel, talkers: Tensor, seed: int) -> Tensor:
    """`samples` as heard through the channel, on the CPU. Babble is drawn from `talkers`, a stretch of speech."""
    generator, length = torch.Generator().manual_seed(seed), len(samples)
    step = 2 ** max(8, (length + rate).bit_length() - 3)
    size = step * math.ceil((length + rate) / step)  # a small multiple of a power of two, with room for the tail
    spectrum = _transform(samples.float(), size)
    if channel.reverb > OFF:
        spectrum *= _transform(_room(channel, rate, generator), size)
    if channel.babble > OFF or channel.clipped:
        sound = _restore(spectrum)[:length]
        if channel.babble > OFF:
            talkers = talkers.repeat(2 * length // len(talkers) + 1) if len(talkers) < 2 * length else talkers
            count = int(torch.randint(3, 9, (), generator=generator))
            starts = torch.randint(len(talkers) - length, (count,), generator=generator).tolist()
            sound = _mix(
                sound, torch.stack([talkers[start : start + length] for start in starts]).sum(0), channel.babble
            )
        if channel.clipped and (limit := sound[:: length // 4000 + 1].abs().quantile(1 - channel.clipped)) > 0:
            sound = sound.clamp(-limit, limit)
        spectrum = _transform(sound, size)
    torch.view_as_real(spectrum).mul_(_gains(channel.response, len(spectrum))[:, None])
    shape = _gains(channel.noise_spectrum, len(spectrum))
    shape = (10 ** (channel.noise / 10) * shape.square() / shape.square().mean() + 10 ** (_QUANTISATION_DB / 10)).sqrt()
    level = torch.view_as_real(spectrum).norm() / math.sqrt(2 * len(spectrum) * length / size)
    noise = torch.view_as_complex(torch.randn(len(spectrum), 2, generator=generator))
    return _restore(spectrum + noise * (shape * level))[:length]
