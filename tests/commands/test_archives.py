"""Many recordings at once: identifying into a CSV, clustering, and answers as JSON."""

import csv
import itertools
import json
import shlex
import shutil

import numpy as np
import pytest
import soundfile
import torch
from helpers import command_module, run_with, speaker_vectors, unguarded

from ivector_torch import InputError, IVectorSystem, Speakers
from ivector_torch.backend.clustering import Dendrogram, separation
from ivector_torch.commands import cli
from ivector_torch.io.lists.table import as_text
from ivector_torch.model import scoring
from ivector_torch.model.scoring import marked_calibrated
from ivector_torch.runs.dataset import Dataset
from ivector_torch.training.archives import best_cut, identify_archive

NAMES = ["=1+1", "007", 'Zoë; "Z", 王']


@pytest.fixture
def known(system, recordings, tmp_path, monkeypatch):
    """Three speakers, who are also in the file `known` of the working folder."""
    monkeypatch.chdir(tmp_path)
    speakers = Speakers(system)
    for number, name in enumerate(NAMES):
        speakers.enroll(name, recordings[4 * number : 4 * number + 3])
    speakers.save("known")
    return speakers


@pytest.fixture
def run(trained, capsys):
    def run(name, *keys):
        capsys.readouterr()
        run_with(name, f"model={trained}/model", *keys)
        return capsys.readouterr().out

    return run


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def test_identify_gives_each_recording_a_row_and_stops_for_none(known, recordings, run, tmp_path, monkeypatch):
    monkeypatch.setattr("ivector_torch.model.speakers._BLOCK_SCORES", 20)
    good = {"@a": recordings[3], "1e5": recordings[7], "é": recordings[11], "stranger": recordings[20]}
    soundfile.write("noise.wav", np.random.default_rng(0).normal(0, 0.1, 16000), 8000)
    soundfile.write("call.wav", np.stack([soundfile.read(recordings[i])[0][:9000] for i in (0, 4)], 1), 8000)
    (tmp_path / "broken.wav").write_bytes(b"RIFF")
    causes = {"noise": "no speech", "call": "channels differ", "broken": "broken.wav", "lost": "no such audio file"}
    paths = {name: tmp_path / f"{name}.wav" for name in causes} | good
    (tmp_path / "wav.scp").write_text("".join(f"{name} {path}\n" for name, path in paths.items()), "utf-8")

    assert "4 unusable" in run("identify", "speakers=known", "test=.", "out=out")
    assert (tmp_path / "out/identified.csv").read_bytes().startswith(b"\xef\xbb\xbfid,speaker,probability,speech_")
    rows = rows_of("out/identified.csv")
    assert list(rows) == [*causes, "'@a", "'1e5", "é", "stranger"]
    for name, cause in causes.items():
        assert cause in rows[name]["cause"] and not rows[name]["speaker"] + rows[name]["probability"]
    for name, path in good.items():
        row, found = rows[as_text(name)], known.identify(path)
        assert (row["speaker"], row["closest"]) == (as_text(found.speaker or ""), as_text(found.ranking[0].name))
        assert float(row["probability"]) == pytest.approx(found.probability, abs=1e-3)
        assert 1 < float(row["speech_seconds"]) < 3 and not row["cause"]
    assert {row["speaker"] for row in rows.values()} == {"", "'=1+1", "'007", NAMES[2]}

    with pytest.raises(InputError, match="overwrite=true"):
        run("identify", "speakers=known", "test=call.wav", "channel=0", "out=out")
    run("identify", "speakers=known", "test=call.wav", "channel=0", "out=out", "overwrite=true")
    assert rows_of("out/identified.csv")["call.wav"]["closest"] == "'=1+1"
    monkeypatch.setattr("ivector_torch.model.recordings.PIECE_SECONDS", 1)  # The call now counts as long.
    monkeypatch.setattr("ivector_torch.model.recordings._SHORT_FILE_BYTES", 0)
    for name in ("noise", "broken", "call"):
        assert "1 unusable" in run("identify", "speakers=known", f"test={name}.wav", f"out={name}")


def test_two_speakers_in_one_recording_are_said_with_a_command_that_works(known, recordings, run, tmp_path):
    (tmp_path / "calls").mkdir()
    for name, paths in (("one.wav", recordings[:4]), ("Zoë's (2).wav", [*recordings[:4], *recordings[4:8]])):
        soundfile.write(tmp_path / "calls" / name, np.concatenate([soundfile.read(path)[0] for path in paths]), 8000)
    one, two = "calls/one.wav", '"calls/Zoë\'s (2).wav"'
    for enroll, test, expected in ((one, one, False), (one, two, True), (two, one, True)):
        answer = json.loads(run("verify", f"enroll={enroll}", f"test={test}", "format=json"))
        assert answer["several_speakers"] is expected == any("diarize" in caution for caution in answer["cautions"])
    for ask in (known.identify, lambda path: known.system.decide(one, path)):
        with pytest.warns(UserWarning, match=r"\(2\).wav seems to hold more than one speaker.*diarize") as caught:
            ask(two.strip('"'))
        assert len(caught) == 1
    assert "more than one speaker" in run("identify", "speakers=known", f"test={two}")
    run("identify", "speakers=known", "test=calls", "channel=0", "out=out")
    flagged, single = rows_of("out/identified.csv").values()
    assert (flagged["several_speakers"], single["several_speakers"]) == ("yes", "")
    name, *keys = shlex.split(flagged["caution"].partition("ivector-torch ")[2])
    run_with(name, *(cli._with_text_quoted(command_module(name).Config, key, False) for key in keys), "out=turns")
    assert "=1+1" in (tmp_path / "turns/diarization.rttm").read_text() and "data.channel=0" in keys


def test_text_stays_text_in_a_spreadsheet():
    changed = "=A1 +1 -x @x ＝1 'x #N/A 007 1e5 1.50 1,000 20% $5 (5) 123456789012 1-2 2024-05-17 1/2/24 12:30"
    for text in [
        *changed.split(),
        "MARCH1",
        "TRUE",
        "\t=1",
        " =1",
        "=1\n+2",
        "2024-05-17 10:15",
        "3 May",
        "9 am",
        "5 ",
    ]:
        assert as_text(text) == f"'{text}"
    for text in ["", "alice", "May", "0", "1089", "1089-134686-0000", "007.wav", "id10270/x/00001.wav", "a=b", "1e"]:
        assert as_text(text) == text


def test_json_holds_the_answer_and_nothing_else(known, recordings, run, trained, capsys, monkeypatch):
    pair, system = (f"enroll={recordings[0]}", f"test={recordings[3]}", "prior=0.2"), known.system
    answer, score = json.loads(run("verify", *pair, "format=json")), system.verify(recordings[0], recordings[3])
    assert answer["score"] == pytest.approx(score) and answer["same_speaker"] == (score >= np.log(4))
    assert answer["probability"] == pytest.approx(1 / (1 + 4 * np.exp(-score)))
    assert f"probability {answer['probability']:.3f}" in run("verify", *pair)

    monkeypatch.setattr("ivector_torch.store.models.FOLDER", trained / "model")
    run_with("identify", "speakers=known", f"test={recordings[11]}", "format=json")
    printed, found = capsys.readouterr(), known.identify(recordings[11])
    assert "bundled" in printed.err and json.loads(printed.out)["speaker"] == found.speaker == NAMES[2]
    assert json.loads(printed.out)["ranking"] == [candidate._asdict() for candidate in found.ranking]
    with pytest.raises(InputError, match="for one recording"):
        run("identify", "speakers=known", "test=.", "format=json")


@pytest.mark.parametrize(("threshold", "count"), [(0.0, None), (0.7, None), (9.0, None), (0, 1), (0, 5), (0, 14)])
def test_agglomeration_merges_the_clusters_with_the_best_mean_score(threshold, count):
    scores = torch.randn(14, 14, dtype=torch.float64).triu(1)
    full, clusters = (scores + scores.T).numpy(), [[member] for member in range(14)]
    while len(clusters) > (count or 1):
        mean, a, b = max((full[np.ix_(a, b)].mean(), a, b) for a, b in itertools.combinations(clusters, 2))
        if count is None and mean < threshold:
            break
        clusters = sorted([sorted(a + b), *(own for own in clusters if own not in (a, b))])
    expected = [next(number for number, own in enumerate(clusters) if member in own) for member in range(14)]
    assert Dendrogram(scores).cut(threshold, count).tolist() == expected
    assert Dendrogram(scores[tuple(torch.triu_indices(14, 14, 1))]).cut(threshold, count).tolist() == expected


@pytest.mark.parametrize("shift", [0.0, 2.5])
def test_the_best_cut_follows_a_shift_of_all_scores(shift, monkeypatch):
    monkeypatch.setattr("ivector_torch.backend.clustering._BLOCK_COLUMNS", 4)
    speakers = torch.tensor([0, 0, 1, 0, 2, 1, 1, 3, 3, 0])
    scores = (3 * (speakers[:, None] == speakers) - 1 + shift + 0.3 * torch.randn(10, 10)).triu(1)
    assert best_cut(Dendrogram(scores)).equal(speakers)
    full, labels, margins = (scores + scores.T).double().numpy(), speakers.numpy(), []
    for item in np.flatnonzero(labels != 2):
        means = {label: full[item, (labels == label) & (np.arange(10) != item)].mean() for label in range(4)}
        margins.append(means.pop(labels[item]) - max(means.values()))
    assert separation(scores + scores.T, speakers) == pytest.approx(sum(margins) / 10, rel=1e-5)


def test_people_who_occur_once_stay_apart_though_some_pairs_are_likely(shifted):
    system, vectors = shifted[0], speaker_vectors(60, 1, 32, spread=1.5)[0].float() + 0.6
    assert Dendrogram(system.compare(vectors, vectors)).cut(3.5).max() < 55
    assert system.cluster(vectors, self_adapt=False).max() >= 57


def test_two_speakers_with_weak_evidence_are_two_groups():
    speakers = torch.arange(30) % 2
    scores = (2.2 * (speakers[:, None] == speakers) - 1.8 + 0.5 * torch.randn(30, 30)).triu(1)
    assert Dendrogram(scores).cut(0.5).max() > 2 and best_cut(Dendrogram(scores)).equal(speakers)


def test_ties_do_not_change_the_number_of_clusters():
    assert [len(Dendrogram(torch.ones(6, 6)).cut(count=n).unique()) for n in range(1, 7)] == [1, 2, 3, 4, 5, 6]
    assert Dendrogram(torch.zeros(0)).cut().tolist() == Dendrogram(torch.zeros(1, 1)).cut().tolist() == [0]


def test_cluster_groups_recordings_by_speaker(system, recordings, run, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK_ROWS", 5)
    (audio := tmp_path / "audio").mkdir()
    for number, path in enumerate(recordings[:8]):
        shutil.copy(path, audio / f"take {number:02}.wav")
    (audio / "broken.wav").write_bytes(b"RIFF")
    run("cluster", f"data.eval={audio}", "num_speakers=2", f"out={tmp_path}")
    expected = [f"take%20{number:02}.wav speaker{1 + number // 4}" for number in range(8)]
    assert (tmp_path / "utt2spk").read_text().splitlines() == expected
    assert "broken.wav" in (tmp_path / "skipped.txt").read_text()
    with pytest.raises(InputError, match="overwrite=true"):
        run("cluster", f"data.eval={audio}", f"out={tmp_path}")

    with pytest.raises(InputError, match="has unusable audio"):
        run("cluster", f"data.eval={audio}/broken.wav", f"out={tmp_path}/none")

    tree = Dendrogram(system.compare(recordings[:12], recordings[:12]))
    assert system.cluster(recordings[:12]).equal(best_cut(tree))
    assert system.cluster(system.embed(recordings[:8]), 2).tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    for call, message in [
        (lambda: system.cluster(["absent.wav"] * 20_001), "at most 20,000"),
        (lambda: system.cluster(recordings[:2], 3), "num_speakers=3"),
        (lambda: system.cluster([]), "at least one"),
        (lambda: marked_calibrated(system, False).cluster(recordings), "needs num_speakers"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_short_clips_are_listed_as_unsure_and_each_file_is_read_once(recordings, run, tmp_path, monkeypatch):
    (audio := tmp_path / "audio").mkdir()
    for number, path in enumerate(recordings[:4]):
        soundfile.write(
            audio / f"{number}.wav", soundfile.read(path)[0][slice(4000, 11000) if number == 2 else slice(None)], 8000
        )
    decoded, decode = [], Dataset.decode
    monkeypatch.setattr(Dataset, "decode", lambda self, item: decoded.append(item.id) or decode(self, item))
    printed = run("cluster", f"data.eval={audio}", f"out={tmp_path}")
    assert "Too few people recur" in printed and "unsure" in printed and len(decoded) == 4
    assert (tmp_path / "unsure.txt").read_text() == "2.wav\n"


@pytest.fixture(scope="module")
def shifted():
    """A model for synthetic vectors, and six each of 40 people in a domain where strangers look alike to it."""
    torch.manual_seed(0)
    system = IVectorSystem.fit(*speaker_vectors(150, 4, 32, spread=1.5))
    vectors, speakers = speaker_vectors(40, 6, 32, spread=1.5)
    return system, (vectors + 1).float(), speakers


def test_identify_adapts_to_the_archive_and_says_so(shifted, tmp_path, monkeypatch, capsys):
    system, vectors, owners = shifted
    monkeypatch.chdir(tmp_path)
    system.save("model")
    speakers = Speakers(system)
    speakers.add([f"person{number}" for number in range(10)], system.embeddings(vectors[:60:6]))
    speakers.save("known")
    rows = [row for row in range(240) if row % 6]
    np.savez("archive.npz", ids=[f"take{row}" for row in rows], vectors=vectors[rows].numpy())

    def shares(*keys):
        run_with("identify", "model=model", "speakers=known", "test=archive.npz", "out=out", "overwrite=true", *keys)
        named = [row["speaker"] for row in rows_of("out/identified.csv").values()]
        right = [name == f"person{owners[row]}" for name, row in zip(named[:50], rows, strict=False)]
        return np.mean(right), np.mean([bool(name) for name in named[50:]]), capsys.readouterr().out

    (known, strangers, printed), (_, unadapted, silent) = shares(), shares("self_adapt=false")
    assert known >= 0.9 and strangers <= 0.03 and unadapted > 0.15
    assert "adapted the model" in printed and "adapted" not in silent


def test_cluster_adapts_to_the_archive(shifted):
    system, vectors, speakers = shifted

    def wrong_pairs(groups):
        return int(((groups[:, None] == groups) != (speakers[:, None] == speakers)).sum())

    assert wrong_pairs(system.cluster(vectors)) <= min(60, wrong_pairs(system.cluster(vectors, self_adapt=False)))
    assert wrong_pairs(marked_calibrated(system, False).cluster(vectors)) <= 60  # Adapting calibrates it.


@pytest.mark.parametrize(("people", "each"), [(60, 1), (4, 6), (1, 70)], ids=["nobody recurs", "small", "one voice"])
def test_an_archive_with_nothing_to_learn_from_gets_the_unadapted_answers(people, each, shifted):
    torch.manual_seed(1)  # Seed 0 would draw the training speakers again.
    system, archive = shifted[0], speaker_vectors(people, each, 32, spread=1.5)[0].float()
    speakers = Speakers(system)
    speakers.enroll("a", archive[0])
    answers, used, (note,) = identify_archive(speakers, embeddings := system.embeddings(archive), 0.5, True)
    assert answers == speakers.identify_each(embeddings, 1) and used is system and "Too few" in note
    assert system.cluster(archive).equal(system.cluster(archive, self_adapt=False))


def test_an_enrolled_person_is_most_likely_one_group_of_an_archive(shifted):
    system, vectors, _ = shifted
    speakers, tests = Speakers(system), system.embeddings(vectors[1:12])
    speakers.enroll("a", vectors[0])
    alone, grouped = (
        torch.tensor([answer.ranking[0].score for answer in speakers.identify_each(tests, voices=voices)])
        for voices in (None, torch.tensor([0] * 5 + [1] * 6))
    )
    penalty = min(3, float(alone[:5].mean() - alone[5:].mean()))
    assert penalty > 0 and (alone - grouped).tolist() == pytest.approx([0] * 5 + [penalty] * 6, abs=1e-4)


def test_the_other_pairs_show_a_shared_channel():
    """With the bundled model, on vectors drawn around its own mean, and then all moved as by one channel."""
    system = IVectorSystem.load()
    columns = []
    for view in system.subsystems:
        voices, noise = (torch.randn(count, view.embedder.dimension) for count in (10, 40))
        columns.append(view.scorer.projection.mean.float() + 0.8 * voices.repeat_interleave(4, 0) + 0.3 * noise)
    plain = torch.cat(columns, 1)
    shifted = plain + 2 * torch.randn(plain.shape[1])

    def answers(system, vectors):
        speakers = Speakers(system)
        speakers.add(list("abcdef"), system.embeddings(vectors[:24:4]))
        return speakers.identify_each(system.embeddings(vectors[1::4]), 6)

    def named(system, vectors):
        return [answer.speaker for answer in answers(system, vectors)]

    assert named(system, plain) == [*"abcdef", *[None] * 4]
    assert named(system, shifted)[6:] == [None] * 4 and None not in named(unguarded(system), shifted)
    scores = system.compare(shifted[:24:4], shifted[1:2])[:, 0].sort(descending=True).values
    lowered = scores - (scores[3] + 2).clamp_min(0)  # the median of the five others
    assert [candidate.score for candidate in answers(system, shifted)[0].ranking] == pytest.approx(lowered, abs=1e-3)
    assert system.cluster(plain).equal(torch.arange(40) // 4) and system.cluster(shifted).max() >= 5
