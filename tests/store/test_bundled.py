"""How users name the model that comes with the package. A small model stands in for it."""

import shutil
from pathlib import Path

import pytest
from helpers import run_with, train_with

from ivector_torch import InputError, IVectorSystem
from ivector_torch.model.extraction import embedder_fingerprint
from ivector_torch.store import models

OTHER = Path(__file__).parents[1] / "stored/version1/model"


@pytest.fixture(autouse=True)
def package(trained, tmp_path, monkeypatch):
    """Yields the folder around the stand-in, and checks that nothing in it was touched."""
    shutil.copytree(trained / "model", tmp_path / "package/bundled")
    monkeypatch.setattr(models, "FOLDER", tmp_path / "package/bundled")
    monkeypatch.chdir(tmp_path)

    def state():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "package").rglob("*")}

    before = state()
    yield
    assert state() == before


def test_the_name_means_the_package_and_a_path_means_the_folder(trained):
    expected, other = (IVectorSystem.load(folder).fingerprint() for folder in (trained / "model", OTHER))
    assert IVectorSystem.load().fingerprint() == IVectorSystem.load("bundled").fingerprint() == expected
    shutil.copytree(OTHER, "bundled")
    assert IVectorSystem.load("./bundled").fingerprint() == IVectorSystem.load(Path("bundled")).fingerprint() == other
    with pytest.warns(UserWarning, match=r"give \./bundled"):
        assert IVectorSystem.load("bundled").fingerprint() == expected


def test_commands_use_it_without_a_model_and_say_so(corpus, recordings, capsys):
    data, test = f"data.eval={corpus}/eval", f"test={recordings[1]}"
    for line in [
        ("enroll", f"data.enroll={recordings[0]}", "name=a", "speakers=known"),
        ("verify", "speakers=known", "enroll=a", test),
        ("identify", "speakers=known", test),
        *((name, data, "metrics.resamples=0") if name == "score" else (name, data) for name in ("score", "calibrate")),
        *((name, data) for name in ("extract", "cluster")),
    ]:
        run_with(*line)
        assert capsys.readouterr().out.count("Using the bundled model") == 1, line
    run_with("inspect", "model=bundled")
    assert "16 Gaussians" in capsys.readouterr().out
    train_with("model=bundled", "+adapt=center", f"data.adapt={corpus}/adapt", "out=adapted")
    assert embedder_fingerprint(IVectorSystem.load("adapted/model")) == embedder_fingerprint(IVectorSystem.load())


def test_it_is_no_place_for_results_and_no_stand_in_for_an_empty_key(corpus):
    with pytest.raises(InputError, match="inside the stored model"):
        run_with("calibrate", f"data.eval={corpus}/eval", f"out={models.FOLDER}", "overwrite=true")
    with pytest.raises(InputError, match="model is empty"):
        run_with("extract", "model=", f"data.eval={corpus}/eval")


def test_speakers_of_another_model_say_what_to_type(recordings):
    test = f"test={recordings[1]}"
    run_with("enroll", f"data.enroll={recordings[0]}", "name=a", "speakers=known")
    with pytest.raises(InputError, match="so give model=bundled"):
        run_with("identify", f"model={OTHER}", "speakers=known", test)
    with pytest.raises(InputError, match=r"as in model=RUN/model.*ivector-torch enroll"):
        run_with("identify", f"speakers={OTHER.with_name('speakers')}", test)
