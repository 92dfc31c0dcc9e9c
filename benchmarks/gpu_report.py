"""Test, check and time ivector_torch on a GPU, and write one Markdown page that can be sent to its maintainers.

    python -m benchmarks.gpu_report [--out gpu-report.md]

It needs no data and no network, and ends within ten minutes. Each part is a process of its own, since a CUDA error
spoils its process. CUDA_VISIBLE_DEVICES chooses the GPU. The exit status is 1 if a part failed.
"""

import argparse
import getpass
import importlib.util
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import CORES
from ivector_torch.commands import starting

ROOT = Path(__file__).parents[1]
_MEASUREMENTS = {  # the functions of gpu_parts.py, with their titles and seconds
    "machine": ("Machine", 40),
    "agreement": ("Agreement with the CPU", 100),
    "targets": ("Targets", 80),
    "stages": ("Stages", 80),
    "job": ("Whole job", 100),
}
_TEST_SECONDS = 170
_GRACE_SECONDS = 5  # for a part that is out of time to say what it has found
_SHOWN_LINES = 40


class Part(NamedTuple):
    title: str
    seconds: float  # it also gets what the parts before it have left
    line: Sequence[str]
    prints_markdown: bool = True


def parts_for(device: str, scratch: Path, tiny: bool) -> list[Part]:
    line = [sys.executable, "-m", "benchmarks.gpu_report", f"--device={device}", f"--scratch={scratch}"]
    line += ["--tiny"] * tiny
    measured = [Part(title, seconds, [*line, f"--part={name}"]) for name, (title, seconds) in _MEASUREMENTS.items()]
    tests = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=line", "--disable-warnings", "--color=no"]
    tests += ["-p", "no:cacheprovider", f"--basetemp={scratch / 'tests'}"]
    tests += ["-m", "cuda"] * (device != "cpu") + ["tests/gmm/test_gmm.py"] * (tiny or device == "cpu")
    settings = ["env", "OMP_NUM_THREADS=1", "IVECTOR_TORCH_TEST_PRETEND=0"]
    is_shared = "Exclusive" not in nvidia_smi("compute_mode")  # an exclusive GPU takes one process at a time
    if is_shared and not tiny and importlib.util.find_spec("xdist"):
        tests += ["-n", str(min(8, len(CORES))), "--dist", "worksteal"]
    return [*measured, Part("Tests", _TEST_SECONDS, [*settings, *tests], prints_markdown=False)]


def nvidia_smi(field: str) -> str:
    """What the driver says of the first GPU, or nothing."""
    with suppress(OSError, subprocess.SubprocessError):
        line = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
        return subprocess.check_output(line, text=True, timeout=10).partition("\n")[0]
    return ""


def write_report(parts: Sequence[Part], out: Path) -> bool:
    """The page is written again after each part, so that even a killed job leaves one. Returns whether all passed."""
    outcomes, sections, deadline = dict.fromkeys((part.title for part in parts), "not run"), [], time.monotonic()

    def write() -> None:
        summary = "\n".join(["| part | outcome |", "|---|---|", *(f"| {k} | {v} |" for k, v in outcomes.items())])
        out.write_text("\n\n".join(["# ivector_torch on a GPU", summary, *sections]) + "\n", "utf-8")

    write()
    passed = True
    for part in parts:
        print(f"{part.title}: ", end="", flush=True)
        start, deadline = time.monotonic(), deadline + part.seconds
        status, printed, errors = _run(part.line, deadline - start)
        verdict = {0: "passed", None: "**ran out of time**"}.get(status, f"**failed** with status {status}")
        outcomes[part.title] = f"{verdict} after {time.monotonic() - start:.0f} s"
        print(outcomes[part.title].replace("*", ""), flush=True)
        blocks = [printed.strip() if part.prints_markdown else _quoted(printed), "" if status == 0 else _quoted(errors)]
        sections += [f"## {part.title}", *filter(None, blocks)]
        passed &= status == 0
        write()
    return passed


def _run(line: Sequence[str], seconds: float) -> tuple[int | None, str, str]:
    """The exit status, or None if the time ran out, and the two outputs. Nothing that it started lives on."""
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as errors:
        environment, status = os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}, None
        process = subprocess.Popen(line, cwd=ROOT, env=environment, stdout=printed, stderr=errors, process_group=0)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(_GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        printed.seek(0), errors.seek(0)
        return status, printed.read().decode(errors="replace"), errors.read().decode(errors="replace")


def _quoted(text: str) -> str:
    """The end of a program's output, as an indented block."""
    return "\n".join(f"    {line[:200]}" for line in anonymous(text).strip().splitlines()[-_SHOWN_LINES:])


def anonymous(text: str) -> str:
    """Without paths, addresses, or the names of the user and the host. Source files keep their place in the package."""
    for source in sorted({str(ROOT), *sysconfig.get_paths().values()}, key=len, reverse=True):
        text = text.replace(f"{source}/", "")
    for folder in {os.path.expanduser("~"), tempfile.gettempdir(), str(ROOT), sys.prefix} - {"/"}:
        text = text.replace(folder, "/folder")  # these may hold spaces
    text = re.sub(r"""(['"])(?:\.\./|/)[^'"\n]*\1|(?<![\w.)\]])(?:\.\./|~?/)[^\s'"]+""", "<path>", text)
    text = re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b|(?<![\w:])([0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\b", "<address>", text)
    names = {"host": socket.gethostname().partition(".")[0]}
    with suppress(KeyError, OSError):  # in a container the user may have no name
        names["user"] = getpass.getuser()
    for kind, name in names.items():
        text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])(\.[\w-]+)*", f"<{kind}>", text)
    return text


def main() -> bool:
    parser = argparse.ArgumentParser("gpu-report", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tries the report itself")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"), help="the page to write")
    parser.add_argument("--scratch", type=Path, help="where to put temporary files")
    parser.add_argument("--tiny", action="store_true", help="sizes that measure nothing, to try the report itself")
    parser.add_argument("--part", choices=_MEASUREMENTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        with starting():
            from benchmarks import gpu_parts
        return gpu_parts.run(arguments.part, arguments.device, arguments.scratch, arguments.tiny)
    with tempfile.TemporaryDirectory(dir=arguments.scratch, ignore_cleanup_errors=True) as scratch:
        passed = write_report(parts_for(arguments.device, Path(scratch).absolute(), arguments.tiny), arguments.out)
    print(f"Wrote {arguments.out}")
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
