"""Measure a trained model on your own tasks, and print one of the manual's accuracy tables as Markdown.

    python scripts/accuracy_tables.py TABLE MODEL --task NAME ADAPT EVAL [--task ...]

TABLE is one of

    verification   the errors of the model as it is, from the audio and from bare vectors. ADAPT may be -
    adapting       the errors after +adapt=auto on ADAPT, and after it on the audio of EVAL itself
    archives       identify and cluster on EVAL, which needs speaker labels. ADAPT may be -

MODEL is a model's folder, or `bundled`.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout

import numpy as np
import torch
from sklearn.metrics import adjusted_rand_score

from ivector_torch import InputError, IVectorSystem, Speakers
from ivector_torch.core.trials import Label
from ivector_torch.evaluation import DetectionCurve
from ivector_torch.model.embedders import Embeddings
from ivector_torch.runs.console import format_table
from ivector_torch.runs.passes import EmbeddedCorpus
from ivector_torch.training.archives import cluster_archive, identify_archive
from ivector_torch.training.inputs import Call, open_call
from ivector_torch.training.trials import TrialSet

Cells = Iterator[tuple[str, str]]  # a task's column: each row's name, and its figure
DRAWS, ENROLLED_SHARE = 3, 0.25


def errors(system: IVectorSystem, tests: TrialSet, corpus: EmbeddedCorpus, suffix: str = "") -> Cells:
    if (labels := tests.protocol.trials.labels) is None:
        raise InputError(f"{tests.dataset.place}: the trials have no key")
    scores, is_target = tests.scores_of(system, corpus), labels == Label.TARGET
    curve = DetectionCurve(scores, is_target)
    yield f"EER %{suffix}", f"{100 * curve.eer():.1f}"
    if system.calibrated:
        yield f"Cllr{suffix}", f"{curve.cllr():.3f}"
        yield f"strangers accepted at even odds, %{suffix}", f"{100 * np.mean(scores[~is_target] >= 0):.0f}"
        yield f"strangers above 10 to 1, %{suffix}", f"{100 * np.mean(scores[~is_target] > math.log(10)):.0f}"


def verification(system: IVectorSystem, call: Call, new: str, tests: TrialSet, corpus: EmbeddedCorpus) -> Cells:
    yield from errors(system, tests, corpus)
    bare = Embeddings.of_vectors(torch.cat(corpus.embeddings.items, 1), system.embedders)
    yield from errors(system, tests, corpus._replace(embeddings=bare), ", bare vectors")
    if system.ceiling:
        yield from errors(system.replace(ceiling=None), tests, corpus, ", without the ceiling")


def adapting(system: IVectorSystem, call: Call, new: str, tests: TrialSet, corpus: EmbeddedCorpus) -> Cells:
    yield from errors(system, tests, corpus)
    yield from errors(system.adapt(call.dataset("data.adapt", new, labels=False)), tests, corpus, ", adapted")
    yield from errors(system.adapt(tests.dataset), tests, corpus, ", adapted on itself")


def archives(system: IVectorSystem, call: Call, new: str, tests: TrialSet, corpus: EmbeddedCorpus) -> Cells:
    names, archive = np.array([utterance.speaker or "" for utterance in corpus.utterances]), corpus.embeddings
    if not names.all():
        raise InputError(f"{tests.dataset.place}: every recording needs its speaker")
    for self_adapt in (True, False) if system.calibrated else (True,):
        suffix = "" if self_adapt else ", self_adapt=false"
        known, strangers = np.mean([named(system, archive, names, self_adapt, seed) for seed in range(DRAWS)], 0)
        groups, _ = cluster_archive(system, archive, None, self_adapt)
        yield f"known people named, %{suffix}", f"{100 * known:.0f}"
        yield f"strangers named, %{suffix}", f"{100 * strangers:.1f}"
        yield f"adjusted Rand index{suffix}", f"{adjusted_rand_score(names, groups):.2f}"


def named(system: IVectorSystem, archive: Embeddings, names: np.ndarray, self_adapt: bool, seed: int) -> list[float]:
    """Some people are enrolled from one recording each. The shares of their others, and of strangers', with a name."""
    random, people = np.random.default_rng(seed), np.unique(names)
    people = random.choice(people, math.ceil(ENROLLED_SHARE * len(people)), replace=False)
    enrolled = [random.choice(np.flatnonzero(names == name)) for name in people]
    speakers, rest = Speakers(system), np.setdiff1d(np.arange(len(names)), enrolled)
    speakers.add(people.tolist(), archive[torch.tensor(enrolled)])
    answers, *_ = identify_archive(speakers, archive[torch.from_numpy(rest)], 0.5, self_adapt)
    given, is_known = np.array([answer.speaker or "" for answer in answers]), np.isin(names[rest], people)
    return [np.mean((given == names[rest])[is_known]), np.mean(given[~is_known] != "")]


TABLES = {table.__name__: table for table in (verification, adapting, archives)}


def table_of(arguments: argparse.Namespace) -> str:
    columns = []
    with open_call(None, None, None, True, None) as call:
        system = IVectorSystem.load(arguments.model, call.run.device)
        for _, new, evaluation in arguments.task:
            tests = call.trials(evaluation, None, system.gender_dependent)
            columns.append(dict(TABLES[arguments.table](system, call, new, tests, *tests.embed([system]))))
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    return format_table([["", *(name for name, *_ in arguments.task)], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("model")
    parser.add_argument("--task", nargs=3, action="append", required=True, metavar=("NAME", "ADAPT", "EVAL"))
    try:
        with redirect_stdout(sys.stderr):  # the progress, so that only the table is printed
            table = table_of(parser.parse_args())
    except InputError as error:
        sys.exit(f"error: {error}")
    print(table)


if __name__ == "__main__":
    main()
