"""Reading mono samples: the span that a clip names, and the one channel that stands for it. None are ever mixed."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import ChannelsDiffer, InputError, UnusableAudio
from ivector_torch.io.audio import decoders
from ivector_torch.io.audio.clips import Clip, open_clip, open_data, require_valid_channel
from ivector_torch.io.audio.decoders import PcmFile, open_pcm
from ivector_torch.io.audio.encoded import SPOOL, Decoded, Encoded, write_unshared

T = TypeVar("T")

MAX_HOURS = 6
RATES = range(2000, 768_001)
_END_TOLERANCE = 0.5  # seconds by which a segment may overshoot its recording, as in Kaldi
_PADDING_SECONDS = 1  # more than an encoder adds to a recording
_SHORT_SECONDS = 120  # a recording up to this long that is read whole is not kept

_BLOCK_SAMPLES = 2**18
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

Blocks = Callable[[], Iterable[np.ndarray]]  # each call gives all of the audio again, as [channels, _BLOCK_SAMPLES]


class Header(NamedTuple):
    rate: int
    seconds: float  # of the clip; for compressed audio it may be off by the encoder's padding
    stamp: tuple[int, ...]  # changes with the content
    channels: int = 1


class _Compressed(NamedTuple):
    """What is known of a recording before FFmpeg decodes it."""

    rate: int
    length: int  # samples
    channels: int


class _Span(NamedTuple):
    """A range of samples in a recording that is ready to be read."""

    sound: PcmFile | Decoded
    start: int
    stop: int

    def blocks(self, size: int = _BLOCK_SAMPLES) -> Iterator[np.ndarray]:
        """[samples, channels] each"""
        return (self.sound.read(start, min(start + size, self.stop)) for start in range(self.start, self.stop, size))


def read_header(clip: Clip) -> Header:
    with open_clip(clip) as encoded, open_pcm(encoded) as pcm:
        sound = pcm or _measure(encoded, clip)
        start, stop = _bounds(sound, clip, encoded)
        return Header(sound.rate, (stop - start) / sound.rate, encoded.stamp, sound.channels)


def count_channels(clip: Clip) -> int:
    return read_header(clip).channels


def read_audio(clip: Clip) -> tuple[Tensor, int]:
    """Mono samples, as int16 or as float32 with full scale at 1, and their rate."""
    with open_clip(clip) as encoded:
        return _read_whole(encoded, clip)


def read_encoded(data: bytes | IO[bytes], name: str = "audio", channel: int | None = None) -> tuple[Tensor, int]:
    """`read_audio` for the content of an audio file, in memory or in a file object."""
    with open_data(data, name) as encoded:
        return _read_whole(encoded, Clip(name, channel=channel))


def read_blocks(clip: Clip, seconds: float) -> Iterator[Tensor]:
    """The samples of `read_audio` in consecutive blocks of round(seconds * rate). The last may be shorter."""
    with open_clip(clip) as encoded, _open_span(encoded, clip, is_read_again=True) as span:
        size = round(seconds * span.sound.rate)
        if size < 1:
            raise InputError(f"{encoded.name}: a block of {seconds} s holds no samples")
        channel = _channel_of(span, clip, encoded)
        for start in range(span.start, span.stop, size):
            yield _read_channel(_Span(span.sound, start, min(start + size, span.stop)), channel, encoded.name)


def _read_whole(encoded: Encoded, clip: Clip) -> tuple[Tensor, int]:
    with _open_span(encoded, clip, is_read_again=False) as span:
        sound, start, stop = span
        if sound.channels > 1 and stop - start <= 8 * _BLOCK_SAMPLES:  # few enough samples to hold every channel
            return to_mono(torch.from_numpy(sound.read(start, stop)).T, clip.channel, encoded.name), sound.rate
        return _read_channel(span, _channel_of(span, clip, encoded), encoded.name), sound.rate


def _read_channel(span: _Span, channel: int, name: str) -> Tensor:
    if span.sound.channels == 1:
        samples = span.sound.read(span.start, span.stop)[:, 0]
    else:
        samples = np.empty(span.stop - span.start, span.sound.dtype)
        for index, block in enumerate(span.blocks()):
            samples[index * _BLOCK_SAMPLES : (index + 1) * _BLOCK_SAMPLES] = block[:, channel]
    _require_finite(samples, name)
    return torch.from_numpy(samples)


def _channel_of(span: _Span, clip: Clip, encoded: Encoded) -> int:
    def choose() -> int:
        channels = span.sound.channels
        return _choose_channel(lambda: (block.T for block in span.blocks()), channels, clip.channel, encoded.name)

    is_known = span.sound.channels == 1 or clip.channel is not None
    return choose() if is_known else _remembered(encoded, ("channel", clip.start, clip.end), choose)


@contextmanager
def _open_span(encoded: Encoded, clip: Clip, is_read_again: bool) -> Iterator[_Span]:
    with open_pcm(encoded) as pcm:
        sound = pcm or _measure(encoded, clip)
        start, stop = _bounds(sound, clip, encoded)  # refuses before anything is decoded
        is_kept = is_read_again or not _is_whole(clip) or sound.length > _SHORT_SECONDS * sound.rate
        if isinstance(sound, _Compressed):
            yield _span_of(_decode(encoded, decoders.decode(encoded, sound.rate), sound.rate, is_kept), clip, encoded)
        elif sound.format == "OGG":  # Seeking in it is slow, and gives other samples than reading through.
            yield _span_of(_decode(encoded, _Span(sound, 0, sound.length).blocks(), sound.rate, is_kept), clip, encoded)
        elif sound.format == "FLAC" and is_read_again:
            decoded = _decode(encoded, _span_of(sound, clip, encoded).blocks(), sound.rate, True, part=(start, stop))
            yield _Span(decoded, 0, decoded.length)
        else:
            yield _span_of(sound, clip, encoded)


def _span_of(sound: PcmFile | Decoded, clip: Clip, encoded: Encoded) -> _Span:
    start, stop = _bounds(sound, clip, encoded)
    if start >= stop:
        raise encoded.unusable("holds no samples")
    return _Span(sound, start, stop)


def _bounds(sound: PcmFile | Decoded | _Compressed, clip: Clip, encoded: Encoded) -> tuple[int, int]:
    """The clip's first sample, and the one after its last."""
    rate, length = sound.rate, sound.length
    if rate not in RATES:
        raise encoded.unusable(f"a sample rate of {rate} Hz is outside {RATES[0]} to {RATES[-1]}")
    if max(clip.start, (clip.end or 0) - _END_TOLERANCE) > length / rate:
        raise encoded.unusable(f"the segment runs past the end of the recording at {length / rate:.2f} s")
    start = round(clip.start * rate)
    stop = length if clip.end is None else min(length, round(clip.end * rate))
    if stop - start > (MAX_HOURS * 3600 + _PADDING_SECONDS) * rate:
        raise encoded.unusable(f"longer than the limit of {MAX_HOURS} hours; cut it with segments")
    return start, stop


def _is_whole(clip: Clip) -> bool:
    return clip.start == 0 and clip.end is None


def _measure(encoded: Encoded, clip: Clip) -> _Compressed:
    enough_seconds = MAX_HOURS * 3600 + 2 * _PADDING_SECONDS if _is_whole(clip) else math.inf

    def measure() -> _Compressed:
        rate, channels, seconds = decoders.measure(encoded, enough_seconds)
        return _Compressed(rate, round(seconds * rate), channels)

    return _remembered(encoded, ("length", enough_seconds), measure)


def _decode(encoded: Encoded, blocks: Iterator[np.ndarray], rate: int, is_kept: bool, part: Hashable = None) -> Decoded:
    """`blocks` is not started if the recording was decoded and kept before."""
    if is_kept and encoded.key is not None:
        return SPOOL.get((encoded.key, part), lambda: Decoded(blocks, rate, SPOOL.write))
    return Decoded(blocks, rate, write_unshared)


def _remembered(encoded: Encoded, fact: Hashable, compute: Callable[[], T]) -> T:
    return compute() if encoded.key is None else SPOOL.get((encoded.key, fact), compute)


def to_mono(samples: Tensor, channel: int | None, name: str) -> Tensor:
    """One channel of [channels, samples]. Unless one is chosen, all that hold sound must be nearly the same."""
    values = (samples.float() if samples.dtype == torch.bfloat16 else samples).detach().cpu().numpy()
    if not values.size:
        raise UnusableAudio(f"{name}: holds no samples")
    _require_finite(values, name)

    def blocks() -> Iterator[np.ndarray]:
        return (values[:, start : start + _BLOCK_SAMPLES] for start in range(0, values.shape[1], _BLOCK_SAMPLES))

    return samples[_choose_channel(blocks, len(values), channel, name)]


def _require_finite(values: np.ndarray, name: str) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnusableAudio(f"{name}: holds NaN or infinite samples")


def _choose_channel(blocks: Blocks, channels: int, channel: int | None, name: str) -> int:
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
        _require_finite(block, name)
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
