"""Run a paper's experiment on your own data, and print its result tables as Markdown.

    python scripts/paper_tables.py li2014 --train SRC --task NAME ADAPT EVAL [--task ...] --out DIR [key=value ...]
    python scripts/paper_tables.py fang2012 --train SRC --task NAME - EVAL --out DIR

`default` in place of a paper compares the adaptations on the default system. Further keys go to every system: the
papers' sizes suit hundreds of hours, so give a small corpus its own, such as ubm.components=64 tv.rank=80.
Each cell leaves its metrics.json in a folder under DIR. All share one cache, so a second run is quicker.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ivector_torch import InputError, IVectorSystem
from ivector_torch.commands.score import evaluate_systems
from ivector_torch.core.options import validate
from ivector_torch.evaluation.summary import MetricOptions
from ivector_torch.runs.console import format_table
from ivector_torch.runs.dataset import Dataset
from ivector_torch.training.inputs import open_call
from ivector_torch.training.scoring import TrialSet
from ivector_torch.tv import SubspaceOptions

Metrics = dict[str, Any]
Results = dict[tuple[str, int], Metrics]  # by the row's name and the task's position


class Row(NamedTuple):
    name: str
    keys: str = ""  # of training, or with `method` of adapting the first row's system
    published: tuple[str, ...] = ()
    method: str | None = None
    adapts_on_tests: bool = False
    utterances: int | None = None  # to adapt on; None: all
    doubles_rank: bool = False

    def with_only(self, utterances: int) -> "Row":
        return self._replace(name=f"{self.name}, {utterances} utterances", utterances=utterances)


class Experiment(NamedTuple):
    keys: str
    legend: str
    cell: Callable[[Metrics], str]
    published: tuple[str, ...]
    rows: list[Row]


class Task(NamedTuple):
    name: str
    new: Dataset | None
    tests: TrialSet


def adaptations(label: str, keys: str = "", on_tests: bool = False, **published: tuple[str, ...]) -> list[Row]:
    methods = ("iterative", "concat", "combined")
    return [Row(f"{method}, {label}", keys, published.get(method, ()), method, on_tests) for method in methods]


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
                "on development data",
                iterative=("4.92 / 0.026", "2.99 / 0.013"),
                combined=("4.01 / 0.021", "1.99 / 0.012"),
            ),
            *adaptations(
                "on the test data",
                on_tests=True,
                iterative=("4.67 / 0.023", "2.00 / 0.011"),
                combined=("3.89 / 0.020", "1.99 / 0.010"),
            ),
            *adaptations("damped", f"tv.damping={SubspaceOptions().damping}"),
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
        [Row("no adaptation"), *adaptations("on development data")],
    ),
}


def parsed(words: Sequence[str]) -> dict[str, Any]:
    if wrong := [word for word in words if "=" not in word]:
        raise InputError(f"{wrong[0]}: a key is written key=value")
    return {key.lstrip("+"): yaml.safe_load(value) for key, _, value in (word.partition("=") for word in words)}


def measure(
    rows: Sequence[Row], keys: dict[str, Any], chosen: dict[str, Any], source: Dataset, tasks: Sequence[Task]
) -> Iterator[tuple[Row, int, Metrics]]:
    """`keys` are the experiment's. A row's own override them, and those that the user has `chosen` override both."""
    measuring = {key.removeprefix("metrics."): value for key, value in chosen.items() if key.startswith("metrics.")}
    adapting = {key: value for key, value in chosen.items() if key.startswith("adapt.")}
    training = {key: value for key, value in chosen.items() if not key.startswith(("metrics.", "adapt."))}
    options, first = validate(MetricOptions, measuring), IVectorSystem.fit(source, options=keys | training)
    for row in rows:
        own, trained = parsed(row.keys.split()), first
        if row.doubles_rank:
            trained = IVectorSystem.fit(source, options=keys | training | {"tv.rank": 2 * first.embedders[0].dimension})
        elif own and not row.method:
            trained = IVectorSystem.fit(source, options=keys | own | training)
        for position, (name, new, tests) in enumerate(tasks):
            system = trained
            if row.method:
                if (new := tests.dataset if row.adapts_on_tests else new) is None:
                    continue
                system = first.adapt(
                    new.sample(0, row.utterances or len(new.entries), 0), row.method, source, options=own | adapting
                )
            print(f"{row.name}: {name}")
            yield row, position, evaluate_systems(tests, {row.name: system}, options)[-1].metrics


def tables(
    experiment: Experiment, names: Sequence[str], amounts: Sequence[int], results: Results
) -> Iterator[list[list[str]]]:
    """The paper's own, then for each task the curve over the amount of adaptation audio, and the conditions."""

    def cell(metrics: Metrics | None) -> str:
        return experiment.cell(metrics) if metrics and metrics["eer"] is not None else ""

    overall = [[experiment.legend, *names, *experiment.published]]
    for row in experiment.rows:
        cells = (cell(results.get((row.name, task))) for task in range(len(names)))
        overall.append([row.name, *cells, *(row.published or [""] * len(experiment.published))])
    yield overall
    for task, name in enumerate(names):
        measured = [row for row in experiment.rows if (row.name, task) in results]
        if amounts and (curves := curved(measured)):
            points = [[measured[0], *map(row.with_only, amounts), row] for row in curves]
            lines = ([own[-1].name, *(cell(results[one.name, task]) for one in own)] for own in points)
            yield [[f"{name}, by utterances adapted on", "none", *map(str, amounts), "all"], *lines]
        found = {row.name: results[row.name, task]["conditions"] for row in measured}
        if conditions := list(found[measured[0].name]):
            yield [
                [f"{name}, per condition", *conditions],
                *([row, *map(cell, c.values())] for row, c in found.items()),
            ]


def curved(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.method and not row.adapts_on_tests]


def run(arguments: argparse.Namespace) -> str:
    experiment, chosen, results = EXPERIMENTS[arguments.paper], parsed(arguments.keys), {}
    first, *others = experiment.rows
    experiment = experiment._replace(rows=[first, *(row for row in others if arguments.rows.search(row.name))])
    rows = experiment.rows + [row.with_only(count) for row in curved(experiment.rows) for count in arguments.amounts]
    keys = {"calibration_folds": 0} | parsed(experiment.keys.split())  # calibrating moves neither EER nor minimum cost
    with open_call(arguments.train, {"cache": arguments.out / "cache"} | chosen, None, True, None) as call:
        genders, tasks = bool(chosen.get("gender_dependent")), []
        source = call.dataset("data.train", arguments.train, genders=genders)
        for name, adapt, evaluation in arguments.task:
            if (tests := call.trials(evaluation, None, genders)).protocol.trials.labels is None:
                raise InputError(f"{evaluation}: the trials have no key")
            tasks.append(Task(name, None if adapt == "-" else call.dataset("data.adapt", adapt, labels=False), tests))
        for row, task, metrics in measure(rows, keys, chosen, source, tasks):
            folder = arguments.out / arguments.paper / re.sub(r"\W+", "-", f"{task + 1} {tasks[task].name} {row.name}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "metrics.json").write_text(json.dumps(metrics, indent=1) + "\n")
            results[row.name, task] = metrics
    found = tables(experiment, [task.name for task in tasks], arguments.amounts, results)
    return "\n\n".join(map(format_table, found)) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paper", choices=EXPERIMENTS)
    parser.add_argument("--train", required=True)
    parser.add_argument("--task", nargs=3, action="append", required=True, metavar=("NAME", "ADAPT", "EVAL"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--amount",
        type=int,
        action="append",
        default=[],
        dest="amounts",
        metavar="N",
        help="also adapt on only N utterances; repeat it for a curve",
    )
    parser.add_argument("--rows", type=re.compile, default="", metavar="REGEX", help="the rows to run beside the first")
    parser.add_argument("keys", nargs="*")
    arguments = parser.parse_intermixed_args()
    if any(count < 2 for count in arguments.amounts):
        parser.error("--amount: adapting needs at least 2 utterances")
    try:
        with redirect_stdout(sys.stderr):  # the progress, so that only the tables are printed
            text = run(arguments)
    except InputError as error:
        sys.exit(f"error: {error}")
    (arguments.out / f"{arguments.paper}.md").write_text(text)
    print(text, end="")


if __name__ == "__main__":
    main()
