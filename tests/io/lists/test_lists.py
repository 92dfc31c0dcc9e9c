import numpy as np
import pytest

from ivector_torch import InputError
from ivector_torch.io.lists import table
from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.io.lists.protocol import read_enrollment
from ivector_torch.io.lists.trials import all_pairs, read_scores, read_trials, write_scores

CLEAN = "007 NA target\n007 1e5 nontarget\nNA 1e5 nontarget\n"
SAVED_AS = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "tabs and padding": "\t " + CLEAN.replace(" ", " \t ").replace("\n", "  \n"),
    "commas": CLEAN.replace(" ", ","),
    "commas and spaces": CLEAN.replace(" ", ", "),
    "semicolons and empty rows": CLEAN.replace(" ", ";").replace("\n", ";\n;;;\n\n"),
    "quotes": "".join('"' + line.replace(" ", '","') + '"\n' for line in CLEAN.splitlines()),
    "letter case": CLEAN.replace("nontarget", "NonTarget").replace(" target", " TARGET"),
    "comment": "# made by hand\n" + CLEAN,
    "header": "Enroll Test Label\n" + CLEAN,
    "title and header": "My trials, 2026\n\nenroll;test;label\n" + CLEAN.replace(" ", ";"),
    "VoxCeleb": "1 007 NA\n0 007 1e5\n0 NA 1e5\n",
    "digits last": "007 NA 1\n007 1e5 0\nNA 1e5 0\n",
    "NIST": "modelid\tsegmentid\tside\ttargettype\n007\tNA\ta\ttarget\n007\t1e5\ta\tnontarget\nNA\t1e5\ta\tnontarget\n",
}


@pytest.fixture
def file(tmp_path):
    def write(text, name="list"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_trials_as_people_save_them(text, file):
    trials = read_trials(file(text))
    assert [trials.describe(i) for i in range(len(trials))] == ["007 NA", "007 1e5", "NA 1e5"]
    assert trials.labels.tolist() == [1, 0, 0] and not trials.conditions


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b target\n\nc d\ne f target\n", "line 3: expected 'enroll test target"),
        ("a b target\nc d maybe\ne f target\n", "line 2: expected the label.*'c d maybe'"),
        ("1 a b\n2 c d\n0 e f\n", "line 2: expected the label"),
        ("My trials\na b target\nc d target\n", "line 1: .*title"),
        ("a b target\nc d target\na b nontarget\n", "line 3: a b is listed as both"),
        ("a,b,target\nc,,target\n", "line 2: expected an id"),
        ("\n\n", "no entries"),
        (CLEAN.encode("utf-16"), "line 1: not UTF-8"),
        (b"a b target\n\xe9 b target\n", "line 2: not UTF-8"),
        ("x " * 100, "limit of 64 columns"),
    ],
)
def test_bad_trials_name_the_file_line_and_cause(text, message, file):
    with pytest.raises(InputError, match=f"list.*{message}"):
        read_trials(file(text))


def test_line_numbers_and_ids_hold_across_chunks(file, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_BYTES", 50)
    text = "".join(f"e{i % 7} t{i} target{' late' * (i > 90)}\r\n\r\n" for i in range(100))
    trials = read_trials(file(text))
    assert [trials.describe(i) for i in range(100)] == [f"e{i % 7} t{i}" for i in range(100)]
    assert trials.lines.tolist() == list(range(1, 200, 2)) and trials.conditions["condition"].names == ["", "late"]


def test_nist_keys_give_sides_impostor_kinds_and_conditions(file):
    text = "modelid\tsegment\tside\ttargettype\tlanguage\nm\ts\ta\ttarget\tx y\nm\ts\tB\tknown\t\nm\tt\ta\tunknown\tz\n"
    trials = read_trials(file(text))
    assert [trials.describe(i) for i in range(3)] == ["m s_a", "m s_b", "m t_a"]
    assert trials.labels.tolist() == [1, 2, 0] and trials.conditions["language"].names == ["x y", "", "z"]


def test_ids_keep_their_commas_and_spaces(file):
    assert read_trials(file("#1 a\n# a comment\n#2 b\n")).describe(1) == "#2 b"
    assert read_trials(file("a,1 b,2\nc,3 d,4\n")).describe(1) == "c,3 d,4"
    assert read_trials(file('"a b","c,d",target\n"e","f",target\n')).describe(0) == "a%20b c,d"


@pytest.mark.parametrize(
    "text",
    [
        "NA 1e5 -2e0\nx y 9\n007 NA 0.5\n007 1e5 1.25\n007 NA 0.5\n",
        "007;NA;0,5\n007;1e5;1,25\nNA;1e5;-2\n",
        "modelid\tsegmentid\tside\tLLR\n007\tNA\ta\t+.5\n007\t1e5\ta\t1.25\nNA\t1e5\ta\t-2\n",
    ],
)
def test_scores_are_joined_by_id(text, file):
    assert read_scores(file(text, "scores"), read_trials(file(CLEAN))).tolist() == [0.5, 1.25, -2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("007 NA 1\nNA 1e5 2\n", "list, line 2: .*scores has no score for 007 1e5; 1 of 3"),
        ("007 NA 1\n007 1e5 nan\n", "scores, line 2: expected a finite number"),
        ("007 NA 1\n007 1e5 high\n", "scores, line 2: expected a finite number"),
        ("007 NA 1\n007 1e5 1,234\n", "scores, line 2: expected a finite number such as 1.25"),
        ("007 NA 1\n007 NA 2\n", "scores, line 2: this pair has another score on line 1"),
    ],
)
def test_bad_scores_are_refused(text, message, file):
    with pytest.raises(InputError, match=message):
        read_scores(file(text, "scores"), read_trials(file(CLEAN)))


def test_written_scores_read_back_exactly(tmp_path):
    trials = all_pairs([f"ü {i}" for i in range(400)], ["a", "b"] * 200, tmp_path)
    scores = (np.random.default_rng(0).normal(size=len(trials)) ** 9).astype(np.float32)
    write_scores(tmp_path / "scores", trials, scores)
    assert (tmp_path / "scores").read_text().startswith("ü%200 ü%201 ")
    assert np.array_equal(read_scores(tmp_path / "scores", trials).astype(np.float32), scores)


def test_too_many_pairs_are_refused(tmp_path):
    with pytest.raises(InputError, match="199,990,000 trials"):
        all_pairs(["x"] * 20000, ["s"] * 20000, tmp_path)


def test_enrolment_lists(file):
    for text in ("m a b\nn c\nm d\n", "m,a,b\nn,c,\nm,d,\n", "m a,b\nn c\nm d\n", "model utt\nm a b d\nn c\n"):
        models = read_enrollment([file(text)])
        assert {name: model.utterances for name, model in models.items()} == {"m": ["a", "b", "d"], "n": ["c"]}
    assert read_enrollment([file("m x,1 y,2\nn a b\n")], {"x,1", "y,2"})["m"].utterances == ["x,1", "y,2"]


def test_a_kaldi_directory(file, tmp_path):
    audio = file("", "my audio, take 1.wav")
    file(f"r1 {audio}\r\nr2\t{audio.name}\r\n", "wav.scp")
    file("u1 r1 0.5 2\nu2 r2 1 -1\n", "segments")
    file("u2 007\nu1 NA\nunused x\n", "utt2spk")
    file("007 F\nNA male\n", "spk2gender")
    found = [(u.id, *u.source[:3], u.speaker, u.gender) for u in read_corpus(tmp_path, genders=True).utterances]
    assert found == [("u1", str(audio), 0.5, 2, "NA", "m"), ("u2", str(audio), 1, None, "007", "f")]
    file(b"\xff not even text", "utt2spk")
    assert {u.speaker for u in read_corpus(tmp_path, labels=False).utterances} == {None}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "r a.wav\nr a.wav\n", "wav.scp, line 2: the recording 'r' is already on line 1"),
        ("wav.scp", "r a.wav\ns\n", "wav.scp, line 2: expected 'recording path'"),
        ("wav.scp", "r gone.wav\n", "wav.scp, line 1: no such file: gone.wav"),
        ("wav.scp", "r touch ran |\n", "wav.scp, line 1: .* shell command"),
        ("segments", "u x 0 1\n", "segments, line 1: the recording 'x' is not in wav.scp"),
        ("segments", "u r 0 1\nv r 2 1\n", "segments, line 2: expected a start"),
        ("utt2spk", "other s\n", "utt2spk: no speaker for 1 utterances: r"),
    ],
)
def test_a_bad_kaldi_directory(name, text, message, file, tmp_path):
    file("", "a.wav"), file("r a.wav\n", "wav.scp"), file(text, name)
    with pytest.raises(InputError, match=message):
        read_corpus(tmp_path)


def test_a_relative_path_that_exists_twice_is_refused(file, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    file("", "here/a.wav"), file("r a.wav\n", "wav.scp")
    assert read_corpus(tmp_path).utterances[0].source.path == str(tmp_path / "here/a.wav")
    file("", "a.wav")
    with pytest.raises(InputError, match="exists both"):
        read_corpus(tmp_path)


def test_a_folder_of_audio(file, tmp_path):
    (tmp_path / "id1/video").mkdir(parents=True)
    (tmp_path / "id1/loop").symlink_to(tmp_path)
    for name in ("id1/video/a b.WAV", "id1/._a.wav", "id1/notes.txt", "loose.flac"):
        file("", name)
    found = [(u.id, u.speaker) for u in read_corpus(tmp_path).utterances]
    assert found == [("id1/video/a b.WAV", "id1"), ("loose.flac", None)]
