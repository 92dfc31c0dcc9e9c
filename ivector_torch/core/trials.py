"""Who is who: lists of trials, held as arrays so that millions fit, and speakers' turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

Span = tuple[float, float]  # a start and an end, in seconds


class Label(IntEnum):
    NONTARGET = 0  # an unknown impostor, where a key tells the two kinds apart
    TARGET = 1
    KNOWN = 2  # SRE12: an impostor who is one of the enrolled speakers
    SPOOF = 3  # ASVspoof: synthetic or replayed speech, which is scored but is neither a target nor an impostor


class Categories(NamedTuple):
    names: list[str]
    codes: np.ndarray  # [trials], positions in `names`

    def subset(self, rows: np.ndarray) -> "Categories":
        """With only the names that those rows use."""
        used = np.bincount(self.codes[rows], minlength=len(self.names)) > 0
        return Categories(list(compress(self.names, used)), (used.cumsum() - 1)[self.codes[rows]])


@dataclass(frozen=True)
class Trials:
    enroll: Categories
    test: Categories
    labels: np.ndarray | None = None  # [trials] of Label; None without a key
    conditions: dict[str, Categories] = field(default_factory=dict)  # by column name
    path: Path | None = None
    lines: np.ndarray | None = None
    only_side_a: bool = False  # the list has a column of sides that names no side b, so its ids carry no side

    def __len__(self) -> int:
        return len(self.enroll.codes)

    def place(self, trial: int) -> str:
        return f"trial {trial + 1}" if self.lines is None else f"{self.path}, line {self.lines[trial]}"

    def describe(self, trial: int) -> str:
        return " ".join(side.names[side.codes[trial]] for side in (self.enroll, self.test))

    def pair_codes(self) -> np.ndarray:
        """One number per trial, equal for equal pairs of ids."""
        return self.enroll.codes.astype(np.int64) * len(self.test.names) + self.test.codes

    @property
    def bona_fide(self) -> np.ndarray | slice:
        """An index of the trials that are not spoofs."""
        if self.labels is None or self.labels.max() < Label.SPOOF:
            return slice(None)
        return self.labels != Label.SPOOF

    def without_spoofs(self) -> "Trials":
        rows = self.bona_fide
        if isinstance(rows, slice) or self.labels is None:
            return self
        return replace(
            self,
            enroll=self.enroll.subset(rows),
            test=self.test.subset(rows),
            labels=self.labels[rows],
            conditions={name: values.subset(rows) for name, values in self.conditions.items()},
            lines=None if self.lines is None else self.lines[rows],
        )


class Turn(NamedTuple):
    start: float  # in seconds from the start of the recording
    end: float
    speaker: str


class Reference(NamedTuple):
    """Who really spoke in one recording, and where that is scored."""

    turns: Sequence[Turn]
    unscored: Sequence[Span] = ()  # NIST's NOSCORE records
    regions: Sequence[Sequence[Span]] = ()  # only what lies in a span of each list is scored, such as a UEM's
    channel: str = "1"  # as its RTTM file has it. md-eval scores each channel by itself
