"""What a run tells its user: messages, progress bars, tables and the time of each stage."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from ivector_torch.core.errors import printable


@dataclass
class Console:
    quiet: bool = False
    wait: Callable[[], None] = lambda: None  # for queued device work, so that it counts toward its own stage
    timings: dict[str, float] = field(default_factory=dict)
    objectives: dict[str, list[float]] = field(default_factory=dict)
    _bar: Any = None

    def say(self, *lines: str) -> None:
        """Letters that the output's encoding lacks, as a Windows code page does, are spelled out."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        if lines and not self.quiet:
            tqdm.write(printable("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding))

    @contextmanager
    def stage(self, name: str, steps: int | None = None) -> Iterator[None]:
        """Time a block under a progress bar, which `advance` moves. A stage inside another is part of that one."""
        if self._bar is not None:
            outer, self._bar = self._bar, tqdm(disable=True)
            yield
            self._bar = outer
            return
        start = time.perf_counter()
        with tqdm(desc=name, total=steps, leave=False, disable=self.quiet or None) as self._bar:
            yield
            self.wait()
        self._bar = None
        seconds = time.perf_counter() - start
        self.timings[name] = self.timings.get(name, 0) + seconds
        self.say(f"{seconds:8.1f} s  {name}")

    def advance(self, steps: int = 1) -> None:
        if self._bar is not None:
            self._bar.update(steps)

    def observer(self, name: str) -> Callable[[float], None]:
        """Records an EM objective, one step per iteration."""
        values = self.objectives[name] = []

        def observe(objective: float) -> None:
            values.append(objective)
            if self._bar is not None:
                self._bar.set_postfix(objective=f"{objective:.4f}", refresh=False)
            self.advance()

        return observe


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also reads well in a terminal. The first row is the header."""
    rows = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [
        [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        for row in (rows[0], rule, *rows[1:])
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
