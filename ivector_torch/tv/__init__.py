"""The total-variability model M = m + T w: extraction and training."""

from ivector_torch.tv.em import SubspaceOptions, refine_subspace, spectral_subspace, train_subspace
from ivector_torch.tv.subspace import Subspace

__all__ = ["Subspace", "SubspaceOptions", "train_subspace"]
