"""Deciding once, for a whole recording, where it holds speech: the interface, and the detector that goes by energy.

The functions on the running noise floor take padded batches, with levels [B, T] in decibels.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.frames import map_groups, similar_lengths
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size, send, send_all
from ivector_torch.core.model import Model, placement, require
from ivector_torch.core.spans import round_up
from ivector_torch.frontend import padded

_FLOOR_STEP = 25  # frames between updates of the noise floor
_FLOOR_REACH = 10  # steps on each side: the floor is the minimum over about 5 s
_DYNAMIC_RANGE_DB = 60.0  # anything further below the loudest frame is not speech
_SMOOTHING = 5  # frames, in noise subtraction
_LEAST_GAIN = 0.1  # of noise subtraction
DECISIONS_PER_SECOND = 100
_LEVEL_STEPS = 3  # a level is taken over 30 ms, about the length of a frame


def noise_floor(values: Tensor, lengths: Tensor) -> Tensor:
    """The running minimum of [B, T, bands]."""
    frames = values.shape[1]
    positions = torch.arange(round_up(frames, _FLOOR_STEP), device=values.device)
    filled = padded.take_frames(values, positions.minimum(lengths[:, None] - 1).clamp_min(0))  # the last frame repeats
    steps = filled.unflatten(1, (-1, _FLOOR_STEP)).amin(2)
    floor = -max_pool1d(-steps.mT, 2 * _FLOOR_REACH + 1, 1, _FLOOR_REACH).mT
    return padded.take_frames(floor, (positions[:frames] // _FLOOR_STEP).expand(len(values), -1))


def subtract_noise(bands: Tensor, lengths: Tensor, strength: float) -> Tensor:
    """Spectral subtraction on powers [B, T, bands], as a gain that follows their moving average."""
    frames, extended = bands.shape[1], padded.repeat_edges(bands, lengths, _SMOOTHING // 2)
    smooth = extended[:, :frames] + extended[:, 1 : 1 + frames]
    for lag in range(2, _SMOOTHING):
        smooth += extended[:, lag : lag + frames]
    share = (noise_floor(smooth, lengths) / smooth).clamp_max(1)
    return bands * torch.rsub(share, 1, alpha=strength).clamp_min(_LEAST_GAIN)


def detect_speech(levels: Tensor, lengths: Tensor, margin_db: float, hangover: int) -> Tensor:
    """Frames that stand `margin_db` above a running noise floor, and `hangover` frames around them.

    A recording with less contrast than twice the margin keeps the frames within the margin of its loudest.
    """
    real = padded.real_frames(lengths, levels.shape[1])
    levels = levels.masked_fill(~real, -math.inf)
    loudest = levels.amax(1, keepdim=True)
    floor = noise_floor(levels[..., None], lengths)[..., 0]
    threshold = (floor + margin_db).minimum(loudest - margin_db).maximum(loudest - _DYNAMIC_RANGE_DB)
    return padded.widen(levels >= threshold, hangover) & real


def drop_quietest(levels: Tensor, keep: Tensor, share: float) -> Tensor:
    """Take the quietest `share` of each row's kept frames out of `keep`."""
    order = levels.masked_fill(~keep, math.inf).argsort(dim=1, stable=True)
    dropped = padded.real_frames((keep.sum(1) * share).long(), levels.shape[1])
    return keep & ~torch.empty_like(keep).scatter_(1, order, dropped)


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

    margin_db: float = 6.0
    hangover: int = 10
    placement: Tensor = placement()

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
        sizes, device = [len(waveform) for waveform in waveforms], self.placement.device
        groups = similar_lengths(sizes, block_size(16, device))
        rows = map_groups(lambda group: finish(self._levels([waveforms[i] for i in group], rate)), groups, device)
        return [row[: decision_count(size, rate)] for row, size in zip(rows, sizes, strict=True)]

    def _levels(self, waveforms: Sequence[Tensor], rate: int) -> Tensor:
        """[B, T], with −∞ for padding."""
        like, step = self.placement.float(), rate // DECISIONS_PER_SECOND
        steps = [math.ceil(len(waveform) / step) for waveform in waveforms]
        counts = [decision_count(len(waveform), rate) for waveform in waveforms]
        samples = padded.stacked(waveforms, like, 0, max(1, *steps) * step).float()
        energies = torch.linalg.vector_norm(samples.unflatten(1, (-1, step)), dim=2).square()
        powers = pad(energies, (1, 1)).unfold(1, _LEVEL_STEPS, 1).mean(2)
        powers *= padded.full_scales(waveforms, like.device).square() / step
        if rate % DECISIONS_PER_SECOND:  # 10 ms are no whole number of samples, so there are more steps than decisions.
            nearest = [torch.linspace(0, max(0, last - 1), count) for last, count in zip(steps, counts, strict=True)]
            powers = powers.gather(1, send(pad_sequence(nearest, batch_first=True).round().long(), like.device))
        is_real = padded.real_frames(send(torch.tensor(counts), like.device), powers.shape[1])
        return (10 * powers.log10()).where(is_real, -math.inf)

    def _decide_rows(self, levels: Tensor) -> Tensor:
        audible = levels.isfinite()  # digital silence would set the noise floor
        order = padded.kept_first(audible)
        speech = detect_speech(levels.gather(1, order), audible.sum(1), self.margin_db, self.hangover)
        return torch.empty_like(speech).scatter_(1, order, speech)

    def _check_stored(self) -> None:
        require(0 <= self.hangover <= 10_000 and self.margin_db >= 0, "the detector is out of range")
