"""Real processes under torchrun, on this machine's loopback interface."""

import os
import re
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from helpers import ROOT, SMALL, close, random_gmm, scores_of, train_with
from pretended import pretended_gpus

from ivector_torch import InputError, IVectorSystem
from ivector_torch.core import memory, parallel
from ivector_torch.distributed import World
from ivector_torch.gmm import with_shortlists
from ivector_torch.gmm.training import GMMAccumulator
from ivector_torch.runs.run import joined_world

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two CUDA devices")


def torchrun(processes, *keys, device="cpu", environment=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = ["tests/pretended.py", "train"] if device == "pretended" else ["-m", "ivector_torch.train"]
    line = [*launcher, f"--nproc-per-node={processes}", *program, *SMALL, *keys]
    line.append("device=cpu" if device == "cpu" else "device=cuda")
    environment = (environment or os.environ) | {
        "PYTHONPATH": str(ROOT),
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
    ("processes", "kind", "method"),
    [
        (2, "pretended", "+adapt=combined ubm.shortlist=12"),
        (3, "cpu", "+adapt=concat augmentation=1"),
        pytest.param(2, "cuda", "+adapt=combined", marks=[pytest.mark.cuda, needs_two_gpus]),
    ],
)
def test_several_processes_give_one_processs_model(processes, kind, method, keys, hidden_gpus, tmp_path):
    environment = hidden_gpus if kind == "cuda" else None
    job = torchrun(processes, *keys, *method.split(), f"out={tmp_path}/many", device=kind, environment=environment)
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


@pytest.mark.parametrize("halvings", [(0, 0, 0), (1, 0, 0), (0, 3, 1)])
def test_each_frame_counts_once_whatever_each_processs_batches(halvings, monkeypatch):
    gmm, frames, sums = random_gmm(512, 2), torch.randn(9000, 2), 0
    for rank, own in enumerate(halvings):
        monkeypatch.setattr(memory, "_halvings", own)
        accumulator = GMMAccumulator(gmm)
        accumulator.add(frames, World(rank, 3))
        sums = sums + accumulator.sums
    alone = GMMAccumulator(gmm)
    alone.add(frames)
    close(sums, alone.sums, 1e-5)


def test_processes_reduce_equally_often_whatever_their_batches(monkeypatch):
    gmm, frames, calls = random_gmm(512, 2), torch.randn(4000, 2), []
    monkeypatch.setattr(World, "add", lambda self, *tensors: calls[-1].append([tensor.shape for tensor in tensors]))
    for rank in range(2):
        monkeypatch.setattr(memory, "_halvings", 2 * rank)
        calls.append([])
        with_shortlists(gmm, frames, 8, world=World(rank, 2))
    assert calls[0] and calls[0] == calls[1]


@pytest.fixture
def one_of_two(monkeypatch):
    """The environment of torchrun's second process, with a process group that only records its calls."""
    for name, value in {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1, "TORCHELASTIC_RUN_ID": 0}.items():
        monkeypatch.setenv(name, str(value))
    group = mock.Mock()
    monkeypatch.setattr("ivector_torch.runs.run.dist", group)
    monkeypatch.setattr(World, "current", lambda: World(1, 2))
    return group


def test_a_process_that_fails_does_not_wait_for_the_others(one_of_two, gpus):
    with pytest.raises(InputError), joined_world("auto"):
        raise InputError("a fault of this process alone")
    assert [call[:2] for call in one_of_two.mock_calls] == [("init_process_group", ("nccl",))] and gpus.current == 1
    with joined_world("auto"):
        pass
    one_of_two.destroy_process_group.assert_called_once()


@pytest.mark.parametrize(
    ("count", "name", "remedy"),
    [(1, "auto", "--nproc-per-node gpu, or device=cpu"), (1, "cuda", "node has 1"), (2, "cuda:1", "CUDA_VISIBLE_DEV")],
)
def test_two_processes_on_one_gpu_are_refused_with_the_remedy(count, name, remedy, one_of_two):
    with pretended_gpus(count):
        with pytest.raises(InputError, match=remedy), joined_world(name):
            pass
        with joined_world("cpu"):
            assert one_of_two.init_process_group.call_args.args == ("gloo",)


def test_the_manuals_example_needs_no_second_gpu(one_of_two):
    (line,) = re.findall(r"^```sh\n(torchrun.*)", (ROOT / "docs/scale.md").read_text(), re.MULTILINE)
    keys = dict(word.split("=") for word in line.split() if "=" in word)
    with pretended_gpus(1), joined_world(keys.get("device", "auto")) as world:
        assert world.size == 2


def test_torchruns_one_thread_still_leaves_a_share_of_the_cores_to_decode(one_of_two, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    together = threading.Barrier(4, timeout=20)
    threads = parallel.read_ahead(lambda _: (together.wait(), threading.get_ident())[1], range(16), 8)
    assert len(set(threads)) == 4
