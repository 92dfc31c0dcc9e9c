"""What a recording shows of its channel, whoever speaks."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.adaptation.channel import BANDS, band_position

MIN_SECONDS = 0.5
_WIDE = 6  # the bands are also grouped into this many


class Profile(NamedTuple):
    """Of one recording, or with a leading dimension of several."""

    speech: Tensor  # the mean spectrum of the louder frames [BANDS], in dB about its own mean
    quiet: Tensor  # the spectrum of the quietest frames [BANDS], in dB
    texture: Tensor  # how deep the pauses are, how fast sounds die away, how peaked the samples are

    @staticmethod
    def stack(profiles: Iterable["Profile"]) -> "Profile":
        return Profile(*map(torch.stack, zip(*profiles, strict=True)))


@functools.cache
def _tables(size: int) -> tuple[Tensor, Tensor]:
    triangles = (1 - (band_position(size // 2 + 1)[:, None] - torch.arange(BANDS)).abs()).clamp_min(0)
    return torch.hann_window(size), (triangles / triangles.sum(0).clamp_min(1e-9)).repeat_interleave(2, 0)


def _quantiles(values: Tensor, *levels: float) -> Tensor:
    """Along the first dimension. NumPy sorts short arrays many times faster than torch."""
    ordered = values.numpy().copy()
    ordered.sort(0)
    return torch.from_numpy(ordered[[int(level * (len(ordered) - 1)) for level in levels]])


def profile(samples: Tensor, rate: int) -> Profile:
    """Of at least `MIN_SECONDS` of audio, on the CPU."""
    samples = samples.float() - samples.float().mean()
    samples = samples / samples.square().mean().sqrt().clamp_min(1e-20)
    window, triangles = _tables(round(0.032 * rate))
    spectra = torch.view_as_real(torch.fft.rfft(samples.unfold(0, len(window), rate // 100) * window))
    power = spectra.square().flatten(1) @ triangles + 1e-7
    frames, levels, wide = len(power), 10 * power.log10(), 10 * power.view(len(power), _WIDE, -1).mean(2).log10()
    order = power[:, 2:].sum(1).argsort()
    speech = levels[order[frames // 2 :]].mean(0)
    quiet = 10 * power[levels.mean(1).argsort()[: frames // 10 + 1]].mean(0).log10()

    depths = _quantiles(wide, 0.02, 0.1, 0.25, 0.5, 0.75, 0.95)
    texture = [
        depths[:-1] - depths[-1],
        *(_quantiles(wide[lag:] - wide[:-lag], 0.03, 0.2, 0.8, 0.97) for lag in (1, 3, 8)),
    ]
    detail = levels - wide.repeat_interleave(BANDS // _WIDE, 1)
    flux = (detail[3:] - detail[:-3]).abs().unflatten(1, (_WIDE, -1)).mean(2)
    ripple = levels[:, : BANDS // 2 + 1].diff().abs().unflatten(1, (3, -1)).mean(2)
    order = order[order < len(flux)]
    for chosen in (order[: frames // 5 + 1], order[frames // 2 :]):
        texture += [flux[chosen].mean(0), ripple[chosen].mean(0), wide[chosen].std(0)]
    texture.append((_quantiles(samples[::4].abs(), 0.5, 0.75, 0.9, 0.97, 0.995, 1) + 1e-4).log())
    return Profile(speech - speech.mean(), quiet, torch.cat([part.flatten() for part in texture]))
