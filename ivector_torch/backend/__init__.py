"""Embeddings to scores."""

from ivector_torch.backend.calibration import Calibration, fit_calibration
from ivector_torch.backend.fit import BackendOptions, fit_backend
from ivector_torch.backend.norm import BaseNorm, EmbeddingNorm, NormOptions, ScoreNorm, fit_norm
from ivector_torch.backend.plda import PLDA
from ivector_torch.backend.projection import Cosine, Projection
from ivector_torch.backend.scorer import Scorer
from ivector_torch.backend.svm import SVM

__all__ = ["PLDA", "BackendOptions", "Calibration", "NormOptions", "ScoreNorm", "Scorer"]
__all__ += ["fit_backend", "fit_calibration", "fit_norm"]
