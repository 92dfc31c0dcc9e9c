"""The manual's `sh` and `python` blocks run, page by page, its links lead somewhere, and its reference is current."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, metrics_of, run_with, scores_of
from store.test_kaldi_import import handmade  # noqa: F401
from store.test_onnx import write_network

from ivector_torch import IVectorSystem
from scripts import reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize(
    ("page", "language"),
    [pytest.param(p, kind, id=f"{p.stem}-{kind}") for p in PAGES for kind in ("sh", "python") if blocks(p, kind)],
)
def test_the_examples_run(page, language, corpus, trained, recordings, handmade, tmp_path, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("reader")
    links = {"source": "source", "new": "adapt", "eval": "eval", "known": "eval", "archive": "adapt"}
    for name, target in {**links, "a.wav": recordings[0], "b.wav": recordings[1]}.items():
        (folder / name).symlink_to(corpus / target)
    soundfile.write(folder / "talk.wav", np.concatenate([soundfile.read(path)[0] for path in recordings[:8]]), 8000)
    write_network(folder / "campplus.onnx")
    shutil.copytree(tmp_path, folder / "exp/extractor")
    (folder / "trials").write_text("".join(f"{int(a[:7] == b[:7])} {a} {b}\n" for a, b in scores_of(trained)))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "PATH": path,
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    program = [sys.executable] if language == "python" else ["sh", "-e"]
    done = subprocess.run(
        [*program, "-c", blocks(page, language)],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.stem)
def test_a_page_opens_with_an_example_that_is_run(page):
    assert re.search("^```(sh|python)$", page.read_text("utf-8").partition("\n## ")[0], re.MULTILINE)


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*.md")):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page}: {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{page}: {name}#{anchor}"
    for source in (*ROOT.glob("ivector_torch/**/*.py"), *ROOT.glob("scripts/*.py"), *ROOT.glob("benchmarks/**/*.py")):
        for name in re.findall(r"docs/\w+\.md", source.read_text("utf-8")):
            assert (ROOT / name).exists(), f"{source}: {name}"


def test_the_readmes_figures_are_those_of_the_results():
    def rows(page):
        lines = [line for line in (ROOT / page).read_text("utf-8").splitlines() if line.startswith("|")]
        return [re.findall(r"(?<=\| )(\d[\d.]*)(?: s)? \|", line) for line in lines]

    def is_taken_from(figures, row):
        rest = iter(row)
        return all(figure in rest for figure in figures)

    quoted = list(filter(None, rows("README.md")))
    assert len(quoted) > 5
    assert [row for row in quoted if not any(is_taken_from(row, full) for full in rows("docs/results.md"))] == []


def test_the_reference_is_current():
    committed = {path.name: path.read_text("utf-8") for path in reference.FOLDER.iterdir()}
    assert committed == reference.pages(), "run `make reference`"


def test_the_reference_has_each_public_member_of_a_system():
    members = [name for name in dir(IVectorSystem) if not (name.startswith("_") or hasattr(torch.nn.Module, name))]
    page = (reference.FOLDER / "python.md").read_text("utf-8")
    assert [name for name in members if not re.search(rf"^(\| `|#### `IVectorSystem\.){name}`", page, re.M)] == []


def test_the_reference_explains_each_key_that_is_written(trained, recordings, tmp_path, capsys):
    def explained(*tables):
        return {key for table in tables for keys in table for key in keys.split()}

    only_in_some_runs = {"spoofs", "cosine", "unadapted"}
    assert set(metrics_of(trained)) | only_in_some_runs == explained(reference.TRIAL_METRICS)
    assert {path.name + "/" * path.is_dir() for path in trained.iterdir()} - {".lock"} <= explained(reference.FILES)

    model, test, speakers = f"model={trained}/model", f"test={recordings[0]}", f"speakers={tmp_path}/people"
    run_with("enroll", model, speakers, "name=alice", f"data.enroll={recordings[1]}")
    capsys.readouterr()
    run_with("verify", model, speakers, test, "enroll=alice", "format=json")
    assert set(json.loads(capsys.readouterr().out)) == explained(reference.VERIFY_ANSWER, reference.ANY_ANSWER)
    run_with("identify", model, speakers, test, "format=json")
    assert set(json.loads(capsys.readouterr().out)) == explained(reference.IDENTIFY_ANSWER, reference.ANY_ANSWER)

    shutil.copy(recordings[0], tmp_path / "talk.wav")
    (tmp_path / "reference.rttm").write_text("SPEAKER talk 1 0 2 <NA> <NA> alice <NA> <NA>\n")
    run_with("diarize", model, f"data.eval={tmp_path}/talk.wav", f"out={tmp_path}/turns")
    assert set(metrics_of(tmp_path / "turns")) == explained(reference.DIARIZATION_METRICS)
