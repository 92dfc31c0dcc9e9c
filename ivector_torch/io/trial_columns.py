"""Which column of a trial list or score file holds what: by its header, or else by its first rows."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ivector_torch.core.errors import InputError
from ivector_torch.core.trials import Label
from ivector_torch.io.layout import Form, Row, column_name
from ivector_torch.io.sides import SIDE_LETTERS, find_side_column
from ivector_torch.io.table import Table
from ivector_torch.io.times import refuse_times

_ENROLL = ("modelid", "model", "enroll", "enrol", "enrollment", "enrolment", "enrollid", "enrolid", "utt1", "file1")
_TEST = ("segmentid", "segment", "test", "testid", "utt2", "file2")
_LABEL = ("targettype", "label", "key", "trialtype", "type", "target")
_SCORE = ("llr", "score")
_WORDS = {
    **dict.fromkeys(("target", "tgt", "true"), Label.TARGET),
    **dict.fromkeys(("nontarget", "non-target", "imp", "impostor", "unknown", "false"), Label.NONTARGET),
    "known": Label.KNOWN,
    "spoof": Label.SPOOF,
}
_DIGITS = {"1": Label.TARGET, "0": Label.NONTARGET}
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)")
_ROWS_EXAMINED = 1000


class TrialColumns(NamedTuple):
    enroll: int
    test: int
    conditions: dict[str, int]
    label: int | None = None
    score: int | None = None
    test_side: int | None = None
    enroll_side: int | None = None


def _is_data(row: Row, below: list[Row]) -> bool:
    """Whether a row is a trial, even though its ids may be words such as `utt1` or `test`."""
    cells = [cell.lower() for cell in row]
    if len(cells) == 2:
        recurs = any(cell in other for other in below for cell in row)
        return column_name(cells[0]) in _ENROLL and (recurs or cells[0][-1].isdigit())
    if len(cells) < 2:
        return False
    values = {cell for cell in (cells[0], *cells[2:]) if cell in _WORDS or _NUMBER.fullmatch(cell)}
    if values == {"target"} and below:
        # `target` also names a column: beside `modelid`, or above labels that are spelled in another way.
        spelled_alike = any(cell.lower().endswith("target") for other in below for cell in other)
        return spelled_alike and column_name(cells[0]) not in ("modelid", "enrollid", "enrolid")
    # After a column called `label` or `score`, a word such as `known` or `1` is the name of a further one.
    if {*_LABEL[:-1], *_SCORE} & set(map(column_name, cells[2:4])):
        values &= {cells[0], cells[2]}
    return bool(values)


FORM = Form({*_ENROLL, *_TEST, *_LABEL[:-1], *_SCORE, "side", "condition"}, _is_data)


def read_labels(table: Table, column: int) -> np.ndarray:
    """−1 where the word is not a label."""
    words, codes = table.categories(column)
    meanings = _WORDS | _DIGITS
    return np.array([meanings.get(word.lower(), -1) for word in words], np.int8)[codes]


def find_columns(table: Table, scored: bool) -> TrialColumns:
    """With `scored`, one column must hold scores."""
    return _named(table, scored) if table.header else _positional(table, scored)


def _named(table: Table, scored: bool) -> TrialColumns:
    enroll, test, label, score = (table.find(*names) for names in (_ENROLL, _TEST, _LABEL, _SCORE))
    if enroll is None or test is None or (scored and score is None):
        needed = "enroll, test and score" if scored else "modelid and segmentid (or enroll and test)"
        raise InputError(f"{table.path}: the header needs the columns {needed}")
    last_needed = max(enroll, test, (score if scored else label) or 0)
    table.require_width(last_needed + 1, len(table.header), " ".join(table.header))
    refuse_times(table, "A trial cannot name a part of a recording; cut it with a manifest or segments")
    test_side = find_side_column(table, "", "test", "segment")
    enroll_side = find_side_column(table, "enroll", "enrol", "model")
    used = {enroll, test, label, score, test_side, enroll_side}
    others = {name: column for column, name in enumerate(table.header) if name and column not in used}
    if label is None:  # a key under a name of the user's own; beside scores, 1 and 0 may as well be decisions
        keys = [column for column in others.values() if (read_labels(table, column) >= 0).all()]
        if len(keys) > 1 and not scored:
            raise table.column_error(keys[0], "may be the key, but so may another; name the right one 'label'")
        label = keys[0] if keys and score is None else None
    elif scored and table.header[label] in ("type", "key") and (read_labels(table, label) < 0).all():
        label = None
    conditions = {name: column for name, column in others.items() if column != label}
    return TrialColumns(enroll, test, conditions, label, score, test_side, enroll_side)


def _positional(table: Table, scored: bool) -> TrialColumns:
    """Most rows decide the form, so that an error falls on the odd one."""
    if (table.widths <= 2 + scored).mean() > 0.5:
        table.require_width(2 + scored, 2 + scored, "enroll test score" if scored else "enroll test")
        return TrialColumns(0, 1, {}, score=2 if scored else None)
    head = table.head(_ROWS_EXAMINED)
    cells = [[cell.lower() for cell in head.text(column)] for column in range(len(head.columns))]

    def share(column: int, words: Collection[str]) -> float:
        return sum(cell in words for cell in cells[column]) / len(head)

    later = range(2, len(cells))
    # Of equally good columns the first is the label: words after the ids, then VoxCeleb's first column, then digits.
    candidates = [(share(column, _WORDS), column) for column in later]
    candidates += [(share(column, _WORDS | _DIGITS), column) for column in (0, *later)]
    best, column = max(candidates, key=lambda candidate: candidate[0])
    label = column if best >= 0.5 else None
    numbered_sides = label == 3 and not scored and set(cells[2]) <= {"1", "2"}
    side = 2 if label != 0 and (numbered_sides or share(2, SIDE_LETTERS) > 0.5) else None
    if label is None and side is None and not scored:
        label = 2  # where Kaldi has it, so that the error says what was expected there
    enroll, test = (1, 2) if label == 0 else (0, 1)
    others = [column for column in range(len(cells)) if column not in (enroll, test, label, side)]
    numeric = [column for column in others if share(column, set(filter(_NUMBER.fullmatch, cells[column]))) > 0.5]
    score: int | None
    if scored:
        score = _only_score(table, numeric, cells, label)
    else:  # a score file may serve as the key. Its scores are many, unlike the values of a condition
        score = next((column for column in numeric if 2 * len(set(cells[column])) > len(head)), None)
    form = "1|0 enroll test" if label == 0 else "enroll test target|nontarget [condition]"
    last_needed = max(test, label or 0, side or 0, (scored and score) or 0)
    table.require_width(last_needed + 1, len(cells), "enroll test score, with a label in each row" if scored else form)
    others = [column for column in others if column != score]
    conditions = {f"condition{number if number > 1 else ''}": column for number, column in enumerate(others, 1)}
    return TrialColumns(enroll, test, conditions, label, score, side)


def _only_score(table: Table, numeric: list[int], cells: list[list[str]], label: int | None) -> int:
    """The one column of numbers that is not the label."""
    like_labels = label is not None and all(set(cells[column]) <= _DIGITS.keys() for column in (label, *numeric))
    if len(numeric) != 1 or like_labels:
        raise InputError(
            f"{table.place(0)}: cannot tell which column is the score. "
            "Add a header that names the columns, with enroll, test and score among them"
        )
    return numeric[0]
