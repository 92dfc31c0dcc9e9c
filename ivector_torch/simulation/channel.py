"""Simulated recording channels: a room, other talkers, music, clipping, a filter, noise, and digital processing.

Recordings of similar length pass through their channels together, on the device that holds `talkers`. Each draws its
randomness from its own seed, so the result does not depend on the batch.
"""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, interpolate, normalize, pad

from ivector_torch.core.frames import coarse_size, map_groups
from ivector_torch.core.linalg import fitting, seeded_normal
from ivector_torch.core.memory import block_size, send, spans
from ivector_torch.frontend.padded import stacked
from ivector_torch.kernels.signals import frame_spectra, long_inverse, long_transform, powers

BANDS = 48
OFF = -60.0  # dB: a level at which an effect is left out
_QUANTISATION_DB = -75.0
_TELEPHONE_HZ, _STOP_BAND_DB = (3800, 4000), -80.0  # Between these, a line at 8 kHz falls to its stop band.
_SWINGS_PER_SECOND = 6
_HUM_SHARPNESS = 40
_TALKERS = (3, 8)  # in babble, at least and at most
_CURVE_POINTS = 1025  # A spectral shape is drawn at so many frequencies, and is straight between them.
_NOISE_STARTS = 2**20
_VOICES, _PARTIALS, _WAVE_POINTS = 3, 12, 1024  # of music: the notes at a time, their harmonics, and one period
_CHORDS, _LOWEST_NOTE_HZ, _SEMITONES = 12, 50, 48  # in a piece, and the range of their notes
_CELL_SECONDS, _CELL_BINS = 0.032, 4  # Digital processing decides on cells of this duration and width.


class Processing(NamedTuple):
    """What gates, noise suppression and low-rate codecs share: they turn down the weak cells of the spectrogram.

    Levels are in dB. A cell is weak if it lies below any of the first three.
    """

    gate: float = OFF  # for the power of its whole frame, relative to the mean frame
    suppression: float = OFF  # relative to the mean power at its frequency
    masking: float = OFF  # relative to the mean cell of its frame
    depth: float = OFF  # the gain of a weak cell
    roughness: float = 0.0  # the standard deviation of an error in each level, which makes holes come and go
    cutoff_hz: float = math.inf  # Everything above it is weak.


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
    room: int | None = None  # the seed of the room's echoes and of its music; None gives each recording its own
    telephone: bool = False  # whether the sound is carried at 8 kHz
    coding_noise: float = OFF  # noise that follows the signal, which is ITU-T P.810's model of a waveform codec
    music: float = OFF
    note_seconds: float = math.inf  # Notes that never end are steady tones.
    overloaded: float = 0.0  # the share of the samples that the converter clips, after the filter and the noise
    processing: Processing | None = None


class Passage(NamedTuple):
    """A recording on its way through a channel."""

    samples: Tensor
    channel: Channel
    seed: int

    def transform_size(self, rate: int) -> int:
        """The room's tail has faded by 40 dB where a transform of this size wraps it round to the start."""
        tail = 2 / 3 * self.channel.decay * (self.channel.reverb > OFF)
        return coarse_size(max(4 * (_CURVE_POINTS - 1), len(self.samples) + int(rate * (0.1 + tail))))


def band_position(bins: int) -> Tensor:
    """Where each FFT bin lies among the bands, which are narrower at low frequencies."""
    return (BANDS - 1) * torch.log1p(torch.linspace(0, 5, bins)) / math.log(6)


@fitting
def simulate(passages: Sequence[Passage], rate: int, talkers: Tensor) -> list[Tensor]:
    """The samples of each after its channel. Babble is drawn from `talkers`, a stretch of speech."""
    by_size, device = defaultdict(list), talkers.device
    for position, passage in enumerate(passages):
        by_size[passage.transform_size(rate)].append(position)
    groups = [rows[some] for size, rows in by_size.items() for some in spans(len(rows), block_size(size, device))]
    return map_groups(lambda group: _Batch([passages[i] for i in group], rate, talkers).heard(), groups, device)


class _Batch:
    """Passages that share a transform size. Signals are [B, size], and spectra [B, size / 2 + 1]."""

    def __init__(self, passages: Sequence[Passage], rate: int, talkers: Tensor) -> None:
        self.passages, self.size, self.rate, self.talkers = passages, passages[0].transform_size(rate), rate, talkers
        self.channels = [passage.channel for passage in passages]
        self.lengths = [len(passage.samples) for passage in passages]

    def heard(self) -> list[Tensor]:
        sounds = stacked([passage.samples for passage in self.passages], self.talkers, 0, self.size).float()
        self._where(lambda channel: channel.babble > OFF, _Batch._with_babble, sounds)
        self._where(lambda channel: channel.music > OFF, _Batch._with_music, sounds)
        # A codec comes last, but its noise follows the signal wherever it is added. Here that spares two transforms.
        self._where(lambda channel: channel.coding_noise > OFF, _Batch._coded, sounds)
        spectra = long_transform(sounds)
        self._where(lambda channel: channel.reverb > OFF, _Batch._reverberated, spectra)
        self._where(lambda channel: channel.clipped > 0, _Batch._clipped, spectra)
        _shape(spectra, self._curves([channel.response for channel in self.channels]) * self._line())
        noise = self._noise(spectra)
        self._where(lambda channel: channel.noise > OFF and channel.hum_hz > 0, _Batch._humming, noise)
        self._where(lambda channel: channel.noise > OFF and channel.noise_swing > 0, _Batch._swinging, noise)
        sounds = long_inverse(spectra.add_(noise))
        self._where(lambda channel: channel.overloaded > 0, _Batch._overloaded, sounds)
        self._where(lambda channel: channel.processing is not None, _Batch._processed, sounds)
        parts = [part for length in self.lengths for part in (length, self.size - length)]
        return list(sounds.flatten().split(parts)[::2])

    def _where(self, has: Callable[[Channel], bool], effect: "Callable[[_Batch, Tensor], Tensor]", of: Tensor) -> None:
        """Apply an effect, in place, to the rows whose channel has it."""
        if rows := [row for row, channel in enumerate(self.channels) if has(channel)]:
            part = _Batch([self.passages[row] for row in rows], self.rate, self.talkers)
            index = self._column(rows)[:, 0]
            of.index_copy_(0, index, effect(part, of.index_select(0, index)))

    def _reverberated(self, spectra: Tensor) -> Tensor:
        """A room gives the direct sound, then after a gap a diffuse tail whose treble dies sooner."""
        seeds = self._room_seeds()
        gaps, dampings = self._column([_uniform(seed, "room", 2) for seed in seeds])[:, 0].split(1, 1)
        decays = self._column([channel.decay for channel in self.channels])
        length = min(self.size, int(self.rate * max(channel.decay for channel in self.channels)))
        time = torch.arange(-1, length - 1, device=spectra.device) / self.rate - 0.01 * gaps
        log_fade = time.clamp(min=0).minimum(decays) * (-math.log2(1000) / decays)
        noise, is_ringing = self._white("echoes", length + 1, seeds), (time >= 0) & (time < decays - 0.02)
        bass, treble = noise[:, 1:] + noise[:, :-1], noise.diff()
        tail = normalize(bass.addcmul_(treble, (log_fade * dampings**2).exp2_()).mul_(log_fade.exp2_()) * is_ringing)
        tail *= self._column([10 ** (channel.reverb / 20) for channel in self.channels])
        tail[:, 0] = 1
        return spectra.mul_(long_transform(tail, self.size))

    def _with_babble(self, sounds: Tensor) -> Tensor:
        (least, most), talkers = _TALKERS, self.talkers
        talkers = talkers.repeat(2 * self.size // len(talkers) + 1) if len(talkers) < 2 * self.size else talkers
        draws = self._column([_uniform(seed, "babble", 1 + most) for *_, seed in self.passages])[:, 0]
        starts = (draws[:, 1:].double() * (len(talkers) - self.size)).long()
        is_talking = torch.arange(most, device=sounds.device) <= least - 1 + draws[:, :1] * (most - least + 1)
        voices = talkers.unfold(0, self.size, 1).index_select(0, starts.flatten()).unflatten(0, starts.shape)
        babble = (is_talking[:, None].to(voices) @ voices)[:, 0]
        return self._mixed(sounds, babble, [channel.babble for channel in self.channels])

    def _with_music(self, sounds: Tensor) -> Tensor:
        """Chords of one instrument, whose notes die away. Each recording hears another part of the room's piece."""
        seeds, device = self._room_seeds(), sounds.device
        harmonics = torch.arange(1, _PARTIALS + 1, device=device)
        strengths = self._column([_uniform(seed, "timbre", _PARTIALS) for seed in seeds])[:, 0] ** 3 / harmonics
        period = torch.arange(_WAVE_POINTS, device=device) * (2 * math.pi / _WAVE_POINTS)
        waves = strengths @ torch.outer(harmonics, period).sin()
        time = torch.arange(self.size, device=device) / self.rate
        starts = self._column([10 * _uniform(seed, "bar", 1)[0] for *_, seed in self.passages])
        beats = (starts + time) / self._column([channel.note_seconds for channel in self.channels])
        music, chords = torch.zeros_like(sounds), beats.long() % _CHORDS
        for voice in range(_VOICES):
            pitches = self._column([_uniform(seed, f"voice {voice}", _CHORDS) for seed in seeds])[:, 0]
            hertz = (_LOWEST_NOTE_HZ * ((_SEMITONES * pitches).floor() / 12).exp2()).gather(1, chords)
            music += waves.gather(1, hertz.mul_(time).frac_().mul_(_WAVE_POINTS).long())
        music *= beats.frac_().mul_(-2).exp2_()
        return self._mixed(sounds, music, [channel.music for channel in self.channels])

    def _mixed(self, sounds: Tensor, added: Tensor, decibels: list[float]) -> Tensor:
        is_real = torch.arange(self.size, device=sounds.device) < self._column(self.lengths)
        levels = self._column([10 ** (level / 20) for level in decibels])
        return sounds.addcmul_(normalize(added * is_real), levels * sounds.norm(dim=1, keepdim=True))

    def _clipped(self, spectra: Tensor) -> Tensor:
        return long_transform(self._limited(long_inverse(spectra), [channel.clipped for channel in self.channels]))

    def _overloaded(self, sounds: Tensor) -> Tensor:
        return self._limited(sounds, [channel.overloaded for channel in self.channels])

    def _limited(self, sounds: Tensor, shares: list[float]) -> Tensor:
        count = 2000  # samples that show the distribution
        positions = (torch.arange(count, device=sounds.device) / count * self._column(self.lengths)).long()
        ranks = self._column([int((1 - share) * (count - 1)) for share in shares])
        limits = sounds.gather(1, positions).abs().sort().values.gather(1, ranks)
        limits = limits.where(limits > 0, math.inf)
        return sounds.clamp_(-limits, limits)

    def _coded(self, sounds: Tensor) -> Tensor:
        levels = self._column([10 ** (channel.coding_noise / 20) for channel in self.channels])
        return sounds.addcmul_(sounds, self._white("codec", self.size).mul_(levels))

    def _processed(self, sounds: Tensor) -> Tensor:
        """Half-overlapping sine windows, before and after the transform, add up to the sound where no cell is weak."""
        hop = 2 ** round(math.log2(self.rate * _CELL_SECONDS / 2))
        settings = self._column([channel.processing for channel in self.channels])
        gate, suppression, masking, depth, roughness, cutoff_hz = settings.split(1, 2)
        window = torch.hann_window(2 * hop, device=sounds.device).sqrt()
        spectra = frame_spectra(pad(sounds, (hop, hop + -self.size % hop)).unfold(1, 2 * hop, hop) * window)
        cells = avg_pool1d(powers(spectra), _CELL_BINS, ceil_mode=True)  # [B, frames, cells]
        by_frame = cells.mean(2, keepdim=True)
        by_frequency = cells.sum(1, keepdim=True) * hop / self._column(self.lengths)[..., None]
        limits = torch.maximum(by_frequency * 10 ** (suppression / 10), by_frame * 10 ** (masking / 10))
        errors = self._white("cells", cells[0].numel()).view_as(cells).mul_(roughness * math.log2(10) / 10)
        hertz = torch.linspace(0, self.rate / 2, cells.shape[2], device=sounds.device)
        is_weak = (cells * errors.exp2_() < limits) | (hertz > cutoff_hz)
        is_weak |= by_frame < by_frequency.mean(2, keepdim=True) * 10 ** (gate / 10)
        gains = torch.where(is_weak, _gain(depth), 1).repeat_interleave(_CELL_BINS, 2)[..., : hop + 1]
        rising, falling = torch.fft.irfft(spectra.mul_(gains)).mul_(window).split(hop, 2)
        return (falling[:, :-1] + rising[:, 1:]).flatten(1)[:, : self.size]

    def _noise(self, spectra: Tensor) -> Tensor:
        """The spectra of each channel's noise and of quantisation, at their levels below the speech in `spectra`."""
        bins, shape = spectra.shape[1], self._curves([channel.noise_spectrum for channel in self.channels]).square()
        shape *= self._column([10 ** (channel.noise / 10) for channel in self.channels]) / shape.mean(1, keepdim=True)
        speech = torch.view_as_real(spectra).flatten(1).norm(dim=1, keepdim=True)
        level = speech * self._column([math.sqrt(self.size / (2 * bins * length)) for length in self.lengths])
        gains = (shape + 10 ** (_QUANTISATION_DB / 10)).sqrt() * self._line() * level
        white = self._white("noise", 2 * bins).unflatten(1, (-1, 2))
        white[:, :: bins - 1, 1] = 0  # A real signal's first and last bins are real, and cuFFT relies on that.
        return _shape(torch.view_as_complex(white), gains)

    def _humming(self, noise: Tensor) -> Tensor:
        hertz = torch.linspace(0, self.rate / 2, noise.shape[1], device=noise.device)
        offsets = (hertz / self._column([channel.hum_hz for channel in self.channels])).add_(0.5).frac_().sub_(0.5)
        comb = offsets.mul_(_HUM_SHARPNESS).square_().add_(1).reciprocal_().add_(0.02)
        return noise.mul_(_with_unit_power(comb))

    def _swinging(self, noise: Tensor) -> Tensor:
        """The noise with a level that rises and falls at random, and the same mean power."""
        swings = self._column([channel.noise_swing for channel in self.channels])
        gains = _gain(swings * self._white("swings", 2 + self.size * _SWINGS_PER_SECOND // self.rate))
        gains = interpolate(gains[None], self.size, mode="linear", align_corners=True)[0]
        return long_transform(long_inverse(noise).mul_(_with_unit_power(gains)))

    def _curves(self, decibels: list[Tensor]) -> Tensor:
        """Gains [B, points] at evenly spaced frequencies, from levels [BANDS]."""
        levels, position = (send(table, self.talkers.device) for table in (torch.stack(decibels), _CURVE_POSITIONS))
        low = position.long().clamp_max(BANDS - 2)
        return _gain(torch.lerp(levels.index_select(1, low), levels.index_select(1, low + 1), position - low))

    def _line(self) -> Tensor:
        """The gains [B, points] of the telephone lines among the channels, and ones for the others."""
        (low, high), hertz = _TELEPHONE_HZ, torch.linspace(0, self.rate / 2, _CURVE_POINTS, device=self.talkers.device)
        decibels = _STOP_BAND_DB * ((hertz - low) / (high - low)).clamp(0, 1) ** 2
        return _gain(decibels * self._column([float(channel.telephone) for channel in self.channels]))

    def _white(self, purpose: str, length: int, seeds: Sequence[int] | None = None) -> Tensor:
        """Gaussian noise [B, length]. Each row is a stretch of one long table, which is faster than drawing it."""
        seeds = seeds or [passage.seed for passage in self.passages]
        starts = self._column([int(_NOISE_STARTS * _uniform(seed, purpose, 1)[0]) for seed in seeds])[:, 0]
        table = _noise_table(self.talkers.device)
        table = table.repeat(length // _NOISE_STARTS + 1) if length > _NOISE_STARTS else table
        return table.unfold(0, length, 1).index_select(0, starts)

    def _room_seeds(self) -> list[int]:
        return [seed if channel.room is None else channel.room for _, channel, seed in self.passages]

    def _column(self, values: Sequence[object]) -> Tensor:
        """[B, 1, ...] on the device."""
        return send(torch.tensor(values), self.talkers.device)[:, None]


_CURVE_POSITIONS = band_position(_CURVE_POINTS)


def _uniform(seed: int, purpose: str, count: int) -> list[float]:
    generator = random.Random(f"{seed} {purpose}")
    return [generator.random() for _ in range(count)]


@functools.cache
@torch.inference_mode(False)
def _noise_table(device: torch.device) -> Tensor:
    return seeded_normal(0, torch.empty(0, dtype=torch.float32, device=device), 2 * _NOISE_STARTS)


def _gain(decibels: Tensor) -> Tensor:
    return (decibels * (math.log2(10) / 20)).exp2_()


def _shape(spectra: Tensor, gains: Tensor) -> Tensor:
    """Multiply spectra [B, bins] in place by gains [B, points], which are straight between the points.

    A stretch between two points has a whole number of bins, and their real and imaginary parts lie side by side.
    """
    parts = torch.view_as_real(spectra)[:, :-1].view(len(gains), _CURVE_POINTS - 1, -1)
    progress = torch.arange(parts.shape[2], device=gains.device) // 2 / (parts.shape[2] / 2)
    parts *= torch.addcmul(gains[:, :-1, None], gains.diff()[..., None], progress)
    spectra[:, -1] *= gains[:, -1]
    return spectra


def _with_unit_power(gains: Tensor) -> Tensor:
    return gains.mul_(math.sqrt(gains.shape[1]) / gains.norm(dim=1, keepdim=True))
