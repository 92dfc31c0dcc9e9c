"""Agglomerative clustering of anything that has a score for each pair."""

import math

import numpy as np
import torch
from torch import Tensor

from ivector_torch.backend.scorer import number_speakers
from ivector_torch.core.linalg import seeded_normal, sum_by
from ivector_torch.core.memory import spans

_BLOCK_COLUMNS = 1024
_COUNTS_TRIED = 60
_NEARLY = 0.04  # as a share. Two people in one cluster do more harm than one person in two
_LEAST_CHANCE = 0.1  # of a separation, in standard deviations of the scores


class Dendrogram:
    """Average linkage: the two clusters with the highest mean score between them merge, until one is left."""

    def __init__(self, scores: Tensor) -> None:
        """`scores` is [N, N], of which the upper triangle is read, or that triangle row by row, [N (N − 1) / 2]."""
        from scipy.cluster import hierarchy  # a slow import that most runs never need

        pairs = scores.detach().cpu().numpy()
        self.size = len(pairs) if pairs.ndim == 2 else math.isqrt(2 * len(pairs)) + 1
        self._pairs = pairs = pairs[np.triu(np.ones(pairs.shape, bool), 1)] if pairs.ndim == 2 else pairs
        if len(pairs):
            top = float(pairs.max())
            self._tree = hierarchy.linkage(np.subtract(top, pairs, dtype=np.float64), "average")
            self._merge_scores = top - self._tree[:, 2]
            self._tree[:, 2] = np.arange(1, self.size)  # Ranks replace the distances, so that ties cannot blur a cut.

    def cut(self, threshold: float = 0.0, count: int | None = None) -> Tensor:
        """The clusters after all merges whose score reaches `threshold`, or else when `count` are left.

        The labels [N] are on the CPU, and count from 0 in the order of each cluster's first member.
        """
        from scipy.cluster import hierarchy

        if self.size < 2:
            return torch.zeros(self.size, dtype=torch.long)
        merges = int((self._merge_scores >= threshold).sum()) if count is None else self.size - count
        return number_speakers(hierarchy.fcluster(self._tree, merges, "distance").tolist())

    def clearest_cut(self, least: int, largest_share: float = 1.0, chance: float = 0.0) -> Tensor:
        """Of the cuts into `least` or more clusters, the finest that stands nearly as far apart as any.

        The scores' scale does not matter. No cluster holds more than `largest_share` of the items, unless one does in
        every cut. `chance` is that of `separation`, in standard deviations of the scores.
        """
        counts = np.unique(np.geomspace(least, max(least, 0.8 * self.size), _COUNTS_TRIED).astype(int))
        cuts, scores = [self.cut(count=count) for count in counts.tolist()], self.scores()
        cuts = [cut for cut in cuts if cut.bincount().max() <= largest_share * self.size] or cuts[-1:]
        penalty = chance * float(self._pairs.std())
        margins = np.array([separation(scores, cut, penalty) for cut in cuts])
        return cuts[np.flatnonzero(margins >= margins.max() - _NEARLY * abs(margins.max()))[-1]]

    def scores(self) -> Tensor:
        """[N, N], with zeros on the diagonal."""
        from scipy.spatial.distance import squareform

        return torch.from_numpy(squareform(self._pairs))


def separation(scores: Tensor, labels: Tensor, chance: float = 0.0) -> float:
    """By how much an item's mean score in its own cluster exceeds that in the nearest other one, on average.

    This is the silhouette without its scaling, and as there an item that is alone counts as 0. A single cluster
    is measured against a score of 0. Any item has a nearest neighbour, so a small cluster may be asked to stand out
    further than a large one: each item pays `chance` / √(its companions).

    `scores` [N, N] is symmetric, with zeros on its diagonal.
    """
    sizes, total = labels.bincount(), 0.0
    for block in spans(len(labels), _BLOCK_COLUMNS):
        # [clusters, items], [1, items]
        sums, homes = sum_by(scores[:, block], labels, len(sizes)), labels[None, block]
        nearest = (sums / sizes[:, None]).scatter_(0, homes, -math.inf).amax(0) if len(sizes) > 1 else 0
        companions = sizes[homes] - 1
        margins = sums.gather(0, homes) / companions - nearest - chance / companions.sqrt()
        total += float(margins[companions > 0].sum())
    return total / len(labels)


def distinctness(scores: Tensor, labels: Tensor) -> float:
    """The clusters' separation, as a multiple of that of as many clusters where there are none to find.

    Turning the scores by a random rotation of the items keeps their spectrum, and so how alike neighbours are by
    chance, but leaves no groups. `scores` is as `separation` takes it.
    """
    means = scores.sum(1) / (len(scores) - 1)
    centred = (scores - means - means[:, None] + means.mean()).fill_diagonal_(0)
    rotation = torch.linalg.qr(seeded_normal(0, scores, *scores.shape)).Q
    turned = Dendrogram(rotation @ centred @ rotation.T)
    by_chance = separation(turned.scores(), turned.cut(count=int(labels.max()) + 1))
    return separation(centred, labels) / max(by_chance, _LEAST_CHANCE * float(centred.std()), 1e-30)
