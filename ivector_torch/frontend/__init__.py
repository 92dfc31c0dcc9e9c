"""Audio to feature frames."""

from ivector_torch.frontend.frontend import Frontend
from ivector_torch.frontend.options import FrontendOptions
from ivector_torch.frontend.resample import resample

__all__ = ["Frontend", "FrontendOptions", "resample"]
