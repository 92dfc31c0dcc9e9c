"""What a scoring run prints, and leaves in its folder."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ivector_torch.errors import InputError, first_few
from ivector_torch.evaluation.report import Result, render_report
from ivector_torch.io.atomic import replacing
from ivector_torch.io.trials import write_scores
from ivector_torch.pipeline.console import Console, format_table
from ivector_torch.trials import Trials

RESULT_FILES = ("scores.txt", "scores.unadapted.txt", "metrics.json", "report.html")
_CONDITIONS_PRINTED = 12


def required(value: str | None, key: str, meaning: str) -> Path:
    if not value:
        raise InputError(f"{key} is missing: it names {meaning}")
    return Path(value).expanduser()


def as_tuple(value: tuple[str, ...] | str) -> tuple[str, ...]:
    """Of a key that takes one value or a list."""
    return (value,) if isinstance(value, str) else value


def list_skipped(out: Path, console: Console, problems: list[str]) -> None:
    if not problems:
        (out / "skipped.txt").unlink(missing_ok=True)
        return
    with replacing(out / "skipped.txt") as partial:
        partial.write_text("".join(f"{problem}\n" for problem in problems), "utf-8", "backslashreplace")
    console.say(f"Left out unusable audio ({len(problems):,} in all; see {out / 'skipped.txt'}):")
    console.say(first_few(problems, "\n"))


def output_folder(out: str | None) -> Path:
    """It is made only when there is something to write."""
    if not out:
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        return next(p for n in range(10**6) if not (p := Path("runs", f"{stamp}_{n}" if n else stamp)).exists())
    folder = Path(out).expanduser()
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"out={out}: {existing} is a file, not a folder")
    return folder


def publish(
    out: Path,
    console: Console,
    trials: Trials | None,
    results: list[Result],
    notes: list[str],
    with_scores: bool = True,
    new_model: bool = False,
) -> None:
    """Print and write the results: the system's last, after the unadapted one's if it was adapted."""
    measured = [result for result in results if result.metrics]
    if measured:
        console.say("\n" + format_table(results_table(measured)) + "\n")
    with ExitStack() as stack:  # nothing takes its name until everything is written
        written = {"report.html"}

        def partial(name: str) -> Path:
            written.add(name)
            return stack.enter_context(replacing(out / name))

        page = render_report(trials, measured, console.objectives, console.timings, notes, console.shifts)
        partial("report.html").write_text(page, encoding="utf-8")
        if trials is not None and with_scores:
            for name, result in zip(RESULT_FILES, reversed(results), strict=False):
                write_scores(partial(name), trials, result.scores)
        if measured:
            metrics = measured[-1].metrics | ({"unadapted": measured[0].metrics} if len(measured) > 1 else {})
            partial("metrics.json").write_text(json.dumps(metrics, indent=1) + "\n")
    if with_scores and (trials is not None or new_model):
        for stale in set(RESULT_FILES) - written:  # an earlier run's results would pass for this one's
            (out / stale).unlink(missing_ok=True)
    console.say(f"Wrote {', '.join(name for name in RESULT_FILES if name in written)} to {out}")


def results_table(results: list[Result]) -> list[list[str]]:
    """One column per system."""

    def interval(metrics: dict[str, Any]) -> str:
        low, high = metrics["confidence"]["eer"]
        return f"{100 * low:.2f} to {100 * high:.2f}"

    columns = [result.metrics for result in results]
    first = columns[0]
    rows = [[f"{first['targets']:,} targets, {first['nontargets']:,} non-targets", *(r.name for r in results)]]
    rows.append(["EER %", *(f"{100 * metrics['eer']:.2f}" for metrics in columns)])
    if first.get("confidence"):
        rows.append(["  95% interval", *map(interval, columns)])
    for preset in ("sre08", "sre12", "voxceleb"):
        rows.append([f"minDCF {preset}", *(f"{metrics['min_dcf'][preset]:.4f}" for metrics in columns)])
    if "spoofs" in first:
        spoofs = f"EER % against {first['spoofs']['trials']:,} spoofs"
        rows.append([spoofs, *(f"{100 * metrics['spoofs']['eer']:.2f}" for metrics in columns)])
    for name in [name for name, found in first["conditions"].items() if found["eer"] is not None][:_CONDITIONS_PRINTED]:
        rows.append([f"EER % for {name}", *(f"{100 * metrics['conditions'][name]['eer']:.2f}" for metrics in columns)])
    return rows
