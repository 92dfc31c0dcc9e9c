"""Deciding once, for a whole recording, where it holds speech."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import send
from ivector_torch.core.model import Model
from ivector_torch.frontend.speech import detect_speech

DECISIONS_PER_SECOND = 100
_LEVEL_STEPS = 3  # a level is taken over 30 ms, about the length of a frame


def decision_count(samples: int, rate: int) -> int:
    return math.ceil(samples * DECISIONS_PER_SECOND / rate)


def on_host(decisions: Sequence[Tensor]) -> list[Tensor]:
    """The recordings' decisions on the CPU, after one wait for the device."""
    if all(own.is_cpu for own in decisions):
        return list(decisions)
    return list(torch.cat(list(decisions)).cpu().split([len(own) for own in decisions]))


class SpeechDetector(Model):
    """It works in two steps, so that a long recording can be scored piece by piece and still be decided as a whole."""

    def speech_scores(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        """For each waveform, a row for every 10 ms that has begun."""
        raise NotImplementedError

    def decide(self, scores: Tensor) -> Tensor:
        """Which rows of one recording's scores are speech."""
        raise NotImplementedError

    def forward(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        return [self.decide(scores) for scores in self.speech_scores(waveforms, rate)]


class EnergyDetector(SpeechDetector):
    """Speech is what stands `margin_db` above a running noise floor, and `hangover` steps of 10 ms around that."""

    margin_db: float
    hangover: int
    placement: Tensor

    def __init__(self, margin_db: float = 6.0, hangover: int = 10) -> None:
        super().__init__(margin_db=margin_db, hangover=hangover)
        self.register_buffer("placement", torch.empty(0), persistent=False)  # follows .to()

    @fitting
    def speech_scores(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        """Levels in decibels."""
        levels = []
        for waveform in waveforms:
            count, scale = decision_count(len(waveform), rate), 1 if waveform.is_floating_point() else 2**-30
            step = rate // DECISIONS_PER_SECOND
            samples = pad(send(waveform, self.placement.device).float(), (0, -len(waveform) % step))
            energies = torch.linalg.vector_norm(samples.view(-1, step), dim=1).square()
            powers = pad(energies, (1, 1)).unfold(0, _LEVEL_STEPS, 1).mean(1) * (scale / step)
            # Where 10 ms are no whole number of samples, there are slightly more steps than decisions.
            levels.append(10 * powers[torch.linspace(0, len(powers) - 1, count).round().long()].log10())
        return levels

    def decide(self, scores: Tensor) -> Tensor:
        audible = scores.isfinite()  # digital silence would set the noise floor
        speech, levels = torch.zeros_like(audible), scores[audible][None]
        if levels.numel():
            speech[audible] = detect_speech(levels, audible.sum()[None], self.margin_db, self.hangover)[0]
        return speech
