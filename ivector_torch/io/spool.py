"""Doing costly work on a recording once: results are remembered, and bytes are kept in anonymous temporary files."""

import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.io.encoded import Extent

T = TypeVar("T")
Writer = Callable[[Iterable[bytes]], Extent]  # stores the chunks, and says where they are

MAX_BYTES = 16 * 2**30
VOLUME_BYTES = 2**28  # short recordings share a file up to this size, so that few files are open
_MIN_VOLUMES = 2  # kept whatever their size, for two recordings whose segments alternate
_MAX_RESULTS = 2**17
_MEMORY_BYTES = 2**26


class _Result(NamedTuple):
    value: Any
    problem: str | None  # why the recording is unusable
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
                    result = _Result(None, str(problem), version())
            with self._lock:
                self._results[key] = result
                self._results.move_to_end(key)
                if len(self._results) > self._size:
                    self._results.popitem(last=False)
        if result.problem is not None:
            raise UnusableAudio(result.problem)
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
                idle = (one for one in self._volumes if one not in self._busy and one.size < VOLUME_BYTES)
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
