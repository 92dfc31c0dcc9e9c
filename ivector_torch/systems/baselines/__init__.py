"""The systems that i-vectors are compared with. Each is a scorer that reads statistics or frames."""

from ivector_torch.systems.baselines.gmm_ubm import GMMUBM
from ivector_torch.systems.baselines.gsv_svm import SupervectorSVM, fit_supervector_svm
from ivector_torch.systems.baselines.jfa import JFA, fit_jfa
from ivector_torch.systems.baselines.options import SystemOptions

__all__ = ["GMMUBM", "JFA", "SupervectorSVM", "SystemOptions", "fit_jfa", "fit_supervector_svm"]
