"""Trial lists in the forms of Kaldi, VoxCeleb, NIST and ASVspoof, and score files."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivector_torch.core.errors import InputError
from ivector_torch.core.trials import Categories, Label, Trials
from ivector_torch.io.lists.columns import SIDE_LETTERS, IdIndex, find_side_column, read_sides, refuse_times, with_side
from ivector_torch.io.lists.table import Form, Row, Table, column_name, listed, read_table

MAX_PAIRS = 50_000_000  # of "all pairs"
MAX_CONDITION_VALUES = 100  # a column with more, such as an id, is not a condition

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


class _TrialColumns(NamedTuple):
    enroll: int
    test: int
    conditions: dict[str, int]
    label: int | None = None
    score: int | None = None
    sides: tuple[int | None, int | None] = None, None  # of the enrolment, and of the test


def read_trials(path: Path) -> Trials:
    return _trials(*_read(path, scored=False))


def read_scored_trials(path: Path, only_ids: bool = False) -> tuple[Trials, np.ndarray]:
    """The trials of a score file, with their labels and conditions unless `only_ids` are wanted, and their scores."""
    table, columns = _read(path, scored=True)
    assert columns.score is not None
    scores = table.numbers(columns.score, "score")
    return _trials(table, columns._replace(label=None, conditions={}) if only_ids else columns), scores


def read_key_and_scores(key: Path | None, scores: Path) -> tuple[Trials, np.ndarray]:
    """Without a key, the score file is its own."""
    if key is None or key.resolve() == scores.resolve():
        trials, values = read_scored_trials(scores)
        if key is None and trials.labels is None:
            raise InputError(f"data.trials is missing: it names the key, since {scores} has no labels")
        return trials, values
    trials = read_trials(key)
    return trials, read_scores(scores, trials)


def _trials(table: Table, columns: _TrialColumns) -> Trials:
    labels = None
    if columns.label is not None:
        labels = _read_labels(table, columns.label)
        table.require(labels >= 0, "the label target or nontarget (or 1, 0, known, unknown, spoof)")
    groups = {name: Categories(*table.categories(column)) for name, column in columns.conditions.items()}
    groups = {name: group for name, group in groups.items() if len(group.names) <= MAX_CONDITION_VALUES}
    enroll_sides, test_sides = (None if column is None else read_sides(table, column) for column in columns.sides)
    only_side_a = test_sides is not None and not test_sides.any()
    enroll = _ids(table, columns.enroll, enroll_sides)
    test = _ids(table, columns.test, None if only_side_a else test_sides)
    trials = Trials(enroll, test, labels, groups, table.path, table.lines, only_side_a)
    if labels is not None:
        pairs, is_target = trials.pair_codes(), labels == Label.TARGET
        if (is_both := ~is_target & np.asarray(pc.is_in(pairs, pa.array(pairs[is_target])))).any():
            trial = int(is_both.argmax())
            raise InputError(f"{trials.place(trial)}: {trials.describe(trial)} is listed as both target and nontarget")
    return trials


def _ids(table: Table, column: int, sides: np.ndarray | None) -> Categories:
    """With `sides`, each id becomes `call_a` or `call_b`."""
    names, codes = table.categories(column)
    if "" in names:
        table.require(codes != names.index(""), "an id in every column")
    names = names if table.separator is None else [listed(name) for name in names]
    if sides is None:
        return Categories(names, codes)
    both = [with_side(name, side) for name in names for side in (0, 1)]
    return Categories(both, 2 * codes + sides).subset(np.arange(len(sides)))


def all_pairs(ids: Sequence[str], speakers: Sequence[str], source: Path) -> Trials:
    """Every unordered pair of different utterances."""
    count = len(ids) * (len(ids) - 1) // 2
    if not 0 < count <= MAX_PAIRS:
        raise InputError(
            f"{source}: all pairs of {len(ids):,} utterances are {count:,} trials, outside 1 to {MAX_PAIRS:,}. "
            "Give a list with data.trials"
        )
    enroll, test = (side.astype(np.int32) for side in np.triu_indices(len(ids), 1))
    numbers = np.unique(speakers, return_inverse=True)[1].astype(np.int32)
    names = [listed(name) for name in ids]
    labels = (numbers[enroll] == numbers[test]).astype(np.int8)
    return Trials(Categories(names[:-1], enroll), Categories(names[1:], test - 1), labels, path=source)


def read_scores(path: Path, trials: Trials) -> np.ndarray:
    """The score of each trial, joined by id. Scores of other pairs are ignored, and so are the file's own labels."""
    scored, scores = read_scored_trials(path, only_ids=True)
    rows = _recode(scored.enroll, trials.enroll.names)
    tests = _recode(scored.test, trials.test.names, scored.only_side_a, trials.only_side_a)
    given, wanted = np.where((rows < 0) | (tests < 0), -1, rows * len(trials.test.names) + tests), trials.pair_codes()
    if np.array_equal(given, wanted):
        return scores
    order = given.argsort()
    given, scores = given[order], scores[order]
    clash = np.flatnonzero((given[1:] == given[:-1]) & (given[1:] >= 0) & (scores[1:] != scores[:-1]))
    if len(clash):
        earlier, later = sorted(np.asarray(scored.lines)[order[clash[0] : clash[0] + 2]])
        raise InputError(f"{path}, line {later}: this pair has another score on line {earlier}")
    positions, ascending = np.empty(len(wanted), np.int64), wanted.argsort()  # sorted queries stay in the cache
    positions[ascending] = given.searchsorted(wanted[ascending]).clip(max=len(given) - 1)
    if len(missing := np.flatnonzero(given[positions] != wanted)):
        trial = int(missing[0])
        raise InputError(
            f"{trials.place(trial)}: {path} has no score for {trials.describe(trial)}; "
            f"{len(missing):,} of {len(trials):,} trials have none"
        )
    return scores[positions]


def _recode(given: Categories, wanted: list[str], given_is_a: bool = False, wanted_is_a: bool = False) -> np.ndarray:
    """The position of each given id among the wanted ones, or −1. A list whose sides are all a leaves them unsaid."""
    positions = {name: position for position, name in enumerate(wanted)}
    if missing := positions.keys() - set(given.names):
        spare = {with_side(name, 0) if given_is_a else name: name for name in given.names if name not in positions}
        index = IdIndex(spare)
        for name in sorted(missing):
            matches = (wanted_is_a and index.matches(with_side(name, 0))) or index.matches(name)
            if len(matches) == 1:
                positions[spare[matches[0]]] = positions[name]
    return np.array([positions.get(name, -1) for name in given.names], np.int64)[given.codes]


def write_scores(path: Path, trials: Trials, scores: np.ndarray) -> None:
    """`enroll test score`, with the shortest digits that give each value back."""
    sides = [(pa.array([f"{name} " for name in side.names]), side.codes) for side in (trials.enroll, trials.test)]
    with open(path, "wb") as file:
        for block in (slice(start, start + 2**16) for start in range(0, len(trials), 2**16)):
            ids = (names.take(codes[block]) for names, codes in sides)
            lines = pc.binary_join_element_wise(*ids, pc.cast(pa.array(scores[block]), pa.string()), "\n", "")
            _, offsets, text = lines.buffers()
            file.write(memoryview(text)[: np.frombuffer(offsets, np.int32)[len(lines)]])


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


def _read_labels(table: Table, column: int) -> np.ndarray:
    """−1 where the word is not a label."""
    words, codes = table.categories(column)
    meanings = _WORDS | _DIGITS
    return np.array([meanings.get(word.lower(), -1) for word in words], np.int8)[codes]


def _read(path: Path, scored: bool) -> tuple[Table, _TrialColumns]:
    """With `scored`, one column must hold scores."""
    table = read_table(path, Form({*_ENROLL, *_TEST, *_LABEL[:-1], *_SCORE, "side", "condition"}, _is_data))
    return table, _named(table, scored) if table.header else _positional(table, scored)


def _named(table: Table, scored: bool) -> _TrialColumns:
    enroll, test, label, score = (table.find(*names) for names in (_ENROLL, _TEST, _LABEL, _SCORE))
    if enroll is None or test is None or (scored and score is None):
        needed = "enroll, test and score" if scored else "modelid and segmentid (or enroll and test)"
        raise InputError(f"{table.path}: the header needs the columns {needed}")
    last_needed = max(enroll, test, (score if scored else label) or 0)
    table.require_width(last_needed + 1, len(table.header), " ".join(table.header))
    refuse_times(table, "A trial cannot name a part of a recording; cut it with a manifest or segments")
    sides = find_side_column(table, "enroll", "enrol", "model"), find_side_column(table, "", "test", "segment")
    used = {enroll, test, label, score, *sides}
    others = {name: column for column, name in enumerate(table.header) if name and column not in used}
    if label is None:  # a key under a name of the user's own; beside scores, 1 and 0 may as well be decisions
        keys = [column for column in others.values() if (_read_labels(table, column) >= 0).all()]
        if len(keys) > 1 and not scored:
            raise table.column_error(keys[0], "may be the key, but so may another; name the right one 'label'")
        label = keys[0] if keys and score is None else None
    elif scored and table.header[label] in ("type", "key") and (_read_labels(table, label) < 0).all():
        label = None
    conditions = {name: column for name, column in others.items() if column != label}
    return _TrialColumns(enroll, test, conditions, label, score, sides)


def _positional(table: Table, scored: bool) -> _TrialColumns:
    """Most rows decide the form, so that an error falls on the odd one."""
    if (table.widths <= 2 + scored).mean() > 0.5:
        table.require_width(2 + scored, 2 + scored, "enroll test score" if scored else "enroll test")
        return _TrialColumns(0, 1, {}, score=2 if scored else None)
    cells = [[cell.lower() for cell in column[:_ROWS_EXAMINED].to_pylist()] for column in table.columns]

    def share(column: int, words: Collection[str]) -> float:
        return sum(cell in words for cell in cells[column]) / len(cells[0])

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
    if scored:
        like_labels = label is not None and all(set(cells[column]) <= _DIGITS.keys() for column in (label, *numeric))
        if len(numeric) != 1 or like_labels:
            raise InputError(
                f"{table.place(0)}: cannot tell which column is the score. "
                "Add a header that names the columns, with enroll, test and score among them"
            )
    # A score file may serve as the key. Its scores are many, unlike the values of a condition.
    score = next((column for column in numeric if scored or 2 * len(set(cells[column])) > len(cells[0])), None)
    form = "1|0 enroll test" if label == 0 else "enroll test target|nontarget [condition]"
    last_needed = max(test, label or 0, side or 0, (scored and score) or 0)
    table.require_width(last_needed + 1, len(cells), "enroll test score, with a label in each row" if scored else form)
    others = [column for column in others if column != score]
    conditions = {f"condition{number if number > 1 else ''}": column for number, column in enumerate(others, 1)}
    return _TrialColumns(enroll, test, conditions, label, score, (None, side))
