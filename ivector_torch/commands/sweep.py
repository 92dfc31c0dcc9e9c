"""A sweep (`-m`): each job gets a numbered folder, and at the end one table and one page compare them.

A launcher may run the jobs on other machines, so each leaves a record in the sweep's folder.
"""

import json
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from ivector_torch.commands import outputs
from ivector_torch.commands.outputs import Claim, Outcome, OutputFolder, fingerprint, short_errors
from ivector_torch.core.errors import InputError, first_few, printable
from ivector_torch.evaluation.report import render_sweep
from ivector_torch.io.atomic import replacing, require_writable
from ivector_torch.io.lists.table import write_csv
from ivector_torch.runs.console import Console, format_table

SUMMARY, REPORT, _RECORDS = "summary.csv", "report.html", ".jobs"
_SETTING_KEYS = ("out", "cache", "device", "memory", "overwrite")  # they do not decide a result


def run_sweep_job(values: dict[str, Any], run: Callable[[dict[str, Any]], Outcome]) -> None:
    """All jobs share one cache. One that fails is recorded, and the others go on."""
    settings, start = HydraConfig.get(), time.perf_counter()
    if "out" in values:
        Console().say(f"\nJob {settings.job.num}: {' '.join(settings.overrides.task)}")
        values["out"] = settings.runtime.output_dir
    if "cache" in values:
        values["cache"] = values["cache"] or str(Path(settings.sweep.dir, "cache"))
    outcome, error = None, None
    try:
        outcome = run(values)
    except Exception as failure:
        error = printable(str(failure) or repr(failure))
        print(f"error: {error}" if isinstance(failure, outputs.MISTAKES) else traceback.format_exc(), file=sys.stderr)
    keys = dict(map(_key_and_value, OverridesParser.create().parse_overrides(list(settings.overrides.task))))
    record = {"job": settings.job.num, "keys": keys, "seconds": round(time.perf_counter() - start, 1), "error": error}
    with replacing(Path(settings.sweep.dir, _RECORDS, f"{settings.job.num}.json")) as partial:
        partial.write_text(json.dumps(record | (outcome or {})), "utf-8")


class Sweep(Callback):
    """conf/common.yaml has Hydra call this, in the process that launches the jobs."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Hydra writes multirun.yaml, which says what each numbered folder holds, before any job can refuse it."""
        record = Path(config.hydra.sweep.dir, "multirun.yaml")
        is_free = not record.exists() or bool(config.get("overwrite"))
        with suppress(Exception):  # whatever cannot be read as this sweep's is someone else's
            is_free = is_free or _deciding(OmegaConf.load(record)) == _deciding(config)
        with short_errors():
            if not is_free:
                raise InputError(f"out={record.parent}: holds another sweep. {outputs.REMEDY}")
            with _claimed(config):
                require_writable(record)
                shutil.rmtree(record.with_name(_RECORDS), ignore_errors=True)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with short_errors(), _claimed(config) as out:
            records = (json.loads(path.read_bytes()) for path in (out.path / _RECORDS).glob("*.json"))
            jobs = sorted(records, key=lambda job: job["job"])
            shutil.rmtree(out.path / _RECORDS)
            failed = [f"job {job['job']}: {job['error']}" for job in jobs if job["error"]]
            if any("metrics" in job for job in jobs):
                _compare(out, jobs)
            if len(failed) < len(jobs):
                out.commit()
            if failed:
                raise InputError(f"{len(failed)} of the {len(jobs)} jobs failed:\n" + first_few(failed, "\n"))


@contextmanager
def _claimed(config: DictConfig) -> Iterator[OutputFolder]:
    with OutputFolder(config.hydra.sweep.dir, bool(config.get("overwrite"))) as out:
        out.claim(Claim("sweep", fingerprint(_deciding(config)), (SUMMARY, REPORT)))
        yield out


def _deciding(config: Any) -> list[str]:
    """What tells one sweep from another."""
    typed = OmegaConf.to_container(config.hydra.overrides.task)
    lines = [str(line) for line in typed or () if str(line).partition("=")[0] not in _SETTING_KEYS]
    return [config.hydra.job.name, *sorted(lines), str(config.hydra.sweeper.get("params"))]


def _key_and_value(override: Override) -> tuple[str, Any]:
    """Numbers stay numbers, for the spreadsheet."""
    is_plain = isinstance(value := override.value(), str | int | float)
    return override.key_or_group, value if is_plain else override.get_value_element_as_str()


def _compare(out: OutputFolder, jobs: list[dict[str, Any]]) -> None:
    """The swept keys are those in which the jobs differ."""
    keys = dict.fromkeys(key for job in jobs for key in job["keys"])
    swept = [key for key in keys if len({job["keys"].get(key) for job in jobs}) > 1]
    rows = [
        {"job": job["job"], **{key: job["keys"].get(key) for key in swept}, **_figures(job.get("metrics"))}
        | {"seconds": job["seconds"], "error": job["error"]}
        for job in jobs
    ]
    columns = list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))
    write_csv(out.stage(SUMMARY), columns, [[row.get(name) for name in columns] for row in rows])
    out.stage(REPORT).write_text(render_sweep(swept, jobs), "utf-8", "backslashreplace")
    rates = ([*(str(row[key]) for key in ("job", *swept)), f"{100 * row['eer']:.2f}"] for row in rows if "eer" in row)
    table = format_table([["job", *swept, "EER %"], *rates])
    out.console.say("", table, "", f"Compared the jobs in {out.path / SUMMARY} and {REPORT}")


def _figures(metrics: dict[str, Any] | None) -> dict[str, float | None]:
    """Named as in metrics.json."""
    if not metrics:
        return {}
    low, high = (metrics.get("confidence") or {}).get("eer", (None, None))
    figures = {"eer": metrics["eer"], "eer_low": low, "eer_high": high}
    figures |= {f"{kind}.{name}": cost for kind in ("min_dcf", "actual_dcf") for name, cost in metrics[kind].items()}
    figures |= {name: metrics[name] for name in ("cllr", "min_cllr", "targets", "nontargets")}
    return figures | {f"{name}.eer": metrics[name]["eer"] for name in ("unadapted", outputs.COSINE) if name in metrics}
