"""The bytes of one recording, wherever they lie: a file, a part of an archive, a command's output or memory."""

import io
import os
import threading
from collections.abc import Hashable
from typing import IO, Any, NamedTuple

from ivector_torch.core.errors import UnusableAudio

STREAMED_LENGTH = 0x7FFF0000  # a header written to a pipe claims about this many bytes or more
MISSING_SECONDS = 0.1  # a recording may lack this much of what it declares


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


class Encoded(NamedTuple):
    name: str  # for messages
    extent: Extent
    stamp: tuple[int, ...] = ()  # changes with the content
    key: Hashable = None  # the same whenever these bytes are opened again, if that can be known
    is_whole_file: bool = False  # then libsndfile can read it without calling back into Python
    is_piped: bool = False  # then its header may give any length

    def unusable(self, cause: str) -> UnusableAudio:
        return UnusableAudio(f"{self.name}: {cause}")

    def truncated(self) -> UnusableAudio:
        return self.unusable("truncated: it holds less audio than it declares")
