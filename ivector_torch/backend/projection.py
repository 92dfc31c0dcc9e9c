"""What happens to an embedding before it is scored: centring, a linear map and a change of length. And the cosine."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ivector_torch.backend.scorer import Scorer, group_means
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import diagonalize, identity, kernel, whitener
from ivector_torch.core.model import Model, require, tensor
from ivector_torch.kernels.products import matmul

_RADIAL_KNOTS = 200


class Projection(Model):
    """x ↦ (x − mean) @ matrix; optionally a new length, √K or a function of the old one; optionally @ reduction."""

    mean: Tensor = tensor("R", trainable=True)
    matrix: Tensor = tensor("R, K", trainable=True)
    fixed_length: bool = False
    radial_map: Tensor | None = tensor("2, knots", default=None)  # lengths, and what they become
    reduction: Tensor | None = tensor("K, fewer", default=None, trainable=True)

    @property
    def size(self) -> int:
        """Of a projected embedding."""
        return (self.matrix if self.reduction is None else self.reduction).shape[1]

    @kernel
    def forward(self, vectors: Tensor) -> Tensor:
        if vectors.dim() != 2 or vectors.shape[1] != len(self.mean):
            raise InputError(f"the back end takes embeddings [N, {len(self.mean)}], not {list(vectors.shape)}")
        projected = self._rescaled(matmul(vectors.to(self.mean) - self.mean, self.matrix))
        return projected if self.reduction is None else projected @ self.reduction

    def _rescaled(self, projected: Tensor) -> Tensor:
        if not self.fixed_length and self.radial_map is None:
            return projected
        lengths = projected.norm(dim=1, keepdim=True).clamp_min(1e-30)
        if self.radial_map is None:
            return projected * (projected.shape[1] ** 0.5 / lengths)
        old, new = self.radial_map
        inside = lengths.clamp(old[0], old[-1])  # beyond the table, the nearest scale holds
        right = torch.searchsorted(old, inside.detach()).clamp(1, len(old) - 1)
        position = (inside - old[right - 1]) / (old[right] - old[right - 1]).clamp_min(1e-30)
        return projected * (torch.lerp(new[right - 1], new[right], position) / inside)

    def _check_stored(self) -> None:
        knots = self.radial_map
        require(knots is None or (knots.shape[1] > 1 and knots.diff().min() >= 0), "the radial map does not rise")


def shrunk(covariance: Tensor, freedom: float, strength: float) -> Tensor:
    """Move a covariance toward a sphere, as if `strength` spherical samples per dimension had been seen.

    With under two samples per dimension the strength is at least 1, since the estimate is then nearly singular.
    """
    size = len(covariance)
    weight = size * max(strength, 1.0 if freedom < 2 * size else 1e-6)
    sphere = covariance.diagonal().mean().clamp_min(1e-12) * identity(size, covariance)
    return torch.lerp(covariance, sphere, weight / (weight + freedom))


def standardize(vectors: Tensor) -> Projection:
    """Zero mean and unit variance, without the constant columns."""
    mean = vectors.mean(0)  # `std_mean` takes several times as long down the columns
    deviation = ((vectors - mean).square_().sum(0) / (len(vectors) - 1)).sqrt()
    if not (varies := deviation > 1e-9 * mean.abs()).any():
        raise InputError("all the training embeddings are the same")
    return Projection(mean, torch.diag(1 / deviation.where(varies, 1.0))[:, varies])


def whitening(vectors: Tensor, strength: float) -> Tensor:
    """The map that whitens centred vectors."""
    return whitener(shrunk(matmul(vectors.T, vectors) / len(vectors), len(vectors) - 1, strength))


def lda_wccn(vectors: Tensor, speakers: Tensor, dimension: int, strength: float) -> Tensor:
    """The leading solutions of S_B v = λ S_W v, with every speaker weighted alike.

    They are scaled so that S_W / S becomes I, which is WCCN.
    """
    means, sizes = group_means(vectors, speakers)
    speakers = speakers.to(vectors.device)
    residuals = (vectors - means[speakers]) * sizes[speakers].rsqrt()
    within = shrunk(residuals.T @ residuals / len(means), len(vectors) - len(means), strength)
    means = means - vectors.mean(0)
    _, directions = diagonalize(means.T @ means, within)
    return directions[:, : min(dimension, len(means) - 1)]


def radial_map(whitened: Tensor) -> Tensor:
    """Radial Gaussianisation: quantiles of the lengths, beside those of a standard normal vector's length."""
    from scipy.special import gammaincinv  # a slow import that most runs never need

    lengths = whitened.norm(dim=1).sort().values
    ranks = torch.linspace(0, len(lengths) - 1, min(_RADIAL_KNOTS, len(lengths)), dtype=torch.float64).round()
    chi = (2 * gammaincinv(whitened.shape[1] / 2, ((ranks + 0.5) / len(lengths)).numpy())) ** 0.5
    return torch.stack([lengths[ranks.long()], torch.from_numpy(chi).to(lengths)])


class Cosine(Scorer):
    """The cosine after a projection. A model of several utterances is the mean of their directions."""

    projection: Projection

    @kernel
    def enroll(self, items: Tensor, groups: Tensor | None = None) -> Tensor:
        return normalize(group_means(self.probe(items), groups)[0])

    @kernel
    def probe(self, items: Tensor) -> Tensor:
        return normalize(self.projection(items))
