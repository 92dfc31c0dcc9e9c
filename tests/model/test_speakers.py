import math

import pytest
from helpers import SMALL, train_with

from ivector_torch import InputError, IVectorSystem, Speakers


@pytest.fixture
def speakers(system, recordings):
    """Three recordings each of eight of the ten speakers."""
    enrolled = Speakers(system)
    for number in range(8):
        enrolled.enroll(f"speaker {number}", recordings[4 * number : 4 * number + 3])
    return enrolled


def test_identify_ranks_by_the_verification_score(speakers, system, recordings):
    answers = [speakers.identify(recordings[4 * number + 3], unknown_prior=0) for number in range(8)]
    assert sum(answer.speaker == f"speaker {number}" for number, answer in enumerate(answers)) >= 6
    found = speakers.identify(recordings[3], top=99, unknown_prior=0.3)
    scores = [system.verify(recordings[4 * n : 4 * n + 3], recordings[3]) for n in range(8)]
    assert [candidate.score for candidate in found.ranking] == pytest.approx(sorted(scores, reverse=True), abs=2e-3)
    assert speakers.verify("speaker 2", recordings[3]) == pytest.approx(scores[2], abs=2e-3)
    total = 0.3 + 0.7 / 8 * sum(map(math.exp, scores))
    assert found.unknown_probability == pytest.approx(0.3 / total, rel=0.01)
    assert found.unknown_probability + sum(candidate.probability for candidate in found.ranking) == pytest.approx(1)


def test_strangers_are_mostly_unknown(speakers, recordings):
    assert sum(speakers.identify(path).speaker is None for path in recordings[32:]) >= 5


def test_enrolments_are_added_removed_and_stored(speakers, system, recordings, tmp_path):
    before = speakers.verify("speaker 0", recordings[3])
    speakers.enroll("speaker 0", str(recordings[0]))  # a repeat is not more evidence
    assert speakers.verify("speaker 0", recordings[3]) == pytest.approx(before, abs=1e-3)
    speakers.enroll("speaker 0", recordings[3])
    assert (
        speakers.verify("speaker 0", recordings[3]) > before and speakers.identify(recordings[3]).speaker == "speaker 0"
    )
    speakers.remove("speaker 0")
    speakers.save(tmp_path / "file")
    loaded = Speakers.load(tmp_path / "file", system)
    assert loaded.names == [f"speaker {n}" for n in range(1, 8)]
    assert loaded.identify(recordings[3]).ranking[0].score == pytest.approx(
        speakers.identify(recordings[3]).ranking[0].score
    )
    with pytest.raises(InputError, match="no speaker is enrolled as 'speaker 0'"):
        loaded.remove("speaker 1", "speaker 0")
    with pytest.raises(InputError, match="already exists"):
        loaded.save(tmp_path / "file")
    loaded.remove(*loaded.names)
    loaded.save(tmp_path / "file", overwrite=True)
    assert len(Speakers.load(tmp_path / "file", system)) == 0


@pytest.mark.parametrize("kind", ["gmm_ubm", "jfa"])
def test_other_systems_enrol_too_and_refuse_foreign_enrolments(kind, system, corpus, recordings, tmp_path):
    train_with(*SMALL, f"system={kind}", "calibration_folds=0", f"data.train={corpus}/source", f"out={tmp_path}")
    other = IVectorSystem.load(tmp_path / "model")
    speakers = Speakers(other)
    speakers.enroll("a", recordings[:2])
    speakers.save(tmp_path / "file")
    found = Speakers.load(tmp_path / "file", other).identify(recordings[2])
    assert found.ranking[0].score == pytest.approx(other.verify(recordings[:2], recordings[2]), abs=1e-3)
    assert found.unknown_probability is None
    with pytest.raises(InputError, match="another extractor"):
        Speakers.load(tmp_path / "file", system)
    with pytest.raises(InputError, match="not a file of enrolled speakers"):
        Speakers.load(tmp_path / "model/model.safetensors", system)


def test_the_commands_enrol_verify_and_identify(command, trained, corpus, recordings):
    model = f"model={trained}/model"
    assert "holds 10 speakers" in command("enroll", model, f"data.enroll={corpus}/eval", "speakers=known").stdout
    added = command(
        "enroll", model, f"data.enroll={recordings[0]}", "name=007", "remove=eval000", "speakers=known"
    ).stdout
    assert "holds 10 speakers: eval001" in added
    assert command("identify", model, "speakers=known", f"test={recordings[0]}").stdout.startswith("speaker: 007\n")
    expected = IVectorSystem.load(trained / "model").verify(*recordings[:2])
    for enrolment in ([f"enroll={recordings[0]}"], ["speakers=known", "enroll=007"]):
        words = command("verify", model, *enrolment, f"test={recordings[1]}").stdout.split()
        assert float(words[2]) == pytest.approx(expected, abs=2e-3) and words[4] == (
            "same" if expected > 0 else "different"
        )
