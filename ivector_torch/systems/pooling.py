"""A speaker's score from those of their single enrolment recordings.

PLDA's own rule takes the recordings for independent, and so grows ever surer of a channel that they share with a
stranger. Their mean cannot do that.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ivector_torch.backend.scorer import group_means
from ivector_torch.systems.combiners import Pairs


def pooled_scores(score_recordings: Callable[[Pairs], Tensor], groups: Tensor, pairs: Pairs) -> Tensor:
    """[speakers, tests], or the scores of some `pairs` of them. `groups` gives each recording's speaker."""
    if pairs is None:
        return group_means(score_recordings(None), groups)[0]
    sizes = groups.bincount()
    trials = torch.repeat_interleave(sizes[pairs[0]])  # each trial, once for every recording of its speaker
    ranks = torch.arange(len(trials), device=trials.device) - torch.searchsorted(trials, trials)
    recordings = groups.argsort(stable=True)[(sizes.cumsum(0) - sizes)[pairs[0]][trials] + ranks]
    return group_means(score_recordings((recordings, pairs[1][trials]))[:, None], trials)[0][:, 0]
