"""Agglomerative clustering of anything that has a score for each pair."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivector_torch.backend.scorer import number_speakers
from ivector_torch.core.linalg import sum_by
from ivector_torch.core.spans import spans

_BLOCK_COLUMNS = 1024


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

    def best_cut(self, thresholds: Sequence[float]) -> Tensor:
        """Of the cuts at some rising `thresholds`, the first whose clusters stand furthest apart."""
        from scipy.spatial.distance import squareform

        scores = torch.from_numpy(squareform(self._pairs))
        return max(map(self.cut, thresholds), key=lambda labels: separation(scores, labels))


def agglomerate(scores: Tensor, threshold: float = 0.0, count: int | None = None) -> Tensor:
    return Dendrogram(scores).cut(threshold, count)


def separation(scores: Tensor, labels: Tensor) -> float:
    """By how much an item's mean score in its own cluster exceeds that in the nearest other one, on average.

    This is the silhouette without its scaling, and as there an item that is alone counts as 0. A single cluster
    is measured against a score of 0. `scores` [N, N] is symmetric, with zeros on its diagonal.
    """
    sizes, total = labels.bincount(), 0.0
    for block in spans(len(labels), _BLOCK_COLUMNS):
        sums, own = sum_by(scores[:, block], labels, len(sizes)), labels[None, block]  # [clusters, items], [1, items]
        nearest = (sums / sizes[:, None]).scatter_(0, own, -math.inf).amax(0) if len(sizes) > 1 else 0
        total += float((sums.gather(0, own) / (sizes[own] - 1) - nearest)[sizes[own] > 1].sum())
    return total / len(labels)
