"""What any release stored must open whole, and score as it did. The files in stored/ never change.

Each model has one tiny subsystem of every kind, trained on synthetic audio.
"""

import json

import pytest
from helpers import ROOT

from ivector_torch import IVectorSystem, Speakers, store

STORED = ROOT / "tests/stored"
AUDIO = STORED / "a.wav", STORED / "b.wav"


@pytest.mark.parametrize("version", range(1, store.FORMAT_VERSION + 1))
def test_a_stored_model_and_its_enrolments_score_as_when_they_were_written(version, device):
    folder = STORED / f"version{version}"
    system, expected = IVectorSystem.load(folder / "model", device), json.loads((folder / "scores.json").read_text())
    assert [IVectorSystem([part]).verify(*AUDIO) for part in system.subsystems] == pytest.approx(
        expected, rel=5e-3, abs=1e-3
    )
    assert Speakers.load(folder / "speakers", system).verify("a", AUDIO[1]) == pytest.approx(sum(expected), abs=0.05)


def test_the_newest_stored_model_holds_every_type():
    description = (STORED / f"version{store.FORMAT_VERSION}/model/model.json").read_text()
    assert [name for name in store.TYPES if f'"type": "{name}"' not in description] == []
