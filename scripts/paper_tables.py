"""Run a paper's experiment on your own data, and print its result tables as Markdown.

    python scripts/paper_tables.py li2014 --train SRC --task NAME ADAPT EVAL [--task ...] --out DIR [key=value ...]
    python scripts/paper_tables.py fang2012 --train SRC --task NAME - EVAL --out DIR

`default` in place of a paper compares the adaptations as they run by default. Further keys go to every system: the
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
from typing import Any, Literal, NamedTuple

import numpy as np
import yaml

from ivector_torch import InputError, IVectorSystem
from ivector_torch.commands.score import evaluate_systems
from ivector_torch.core.options import validate
from ivector_torch.evaluation.metrics import MetricOptions, resampled_rates
from ivector_torch.runs.console import format_table
from ivector_torch.runs.dataset import Dataset
from ivector_torch.training.inputs import open_call
from ivector_torch.training.trials import TrialSet
from ivector_torch.tv import SubspaceOptions

Metrics = dict[str, Any]
Audio = Literal["development", "test", "source"]
RESAMPLES = 1000


class Outcome(NamedTuple):
    metrics: Metrics
    eers: np.ndarray | None  # under draws of the speakers, which are the same for every row of a task


Outcomes = dict[tuple[str, int], Outcome]  # by the row's name and the task's position


class Row(NamedTuple):
    name: str
    keys: str = ""  # of training, or with `method` of adapting the first row's system
    published: tuple[str, ...] = ()
    method: str | None = None
    adapts_on: Audio = "development"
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


METHODS = "iterative", "concat", "combined"
SEPARATE = "adapt.posterior=separate"
DAMPED = f"{SEPARATE} tv.damping={SubspaceOptions().damping}"
LDA = "backend=cosine backend.shrinkage=0"


def li_adaptations(audio: Audio, iterative: tuple[str, ...], combined: tuple[str, ...]) -> list[Row]:
    """The published algorithms in both readings, with the published figures, and then the damped ones."""
    rows = [
        Row("iterative", "", iterative, "iterative"),
        Row("concat, joint", method="concat"),
        Row("combined, joint", "", combined, "combined"),
        Row("concat, separate", SEPARATE, method="concat"),
        Row("combined, separate", SEPARATE, combined, "combined"),
        *(Row(f"{method}, damped", DAMPED, method=method) for method in METHODS),
    ]
    return [row._replace(name=f"{row.name}, on {audio} data", adapts_on=audio) for row in rows]


EXPERIMENTS = {  # calibrating moves neither the EER nor a minimum cost
    "li2014": Experiment(
        "+recipe=li2014 calibration_folds=0",
        "EER % / unnormalised SRE08 minDCF",
        lambda m: f"{100 * m['eer']:.2f} / {m['min_dcf_unnormalized']['sre08']:.3f}",
        ("published: SRE08", "published: own data"),
        [
            Row("no adaptation", "", ("5.41 / 0.029", "3.00 / 0.014")),
            Row("control: rank 2R", doubles_rank=True),
            Row("control: a separate half from the source", SEPARATE, method="concat", adapts_on="source"),
            *li_adaptations("development", ("4.92 / 0.026", "2.99 / 0.013"), ("4.01 / 0.021", "1.99 / 0.012")),
            *li_adaptations("test", ("4.67 / 0.023", "2.00 / 0.011"), ("3.89 / 0.020", "1.99 / 0.010")),
            Row("i-vector SVM", "backend=svm"),
            Row("GMM-UBM", "system=gmm_ubm norm.cohort=300"),
            Row("GSV-SVM", "system=gsv_svm"),
            Row("JFA", "system=jfa"),
        ],
    ),
    "fang2012": Experiment(
        "+recipe=fang2012 calibration_folds=0",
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
        "EER %",
        lambda m: f"{100 * m['eer']:.2f}",
        (),
        [
            Row("no adaptation"),
            Row("control: centred on test data", method="center", adapts_on="test"),
            Row("control: a separate half from the source", method="concat", adapts_on="source"),
            *(
                Row(f"{method}, on {audio} data", method=method, adapts_on=audio)
                for audio in ("development", "test")
                for method in METHODS
            ),
        ],
    ),
}


def parsed(words: Sequence[str]) -> dict[str, Any]:
    if wrong := [word for word in words if "=" not in word]:
        raise InputError(f"{wrong[0]}: a key is written key=value")
    return {key.lstrip("+"): yaml.safe_load(value) for key, _, value in (word.partition("=") for word in words)}


def measure(
    rows: Sequence[Row], keys: dict[str, Any], chosen: dict[str, Any], source: Dataset, tasks: Sequence[Task]
) -> Iterator[tuple[Row, int, Outcome]]:
    """`keys` are the experiment's. A row's override them, and those that the user has `chosen` override both."""
    measuring = {key.removeprefix("metrics."): value for key, value in chosen.items() if key.startswith("metrics.")}
    adapting = {key: value for key, value in chosen.items() if key.startswith("adapt.")}
    training = {key: value for key, value in chosen.items() if not key.startswith(("metrics.", "adapt."))}
    options = validate(MetricOptions, {"resamples": 0} | measuring)
    first = IVectorSystem.fit(source, options=keys | training)
    for row in rows:
        row_keys, trained = parsed(row.keys.split()), first
        if row.doubles_rank:
            trained = IVectorSystem.fit(source, options=keys | training | {"tv.rank": 2 * first.embedders[0].dimension})
        elif row_keys and not row.method:
            trained = IVectorSystem.fit(source, options=keys | row_keys | training)
        elif row.adapts_on == "source":
            trained = first.adapt(source, row.method, source, options=row_keys | adapting)
        for position, (name, development, tests) in enumerate(tasks):
            system = trained
            if row.method and row.adapts_on != "source":
                if (new := tests.dataset if row.adapts_on == "test" else development) is None:
                    continue
                new = new.sample(0, row.utterances or len(new.entries), 0)
                system = first.adapt(new, row.method, source, options=row_keys | adapting)
            print(f"{row.name}: {name}")
            result, protocol = evaluate_systems(tests, {row.name: system}, options)[-1], tests.protocol
            drawn = resampled_rates(result.scores, protocol.trials, RESAMPLES, protocol.speaker_numbers())
            eers = drawn and drawn[0].eer()
            yield row, position, Outcome(result.metrics, eers)


def change(outcome: Outcome | None, baseline: Outcome) -> str:
    """Of the EER, in percent of the baseline's, with a 95% interval over draws of the speakers that both share."""
    if outcome is None or outcome.eers is None or baseline.eers is None or not baseline.eers.all():
        return ""
    low, high = 100 * np.quantile(outcome.eers / baseline.eers - 1, [0.025, 0.975])
    return f"{100 * (outcome.metrics['eer'] / baseline.metrics['eer'] - 1):+.0f} [{low:+.0f}, {high:+.0f}]"


def tables(
    experiment: Experiment, names: Sequence[str], amounts: Sequence[int], outcomes: Outcomes
) -> Iterator[list[list[str]]]:
    """The paper's, the changes from its first row, and for each task a curve over the audio and the conditions."""

    def cell(metrics: Metrics) -> str:
        return experiment.cell(metrics) if metrics["eer"] is not None else ""

    (first, *others), tasks = experiment.rows, range(len(names))
    overall = [[experiment.legend, *names, *experiment.published]]
    for row in experiment.rows:
        cells = (cell(outcomes[row.name, task].metrics) if (row.name, task) in outcomes else "" for task in tasks)
        overall.append([row.name, *cells, *(row.published or [""] * len(experiment.published))])
    yield overall
    changes = [["change of the EER % [paired 95% interval]", *names]]
    for row in others:
        changes.append(
            [row.name, *(change(outcomes.get((row.name, task)), outcomes[first.name, task]) for task in tasks)]
        )
    yield changes
    for task, name in enumerate(names):
        measured = [row for row in experiment.rows if (row.name, task) in outcomes]
        if amounts and (curves := curved(measured)):
            lines = [[f"{name}, by utterances adapted on", "none", *map(str, amounts), "all"]]
            for row in curves:
                points = first, *map(row.with_only, amounts), row
                lines.append([row.name, *(cell(outcomes[point.name, task].metrics) for point in points)])
            yield lines
        by_row = {row.name: outcomes[row.name, task].metrics["conditions"] for row in measured}
        if conditions := list(by_row[first.name]):
            lines = [[row, *map(cell, metrics.values())] for row, metrics in by_row.items()]
            yield [[f"{name}, per condition", *conditions], *lines]


def curved(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.method and row.adapts_on == "development"]


def run(arguments: argparse.Namespace) -> str:
    experiment, chosen, outcomes = EXPERIMENTS[arguments.paper], parsed(arguments.keys), {}
    first, *others = experiment.rows
    experiment = experiment._replace(rows=[first, *(row for row in others if arguments.rows.search(row.name))])
    rows = experiment.rows + [row.with_only(count) for row in curved(experiment.rows) for count in arguments.amounts]
    keys = parsed(experiment.keys.split())
    with open_call(arguments.train, {"cache": arguments.out / "cache"} | chosen, None, True, None) as call:
        genders, tasks = bool(chosen.get("gender_dependent")), []
        source = call.dataset("data.train", arguments.train, genders=genders)
        for name, adapt, evaluation in arguments.task:
            if (tests := call.trials(evaluation, None, genders)).protocol.trials.labels is None:
                raise InputError(f"{evaluation}: the trials have no key")
            tasks.append(Task(name, None if adapt == "-" else call.dataset("data.adapt", adapt, labels=False), tests))
        for row, task, outcome in measure(rows, keys, chosen, source, tasks):
            folder = arguments.out / arguments.paper / re.sub(r"\W+", "-", f"{task + 1} {tasks[task].name} {row.name}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "metrics.json").write_text(json.dumps(outcome.metrics, indent=1) + "\n")
            outcomes[row.name, task] = outcome
    rows_of_tables = tables(experiment, [task.name for task in tasks], arguments.amounts, outcomes)
    return "\n\n".join(map(format_table, rows_of_tables)) + "\n"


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
