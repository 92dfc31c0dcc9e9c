"""A list of trials, held as arrays so that millions fit."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Label(IntEnum):
    NONTARGET = 0  # an unknown impostor, where a key tells the two kinds apart
    TARGET = 1
    KNOWN = 2  # SRE12: an impostor who is one of the enrolled speakers


class Categories(NamedTuple):
    names: list[str]
    codes: np.ndarray  # [trials], positions in `names`


@dataclass(frozen=True)
class Trials:
    enroll: Categories
    test: Categories
    labels: np.ndarray | None = None  # [trials] of Label; None without a key
    conditions: dict[str, Categories] = field(default_factory=dict)  # by column name
    path: Path | None = None
    lines: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.enroll.codes)

    def place(self, trial: int) -> str:
        return f"trial {trial + 1}" if self.lines is None else f"{self.path}, line {self.lines[trial]}"

    def describe(self, trial: int) -> str:
        return " ".join(side.names[side.codes[trial]] for side in (self.enroll, self.test))

    def pair_codes(self) -> np.ndarray:
        """One number per trial, equal for equal pairs of ids."""
        return self.enroll.codes.astype(np.int64) * len(self.test.names) + self.test.codes
