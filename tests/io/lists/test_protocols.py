"""Keys, score files and enrolment lists as the field publishes them, and their join to a corpus."""

import json

import numpy as np
import pytest
import soundfile
from helpers import metrics_of, run_with, scores_of

from ivector_torch import InputError, IVectorSystem
from ivector_torch.io.lists.corpus import ReadingOptions
from ivector_torch.io.lists.protocol import read_protocol
from ivector_torch.io.lists.trials import read_key_and_scores, read_scores, read_trials


@pytest.fixture
def file(tmp_path):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def pairs(trials):
    return [trials.describe(trial) for trial in range(len(trials))]


def joined(folder, *enroll, trials=None, channel=None):
    """The file and channel of each model's utterances, and of each test."""
    protocol = read_protocol(folder, ReadingOptions(channel=channel), trials, list(enroll))
    clips = [(u.source.path.removeprefix(f"{folder}/"), u.source.channel) for u in protocol.corpus.utterances]
    return [[clips[i] for i in model] for model in protocol.models], [clips[i] for i in protocol.tests]


@pytest.mark.parametrize("position", [0, 1, 3])
@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize("ids", ["utt1 utt2", "model test", "Enroll segment", "file1 key"])
@pytest.mark.parametrize("form", ["{} target", "{} nontarget", "1 {}", "{} target side"])
def test_a_trial_whose_ids_are_column_names_is_a_trial(position, separator, ids, form, file):
    expected = [f"e{i} t{i}" for i in range(5)]
    expected.insert(position, ids)
    text = "".join(form.format(pair) + "\n" for pair in expected).replace(" ", separator)
    assert pairs(read_trials(file("trials", text))) == expected


def test_rows_that_read_as_data_stay_in_every_kind_of_list(file):
    for text in ("utt1 utt2\nutt3 utt4\n", "a b\nmodel test\nc d\n", "model test\nmodel other\n"):
        assert pairs(read_trials(file("trials", text))) == text.splitlines()
    key = read_trials(file("trials", "a b target\nutt1 utt2 nontarget\n"))
    assert read_scores(file("scores", "a b 1.5\nutt1 utt2 -2\n"), key).tolist() == [1.5, -2]
    for text in ("enroll,test,target\na,b,1\nc,d,0\n", "modelid segment target\na b target\nc d nontarget\n"):
        assert read_trials(file("trials", text)).labels.tolist() == [1, 0]
    assert pairs(read_trials(file("trials", "enroll test\na b\n"))) == ["a b"]


@pytest.mark.parametrize(
    "text",
    [
        "a b 0.5 target\na c -1 nontarget\n",  # WeSpeaker
        "a b 1 0.500000\na c 0 -1.000000\n",  # SpeechBrain
        "a b target 0.5\na c nontarget -1\n",
        "a,b,0.5,1\na,c,-1,0\n",
        "1 a b 0.5\n0 a c -1\n",
        "score;label;enroll;test\n0,5;True;a;b\n-1;False;a;c\n",
    ],
)
def test_scores_with_labels_are_their_own_key(text, file):
    scores = file("scores", text)
    for key in (None, scores, file("copy", text), file("key", "a b target\na c nontarget\n")):
        trials, values = read_key_and_scores(key, scores)
        assert (pairs(trials), trials.labels.tolist(), values.tolist()) == (["a b", "a c"], [1, 0], [0.5, -1])
        assert not trials.conditions


@pytest.mark.parametrize("text", ["a b 1 0\na c 0 1\n", "a b 0.1 0.2\na c 0.3 0.4\n"])
def test_two_columns_that_may_be_the_score_are_refused(text, file):
    with pytest.raises(InputError, match="line 1: cannot tell which column is the score"):
        read_key_and_scores(None, file("scores", text))


def test_evaluate_needs_no_key_beside_labelled_scores(command, file, tmp_path):
    file("scores", "a b 3 target\na c 1 target\nd b 2 nontarget\nd c 0 nontarget\n")
    command("evaluate", "scores=scores", "out=out")
    assert metrics_of(tmp_path / "out")["eer"] == 0.5


@pytest.mark.parametrize(
    "text",
    [
        "modelid\tsegment\tchannel\ttargettype\nm\ts\ta\ttarget\nm\ts\tb\tnontarget\n",
        "model_id,segment_id,Channel,trial_type\nm,s,1,target\nm,s,2,nontarget\n",
        "enroll test test_channel label\nm s 0 1\nm s 1 0\n",
        "m\ts\ta\ttarget\nm\ts\tb\tnontarget\n",
        "m,s,A,target,Y,N\nm,s,B,nontarget,Y,Y\n",
        "m s 1 target\nm s 2 nontarget\n",
    ],
)
def test_nist_keys_keep_their_sides_apart(text, file):
    trials = read_trials(file("key", text))
    assert (pairs(trials), trials.labels.tolist()) == (["m s_a", "m s_b"], [1, 0])
    for scores in ("m s b 2.5\nm s a 4\n", "m s_b 2.5\nm s_a 4\n"):
        assert read_scores(file("scores", scores), trials).tolist() == [4, 2.5]


def test_columns_of_a_key_are_understood_or_refused(file):
    assert read_trials(file("key", "model test channel label\nm s tel 1\n")).conditions["channel"].names == ["tel"]
    assert pairs(read_trials(file("key", "enroll enroll_side test side\nc b d b\n"))) == ["c_b d_b"]
    assert pairs(read_trials(file("key", "1 s a target\n0 s b nontarget\n"))) == ["1 s_a", "0 s_b"]
    only_a = read_trials(file("key", "m s a target\n"))
    assert read_scores(file("scores", "m s b 2.5\nm s a 4\n"), only_a).tolist() == [4]
    for text, message in (
        ("model test label start\nm s 1 2.5\n", "'start' is a time"),
        ("model test channel\nm s 1\n", "'channel' holds only 1"),
        ("model test label Label\nm s 1 0\n", "'label' occurs twice"),
    ):
        with pytest.raises(InputError, match=message):
            read_trials(file("key", text))


@pytest.mark.parametrize("channel", [None, 0, 1])
@pytest.mark.parametrize(
    "enroll", ["modelid\tsegment\tside\nm\tc\tb\nm\td\ta\n", "m c b\nm d a\n", "m c.sph:B d.sph:A\n", "m,c_b,d_a\n"]
)
def test_a_side_selects_the_channel_whatever_the_default(enroll, channel, file, tmp_path):
    file("c.sph"), file("d.sph"), file("wav.scp", "c c.sph\nd d.sph\n"), file("enroll", enroll)
    for side in (0, 1):
        file("trials", f"modelid segment side\nm c {'ab'[side]}\nd c {'ab'[side]}\n")
        models = [[("c.sph", 1), ("d.sph", 0)], [("d.sph", channel)]]
        assert joined(tmp_path, channel=channel) == (models, [("c.sph", side)])


def test_sides_that_a_corpus_lists_itself(file, tmp_path):
    file("c.sph"), file("trials", "m c a\nm c b\n"), file("enroll", "m c_b\n")
    file("wav.scp", "c-A sph2pipe -f wav -c 1 c.sph |\nc-B sph2pipe -f wav -c 2 c.sph |\n")
    assert joined(tmp_path) == ([[("c.sph", 1)]], [("c.sph", 0), ("c.sph", 1)])
    file("wav.scp", "c sph2pipe -f wav -c 1 c.sph |\n")
    with pytest.raises(InputError, match=r"wav.scp, line 1: 'c' is one side of a call"):
        joined(tmp_path)


def test_cn_celeb_lists_name_wav_for_flac(file, tmp_path):
    file("enroll/id1-enroll.flac"), file("test/id1-a.flac"), file("data/id1/b.flac")
    trials, tests = file("lists/trials.lst", "id1-enroll test/id1-a.wav 1\n"), [("test/id1-a.flac", None)]
    whole = file("lists/enroll.lst", "id1-enroll enroll/id1-enroll.wav\n")
    assert joined(tmp_path, whole, trials=trials) == ([[("enroll/id1-enroll.flac", None)]], tests)
    parts = file("lists/enroll.map", "id1-enroll id1/b.wav\n")
    assert joined(tmp_path, parts, trials=trials) == ([[("data/id1/b.flac", None)]], tests)
    assert read_scores(file("scores.txt", "id1-enroll test/id1-a 7\n"), read_trials(trials)).tolist() == [7]
    with pytest.raises(InputError, match=r"lists both test/id1-a.flac and test/id1-a.wav"):
        joined(tmp_path, trials=file("both.txt", "test/id1-a.flac test/id1-a.wav\n"))
    with pytest.raises(InputError, match=r"line 1: the id 'nobody'.*data.enroll=FILE"):
        joined(tmp_path, trials=file("models.txt", "nobody test/id1-a.wav\n"))
    file("test/id1-a.mp3")
    with pytest.raises(InputError, match=r"may be any of test/id1-a.flac, test/id1-a.mp3"):
        joined(tmp_path, whole, trials=trials)


def test_asvspoof_is_scored_with_its_spoofs_apart(command, file, trained, recordings, tmp_path):
    (tmp_path / "flac").mkdir()
    for name, position in {"a0": 0, "b0": 1, "t0": 2, "s0": 3, "a1": 4, "t1": 5}.items():
        (tmp_path / f"flac/{name}.wav").symlink_to(recordings[position])
    file("female.trn", "P0 a0,b0\n"), file("male.trn", "P1 a1\n")
    bona_fide = "P0 t0 bonafide target\nP1 t1 bonafide target\nP0 t1 bonafide nontarget\nP1 t0 bonafide nontarget\n"
    file("with.trl", "P0 s0 A01 spoof\nP1 s0 A02 spoof\n" + bona_fide), file("without.trl", bona_fide)
    keys = f"model={trained}/model", f"data.eval={tmp_path}/flac"
    keys += (f"data.enroll=[{tmp_path}/female.trn,{tmp_path}/male.trn]",)
    assert "against 2 spoofs" in command("score", *keys, "data.trials=with.trl", "out=out").stdout
    scores, metrics = scores_of(tmp_path / "out"), metrics_of(tmp_path / "out")
    system = IVectorSystem.load(trained / "model")
    assert scores["P0", "s0"] == pytest.approx(system.verify(recordings[:2], recordings[3]), abs=0.01)
    assert (len(scores), metrics["targets"], metrics["nontargets"], metrics["spoofs"]["trials"]) == (6, 2, 2, 2)

    results = []
    for name in ("with", "without"):
        key, out = f"data.trials={tmp_path}/{name}.trl", tmp_path / name
        run_with("calibrate", *keys, key, f"out={out}")
        run_with("fuse", f"scores={tmp_path}/out/scores.txt", key, f"out={out}-fused")
        calibrated = IVectorSystem.load(out / "model").verify(*recordings[:2])
        results.append([calibrated, json.loads((tmp_path / f"{name}-fused/metrics.json").read_text())["cllr"]])
    np.testing.assert_allclose(*results, rtol=1e-3)


@pytest.mark.parametrize(
    "trials", ["alice_a alice_b\n", "alice alice.wav:B\n", "modelid segment side\nbob alice a\nbob alice b\n"]
)
def test_a_mono_file_is_not_two_sides(trials, file, tmp_path):
    file("trials", trials), file("bob.wav")
    soundfile.write(tmp_path / "alice.wav", np.zeros((800, 2)), 8000)
    assert joined(tmp_path)[1][-1] == ("alice.wav", 1)
    soundfile.write(tmp_path / "alice.wav", np.zeros(800), 8000)
    with pytest.raises(InputError, match=r"'alice.wav' is one side of a call or has one channel"):
        joined(tmp_path)
