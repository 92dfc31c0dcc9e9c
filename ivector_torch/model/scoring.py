"""Scoring embeddings with a whole system: enrolled speakers against tests, and all pairs for clustering.

PLDA's own rule takes the recordings for independent, and so grows ever surer of a channel that they share with a
stranger. Their mean cannot do that.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ivector_torch.backend.clustering import Dendrogram
from ivector_torch.backend.scorer import group_means
from ivector_torch.core.errors import InputError
from ivector_torch.core.spans import spans
from ivector_torch.model.combiners import Pairs
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.system import Verifier


def pooled_scores(score_recordings: Callable[[Pairs], Tensor], groups: Tensor, pairs: Pairs) -> Tensor:
    """[speakers, tests], or the scores of some `pairs` of them. `groups` gives each recording's speaker."""
    if pairs is None:
        return group_means(score_recordings(None), groups)[0]
    sizes = groups.bincount()
    trials = torch.repeat_interleave(sizes[pairs[0]])  # each trial, once for every recording of its speaker
    ranks = torch.arange(len(trials), device=trials.device) - torch.searchsorted(trials, trials)
    recordings = groups.argsort(stable=True)[(sizes.cumsum(0) - sizes)[pairs[0]][trials] + ranks]
    return group_means(score_recordings((recordings, pairs[1][trials]))[:, None], trials)[0][:, 0]


MOST_RECORDINGS = 20_000  # Their pairs take 20 bytes each, which is 4 GB.
_BLOCK_ROWS = 256
# Log-likelihood ratios at which merging may stop. In a new domain all ratios shift, so no single one serves: on the
# development sets, the best lay between 0.5 for telephone speech and 3.5 for spoken commands.
_THRESHOLDS = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5)


def require_clusterable(system: Verifier, recordings: int, num_speakers: int | None) -> None:
    """It needs no audio, so it can refuse before the work."""
    if not recordings:
        raise InputError("clustering needs at least one recording")
    if recordings > MOST_RECORDINGS:
        raise InputError(
            f"clustering scores every pair, so it takes at most {MOST_RECORDINGS:,} recordings, not {recordings:,}. "
            "Cluster a part, enrol its clusters, and identify the rest"
        )
    if num_speakers is None and not system.calibrated:
        raise InputError("this model's scores are not calibrated, so clustering needs num_speakers")
    if num_speakers is not None and num_speakers not in range(1, recordings + 1):
        raise InputError(f"num_speakers={num_speakers}: must be from 1 to the {recordings:,} usable recordings")


@torch.no_grad()
def cluster_recordings(system: Verifier, embeddings: Embeddings, num_speakers: int | None = None) -> Tensor:
    """Each recording's speaker [N], from 0, on the CPU."""
    require_clusterable(system, len(embeddings), num_speakers)
    tree = Dendrogram(pair_scores(system, embeddings))
    return tree.cut(count=num_speakers) if num_speakers else tree.best_cut(_THRESHOLDS)


def pair_scores(system: Verifier, embeddings: Embeddings) -> Tensor:
    """The upper triangle of all scores, row by row, on the CPU. The guard on unknown bands is left out."""
    unguarded, rows = system.marked_calibrated(False), []
    for block in spans(len(embeddings), _BLOCK_ROWS):
        scores = unguarded.score(unguarded.enroll(embeddings[block]), embeddings[block.start :])
        rows.append(scores[torch.ones_like(scores, dtype=torch.bool).triu(1)].float().cpu())
    return torch.cat(rows)
