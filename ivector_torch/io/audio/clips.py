"""Clips, and the bytes that they name: a file, a WAV in a Kaldi archive, or a command's output."""

import io
import math
import os
import re
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from numbers import Integral
from typing import IO, NamedTuple

from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.io.audio.encoded import AUDIO_SUFFIXES, SPOOL, Encoded, Extent, write_unshared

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


def require_valid_channel(channel: int | None, name: str) -> None:
    if channel is not None and not (isinstance(channel, Integral) and channel >= 0):
        raise InputError(f"{name}: channels are counted from 0, so there is no channel {channel!r}")


def file_stamp(path: str | os.PathLike[str] | int) -> tuple[int, ...]:
    """Changes when the file does, even if its size and modification time are put back."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def open_clip(clip: Clip) -> Iterator[Encoded]:
    """The whole recording that the clip is a part of."""
    name = clip.name
    if not (0 <= clip.start < math.inf and (clip.end is None or clip.start <= clip.end < math.inf)):
        raise InputError(
            f"{name}: a clip cannot run from {clip.start} to {clip.end} s: "
            "times are finite and not negative, and the end comes after the start"
        )
    require_valid_channel(clip.channel, name)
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
def open_data(data: bytes | bytearray | memoryview | IO[bytes], name: str) -> Iterator[Encoded]:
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
