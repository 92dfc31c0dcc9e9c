"""Deciding once, for a whole recording, where it holds speech."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.frames import similar_lengths
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size, send, send_all
from ivector_torch.core.model import Model
from ivector_torch.frontend.padded import full_scales, kept_first, real_frames, stacked
from ivector_torch.frontend.speech import detect_speech

DECISIONS_PER_SECOND = 100
_LEVEL_STEPS = 3  # a level is taken over 30 ms, about the length of a frame


def decision_count(samples: int, rate: int) -> int:
    return math.ceil(samples * DECISIONS_PER_SECOND / rate)


def on_host(decisions: Sequence[Tensor]) -> list[Tensor]:
    """The recordings' decisions on the CPU, after one wait for the device."""
    return send_all(decisions, torch.device("cpu"))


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

    def speech_scores(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        """Levels in decibels."""
        return self._in_groups(waveforms, rate, lambda levels: levels)

    def decide(self, scores: Tensor) -> Tensor:
        return self._decide_rows(scores[None])[0] if len(scores) else scores.bool()

    def forward(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        return self._in_groups(waveforms, rate, self._decide_rows)

    @fitting
    def _in_groups(self, waveforms: Sequence[Tensor], rate: int, finish: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Each waveform's part of what `finish` makes of the levels of a group of them."""
        found, sizes = list(waveforms), [len(waveform) for waveform in waveforms]
        for group in similar_lengths(sizes, block_size(16, self.placement.device)):
            rows = finish(self._levels([waveforms[position] for position in group], rate))
            for position, row in zip(group, rows, strict=True):
                found[position] = row[: decision_count(sizes[position], rate)]
        return found

    def _levels(self, waveforms: Sequence[Tensor], rate: int) -> Tensor:
        """[B, T], with −∞ for padding."""
        like, step = self.placement.float(), rate // DECISIONS_PER_SECOND
        steps = [math.ceil(len(waveform) / step) for waveform in waveforms]
        counts = [decision_count(len(waveform), rate) for waveform in waveforms]
        samples = stacked(waveforms, like, 0, max(1, *steps) * step).float()
        energies = torch.linalg.vector_norm(samples.unflatten(1, (-1, step)), dim=2).square()
        powers = pad(energies, (1, 1)).unfold(1, _LEVEL_STEPS, 1).mean(2)
        powers *= full_scales(waveforms, like.device).square() / step
        if rate % DECISIONS_PER_SECOND:  # 10 ms are no whole number of samples, so there are more steps than decisions.
            nearest = [torch.linspace(0, max(0, own - 1), count) for own, count in zip(steps, counts, strict=True)]
            powers = powers.gather(1, send(pad_sequence(nearest, batch_first=True).round().long(), like.device))
        is_real = real_frames(send(torch.tensor(counts), like.device), powers.shape[1])
        return (10 * powers.log10()).where(is_real, -math.inf)

    def _decide_rows(self, levels: Tensor) -> Tensor:
        audible = levels.isfinite()  # digital silence would set the noise floor
        order = kept_first(audible)
        speech = detect_speech(levels.gather(1, order), audible.sum(1), self.margin_db, self.hangover)
        return torch.empty_like(speech).scatter_(1, order, speech)
