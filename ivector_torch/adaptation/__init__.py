"""Adapting a system to a new domain, without labels."""

from ivector_torch.adaptation.backend import adapt_backends, coral
from ivector_torch.adaptation.channel import Channel, Passage, simulate
from ivector_torch.adaptation.matching import ChannelMatch, match_channel
from ivector_torch.adaptation.options import AdaptOptions
from ivector_torch.adaptation.shift import Shift, adapt_by_evidence, measure_shift
from ivector_torch.adaptation.total_variability import adapt_subspace, concatenate_subspaces

__all__ = [
    "AdaptOptions",
    "Channel",
    "ChannelMatch",
    "Passage",
    "Shift",
    "adapt_backends",
    "adapt_by_evidence",
    "adapt_subspace",
    "concatenate_subspaces",
    "coral",
    "match_channel",
    "measure_shift",
    "simulate",
]
