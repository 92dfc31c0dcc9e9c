"""SIDEKIT's stages. Its M-step cannot be called alone, so it is left out."""

import os
import sys
import tempfile
from typing import Any
from unittest.mock import MagicMock

import numpy as np

from benchmarks.measure import Measurement, timed
from benchmarks.peers import COMPARED
from benchmarks.workload import Workload

# Its neural half needs torchaudio and more, and is not used here. Importing it also opens a log file in the folder.
sys.modules["sidekit.nnet"] = MagicMock()
os.environ["SIDEKIT"] = "libsvm=false"
with tempfile.TemporaryDirectory() as _folder:
    _home = os.getcwd()
    os.chdir(_folder)
    import sidekit
    from sidekit.factor_analyser import e_on_batch
    from sidekit.mixture import sum_log_probabilities

    os.chdir(_home)


def _ubm(work: Workload) -> Any:
    ubm = sidekit.Mixture()
    ubm.w, ubm.mu, ubm.invcov = (
        a.astype(np.float64) for a in (work.array("weights"), work.array("means"), 1 / work.array("variances"))
    )
    ubm._compute_all()
    return ubm


def posteriors(work: Workload) -> Measurement:
    ubm, features = _ubm(work), work.array("features")

    def collect() -> np.ndarray:
        counts = 0
        for frames in features:
            gamma, _ = sum_log_probabilities(ubm.compute_log_posterior_probabilities(frames))
            counts, _ = counts + gamma.sum(0), frames.T @ gamma
        return counts

    return timed(collect, work.frames)


def extraction(work: Workload) -> Measurement:
    """Its extraction and its E-step share this function, which takes one utterance at a time: a few are enough."""
    ubm, counts = _ubm(work), work.array("counts")[:COMPARED].astype(np.float64)
    first = (work.array("first")[:COMPARED] + counts[..., None] * ubm.mu).reshape(COMPARED, -1)
    whitened = (work.array("matrix") * np.sqrt(ubm.invcov)[..., None]).reshape(-1, work.rank)
    return timed(lambda: e_on_batch(counts, first.copy(), ubm, whitened)[0], COMPARED)


def e_step(work: Workload) -> Measurement:
    """Without the accumulation, which it does in another process: a lower bound."""
    return extraction(work)._replace(output=None)
