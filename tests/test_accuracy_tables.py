"""The script behind the manual's accuracy tables gives the figures that the commands do."""

import pytest
from helpers import metrics_of, run_with
from test_scripts import python


def cells(table, model, corpus):
    printed = python("scripts/accuracy_tables.py", table, model, "--task", "toy", corpus / "adapt", corpus / "eval")
    return {row[1].strip(): float(row[2]) for row in (line.split("|") for line in printed.splitlines()[2:])}


def test_the_errors_are_those_of_the_commands(trained, corpus, tmp_path):
    figures, keys = cells("adapting", trained / "model", corpus), (f"model={trained}/model", f"data.eval={corpus}/eval")
    run_with("train", *keys, "+adapt=auto", f"data.adapt={corpus}/adapt", f"out={tmp_path}/run")
    metrics = metrics_of(tmp_path / "run")
    assert figures["EER %"] == pytest.approx(100 * metrics["unadapted"]["eer"], abs=0.06)
    assert figures["EER %, adapted"] == pytest.approx(100 * metrics["eer"], abs=0.06)


def test_the_other_tables_measure_the_bundled_model(corpus):
    figures = cells("verification", "bundled", corpus) | cells("archives", "bundled", corpus)
    assert figures["Cllr"] < figures["Cllr, without the ceiling"] and figures["EER %, without the ceiling"] < 25
    assert figures["adjusted Rand index"] == figures["adjusted Rand index, self_adapt=false"]  # too few to adapt on
