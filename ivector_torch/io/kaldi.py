"""Kaldi's binary and text objects. Only numbers are ever read: no entry can name a command or hold a pickle."""

import io
import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import numpy as np
from kaldiio.matio import read_matrix_or_vector

from ivector_torch.core.errors import InputError

_WORD = re.compile(rb"\s*(\S{1,4096})\s?")
_OPENING = re.compile(rb"\s*\[")
_PLAIN = {"FM": "<f4", "DM": "<f8", "FV": "<f4", "DV": "<f8", "FP": "<f4", "DP": "<f8"}
_COMPRESSED = {"CM": (8, 1), "CM2": (0, 2), "CM3": (0, 1)}  # bytes per column header, and per value
_RANGE_OVERSHOOT = 3  # rows by which Kaldi lets a range pass the end, since ranges are computed from rounded times


class Reader:
    """A cursor over one file's content."""

    def __init__(self, content: bytes | mmap.mmap, name: str, position: int = 0) -> None:
        self.content, self.name, self.position, self.binary = content, name, position, False

    def fail(self, cause: str) -> NoReturn:
        raise InputError(f"{self.name}, byte {self.position}: {cause}")

    def start(self) -> "Reader":
        """Begin an object, which says itself whether it is binary."""
        self.binary = self.content[self.position : self.position + 2] == b"\0B"
        self.position += 2 * self.binary
        return self

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self.content) - self.position:
            self.fail(f"a header claims {size:,} bytes, and {max(0, len(self.content) - self.position):,} are left")
        self.position += size
        return self.content[self.position - size : self.position]

    def peek(self) -> str:
        """The next word, or nothing at the end."""
        match = _WORD.match(self.content, self.position)
        return match[1].decode(errors="backslashreplace") if match else ""

    def word(self) -> str:
        if not (match := _WORD.match(self.content, self.position)):
            self.fail("the file ends too early")
        self.position = match.end()
        return match[1].decode(errors="backslashreplace")

    def expect(self, *tokens: str) -> "Reader":
        """Pass one of the tokens, which names what follows."""
        if self.peek() not in tokens:
            self.fail(f"expected {tokens[0]}, found {self.peek()[:30]!r}")
        self.word()
        return self

    def integer(self) -> int:
        value = self._number({4: "<i"})
        if not (value >= 0 and float(value).is_integer()):
            self.fail(f"expected a size, found {value}")
        return int(value)

    def real(self) -> float:
        return self._number({4: "<f", 8: "<d"})

    def _number(self, formats: dict[int, str]) -> float:
        if not self.binary:
            return float(self._parse(self.word().encode())[0])
        if (size := self.take(1)[0]) not in formats:
            self.fail("expected a number")
        return struct.unpack(formats[size], self.take(size))[0]

    def _parse(self, text: bytes) -> np.ndarray:
        try:
            return np.array(text.split(), np.float64)
        except ValueError:
            self.fail("expected numbers")

    def array(self, triangular: bool = False) -> np.ndarray:
        """A vector or a matrix; with `triangular`, a symmetric matrix stored as its lower triangle."""
        values = self._binary_array() if self.binary else self._text_array(triangular)
        if not triangular:
            return values
        size = int((2 * values.size) ** 0.5)
        if values.ndim != 1 or size * (size + 1) != 2 * values.size:
            self.fail("expected a symmetric matrix")
        lower = np.zeros((size, size), values.dtype)
        lower[np.tril_indices(size)] = values
        return lower + np.tril(lower, -1).T

    def _binary_array(self) -> np.ndarray:
        kind, start = self.word(), self.position
        if kind in _PLAIN:
            shape = [self.integer() for _ in range(2 if kind[1] == "M" else 1)]
            shape = [shape[0] * (shape[0] + 1) // 2] if kind[1] == "P" else shape
            size = np.dtype(_PLAIN[kind]).itemsize * shape[0] * (shape[1] if len(shape) == 2 else 1)
            return np.frombuffer(self.take(size), _PLAIN[kind]).reshape(shape if size else [0] * len(shape)).copy()
        if kind not in _COMPRESSED:
            self.fail(f"expected a matrix or a vector, found {kind[:30]!r}")
        rows, columns = struct.unpack("<8xii", self.take(16))
        if min(rows, columns) <= 0:
            return np.zeros((0, 0), np.float32)
        self.take(columns * (_COMPRESSED[kind][0] + _COMPRESSED[kind][1] * rows))
        checked = io.BytesIO(f"\0B{kind} ".encode() + self.content[start : self.position])
        with np.errstate(all="ignore"):
            return np.array(read_matrix_or_vector(checked))

    def _text_array(self, flat: bool) -> np.ndarray:
        opening = _OPENING.match(self.content, self.position)
        if not opening or (end := self.content.find(b"]", opening.end())) < 0:
            self.fail(f"expected a matrix or a vector, found {self.peek()[:30]!r}")
        text = self.content[opening.end() : end]
        values, widths = self._parse(text), [width for line in text.splitlines() if (width := len(line.split()))]
        if not flat and len(set(widths)) > 1:
            self.fail("the rows of a matrix differ in length")
        self.position = end + 1
        return values.reshape(len(widths), -1) if widths and b"\n" in text and not flat else values


@contextmanager
def open_reader(path: str | os.PathLike[str], position: int = 0) -> Iterator[Reader]:
    if not os.path.isfile(path) or not os.path.getsize(path):
        raise InputError(f"{path}: {'the file is empty' if os.path.isfile(path) else 'no such file'}")
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield Reader(content, os.fspath(path), min(position, len(content)))


class Location(NamedTuple):
    """Where an scp line points: `path:offset`, optionally with a range such as `[0:9]`, `[0:9,0:5]` or `[:,0:5]`."""

    path: str
    offset: int = 0
    rows: tuple[int, int] | None = None  # the first, and one past the last
    columns: tuple[int, int] | None = None

    @staticmethod
    def parse(entry: str) -> "Location":
        span = r"(?:(\d{1,9}):(\d{1,9})|:)"
        match = re.fullmatch(rf"(.*?)(?::(\d{{1,18}}))?(?:\[{span}(?:,{span})?\])?", entry, re.DOTALL)
        assert match
        rows, columns = ((int(match[first]), int(match[first + 1]) + 1) if match[first] else None for first in (3, 5))
        return Location(match[1], int(match[2] or 0), rows, columns)

    def read(self) -> np.ndarray:
        with open_reader(self.path, self.offset) as reader:
            values = reader.start().array()
        for axis, (span, overshoot) in enumerate([(self.rows, _RANGE_OVERSHOOT), (self.columns, 0)]):
            if span is None:
                continue
            first, stop = span
            if axis >= values.ndim or first >= min(stop, values.shape[axis]) or stop > values.shape[axis] + overshoot:
                raise InputError(
                    f"{self.path}:{self.offset}: the range {first}:{stop - 1} of {('rows', 'columns')[axis]} "
                    f"does not fit an array of {list(values.shape)}"
                )
            values = values[:, first:stop] if axis else values[first:stop]
        return values


def read_archive(path: str | os.PathLike[str]) -> Iterator[tuple[str, np.ndarray]]:
    with open_reader(path) as reader:
        while reader.peek():
            yield reader.word(), reader.start().array()
