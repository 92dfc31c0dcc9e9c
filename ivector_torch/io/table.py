"""Text lists as people save them, read column by column at millions of lines a second."""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivector_torch.core.errors import InputError
from ivector_torch.io.fields import BrokenQuotes, Rows, split_csv, split_plainly
from ivector_torch.io.layout import SAMPLE_LINES, Form, Layout, column_name, find_layout
from ivector_torch.io.lines import Chunk, read_chunks

MAX_COLUMNS = 64


def listed(name: str) -> str:
    """An id as list files spell it: whitespace, which would split the line, is percent-encoded."""
    return re.sub(r"[ \t-\r]", lambda match: quote(match[0]), name)


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str | None  # None: any whitespace
    titles: list[str] | None  # the header as it is written
    columns: list[pa.ChunkedArray]  # of text, empty where a row is short
    widths: np.ndarray  # the number of fields in each row
    lines: np.ndarray  # each row's line number

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def header(self) -> list[str]:
        """The names of the columns in lower case and without punctuation, or none."""
        return [column_name(title) for title in self.titles or ()]

    def head(self, rows: int) -> "Table":
        columns = [column[:rows] for column in self.columns]
        return Table(self.path, self.separator, self.titles, columns, self.widths[:rows], self.lines[:rows])

    def without_cells(self, column: int, equal_to: int) -> "Table":
        """With the cells of one column emptied where they repeat another's."""
        columns = list(self.columns)
        columns[column] = pc.if_else(pc.equal(columns[column], columns[equal_to]), "", columns[column])
        return replace(self, columns=columns)

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def require(self, good: np.ndarray, expected: str) -> None:
        """Refuse the file at the first row that is not `good`."""
        if good.all():
            return
        row, others = int(good.argmin()), int((~good).sum()) - 1
        found = " ".join(column[row].as_py() for column in self.columns).strip()
        notes = f" ({others:,} more lines are like it)" if others else ""
        if row == 0 and not others and len(self) > 1 and not self.titles:
            notes = ". If this line is a title, start it with '# '"
        raise InputError(f"{self.place(row)}: expected {expected}, found {found[:200]!r}{notes}")

    def require_width(self, low: int, high: int, form: str) -> None:
        self.require((self.widths >= low) & (self.widths <= high), f"'{form}'")

    def require_unique(self, column: int, what: str) -> None:
        names, codes = self.categories(column)
        if len(names) < len(codes):
            row = int((codes != np.arange(len(codes))).argmax())
            raise InputError(
                f"{self.place(row)}: the {what} {names[codes[row]]!r} is already on line {self.lines[codes[row]]}"
            )

    def text(self, column: int) -> list[str]:
        return self.columns[column].to_pylist()

    def categories(self, column: int) -> tuple[list[str], np.ndarray]:
        """The distinct values in order of appearance, and each row's position among them."""
        chunks = self.columns[column].dictionary_encode().chunks  # they share one dictionary
        return chunks[-1].dictionary.to_pylist(), np.concatenate([chunk.indices.to_numpy() for chunk in chunks])

    def numbers(self, column: int, what: str, blank: str | None = None) -> np.ndarray:
        """An empty cell reads as `blank`, if that is given."""
        text = self.columns[column]
        if blank is not None:
            text = pc.if_else(pc.equal(text, ""), blank, text)
        try:
            values = pc.cast(text, pa.float64())
        except pa.ArrowInvalid:
            # A decimal comma, unless it could be grouping thousands: 1,234 alone is ambiguous, 0,5 beside it is not.
            commas = pc.filter(text, pc.match_substring(text, ","))
            if not pc.all(pc.match_substring_regex(commas, r"^[-+]?[1-9]\d{0,2},\d{3}$")).as_py():
                text = pc.replace_substring(text, ",", ".")
            text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
            valid = pc.match_substring_regex(text, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
            self.require(valid.to_numpy(), f"a finite number such as 1.25 as the {what}")
            values = pc.cast(text, pa.float64())
        numbers = values.to_numpy()
        self.require(np.isfinite(numbers), f"a finite number as the {what}")
        return numbers

    def find(self, *names: str) -> int | None:
        """The column that the header calls by one of `names`, of which earlier ones come first."""
        header = self.header
        name = next((name for name in names if name in header), None)
        if name is not None and header.count(name) > 1:
            raise self.column_error(header.index(name), "occurs twice")
        return None if name is None else header.index(name)

    def column_error(self, column: int, problem: str) -> InputError:
        return InputError(f"{self.path}: the column {self.titles[column] if self.titles else column + 1!r} {problem}")


def read_table(path: Path, form: Form | None = None, fields: int | None = None) -> Table:
    """Read rows split by whitespace, tabs, semicolons or commas. Empty rows and comments are skipped.

    Without a `form`, every row is data. With `fields`, the last of that many, or the last that a header names, takes
    the rest of the line.
    """
    form = form or Form()
    layout, chunks = _below_header(path, form)
    separator = layout.separator
    most_fields = MAX_COLUMNS + 1 if fields is None else max(fields, len(layout.header or ()))
    if separator is not None:
        try:
            rows = split_csv(chunks, separator, most_fields, path, lambda row: form.is_data(row, []))
            return _table(path, layout, rows)
        except BrokenQuotes:
            if separator != "\t" or not path.is_file():
                raise
        # Tab-separated files need not be CSV: in Common Voice's, a quote is text like any other.
        _, chunks = _below_header(path, form)
    return _table(path, layout, (split_plainly(chunk, separator, most_fields) for chunk in chunks))


def _below_header(path: Path, form: Form) -> tuple[Layout, Iterator[Chunk]]:
    chunks = read_chunks(path)
    for first in chunks:
        lines, numbers = first.filled_lines()
        if len(lines):
            break
    else:
        raise InputError(f"{path}: the file has no entries")
    sample = lines[:SAMPLE_LINES].to_pylist()
    layout = find_layout(sample, form)
    if layout.header:
        for row in range(layout.header_row):
            warnings.warn(f"{path}, line {numbers[row]}: taken as a title: {sample[row][:80]!r}", stacklevel=2)
        skipped = int(numbers[layout.header_row]) + 1 - first.first_line
        first = Chunk(b"".join(first.text.split(b"\n", skipped)[skipped:]), first.first_line + skipped)
    return layout, chain([first], chunks)


def _table(path: Path, layout: Layout, blocks: Iterable[Rows]) -> Table:
    pieces, widths, lines = [], [], []
    for rows in blocks:
        if not len(rows.lines):
            continue
        if rows.widths.max() > MAX_COLUMNS:
            line = rows.lines[rows.widths.argmax()]
            raise InputError(f"{path}, line {line}: more than the limit of {MAX_COLUMNS} columns")
        pieces.append(_columns(rows))
        widths.append(rows.widths.astype(np.uint8))
        lines.append(rows.lines)
    if not pieces:
        raise InputError(f"{path}: the file has no entries")
    if len(layout.header or ()) > MAX_COLUMNS:
        raise InputError(f"{path}: the header has more than the limit of {MAX_COLUMNS} columns")
    columns = [
        pa.chunked_array([piece[index] if index < len(piece) else pa.repeat("", len(piece[0])) for piece in pieces])
        for index in range(max(len(layout.header or ()), *map(len, pieces)))
    ]
    return Table(path, layout.separator, layout.header, columns, np.concatenate(widths), np.concatenate(lines))


def _columns(rows: Rows) -> list[pa.Array]:
    starts, columns = rows.widths.cumsum() - rows.widths, []
    for index in range(rows.widths.max()):
        short = rows.widths <= index
        column = rows.cells.take(pa.array(starts + index, mask=short if short.any() else None))
        columns.append(column.fill_null("") if short.any() else column)
    return columns
