import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, SMALL, train_with

from ivector_torch import IVectorSystem
from ivector_torch.training import synthetic
from ivector_torch.training.synthetic import Part

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device(request.param)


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


@pytest.fixture(scope="session")
def adapted_default(trained_default, noisy, corpus, tmp_path_factory) -> Path:
    out = tmp_path_factory.mktemp("adapted")
    data = f"data.train={corpus}/source", f"data.adapt={noisy}/adapt", f"data.eval={corpus}/eval"
    train_with(f"model={trained_default}/model", "+adapt=auto", *data, f"out={out}")
    return out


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
