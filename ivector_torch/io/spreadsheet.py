"""Writing a CSV file whose text a spreadsheet neither runs nor changes."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

Cell = str | float | None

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
