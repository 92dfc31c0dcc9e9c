import copy
import dataclasses
import json
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from helpers import SMALL, run_with, speaker_vectors, train_with

from ivector_torch import InputError, IVectorSystem, Speakers
from ivector_torch.model.scoring import marked_calibrated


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
    assert (found.speaker, found.unknown_probability, found.ranking[0].name) == (None, None, "a")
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


def test_threads_change_ask_and_save_one_set_of_speakers(system, recordings, tmp_path):
    embeddings, speakers = system.embeddings(recordings[:8]), Speakers(system)
    speakers.add(["stays"], embeddings[:1])
    expected = speakers.identify_embedded(embeddings[1:2]).ranking[0].score

    def change(thread):
        for number in range(12):
            speakers.add([f"{thread} {number}", f"{thread} leaves"], embeddings[2 * thread : 2 * thread + 2])
            speakers.remove(f"{thread} leaves")
            speakers.save(tmp_path / "file", overwrite=True)
            assert f"{thread} {number}" in Speakers.load(tmp_path / "file", system).names

    def ask():
        for _ in range(30):
            scores = {name: score for name, score, _ in speakers.identify_embedded(embeddings[1:2], top=99).ranking}
            assert scores["stays"] == pytest.approx(expected, abs=1e-3) and len(speakers.embeddings_of("stays")) == 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            for task in [pool.submit(ask), pool.submit(ask), *(pool.submit(change, thread) for thread in range(4))]:
                task.result()
    finally:
        sys.setswitchinterval(interval)
    saved = Speakers.load(tmp_path / "file", system)
    assert len(saved) == 49 and saved.names == speakers.names
    for thread in range(4):
        assert saved.embeddings_of(f"{thread} 11").items[0].equal(embeddings.items[0][2 * thread, None])


def test_a_copy_of_the_speakers_is_changed_on_its_own(speakers):
    for copied in (copy.copy(speakers), copy.deepcopy(speakers), pickle.loads(pickle.dumps(speakers))):
        copied.remove("speaker 0")
        assert (len(copied), len(speakers)) == (7, 8)


def test_embeddings_without_speech_cannot_be_enrolled(speakers, system, recordings):
    embeddings = system.embeddings(recordings[:2])
    silent = dataclasses.replace(embeddings, conditions=embeddings.conditions.clone())
    silent.conditions[1] = 0
    with pytest.raises(InputError, match="no speech to enrol for 'b'"):
        speakers.add(["a", "b"], silent)
    assert len(speakers) == 8


def test_enrolling_two_people_at_once_is_said(system, trained, recordings, tmp_path, capsys):
    (folder := tmp_path / "known/alice").mkdir(parents=True)
    for name, paths in (("one.wav", recordings[:4]), ("two.wav", recordings[:8])):
        soundfile.write(folder / name, np.concatenate([soundfile.read(path)[0] for path in paths]), 8000)
    with pytest.warns(UserWarning, match="two.wav seems to hold more than one speaker") as caught:
        Speakers(system).enroll("alice", sorted(folder.iterdir()))
    assert len(caught) == 1
    run_with("enroll", f"model={trained}/model", f"data.enroll={folder.parent}", f"speakers={tmp_path}/file")
    printed = capsys.readouterr().out
    assert printed.count("more than one speaker") == 1 and f"diarize data.eval={folder}/two.wav model=" in printed


def test_speakers_from_one_kind_of_vectors_are_refused_by_a_model_for_another(tmp_path):
    def model(size, extractor):
        system = IVectorSystem.fit(*speaker_vectors(20, 3, size))
        system.info["embeddings_extractor"] = extractor
        return system

    speakers = Speakers(model(8, "first"))
    speakers.enroll("a", speaker_vectors(1, 2, 8)[0])
    speakers.save(file := tmp_path / "file")
    Speakers.load(file, model(8, None)).save(file, overwrite=True)  # It may be the same kind, and the kind is kept.
    assert Speakers.load(file, model(8, "first")).names == ["a"]
    for other in (model(8, "second"), model(9, None)):
        with pytest.raises(InputError, match="another extractor"):
            Speakers.load(file, other)


def test_a_model_that_is_not_calibrated_ranks_and_names_nobody(speakers, system, recordings, tmp_path, capsys):
    speakers.save(tmp_path / "file")
    marked_calibrated(system, False).save(tmp_path / "model")
    keys = f"model={tmp_path}/model", f"speakers={tmp_path}/file", f"test={recordings[3]}"
    capsys.readouterr()
    run_with("identify", *keys, "format=json")
    answer = json.loads(capsys.readouterr().out)
    assert answer["speaker"] is None and answer["ranking"][0]["name"] == "speaker 0"
    run_with("identify", *keys, f"out={tmp_path}/out")
    assert "0 named" in capsys.readouterr().out and "nobody is named" in (tmp_path / "out/identified.csv").read_text()


def test_inspect_lists_each_speaker_with_the_seconds_of_speech(speakers, system, recordings, tmp_path, capsys):
    speakers.enroll("from | vectors", system.embed(recordings[-1]))
    speakers.save(tmp_path / "file")
    run_with("inspect", f"speakers={tmp_path}/file")
    printed, seconds = " ".join(capsys.readouterr().out.split()), system.embeddings(recordings[:3]).speech_seconds.sum()
    assert "holds 9 speakers" in printed and all(name in printed for name in speakers.names[:8])
    assert f"| speaker 0 | 3 | {seconds:.1f} |" in printed and "vectors | 1 | unknown |" in printed
