"""A PLDA that stays near the cosine, for embeddings whose maker has already learnt how speakers differ.

A network was trained on thousands of voices. Whitening its output by the few of a small corpus magnifies the directions
that it meant to be ignored, and those are where a new channel shows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ivector_torch.backend.labels import Scatter
from ivector_torch.backend.plda import PLDA
from ivector_torch.backend.projection import Projection, varying_columns
from ivector_torch.backend.scorer import group_means
from ivector_torch.core.linalg import identity

_LEAST_VARIANCE = 1e-3  # within or between speakers, where the two add up to about 1


@dataclass(frozen=True)
class NearCosine:
    """What the training speakers show of centred embeddings of one length. Their axes keep their scales."""

    projection: Projection
    between: Tensor
    within: Tensor

    @staticmethod
    def of(vectors: Tensor, speakers: Tensor) -> "NearCosine":
        varying_columns(*torch.std_mean(vectors, 0))
        mean = _shared_offset(group_means(vectors, speakers)[0])
        scale = (vectors - mean).square().mean().rsqrt()  # measuring a shift compares the variances without the length
        projection = Projection(mean, scale * identity(len(mean), mean), fixed_length=True)
        scatter = Scatter.of(projection(vectors), speakers)
        within, of_means = scatter.within / scatter.freedom, scatter.means.T @ scatter.means / len(scatter.means)
        noise = within.trace() * scatter.sizes.reciprocal().mean()  # that is left in a speaker's mean
        return NearCosine(projection, of_means * (1 - noise / of_means.trace()).clamp_min(0), within)

    def plda(self, reliance: float) -> PLDA:
        """With covariances that lie `reliance` of the way from spheres to those seen. Spheres rank as the cosine."""
        eye = identity(len(self.within), self.within)
        between, within = (
            torch.lerp(seen.diagonal().mean().clamp_min(_LEAST_VARIANCE) * eye, seen, reliance)
            for seen in (self.between, self.within)
        )
        return PLDA(self.projection, torch.zeros_like(eye[0]), between, within)


def is_near_cosine(plda: PLDA) -> bool:
    """Whether it reads the embeddings along their own axes, as those from `NearCosine` do."""
    projection, matrix = plda.projection, plda.projection.matrix
    is_scaled_identity = matrix.equal(matrix[0, 0] * identity(len(matrix), matrix))
    return is_scaled_identity and projection.fixed_length and not plda.renormalize


def _shared_offset(means: Tensor) -> Tensor:
    """The mean of the speakers' means [S, R], less the share that so few voices would show by chance (James-Stein)."""
    mean, chance = means.mean(0), means.var(0).sum() / len(means)
    return mean * (1 - chance / mean.square().sum().clamp_min(1e-30)).clamp_min(0)
