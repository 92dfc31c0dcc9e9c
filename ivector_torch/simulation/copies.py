"""Augmentation: short copies of the training utterances through random simulated channels.

The ranges below are meant to cover ordinary rooms, devices and lines. They were not fitted to any recordings.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivector_torch.backend.calibration import UNCHANGED
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND
from ivector_torch.frontend.padded import full_scale
from ivector_torch.simulation.channel import BANDS, OFF, Channel, Passage, Processing, band_position, simulate

BABBLE_UTTERANCES, BABBLE_SECONDS = 100, 5.0  # so many excerpts of this length give the other talkers
_FULL_UTTERANCES = 4000  # In a larger corpus the number of copies grows with the square root of its size.
_COPIES_PER_CHANNEL = 20
_CHANNEL_LIMITS = (12, 1000)
_UNCHANGED_SHARE = 0.1
_ARTEFACT_ALONE = 0.6  # the share of the channels with an artefact that change nothing else
# The quantiles of a copy's seconds of speech. The short and the long ones teach the fusion about durations.
_QUANTILES, _SECONDS = (0, 0.2, 0.88, 1), (0.6, 2.0, 5.5, 30.0)
_CODING_NOISE_DB = (-38, -18)  # from that of 8-bit µ-law to that of a low-rate codec


class Copy(NamedTuple):
    channel: int
    seconds: float  # of speech, if the utterance has so much
    position: float  # where the crop lies, from 0 for the start of the speech to 1 for its end
    seed: int


def plan_copies(speakers: Tensor, amount: float, seed: int) -> list[tuple[int, Copy]]:
    """About `amount` copies per utterance, each with its utterance's position. `speakers` [N] count from 0.

    A speaker's share grows with the square root of their utterances, since many voices matter more than many words.
    """
    random, labels = np.random.default_rng([seed % 2**32, 0]), speakers.numpy()
    count = round(amount * min(len(labels), math.sqrt(_FULL_UTTERANCES * len(labels))))
    if not count:
        return []
    shares = np.cumsum(np.bincount(labels)[labels] ** -0.5)
    utterances = np.searchsorted(shares, (np.arange(count) + 0.5) / count * shares[-1])

    # A speaker draws from no more channels than they have copies, so that calibration has target trials within one.
    channel_count, voices = int(np.clip(count // _COPIES_PER_CHANNEL, *_CHANNEL_LIMITS)), labels[utterances]
    choices = np.maximum(24, np.bincount(voices))
    starts, strides = random.integers(1, channel_count, (2, len(choices)))
    strides = np.where(np.gcd(strides, channel_count) == 1, strides, 1)
    channels = 1 + (starts[voices] + strides[voices] * random.integers(choices[voices])) % channel_count
    channels[random.random(count) < _UNCHANGED_SHARE] = UNCHANGED

    seconds = np.interp(random.random(count), _QUANTILES, _SECONDS)
    columns = (utterances, channels, seconds, random.random(count), random.integers(2**31, size=count))
    return [(position, Copy(*row)) for position, *row in zip(*(column.tolist() for column in columns), strict=True)]


class Augmentation(NamedTuple):
    """What all the copies of a corpus share."""

    talkers: Tensor  # a stretch of many speakers' speech, for babble
    rate: int
    seed: int  # of the channels

    @staticmethod
    def of(excerpts: Sequence[Tensor], rate: int, seed: int, device: torch.device | str = "cpu") -> "Augmentation":
        """The copies are made on `device`."""
        talkers = torch.cat([excerpt.float() / excerpt.float().std().clamp_min(1e-20) for excerpt in excerpts])
        return Augmentation(talkers.to(device), rate, seed)

    def fingerprint(self) -> str:
        return f"{self.rate} {self.seed} {zlib.crc32(self.talkers[::97].sign().cpu().numpy().tobytes())}"

    def make(self, planned: Sequence[tuple[Copy, Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Each copy's samples and speech decisions, from those of its utterance, which must hold some speech."""
        made = [self._cropped(copy, samples, speech) for copy, samples, speech in planned]
        passages = {
            row: Passage(made[row][0], random_channel(copy.channel, self.rate, self.seed), copy.seed)
            for row, (copy, *_) in enumerate(planned)
            if copy.channel != UNCHANGED
        }
        heard = dict(zip(passages, simulate(list(passages.values()), self.rate, self.talkers), strict=True))
        return [(heard.get(row, samples), speech) for row, (samples, speech) in enumerate(made)]

    def _cropped(self, copy: Copy, samples: Tensor, speech: Tensor) -> tuple[Tensor, Tensor]:
        spoken, rate = np.flatnonzero(speech.numpy()), self.rate
        kept = min(len(spoken), round(copy.seconds * DECISIONS_PER_SECOND))
        first = round(copy.position * (len(spoken) - kept))
        start, end = int(spoken[first]), int(spoken[first + kept - 1]) + 1
        cropped = samples[start * rate // DECISIONS_PER_SECOND : end * rate // DECISIONS_PER_SECOND]
        return cropped * full_scale(samples), speech[start:end]


@functools.lru_cache(maxsize=_CHANNEL_LIMITS[1])
def random_channel(number: int, rate: int, seed: int) -> Channel:
    """The channel with this number. Of every four, one is a telephone line and one has a strong artefact.

    Those two have less of the other effects.
    """
    random = np.random.default_rng([seed % 2**32, 1, number])
    telephone, has_artefact = number % 4 == 0, number % 4 == 2
    hertz = np.interp(np.arange(BANDS), band_position(1025).numpy(), np.linspace(1, rate / 2, 1025))

    def sometimes(chance: float, low: float, high: float, otherwise: float) -> float:
        return random.uniform(low, high) if random.random() < chance else otherwise

    def curve(terms: int, decibels: float) -> np.ndarray:
        """A random spectral shape with this root mean square, which is rougher with more terms."""
        orders = np.arange(1, terms + 1)
        shape = random.standard_normal(terms) / orders**0.5 @ np.cos(np.outer(orders, np.linspace(0, np.pi, BANDS)))
        return shape * decibels / shape.std()

    if telephone:
        colour, reverb = curve(12, random.uniform(0, 5)), sometimes(0.25, -15, 0, OFF)
        edges = _butterworth(random.uniform(60, 400) / hertz, random.uniform(2, 8))
        edges += _butterworth(hertz / random.uniform(3200, 3900), random.uniform(4, 16))
    else:
        colour = curve(int(random.integers(4, 32)), random.uniform(0, 7))
        reverb = sometimes(0.2 if has_artefact else 0.7, -10, 14, OFF)
        edges = _butterworth(sometimes(0.4, 60, 400, 1) / hertz, random.uniform(1, 4))
        edges += _butterworth(hertz / sometimes(0.35, 2800, 7000, 1e6), random.uniform(2, 10))
    edges = edges.clip(min=-70)
    noise_spectrum = curve(12, random.uniform(1, 6)) - random.uniform(0, 6) * np.log2(1 + hertz / 150)
    noise_spectrum += edges * (random.random() < 0.6)  # Noise from the recorder does not pass through the filter.
    channel = Channel(
        decay=math.exp(random.uniform(math.log(0.25), math.log(2.2))),
        reverb=reverb,
        babble=sometimes(0.15, -22, -8, OFF),
        clipped=sometimes(0.08, 0.005, 0.15, 0),
        noise=sometimes(0.4 if telephone else 0.75 if reverb > OFF else 0.3, -28, -5, OFF),
        response=torch.from_numpy(colour + edges).float(),
        noise_spectrum=torch.from_numpy(noise_spectrum).float(),
        noise_swing=sometimes(0.35, 2, 8, 0),
        hum_hz=sometimes(0.2, 40, 250, 0),
        room=int(random.integers(2**31)),
        telephone=telephone,
        coding_noise=sometimes(1 if telephone else 0.08, *_CODING_NOISE_DB, OFF),
    )
    return _with_artefact(channel, number // 4, hertz, random) if has_artefact else channel


def _with_artefact(channel: Channel, turn: int, hertz: np.ndarray, random: np.random.Generator) -> Channel:
    """The kinds take turns, so that even a small corpus meets each."""
    between = random.uniform
    holes = Processing(depth=between(-60, -15), roughness=between(0, 5))
    intercom = _butterworth(between(100, 800) / hertz, between(3, 8))
    intercom += _butterworth(hertz / between(1200, 3400), between(3, 8))
    if random.random() < _ARTEFACT_ALONE:  # such audio is the easiest to take for clean
        channel = channel._replace(reverb=OFF, babble=OFF, clipped=0, noise=OFF, response=torch.zeros(BANDS))
    narrow = {"response": channel.response + torch.from_numpy(intercom.clip(min=-70)).float()}
    kinds: list[dict[str, Any]] = [
        {"processing": holes._replace(masking=between(-25, -5), depth=OFF, cutoff_hz=between(4000, 9000))},
        {"processing": holes._replace(suppression=between(-20, 0)), "noise": between(-25, -8)},
        {"music": between(-20, -3), "note_seconds": between(0.15, 1)},
        {"processing": holes._replace(gate=between(-15, 0))},
        narrow | {"overloaded": between(0.1, 0.8) ** 2},
        {"music": between(-20, 0)},
        {"overloaded": between(0.15, 0.7)},
        narrow,
    ]
    return channel._replace(**kinds[turn % len(kinds)])


def _butterworth(ratio: np.ndarray, order: float) -> np.ndarray:
    """The filter's gains in dB, at frequencies that lie `ratio` times as far out as its edge."""
    return -10 * np.log10(1 + ratio ** (2 * order))


def is_close(number: int, rate: int, seed: int) -> bool:
    """Whether the channel with this number is only a microphone, with no room, telephone line or artefact."""
    if number == UNCHANGED:
        return True
    channel = random_channel(number, rate, seed)
    return channel.reverb == OFF and number % 2 == 1
