"""Columns that choose a channel of a recording, or a side of a call."""

import re

import numpy as np

from ivector_torch.io.table import Table

SIDE_LETTERS = {"a": 0, "b": 1}
_SIDE_WORDS = {*SIDE_LETTERS, "0", "1", "2"}


def read_channels(table: Table, column: int | None) -> list[int | None]:
    """Counted from 0, or A and B. None for an empty cell."""
    if column is None:
        return [None] * len(table)
    cells = [str(SIDE_LETTERS.get(cell.lower(), cell.removesuffix(".0"))) for cell in table.text(column)]
    valid = np.array([bool(re.fullmatch(r"[0-9]{0,2}", cell)) for cell in cells])
    table.require(valid, "a channel counted from 0, or A or B")
    return [int(cell) if cell else None for cell in cells]


def find_side_column(table: Table, *prefixes: str) -> int | None:
    """The column `side`, or a column `channel` that holds sides and not kinds of channel such as `telephone`."""
    side = table.find(*(f"{prefix}side" for prefix in prefixes))
    channel = table.find(*(prefix + name for prefix in prefixes for name in ("channel", "chan", "channelid")))
    if side is not None or channel is None:
        return side
    words = {word.lower() for word in table.categories(channel)[0]}
    return channel if words & _SIDE_WORDS and all(len(word) <= 1 for word in words) else None


def read_sides(table: Table, column: int) -> np.ndarray:
    """0 for side a and 1 for side b. Digits count from 1, as NIST's do, unless there is a 0."""
    written, codes = table.categories(column)
    words = [word.lower() for word in written]
    if set(words) == {"1"} and table.header and not table.header[column].endswith("side"):
        raise table.column_error(column, "holds only 1, which may be the first channel or the second; write a or b")
    meanings = SIDE_LETTERS | ({"0": 0, "1": 1} if "0" in words else {"1": 0, "2": 1})
    sides = np.array([meanings.get(word, -1) for word in words], np.int8)[codes]
    table.require(sides >= 0, "the side a or b")
    return sides
