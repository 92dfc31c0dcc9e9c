"""Choosing the one channel that stands for a recording. Channels are never mixed."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
from torch import Tensor, bfloat16

from ivector_torch.core.errors import ChannelsDiffer, InputError, UnusableAudio

BLOCK_SAMPLES = 2**18
_SAME_CHANNELS = 0.99  # correlation
_DITHER_RANGES = (0, 1, 2)  # from the lowest to the highest value, in steps of 16-bit audio
_FAINT = 0.01  # of the loudest channel's power: 20 dB below it
_INAUDIBLE = 1e-9  # of that power, 90 dB below it: what a codec's rounding leaves in a silent channel
_STEADY = 2.5  # times its mean power is more than steady noise reaches in a frame, and less than speech does
_FRAME_SAMPLES = 512
# Two microphones of one device give different waveforms, but they grow loud and soft together, and share the direct
# sound. These correlations were chosen on simulated rooms, and on two talkers with up to −6 dB of crosstalk.
_SAME_LOUDNESS, _LOUDNESS_SAMPLES, _LEAST_LOUDNESS_FRAMES = 0.93, 2048, 16
_SHARED_SOUND, _MOST_LAG, _COMPARED_BLOCKS = 0.2, 64, 4
_CLICK_FRAMES = 2  # so many loud frames are a click, not a word

Blocks = Callable[[], Iterable[np.ndarray]]  # each call gives all of the audio again, as [channels, BLOCK_SAMPLES]


def to_mono(samples: Tensor, channel: int | None, name: str) -> Tensor:
    """One channel of [channels, samples]. Unless one is chosen, all that hold sound must be nearly the same."""
    values = (samples.float() if samples.dtype == bfloat16 else samples).detach().cpu().numpy()
    if not values.size:
        raise UnusableAudio(f"{name}: holds no samples")
    require_finite(values, name)

    def blocks() -> Iterator[np.ndarray]:
        return (values[:, start : start + BLOCK_SAMPLES] for start in range(0, values.shape[1], BLOCK_SAMPLES))

    return samples[choose_channel(blocks, len(values), channel, name)]


def require_finite(values: np.ndarray, name: str) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnusableAudio(f"{name}: holds NaN or infinite samples")


def require_valid_channel(channel: int | None, name: str) -> None:
    if channel is not None and not (isinstance(channel, int | np.integer) and channel >= 0):
        raise InputError(f"{name}: channels are counted from 0, so there is no channel {channel!r}")


def choose_channel(blocks: Blocks, channels: int, channel: int | None, name: str) -> int:
    """The channel that was asked for, or else the loudest if each other one holds the same sound or none."""
    require_valid_channel(channel, name)
    if channels == 1:  # whatever channel was chosen: a corpus may mix calls with single sides
        return 0
    if channel is not None:
        if channel >= channels:
            raise InputError(f"{name}: has channels 0 to {channels - 1}, so there is no channel {channel}")
        return int(channel)
    products, loudness = np.zeros((channels, channels)), []
    for block in blocks():
        require_finite(block, name)
        centered = block.astype(np.float64, order="C")
        centered -= centered.mean(1, keepdims=True)
        products += np.einsum("at,bt->ab", centered, centered)
        loudness.append(_loudness(centered))
    energies = np.diagonal(products)
    loudest = int(energies.argmax())
    differs = np.abs(products[loudest]) < _SAME_CHANNELS * np.sqrt(energies * energies[loudest])
    follows = _follow_the_loudness(np.concatenate(loudness, 1), loudest)
    for other in np.flatnonzero(differs & (energies > _INAUDIBLE * energies[loudest])):
        if follows[other] and _share_a_sound(block[[loudest, int(other)]] for block in blocks()):
            continue
        if not _is_unused((block[other] for block in blocks()), is_faint=energies[other] < _FAINT * energies[loudest]):
            raise ChannelsDiffer(
                f"{name}: its {channels} channels differ and may hold different speakers. Choose one, counted from 0: "
                "data.channel=0 for the commands that read a corpus, or channel=0 for verify, identify and Python"
            )
    return loudest


def _loudness(block: np.ndarray) -> np.ndarray:
    """[channels, frames]. The fourth root of the power lets a quiet talker in the other's pauses count."""
    count = block.shape[1] // _LOUDNESS_SAMPLES
    frames = block[:, : count * _LOUDNESS_SAMPLES].reshape(len(block), count, _LOUDNESS_SAMPLES)
    return np.einsum("cft,cft->cf", frames, frames) ** 0.25


def _follow_the_loudness(loudness: np.ndarray, loudest: int) -> np.ndarray:
    """Which channels grow loud and soft with the loudest one."""
    if loudness.shape[1] < _LEAST_LOUDNESS_FRAMES:
        return np.zeros(len(loudness), bool)
    centered = loudness - loudness.mean(1, keepdims=True)
    spreads = np.linalg.norm(centered, axis=1)
    return centered @ centered[loudest] > _SAME_LOUDNESS * spreads * spreads[loudest]


def _share_a_sound(pairs: Iterable[np.ndarray]) -> bool:
    """Whether two channels correlate at some short delay. Two talkers who only pause together do not."""
    products, energies = np.zeros(2 * _MOST_LAG + 1), np.zeros(2)
    for pair in islice(pairs, _COMPARED_BLOCKS):
        centered = pair - pair.mean(1, keepdims=True, dtype=np.float64)
        products += np.correlate(np.pad(centered[0], _MOST_LAG), centered[1])
        energies += np.square(centered).sum(1)
    return bool(np.abs(products).max() > _SHARED_SOUND * np.sqrt(energies.prod()))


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
