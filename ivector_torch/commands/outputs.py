"""What the commands print, and what a scoring run leaves in its folder."""

import json
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf.errors import OmegaConfBaseException

from ivector_torch.commands.claim import OutputFolder
from ivector_torch.core.errors import InputError, first_few, printable
from ivector_torch.core.trials import Trials
from ivector_torch.evaluation.report import Outcome, Result, render_report
from ivector_torch.io.lists.table import write_csv
from ivector_torch.io.lists.trials import write_scores
from ivector_torch.runs.console import Console, format_table

if TYPE_CHECKING:  # `evaluate` starts without torch
    from ivector_torch.model.system import IVectorSystem

SCORE_FILES, METRIC_FILES = ("scores.txt", "scores.unadapted.txt"), ("metrics.json", "report.html")
RESULT_FILES, SKIPPED = (*SCORE_FILES, *METRIC_FILES), "skipped.txt"
COSINE = "cosine"  # names a baseline among the results, which gets no file of scores
OBJECTIVES = "objectives.csv"
MISTAKES = (InputError, OSError, OmegaConfBaseException)
_CONDITIONS_PRINTED = 12


@contextmanager
def short_errors() -> Iterator[None]:
    """A user's mistake ends the command with its message alone."""
    try:
        yield
    except (*MISTAKES, KeyboardInterrupt) as error:
        is_interrupted = isinstance(error, KeyboardInterrupt)
        print(f"error: {'interrupted' if is_interrupted else printable(str(error))}", file=sys.stderr)
        raise SystemExit(130 if is_interrupted else 1) from None


def required(value: str | None, key: str, meaning: str) -> Path:
    if not value:
        raise InputError(f"{key} is missing: it names {meaning}")
    return Path(value).expanduser()


def list_skipped(out: OutputFolder, console: Console, problems: Collection[object]) -> None:
    if problems:
        out.stage(SKIPPED).write_text("".join(f"{problem}\n" for problem in problems), "utf-8", "backslashreplace")
        console.say(f"Left out unusable audio ({len(problems):,} in all; see {out.path / SKIPPED}):")
        console.say(first_few(problems, "\n"))


def publish(
    out: OutputFolder,
    console: Console,
    trials: Trials | None,
    results: list[Result],
    notes: list[str],
    with_scores: bool = True,
    system: "IVectorSystem | None" = None,
) -> Outcome | None:
    """Print and write the results, and store `system`. The plain cosine's and the unadapted one come first."""
    measured = [result for result in results if result.metrics]
    if measured:
        console.say("\n" + format_table(_results_table(measured)) + "\n")
    page = render_report(trials, measured, console.objectives, console.timings, notes)
    out.stage("report.html").write_text(page, encoding="utf-8")
    if trials is not None and with_scores:
        systems = [result for result in reversed(results) if result.name != COSINE]
        for name, result in zip(SCORE_FILES, systems, strict=False):
            write_scores(out.stage(name), trials, result.scores)
    if system is not None:
        steps = [(stage, *step) for stage, values in console.objectives.items() for step in enumerate(values, 1)]
        write_csv(out.stage(OBJECTIVES), ("stage", "iteration", "objective"), steps)
    if measured:
        metrics = measured[-1].metrics | {result.name: result.metrics for result in measured[:-1]}
        out.stage("metrics.json").write_text(json.dumps(metrics, indent=1) + "\n")
    out.commit(system)
    console.say(f"Wrote {', '.join(name for name in (*RESULT_FILES, OBJECTIVES) if name in out.staged)} to {out.path}")
    return Outcome(metrics, measured[-1].scores, trials, notes) if measured and trials is not None else None


def _results_table(results: list[Result]) -> list[list[str]]:
    """One column per system."""
    columns = [result.metrics for result in results]
    first = columns[0]
    rows = [[f"{first['targets']:,} targets, {first['nontargets']:,} non-targets", *(r.name for r in results)]]
    rows.append(["EER %", *(f"{100 * metrics['eer']:.2f}" for metrics in columns)])
    if first.get("confidence"):
        intervals = (metrics["confidence"]["eer"] for metrics in columns)
        rows.append(["  95% interval", *(f"{100 * low:.2f} to {100 * high:.2f}" for low, high in intervals)])
    for preset in ("sre08", "sre12", "voxceleb"):
        rows.append([f"minDCF {preset}", *(f"{metrics['min_dcf'][preset]:.4f}" for metrics in columns)])
    if "spoofs" in first:
        spoofs = f"EER % against {first['spoofs']['trials']:,} spoofs"
        rows.append([spoofs, *(f"{100 * metrics['spoofs']['eer']:.2f}" for metrics in columns)])
    for name in [name for name, part in first["conditions"].items() if part["eer"] is not None][:_CONDITIONS_PRINTED]:
        rows.append([f"EER % for {name}", *(f"{100 * metrics['conditions'][name]['eer']:.2f}" for metrics in columns)])
    return rows
