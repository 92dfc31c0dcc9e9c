"""The systems that i-vectors are compared with. Each is a scorer that reads statistics or frames."""

from ivector_torch.baselines.gmm_ubm import GMMUBM
from ivector_torch.baselines.gsv_svm import SupervectorSVM, fit_supervector_svm
from ivector_torch.baselines.jfa import JFA, fit_jfa
from ivector_torch.baselines.options import SystemOptions

__all__ = ["GMMUBM", "JFA", "SupervectorSVM", "SystemOptions", "fit_jfa", "fit_supervector_svm"]
