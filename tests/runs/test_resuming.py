"""Real processes, killed at seeded random moments or denied disk space, must go on to the same model."""

import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, SMALL, close, random_gmm, train_with

from ivector_torch import IVectorSystem
from ivector_torch.gmm import DiagonalGMM
from ivector_torch.runs.run import Cache, Entry, RunOptions, start_run
from ivector_torch.store import models

KILLS = int(os.environ.get("IVECTOR_TORCH_TEST_KILLS", "2"))  # raise it for a longer soak
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def start(corpus, out, launcher=(), **options):
    data = f"data.train={corpus}/source", f"data.adapt={corpus}/adapt", f"data.eval={corpus}/eval"
    keys = *SMALL, *data, "device=cpu", "+adapt=combined", "tv.iterations=30", "adapt.iterations=30", f"out={out}"
    line = [sys.executable, *launcher, "-m", "ivector_torch.train", *keys]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    return subprocess.Popen(
        line, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(job):
    printed, _ = job.communicate(timeout=300)
    assert job.returncode == 0, printed
    return printed


def results(out):
    return (out / "model/model.safetensors").read_bytes(), (out / "scores.txt").read_bytes()


def await_work(job, out):
    """Start-up is most of a small run, so the clock starts when it takes its folder."""
    while not (out / "cache/shards").exists() and job.poll() is None:
        time.sleep(0.002)


@pytest.mark.parametrize("launcher", [(), TORCHRUN], ids=["alone", "torchrun"])
def test_a_killed_run_goes_on_to_the_same_model(launcher, corpus, tmp_path):
    job = start(corpus, tmp_path / "whole", launcher)
    await_work(job, tmp_path / "whole")
    began = time.monotonic()
    while not (tmp_path / "whole/report.html").exists() and job.poll() is None:
        time.sleep(0.002)
    seconds, generator, interrupted = time.monotonic() - began, random.Random(0), 0
    finish(job)
    kills = max(1, KILLS // 3) if launcher else KILLS
    for kill in range(kills):
        job = start(corpus, out := tmp_path / str(kill), launcher)
        await_work(job, out)
        time.sleep(seconds * (kill + generator.random()) / kills * 0.95)
        chosen = generator.choice([signal.SIGKILL, signal.SIGTERM])
        processes = [*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)]
        for process in processes:
            process.send_signal(chosen)
        job.communicate(timeout=120)
        psutil.wait_procs(processes[:-1], timeout=60)
        interrupted += not (out / "report.html").exists()
        finish(start(corpus, out, launcher))
        assert results(out) == results(tmp_path / "whole") and not list(out.rglob("*.partial"))
    assert interrupted


def test_a_full_disk_is_named_and_loses_nothing(corpus, tmp_path):
    """A limit on file size fails the write as a full disk does."""
    finish(start(corpus, tmp_path / "whole"))
    for limit in (50_000, 2**20):

        def cramp(limit=limit):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        job = start(corpus, out := tmp_path / "cramped", preexec_fn=cramp)
        printed, _ = job.communicate(timeout=300)
        assert job.returncode == (limit < 2**20) and "Traceback" not in printed
        assert not job.returncode or (str(out) in printed.splitlines()[-1] and not (out / "model").exists())
    assert results(out) == results(tmp_path / "whole")


@pytest.mark.parametrize("failing", range(3))
def test_replacing_a_model_leaves_a_whole_one_at_every_step(failing, trained, tmp_path, monkeypatch):
    old = IVectorSystem.load(trained / "model")
    old.save(tmp_path / "model")
    new = IVectorSystem.load(trained / "model")
    new.subspace.matrix.mul_(2)
    steps = iter(range(99))

    def dying(real):
        def step(path, *args, **kwargs):
            if (real is replace or not path.name.startswith(".")) and next(steps) >= failing:
                raise KeyboardInterrupt
            return real(path, *args, **kwargs)

        return step

    replace = Path.replace
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Path, "replace", dying(replace))
        patched.setattr(Path, "unlink", dying(Path.unlink))
        new.save(tmp_path / "model", overwrite=True)
    expected = new if failing == 2 else old
    assert IVectorSystem.load(tmp_path / "model").subspace.matrix.equal(expected.subspace.matrix)
    new.save(tmp_path / "model", overwrite=True)
    assert len({path.name for path in (tmp_path / "model").iterdir()} & set(models.TENSOR_FILES)) == 1


def test_damaged_cache_entries_are_computed_again(corpus, tmp_path):
    keys = *SMALL, "device=cpu", f"data.train={corpus}/source", f"data.eval={corpus}/eval", f"out={tmp_path}"
    train_with(*keys)
    expected = results(tmp_path)
    for path in (tmp_path / "cache").rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-9])
    train_with(*keys)
    assert results(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="the list of mapped files stands in for Windows")
def test_resuming_replaces_no_file_that_is_mapped(tmp_path, monkeypatch):
    replace, start, steps = Path.replace, random_gmm(4, 3), iter(range(99))

    def as_on_windows(path, target):
        assert str(target) not in {mapping.path for mapping in psutil.Process().memory_maps()}
        return replace(path, target)

    def step(gmm, observe):
        if next(steps) == 1:
            raise KeyboardInterrupt
        observe(0.0)
        return DiagonalGMM(gmm.weights, gmm.means + 1, gmm.variances)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    with pytest.raises(KeyboardInterrupt), start_run(RunOptions(device="cpu"), tmp_path, False) as run:
        run.iterate("UBM", "key", 3, lambda: start, step)
    with start_run(RunOptions(device="cpu"), tmp_path, False) as run:
        close(run.iterate("UBM", "key", 3, None, step).means, start.means + 3)


def test_an_entry_that_another_run_holds_open_stays(tmp_path, monkeypatch):
    def refuse(path, target):
        raise PermissionError(13, "Access is denied")

    Cache(tmp_path).put("held", entry := Entry({}, "first"))
    monkeypatch.setattr(Path, "replace", refuse)
    Cache(tmp_path).put("held", entry)
    assert Cache(tmp_path).get("held") == entry and len(list(tmp_path.iterdir())) == 1
    with pytest.raises(PermissionError):
        Cache(tmp_path).put("new", entry)
