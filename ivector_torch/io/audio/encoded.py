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
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from ivector_torch.core.errors import InputError, UnusableAudio

T = TypeVar("T")
Writer = Callable[[Iterable[bytes]], "Extent"]  # stores the chunks, and says where they are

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
    rb"""(RIFF|RF64|FORM)....(WAVE|AVI|AIF) | riff\x2e\x91\xcf | \.snd\0\0\0 | NIST_1A | caff\0\1\0 | ftyp[\w\x20]{4}
    | \x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86] | \x30\x26\xb2\x75\x8e\x66 | FLV\1.\0\0\0
    """,
    re.VERBOSE | re.DOTALL,
)
_HEAD_BYTES, _TAIL_BYTES, _OGG_PAGE_BYTES = 2**10, 2**22, 2**16

MAX_BYTES = 16 * 2**30
VOLUME_BYTES = 2**28  # short recordings share a file up to this size, so that few files are open
_MIN_VOLUMES = 2  # kept whatever their size, for two recordings whose segments alternate
_MAX_RESULTS = 2**17
_MEMORY_BYTES = 2**26
_READ_BYTES = 2**20  # at once, so that a long range is not held twice


def is_audio(path: str | os.PathLike[str]) -> bool:
    """Whether the suffix or else the first bytes are those of audio, or of video that may have a sound track."""
    if os.fspath(path).lower().endswith(AUDIO_SUFFIXES + _HEADERLESS_SUFFIXES):
        return True
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return _SIGNATURES.match(file.read(_HEAD_BYTES)) is not None
    except OSError:
        return False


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


class Encoded:
    """A file, a part of an archive, a command's output or bytes in memory."""

    def __init__(
        self,
        name: str,
        extent: Extent,
        stamp: tuple[int, ...] = (),
        key: Hashable = None,
        is_whole_file: bool = False,
        is_piped: bool = False,
    ) -> None:
        self.name, self.extent, self.head = name, extent, extent.read(0, _HEAD_BYTES)
        self.stamp = stamp  # changes with the content
        self.key = key  # the same whenever these bytes are opened again, if that can be known
        self.is_whole_file = is_whole_file  # then libsndfile can read it without calling back into Python
        self.is_piped = is_piped  # then its header may give any length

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
        except InputError:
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

    def require_last_page(self) -> None:
        """Ogg declares no length, but it marks its last page. A page's header lists the sizes of its segments."""
        if self.head.startswith(b"OggS"):
            page = self.extent.read(max(0, self.extent.size - _OGG_PAGE_BYTES), _OGG_PAGE_BYTES).rpartition(b"OggS\0")[
                2
            ]
            if len(page) < 22 or not page[0] & 4 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]):
                raise self.truncated()


class _Result(NamedTuple):
    value: Any
    problem: UnusableAudio | None
    version: Hashable


class Memo:
    """The most recently used results. Threads that ask for the same key wait for the first of them."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.clear()
        _after_fork(self.clear)

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._results: OrderedDict[Hashable, _Result] = OrderedDict()
        self._key_locks: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, compute: Callable[[], T], version: Callable[[], Hashable] = tuple) -> T:
        """The result holds while `version` gives what it gave just after `compute`. So does an unusable recording."""
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            result = self._results.get(key)
            if result is None or result.version != version():
                try:
                    result = _Result(compute(), None, version())
                except UnusableAudio as problem:
                    result = _Result(None, copy.copy(problem), version())  # without the traceback and its samples
            with self._lock:
                self._results[key] = result
                self._results.move_to_end(key)
                if len(self._results) > self._size:
                    self._results.popitem(last=False)
        if result.problem is not None:
            raise copy.copy(result.problem)
        return result.value

    def forget(self, keys: Iterable[Hashable]) -> None:
        with self._lock:
            for key in keys:
                self._results.pop(key, None)


class _Volume:
    """A temporary file that one thread at a time appends to. It closes when no extent refers to it any more."""

    def __init__(self, file: Any) -> None:
        self.file, self.lock, self.size = file, threading.Lock(), 0
        self.keys: list[Hashable] = []

    def append(self, chunks: Iterable[bytes], name: str) -> Extent:
        end = self.size
        for chunk in chunks:
            try:
                with self.lock:
                    self.file.seek(end)
                    rest = memoryview(chunk)
                    while rest:
                        rest = rest[self.file.write(rest) :]
            except OSError as error:
                raise _no_room(name, error) from None
            end += len(chunk)
        start, self.size = self.size, end
        return Extent(self.file, self.lock, start, end - start)


class _Closing:
    """Stands for a file, and closes it once nothing refers to it."""

    def __init__(self, file: Any) -> None:
        self.seek, self.read, self.write, self.tell = file.seek, file.read, file.write, file.tell
        self.truncate = file.truncate
        weakref.finalize(self, file.close)


class Spool:
    """Results that refer to bytes on disk. The files that were used longest ago give way to new ones."""

    def __init__(self) -> None:
        self._results = Memo(_MAX_RESULTS)
        self.clear()
        _after_fork(self.clear)  # A child would share the files' positions with its parent.

    def clear(self) -> None:
        self._results.clear()
        self._lock = threading.Lock()
        self._volumes: OrderedDict[_Volume, None] = OrderedDict()  # the last was used most recently
        self._busy: set[_Volume] = set()

    def get(self, key: Hashable, name: str, make: Callable[[Writer], T], version: Callable[[], Hashable] = tuple) -> T:
        def compute() -> tuple[T, _Volume]:
            volume = self._borrow(name)
            try:
                value = make(lambda chunks: volume.append(chunks, name))
                volume.keys.append(key)
                return value, volume
            finally:
                with volume.lock:
                    volume.file.truncate(volume.size)  # frees what a failure left behind
                with self._lock:
                    self._busy.discard(volume)

        value, volume = self._results.get(key, compute, version)
        with self._lock:
            if volume in self._volumes:
                self._volumes.move_to_end(volume)
            else:  # It gave way while this result was being recorded.
                self._results.forget([key])
        return value

    def _borrow(self, name: str) -> _Volume:
        with self._lock:
            try:
                self._make_room()
                idle = (volume for volume in self._volumes if volume not in self._busy and volume.size < VOLUME_BYTES)
                volume = next(idle, None) or _Volume(_Closing(tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
            except OSError as error:
                raise _no_room(name, error) from None
            self._volumes[volume] = None
            self._busy.add(volume)
            return volume

    def _make_room(self) -> None:
        held = sum(volume.size for volume in self._volumes)
        allowed = min(MAX_BYTES, (held + shutil.disk_usage(tempfile.gettempdir()).free) // 2)
        for volume in list(self._volumes)[:-_MIN_VOLUMES]:
            if held > allowed and volume not in self._busy:
                held -= volume.size
                del self._volumes[volume]
                self._results.forget(volume.keys)


class Decoded:
    """A compressed recording after decoding, in which any range of samples can be read."""

    def __init__(self, blocks: Iterable[np.ndarray], rate: int, write: Writer) -> None:
        """The blocks are [samples, channels], all of one type."""
        self.rate, self.length, self.channels, self.dtype = rate, 0, 1, np.dtype(np.float32)
        self._extent = write(self._chunks(blocks))

    def _chunks(self, blocks: Iterable[np.ndarray]) -> Iterator[bytes]:
        for block in blocks:
            self.length, self.channels, self.dtype = self.length + len(block), block.shape[1], block.dtype
            yield block.tobytes()

    def read(self, start: int, stop: int) -> np.ndarray:
        """[samples, channels]"""
        samples = np.empty((stop - start, self.channels), self.dtype)
        first_byte, target = start * self.channels * self.dtype.itemsize, samples.data.cast("B")
        for done in range(0, len(target), _READ_BYTES):
            target[done : done + _READ_BYTES] = self._extent.read(
                first_byte + done, min(_READ_BYTES, len(target) - done)
            )
        return samples


def write_unshared(chunks: Iterable[bytes], name: str) -> Extent:
    """For bytes that are needed once. They stay in memory if they are few."""
    return _Volume(_Closing(tempfile.SpooledTemporaryFile(_MEMORY_BYTES))).append(chunks, name)


def _no_room(name: str, error: OSError) -> InputError:
    return InputError(
        f"{name}: cannot keep its decoded audio in the temporary folder {tempfile.tempdir}: {error.strerror}. "
        "Set the environment variable TMPDIR to a folder with more room"
    )


def _after_fork(function: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


SPOOL = Spool()
