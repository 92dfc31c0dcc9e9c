"""Clips, and reading their mono samples, whole or in blocks.

A clip names a file, a WAV in a Kaldi archive, or a command's output. Audio in memory is opened in the same way.
"""

import io
import math
import os
import re
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.io.audio import channels, decoders
from ivector_torch.io.audio.channels import BLOCK_SAMPLES
from ivector_torch.io.audio.decoders import Measured, PcmFile, open_sound
from ivector_torch.io.audio.encoded import AUDIO_SUFFIXES, SPOOL, Decoded, Encoded, Extent, write_unshared

MAX_HOURS = 6
RATES = range(2000, 768_001)
_END_TOLERANCE = 0.5  # seconds by which a segment may overshoot its recording, as in Kaldi
_PADDING_SECONDS = 1  # more than an encoder adds to a recording
_SHORT_SECONDS = 120  # a recording up to this long that is read whole is not kept
_CHUNK_BYTES = 2**20


class Clip(NamedTuple):
    """A recording, or a part of one."""

    path: str  # or a path-like object
    start: float = 0.0  # seconds
    end: float | None = None
    channel: int | None = None  # from 0
    is_command: bool = False  # then `path` is a shell command that writes the audio
    offset: int = 0  # the byte at which a WAV starts in a Kaldi archive
    without_crosstalk: bool = False  # mute the channel where only the other channels' parties speak

    @property
    def name(self) -> str:
        """The recording, for messages."""
        return f"{os.fspath(self.path)}:{self.offset}" if self.offset else os.fspath(self.path)

    def on_channel(self, channel: int | None) -> "Clip":
        """With that channel, unless the clip has chosen its own."""
        return self if self.channel is not None else self._replace(channel=channel)


def file_stamp(path: str | os.PathLike[str] | int) -> tuple[int, ...]:
    """Changes when the file does, even if its size and modification time are put back."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def _open_clip(clip: Clip) -> Iterator[Encoded]:
    """The whole recording that the clip is a part of."""
    name = clip.name
    if not (0 <= clip.start < math.inf and (clip.end is None or clip.start <= clip.end < math.inf)):
        raise InputError(
            f"{name}: a clip cannot run from {clip.start} to {clip.end} s: "
            "times are finite and not negative, and the end comes after the start"
        )
    channels.require_valid_channel(clip.channel, name)
    if clip.is_command:
        yield SPOOL.get(("output", name, os.getcwd(), _inputs_of(name)), lambda: _run(name))
        return
    if not os.path.isfile(clip.path):
        raise InputError(f"{name}: {'is a folder, and not an' if os.path.isdir(clip.path) else 'no such'} audio file")
    try:
        file = open(clip.path, "rb", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise UnusableAudio(f"{name}: cannot be read: {error.strerror}") from None
    with file:
        status, stamp = os.stat(file.fileno()), file_stamp(file.fileno())
        extent = Extent(file, threading.Lock(), 0, status.st_size)
        if clip.offset:
            head = extent.read(clip.offset, 12) if clip.offset > 0 else b""
            if head[:4] != b"RIFF" or head[8:] != b"WAVE":
                raise InputError(f"{name}: no WAV file starts at this byte of the archive")
            extent = extent.part(clip.offset, clip.offset + 8 + int.from_bytes(head[4:8], "little"))
        yield Encoded(name, extent, stamp, (name, status.st_ino, stamp), is_whole_file=not clip.offset)


def _run(command: str) -> Encoded:
    with tempfile.TemporaryFile() as errors:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(command, shell=True, **pipes) as process:  # type: ignore[call-overload]
            extent = SPOOL.write(iter(lambda: process.stdout.read(_CHUNK_BYTES), b""))
        if process.returncode:
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 300))
            cause = errors.read().decode(errors="replace").strip()
            raise UnusableAudio(f"{command}: ended with status {process.returncode}: {cause}")
    stamp = extent.size, reduce(lambda checksum, chunk: zlib.crc32(chunk, checksum), extent.chunks(), 0)
    return Encoded(command, extent, stamp, (command, stamp), is_piped=True)


def _inputs_of(command: str) -> tuple[tuple[int, ...], ...]:
    """The stamps of the audio files that a command names. When one of them changes, it is run again."""
    words = ("".join(groups) for groups in re.findall(r"""'([^']*)'|"([^"]*)"|([^\s'"|;&<>()]+)""", command))
    return tuple(file_stamp(word) for word in words if word.lower().endswith(AUDIO_SUFFIXES) and os.path.isfile(word))


@contextmanager
def _open_data(data: bytes | bytearray | memoryview | IO[bytes], name: str) -> Iterator[Encoded]:
    """A file object is read from its position, or from its start if it stands at its end. The position is put back."""
    file = io.BytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data
    try:
        is_binary = not isinstance(file, io.TextIOBase) and isinstance(file.read(0), bytes)
    except (OSError, ValueError):  # it is closed, or open only for writing
        is_binary = False
    if not is_binary:
        raise InputError(f"{name}: a file object must be open for reading bytes, as with open(path, 'rb')")
    if not (hasattr(file, "seekable") and file.seekable()):
        yield Encoded(name, write_unshared(iter(lambda: file.read(_CHUNK_BYTES), b"")))
        return
    position = file.tell()
    try:
        file.seek(0, os.SEEK_END)
        whole = Extent(file, threading.Lock(), 0, file.tell())
        yield Encoded(name, whole.part(position if position < whole.size else 0))
    finally:
        file.seek(position)


class Header(NamedTuple):
    rate: int
    seconds: float  # of the clip; for compressed audio it may be off by the encoder's padding
    stamp: tuple[int, ...]  # changes with the content
    channels: int = 1


class _Part(NamedTuple):
    """A clip that is ready to be read: a range of the samples of `sound`."""

    clip: Clip
    encoded: Encoded
    sound: PcmFile | Decoded
    start: int
    stop: int

    def blocks(self) -> Iterator[np.ndarray]:
        """[samples, channels] each"""
        starts = range(self.start, self.stop, BLOCK_SAMPLES)
        return (self.sound.read(start, min(start + BLOCK_SAMPLES, self.stop)) for start in starts)

    def parties(self, in_doubt: bool = False) -> channels.Parties:
        return self.encoded.remembered(
            ("parties", self.clip.start, self.clip.end, in_doubt),
            lambda: channels.find_parties(
                lambda: map(np.transpose, self.blocks()), self.sound.rate, self.clip.name, in_doubt
            ),
        )

    def mono(self, size: int) -> Iterator[Tensor]:
        """The clip's channel, in consecutive blocks of `size` samples."""
        channel = channels.choose_channel(self.parties, self.sound.channels, self.clip.channel, self.clip.name)
        crosstalk = self.parties().get(channel) if self.clip.without_crosstalk and self.sound.channels > 1 else None
        for start in range(self.start, self.stop, size):
            stop = min(start + size, self.stop)
            if self.sound.channels == 1:
                samples = self.sound.read(start, stop)[:, 0]
            else:  # The other channels are never held whole.
                samples = np.empty(stop - start, self.sound.dtype)
                for index, block in enumerate(self._replace(start=start, stop=stop).blocks()):
                    samples[index * BLOCK_SAMPLES : (index + 1) * BLOCK_SAMPLES] = block[:, channel]
            channels.require_finite(samples, self.clip.name)
            yield channels.mute(torch.from_numpy(samples), crosstalk, start - self.start)


def read_header(clip: Clip) -> Header:
    with _open_clip(clip) as encoded, open_sound(encoded) as sound:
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
    with _open_clip(clip) as encoded, _open_part(encoded, clip, is_read_again=True) as part:
        return list(part.parties())


def read_audio(clip: Clip) -> tuple[Tensor, int]:
    """Mono samples, as int16 or as float32 with full scale at 1, and their rate."""
    with _open_clip(clip) as encoded, _open_part(encoded, clip, is_read_again=clip.without_crosstalk) as part:
        return next(part.mono(part.stop - part.start)), part.sound.rate


def read_blocks(clip: Clip, seconds: float) -> Iterator[Tensor]:
    """The samples of `read_audio` in consecutive blocks of round(seconds * rate). The last may be shorter."""
    with _open_clip(clip) as encoded, _open_part(encoded, clip, is_read_again=True) as part:
        yield from part.mono(max(1, round(seconds * part.sound.rate)))


def read_encoded(data: bytes | IO[bytes], name: str = "audio") -> tuple[Tensor, int]:
    """All channels [channels, samples] of the content of an audio file, in memory or in a file object."""
    with _open_data(data, name) as encoded, _open_part(encoded, Clip(name), is_read_again=False) as part:
        return torch.from_numpy(part.sound.read(part.start, part.stop)).T, part.sound.rate


@contextmanager
def _open_part(encoded: Encoded, clip: Clip, is_read_again: bool) -> Iterator[_Part]:
    with open_sound(encoded) as sound:
        start, stop = _bounds(sound, clip, encoded)  # refuses before anything is decoded
        is_kept = is_read_again or clip.start > 0 or clip.end is not None or sound.length > _SHORT_SECONDS * sound.rate

        def decoded(blocks: Iterator[np.ndarray], which: Hashable = "samples") -> Decoded:
            """`blocks` is not started if they were kept before."""
            if is_kept and encoded.key is not None:
                return encoded.remembered(which, lambda: Decoded(blocks, sound.rate, SPOOL.write))
            return Decoded(blocks, sound.rate, write_unshared)

        if isinstance(sound, Measured):  # Only decoding gives its exact length.
            whole = decoded(decoders.decode(encoded, sound.rate))
            part = _Part(clip, encoded, whole, *_bounds(whole, clip, encoded))
        else:
            part = _Part(clip, encoded, sound, start, stop)
            if sound.format == "OGG":  # Seeking in it is slow, and gives other samples than reading through.
                part = part._replace(sound=decoded(part._replace(start=0, stop=sound.length).blocks()))
            elif sound.format == "FLAC" and is_read_again:
                part = _Part(clip, encoded, decoded(part.blocks(), (start, stop)), 0, stop - start)
        if part.start >= part.stop:
            raise encoded.unusable("holds no samples")
        yield part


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
