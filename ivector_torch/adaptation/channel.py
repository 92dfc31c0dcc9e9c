"""A simulated recording channel: a room, other talkers, clipping, a filter, noise and a codec."""

import io
import math
from typing import NamedTuple

import scipy
import soundfile
import torch
from torch import Tensor

from ivector_torch.frontend.filters import resample

BANDS = 48
TELEPHONE_RATE = 8000
OFF = -60.0  # dB: a level at which an effect is left out
_QUANTISATION_DB = -75.0
_SWINGS_PER_SECOND = 6
_HUM_SHARPNESS = 40


class Channel(NamedTuple):
    """Levels are in dB, relative to the speech."""

    decay: float  # the room's T60, in seconds
    reverb: float
    babble: float
    clipped: float  # the share of the samples
    noise: float
    response: Tensor  # [BANDS]
    noise_spectrum: Tensor  # [BANDS]
    noise_swing: float = 0.0  # the standard deviation of the noise's level over time
    hum_hz: float = 0.0  # if set, the noise gathers at the multiples of this frequency, as an engine's does
    room: int | None = None  # the seed of the room's echoes; None gives each recording its own
    telephone: bool = False  # whether the sound is carried at 8 kHz
    codec: str | None = None  # one of soundfile's WAV subtypes, such as ULAW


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


def _swinging(noise: Tensor, rate: int, decibels: float, generator: torch.Generator) -> Tensor:
    """The noise with a level that rises and falls at random, and the same mean power."""
    levels = torch.randn(2 + len(noise) * _SWINGS_PER_SECOND // rate, generator=generator)
    gains = torch.nn.functional.interpolate(10 ** (decibels / 20 * levels)[None, None], len(noise), mode="linear")
    return noise * gains[0, 0] / gains.square().mean().sqrt()


def _transmit(samples: Tensor, rate: int, channel: Channel) -> Tensor:
    """The samples after the telephone's rate and the codec, at their own rate again."""
    line_rate = min(rate, TELEPHONE_RATE) if channel.telephone else rate
    sent = resample(samples, rate, line_rate)
    if channel.codec and (gain := 2 * float(sent.abs().max())) > 0:
        buffer = io.BytesIO()
        soundfile.write(buffer, (sent / gain).numpy(), line_rate, channel.codec, format="WAV")
        buffer.seek(0)
        with soundfile.SoundFile(buffer) as file:
            sent = gain * torch.from_numpy(file.read(len(sent), "float32"))
    return resample(sent, line_rate, rate)[: len(samples)]


def simulate(samples: Tensor, rate: int, channel: Channel, talkers: Tensor, seed: int) -> Tensor:
    """`samples` after the channel, on the CPU. Babble is drawn from `talkers`, a stretch of speech."""
    generator, length = torch.Generator().manual_seed(seed), len(samples)
    with_tail = length + int(rate * max(1.0, channel.decay))
    step = 2 ** max(8, with_tail.bit_length() - 3)
    size = step * math.ceil(with_tail / step)  # a small multiple of a power of two
    spectrum = _transform(samples.float(), size)
    if channel.reverb > OFF:
        echoes = generator if channel.room is None else torch.Generator().manual_seed(channel.room)
        spectrum *= _transform(_room(channel, rate, echoes), size)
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
    if channel.hum_hz:
        offsets = (torch.linspace(0, rate / 2 / channel.hum_hz, len(shape)) + 0.5).frac() - 0.5
        shape = shape * (0.02 + 1 / (1 + (_HUM_SHARPNESS * offsets).square()))
    shape = (10 ** (channel.noise / 10) * shape.square() / shape.square().mean() + 10 ** (_QUANTISATION_DB / 10)).sqrt()
    level = torch.view_as_real(spectrum).norm() / math.sqrt(2 * len(spectrum) * length / size)
    noise = torch.view_as_complex(torch.randn(len(spectrum), 2, generator=generator)) * (shape * level)
    if channel.noise_swing:
        sound = _restore(spectrum)[:length] + _swinging(_restore(noise)[:length], rate, channel.noise_swing, generator)
    else:
        sound = _restore(spectrum + noise)[:length]
    return _transmit(sound, rate, channel)
