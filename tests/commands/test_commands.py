"""The commands as separate processes."""

import csv
import dataclasses
import io
import os
import re
import signal
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from importlib.metadata import version

import kaldiio
import numpy as np
import pytest
from helpers import ROOT, SMALL, close, command_module, metrics_of, scores_of

from ivector_torch import IVectorSystem, commands
from ivector_torch.commands.cli import explained_keys, help_text
from ivector_torch.runs.console import Console
from ivector_torch.training.inputs import _temporary_cache, open_call
from ivector_torch.training.recipe import flattened


def test_the_main_job_runs_from_a_wheel_and_adapting_helps(command, tmp_path, tmp_path_factory, monkeypatch):
    built = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", built], cwd=ROOT, check=True)
    zipfile.ZipFile(next(built.glob("*.whl"))).extractall(built / "site")
    monkeypatch.setenv("PYTHONPATH", str(built / "site"))
    assert "synthetic" in command("train", "+adapt=iterative").stdout
    (out,) = (tmp_path / "runs").iterdir()
    metrics = metrics_of(out)
    assert metrics["eer"] < 0.85 * metrics["unadapted"]["eer"] and metrics["unadapted"]["eer"] < 0.3
    assert len(scores_of(out)) == metrics["targets"] + metrics["nontargets"]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_extract_writes_what_embed_gives(command, trained, recordings, tmp_path):
    (tmp_path / "audio").mkdir()
    for name, path in zip(("a b.wav", "ü.wav"), recordings, strict=False):
        (tmp_path / "audio" / name).write_bytes(path.read_bytes())
    command("extract", f"model={trained}/model", "data.eval=audio", "out=out")
    arrays, archive = np.load(tmp_path / "out/ivectors.npz"), kaldiio.load_scp(str(tmp_path / "out/ivectors.scp"))
    assert arrays["ids"].tolist() == ["a b.wav", "ü.wav"] and list(archive) == ["a%20b.wav", "ü.wav"]
    assert np.array_equal(np.stack(list(archive.values())), arrays["vectors"])
    close(arrays["vectors"], IVectorSystem.load(trained / "model").embed(recordings[:2]))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_evaluate_agrees_with_the_run_and_its_report_keeps_text_as_text(command, trained, tmp_path):
    names = ["<script>alert(1)</script>", '"onload="x']
    rows = [
        (e, t, "target" if e[:7] == t[:7] else "nontarget", names[i % 2]) for i, (e, t) in enumerate(scores_of(trained))
    ]
    (tmp_path / "key").write_text("".join(" ".join(row) + "\n" for row in reversed(rows)))
    command("evaluate", f"scores={trained}/scores.txt", "data.trials=key", "out=out")
    found, expected = metrics_of(tmp_path / "out"), metrics_of(trained)
    del found["min_dcf"]["sre16"], expected["min_dcf"]["sre16"]  # it equalises the conditions, which one key lacks
    assert found["eer"] == expected["eer"] and found["min_dcf"] == expected["min_dcf"]
    assert sum(found["conditions"][name]["targets"] for name in names) == expected["targets"]
    page = Page((tmp_path / "out/report.html").read_text())
    assert all(name in page.text for name in names) and "svg" in page.tags
    assert "script" not in page.tags and not {"src", "href", "onload"} & page.attributes


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_sweep_shares_a_cache_outlives_a_failed_job_and_compares_the_others(command, corpus, tmp_path):
    (tmp_path / "<b>=1").symlink_to(corpus / "eval")
    keys = f"data.train={corpus}/source", f"data.eval='{corpus}/eval','<b>=1'", "tv.iterations=1,-1,2"
    done = command("train", "-m", *SMALL, "calibration_folds=0", *keys, "out=sweep", status=1)
    assert done.stdout.count("cached    UBM") == 3 and "2 of the 6 jobs failed:\njob 1: tv.iter" in done.stderr
    rows = rows_of(tmp_path / "sweep/summary.csv")
    assert list(rows[0])[:4] == ["job", "data.eval", "tv.iterations", "eer"]
    assert [row["tv.iterations"] for row in rows] == ["1", "-1", "2"] * 2 and "tv.iterations=-1" in rows[1]["error"]
    for row in (rows[0], rows[5]):
        metrics, model = metrics_of(folder := tmp_path / "sweep" / row["job"]), IVectorSystem.load(folder / "model")
        assert (float(row["eer"]), float(row["min_dcf.sre12"])) == (metrics["eer"], metrics["min_dcf"]["sre12"])
        steps = [step for step in rows_of(folder / "objectives.csv") if step["stage"].startswith("subspace")]
        assert len(steps) == model.info["recipe"]["tv"]["iterations"] == int(row["tv.iterations"])
    assert [step["iteration"] for step in steps] == ["1", "2"]
    assert float(steps[0]["objective"]) < float(steps[1]["objective"])
    page = Page(text := (tmp_path / "sweep/report.html").read_text("utf-8"))
    assert "5: <b>=1, 2" in page.text and "<b>=1" not in text and f"{100 * metrics['eer']:.2f}" in page.text
    assert "svg" in page.tags and "script" not in page.tags


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score model=x", "data.eval is missing"),
        ("evaluate scores=none data.trials=absent", "absent: no such file"),
        ("evaluate scores=données,1", "données,1: no such file"),
        ("evaluate scores='open", "Check its quotes"),
        ("evaluate metrics.resamples=1,2", "a sweep needs -m"),
        ("evaluate typo=1", "typo"),
        ("train +adapt=best", "choose from auto, center"),
        ("evaluate scores.txt", "scores.txt: each argument is key=value, as in\n  ivector-torch evaluate scores="),
        ("evaluate --scores scores.txt", "--scores: each argument is key=value"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_leaves_nothing(line, message, command, tmp_path):
    printed = command(*line.split(), status=1).stderr
    assert message in printed and len(printed.splitlines()) < 10
    assert not list(tmp_path.iterdir())


def test_help_opens_with_the_purpose_and_an_example(command):
    printed = command("train", "--help").stdout
    assert printed.startswith("Train a system") and "stages: auto, center" in printed
    common = printed.partition("Common keys")[2].partition("Other keys")[0]
    keys = "data.train data.eval out model +adapt data.adapt +recipe"
    assert re.findall(r"^  (\S+)=", common, re.MULTILINE) == keys.split()


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_help_explains_every_key(name):
    module = command_module(name)
    explained = {key: meaning for key, _, meaning in explained_keys(module.Config())}
    assert list(explained) == list(flattened(dataclasses.asdict(module.Config())))
    assert [key for key, meaning in explained.items() if not meaning] == []
    assert f"ivector-torch {name} " in help_text(module.__doc__, module.Config)


def test_one_program_lists_the_commands_and_runs_them(tmp_path):
    def run(*words):
        return subprocess.run([sys.executable, "-m", "ivector_torch", *words], cwd=ROOT, capture_output=True, text=True)

    assert [line.split()[0] for line in run().stdout.splitlines() if line[:2] == "  "] == list(commands.COMMANDS)
    assert "absent: no such file" in run("evaluate", "scores=absent", f"out={tmp_path}").stderr
    assert "there is no command 'scor'" in run("scor").stderr
    assert run("--version").stdout == run("train", "--version").stdout == f"ivector-torch {version('ivector-torch')}\n"


def test_output_in_a_windows_code_page_spells_out_what_it_lacks(command, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert "\\u0141ukasz" in command("evaluate", "scores=Łukasz", "--cfg", "job").stdout
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    Console().say("Łukasz Müller")  # as a library call with verbose=True does
    assert output.buffer.getvalue() == b"\\u0141ukasz M\xfcller\n"


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_a_sweep_runs_on_a_launcher(launcher, command, tmp_path):
    (tmp_path / "scores").write_text("a b 1 target\na c 0 nontarget\n")
    command("evaluate", "-m", *f"hydra/launcher={launcher}".split(), "scores=scores", "metrics.resamples=0,1")
    (out,) = (tmp_path / "runs").iterdir()
    assert [metrics_of(out / job)["eer"] for job in "01"] == [0, 0]
    assert [row["metrics.resamples"] for row in rows_of(out / "summary.csv")] == ["0", "1"]


def test_the_next_call_removes_what_a_killed_one_left(corpus, trained, tmp_path, monkeypatch):
    """The process sends itself SIGTERM as soon as its cache holds something."""
    script = f"""
import os, signal
from ivector_torch import IVectorSystem
from ivector_torch.runs.run import Cache
put = Cache.put
Cache.put = lambda *arguments: (put(*arguments), os.kill(os.getpid(), signal.SIGTERM))
IVectorSystem.load({str(trained / "model")!r}).adapt({str(corpus / "adapt")!r})"""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with open_call([], None, None, False, None) as running:
        done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)})
        assert done.returncode == -signal.SIGTERM and list(tmp_path.rglob("*.safetensors"))
        with open_call([], None, None, False, None):
            assert running.run.cache.folder.exists() and not list(tmp_path.rglob("*.safetensors"))
    assert not list(tmp_path.glob("ivector_torch-*"))


def test_calls_that_start_and_end_at_once_leave_each_others_caches_alone(tmp_path, monkeypatch):
    """A lock belongs to its open file, so threads meet here exactly as processes do."""

    def calls(_):
        for _ in range(100):
            with _temporary_cache() as cache:
                (cache / "entry").write_text("vectors")
                assert (cache / "entry").read_text() == "vectors"

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(calls, range(4)))
    assert not list(tmp_path.rglob("entry"))
