"""Real processes under torchrun, on this machine's loopback interface."""

import os
import subprocess
import sys
import time

import psutil
import pytest
from helpers import ROOT, SMALL, close, scores_of, train_with

from ivector_torch import IVectorSystem


def torchrun(processes, *keys):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    line = [*launcher, f"--nproc-per-node={processes}", "-m", "ivector_torch.train", "device=cpu", *SMALL, *keys]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    return subprocess.Popen(
        line, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.fixture(scope="module")
def keys(corpus, tmp_path_factory):
    """The source fills one shard and part of a second, so that shares are uneven, and with three processes empty."""
    source, paths = tmp_path_factory.mktemp("uneven"), sorted((corpus / "source").glob("*/*.wav"))
    (source / "wav.scp").write_text("".join(f"r{i} {path}\n" for i, path in enumerate(paths)))
    halves = [(f"u{i}-{j}", i, j) for i in range(len(paths)) for j in range(2)]
    (source / "segments").write_text("".join(f"{u} r{i} {0.5 * j} {-1 if j else 1.2}\n" for u, i, j in halves))
    (source / "utt2spk").write_text("".join(f"{u} {paths[i].parent.name}\n" for u, i, _ in halves))
    return f"data.train={source}", f"data.adapt={corpus}/adapt", f"data.eval={corpus}/eval"


@pytest.mark.parametrize(
    ("processes", "method"), [(2, "+adapt=combined ubm.shortlist=12"), (3, "+adapt=concat augmentation=1")]
)
def test_several_processes_give_one_processs_model(processes, method, keys, tmp_path):
    job = torchrun(processes, *keys, *method.split(), f"out={tmp_path}/many")
    printed, _ = job.communicate(timeout=300)
    assert job.returncode == 0 and printed.count("Stored the model") == 1, printed
    train_with(*SMALL, *keys, "device=cpu", *method.split(), f"out={tmp_path}/one")
    many, one = (IVectorSystem.load(tmp_path / name / "model") for name in ("many", "one"))
    close(many.ubm.means, one.ubm.means, 1e-3)
    close(many.subspace.matrix, one.subspace.matrix, 5e-3)
    close(*(list(scores_of(tmp_path / name).values()) for name in ("many", "one")), 5e-3)


def test_a_dead_process_ends_the_job(keys, tmp_path):
    job = torchrun(2, *keys, "+adapt=iterative", "tv.iterations=100000", f"out={tmp_path}")
    deadline = time.monotonic() + 120
    while not (tmp_path / "cache/statistics").exists() and time.monotonic() < deadline and job.poll() is None:
        time.sleep(0.05)
    psutil.Process(job.pid).children()[-1].kill()
    printed, _ = job.communicate(timeout=90)
    assert job.returncode != 0 and "SIGKILL" in printed and not (tmp_path / "model").exists()
