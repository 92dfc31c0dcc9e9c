"""Threads may share a system or have one each, and get what one thread gets."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

# A process of its own, so that a deadlock ends in a time-out, and so that torch's pool has several threads.
SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch

from ivector_torch import IVectorSystem

torch.set_num_threads(2)
sys.setswitchinterval(1e-5)
sharing, model, *files = sys.argv[1:]
shared, start = IVectorSystem.load(model), Barrier(4)


def work(_):
    start.wait()
    system = shared if sharing == "shared" else IVectorSystem.load(model)
    with torch.no_grad():
        return system.embed(files), system.compare(files[:2], files)


with ThreadPoolExecutor(4) as pool:
    results = list(pool.map(work, range(4)))
alone = IVectorSystem.load(model)
for result in results:
    torch.testing.assert_close(result, (alone.embed(files), alone.compare(files[:2], files)), atol=2e-3, rtol=2e-3)
"""


@pytest.mark.parametrize("sharing", ["shared", "one each"])
def test_threads_that_start_together_get_the_results_of_one(sharing, recordings):
    line = [sys.executable, "-c", SCRIPT, sharing, "bundled", *map(str, recordings[:4])]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}  # idle threads that spin would slow it tenfold
    done = subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
