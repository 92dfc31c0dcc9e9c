"""The scripts and the benchmarks run, on tiny inputs. Nothing here asserts a speed."""

import json
import os
import re
import runpy
import subprocess
import sys

import pytest
import soundfile
from helpers import ROOT, SMALL, metrics_of, train_with

from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.io.lists.trials import read_trials


def python(*words, status=0):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_voxceleb(tmp_path):
    touch(tmp_path / "wav", *(f"id1000{s}/vi-deo/0000{n}.wav" for s in range(3) for n in range(2)))
    (tmp_path / "meta.csv").write_text(
        "VoxCeleb1 ID\tVGGFace1 ID\tGender\tSet\nid10000\tA\tm\tdev\nid10001\tB\tf\tdev\nid10002 ,n1 ,f ,dev\n"
    )
    (tmp_path / "list").write_text(
        "1 id10000/vi-deo/00000.wav id10000/vi-deo/00001.wav\n0 id10000/vi-deo/00000.wav id10001/vi-deo/00000.wav\n"
    )
    script = "scripts/prepare_corpus.py", "voxceleb", tmp_path / "wav"
    python(*script, tmp_path / "test", "--trials", tmp_path / "list")
    python(*script, tmp_path / "train", "--without-speakers-of", tmp_path / "list", "--meta", tmp_path / "meta.csv")
    assert len(read_corpus(tmp_path / "test").utterances) == 3 and read_trials(
        tmp_path / "test/trials"
    ).labels.tolist() == [1, 0]
    assert {(u.speaker, u.gender) for u in read_corpus(tmp_path / "train", genders=True).utterances} == {
        ("id10002", "f")
    }


def test_librispeech(tmp_path):
    touch(tmp_path / "dev", *(f"{s}/{c}/{s}-{c}-000{n}.flac" for s in (14, 16, 17) for c in (1, 2) for n in range(2)))
    (tmp_path / "SPEAKERS.TXT").write_text(
        ";ID |SEX| SUBSET\n14   | F | dev | 25.03 | |A|B\n16 | F | dev | 1 | M\n17 | M | dev | 1 | C\n"
    )
    python("scripts/prepare_corpus.py", "librispeech", tmp_path / "dev", tmp_path / "data", "--make-trials")
    rows = [line.split() for line in (tmp_path / "data/trials").read_text().splitlines()]
    assert {(a[:2], b[:2]) for a, b, label in rows if label == "nontarget"} == {("14", "16"), ("16", "14")}
    assert {(a[:2] == b[:2], a[3] == b[3]) for a, b, label in rows if label == "target"} == {(True, False)}
    assert "not empty" in python(
        "scripts/prepare_corpus.py", "librispeech", tmp_path / "dev", tmp_path / "data", status=1
    )


def test_paper_tables_hold_each_runs_figures(corpus, tmp_path):
    data = "--train", corpus / "source", "--task", "toy", "-", corpus / "eval", "--out", tmp_path
    table = python("scripts/paper_tables.py", "fang2012", *data, *SMALL)
    overall, changes = table.split("\n\n")[:2]
    rows = {line.split("|")[1].strip(): line for line in overall.splitlines()}
    assert len(re.findall(r"[+-]\d+ \[[+-]\d+, [+-]\d+\]", changes)) == 5
    metrics = json.loads((tmp_path / "fang2012/1-toy-PLDA/metrics.json").read_text())
    assert len(rows) == 8 and f"/ {100 * metrics['eer']:.2f}" in rows["PLDA"] and "0.4725 / 6.92" in rows["PLDA"]


def test_paper_tables_adapt_as_the_train_command_does_and_draw_a_curve(corpus, tmp_path):
    data = "--train", corpus / "source", "--task", "toy", corpus / "adapt", corpus / "eval", "--out", tmp_path
    printed = python(
        "scripts/paper_tables.py",
        "li2014",
        *data,
        "--rows",
        "^combined, (joint|damped), on dev",
        "--amount",
        20,
        *SMALL,
    )
    paths = (f"data.{key}={corpus / name}" for key, name in (("train", "source"), ("adapt", "adapt"), ("eval", "eval")))
    train_with("+recipe=li2014", "+adapt=combined", "calibration_folds=0", *SMALL, *paths, f"out={tmp_path}/run")
    metrics, curve = metrics_of(tmp_path / "run"), printed.split("\n\n")[2].splitlines()
    none, few, whole = (float(cell.split("/")[0]) for cell in curve[2].split("|")[2:5])
    assert [none, whole] == pytest.approx([100 * metrics["unadapted"]["eer"], 100 * metrics["eer"]], abs=0.1)
    assert few != whole and len(curve) == 4 and "combined, damped" in curve[3]


@pytest.mark.parametrize("channel", ["telephone", "babble"])
def test_development_folds_share_no_speaker(channel, corpus, recordings, tmp_path):
    names = [str(path.relative_to(corpus / "eval")) for path in recordings]
    (tmp_path / "truth").write_text("".join(f"{name} {name[:7]} {i % 2} all\n" for i, name in enumerate(names)))
    python("scripts/development_sets.py", corpus / "eval", tmp_path / "truth", tmp_path / "dev", "--channel", channel)
    adapt, tested = (read_corpus(tmp_path / "dev/fold1" / part).utterances for part in ("adapt", "eval"))
    assert len(adapt) == len(tested) == 20 and not {u.id[:7] for u in adapt} & {u.speaker for u in tested}
    assert read_trials(tmp_path / "dev/all/trials").labels.sum() == 10 * 4  # two sessions of two utterances each
    assert soundfile.info(tested[0].source.path).frames == soundfile.info(corpus / "eval" / tested[0].id).frames


def test_the_stage_benchmark_runs_and_the_tools_agree(corpus):
    """With Kaldi's programs on PATH, this also holds our kernels against Kaldi's."""
    keys = "--sizes", "tiny", "--seconds", 3, "--stages", "e_step", "extraction", "--peers", "kaldi", "textbook"
    printed = python("-m", "benchmarks", *keys, "--data", corpus / "source")
    assert "e_step, per utterance" in printed and "x |" in printed and "DISAGREES" not in printed


def test_the_scripts_that_tune_diarization(corpus, trained, recordings, tmp_path, monkeypatch, capsys):
    def script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")

    truth, talks = tmp_path / "truth", tmp_path / "talks"
    truth.write_text("".join(f"{path.parent.name}/{path.name} {path.parent.name} 0 all\n" for path in recordings))
    script("one_microphone_talks.py", corpus / "eval", truth, talks, "--seconds", 10, "--count", 2)
    assert sorted(path.name for path in talks.iterdir()) == ["reference.rttm", "talk00.wav", "talk01.wav"]
    script("tune_diarization.py", trained / "model", talks, "--vary", "initial_seconds=99")
    *tried, chosen = capsys.readouterr().out.splitlines()
    assert len(tried) == 5 and chosen.startswith("Settings(") and "initial_seconds=99" in tried[-1]
    assert len({line.partition(": ")[2] for line in tried}) == 5 and any(line.endswith(chosen) for line in tried)
