"""What is measured: the stages, the sizes, and the files that every tool reads."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

SIZES = {"tiny": (32, 39, 20), "small": (256, 60, 100), "medium": (1024, 39, 400), "large": (2048, 72, 600)}
PEERS = ("kaldi", "sidekit", "textbook")
RATE = 16000
PLDA_VECTORS, PLDA_SPEAKERS, PLDA_DIMENSION, PLDA_ITERATIONS = 20_000, 2_000, 200, 10
SCORED_VECTORS = 1000  # each against each: a million trials


class Stage(NamedTuple):
    unit: str
    tolerance: float  # of the relative difference between two tools' outputs
    depends_on: str  # "length", "size" or "nothing": each is run once per value of what it depends on
    beside: str | None = None  # the peers' stage, if it has another name


STAGES = {
    "mfcc": Stage("frame", 0.05, "length"),  # the tools differ in the pre-emphasis of a frame's first sample
    "ubm_pass": Stage("frame", 1e-3, "length"),
    "posteriors": Stage("frame", 0.15, "length"),  # Kaldi prunes them
    "shortlists": Stage("frame", 0.2, "length", beside="posteriors"),  # and here we do too, in another way
    "e_step": Stage("utterance", 1e-3, "length"),
    "m_step": Stage("iteration", 1e-2, "size"),
    "extraction": Stage("utterance", 1e-3, "length"),
    "plda_training": Stage("fit", 0.02, "nothing"),  # ten iterations from different starts
    "plda_scoring": Stage("trial", 1e-3, "nothing"),
    "eer": Stage("score", 1e-3, "nothing"),
}


class Workload(NamedTuple):
    folder: Path
    components: int
    dimension: int
    rank: int
    seconds: int  # per utterance
    device: str
    threads: int = 1

    @property
    def utterances(self) -> int:
        return max(16, min(512, 2560 // self.seconds, 2 * self.components))

    @property
    def frames(self) -> int:
        return self.utterances * (100 * self.seconds - 2)

    def array(self, name: str) -> np.ndarray:
        return np.load(self.folder / f"{name}.npy")

    def operations(self, stage: str) -> float | None:
        """The floating-point operations per unit that the exact computation needs, using symmetry."""
        c, d, r = self.components, self.dimension, self.rank
        return {
            "ubm_pass": 4 * c * (2 * d + 1),
            "posteriors": 2 * c * (3 * d + 2),
            "e_step": 2 * c * r * r + 4 * c * d * r + r**3,
            "m_step": c * (r**3 / 3 + 4 * d * r * r),
            "extraction": c * r * r + 2 * c * d * r + r**3 / 3,
        }.get(stage)
