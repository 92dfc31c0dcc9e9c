"""The commands. Each is a module with its help as the docstring, its keys as `Config`, and a function `run`."""

import ast
import importlib
import sys
from pathlib import Path

from ivector_torch.commands.process import starting
from ivector_torch.core.errors import printable

COMMANDS = (
    *("verify", "enroll", "identify", "diarize", "cluster", "train", "calibrate", "score"),
    *("extract", "evaluate", "fuse", "inspect", "import_kaldi"),
)


def main() -> None:
    """`ivector-torch COMMAND key=value …`."""
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name.replace("-", "_") in COMMANDS:
        launch(name.replace("-", "_"))
    elif name in ("--help", "-h", "help"):
        print(_overview())
    else:
        sys.exit(f"error: there is no command {printable(name)!r}\n\n{_overview()}")


def launch(name: str) -> None:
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
    return "\n".join(
        ["usage: ivector-torch COMMAND key=value ...", "", *lines, "", "COMMAND --help explains its keys."]
    )
