"""The manual's `sh` and `python` blocks run, page by page, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, scores_of
from store.test_kaldi_import import handmade  # noqa: F401

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize(
    ("page", "language"),
    [pytest.param(p, kind, id=f"{p.stem}-{kind}") for p in PAGES for kind in ("sh", "python") if blocks(p, kind)],
)
def test_the_examples_run(page, language, corpus, trained, recordings, handmade, tmp_path, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("reader")
    links = {
        "source": corpus / "source",
        "new": corpus / "adapt",
        "eval": corpus / "eval",
        "a.wav": recordings[0],
        "b.wav": recordings[1],
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    shutil.copytree(tmp_path, folder / "exp/extractor")
    (folder / "trials").write_text("".join(f"{int(a[:7] == b[:7])} {a} {b}\n" for a, b in scores_of(trained)))
    if language == "python":
        shutil.copytree(trained / "model", folder / "run/model")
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / name if name else page).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
