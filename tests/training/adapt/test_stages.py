"""What a stage may rely on, and what a new one takes."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, metrics_of, train_with

from ivector_torch import InputError, IVectorSystem
from ivector_torch.core.options import CONF
from ivector_torch.training.adapt.stages import Stage

NEW_STAGE = """
from ivector_torch.training.adapt.stages import ScorerStage

class Median(ScorerStage):
    name, order = "median", 45

    def adapt(self, scorer, vectors):
        return scorer.replace(projection=scorer.projection.replace(mean=vectors.double().median(0).values))
"""
USE = """
import torch
from ivector_torch import IVectorSystem

vectors = torch.randn(60, 4)
system = IVectorSystem.fit(vectors, torch.arange(60) // 3)
adapted = system.adapt(vectors + 5, ["median", "center"])
print(torch.equal(adapted.scorer.projection.mean.float(), (vectors + 5).median(0).values))
system.adapt(vectors, "forgotten")
"""


def test_a_new_stage_is_one_class_and_one_file(tmp_path):
    package = shutil.copytree(
        ROOT / "ivector_torch", tmp_path / "ivector_torch", ignore=shutil.ignore_patterns("bundled")
    )
    (package / "training/adapt/median.py").write_text(NEW_STAGE)
    choices = shutil.copytree(CONF, package.parent / "conf") / "adapt"
    for name in ("median", "forgotten"):
        (choices / f"{name}.yaml").write_text(f"{name}: true\n")
    done = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "True", done.stderr
    assert "+adapt=forgotten: conf/adapt offers it, but no stage has that name" in done.stderr


def test_every_switch_has_its_stage():
    switches = {path.stem for path in (CONF / "adapt").glob("*.yaml") if f"{path.stem}: true" in path.read_text()}
    assert switches <= {getattr(kind, "name", None) for kind in Stage.kinds}


@pytest.mark.parametrize(
    ("method", "message"),
    [("kaldi", "needs a PLDA"), ("coral", "data.train is missing"), ("map", "embeddings cannot")],
)
def test_a_stage_is_refused_what_it_lacks(method, message):
    with pytest.raises(InputError, match=message):
        IVectorSystem.fit(torch.randn(60, 4)).adapt(torch.randn(60, 4), method)


def test_the_record_of_what_trained_t_lasts_until_t_changes(trained, corpus):
    system = IVectorSystem.load(trained / "model")
    assert system.adapt(corpus / "adapt", "center").info["subspace_data"] == system.info["subspace_data"] != []
    assert system.adapt(corpus / "adapt", "map", options={"adapt.iterations": 1}).info["subspace_data"] == []


def test_a_stereo_call_among_the_new_audio_is_left_out_and_listed(trained, corpus, recordings, tmp_path):
    new = shutil.copytree(corpus / "adapt", tmp_path / "new")
    sides = [soundfile.read(recordings[number])[0][:12000] for number in (0, 4)]
    soundfile.write(new / "call.wav", np.stack(sides, 1), 8000)
    train_with(f"model={trained}/model", "+adapt=auto", f"data.adapt={new}", f"out={tmp_path}/run")
    assert "call.wav" in (tmp_path / "run/skipped.txt").read_text() and (tmp_path / "run/model").is_dir()


def test_a_noisy_channel_is_matched_and_gains(trained, corpus, noisy, tmp_path):
    data = f"data.train={corpus}/source", f"data.adapt={noisy}/adapt", f"data.eval={noisy}/eval"
    train_with(f"model={trained}/model", "+adapt=[channel,auto]", *data, f"out={tmp_path}")
    metrics, notes = metrics_of(tmp_path), IVectorSystem.load(tmp_path / "model").info["notes"]
    assert "The new channel has noise" in notes[0] and metrics["eer"] < 0.9 * metrics["unadapted"]["eer"]
