"""The commands. Each is a module with its help as the docstring, its keys as `Config`, and a function `run`."""

import ast
import ctypes
import gc
import importlib
import io
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ivector_torch.core.errors import printable

COMMANDS = (
    *("verify", "enroll", "identify", "diarize", "cluster", "train", "calibrate", "score"),
    *("extract", "evaluate", "fuse", "inspect", "import_kaldi", "import_onnx"),
)
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def main() -> None:
    """`ivector-torch COMMAND key=value …`."""
    launch(sys.argv.pop(1) if len(sys.argv) > 1 else "--help")


def launch(name: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected on Windows, it has a code page that lacks most letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    if "--version" in (name, *sys.argv[1:]):
        from importlib.metadata import version

        print(f"ivector-torch {version('ivector-torch')}")
    elif name in ("--help", "-h", "help"):
        print(_overview())
    elif (name := name.replace("-", "_")) not in COMMANDS:
        sys.exit(f"error: there is no command {printable(name)!r}\n\n{_overview()}")
    else:
        with starting():
            from ivector_torch.commands.cli import run_command

            try:
                command = importlib.import_module(f"{__name__}.{name}")
            except ImportError as error:  # such as a torch and a torchaudio that do not match
                sys.exit(f"error: {error}")
        run_command(name, command)


def _overview() -> str:
    """The docstrings are read and not imported, which would take seconds."""
    sources = {name: Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in COMMANDS}
    lines = [f"  {name:14}{str(ast.get_docstring(ast.parse(text))).splitlines()[0]}" for name, text in sources.items()]
    closing = "COMMAND --help explains its keys, and --version names this release."
    return "\n".join(["usage: ivector-torch COMMAND key=value ...", "", *lines, "", closing])


@contextmanager
def starting() -> Iterator[None]:
    """Import torch and the job inside this. Its settings are for a process of our own: the library never makes them.

    What the imports make lives to the end. Searching it for cycles, as it grows and at exit, takes a third of a second.
    """
    # Idle OpenMP threads otherwise spin for milliseconds on cores that are busy with blocks of work.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's products run inside those blocks
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages for its large tensors
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # so that torch can reuse what the lists took
    os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"  # NVIDIA's containers ask for TF32 even where it does harm
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        # Keep freed memory for the next batch: faulting it in again costs more than most passes over it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_TOP_PAD, 2**26)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
