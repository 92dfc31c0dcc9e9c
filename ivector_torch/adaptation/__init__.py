"""Adapting a system to a new domain, without labels."""

from ivector_torch.adaptation.backend import coral, measure_shift
from ivector_torch.adaptation.subspace import AdaptOptions, adapt_subspace, concatenate_subspaces

__all__ = ["AdaptOptions", "adapt_subspace"]
