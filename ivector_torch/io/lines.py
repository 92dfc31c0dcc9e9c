"""A UTF-8 text file as chunks of numbered lines."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivector_torch.core.errors import InputError

MAX_LINE_BYTES = 2**24
COMMENT = r"^#($|[#\s])"  # an id may start with # too, so a comment needs a space or a second one
_CHUNK_BYTES = 2**22


class Chunk(NamedTuple):
    text: bytes  # whole lines, ended by line feeds
    first_line: int

    def filled_lines(self) -> tuple[pa.Array, np.ndarray]:
        """The trimmed lines that are neither empty nor comments, and their numbers."""
        ends = np.flatnonzero(np.frombuffer(self.text, np.uint8) == ord("\n")) + 1
        offsets = np.concatenate([[0], ends, [len(self.text)]]).astype(np.int32)
        lines = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(self.text))
        lines = pc.ascii_rtrim(pc.ascii_ltrim(lines, " "), " \t\n;,")
        filled = pc.greater(pc.binary_length(lines), 0)
        if b"#" in self.text:
            filled = pc.and_not(filled, pc.match_substring_regex(lines, COMMENT))
        return lines.filter(filled), self.first_line + pc.indices_nonzero(filled).to_numpy().astype(np.int32)


def read_chunks(path: Path) -> Iterator[Chunk]:
    if not path.exists() or path.is_dir():
        raise InputError(f"{path}: no such file")
    first_line = 1
    with open(path, "rb") as file:
        while text := file.read(_CHUNK_BYTES):
            rest = file.readline(MAX_LINE_BYTES)
            if len(rest) == MAX_LINE_BYTES:
                line = first_line + text.count(b"\n")
                raise InputError(f"{path}, line {line}: longer than the limit of {MAX_LINE_BYTES:,} bytes")
            text += rest
            if b"\r" in text:
                text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not text.isascii() or b"\0" in text:
                text = text.replace(codecs.BOM_UTF8, b"")
                _require_utf8(text, path, first_line)
            yield Chunk(text, first_line)
            first_line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold something, with their numbers."""
    for chunk in read_chunks(path):
        lines, numbers = chunk.filled_lines()
        yield from zip(numbers.tolist(), lines.to_pylist(), strict=True)


def _require_utf8(text: bytes, path: Path, first_line: int) -> None:
    try:
        text.decode()
        position = text.find(b"\0")
    except UnicodeDecodeError as error:
        position = error.start
    if position >= 0:
        line = first_line + text.count(b"\n", 0, position)
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8")
