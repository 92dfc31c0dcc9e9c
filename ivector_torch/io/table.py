"""Text lists as people save them, read column by column at millions of lines a second."""

import codecs
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivector_torch.errors import InputError

MAX_LINE_BYTES = 2**24
MAX_COLUMNS = 64
_CHUNK_BYTES = 2**22
_TITLE_LINES = 5  # how far down a header may stand


def listed(name: str) -> str:
    """An id as list files spell it: whitespace, which would split the line, is percent-encoded."""
    return re.sub(r"[ \t-\r]", lambda match: quote(match[0]), name)


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str | None  # None: any whitespace
    header: list[str] | None  # in lower case, without punctuation
    columns: list[pa.ChunkedArray]  # of text, empty where a row is short
    widths: np.ndarray  # the number of fields in each row
    lines: np.ndarray  # each row's line number

    def __len__(self) -> int:
        return len(self.lines)

    def head(self, rows: int) -> "Table":
        columns = [column[:rows] for column in self.columns]
        return Table(self.path, self.separator, self.header, columns, self.widths[:rows], self.lines[:rows])

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def require(self, good: np.ndarray, expected: str) -> None:
        """Refuse the file at the first row that is not `good`."""
        if good.all():
            return
        row, others = int(good.argmin()), int((~good).sum()) - 1
        found = " ".join(column[row].as_py() for column in self.columns).strip()
        notes = f" ({others:,} more lines are like it)" if others else ""
        notes += ". If this line is a title, start it with '# '" if row == 0 and not others and len(self) > 1 else ""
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

    def split(self, rest: str) -> list[str]:
        """The ids in a last field that took the rest of its line."""
        return [listed(name) for field in rest.split(self.separator) if (name := field.strip(' "'))]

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
        """The column that the header calls by one of `names`."""
        return next((self.header.index(name) for name in names if self.header and name in self.header), None)


def read_table(
    path: Path, header_words: Collection[str] = (), fields: int | None = None, key_words: Collection[str] = ()
) -> Table:
    """Read rows split by whitespace, semicolons or commas. Empty rows and lines that start with "# " are skipped.

    A line near the top with two of `header_words`, or one of `key_words`, is the header. Any title above it is skipped.
    With `fields`, the last one takes the rest of the line.
    """
    header, separator = None, None
    pieces: list[list[pa.Array]] = []
    all_widths, all_lines = [], []
    for lines, numbers in _filled_lines(path):
        if not pieces:
            header, separator, skip = _layout(lines[: 4 * _TITLE_LINES].to_pylist(), header_words, key_words)
            lines, numbers = lines[skip:], numbers[skip:]
        columns, widths = _split(lines, separator, fields)
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"{path}, line {numbers[widths.argmax()]}: more than the limit of {MAX_COLUMNS} columns")
        pieces.append(columns)
        all_widths.append(widths.astype(np.uint8))
        all_lines.append(numbers)
    if not sum(map(len, all_lines)):
        raise InputError(f"{path}: the file has no entries")
    count = max(len(header or ()), *map(len, pieces))
    columns = [
        pa.chunked_array([part[i] if i < len(part) else pa.repeat("", len(part[0])) for part in pieces if len(part[0])])
        for i in range(count)
    ]
    return Table(path, separator, header, columns, np.concatenate(all_widths), np.concatenate(all_lines))


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that hold something, with their numbers."""
    return [
        pair for lines, numbers in _filled_lines(path) for pair in zip(numbers.tolist(), lines.to_pylist(), strict=True)
    ]


def _filled_lines(path: Path) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Chunks of trimmed lines that hold something, with their line numbers."""
    if not path.exists() or path.is_dir():
        raise InputError(f"{path}: no such file")
    first = 1
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            rest = file.readline(MAX_LINE_BYTES)
            if len(rest) == MAX_LINE_BYTES:
                line = first + chunk.count(b"\n")
                raise InputError(f"{path}, line {line}: longer than the limit of {MAX_LINE_BYTES:,} bytes")
            chunk += rest
            if b"\r" in chunk:
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not chunk.isascii() or b"\0" in chunk:
                chunk = _checked(chunk.replace(codecs.BOM_UTF8, b""), path, first)
            ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + 1
            offsets = np.concatenate([[0], ends, [len(chunk)]]).astype(np.int32)
            lines = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(chunk))
            lines = pc.ascii_rtrim(pc.ascii_ltrim(lines, " "), " \t\n;,")
            filled = pc.greater(pc.binary_length(lines), 0)
            if b"#" in chunk:  # an id may start with # too, so a comment needs a space or a second one
                filled = pc.and_not(filled, pc.match_substring_regex(lines, r"^#($|[#\s])"))
            numbers = first + pc.indices_nonzero(filled).to_numpy().astype(np.int32)
            first += len(ends)
            if len(numbers):
                yield lines.filter(filled), numbers


def _checked(chunk: bytes, path: Path, first_line: int) -> bytes:
    try:
        chunk.decode()
        position = chunk.find(b"\0")
    except UnicodeDecodeError as error:
        position = error.start
    if position >= 0:
        line = first_line + chunk.count(b"\n", 0, position)
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8")
    return chunk


def _layout(
    sample: list[str], header_words: Collection[str], key_words: Collection[str]
) -> tuple[list[str] | None, str | None, int]:
    """The header, the separator (None for any whitespace) and the number of lines before the rows."""
    for row, line in enumerate(sample[:_TITLE_LINES]):
        separator = next((mark for mark in "\t;,|" if mark in line), None)
        names = [re.sub(r"[\W_]", "", name).lower() for name in line.split(separator)]
        known, keyed = sum(name in header_words for name in names), any(name in key_words for name in names)
        if known >= 2 or (keyed and (separator or len(names) == 1)):
            if key_words:  # a spreadsheet, whose cells may hold spaces
                return names, separator or ("\t" if len(names) == 1 else None), row + 1
            parts_rows = separator and any(separator in below for below in sample[row + 1 :])
            return names, separator if parts_rows else None, row + 1
    for mark in ";,":
        # An id or a path may hold a comma, but then whitespace alone still parts the fields of most lines.
        parted = sum(bool(re.match(rf'\s*("[^"]*"|[^\s{mark}]+) *{mark}', line)) for line in sample)
        spaced = sum(bool(re.match(rf"\s*\S*[^\s{mark}]\s+[^\s{mark}]", line)) for line in sample)
        if 2 * parted > len(sample) and parted > spaced:
            return None, mark, 0
    return None, None, 0


def _split(lines: pa.Array, separator: str | None, fields: int | None) -> tuple[list[pa.Array], np.ndarray]:
    limit = MAX_COLUMNS if fields is None else fields - 1
    if separator is None:
        rows = pc.ascii_split_whitespace(pc.ascii_ltrim_whitespace(lines), max_splits=limit)
    else:
        # A separator between quotes belongs to the field, so the others are marked first.
        field = rf'( *"(?:[^"]|"")*" *|[^{separator}]*)[{separator}]'
        marked = pc.replace_substring_regex(pc.binary_join_element_wise(lines, "", separator), field, "\\1\0")
        rows = pc.split_pattern(pc.ascii_rtrim(marked, "\0"), "\0", max_splits=limit)
    cells, offsets = rows.values, rows.offsets.to_numpy()
    if separator is not None:
        cells = pc.replace_substring(pc.ascii_trim_whitespace(cells), "\0", separator)
    if len(cells) and pc.any(pc.starts_with(cells, '"')).as_py():
        cells = pc.replace_substring(pc.replace_substring_regex(cells, r'^"(.*)"$', r"\1"), '""', '"')
    widths = np.diff(offsets)
    columns = []
    for index in range(widths.max(initial=1)):
        short = widths <= index
        column = cells.take(pa.array(offsets[:-1] + index, mask=short if short.any() else None))
        columns.append(column.fill_null("") if short.any() else column)
    return columns, widths
