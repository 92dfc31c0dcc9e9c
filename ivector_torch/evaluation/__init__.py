"""Scores to metrics."""

from ivector_torch.evaluation.metrics import PRESETS, DetectionCurve, eer, min_dcf, summarize

__all__ = ["DetectionCurve", "eer", "min_dcf", "summarize"]
