"""Lines into fields: by plain splitting, or by the standard CSV reader where a list has quoted cells."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivector_torch.core.errors import InputError
from ivector_torch.io.layout import Row
from ivector_torch.io.lines import COMMENT, Chunk

_ROWS_AT_ONCE = 2**16


class Rows(NamedTuple):
    cells: pa.Array  # of all rows, one after another
    widths: np.ndarray  # [rows]
    lines: np.ndarray  # [rows]


class BrokenQuotes(InputError):
    """The quotes of a file are not CSV's."""


def split_plainly(chunk: Chunk, separator: str | None, most_fields: int) -> Rows:
    """The last of `most_fields` takes the rest of its line. Quotes around a whole field are dropped."""
    lines, numbers = chunk.filled_lines()
    if separator is None:
        rows = pc.ascii_split_whitespace(pc.ascii_ltrim_whitespace(lines), max_splits=most_fields - 1)
        cells = rows.values
    else:
        rows = pc.split_pattern(lines, separator, max_splits=most_fields - 1)
        cells = pc.ascii_trim_whitespace(rows.values)
    if b'"' in chunk.text:
        cells = pc.replace_substring_regex(cells, r'^"([^"]*)"$', r"\1")
    return Rows(cells, np.diff(rows.offsets.to_numpy()), numbers)


def split_csv(
    chunks: Iterable[Chunk], separator: str, most_fields: int, path: Path, is_data: Callable[[Row], bool]
) -> Iterator[Rows]:
    """Chunks are split plainly up to the first with a quote, which gives the same cells many times faster."""
    remaining = iter(chunks)
    for chunk in remaining:
        if b'"' in chunk.text:
            yield from _split_quoted(chunk, remaining, separator, most_fields, path, is_data)
        else:
            yield split_plainly(chunk, separator, most_fields)


def _split_quoted(
    first: Chunk, others: Iterable[Chunk], separator: str, most_fields: int, path: Path, is_data: Callable[[Row], bool]
) -> Iterator[Rows]:
    padding = re.compile(rf'" +(?=[{separator}\n]|$)')  # the strict reader allows no space after a closing quote
    texts = (io.StringIO(padding.sub('"', chunk.text.decode())) for chunk in chain([first], others))
    reader = csv.reader(chain.from_iterable(texts), delimiter=separator, skipinitialspace=True, strict=True)
    cells: list[str] = []
    widths: list[int] = []
    lines: list[int] = []

    def gathered() -> Rows:
        text = pc.ascii_trim_whitespace(pa.array(cells, pa.string()))
        return Rows(text, np.array(widths, np.int32), np.array(lines, np.int32))

    line = first.first_line
    try:
        for row in reader:
            start, line = line, first.first_line + reader.line_num
            if line > start + 1 and _swallows_rows(row, separator, is_data):
                raise BrokenQuotes(f"{path}, line {start}: a quote opens here and takes in the rows below; close it")
            while row and not row[-1].strip():
                row.pop()
            if not row or (row[0][:1] == "#" and re.match(COMMENT, separator.join(row))):
                continue
            if len(row) > most_fields:
                row[most_fields - 1 :] = [separator.join(row[most_fields - 1 :])]
            cells += row
            widths.append(len(row))
            lines.append(start)
            if len(lines) == _ROWS_AT_ONCE:
                yield gathered()
                cells, widths, lines = [], [], []
    except csv.Error as error:
        raise BrokenQuotes(
            f'{path}, line {line}: not CSV: {error}. Close each quoted cell, and write a quote inside it as ""'
        ) from None
    yield gathered()


def _swallows_rows(row: Row, separator: str, is_data: Callable[[Row], bool]) -> bool:
    """Two stray quotes are valid CSV, in which all the rows between them are one cell."""
    later_lines = separator.join(row).split("\n")[1:]
    pieces = (line.split(separator) for line in later_lines)
    return any(len(piece) >= min(2, len(row)) and is_data(piece) for piece in pieces)
