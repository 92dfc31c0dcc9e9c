"""Which channels of a recording hold a party of their own, and when. Channels are never mixed.

Whoever talks is louder in their own channel than in another's, and the other hears them at one fixed loss and delay.
Only changes of that difference count, so the channels' gains do not matter.
"""

from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import ChannelsDiffer, InputError, UnusableAudio

BLOCK_SAMPLES = 2**18
_SAME_CHANNELS = 0.99  # correlation
_DITHER_RANGES = (0, 1, 2)  # from the lowest to the highest value, in steps of 16-bit audio
_FAINT = 0.01  # of the loudest channel's power: 20 dB below it
_INAUDIBLE = 1e-9  # of that power, 90 dB below it: what a codec's rounding leaves in a silent channel
_STEADY = 2.5  # times its mean power is more than steady noise reaches in a frame, and less than speech does
_FRAME_SAMPLES = 512
_CLICK_FRAMES = 2  # so many loud frames are a click, not a word
# These were chosen on simulated calls, lapel microphones and panned mixes, with crosstalk of up to −6 dB.
_STEP_SAMPLES = 256  # from one level to the next
_LEVEL_SECONDS, _ECHO_SECONDS = 0.1, 0.25  # a level is a mean over the first; crosstalk comes within the second
_RANGE_DB = 40  # below a channel's peak there is no speech
_APART_DB = 10  # parties are nearer to their own channels by so much in all
_ISOLATED_DB = 48  # channels that lose so much of each other's sound in all have next to no crosstalk
_UNRELATED, _SAME_LOUDNESS, _SAME_SOURCE = 0.2, 0.93, 0.9  # correlations: two of the loudness, and one of waveforms

Blocks = Callable[[], Iterable[np.ndarray]]  # each call gives all of the audio again, as [channels, BLOCK_SAMPLES]
Parties = dict[int, np.ndarray | None]  # by channel: at which steps it holds only crosstalk, if there are several


def to_mono(samples: Tensor, rate: int, channel: int | None, name: str) -> Tensor:
    """One channel of [channels, samples]."""
    parties = partial(find_parties, _blocks_of(samples, name), rate, name)
    return samples[choose_channel(parties, len(samples), channel, name)]


def to_parties(samples: Tensor, rate: int, name: str) -> list[Tensor]:
    """The channels of [channels, samples] that hold a party, each with the others' speech muted."""
    parties = find_parties(_blocks_of(samples, name), rate, name)
    return [mute(samples[channel], crosstalk) for channel, crosstalk in parties.items()]


def _blocks_of(samples: Tensor, name: str) -> Blocks:
    values = (samples.float() if samples.dtype == torch.bfloat16 else samples).detach().cpu().numpy()
    if not values.size:
        raise UnusableAudio(f"{name}: holds no samples")
    require_finite(values, name)
    return lambda: (values[:, start : start + BLOCK_SAMPLES] for start in range(0, values.shape[1], BLOCK_SAMPLES))


def require_finite(values: np.ndarray, name: str) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnusableAudio(f"{name}: holds NaN or infinite samples")


def require_valid_channel(channel: int | None, name: str) -> None:
    if channel is not None and not (isinstance(channel, Integral) and channel >= 0):
        raise InputError(f"{name}: channels are counted from 0, so there is no channel {channel!r}")


def choose_channel(parties: Callable[..., Parties], channels: int, channel: int | None, name: str) -> int:
    """The channel that was asked for, or else that of the only party."""
    require_valid_channel(channel, name)
    if channels == 1:  # whatever channel was chosen: a corpus may mix calls with single sides
        return 0
    if channel is not None:
        if channel >= channels:
            raise InputError(f"{name}: has channels 0 to {channels - 1}, so there is no channel {channel}")
        return int(channel)
    first, *others = parties(in_doubt=True)
    if others:
        raise ChannelsDiffer(
            f"{name}: its {channels} channels differ and may hold different speakers. Choose one, counted from 0: "
            "data.channel=0 for the commands that read a corpus (or all, for each as a recording), "
            "or channel=0 for verify, identify and Python"
        )
    return first


def mute(samples: Tensor, crosstalk: np.ndarray | None, start: int = 0) -> Tensor:
    """The samples of a party's channel, from sample `start` on, with zeros where only others speak."""
    if crosstalk is None:
        return samples
    first, skipped = divmod(start, _STEP_SAMPLES)
    is_muted = crosstalk[first : (start + len(samples)) // _STEP_SAMPLES + 1].repeat(_STEP_SAMPLES)
    return samples.masked_fill(torch.from_numpy(is_muted[skipped : skipped + len(samples)]).to(samples.device), 0)


def find_parties(blocks: Blocks, rate: int, name: str, in_doubt: bool = False) -> Parties:
    """Of channels that hear everyone alike, the loudest stands for all. `in_doubt` keeps any that may not."""
    if len(used := _used_channels(blocks, name)) == 1:
        return {used[0]: None}
    from scipy.ndimage import maximum_filter1d, uniform_filter1d  # slow to import, and seldom needed

    smoothing, echo = (max(1, round(seconds * rate / _STEP_SAMPLES)) for seconds in (_LEVEL_SECONDS, _ECHO_SECONDS))
    steps = np.concatenate([_covariances(block[used]) for block in blocks()])
    covariances = uniform_filter1d(steps, smoothing, axis=0)  # [T, channels, channels]
    powers = np.maximum(covariances.diagonal(axis1=1, axis2=2).T, 1e-30)  # [channels, T]
    levels = 10 * np.log10(np.maximum(powers, powers.max(1, keepdims=True) / 10 ** (_RANGE_DB / 10)))
    held = maximum_filter1d(levels, 2 * echo + 1)
    # How far each channel gets above each other one: above its peaks nearby, and above it at any fixed delay.
    leads = np.array([[_highest(level - other, echo) for other in held] for level in levels])
    losses = np.array([[_least_loss(level, other, smoothing, echo) for other in levels] for level in levels])
    with np.errstate(all="ignore"):  # A constant loudness correlates with nothing.
        together = np.nan_to_num(np.corrcoef(powers**0.25))
    are_isolated = losses + losses.T > _ISOLATED_DB
    may_differ = True if in_doubt else (leads + leads.T > _APART_DB) | (together < _UNRELATED)
    are_apart = are_isolated | ((together < _SAME_LOUDNESS) & may_differ)
    parties = [0]
    for row in range(1, len(used)):
        if are_apart[row, parties].all():
            parties.append(row)

    def is_crosstalk(row: int, other: int) -> np.ndarray:
        middle = (leads[row, other] - leads[other, row]) / 2 - np.sign(other - row)  # A tie goes to the louder channel.
        # Well above the other's crosstalk both are talking, unless it is one voice, as in the middle of a mix.
        is_one_voice = covariances[:, row, other] ** 2 > _SAME_SOURCE**2 * powers[row] * powers[other]
        loudest_crosstalk = _APART_DB * (1 if are_isolated[row, other] else 2) - losses[other, row]
        return held[row] - held[other] < np.where(is_one_voice, middle, min(middle, loudest_crosstalk))

    masks = {used[row]: [is_crosstalk(row, other) for other in parties if other != row] for row in parties}
    return {channel: np.any(masks[channel], 0) if masks[channel] else None for channel in sorted(masks)}


def _covariances(block: np.ndarray) -> np.ndarray:
    """[T, channels, channels], of the changes from sample to sample, which leave out offsets and rumble."""
    changes = np.diff(block.astype(np.float64), prepend=block[:, :1])
    steps = np.pad(changes, [(0, 0), (0, -changes.shape[1] % _STEP_SAMPLES)]).reshape(len(block), -1, _STEP_SAMPLES)
    return np.einsum("ats,bts->tab", steps, steps)


def _highest(values: np.ndarray, steps: int) -> float:
    """What so many of them reach."""
    return np.partition(values, rank := max(0, len(values) - steps))[rank]


def _least_loss(levels: np.ndarray, others: np.ndarray, steps: int, most_delay: int) -> float:
    delayed = np.lib.stride_tricks.sliding_window_view(np.pad(others, most_delay, "edge"), len(others))
    return min(_highest(levels - other, steps) for other in delayed)


def _used_channels(blocks: Blocks, name: str) -> list[int]:
    """The loudest, and then those that hold neither the same waveform as it nor nothing."""
    products: Any = 0
    for block in blocks():
        require_finite(block, name)
        centered = block.astype(np.float64, order="C")
        centered -= centered.mean(1, keepdims=True)
        products += np.einsum("at,bt->ab", centered, centered)
    energies = np.diagonal(products)
    loudest = int(energies.argmax())
    differs = np.abs(products[loudest]) < _SAME_CHANNELS * np.sqrt(energies * energies[loudest])
    others = np.flatnonzero(differs & (energies > _INAUDIBLE * energies[loudest])).tolist()
    is_faint = energies < _FAINT * energies[loudest]
    return [loudest, *(row for row in others if not _is_unused((block[row] for block in blocks()), is_faint[row]))]


def _is_unused(blocks: Iterable[np.ndarray], is_faint: bool) -> bool:
    """Whether a channel holds only dither, or faint and steady noise. A talker, however quiet, is not steady."""
    lowest, highest, total, frames = np.inf, -np.inf, 0.0, 0
    peaks = np.zeros(_CLICK_FRAMES + 1)  # the highest powers of a frame, in rising order
    for block in blocks:
        steps = block.astype(np.float64) * (2**15 if block.dtype.kind == "f" else 1)
        lowest, highest = min(lowest, steps.min()), max(highest, steps.max())
        framed = steps[: len(steps) - len(steps) % _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
        powers = np.square(np.diff(framed)).mean(1)  # Differences leave out rumble, whose power varies by chance.
        peaks = np.sort(np.concatenate([peaks, powers]))[-len(peaks) :]
        total, frames = total + powers.sum(), frames + len(powers)
    if highest - lowest in _DITHER_RANGES:
        return True
    others = frames - _CLICK_FRAMES
    return bool(is_faint and others > _CLICK_FRAMES and peaks[0] <= _STEADY * (total - peaks[1:].sum()) / others)
