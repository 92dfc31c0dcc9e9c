"""Run a paper's experiment on your own data, and print its result tables as Markdown.

    python scripts/paper_tables.py li2014 --train SRC --task NAME ADAPT EVAL [--task ...] --out DIR [key=value ...]
    python scripts/paper_tables.py fang2012 --train SRC --task NAME - EVAL --out DIR

`default` in place of a paper compares the adaptations on the default system. Each cell is one training run, in a
folder of its own under DIR, and all share one cache: a stopped experiment continues where it was.
Further keys, such as ubm.components=256, go to every run.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ivector_torch.runs.console import format_table

Metrics = dict[str, Any]


class Row(NamedTuple):
    name: str
    keys: str = ""
    published: tuple[str, ...] = ()
    adapts_on: str | None = None  # "adapt" or "eval"
    doubles_rank: bool = False


class Experiment(NamedTuple):
    keys: str
    legend: str
    cell: Callable[[Metrics], str]
    published: tuple[str, ...]
    rows: list[Row]


def adaptations(data: str, where: str, **published: tuple[str, ...]) -> list[Row]:
    methods = ("iterative", "concat", "combined")
    return [Row(f"{method}, on {where}", f"+adapt={method}", published.get(method, ()), data) for method in methods]


LDA = "backend=cosine backend.shrinkage=0"
EXPERIMENTS = {
    "li2014": Experiment(
        "+recipe=li2014",
        "EER % / unnormalised SRE08 minDCF",
        lambda m: f"{100 * m['eer']:.2f} / {m['min_dcf_unnormalized']['sre08']:.3f}",
        ("published: SRE08", "published: own data"),
        [
            Row("no adaptation", "", ("5.41 / 0.029", "3.00 / 0.014")),
            Row("no adaptation, rank 2R", doubles_rank=True),
            *adaptations(
                "adapt",
                "development data",
                iterative=("4.92 / 0.026", "2.99 / 0.013"),
                combined=("4.01 / 0.021", "1.99 / 0.012"),
            ),
            *adaptations(
                "eval",
                "the test data",
                iterative=("4.67 / 0.023", "2.00 / 0.011"),
                combined=("3.89 / 0.020", "1.99 / 0.010"),
            ),
            Row("i-vector SVM", "backend=svm"),
            Row("GMM-UBM", "system=gmm_ubm norm.cohort=300"),
            Row("GSV-SVM", "system=gsv_svm"),
            Row("JFA", "system=jfa"),
        ],
    ),
    "fang2012": Experiment(
        "+recipe=fang2012",
        "SRE12 minimum cost / EER %",
        lambda m: f"{m['min_dcf']['sre12']:.3f} / {100 * m['eer']:.2f}",
        ("published: SRE12",),
        [
            Row("LDA", LDA, ("0.682 / 7.65",)),
            Row("PLDA", "backend.whiten=false backend.length=none", ("0.4725 / 6.92",)),
            Row("LDA, length normalisation", f"{LDA} backend.whiten=true backend.length=unit", ("0.5692 / 6.93",)),
            Row("PLDA, length normalisation", "", ("0.4697 / 6.79",)),
            Row("PLDA, radial Gaussianisation", "backend.length=radial"),
            Row("PLDA, length normalisation, likelihood ratio", "backend.scoring=llr"),
        ],
    ),
    "default": Experiment(
        "",
        "EER % [95% interval]",
        lambda m: (
            f"{100 * m['eer']:.1f}"
            + (" [{:.1f}, {:.1f}]".format(*(100 * e for e in m["confidence"]["eer"])) if m.get("confidence") else "")
        ),
        (),
        [Row("no adaptation"), *adaptations("adapt", "development data")],
    ),
}


def train(out: Path, keys: list[str], paths: dict[str, object]) -> Metrics:
    print(out, file=sys.stderr, flush=True)
    quoted = ["{}='{}'".format(key, str(path).replace("'", r"\'")) for key, path in (paths | {"out": out}).items()]
    line = [sys.executable, "-m", "ivector_torch.train", *keys, *quoted, "overwrite=true"]
    if status := subprocess.run(line, stdout=sys.stderr).returncode:
        sys.exit(status)
    if not (out / "metrics.json").exists():
        sys.exit(f"error: {paths['data.eval']}: the trials have no key")
    return json.loads((out / "metrics.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paper", choices=EXPERIMENTS)
    parser.add_argument("--train", required=True)
    parser.add_argument("--task", nargs=3, action="append", required=True, metavar=("NAME", "ADAPT", "EVAL"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("keys", nargs="*")
    arguments = parser.parse_intermixed_args()
    experiment, names = EXPERIMENTS[arguments.paper], [name for name, *_ in arguments.task]

    def folder(row: Row, task: int) -> Path:
        return arguments.out / arguments.paper / re.sub(r"\W+", "-", f"{task + 1} {names[task]} {row.name}")

    results: dict[tuple[str, int], Metrics] = {}
    for row in experiment.rows:
        # Calibrating moves neither EER nor minimum cost.
        keys = ["calibration_folds=0", *experiment.keys.split(), *row.keys.split(), *arguments.keys]
        if row.doubles_rank:
            plain = json.loads((folder(experiment.rows[0], 0) / "model/model.json").read_text())
            keys.append(f"tv.rank={2 * plain['info']['recipe']['tv']['rank']}")
        for task, (_, adapt, evaluation) in enumerate(arguments.task):
            paths = {"data.train": arguments.train, "data.eval": evaluation, "cache": arguments.out / "cache"}
            if row.adapts_on:
                paths["data.adapt"] = adapt if row.adapts_on == "adapt" else evaluation
            if paths.get("data.adapt") != "-":
                results[row.name, task] = train(folder(row, task), keys, paths)

    def cell(metrics: Metrics | None) -> str:
        return experiment.cell(metrics) if metrics and metrics["eer"] is not None else ""

    overall = [[experiment.legend, *names, *experiment.published]]
    for row in experiment.rows:
        cells = (cell(results.get((row.name, task))) for task in range(len(names)))
        overall.append([row.name, *cells, *(row.published or [""] * len(experiment.published))])
    tables = [overall]
    for task, name in enumerate(names):
        found = {
            row.name: results[row.name, task]["conditions"] for row in experiment.rows if (row.name, task) in results
        }
        if conditions := list(next(iter(found.values()))):
            tables.append(
                [[f"{name}, per condition", *conditions], *([row, *map(cell, c.values())] for row, c in found.items())]
            )
    text = "\n\n".join(map(format_table, tables)) + "\n"
    (arguments.out / f"{arguments.paper}.md").write_text(text)
    print(text, end="")


if __name__ == "__main__":
    main()
