"""`make gpu-report`: its measurements at tiny sizes on a pretended GPU, and its page."""

import contextlib
import getpass
import io
import socket
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, train_with

from benchmarks import gpu_parts, gpu_report
from benchmarks.gpu_report import Part
from benchmarks.measure import Measurement


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


def command_in_this_process(name, *keys, **paths):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train_with(*keys, "metrics.resamples=20", *(f"{key.replace('_', '.')}={path}" for key, path in paths.items()))
    return Measurement(1.0, printed.getvalue())


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("machine", "| GPU | a pretended GPU, 16 GB; 2 in the node |"),
        ("agreement", "; 0 decisions change | yes |"),
        ("targets", "times real time | 100,000 | 0.0000 | yes |"),
        ("stages", "| m_step, per iteration |"),
        ("job", "; statistics "),
    ],
)
def test_each_part_measures(part, expected, scratch, gpus, capsys, monkeypatch):
    monkeypatch.setattr(gpu_parts, "run_command", command_in_this_process)
    assert gpu_parts.run(part, "cuda", scratch, tiny=True), capsys.readouterr()
    printed = capsys.readouterr().out
    assert expected in printed and "**" not in printed and str(scratch) not in printed
    assert gpus.peak or part == "machine"


def test_a_failed_row_stops_no_other(scratch, capsys, monkeypatch):
    monkeypatch.setattr(gpu_parts, "refine_subspace", None)
    assert not gpu_parts.run("targets", "cpu", scratch, tiny=True)
    printed, errors = capsys.readouterr()
    assert "| **failed** |" in printed and "times real time" in printed and "TypeError" in errors


def test_parts_that_fail_crash_or_hang_are_reported_and_the_rest_run(tmp_path):
    parts = [
        Part("Hangs", 0.5, ["sh", "-c", f"echo '| early |'; trap '' INT; sleep 60 & echo $! > {tmp_path}/pid; wait"]),
        Part("Fails", 20, ["sh", "-c", f"echo 'no {tmp_path}/a.wav' >&2; exit 3"]),
        Part("Crashes", 20, ["sh", "-c", "kill -KILL $$"]),
        Part("Works", 20, ["echo", "| a | b |"]),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_report, "_GRACE_SECONDS", 0.1)
        assert not gpu_report.write_report(parts, tmp_path / "page.md")
    page = (tmp_path / "page.md").read_text()
    for line in ("| Hangs | **ran out of time**", "| early |", "| Fails | **failed** with status 3", "    no <path>\n"):
        assert line in page
    assert "| Crashes | **failed**" in page and "| Works | passed" in page and page.endswith("## Works\n\n| a | b |\n")
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'File "{ROOT}/ivector_torch/tv/em.py", line 3', 'File "ivector_torch/tv/em.py", line 3'),
        (f'File "{psutil.__file__}"', 'File "psutil/__init__.py"'),
        ("No such file: '/scratch/secret project/a.wav'", "No such file: <path>"),
        ("out=/home/Ann Lee/run failed", "out=<path> failed"),
        ("../../lab/env/torch.py:5: Error", "<path> Error"),
        ("alee@GPU17.lab.example:55 [0] NCCL WARN gpu17", "<user>@<host>:55 [0] NCCL WARN <host>"),
        ("connect to 10.1.2.3:29500 or [fe80::1c2:33]", "connect to <address>:29500 or [<address>]"),
        ("FAILED tests/test_gmm.py::test_a[cuda] 1/2 GFLOP/s", "FAILED tests/test_gmm.py::test_a[cuda] 1/2 GFLOP/s"),
    ],
)
def test_the_page_names_no_user_host_or_path(text, expected, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu17.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "alee")
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    assert gpu_report.anonymous(text) == expected


def test_the_command_installs_nothing_and_has_ten_minutes(tmp_path):
    line = [
        "make",
        "--dry-run",
        "--no-print-directory",
        "gpu-report",
        f"VENV={tmp_path}/none",
        f"PYTHON={sys.executable}",
    ]
    assert subprocess.check_output([*line, "ARGS="], cwd=ROOT, text=True).split()[1:] == ["-m", "benchmarks.gpu_report"]
    assert sum(part.seconds for part in gpu_report.parts_for("cuda", tmp_path, False)) < 580
