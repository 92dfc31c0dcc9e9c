"""The universal background model, frame posteriors and Baum-Welch statistics."""

from ivector_torch.gmm.mixture import DiagonalGMM
from ivector_torch.gmm.statistics import Statistics, collect_statistics
from ivector_torch.gmm.training import GMMAccumulator, UBMOptions, train_ubm

__all__ = ["DiagonalGMM", "GMMAccumulator", "Statistics", "UBMOptions", "collect_statistics", "train_ubm"]
