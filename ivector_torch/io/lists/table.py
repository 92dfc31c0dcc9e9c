"""Text lists as people save them, read column by column at millions of lines a second, and written for spreadsheets."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivector_torch.core.errors import InputError, warn

Row = list[str]
Cell = str | float | None

MAX_COLUMNS = 64
MAX_LINE_BYTES = 2**24
_COMMENT = r"^#($|[#\s])"  # an id may start with # too, so a comment needs a space or a second one
_CHUNK_BYTES = 2**22
_ROWS_AT_ONCE = 2**16
_SAMPLE_LINES = 100  # The layout is told from so many.
_HEADER_LINES = 5  # how far down a header may stand, below a title

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_TIME = r"\d+(:\d*){1,2}([.,]\d+)?(\s*[ap]m?)? | \d{1,2}\s+[ap]m?"
_NOT_KEPT = re.compile(
    rf"""[-=+@'\#＝＋－＠].*  # a formula, an error value, or the apostrophe that marks text
    | \(?[$€£¥]?\s*[.,]?\d[\d.,\s]*(e[-+]?\d+)?\s*[%$€£¥]?\)?  # a number: 007, 1e5, 1.50, 20%
    | (\d{{1,4}}[-/.]\d{{1,2}}([-/.]\d{{1,4}})? | \d{{1,2}}[-/]\d{{4}})([\sT]+({_TIME}))?  # a date
    | \d{{1,4}}[-/.\s]*{_MONTH}[-/.,\s\d]* | {_MONTH}[-/.,\s]*\d[-/.,\s\d]*
    | {_TIME} | \d+\s+\d+/\d+ | true | false""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9][0-9]{0,10}")  # Longer whole numbers are shown with an exponent.


class Form(NamedTuple):
    """What tells the header of one kind of list from its data."""

    column_names: Collection[str] = ()  # a header has two of these
    is_data: Callable[[Row, list[Row]], bool] = lambda row, below: True
    sufficient_names: Collection[str] = ()  # or one of these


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

    def subset(self, is_kept: np.ndarray) -> "Table":
        columns = [column.filter(is_kept) for column in self.columns]
        return replace(self, columns=columns, widths=self.widths[is_kept], lines=self.lines[is_kept])

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def require(self, good: np.ndarray, expected: str) -> None:
        """Refuse the file at the first row that is not `good`."""
        if good.all():
            return
        row, others = int(good.argmin()), int((~good).sum()) - 1
        line = " ".join(column[row].as_py() for column in self.columns).strip()
        notes = f" ({others:,} more lines are like it)" if others else ""
        if row == 0 and not others and len(self) > 1 and not self.titles:
            notes = ". If this line is a title, start it with '# '"
        raise InputError(f"{self.place(row)}: expected {expected}, found {line[:200]!r}{notes}")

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

    def cells(self, *names: str) -> list[str]:
        """Of the column that `find` gives. Without one they are empty."""
        return [""] * len(self) if (column := self.find(*names)) is None else self.text(column)

    def column_error(self, column: int, problem: str) -> InputError:
        return InputError(f"{self.path}: the column {self.titles[column] if self.titles else column + 1!r} {problem}")


def read_table(path: Path, form: Form | None = None, fields: int | None = None) -> Table:
    """Read rows split by whitespace, tabs, semicolons or commas. Empty rows and comments are skipped.

    Without a `form`, every row is data. With `fields`, the last of that many, or the last that a header names, takes
    the rest of the line.
    """
    form = form or Form()
    layout, chunks = _below_header(path, form)
    separator, most_fields = layout.separator, max(fields or MAX_COLUMNS + 1, len(layout.header or ()))
    if separator is not None:
        try:
            return _table(path, layout, _split_csv(path, chunks, separator, most_fields, form))
        except _BrokenQuotes:
            if separator != "\t" or not path.is_file():
                raise
        # Tab-separated files need not be CSV: in Common Voice's, a quote is text like any other.
        _, chunks = _below_header(path, form)
    return _table(path, layout, (_split_plainly(chunk, separator, most_fields) for chunk in chunks))


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold something, with their numbers."""
    for chunk in _read_chunks(path):
        lines, numbers = chunk.filled_lines()
        yield from zip(numbers.tolist(), lines.to_pylist(), strict=True)


def column_name(cell: str) -> str:
    """In lower case and without punctuation: `Utterance ID` is `utteranceid`."""
    return re.sub(r"[\W_]", "", cell).lower()


def listed(name: str) -> str:
    """An id as list files spell it: whitespace, which would split the line, is percent-encoded."""
    return re.sub(r"[ \t-\r]", lambda match: quote(match[0]), name)


def as_text(text: str) -> str:
    """With an apostrophe before it, if a spreadsheet would otherwise show or save something else."""
    is_changed = text != text.lstrip() or _NOT_KEPT.fullmatch(text.rstrip())
    return f"'{text}" if is_changed and not _SHOWN_AS_IT_IS.fullmatch(text) else text


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Text is quoted, since some spreadsheets also split at semicolons. None is an empty cell."""
    table = io.StringIO()
    csv.writer(table).writerow(header)
    cells = ([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(table, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)
    text = table.getvalue()
    # Excel reads UTF-8 only after a byte-order mark. Plain ASCII needs none, and is spared it.
    path.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))


class _Chunk(NamedTuple):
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
            filled = pc.and_not(filled, pc.match_substring_regex(lines, _COMMENT))
        return lines.filter(filled), self.first_line + pc.indices_nonzero(filled).to_numpy().astype(np.int32)


def _read_chunks(path: Path) -> Iterator[_Chunk]:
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
                try:
                    text.replace(b"\0", b"\xff").decode()  # A zero byte is valid, but is no text: UTF-16 has many.
                except UnicodeDecodeError as error:
                    line = first_line + text.count(b"\n", 0, error.start)
                    raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
            yield _Chunk(text, first_line)
            first_line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


class _Layout(NamedTuple):
    separator: str | None  # None: any whitespace
    header: Row | None = None
    header_row: int = -1  # the rows above it are a title


def _find_layout(sample: list[str], form: Form) -> _Layout:
    """A row that reads as data is never a header or a title, and no header stands below it."""
    best, most_known = _Layout(_separator_of_rows(sample)), 0
    for position, line in enumerate(sample[:_HEADER_LINES]):
        separator = next((mark for mark in "\t;,|" if mark in line), None)
        header = _split_line(line, separator)
        names = [column_name(cell) for cell in header]
        known = sum(name in form.column_names for name in names)
        suffices = any(name in form.sufficient_names for name in names) and bool(separator or len(names) == 1)
        if known <= most_known or not (known >= 2 or suffices):
            continue
        if len(header) == 1:
            separator = "\t"  # a cell is then a whole line, with its spaces and commas
        elif separator and not form.sufficient_names and not any(separator in row for row in sample[position + 1 :]):
            separator = None
        rows = [_split_line(row, separator) for row in sample]
        below = rows[position + 1 :]
        # Any two words may be data in a list of two columns, unless it is a kind that always has a header.
        pairs_above = len(header) == 2 and not form.sufficient_names and any(len(row) == 2 for row in rows[:position])
        if not pairs_above and not any(form.is_data(row, below) for row in (*rows[:position], header)):
            best, most_known = _Layout(separator, header, position), known
    return best


def _split_line(line: str, separator: str | None) -> Row:
    if separator is None:
        return [cell.strip('"') for cell in line.split()]
    return [cell.strip() for cell in next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])]


def _separator_of_rows(sample: list[str]) -> str | None:
    """An id or a path may hold a comma, but then whitespace alone still parts the fields of most lines."""
    for mark in ";,":
        parted = sum(bool(re.match(rf'\s*("[^"]*"|[^\s{mark}]+) *{mark}', line)) for line in sample)
        spaced = sum(bool(re.match(rf"\s*\S*[^\s{mark}]\s+[^\s{mark}]", line)) for line in sample)
        if 2 * parted > len(sample) and parted > spaced:
            return mark
    return None


class _Rows(NamedTuple):
    cells: pa.Array  # of all rows, one after another
    widths: np.ndarray  # [rows]
    lines: np.ndarray  # [rows]


class _BrokenQuotes(InputError):
    """The quotes of a file are not CSV's."""


def _split_plainly(chunk: _Chunk, separator: str | None, most_fields: int) -> _Rows:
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
    return _Rows(cells, np.diff(rows.offsets.to_numpy()), numbers)


def _split_csv(path: Path, chunks: Iterator[_Chunk], separator: str, most_fields: int, form: Form) -> Iterator[_Rows]:
    """Chunks are split plainly up to the first with a quote, which gives the same cells many times faster."""
    for first in chunks:
        if b'"' in first.text:
            break
        yield _split_plainly(first, separator, most_fields)
    else:
        return
    padding = re.compile(rf'" +(?=[{separator}\n]|$)')  # the strict reader allows no space after a closing quote
    texts = (io.StringIO(padding.sub('"', chunk.text.decode())) for chunk in chain([first], chunks))
    reader = csv.reader(chain.from_iterable(texts), delimiter=separator, skipinitialspace=True, strict=True)
    line, cells, widths, lines = first.first_line, list[str](), list[int](), list[int]()
    try:
        for row in chain(reader, [[]]):  # The added row takes no line, and so marks the end.
            start, line = line, first.first_line + reader.line_num
            # Two stray quotes are valid CSV, in which all the rows between them are one cell.
            for inner in separator.join(row).split("\n")[1:] if line > start + 1 else ():
                if len(fields := inner.split(separator)) >= min(2, len(row)) and form.is_data(fields, []):
                    raise _BrokenQuotes(f"{path}, line {start}: a quote here takes in the rows below; close it")
            while row and not row[-1].strip():
                row.pop()
            if len(row) > most_fields:
                row[most_fields - 1 :] = [separator.join(row[most_fields - 1 :])]
            if row and not (row[0][:1] == "#" and re.match(_COMMENT, separator.join(row))):
                cells += row
                widths.append(len(row))
                lines.append(start)
            if len(lines) == _ROWS_AT_ONCE or line == start:
                text = pc.ascii_trim_whitespace(pa.array(cells, pa.string()))
                yield _Rows(text, np.array(widths, np.int32), np.array(lines, np.int32))
                cells, widths, lines = [], [], []
    except csv.Error as error:
        raise _BrokenQuotes(
            f'{path}, line {line}: not CSV: {error}. Close each quoted cell, and write a quote inside it as ""'
        ) from None


def _below_header(path: Path, form: Form) -> tuple[_Layout, Iterator[_Chunk]]:
    chunks = _read_chunks(path)
    for first in chunks:
        lines, numbers = first.filled_lines()
        if len(lines):
            break
    else:
        raise InputError(f"{path}: the file has no entries")
    sample = lines[:_SAMPLE_LINES].to_pylist()
    layout = _find_layout(sample, form)
    if layout.header:
        for row in range(layout.header_row):
            warn(f"{path}, line {numbers[row]}: taken as a title: {sample[row][:80]!r}")
        skipped = int(numbers[layout.header_row]) + 1 - first.first_line
        first = _Chunk(b"".join(first.text.split(b"\n", skipped)[skipped:]), first.first_line + skipped)
    return layout, chain([first], chunks)


def _table(path: Path, layout: _Layout, blocks: Iterable[_Rows]) -> Table:
    pieces, all_widths, all_lines = [], [], []  # for each block; a piece is a list of columns
    for cells, widths, lines in (rows for rows in blocks if len(rows.lines)):
        if widths.max() > MAX_COLUMNS:
            raise InputError(f"{path}, line {lines[widths.argmax()]}: more than the limit of {MAX_COLUMNS} columns")
        starts = widths.cumsum() - widths
        pieces.append([cells.take(pa.array(starts + i, mask=widths <= i)).fill_null("") for i in range(widths.max())])
        all_widths.append(widths.astype(np.uint8))
        all_lines.append(lines)
    if not pieces:
        raise InputError(f"{path}: the file has no entries")
    if len(layout.header or ()) > MAX_COLUMNS:
        raise InputError(f"{path}: the header has more than the limit of {MAX_COLUMNS} columns")
    columns = [
        pa.chunked_array([piece[index] if index < len(piece) else pa.repeat("", len(piece[0])) for piece in pieces])
        for index in range(max(len(layout.header or ()), *map(len, pieces)))
    ]
    return Table(path, layout.separator, layout.header, columns, np.concatenate(all_widths), np.concatenate(all_lines))
