"""Trial lists in the forms of Kaldi, VoxCeleb, NIST and ASVspoof, and score files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivector_torch.core.errors import InputError
from ivector_torch.core.spans import spans
from ivector_torch.core.trials import Categories, Label, Trials
from ivector_torch.io.ids import IdIndex, with_side
from ivector_torch.io.sides import read_sides
from ivector_torch.io.table import Table, listed, read_table
from ivector_torch.io.trial_columns import FORM, TrialColumns, find_columns, read_labels

MAX_PAIRS = 50_000_000  # of "all pairs"
MAX_CONDITION_VALUES = 100  # a column with more, such as an id, is not a condition


def read_trials(path: Path) -> Trials:
    table = read_table(path, FORM)
    return _trials(table, find_columns(table, scored=False))


def read_scored_trials(path: Path) -> tuple[Trials, np.ndarray]:
    """The trials of a score file, with their labels if it has any, and their scores."""
    table = read_table(path, FORM)
    columns = find_columns(table, scored=True)
    assert columns.score is not None
    return _trials(table, columns), table.numbers(columns.score, "score")


def read_key_and_scores(key: Path | None, scores: Path) -> tuple[Trials, np.ndarray]:
    """Without a key, the score file is its own."""
    if key is None or key.resolve() == scores.resolve():
        trials, values = read_scored_trials(scores)
        if key is None and trials.labels is None:
            raise InputError(f"data.trials is missing: it names the key, since {scores} has no labels")
        return trials, values
    trials = read_trials(key)
    return trials, read_scores(scores, trials)


def _trials(table: Table, columns: TrialColumns) -> Trials:
    labels = None
    if columns.label is not None:
        labels = read_labels(table, columns.label)
        table.require(labels >= 0, "the label target or nontarget (or 1, 0, known, unknown, spoof)")
    groups = {name: Categories(*table.categories(column)) for name, column in columns.conditions.items()}
    groups = {name: group for name, group in groups.items() if len(group.names) <= MAX_CONDITION_VALUES}
    enroll, test = _ids(table, columns.enroll), _ids(table, columns.test)
    if columns.enroll_side is not None:
        enroll = _with_sides(enroll, read_sides(table, columns.enroll_side))
    sides = None if columns.test_side is None else read_sides(table, columns.test_side)
    if sides is not None and sides.any():
        test = _with_sides(test, sides)
    trials = Trials(enroll, test, labels, groups, table.path, table.lines, sides is not None and not sides.any())
    if labels is not None:
        pairs, is_target = trials.pair_codes(), labels == Label.TARGET
        if len(both := np.intersect1d(_distinct(pairs[is_target]), _distinct(pairs[~is_target]), assume_unique=True)):
            trial = int(np.flatnonzero(pairs == both[0])[-1])
            raise InputError(f"{trials.place(trial)}: {trials.describe(trial)} is listed as both target and nontarget")
    return trials


def _distinct(values: np.ndarray) -> np.ndarray:
    values.sort()
    return values[np.diff(values, prepend=-1) != 0]


def _ids(table: Table, column: int) -> Categories:
    names, codes = table.categories(column)
    if "" in names:
        table.require(codes != names.index(""), "an id in every column")
    return Categories(names if table.separator is None else [listed(name) for name in names], codes)


def _with_sides(calls: Categories, sides: np.ndarray) -> Categories:
    """Each id becomes `call_a` or `call_b`."""
    both = [with_side(name, side) for name in calls.names for side in (0, 1)]
    return Categories(both, 2 * calls.codes + sides).subset(np.arange(len(sides)))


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
    table = read_table(path, FORM)
    columns = find_columns(table, scored=True)
    assert columns.score is not None
    scores, scored = table.numbers(columns.score, "score"), _trials(table, columns._replace(label=None, conditions={}))
    lines = table.lines
    del table
    rows = _recode(scored.enroll, trials.enroll.names)
    tests = _recode(scored.test, trials.test.names, scored.only_side_a, trials.only_side_a)
    del scored
    found, wanted = np.where((rows < 0) | (tests < 0), -1, rows * len(trials.test.names) + tests), trials.pair_codes()
    if np.array_equal(found, wanted):
        return scores
    order = found.argsort()
    found, scores = found[order], scores[order]
    clash = np.flatnonzero((found[1:] == found[:-1]) & (found[1:] >= 0) & (scores[1:] != scores[:-1]))
    if len(clash):
        earlier, later = sorted(lines[order[clash[0] : clash[0] + 2]])
        raise InputError(f"{path}, line {later}: this pair has another score on line {earlier}")
    positions, ascending = np.empty(len(wanted), np.int64), wanted.argsort()  # sorted queries stay in the cache
    positions[ascending] = found.searchsorted(wanted[ascending]).clip(max=len(found) - 1)
    if len(missing := np.flatnonzero(found[positions] != wanted)):
        trial = int(missing[0])
        raise InputError(
            f"{trials.place(trial)}: {path} has no score for {trials.describe(trial)}; "
            f"{len(missing):,} of {len(trials):,} trials have none"
        )
    return scores[positions]


def _recode(found: Categories, wanted: list[str], found_is_a: bool = False, wanted_is_a: bool = False) -> np.ndarray:
    """The position of each found id among the wanted ones, or −1. A list whose sides are all a leaves them unsaid."""
    positions = {name: position for position, name in enumerate(wanted)}
    if missing := positions.keys() - set(found.names):
        spare = {with_side(name, 0) if found_is_a else name: name for name in found.names if name not in positions}
        index = IdIndex(spare)
        for name in sorted(missing):
            matches = (wanted_is_a and index.matches(with_side(name, 0))) or index.matches(name)
            if len(matches) == 1:
                positions[spare[matches[0]]] = positions[name]
    return np.array([positions.get(name, -1) for name in found.names], np.int64)[found.codes]


def write_scores(path: Path, trials: Trials, scores: np.ndarray) -> None:
    """`enroll test score`, with the shortest digits that give each value back."""
    sides = [(pa.array([f"{name} " for name in side.names]), side.codes) for side in (trials.enroll, trials.test)]
    with open(path, "wb") as file:
        for block in spans(len(trials), 2**16):
            ids = (names.take(codes[block]) for names, codes in sides)
            lines = pc.binary_join_element_wise(*ids, pc.cast(pa.array(scores[block]), pa.string()), "\n", "")
            _, offsets, text = lines.buffers()
            file.write(memoryview(text)[: np.frombuffer(offsets, np.int32)[len(lines)]])
