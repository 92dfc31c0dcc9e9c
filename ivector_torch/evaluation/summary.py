from ivector_torch.evaluation.metrics import MetricOptions, linked_speakers, require_both_kinds, summarize  # noqa: F401
