"""A command's output folder: nothing of another run's or the user's is lost, and the results belong together.

A hidden record in the folder says which run wrote each file, with the file's checksum. So the same command may write
its own results again, and anything else that is in the way takes `overwrite=true`.
"""

import dataclasses
import functools
import hashlib
import json
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from omegaconf.errors import OmegaConfBaseException

from ivector_torch.core.errors import InputError, first_few, printable
from ivector_torch.core.options import option_set
from ivector_torch.core.trials import Trials
from ivector_torch.evaluation.report import Result, det_of, render_report
from ivector_torch.io import atomic
from ivector_torch.io.atomic import followed
from ivector_torch.io.lists.table import write_csv
from ivector_torch.io.lists.trials import write_scores
from ivector_torch.runs.console import Console, format_table

if TYPE_CHECKING:  # `evaluate` starts without torch
    from ivector_torch.model.system import IVectorSystem

MODEL, RECORD, LOCK = "model", ".results.json", ".lock"
REMEDY = "Choose another out=, or add overwrite=true"
SCORE_FILES, METRIC_FILES = ("scores.txt", "scores.unadapted.txt"), ("metrics.json", "report.html")
RESULT_FILES, SKIPPED = (*SCORE_FILES, *METRIC_FILES), "skipped.txt"
COSINE = "cosine"  # names a baseline among the results, which gets no file of scores
OBJECTIVES = "objectives.csv"
MISTAKES = (InputError, OSError, OmegaConfBaseException)
_CONDITIONS_PRINTED = 12

Outcome = dict[str, Any] | None  # what a sweep compares of one job: its metrics, DET curve and notes


@option_set
class OutputOptions:
    out: str | None = None  # the folder for the results. None: runs/DATE_TIME
    overwrite: bool = False  # replace another run's results or model in `out`


class Claim(NamedTuple):
    command: str
    fingerprint: str  # of all that decides the results
    files: Sequence[str]  # what the run may write. Those that it does not write would be stale, and are removed
    reads: Sequence[str | Path | None] = ()  # inputs, which are never replaced. One in the folder ties the run to it
    model: str | None = None  # tells the model behind the results from others
    stores_model: bool = False  # then `model` is the fingerprint in its info


class Written(NamedTuple):
    """An entry of the record."""

    name: str
    checksum: str
    command: str
    fingerprint: str
    model: str | None


class OutputFolder(ExitStack):
    """Inside `with`: `claim` before the work, `stage` each file, then `commit`. Until then no result changes."""

    def __init__(self, out: str | None, overwrite: bool = False) -> None:
        super().__init__()
        self.console = Console()
        self._given, self._overwrite = Path(out).expanduser() if out else None, overwrite
        self._staged: dict[str, Path] = {}
        self._renames, self._is_locked = ExitStack(), False
        if self._given:
            atomic.require_outside_models(self._given, f"out={out}")
            atomic.require_writable_folder(self._given)

    @functools.cached_property
    def path(self) -> Path:
        """A folder that the user named is made only when there is something to write."""
        if self._given:
            return self._given
        is_first, folder = not Path("runs").exists(), atomic.new_run_folder()
        self.callback(_remove_if_empty, [folder, folder.parent] if is_first else [folder])
        return folder

    def claim(self, claim: Claim) -> None:
        """Refuse now what `commit` would. Training keeps a cache here, so it also keeps other runs out from now on."""
        self._claim = claim
        atomic.require_writable_folder(self.path)
        if not (was_used := (self.path / LOCK).exists()):
            self._check()  # before the lock, so that a refused run leaves nothing
        if was_used or claim.command == "train":
            self._lock()

    def stage(self, name: str) -> Path:
        """Where to write the file that `commit` will give this name."""
        self._lock()
        if self._is_input(name):
            raise InputError(f"out={self.path}: would overwrite the input {self.path / name}; choose another folder")
        self._staged[name] = self._renames.enter_context(atomic.replacing(self.path / name))
        return self._staged[name]

    def commit(self, system: "IVectorSystem | None" = None) -> None:
        """Store the model, remove what it and the staged files outdate, and give those their names."""
        self._lock()
        claim, old = self._claim, self._recorded()
        stale = [name for name in self._check() if name not in self._staged]  # the user may have added a file meanwhile
        checksums = {name: file_checksum(partial) for name, partial in self._staged.items()}
        if system is not None:
            from ivector_torch.store import models

            system.info["fingerprint"] = claim.model
            system.save(self.path / MODEL, overwrite=True)
            checksums[MODEL] = models.checksum(self.path / MODEL)
        new = [Written(*entry, claim.command, claim.fingerprint, claim.model) for entry in checksums.items()]
        self._record([*old, *new])  # if the run is killed among the renames, it knows both as its own
        for name in stale:
            (self.path / name).unlink()
        self._renames.close()
        gone = {*stale, *checksums}
        self._record([*(entry for entry in old if entry.name not in gone), *new])
        if system is not None:
            self.console.say(f"Stored the model in {self.path / MODEL}")

    def list_skipped(self, problems: Collection[object]) -> None:
        if problems:
            lines = "".join(f"{problem}\n" for problem in problems)
            self.stage(SKIPPED).write_text(lines, "utf-8", "backslashreplace")
            self.console.say(f"Left out unusable audio ({len(problems):,} in all; see {self.path / SKIPPED}):")
            self.console.say(first_few(problems, "\n"))

    def publish(
        self, trials: Trials | None, results: list[Result], notes: list[str], system: "IVectorSystem | None" = None
    ) -> Outcome:
        """Print and commit the results, and store `system`. The plain cosine's and the unadapted one come first."""
        measured, console, outcome = [result for result in results if result.metrics], self.console, None
        page = render_report(trials, measured, console.objectives, console.timings, notes)
        self.stage("report.html").write_text(page, "utf-8")
        if trials is not None and self._claim.command != "evaluate":  # whose scores are its input
            systems = [result for result in reversed(results) if result.name != COSINE]
            for name, result in zip(SCORE_FILES, systems, strict=False):
                write_scores(self.stage(name), trials, result.scores)
        if trials is not None and measured:
            console.say("", format_table(_results_table(measured)), "")
            metrics = measured[-1].metrics | {result.name: result.metrics for result in measured[:-1]}
            self.stage("metrics.json").write_text(json.dumps(metrics, indent=1) + "\n")
            outcome = {"metrics": metrics, "det": det_of(measured[-1].scores, trials), "notes": notes}
        if system is not None:
            steps = [(stage, *step) for stage, values in console.objectives.items() for step in enumerate(values, 1)]
            write_csv(self.stage(OBJECTIVES), ("stage", "iteration", "objective"), steps)
        self.commit(system)
        console.say(f"Wrote {', '.join(self._staged)} to {self.path}")
        return outcome

    def _lock(self) -> None:
        if not self._is_locked:
            self.enter_context(atomic.locked(self.path / LOCK, f"out={self.path}: another run is writing there"))
            self.enter_context(self._renames)
            self._is_locked = True
            self._check()
            paths = map(Path, (*self._claim.files, RECORD, *[MODEL] * self._claim.stores_model))
            for folder, name in {(path.parent, "*" if path.parent.name else path.name) for path in paths}:
                atomic.remove_partial_files(self.path / folder, name=name)

    def _check(self) -> list[str]:
        """The files that the run replaces or removes, if it may."""
        claim, recorded = self._claim, self._recorded()
        belongs, other_model = self._relation_to_the_folder(recorded)
        names = dict.fromkeys([*claim.files, *self._staged])
        for entry in recorded:
            is_foreign = not belongs and claim.model not in (None, entry.model)
            if entry.name != MODEL and (entry.command == claim.command or is_foreign):
                names[entry.name] = None
        outdated = [name for name in names if (self.path / name).exists() and not self._is_input(name)]
        for name in (*claim.files, RECORD, *outdated):
            atomic.require_writable(self.path / name)
        if self._overwrite:
            return outdated
        if other_model:
            raise InputError(f"{self.path / MODEL}: holds a model of other data or options. {REMEDY}")
        # A run also owns what it wrote before it was given data to evaluate on, when the model was its fingerprint.
        its = {entry[:2] for entry in recorded if entry.fingerprint in (claim.fingerprint, claim.model)}
        if others := [name for name in outdated if (name, file_checksum(self.path / name)) not in its]:
            raise InputError(
                f"out={self.path}: would replace or remove {first_few(others)}, which this command did not write from "
                f"these inputs. {REMEDY}"
            )
        return outdated

    def _relation_to_the_folder(self, recorded: list[Written]) -> tuple[bool, bool]:
        """Whether the run goes on from what the folder holds, which then stays, and whether a model there conflicts."""
        claim, folder = self._claim, self.path / MODEL
        inputs = [Path(path).expanduser() for path in claim.reads if path]
        homes = {followed(home) for path in inputs for home in (path, path.parent, followed(path).parent)}
        reads_here = followed(self.path) in homes
        holds_model = folder.is_dir() and any(folder.glob("model.*"))
        if not claim.stores_model:
            is_of_that_model = followed(folder) in map(followed, inputs) if claim.model else reads_here
            return reads_here, holds_model and not is_of_that_model
        from ivector_torch.store import models  # It needs torch, as only the runs that store a model do.

        models.require_replaceable(folder)
        if not holds_model:
            return reads_here, False
        is_same = False
        with suppress(InputError):  # a damaged model, or a newer release's, is not this one
            as_written = {entry.checksum for entry in recorded if entry.name == MODEL}
            is_unchanged = not as_written or models.checksum(folder) in as_written
            is_same = is_unchanged and models.read_description(folder)["info"].get("fingerprint") == claim.model
        return is_same or reads_here, not is_same

    def _is_input(self, name: str) -> bool:
        return followed(self.path / name) in {followed(Path(path).expanduser()) for path in self._claim.reads if path}

    def _recorded(self) -> list[Written]:
        """Without a readable record, every file counts as someone else's. No entry leads out of the folder."""
        try:
            entries = [Written(**entry) for entry in json.loads((self.path / RECORD).read_bytes())]
            return [entry for entry in entries if not (Path(entry.name).anchor or ".." in Path(entry.name).parts)]
        except (FileNotFoundError, ValueError, TypeError):
            return []

    def _record(self, entries: Iterable[Written]) -> None:
        with atomic.replacing(self.path / RECORD) as partial:
            partial.write_text(json.dumps([entry._asdict() for entry in entries], indent=1))


def fingerprint(*inputs: object) -> str:
    """Of plain values, arrays and dataclasses of them."""

    def plain(value: object) -> object:
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(np.ascontiguousarray(value).data)
        if isinstance(value, Trials):  # the same list may be read from another path
            value = vars(dataclasses.replace(value, path=None, lines=None))
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return tuple(map(plain, value)) if isinstance(value, tuple) else value

    return hashlib.sha256(ascii(plain(inputs)).encode()).hexdigest()[:24]


def file_checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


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
