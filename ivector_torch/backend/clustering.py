"""Agglomerative clustering of anything that has a score for each pair."""

import math

import numpy as np
import torch
from torch import Tensor

from ivector_torch.backend.labels import number_speakers


def agglomerate(scores: Tensor, threshold: float = 0.0, count: int | None = None) -> Tensor:
    """Average linkage: clusters merge while the mean score between them reaches `threshold`, or until `count` are left.

    `scores` is [N, N], of which the upper triangle is read, or that triangle row by row, [N (N − 1) / 2].
    The labels [N] are on the CPU, and count from 0 in the order of each cluster's first member.
    """
    from scipy.cluster import hierarchy  # a slow import that most runs never need

    pairs = scores.detach().cpu().numpy()
    size = len(pairs) if pairs.ndim == 2 else math.isqrt(2 * len(pairs)) + 1
    if size < 2:
        return torch.zeros(size, dtype=torch.long)
    if pairs.ndim == 2:
        pairs = pairs[np.triu(np.ones(pairs.shape, bool), 1)]
    top = float(pairs.max())
    tree = hierarchy.linkage(np.subtract(top, pairs, dtype=np.float64), "average")
    merges = int((tree[:, 2] <= top - threshold).sum()) if count is None else size - count
    tree[:, 2] = np.arange(1, size)  # The merges' ranks replace their distances, so that ties cannot blur the cut.
    return number_speakers(hierarchy.fcluster(tree, merges, "distance").tolist())
