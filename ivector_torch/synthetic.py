"""A synthetic two-domain corpus of speech-like audio, made from a seed.

A voice is a pitch, a vocal-tract length, a spectral colour and its own way with each phone. The new domain has
other voices, and machinery in the background whose tone and level change from one recording to the next.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

RATE = 8000
_HOP, _SIZE = 80, 320
_PHONES, _VOICED = 16, 12
_HERTZ = np.fft.rfftfreq(_SIZE, 1 / RATE)
_CURVES = np.cos(np.pi * np.arange(1, 9)[:, None] * _HERTZ / _HERTZ[-1])  # smooth spectral shapes


class Part(NamedTuple):
    speakers: int
    utterances: int  # each
    new_domain: bool
    labelled: bool


PARTS = {"source": Part(100, 8, False, True), "adapt": Part(100, 8, True, False), "eval": Part(50, 8, True, True)}


def write_corpus(folder: Path, seed: int = 0, parts: dict[str, Part] = PARTS, seconds: float = 3.0) -> None:
    """Write each part as a folder of audio, with a subfolder per speaker where it is labelled."""
    formants = np.random.default_rng(0).uniform([250, 900, 2300, 3200], [850, 2200, 3000, 3700], (_PHONES, 4))
    for index, (name, part) in enumerate(parts.items()):
        random = np.random.default_rng([seed % 2**32, index])
        numbers = iter(random.permutation(part.speakers * part.utterances))  # file names give no speaker away
        for speaker in range(part.speakers):
            target = folder / name / (f"{name}{speaker:03}" if part.labelled else "")
            target.mkdir(parents=True, exist_ok=True)
            envelopes, pitch = _voice(random, formants)
            for _ in range(part.utterances):
                samples = _utterance(random, envelopes, pitch, seconds * random.uniform(0.8, 1.2), part.new_domain)
                soundfile.write(target / f"{next(numbers):04}.wav", 0.5 * samples / np.abs(samples).max(), RATE)


def _voice(random: np.random.Generator, formants: np.ndarray) -> tuple[np.ndarray, float]:
    """The log-amplitude spectrum of each phone [phones, bins], and the pitch."""
    own = formants * np.exp(0.04 * random.standard_normal() + 0.025 * random.standard_normal(formants.shape))
    peaks = 1 / (1 + ((_HERTZ - own[..., None]) / (50 + 0.04 * own[..., None])) ** 2)
    envelopes = np.log(0.03 + (peaks * np.array([1, 0.6, 0.35, 0.2])[:, None]).sum(1))
    envelopes[_VOICED:] += 2 * _HERTZ / _HERTZ[-1] - 2  # fricatives: weaker, and brighter
    return envelopes + 0.1 * random.standard_normal(len(_CURVES)) @ _CURVES, 150 * math.exp(
        0.2 * random.standard_normal()
    )


def _utterance(
    random: np.random.Generator, envelopes: np.ndarray, pitch: float, seconds: float, new_domain: bool
) -> np.ndarray:
    frames = int(seconds * RATE / _HOP)
    durations = random.integers(5, 12, frames // 5 + 1)
    phones = random.integers(_PHONES, size=len(durations))
    tokens = envelopes[phones] + 0.1 * random.standard_normal((len(phones), len(_CURVES))) @ _CURVES
    tokens[random.random(len(phones)) < 0.1] = -7  # pauses
    which = np.repeat(np.arange(len(phones)), durations)[: frames + 2]
    spectrum = (tokens[which[:-2]] + tokens[which[1:-1]] + tokens[which[2:]]) / 3
    spectrum += 0.1 * random.standard_normal(len(_CURVES)) @ _CURVES  # the microphone

    time = np.arange((frames - 1) * _HOP + _SIZE) / RATE
    melody = pitch * np.exp(0.08 * random.standard_normal() + 0.12 * np.sin(5 * time + random.uniform(0, 7)))
    pulses = np.diff(np.floor(np.cumsum(melody) / RATE), prepend=0) * np.sqrt(RATE / melody)
    voiced = np.repeat(np.pad(phones[which[1:-1]] < _VOICED, (1, _SIZE // _HOP - 2), "edge"), _HOP)
    noise = random.standard_normal(len(time))
    speech = _filter(np.where(voiced, pulses + 0.2 * noise, noise), np.exp(spectrum))
    speech += 0.01 * speech.std() * random.standard_normal(len(speech))
    if new_domain:
        machines = np.exp(-(((_HERTZ - np.array([[1500], [2400], [3300]])) / 350) ** 2))
        hum = _filter(random.standard_normal(len(time)), np.exp(1.2 * random.standard_normal(3)) @ machines)
        speech += 0.1 * speech.std() * hum
    return speech


def _filter(samples: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Apply a gain per frame and bin, by overlap-add."""
    window = np.hanning(_SIZE + 1)[:-1]
    frames = np.lib.stride_tricks.sliding_window_view(samples, _SIZE)[::_HOP]
    pieces = np.fft.irfft(np.fft.rfft(frames * window) * gains) * window / 1.5
    result = np.zeros(len(samples))
    for offset in range(0, _SIZE, _HOP):
        result[offset : offset + len(frames) * _HOP] += pieces[:, offset : offset + _HOP].ravel()
    return result
