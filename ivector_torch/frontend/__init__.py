"""Audio to feature frames."""

from ivector_torch.frontend.frontend import BaseFrontend, Frontend
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions
from ivector_torch.frontend.options import FrontendOptions
from ivector_torch.frontend.resample import resample

__all__ = ["BaseFrontend", "Frontend", "FrontendOptions", "KaldiFrontend", "KaldiFrontendOptions", "resample"]
