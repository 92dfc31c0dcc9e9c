"""Trial lists in the forms of Kaldi, VoxCeleb and NIST, and score files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivector_torch.errors import InputError
from ivector_torch.io.table import Table, listed, read_table
from ivector_torch.spans import spans
from ivector_torch.trials import Categories, Label, Trials

MAX_PAIRS = 50_000_000  # of "all pairs"
MAX_CONDITION_VALUES = 100  # a column with more, such as an id, is not a condition

_ENROLL = ("modelid", "model", "enroll", "enrol", "enrollment", "enrolment", "enrollid", "utt1", "file1")
_TEST = ("segmentid", "segment", "test", "testid", "utt2", "file2")
_LABEL = ("targettype", "label", "key", "type", "target")
_SCORE = ("llr", "score")
_HEADER_WORDS = {*_ENROLL, *_TEST, *_LABEL[:-1], *_SCORE, "side", "condition"}
_WORDS = {
    **dict.fromkeys(("target", "tgt", "true"), Label.TARGET),
    **dict.fromkeys(("nontarget", "non-target", "imp", "impostor", "unknown", "false"), Label.NONTARGET),
    "known": Label.KNOWN,
}
_DIGITS = {"1": Label.TARGET, "0": Label.NONTARGET}
_SIDES = {"a": "a", "b": "b", "1": "a", "2": "b"}


def read_trials(path: Path) -> Trials:
    table = read_table(path, _HEADER_WORDS)
    enroll, test, label, conditions = _named_columns(table) if table.header else _positional_columns(table)
    labels = None
    if label is not None:
        labels = _labels(table, label, _WORDS | _DIGITS)
        table.require(labels >= 0, "the label target or nontarget (or 1, 0, known, unknown)")
    groups = {name: Categories(*table.categories(column)) for name, column in conditions.items()}
    groups = {name: group for name, group in groups.items() if len(group.names) <= MAX_CONDITION_VALUES}
    trials = Trials(_ids(table, enroll), _test_ids(table, test), labels, groups, path, table.lines)
    if labels is not None:
        pairs, is_target = trials.pair_codes(), labels == Label.TARGET
        if len(both := np.intersect1d(_distinct(pairs[is_target]), _distinct(pairs[~is_target]), assume_unique=True)):
            trial = int(np.flatnonzero(pairs == both[0])[-1])
            raise InputError(f"{trials.place(trial)}: {trials.describe(trial)} is listed as both target and nontarget")
    return trials


def _distinct(values: np.ndarray) -> np.ndarray:
    values.sort()
    return values[np.diff(values, prepend=-1) != 0]


def _named_columns(table: Table) -> tuple[int, int, int | None, dict[str, int]]:
    assert table.header
    enroll, test, label = table.find(*_ENROLL), table.find(*_TEST), table.find(*_LABEL)
    if enroll is None or test is None:
        raise InputError(f"{table.path}: the header needs the columns modelid and segmentid (or enroll and test)")
    table.require_width(max(enroll, test, label or 0) + 1, len(table.header), " ".join(table.header))
    used = {enroll, test, label, table.find("side")}
    others = {name: column for column, name in enumerate(table.header) if name and column not in used}
    if label is None:  # a key under a name of the user's own
        label = next(
            (column for column in others.values() if (_labels(table, column, _WORDS | _DIGITS) >= 0).all()), None
        )
    return enroll, test, label, {name: column for name, column in others.items() if column != label}


def _positional_columns(table: Table) -> tuple[int, int, int | None, dict[str, int]]:
    """Most lines decide the form, so that the error falls on the odd one."""
    if (table.widths <= 2).mean() > 0.5:
        table.require_width(2, 2, "enroll test")
        return 0, 1, None, {}
    conditions = {"condition": 3} if len(table.columns) > 3 else {}
    head = table.head(1000)
    if (_labels(head, 2, _WORDS) >= 0).mean() < 0.5 <= (_labels(head, 0, _DIGITS | _WORDS) >= 0).mean():
        table.require_width(3, 4, "1|0 enroll test")
        return 1, 2, 0, conditions
    table.require_width(3, 4, "enroll test target|nontarget [condition]")
    return 0, 1, 2, conditions


def _labels(table: Table, column: int, meanings: dict[str, Label]) -> np.ndarray:
    """−1 where the word is not a label."""
    words, codes = table.categories(column)
    return np.array([meanings.get(word.lower(), -1) for word in words], np.int8)[codes]


def _ids(table: Table, column: int) -> Categories:
    names, codes = table.categories(column)
    if "" in names:
        table.require(codes != names.index(""), "an id in every column")
    return Categories(names if table.separator is None else [listed(name) for name in names], codes)


def _test_ids(table: Table, column: int) -> Categories:
    """Where a NIST table uses both sides of its calls, a test is named `segment_a` or `segment_b`."""
    segments, side = _ids(table, column), table.find("side")
    if side is None:
        return segments
    words, codes = table.categories(side)
    table.require(np.array([word.lower() in _SIDES for word in words])[codes], "the side a or b")
    second = np.array([_SIDES[word.lower()] == "b" for word in words])[codes]
    if not second.any():
        return segments
    used, codes = np.unique(2 * segments.codes.astype(np.int64) + second, return_inverse=True)
    return Categories([f"{segments.names[code // 2]}_{'ab'[code % 2]}" for code in used.tolist()], codes)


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


def _score_table(path: Path) -> tuple[Table, int, int, int]:
    """With the columns of the enrolment, the test and the score."""
    table = read_table(path, _HEADER_WORDS)
    enroll, test, score = [table.find(*names) for names in (_ENROLL, _TEST, _SCORE)] if table.header else [0, 1, 2]
    if enroll is None or test is None or score is None:
        raise InputError(f"{path}: the header needs the columns enroll, test and score")
    table.require_width(max(enroll, test, score) + 1, max(3, len(table.header or ())), "enroll test score")
    return table, enroll, test, score


def read_scored_trials(path: Path) -> Trials:
    """The trials of a score file, without a key."""
    table, enroll, test, _ = _score_table(path)
    return Trials(_ids(table, enroll), _test_ids(table, test), path=path, lines=table.lines)


def read_scores(path: Path, trials: Trials) -> np.ndarray:
    """The score of each trial, joined by id. Scores of other pairs are ignored."""
    table, enroll, test, score = _score_table(path)
    scores = table.numbers(score, "score")
    rows, tests = _recode(_ids(table, enroll), trials.enroll), _recode(_test_ids(table, test), trials.test)
    lines = table.lines
    del table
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


def _recode(found: Categories, known: Categories) -> np.ndarray:
    positions = {name: position for position, name in enumerate(known.names)}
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
