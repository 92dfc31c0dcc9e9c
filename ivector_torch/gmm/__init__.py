"""The universal background model, frame posteriors and Baum-Welch statistics."""

from ivector_torch.gmm.mixture import Aligner, DiagonalGMM, ShortlistGMM, Statistics, collect_statistics
from ivector_torch.gmm.pruned import PrunedGMM
from ivector_torch.gmm.training import (
    UBMOptions,
    gmm_from_posteriors,
    refine_ubm,
    statistics_from_posteriors,
    train_ubm,
    with_shortlists,
)

__all__ = ["DiagonalGMM", "ShortlistGMM", "Statistics", "UBMOptions", "collect_statistics", "train_ubm"]
__all__ += ["gmm_from_posteriors", "statistics_from_posteriors", "with_shortlists"]
