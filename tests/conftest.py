import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, SMALL, train_with
from pretended import pretended_gpus

from ivector_torch import IVectorSystem, precision
from ivector_torch.core import memory
from ivector_torch.simulation import synthetic
from ivector_torch.simulation.synthetic import Part

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
PRETENDS = os.environ.get("IVECTOR_TORCH_TEST_PRETEND") == "1"  # runs the CUDA tests without a GPU
needs_cuda = pytest.mark.skipif(not (GPUS or PRETENDS), reason="no CUDA device")
REAL_GPU = pytest.param("cuda", marks=[needs_cuda, pytest.mark.cuda])


@pytest.fixture(scope="session", autouse=True)
def hidden_gpus():
    """Only a test that asks for a GPU sees any, so that `device=auto` gives the same results on every machine.

    This is the environment in which a new process sees them.
    """
    visible = dict(os.environ)
    with pytest.MonkeyPatch.context() as patch:
        if GPUS:
            torch.cuda.init()  # CUDA reads the variable below when it starts, and torch when it first counts
            torch.cuda.device_count()
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(torch.cuda, "is_available", lambda: False)
        yield visible


@pytest.fixture
def gpus(monkeypatch):
    """Two pretended ones."""
    monkeypatch.setattr(memory, "_halvings", 0)
    with pretended_gpus() as pretended:
        yield pretended


@pytest.fixture
def cuda(request, monkeypatch):
    if PRETENDS:
        request.getfixturevalue("gpus")
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with precision("exact"):  # these tests compare with float64, and TF32 has its own
        yield


@pytest.fixture(params=["cpu", REAL_GPU])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return torch.device(request.param)


@pytest.fixture(params=["pretended", REAL_GPU])
def gpu(request):
    """The name of a GPU: a pretended one that is not the default, and then a real one."""
    request.getfixturevalue("cuda" if request.param == "cuda" else "gpus")
    return "cuda" if request.param == "cuda" else "cuda:1"


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on a real GPU")
    if config.option.markexpr == "cuda" and not (GPUS or PRETENDS):  # skipping them all would pass
        raise pytest.UsageError("-m cuda: there is no CUDA device. IVECTOR_TORCH_TEST_PRETEND=1 pretends some")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory) -> Path:
    """A small synthetic corpus: the folders source, adapt and eval."""
    folder = tmp_path_factory.mktemp("corpus")
    parts = {"source": Part(30, 5, False, True), "adapt": Part(20, 3, True, False), "eval": Part(10, 4, False, True)}
    synthetic.write_corpus(folder, parts=parts, seconds=2.0)
    return folder


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory) -> Path:
    """The folder of a finished run on that corpus."""
    out = tmp_path_factory.mktemp("trained")
    train_with(*SMALL, f"data.train={corpus}/source", f"data.eval={corpus}/eval", f"out={out}")
    return out


@pytest.fixture(scope="session")
def trained_default(corpus, tmp_path_factory) -> Path:
    """The same with the default system, which fuses several views."""
    out = tmp_path_factory.mktemp("default")
    train_with("calibration_folds=1", f"data.train={corpus}/source", f"data.eval={corpus}/eval", f"out={out}")
    return out


@pytest.fixture(scope="session")
def noisy(tmp_path_factory) -> Path:
    """The folders adapt and eval of other synthetic speakers, in white noise."""
    folder, random = tmp_path_factory.mktemp("noisy"), np.random.default_rng(0)
    synthetic.write_corpus(folder, 5, {"adapt": Part(30, 3, False, False), "eval": Part(25, 4, False, True)}, 2.0)
    for path in sorted(folder.rglob("*.wav")):
        samples = soundfile.read(path)[0]
        noise = samples.std() * random.uniform(0.1, 0.7) * random.standard_normal(len(samples))
        soundfile.write(path, samples + noise, 8000)
    return folder


@pytest.fixture
def system(trained, device):
    return IVectorSystem.load(trained / "model", device)


@pytest.fixture(scope="session")
def recordings(corpus) -> list[Path]:
    """Four of each of ten speakers."""
    return sorted((corpus / "eval").glob("*/*.wav"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command as a user would, from an empty folder."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(name, *keys, status=0):
        line = [sys.executable, "-m", f"ivector_torch.{name}", *map(str, keys)]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
