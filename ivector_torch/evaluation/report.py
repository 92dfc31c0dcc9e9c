"""report.html: one offline page. The template escapes all text, as matplotlib does in the charts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ivector_torch.core.trials import Label, Trials
from ivector_torch.evaluation.metrics import PRESETS, DetectionCurve

_MOST_CURVES = 8  # a condition with more values gets no chart


class Result(NamedTuple):
    name: str
    scores: np.ndarray
    metrics: dict[str, Any]  # empty without a key


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name)


def render_report(
    trials: Trials | None,
    results: Sequence[Result],
    objectives: Mapping[str, Sequence[float]],
    timings: Mapping[str, float],
    notes: Sequence[str],
    shifts: Mapping[str, Any],
) -> str:
    from ivector_torch.evaluation import charts  # a slow import, which a refused command should not wait for

    if results and trials is not None:
        results = [result._replace(scores=result.scores[trials.bona_fide]) for result in results]
        trials = trials.without_spoofs()
    figures, condition_figures = {}, {}
    if results and trials is not None and (labels := trials.labels) is not None:
        curves = {result.name: DetectionCurve(result.scores, labels) for result in results}
        figures = {"DET curve": charts.det_chart(curves), "Calibration": charts.calibration_chart(curves)}
        figures |= {f"Scores: {name}": charts.score_chart(curve) for name, curve in curves.items()}
        for column, (values, codes) in trials.conditions.items():
            masks = {value: codes == values.index(value) for value in sorted(values[:_MOST_CURVES]) if value}
            masks = {value: own for value, own in masks.items() if 0 < (labels[own] == Label.TARGET).sum() < own.sum()}
            for result in results if len(masks) > 1 and len(values) <= _MOST_CURVES else ():
                by_value = {value: DetectionCurve(result.scores[own], labels[own]) for value, own in masks.items()}
                condition_figures[f"DET by {column}: {result.name}"] = charts.det_chart(by_value)
    by_kind: dict[str, dict[str, Sequence[float]]] = {}
    for stage, curve in objectives.items():
        if len(curve) > 1:
            kind, _, rest = stage.partition(", ")
            by_kind.setdefault(kind, {})[rest] = curve
    return template("report.html").render(
        notes=notes,
        shifts=shifts,
        results=results,
        presets=PRESETS,
        charts=figures,
        condition_charts=condition_figures,
        objectives={kind: charts.objective_chart(curves) for kind, curves in by_kind.items()},
        timings=timings,
    )
