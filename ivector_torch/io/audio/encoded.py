"""The bytes of one recording, wherever they lie, and what is kept of costly work on them."""

import copy
import io
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from ivector_torch.core.errors import InputError, UnusableAudio

T = TypeVar("T")

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".rf64", ".w64", ".flac", ".sph", ".nist", ".aif", ".aiff", ".aifc", ".au", ".caf"),
    *(".mp3", ".mp2", ".mpga", ".aac", ".m4a", ".m4b", ".m4r", ".ogg", ".oga", ".opus", ".spx", ".weba", ".mka"),
    *(".amr", ".awb", ".3ga", ".wma", ".ac3", ".eac3", ".wv", ".ape"),
    *(".mp4", ".m4v", ".mov", ".3gp", ".3gpp", ".3g2", ".webm", ".mkv", ".ogv", ".avi", ".wmv", ".asf", ".flv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts"),
)
# These cannot be read, but they are audio: they are refused by name, and not passed over.
_HEADERLESS_SUFFIXES = (".raw", ".pcm", ".ul", ".ulaw", ".alaw", ".gsm", ".vox", ".sln")

_SIGNATURES = re.compile(
    rb"""(RIFF|RIFX|RF64|BW64)....(WAVE|AVI) | riff\x2e\x91 | FORM....AIF[FC] | \.snd | dns\. | caff\x00 | NIST_1A
    | fLaC | OggS | wvpk | MAC\x20.[\x0f\x10] | \#!AMR | FLV\x01 | Creative\x20Voice
    | ID3[\x02-\x04] | \xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]  # MPEG audio and AAC, but not UTF-16's byte-order mark
    | ....ftyp(?!hei|hev|mif1|msf1|avi[fs]|crx) | \x00...(moov|mdat|wide)  # MP4 and QuickTime, but not photographs
    | \x1a\x45\xdf\xa3 | \x30\x26\xb2\x75 | \x0b\x77 | \x00\x00\x01\xba  # Matroska, ASF, AC-3, MPEG programs
    | (\x47[\x00-\x1f\x40-\x5f].{186}){4}  # MPEG transport streams
    """,
    re.VERBOSE | re.DOTALL,
)
# How WAV, Wave64, AIFF, AU, SPHERE, CAF, MP4, Matroska, ASF and FLV begin, at a length that other bytes hardly match.
_OPENINGS = re.compile(
    rb"""(RIFF|RF64|FORM)....(WAVE|AVI\x20|AIF) | riff\x2e\x91\xcf | \.snd\0\0\0 | NIST_1A | caff\0\x01\0
    | ftyp[\w\x20]{4} | \x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86] | \x30\x26\xb2\x75\x8e\x66 | FLV\x01.\0\0\0
    """,
    re.VERBOSE | re.DOTALL,
)
_HEAD_BYTES, _TAIL_BYTES = 2**10, 2**22

MAX_BYTES = 16 * 2**30
SHARED_BYTES = 2**28  # short recordings share a file up to this size, so that few files are open
_MEMORY_BYTES = 2**26  # a recording up to this size is short
_LEAST_BYTES = 2**14  # a result counts as so many at least, which bounds their number
_READ_BYTES = 2**20  # at once, so that a long range is not held twice


def is_audio(path: str | os.PathLike[str]) -> bool:
    """Whether the suffix or else the first bytes are those of audio, or of video that may have a sound track."""
    if os.fspath(path).lower().endswith(AUDIO_SUFFIXES + _HEADERLESS_SUFFIXES):
        return True
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return _SIGNATURES.match(file.read(_HEAD_BYTES)) is not None
    return False


class NoRoom(OSError):
    """The temporary folder is full, which is no fault of one recording."""


class Extent(NamedTuple):
    """A range of bytes in an open file, which several threads may read."""

    file: IO[bytes]
    lock: threading.Lock  # guards the file's position
    offset: int
    size: int

    def read(self, start: int, count: int) -> bytes:
        """Fewer bytes than `count` only at the end of the range."""
        if start >= self.size:
            return b""
        with self.lock:
            self.file.seek(self.offset + start)
            return self.file.read(min(count, self.size - start))

    def chunks(self) -> Iterator[bytes]:
        return (self.read(start, _READ_BYTES) for start in range(0, self.size, _READ_BYTES))

    def part(self, start: int, stop: int | None = None) -> "Extent":
        stop = self.size if stop is None else min(stop, self.size)
        return Extent(self.file, self.lock, self.offset + start, max(0, stop - start))


class ExtentReader(io.RawIOBase):
    """An extent as a file object with a position of its own. It has no name from which a decoder could find others."""

    def __init__(self, extent: Extent, can_seek: bool = True) -> None:
        self._extent, self._can_seek, self._position = extent, can_seek, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._can_seek

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._extent.size)[whence]
        if 0 <= position < 2**62:  # A damaged header may ask for anything, and the decoder's C code takes no exception.
            self._position = position
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._extent.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@dataclass
class Encoded:
    """A file, a part of an archive, a command's output or bytes in memory."""

    name: str  # for messages
    extent: Extent
    stamp: tuple[int, ...] = ()  # changes with the content
    key: Hashable = None  # the same whenever these bytes are opened again, if that can be known
    is_whole_file: bool = False  # then libsndfile can read it without calling back into Python
    is_piped: bool = False  # then its header may give any length

    def __post_init__(self) -> None:
        self.head = self.extent.read(0, _HEAD_BYTES)

    def remembered(self, fact: Hashable, compute: Callable[[], T]) -> T:
        return compute() if self.key is None else SPOOL.get((self.key, fact), compute)

    def unusable(self, cause: str) -> UnusableAudio:
        return UnusableAudio(f"{self.name}: {cause}")

    def truncated(self) -> UnusableAudio:
        return self.unusable("truncated: it holds less audio than it declares")

    def overlong(self) -> UnusableAudio:
        return self.unusable("holds more audio than its header declares, as files do that were joined end to end")

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """However a decoder fails, that makes this one recording unusable."""
        try:
            yield
        except (InputError, NoRoom):
            raise
        except Exception as error:
            if self.name.lower().endswith(_HEADERLESS_SUFFIXES):
                raise self.unusable("raw audio has no header to give its sample rate") from error
            cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or repr(error)
            raise self.unusable(f"cannot be decoded; it may be truncated, damaged or not audio: {cause}") from error

    def require_no_other_file(self, last_byte: int) -> None:
        """Decoders stop at the end of the first of several joined files."""
        if _OPENINGS.search(self.extent.read(last_byte, _TAIL_BYTES)):
            raise self.overlong()


class Spool:
    """Does costly work on a recording once. The results that were used longest ago give way to new ones."""

    def __init__(self) -> None:
        self.clear()
        if hasattr(os, "register_at_fork"):  # A child would share the files' positions with its parent.
            os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        self._results: OrderedDict[Hashable, Any] = OrderedDict()  # or why the recording is unusable
        self._key_locks: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._shared: Extent | None = None  # the end of the file that short recordings are added to

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Threads that ask for the same key wait for the first of them."""
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            if (result := self._results.get(key)) is None:
                try:
                    result = compute()
                except UnusableAudio as problem:
                    result = copy.copy(problem)  # without the traceback and its samples
            with self._lock:
                self._size += _size_of(result) if self._results.pop(key, None) is None else 0
                self._results[key] = result
        if isinstance(result, UnusableAudio):
            raise copy.copy(result)
        return result

    def write(self, chunks: Iterable[bytes]) -> Extent:
        """For the bytes of a result."""
        with self._lock:
            allowed = min(MAX_BYTES, (self._size + shutil.disk_usage(tempfile.gettempdir()).free) // 2)
            while self._size > allowed and len(self._results) > 4:  # two recordings whose segments alternate stay
                self._size -= _size_of(self._results.popitem(last=False)[1])
        if (alone := write_unshared(chunks, _READ_BYTES)).size > _MEMORY_BYTES:
            return alone
        with self._lock:
            if self._shared is None or self._shared.offset > SHARED_BYTES:
                self._shared = _new_file(tempfile.TemporaryFile())  # noqa: SIM115
            self._shared = _appended(self._shared, alone.chunks())
            return self._shared


def _size_of(result: object) -> int:
    return max(result.extent.size if isinstance(result, Encoded | Decoded) else 0, _LEAST_BYTES)


def write_unshared(chunks: Iterable[bytes], in_memory: int = _MEMORY_BYTES) -> Extent:
    """For bytes that are needed once. They stay in memory if they are few."""
    return _appended(_new_file(tempfile.SpooledTemporaryFile(in_memory)), chunks)


def _new_file(file: Any) -> Extent:
    """The file closes once no extent refers to it, as they all share its lock."""
    weakref.finalize(lock := threading.Lock(), file.close)
    return Extent(file, lock, 0, 0)


def _appended(last: Extent, chunks: Iterable[bytes]) -> Extent:
    """The extent of the chunks, which are written after `last`."""
    start = end = last.offset + last.size
    for chunk in chunks:
        try:
            with last.lock:
                last.file.seek(end)
                end += last.file.write(chunk)
                last.file.flush()
        except OSError as error:
            advice = "Set the environment variable TMPDIR to a folder with more room"
            raise NoRoom(f"cannot keep decoded audio in {tempfile.gettempdir()}: {error.strerror}. {advice}") from None
    return last._replace(offset=start, size=end - start)


class Decoded:
    """A compressed recording after decoding, in which any range of samples can be read."""

    def __init__(self, blocks: Iterable[np.ndarray], rate: int, write: Callable[[Iterable[bytes]], Extent]) -> None:
        """The blocks are [samples, channels], all of one type."""
        self.rate, self.length, self.channels, self.dtype = rate, 0, 1, np.dtype(np.float32)
        self.extent = write(self._chunks(blocks))

    def _chunks(self, blocks: Iterable[np.ndarray]) -> Iterator[bytes]:
        for block in blocks:
            self.length, self.channels, self.dtype = self.length + len(block), block.shape[1], block.dtype
            yield block.tobytes()

    def read(self, start: int, stop: int) -> np.ndarray:
        """[samples, channels]"""
        samples = np.empty((stop - start, self.channels), self.dtype)
        first_byte, target = start * self.channels * self.dtype.itemsize, samples.data.cast("B")
        for index, chunk in enumerate(self.extent.part(first_byte, first_byte + len(target)).chunks()):
            target[index * _READ_BYTES : (index + 1) * _READ_BYTES] = chunk
        return samples


SPOOL = Spool()
