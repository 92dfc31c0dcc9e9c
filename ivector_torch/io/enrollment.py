"""Enrolment lists, which give the utterances of each model."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ivector_torch.core.errors import InputError
from ivector_torch.io.ids import with_side
from ivector_torch.io.layout import Form
from ivector_torch.io.sides import SIDE_LETTERS, find_side_column, read_sides
from ivector_torch.io.table import Table, listed, read_table
from ivector_torch.io.times import refuse_times

_MODEL = ("modelid", "model", "speakerid", "speaker", "spkid", "spk", "id")
_MEMBER = ("segmentid", "segment", "segments", "utteranceid", "utterance", "utterances", "uttid", "utt", "utts")
_MEMBER_FILE = ("path", "file", "filename", "filepath", "wav", "audio", "recording", "recordingid")
_FORM = Form(
    {*_MODEL, *_MEMBER, *_MEMBER_FILE, "side", "channel"},
    lambda row, below: len(row) > 1 and any(re.search(r"\d|\.\w", cell) for cell in row),
)


class Enrollment(NamedTuple):
    utterances: list[str]
    origin: str  # the file and line that first list the model


def read_enrollment(paths: Iterable[Path], ids: Collection[str] = ()) -> dict[str, Enrollment]:
    """From lines `model utt1 utt2 …` or `model utt1,utt2`, or NIST's `modelid segment side`. A model may have many.

    The corpus's `ids` tell an utterance from a side, and an id with a comma from two ids.
    """
    models: dict[str, Enrollment] = {}
    for path in paths:
        table = read_table(path, _FORM, fields=2)
        for row, (model, members) in enumerate(_named_rows(table, ids) if table.header else _plain_rows(table, ids)):
            if not (model and members):
                raise InputError(f"{table.place(row)}: expected a model and its utterances")
            models.setdefault(listed(model), Enrollment([], table.place(row))).utterances.extend(members)
    return {model: Enrollment(list(dict.fromkeys(names)), origin) for model, (names, origin) in models.items()}


def _plain_rows(table: Table, ids: Collection[str]) -> Iterable[tuple[str, list[str]]]:
    table.require_width(2, 2, "model utterance …")
    rows = [_members(cell, table.separator, ids) for cell in table.text(1)]
    if all(len(row) == 2 and row[1].lower() in SIDE_LETTERS and row[1] not in ids for row in rows):
        rows = [[with_side(call, SIDE_LETTERS[side.lower()])] for call, side in rows]
    return zip(table.text(0), rows, strict=True)


def _named_rows(table: Table, ids: Collection[str]) -> Iterable[tuple[str, list[str]]]:
    model, member = table.find(*_MODEL), table.find(*_MEMBER, *_MEMBER_FILE)
    if model is None or member is None:
        raise InputError(f"{table.path}: the header needs the columns modelid and segment")
    refuse_times(table, "A model cannot name a part of a recording; cut it with a manifest or segments")
    # Columns such as `utt`, `utt2` and `utt3` each hold a member.
    stem = table.header[member]
    columns = [table.text(i) for i, name in enumerate(table.header) if name.rstrip("0123456789") == stem]
    rows = [
        [name for cell in cells for name in _members(cell, table.separator, ids)]
        for cells in zip(*columns, strict=True)
    ]
    if (column := find_side_column(table, "")) is not None:
        sides = read_sides(table, column).tolist()
        rows = [[with_side(call, side) for call in row] for row, side in zip(rows, sides, strict=True)]
    return zip(table.text(model), rows, strict=True)


def _members(cell: str, separator: str | None, ids: Collection[str]) -> list[str]:
    if listed(cell) in ids:
        return [listed(cell)]
    fields = [listed(field.strip(' "')) for field in cell.split(separator)]
    return [name for field in fields for name in ([field] if field in ids else field.split(",")) if name]
