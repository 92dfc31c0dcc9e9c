"""What any release stored must open whole, and score as it did. The files in stored/ never change.

The models of each version have one tiny subsystem of every kind, trained on synthetic audio.
"""

import json

import pytest
from make_stored_fixture import AUDIO, STORED, load_fixture, scores_of_parts, write_fixture

from ivector_torch import IVectorSystem, Speakers
from ivector_torch.store import models


@pytest.mark.parametrize("folder", sorted(STORED.glob("version*")), ids=lambda folder: folder.name)
def test_a_stored_model_and_its_enrolments_score_as_when_they_were_written(folder, device):
    system, expected = load_fixture(folder, device), json.loads((folder / "scores.json").read_text())
    assert scores_of_parts(system) == pytest.approx(expected, rel=5e-3, abs=1e-3)
    assert Speakers.load(folder / "speakers", system).verify("a", AUDIO[1]) == pytest.approx(sum(expected), abs=0.05)


@pytest.mark.parametrize("path", sorted(STORED.glob("version*/network.json")), ids=lambda path: path.parent.name)
def test_a_stored_network_that_was_adapted_scores_as_when_it_was_written(path):
    score = IVectorSystem.load(path.with_suffix("")).verify(*AUDIO)
    assert score == pytest.approx(json.loads(path.read_text()), rel=5e-3, abs=1e-3)


def test_every_version_is_there_and_the_newest_holds_every_type():
    assert all((STORED / f"version{version}").is_dir() for version in range(1, models.FORMAT_VERSION + 1))
    description = "".join(path.read_text() for path in STORED.glob(f"version{models.FORMAT_VERSION}*/*/model.json"))
    description += (models.FOLDER / "model.json").read_text()
    assert [name for name in models.TYPES if f'"type": "{name}"' not in description] == []


def test_the_newest_fixture_can_be_made_again(tmp_path):
    write_fixture(tmp_path / "fixture")
    made, kept = (
        json.loads((folder / "scores.json").read_text())
        for folder in (tmp_path / "fixture", STORED / f"version{models.FORMAT_VERSION}")
    )
    assert made == pytest.approx(kept, rel=5e-3, abs=1e-3)
