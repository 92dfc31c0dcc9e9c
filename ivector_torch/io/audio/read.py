"""Reading the mono samples of a clip, whole or in blocks."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import UnusableAudio
from ivector_torch.io.audio import decoders
from ivector_torch.io.audio.channels import BLOCK_SAMPLES, Parties, choose_channel, find_parties, mute, require_finite
from ivector_torch.io.audio.clips import Clip, open_clip, open_data
from ivector_torch.io.audio.decoders import Measured, PcmFile, open_pcm
from ivector_torch.io.audio.encoded import SPOOL, Decoded, Encoded, write_unshared

MAX_HOURS = 6
RATES = range(2000, 768_001)
_END_TOLERANCE = 0.5  # seconds by which a segment may overshoot its recording, as in Kaldi
_PADDING_SECONDS = 1  # more than an encoder adds to a recording
_SHORT_SECONDS = 120  # a recording up to this long that is read whole is not kept


class Header(NamedTuple):
    rate: int
    seconds: float  # of the clip; for compressed audio it may be off by the encoder's padding
    stamp: tuple[int, ...]  # changes with the content
    channels: int = 1


class _Span(NamedTuple):
    """A range of samples in a recording that is ready to be read."""

    sound: PcmFile | Decoded
    start: int
    stop: int

    def blocks(self, size: int = BLOCK_SAMPLES) -> Iterator[np.ndarray]:
        """[samples, channels] each"""
        return (self.sound.read(start, min(start + size, self.stop)) for start in range(self.start, self.stop, size))


def read_header(clip: Clip) -> Header:
    with open_clip(clip) as encoded, open_pcm(encoded) as pcm:
        sound = pcm or encoded.remembered("length", decoders.measure)
        start, stop = _bounds(sound, clip, encoded)
        return Header(sound.rate, (stop - start) / sound.rate, encoded.stamp, sound.channels)


def header_if_usable(clip: Clip) -> Header | None:
    """For the readers of lists. An unusable recording is named later, when the audio is surveyed."""
    with suppress(UnusableAudio):
        return read_header(clip)
    return None


def own_channels(clip: Clip) -> list[int]:
    """Those that hold someone's own speech, such as the sides of a call. There is always one."""
    if read_header(clip).channels == 1:
        return [0]
    with open_clip(clip) as encoded, _open_span(encoded, clip, is_read_again=True) as span:
        return list(_parties_of(span, clip, encoded))


def read_audio(clip: Clip) -> tuple[Tensor, int]:
    """Mono samples, as int16 or as float32 with full scale at 1, and their rate."""
    with open_clip(clip) as encoded, _open_span(encoded, clip, is_read_again=clip.without_crosstalk) as span:
        samples = _read_channel(span, _channel_of(span, clip, encoded), encoded.name)
        return mute(samples, _crosstalk_of(span, clip, encoded)), span.sound.rate


def read_encoded(data: bytes | IO[bytes], name: str = "audio") -> tuple[Tensor, int]:
    """All channels [channels, samples] of the content of an audio file, in memory or in a file object."""
    with open_data(data, name) as encoded, _open_span(encoded, Clip(name), is_read_again=False) as span:
        return torch.from_numpy(span.sound.read(span.start, span.stop)).T, span.sound.rate


def read_blocks(clip: Clip, seconds: float) -> Iterator[Tensor]:
    """The samples of `read_audio` in consecutive blocks of round(seconds * rate). The last may be shorter."""
    with open_clip(clip) as encoded, _open_span(encoded, clip, is_read_again=True) as span:
        size = max(1, round(seconds * span.sound.rate))
        channel, crosstalk = _channel_of(span, clip, encoded), _crosstalk_of(span, clip, encoded)
        for start in range(span.start, span.stop, size):
            samples = _read_channel(_Span(span.sound, start, min(start + size, span.stop)), channel, encoded.name)
            yield mute(samples, crosstalk, start - span.start)


def _read_channel(span: _Span, channel: int, name: str) -> Tensor:
    if span.sound.channels == 1:
        samples = span.sound.read(span.start, span.stop)[:, 0]
    else:
        samples = np.empty(span.stop - span.start, span.sound.dtype)
        for index, block in enumerate(span.blocks()):
            samples[index * BLOCK_SAMPLES : (index + 1) * BLOCK_SAMPLES] = block[:, channel]
    require_finite(samples, name)
    return torch.from_numpy(samples)


def _channel_of(span: _Span, clip: Clip, encoded: Encoded) -> int:
    parties = partial(_parties_of, span, clip, encoded, in_doubt=True)
    return choose_channel(parties, span.sound.channels, clip.channel, encoded.name)


def _crosstalk_of(span: _Span, clip: Clip, encoded: Encoded) -> np.ndarray | None:
    is_asked = clip.without_crosstalk and span.sound.channels > 1
    return _parties_of(span, clip, encoded).get(_channel_of(span, clip, encoded)) if is_asked else None


def _parties_of(span: _Span, clip: Clip, encoded: Encoded, in_doubt: bool = False) -> Parties:
    return encoded.remembered(
        ("parties", clip.start, clip.end, in_doubt),
        lambda _: find_parties(lambda: (block.T for block in span.blocks()), span.sound.rate, encoded.name, in_doubt),
    )


@contextmanager
def _open_span(encoded: Encoded, clip: Clip, is_read_again: bool) -> Iterator[_Span]:
    with open_pcm(encoded) as pcm:
        sound = pcm or encoded.remembered("length", decoders.measure)
        start, stop = _bounds(sound, clip, encoded)  # refuses before anything is decoded
        is_kept = is_read_again or clip.start > 0 or clip.end is not None or sound.length > _SHORT_SECONDS * sound.rate
        if isinstance(sound, Measured):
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


def _bounds(sound: PcmFile | Decoded | Measured, clip: Clip, encoded: Encoded) -> tuple[int, int]:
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


def _decode(encoded: Encoded, blocks: Iterator[np.ndarray], rate: int, is_kept: bool, part: Hashable = None) -> Decoded:
    """`blocks` is not started if the recording was decoded and kept before."""
    if is_kept and encoded.key is not None:
        return SPOOL.get((encoded.key, part), lambda: Decoded(blocks, rate, SPOOL.write))
    return Decoded(blocks, rate, write_unshared)
