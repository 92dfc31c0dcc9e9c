"""A synthetic two-domain corpus of speech-like audio, made from a seed.

A voice is a point in a space of traits, which set its pitch and how it says each phone. The new domain has other
voices and another language, mostly made of phones that are rare in the source. So the source's T knows little of how
those phones vary with the speaker, and adaptation can learn it without labels.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

RATE = 8000
_HOP, _SIZE = 80, 320
_PHONES, _TRAITS = 24, 16
# What each language draws its phones from: the second half are rare in the source, and common in the new domain.
_SOURCE_LANGUAGE = np.arange(_PHONES).repeat(np.repeat([8, 1], _PHONES // 2))
_NEW_LANGUAGE = np.arange(_PHONES).repeat(np.repeat([1, 4], _PHONES // 2))
_HERTZ = np.fft.rfftfreq(_SIZE, 1 / RATE)
_CURVES = np.cos(np.pi * np.arange(1, 9)[:, None] * _HERTZ / _HERTZ[-1])  # smooth spectral shapes


class Part(NamedTuple):
    speakers: int
    utterances: int  # each
    new_domain: bool
    labelled: bool


PARTS = {"source": Part(100, 6, False, True), "adapt": Part(200, 5, True, False), "eval": Part(50, 8, True, True)}


def write_corpus(folder: Path, seed: int = 0, parts: dict[str, Part] = PARTS, seconds: float = 3.0) -> None:
    """Write each part as a folder of audio, with a subfolder per speaker where it is labelled."""
    phones = _Phones.draw(np.random.default_rng(0))
    for index, (name, part) in enumerate(parts.items()):
        random = np.random.default_rng([seed % 2**32, index])
        language = _NEW_LANGUAGE if part.new_domain else _SOURCE_LANGUAGE
        numbers = iter(random.permutation(part.speakers * part.utterances))  # file names give no speaker away
        for speaker in range(part.speakers):
            target = folder / name / (f"{name}{speaker:03}" if part.labelled else "")
            target.mkdir(parents=True, exist_ok=True)
            envelopes, pitch = phones.spoken_by(random.standard_normal(_TRAITS))
            for _ in range(part.utterances):
                samples = _utterance(random, envelopes, pitch, language, seconds * random.uniform(0.8, 1.2))
                soundfile.write(target / f"{next(numbers):04}.wav", 0.5 * samples / np.abs(samples).max(), RATE)


class _Phones(NamedTuple):
    formants: np.ndarray  # [phones, 4], in hertz
    shifts: np.ndarray  # [phones, 4, traits]: how the traits move the formants
    colours: np.ndarray  # [phones, curves, traits]: how they shape the spectrum

    @staticmethod
    def draw(random: np.random.Generator) -> "_Phones":
        formants = random.uniform([250, 900, 2300, 3200], [850, 2200, 3000, 3700], (_PHONES, 4))
        effects = (random.standard_normal((_PHONES, size, _TRAITS)) / math.sqrt(_TRAITS) for size in (4, len(_CURVES)))
        return _Phones(formants, *effects)

    def spoken_by(self, traits: np.ndarray) -> tuple[np.ndarray, float]:
        """The log-amplitude spectrum of each phone [phones, bins], and the pitch."""
        formants = (self.formants * np.exp(0.04 * self.shifts @ traits))[..., None]
        peaks = 1 / (1 + ((_HERTZ - formants) / (50 + 0.04 * formants)) ** 2)
        envelopes = np.log(0.03 + (peaks * np.array([1, 0.6, 0.35, 0.2])[:, None]).sum(1))
        envelopes[~_is_voiced(np.arange(_PHONES))] += 2 * _HERTZ / _HERTZ[-1] - 2  # fricatives: weaker, and brighter
        return envelopes + 0.2 * (self.colours @ traits) @ _CURVES, 150 * math.exp(0.1 * traits[0])


def _is_voiced(phones: np.ndarray) -> np.ndarray:
    return phones % 4 > 0


def _utterance(
    random: np.random.Generator, envelopes: np.ndarray, pitch: float, language: np.ndarray, seconds: float
) -> np.ndarray:
    frames = int(seconds * RATE / _HOP)
    durations = random.integers(5, 12, frames // 5 + 1)
    phones = random.choice(language, len(durations))
    tokens = envelopes[phones] + 0.1 * random.standard_normal((len(phones), len(_CURVES))) @ _CURVES
    tokens[random.random(len(phones)) < 0.1] = -7  # pauses
    which = np.repeat(np.arange(len(phones)), durations)[: frames + 2]
    spectrum = (tokens[which[:-2]] + tokens[which[1:-1]] + tokens[which[2:]]) / 3
    spectrum += 0.1 * random.standard_normal(len(_CURVES)) @ _CURVES  # the microphone

    time = np.arange((frames - 1) * _HOP + _SIZE) / RATE
    melody = pitch * np.exp(0.08 * random.standard_normal() + 0.12 * np.sin(5 * time + random.uniform(0, 7)))
    pulses = np.diff(np.floor(np.cumsum(melody) / RATE), prepend=0) * np.sqrt(RATE / melody)
    voiced = np.repeat(np.pad(_is_voiced(phones[which[1:-1]]), (1, _SIZE // _HOP - 2), "edge"), _HOP)
    noise = random.standard_normal(len(time))
    speech = _filter(np.where(voiced, pulses + 0.2 * noise, noise), np.exp(spectrum))
    return speech + 0.01 * speech.std() * random.standard_normal(len(speech))


def _filter(samples: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Apply a gain per frame and bin, by overlap-add."""
    window = np.hanning(_SIZE + 1)[:-1]
    frames = np.lib.stride_tricks.sliding_window_view(samples, _SIZE)[::_HOP]
    pieces = np.fft.irfft(np.fft.rfft(frames * window) * gains) * window / 1.5
    result = np.zeros(len(samples))
    for offset in range(0, _SIZE, _HOP):
        result[offset : offset + len(frames) * _HOP] += pieces[:, offset : offset + _HOP].ravel()
    return result
