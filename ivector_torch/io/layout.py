"""What the first lines of a list say: what parts its fields, and whether it has a header."""

import csv
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

SAMPLE_LINES = 100
_HEADER_LINES = 5  # how far down a header may stand, below a title

Row = list[str]


class Form(NamedTuple):
    """What tells the header of one kind of list from its data."""

    column_names: Collection[str] = ()  # a header has two of these
    is_data: Callable[[Row, list[Row]], bool] = lambda row, below: True
    sufficient_names: Collection[str] = ()  # or one of these


class Layout(NamedTuple):
    separator: str | None  # None: any whitespace
    header: Row | None = None
    header_row: int = -1  # the rows above it are a title


def column_name(cell: str) -> str:
    """In lower case and without punctuation: `Utterance ID` is `utteranceid`."""
    return re.sub(r"[\W_]", "", cell).lower()


def find_layout(sample: list[str], form: Form) -> Layout:
    """A row that reads as data is never a header or a title, and no header stands below it."""
    best, most_known = Layout(_separator_of_rows(sample)), 0
    for position, line in enumerate(sample[:_HEADER_LINES]):
        separator = next((mark for mark in "\t;,|" if mark in line), None)
        header = split_line(line, separator)
        names = [column_name(cell) for cell in header]
        known = sum(name in form.column_names for name in names)
        suffices = any(name in form.sufficient_names for name in names) and bool(separator or len(names) == 1)
        if known <= most_known or not (known >= 2 or suffices):
            continue
        if len(header) == 1:
            separator = "\t"  # a cell is then a whole line, with its spaces and commas
        elif separator and not form.sufficient_names and not any(separator in row for row in sample[position + 1 :]):
            separator = None
        rows = [split_line(row, separator) for row in sample]
        below = rows[position + 1 :]
        # Any two words may be data in a list of two columns, unless it is a kind that always has a header.
        pairs_above = len(header) == 2 and not form.sufficient_names and any(len(row) == 2 for row in rows[:position])
        if not pairs_above and not any(form.is_data(row, below) for row in (*rows[:position], header)):
            best, most_known = Layout(separator, header, position), known
    return best


def split_line(line: str, separator: str | None) -> Row:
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
