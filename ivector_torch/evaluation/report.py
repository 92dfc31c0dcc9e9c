"""report.html: one offline page with its charts. The template escapes all text, as matplotlib does."""

import io
import warnings
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ivector_torch.core.trials import Label, Trials
from ivector_torch.evaluation.metrics import PRESETS, DetectionCurve

# Users' names stay text: nothing between dollar signs is typeset, and the letters are not turned into outlines.
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "report", "font.size": 9}
_STYLE |= {"axes.grid": True, "grid.color": "#e6eaf0", "axes.axisbelow": True}
_DET_TICKS = np.array([0.01, 0.1, 1, 2, 5, 10, 20, 40, 60, 80])  # percent
_DET_POINTS = 1500
_LEAST_IN_BIN = 10  # trials, for a point of the calibration chart
_MOST_CURVES = 8  # in one chart. A condition with more values gets none, and a sweep shows its best


class Result(NamedTuple):
    name: str
    scores: np.ndarray
    metrics: dict[str, Any]  # empty without a key


class _Line(NamedTuple):
    name: str  # in the legend, unless it is empty
    x: Any
    y: Any
    style: str = "-"  # matplotlib's format, such as C1o for circles in the second colour


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, ".")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(name)


def render_report(
    trials: Trials | None,
    results: Sequence[Result],
    objectives: Mapping[str, Sequence[float]],
    timings: Mapping[str, float],
    notes: Sequence[str],
) -> str:
    """`results` are those that have metrics."""
    charts, condition_charts = {}, {}
    if results and trials is not None:
        scores, trials = {result.name: result.scores[trials.bona_fide] for result in results}, trials.without_spoofs()
        curves = {name: DetectionCurve(values, trials.labels) for name, values in scores.items()}
        dets = {name: _det(curve) for name, curve in curves.items()}
        charts = {"DET curve": _det_chart(dets), "Calibration": _calibration_chart(curves)}
        charts |= {f"Scores: {name}": _score_chart(curve) for name, curve in curves.items()}
        condition_charts = _condition_charts(trials, scores)
    return template("report.html").render(
        notes=notes,
        results=results,
        presets=PRESETS,
        charts=charts,
        condition_charts=condition_charts,
        objectives=_objective_charts(objectives),
        timings=timings,
    )


def render_sweep(swept: Sequence[str], jobs: Sequence[Mapping[str, Any]]) -> str:
    """Each has its `job` number, `keys`, `seconds` and `error`, and if it was scored `metrics`, `det` and `notes`."""
    ranked = sorted((job for job in jobs if "metrics" in job), key=lambda job: job["metrics"]["eer"])
    names = {job["job"]: ", ".join(str(job["keys"].get(key)) for key in swept) for job in jobs}
    dets = {f"{job['job']}: {names[job['job']]:.40}": job["det"] for job in ranked[:_MOST_CURVES]}
    return template("sweep.html").render(swept=swept, jobs=jobs, ranked=ranked, drawn=len(dets), chart=_det_chart(dets))


def det_of(scores: np.ndarray, trials: Trials) -> dict[str, Any]:
    return _det(DetectionCurve(scores[trials.bona_fide], trials.without_spoofs().labels))


def _det(curve: DetectionCurve) -> dict[str, Any]:
    """Points (false accepts, misses): the curve's, the EER, and that of a score of 0."""
    miss, false_alarm = curve.rates.miss, curve.rates.false_alarm
    levels = np.vectorize(NormalDist().cdf)(np.linspace(-5, 5, _DET_POINTS))  # even on the chart, so tails keep points
    kept = np.concatenate([miss.searchsorted(levels), (1 - false_alarm).searchsorted(levels)])
    kept = np.unique(np.concatenate([kept - 1, kept]))
    points = [false_alarm[kept].tolist(), miss[kept].tolist()]
    return {"curve": points, "eer": [curve.eer()] * 2, "at_zero": curve.errors_at(0)[::-1]}


def _det_chart(dets: Mapping[str, Mapping[str, Any]]) -> str:
    """A circle marks each EER, and a square the operating point: a score of 0, which decides at a prior of 0.5."""
    lines = []
    for colour, (name, det) in enumerate(dets.items()):
        for label, part, style in ((name, "curve", "-"), ("", "eer", "o"), ("", "at_zero", "s")):
            x, y = _probit(det[part])
            lines.append(_Line(label, x, y, f"C{colour}{style}"))
    lines += [_Line("EER", [], [], "ko"), _Line("score 0", [], [], "ks")]
    ticks, names = _probit(_DET_TICKS / 100), [f"{tick:g}" for tick in _DET_TICKS]
    scales = {"xticks": ticks, "xticklabels": names, "yticks": ticks, "yticklabels": names}
    return _svg(lines, "false accepts, %", "misses, %", **scales, xlim=ticks[[0, -1]], ylim=ticks[[1, -1]])


def _condition_charts(trials: Trials, scores: Mapping[str, np.ndarray]) -> dict[str, str]:
    charts, is_target = {}, np.asarray(trials.labels) == Label.TARGET
    for column, (values, codes) in trials.conditions.items():
        masks = {value: codes == values.index(value) for value in sorted(values[:_MOST_CURVES]) if value}
        masks = {value: rows for value, rows in masks.items() if 0 < is_target[rows].sum() < rows.sum()}
        for name in scores if len(masks) > 1 and len(values) <= _MOST_CURVES else ():
            dets = {value: _det(DetectionCurve(scores[name][rows], is_target[rows])) for value, rows in masks.items()}
            charts[f"DET by {column}: {name}"] = _det_chart(dets)
    return charts


def _score_chart(curve: DetectionCurve) -> str:
    ends = np.concatenate([np.quantile(scores, [0.002, 0.998]) for scores in curve.classes if len(scores)])
    edges = np.linspace(ends.min(), ends.max() + 1e-6 * max(1, abs(ends.max())), 61)
    shares = zip(("non-targets", "targets"), _shares(curve, edges), strict=True)
    steps = [_Line(name, edges.repeat(2), np.pad(100 * share.repeat(2), 1)) for name, share in shares]
    return _svg(steps, "score", "trials per bin, %")


def _calibration_chart(curves: Mapping[str, DetectionCurve]) -> str:
    """The probability that the scores claim at a prior of 0.5, beside the one that the trials show."""
    lines, claimed = [_Line("calibrated", [0, 1], [0, 1], "k:")], 1 / (1 + np.exp(-np.arange(-4.25, 4.3, 0.5)))
    for name, curve in curves.items():
        nontargets, targets = _shares(curve, np.array([-np.inf, *np.arange(-4, 4.1, 0.5), np.inf]))
        filled = (nontargets * curve.nontargets + targets * curve.targets).round() >= _LEAST_IN_BIN
        lines.append(_Line(name, claimed[filled], targets[filled] / (targets + nontargets)[filled], ".-"))
    return _svg(lines, "claimed probability of the same speaker", "observed probability", "upper left")


def _objective_charts(objectives: Mapping[str, Sequence[float]]) -> dict[str, str]:
    """One for each kind of stage. Curves start from 0, since views with other features have other scales."""
    kinds: dict[str, list[_Line]] = {}
    for stage, values in objectives.items():
        if len(values) > 1:
            kind, _, name = stage.partition(", ")
            kinds.setdefault(kind, []).append(_Line(name, np.arange(len(values)) + 1, np.subtract(values, values[0])))
    return {kind: _svg(lines, "iteration", "gain in log-likelihood", "lower right") for kind, lines in kinds.items()}


def _shares(curve: DetectionCurve, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the non-targets and of the targets, between each two edges."""
    counts = np.diff([scores.searchsorted(edges) for scores in curve.classes])
    return (counts.sum(0) - counts[Label.TARGET]) / curve.nontargets, counts[Label.TARGET] / curve.targets


def _probit(rates: Any) -> np.ndarray:
    return np.vectorize(NormalDist().inv_cdf)(np.clip(rates, 1e-9, 1 - 1e-9))


def _svg(lines: Sequence[_Line], x_label: str, y_label: str, corner: Any = "upper right", **scales: Any) -> str:
    import matplotlib.figure  # a slow import, which a refused command should not wait for

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure, text = matplotlib.figure.Figure((4.6, 3.6)), io.StringIO()
        axes = figure.add_axes((0.15, 0.13, 0.82, 0.84))
        drawn = [(axes.plot(x, y, style)[0], name) for name, x, y, style in lines]
        axes.locator_params("x", integer=x_label == "iteration")
        axes.set(xlabel=x_label, ylabel=y_label, **scales)
        if named := [(line, name) for line, name in drawn if name]:
            axes.legend(*zip(*named, strict=True), loc=corner, fontsize=8)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
