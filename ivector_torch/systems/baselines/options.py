from typing import Literal

from ivector_torch.core.options import Count, Natural, Positive, option_set


@option_set
class SystemOptions:
    # ivector, or one of the compared systems gmm_ubm, gsv_svm and jfa
    kind: Literal["ivector", "gmm_ubm", "gsv_svm", "jfa"] = "ivector"
    relevance: Positive = 16.0  # of the MAP means; jfa starts its D from it
    top_gaussians: Count = 5  # gmm_ubm: per frame, chosen by the UBM
    nap_rank: Natural = 40  # gsv_svm: nuisance directions to project away
    speaker_rank: Count = 100  # jfa: eigenvoices, at most one less than the speakers
    channel_rank: Count = 50  # jfa: eigenchannels
