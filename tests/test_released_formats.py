"""What any release stored must open whole, and score as it did. The files in stored/ never change.

The models of each version have one tiny subsystem of every kind, trained on synthetic audio.
"""

import json

import pytest
from make_stored_fixture import AUDIO, STORED, write_fixture

from ivector_torch import IVectorSystem, Speakers, store
from ivector_torch.gmm import UBMOptions
from ivector_torch.pipeline.cache import digest
from ivector_torch.pipeline.config import Recipe


@pytest.mark.parametrize("folder", sorted(STORED.glob("version*")), ids=lambda folder: folder.name)
def test_a_stored_model_and_its_enrolments_score_as_when_they_were_written(folder, device):
    system, expected = IVectorSystem.load(folder / "model", device), json.loads((folder / "scores.json").read_text())
    assert [IVectorSystem([part]).verify(*AUDIO) for part in system.subsystems] == pytest.approx(
        expected, rel=5e-3, abs=1e-3
    )
    assert Speakers.load(folder / "speakers", system).verify("a", AUDIO[1]) == pytest.approx(sum(expected), abs=0.05)


def test_every_version_is_there_and_the_newest_holds_every_type():
    assert all((STORED / f"version{version}").is_dir() for version in range(1, store.FORMAT_VERSION + 1))
    description = "".join(path.read_text() for path in STORED.glob(f"version{store.FORMAT_VERSION}*/model/model.json"))
    assert [name for name in store.TYPES if f'"type": "{name}"' not in description] == []


def test_the_newest_fixture_can_be_made_again(tmp_path):
    write_fixture(tmp_path / "fixture")
    made, kept = (
        json.loads((folder / "scores.json").read_text())
        for folder in (tmp_path / "fixture", STORED / f"version{store.FORMAT_VERSION}")
    )
    assert made == pytest.approx(kept, rel=5e-3, abs=1e-3)


def test_a_run_of_an_earlier_release_is_recognised_as_the_same():
    """Otherwise its command, run again, would be refused as another model's."""
    assert digest(Recipe()) == "06882cf061a3b69942f0b919"
    assert digest(Recipe(ubm=UBMOptions(shortlist=8))) != digest(Recipe())
