"""Estimating the new domain's channels from unlabelled audio, by what a recording shows of them, whoever speaks.

Source speech is passed through random channels. A regression from the results' textures back to the channels then
tells which effects the new domain has, and each new recording takes the channel of the most similar simulation.
The filter and the noise spectrum are measured directly. All of this runs on the CPU, on a bounded sample.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.core.linalg import diagonalize, fitting
from ivector_torch.core.memory import spans
from ivector_torch.core.parallel import map_blocks
from ivector_torch.simulation.channel import BANDS, OFF, Channel, Passage, band_position, simulate

SAMPLE = 600  # recordings of each domain that are enough
MIN_SECONDS, SECONDS = 0.5, 6.0  # of each
EFFECTS = ("reverberation", "babble", "clipping", "noise")

# Channel's five numbers: their ranges, their values when off, and how often a first guess has them on.
_LOW, _HIGH = torch.tensor([0.15, -18, -28, 0, -38]), torch.tensor([1.0, 8, 0, 0.35, 0])
_WHEN_OFF = torch.tensor([0, OFF, OFF, 0, OFF])
_FIRST_CHANCES = torch.tensor([0.5, 0.3, 0.15, 0.55])
_NOTICEABLE = 0.4  # an effect's predicted strength, from 0 for off to about 1
_LEAST_SHARE = 0.15  # of the recordings that must have an effect, beyond the false alarms
_LEAST_FILTER_DB = 5.0  # other voices alone move the mean spectrum by 1 to 3 dB
_FILTER_MARGIN = 5.0  # variation of the spectrum up to this many times the source's is put down to the voices
_STOP_BAND_DB = 20.0
_AT_ONCE = 100  # simulations
_WIDE = 6  # in a profile, the bands are also grouped into this many


class _Profile(NamedTuple):
    """Of one recording, or with a leading dimension of several."""

    speech: Tensor  # the mean spectrum of the louder frames [BANDS], in dB about its own mean
    quiet: Tensor  # the spectrum of the quietest frames [BANDS], in dB
    texture: Tensor  # how deep the pauses are, how fast sounds die away, how peaked the samples are

    @staticmethod
    def stack(profiles: Iterable["_Profile"]) -> "_Profile":
        return _Profile(*map(torch.stack, zip(*profiles, strict=True)))


@functools.cache
def _tables(size: int) -> tuple[Tensor, Tensor]:
    triangles = (1 - (band_position(size // 2 + 1)[:, None] - torch.arange(BANDS)).abs()).clamp_min(0)
    return torch.hann_window(size), (triangles / triangles.sum(0).clamp_min(1e-9)).repeat_interleave(2, 0)


def _quantiles(values: Tensor, *levels: float) -> Tensor:
    """Along the first dimension. NumPy sorts short arrays many times faster than torch."""
    ordered = values.numpy().copy()
    ordered.sort(0)
    return torch.from_numpy(ordered[[int(level * (len(ordered) - 1)) for level in levels]])


def _profile(samples: Tensor, rate: int) -> _Profile:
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
    return _Profile(speech - speech.mean(), quiet, torch.cat([part.flatten() for part in texture]))


@dataclass(frozen=True)
class ChannelMatch:
    channels: list[Channel]  # one for each new recording
    effects: dict[str, float]  # those found, and the share of the recordings that have each
    filter_db: float  # how much the long-term spectrum differs, as a root mean square
    band: tuple[float, float]  # in hertz: outside it, nearly every recording is empty
    talkers: Tensor  # speech to make babble from
    rate: int

    def apply(self, samples: Tensor, seed: int) -> Tensor:
        """Source audio at `rate`, through the channel that `seed` picks."""
        return simulate([Passage(samples, self.channels[seed % len(self.channels)], seed)], self.rate, self.talkers)[0]

    def fingerprint(self) -> str:
        values = torch.cat([torch.cat([torch.tensor(c[:5]), c.response, c.noise_spectrum]) for c in self.channels])
        return hashlib.sha256(torch.cat([values, self.talkers[::101]]).numpy().data).hexdigest()[:16]

    def describe(self) -> str:
        effects = [f"{name} in {share:.0%} of the recordings" for name, share in self.effects.items()]
        effects += [f"a filter of {self.filter_db:.0f} dB"] * (self.filter_db > _LEAST_FILTER_DB)
        effects += ["a band of {:.0f} to {:.0f} Hz".format(*self.band)] * (self.band != (0, self.rate / 2))
        return ", ".join(effects) or "no clear difference"


@fitting
def match_channel(source: Sequence[Tensor], new: Sequence[Tensor], rate: int, seed: int = 0) -> ChannelMatch:
    """From waveforms of the two domains."""
    generator, cpu = torch.Generator().manual_seed(seed), torch.device("cpu")
    source, new = ([samples[: int(SECONDS * rate)].cpu().float() for samples in side] for side in (source, new))
    talkers = torch.cat([samples / samples.std().clamp_min(1e-20) for samples in source[:100]])
    clean, target = (_Profile.stack(map_blocks(lambda x: _profile(x, rate), side, cpu)) for side in (source, new))
    responses = target.speech.mean(0) - clean.speech.mean(0) + _excess_variation(target.speech, clean.speech)
    filter_db = float(responses.square().mean(1).sqrt().mean())

    def channels(settings: Tensor) -> list[Channel]:
        """Row i takes the filter and the noise of new recording i, counted round."""
        return [
            Channel(*row, responses[i % len(new)], target.quiet[i % len(new)])  # type: ignore[call-arg]
            for i, row in enumerate(settings.tolist())
        ]

    def simulated_profile(settings: Tensor) -> _Profile:
        passages = [
            Passage(source[i % len(source)][: len(new[i % len(new)])], channel, seed + i)  # textures depend on length
            for i, channel in enumerate(channels(settings))
        ]

        def of_some(some: slice) -> list[_Profile]:
            return [_profile(samples, rate) for samples in simulate(passages[some], rate, talkers)]

        return _Profile.stack(itertools.chain(*map_blocks(of_some, spans(len(passages), _AT_ONCE), cpu)))

    settings, strengths = _draw(800, _FIRST_CHANCES, generator)
    of_pool, of_new = _regress(simulated_profile(settings).texture, strengths, target.texture)
    absent = strengths[:, 1:] == 0
    false_alarms = ((of_pool[:, 1:] > _NOTICEABLE) & absent).sum(0) / absent.sum(0)
    shares = (of_new[:, 1:] > _NOTICEABLE).float().mean(0) - false_alarms
    present = shares > _LEAST_SHARE + 1 / math.sqrt(len(new))  # two standard errors at most

    best = _WHEN_OFF.expand(len(new), -1)
    for final in (False, True):
        if present.any():
            if final:  # a second pool, of the effects that are there
                settings, strengths = _draw(1200, 0.7 * present, generator)
                of_pool, of_new = _regress(simulated_profile(settings).texture, strengths, target.texture)
            best = settings[torch.cdist(of_new, of_pool).argmin(1)]
            best[:, 1:] = best[:, 1:].where(present, _WHEN_OFF[1:])
        # The effects colour the spectrum too, so the filter is what they leave unexplained.
        simulated = simulated_profile(best.repeat(max(300, len(new)) // len(new), 1))
        responses = responses + target.speech.mean(0) - simulated.speech.mean(0)
    effects = {name: float(share) for name, share, on in zip(EFFECTS, shares, present, strict=True) if on}
    return ChannelMatch(channels(best), effects, filter_db, _band(responses, rate), talkers, rate)


def _draw(count: int, chances: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Random settings [count, 5], and the strength of each: what the regression learns."""
    position = torch.rand(count, 5, generator=generator)
    on = torch.rand(count, 5, generator=generator) < torch.cat([torch.ones(1), chances])
    strengths = (position + 0.15) * on
    strengths[:, 0] *= strengths[:, 1]  # a decay matters only as far as there is reverberation
    return torch.lerp(_LOW, _HIGH, position).where(on, _WHEN_OFF), strengths


def _regress(known: Tensor, answers: Tensor, unknown: Tensor) -> tuple[Tensor, Tensor]:
    """Kernel ridge regression: leave-one-out predictions for the known rows, and predictions for the others."""
    deviation, mean = torch.std_mean(known, 0)
    known, unknown = (((rows - mean) / (deviation + 1e-6)).double() for rows in (known, unknown))
    among, across = ((-torch.cdist(rows, known).square() / (4 * known.shape[1])).exp() for rows in (known, unknown))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(among + 0.03 * torch.eye(len(known))))
    weights = inverse @ (answers - answers.mean(0)).double()
    return answers - weights / inverse.diagonal()[:, None], across @ weights + answers.mean(0)


def _excess_variation(new: Tensor, source: Tensor) -> Tensor:
    """The part of each new spectrum's deviation that voices do not explain, such as a choice of handsets."""
    centred, voices = (new - new.mean(0)).double(), source.double().T.cov(correction=0) + 0.3 * torch.eye(BANDS)
    ratios, basis = diagonalize(centred.T @ centred / len(new), voices)
    kept = (1 - _FILTER_MARGIN / ratios.clamp_min(1e-9)).clamp_min(0).sqrt()
    return (centred @ basis * kept @ (voices @ basis).T).float()


def _band(responses: Tensor, rate: int) -> tuple[float, float]:
    """Between the stop bands nearest to the middle of the spectrum."""
    gains = (responses - responses.quantile(0.75, 1, keepdim=True)).quantile(0.9, 0)
    hertz = torch.searchsorted(band_position(1025), torch.arange(BANDS).float()) * rate / 2048
    stops = hertz[gains < -_STOP_BAND_DB].tolist()
    return max((f for f in stops if f < 500), default=0.0), min((f for f in stops if f > 2500), default=rate / 2)
