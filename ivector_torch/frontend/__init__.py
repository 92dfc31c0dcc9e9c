"""Audio to feature frames."""

from ivector_torch.frontend.detector import EnergyDetector, SileroDetector, SpeechDetector
from ivector_torch.frontend.filters import resample
from ivector_torch.frontend.frontend import BaseFrontend, Frontend, FrontendOptions
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions

__all__ = ["Frontend", "FrontendOptions"]
