from typing import Literal

from ivector_torch.options import Count, Natural, Positive, option_set


@option_set
class SystemOptions:
    kind: Literal["ivector", "gmm_ubm", "gsv_svm", "jfa"] = "ivector"
    relevance: Positive = 16.0  # of the MAP means; jfa starts its D from it
    top_gaussians: Count = 5  # gmm_ubm: per frame, chosen by the UBM
    nap_rank: Natural = 40  # gsv_svm
    speaker_rank: Count = 100  # jfa; at most one less than the speakers
    channel_rank: Count = 50  # jfa
