"""report.html: one offline page. The charts are inline SVG, and the template escapes all text."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ivector_torch.evaluation.metrics import PRESETS, DetectionCurve
from ivector_torch.trials import Label, Trials

_WIDTH, _HEIGHT = 380, 300  # of a chart's plotting area
_DET_TICKS = (0.01, 0.1, 1, 2, 5, 10, 20, 40, 60, 80)  # percent
_DET_POINTS = 1500


class Result(NamedTuple):
    name: str
    scores: np.ndarray
    metrics: dict[str, Any]  # empty without a key


class Axis(NamedTuple):
    label: str
    low: float
    high: float
    ticks: list[tuple[float, str]]

    @staticmethod
    def around(label: str, low: float, high: float, whole: bool = False) -> "Axis":
        """A linear axis with ticks at round numbers."""
        high = max(high, low + max(1e-6, 1e-6 * abs(low)))
        unit = 10 ** math.floor(math.log10((high - low) / 5))
        step = max(next(unit * m for m in (1, 2, 5, 10) if (high - low) / (unit * m) <= 6), float(whole))
        ticks = [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return Axis(label, low, high, [(tick, f"{tick:.7g}") for tick in ticks])

    def share(self, values: Any) -> Any:
        return (np.asarray(values) - self.low) / (self.high - self.low)


def _chart(title: str, x: Axis, y: Axis, lines: Sequence[tuple[str, Any, Any]]) -> dict[str, Any]:
    def points(xs: Any, ys: Any) -> str:
        pixels = zip(_WIDTH * x.share(xs), _HEIGHT * (1 - y.share(ys)), strict=True)
        return " ".join(dict.fromkeys(f"{a:.1f},{b:.1f}" for a, b in pixels))

    return {
        "title": title,
        "x_label": x.label,
        "y_label": y.label,
        "x_ticks": [(round(_WIDTH * x.share(value), 1), text) for value, text in x.ticks],
        "y_ticks": [(round(_HEIGHT * (1 - y.share(value)), 1), text) for value, text in y.ticks],
        "lines": [(name, points(xs, ys)) for name, xs, ys in lines],
    }


def _probit(rates: Any) -> np.ndarray:
    return np.array([NormalDist().inv_cdf(rate) for rate in np.clip(rates, 1e-9, 1 - 1e-9).tolist()])


def _det_chart(title: str, curves: Sequence[tuple[str, np.ndarray, np.ndarray]]) -> dict[str, Any]:
    ticks = list(zip(_probit(np.array(_DET_TICKS) / 100), (f"{tick:g}" for tick in _DET_TICKS), strict=True))
    lines = []
    for name, scores, labels in curves:
        rates = DetectionCurve(scores, labels).rates
        # Even steps on the probit scale, so that the tails keep all their points.
        levels = [NormalDist().cdf(z) for z in np.linspace(-5, 5, _DET_POINTS)]
        kept = np.unique(
            np.concatenate([rates.miss.searchsorted(levels), (1 - rates.false_alarm).searchsorted(levels)])
        )
        kept = np.unique(np.concatenate([kept - 1, kept]))
        lines.append((name, _probit(rates.false_alarm[kept]), _probit(rates.miss[kept])))
    x = Axis("false alarms, %", ticks[0][0], ticks[-1][0], ticks)
    return _chart(title, x, Axis("misses, %", ticks[1][0], ticks[-1][0], ticks[1:]), lines)


def _score_chart(result: Result, labels: np.ndarray) -> dict[str, Any]:
    classes = {"non-targets": result.scores[labels != Label.TARGET], "targets": result.scores[labels == Label.TARGET]}
    ends = [np.quantile(scores[:: len(scores) // 50_000 + 1], [0.002, 0.998]) for scores in classes.values()]
    x = Axis.around("score", float(np.min(ends)), float(np.max(ends)))
    lines = []
    for name, scores in classes.items():
        counts, edges = np.histogram(scores.astype(np.float64), 60, (x.low, x.high))
        lines.append((name, edges.repeat(2)[1:-1], (100 * counts / len(scores)).repeat(2)))
    y = Axis.around("trials per bin, %", 0, 1.05 * max(shares.max() for *_, shares in lines))
    return _chart(f"Scores: {result.name}", x, y, lines)


def _objective_chart(name: str, values: Sequence[float]) -> dict[str, Any]:
    margin = (max(values) - min(values)) / 20
    y = Axis.around("log-likelihood", min(values) - margin, max(values) + margin)
    return _chart(
        name, Axis.around("iteration", 1, len(values), whole=True), y, [("", range(1, len(values) + 1), values)]
    )


def render_report(
    trials: Trials | None,
    results: Sequence[Result],
    objectives: dict[str, list[float]],
    timings: dict[str, float],
    notes: Sequence[str],
    shifts: dict[str, Any],
) -> str:
    charts, condition_charts = [], []
    if results and trials is not None:
        results = [result._replace(scores=result.scores[trials.bona_fide]) for result in results]
        trials = trials.without_spoofs()
    if results and trials is not None and (labels := trials.labels) is not None:
        charts = [_det_chart("DET curve", [(result.name, result.scores, labels) for result in results])]
        charts += [_score_chart(result, labels) for result in results]
        for column, (values, codes) in trials.conditions.items():
            masks = {
                value: codes == code for code, value in sorted(enumerate(values[:8]), key=lambda item: item[1]) if value
            }
            masks = {
                value: mask for value, mask in masks.items() if 0 < (labels[mask] == Label.TARGET).sum() < mask.sum()
            }
            for result in results if len(masks) > 1 and len(values) <= 8 else ():
                curves = [(value, result.scores[mask], labels[mask]) for value, mask in masks.items()]
                condition_charts.append(_det_chart(f"DET by {column}: {result.name}", curves))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html").render(
        width=_WIDTH,
        height=_HEIGHT,
        notes=notes,
        shifts=shifts,
        results=results,
        presets=PRESETS,
        charts=charts,
        condition_charts=condition_charts,
        objectives=[_objective_chart(name, values) for name, values in objectives.items() if len(values) > 1],
        timings=timings,
    )
