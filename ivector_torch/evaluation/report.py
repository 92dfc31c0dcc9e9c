"""report.html: one offline page with its charts. The template escapes all text, as matplotlib does."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import expit, ndtr, ndtri

from ivector_torch.core.trials import Label, Trials
from ivector_torch.evaluation.metrics import PRESETS, DetectionCurve

# Users' names stay text: nothing between dollar signs is typeset, and the letters are not turned into outlines.
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "report", "font.size": 9}
_STYLE |= {
    "axes.grid": True,
    "grid.color": "#e6eaf0",
    "axes.axisbelow": True,
    "xtick.bottom": False,
    "ytick.left": False,
}
_DET_TICKS = np.array([0.01, 0.1, 1, 2, 5, 10, 20, 40, 60, 80])  # percent
_DET_POINTS = 1500
_LEAST_IN_BIN = 10  # trials, for a point of the calibration chart


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure((4.6, 3.6)).add_axes((0.15, 0.13, 0.82, 0.84))
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def _svg(axes: Axes, lines: Mapping[str, Any], corner: Any) -> str:
    if any(lines):
        axes.legend(list(lines.values()), list(lines), loc=corner, fontsize=8)
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))  # type: ignore[union-attr]
    return text.getvalue()[text.getvalue().index("<svg") :]


def _probit(rates: Any) -> np.ndarray:
    return ndtri(np.clip(rates, 1e-9, 1 - 1e-9))


@matplotlib.rc_context(_STYLE)
def det_chart(curves: Mapping[str, DetectionCurve]) -> str:
    """A circle marks each EER, and a square the operating point: a score of 0, which decides at a prior of 0.5."""
    axes, lines = _axes("false accepts, %", "misses, %"), {}
    for name, curve in curves.items():
        miss, false_alarm = curve.rates.miss, curve.rates.false_alarm
        levels = ndtr(np.linspace(-5, 5, _DET_POINTS))  # even steps on the chart, so the tails keep their points
        kept = np.concatenate([miss.searchsorted(levels), (1 - false_alarm).searchsorted(levels)])
        kept = np.unique(np.concatenate([kept - 1, kept]))
        (lines[name],) = axes.plot(_probit(false_alarm[kept]), _probit(miss[kept]))
        for marker, (y, x) in (("o", (curve.eer(),) * 2), ("s", curve.errors_at(0))):
            axes.plot(_probit(x), _probit(y), marker, color=lines[name].get_color())
    for name, marker in (("EER", "o"), ("score 0", "s")):
        (lines[name + " " * (name in lines)],) = axes.plot([], [], marker, color="grey")
    ticks, names = _probit(_DET_TICKS / 100), [f"{tick:g}" for tick in _DET_TICKS]
    axes.set(xticks=ticks, xticklabels=names, yticks=ticks, yticklabels=names, xlim=ticks[[0, -1]], ylim=ticks[[1, -1]])
    return _svg(axes, lines, "upper right")


def _histograms(curve: DetectionCurve, bins: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges, and the targets' and the non-targets' counts."""
    ends = [
        scores[int(share * (len(scores) - 1))] for scores in curve.classes if len(scores) for share in (0.002, 0.998)
    ]
    edges = np.linspace(min(ends), max(ends) + 1e-6 * max(1, abs(max(ends))), bins + 1)
    counts = np.diff([scores.searchsorted(edges) for scores in curve.classes])
    return edges, counts[Label.TARGET], counts.sum(0) - counts[Label.TARGET]


@matplotlib.rc_context(_STYLE)
def score_chart(curve: DetectionCurve) -> str:
    axes, (edges, targets, nontargets) = _axes("score", "trials per bin, %"), _histograms(curve, 60)
    shares = {"non-targets": nontargets / curve.nontargets, "targets": targets / curve.targets}
    return _svg(
        axes, {name: axes.stairs(100 * own, edges, linewidth=1.5) for name, own in shares.items()}, "upper right"
    )


@matplotlib.rc_context(_STYLE)
def calibration_chart(curves: Mapping[str, DetectionCurve]) -> str:
    """The probability that the scores claim at a prior of 0.5, beside the one that the trials show."""
    axes = _axes("claimed probability of the same speaker", "observed probability")
    lines = {"calibrated": axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)[0]}
    for name, curve in curves.items():
        edges = np.array([-np.inf, *np.arange(-4, 4.1, 0.5), np.inf])
        counts = np.diff([scores.searchsorted(edges) for scores in curve.classes])
        filled = counts.sum(0) >= _LEAST_IN_BIN
        targets = counts[Label.TARGET, filled] / curve.targets
        nontargets = (counts.sum(0) - counts[Label.TARGET])[filled] / curve.nontargets
        (lines[name],) = axes.plot(expit(np.arange(-4.25, 4.3, 0.5))[filled], targets / (targets + nontargets), ".-")
    return _svg(axes, lines, "upper left")


@matplotlib.rc_context(_STYLE)
def objective_chart(curves: Mapping[str, Sequence[float]]) -> str:
    """Each curve is drawn from its first value, since views with other features have other scales."""
    axes = _axes("iteration", "gain in log-likelihood")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lines = {name: axes.plot(np.arange(len(own)) + 1, np.subtract(own, own[0]))[0] for name, own in curves.items()}
    return _svg(axes, lines, "best")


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

    if results and trials is not None:
        results = [result._replace(scores=result.scores[trials.bona_fide]) for result in results]
        trials = trials.without_spoofs()
    figures, condition_figures = {}, {}
    if results and trials is not None and (labels := trials.labels) is not None:
        curves = {result.name: DetectionCurve(result.scores, labels) for result in results}
        figures = {"DET curve": det_chart(curves), "Calibration": calibration_chart(curves)}
        figures |= {f"Scores: {name}": score_chart(curve) for name, curve in curves.items()}
        for column, (values, codes) in trials.conditions.items():
            masks = {value: codes == values.index(value) for value in sorted(values[:_MOST_CURVES]) if value}
            masks = {value: own for value, own in masks.items() if 0 < (labels[own] == Label.TARGET).sum() < own.sum()}
            for result in results if len(masks) > 1 and len(values) <= _MOST_CURVES else ():
                by_value = {value: DetectionCurve(result.scores[own], labels[own]) for value, own in masks.items()}
                condition_figures[f"DET by {column}: {result.name}"] = det_chart(by_value)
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
        objectives={kind: objective_chart(curves) for kind, curves in by_kind.items()},
        timings=timings,
    )
