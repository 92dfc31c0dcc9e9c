"""Training PLDA with eigenvoices, eigenchannels and a diagonal residual: w_ij = μ + V y_i + U x_ij + ε_ij."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.labels import Scatter
from ivector_torch.backend.plda import log_likelihood
from ivector_torch.backend.projection import shrunk
from ivector_torch.core.linalg import identity, symmetric


class Factors(NamedTuple):
    mean: Tensor  # μ [R]
    voices: Tensor  # V [R, speaker rank]
    channels: Tensor  # U [R, channel rank]
    residual: Tensor  # the diagonal of ε's covariance [R]

    def covariances(self) -> tuple[Tensor, Tensor, Tensor]:
        """The same model as a mean, a between-speaker and a within-speaker covariance."""
        return self.mean, self.voices @ self.voices.T, self.channels @ self.channels.T + self.residual.diag()


def fit_factors(
    scatter: Scatter,
    speaker_rank: int,
    channel_rank: int,
    iterations: int,
    strength: float,
    observe: Callable[[float], None] | None = None,
) -> Factors:
    """EM from the principal components. `observe` gets the likelihood before each update."""
    within = shrunk(scatter.within / scatter.freedom, scatter.freedom, strength)
    scatter = Scatter(scatter.means, scatter.sizes, within * scatter.freedom)
    mean = (scatter.sizes * scatter.means).sum(0) / scatter.utterances
    centred = scatter.means - mean
    sums = scatter.sizes * centred
    total = scatter.within + sums.T @ centred
    channels = _principal(within / 2, channel_rank)
    voices = _principal(centred.T @ centred / len(centred), speaker_rank)
    model = Factors(mean, voices, channels, within.diagonal() - channels.square().sum(1))
    for _ in range(iterations):
        if observe:
            observe(log_likelihood(scatter, *model.covariances()))
        model = _em_step(model, sums, scatter.sizes, total)
    return model


def _principal(covariance: Tensor, rank: int) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return (vectors * values.clamp_min(0).sqrt()).flip(1)[:, :rank]


def _em_step(model: Factors, sums: Tensor, sizes: Tensor, total: Tensor) -> Factors:
    """One joint update from the speakers' sums [S, R] and the total scatter, both about the mean.

    With x integrated out, y's precision is I + n VᵀW⁻¹V, which one rotation makes diagonal for every
    utterance count n. Given y, x = G (w − V y) plus independent noise, so its moments follow from y's.
    """
    utterances = sizes.sum()
    weighted = torch.linalg.solve(model.covariances()[2], model.voices)
    gains, rotation = torch.linalg.eigh(symmetric(model.voices.T @ weighted))
    voices, uncertainty = model.voices @ rotation, 1 / (1 + sizes * gains)
    y = sums @ weighted @ rotation * uncertainty
    yy = (sizes * y).T @ y + (sizes * uncertainty).sum(0).diag()
    wy = sums.T @ y

    scaled = model.channels.T / model.residual
    x_covariance = torch.linalg.inv(identity(len(scaled), scaled) + scaled @ model.channels)
    gain = x_covariance @ scaled
    wx = (total - wy @ voices.T) @ gain.T
    yx = (wy.T - yy @ voices.T) @ gain.T
    xx = gain @ (wx - voices @ yx) + utterances * x_covariance

    cross = torch.cat([wy, wx], 1)
    moments = torch.cat([torch.cat([yy, yx], 1), torch.cat([yx.T, xx], 1)])
    loadings = torch.linalg.solve(symmetric(moments), cross.T).T
    residual = (total.diagonal() - (loadings * cross).sum(1)).maximum(1e-9 * total.diagonal()) / utterances
    return Factors(model.mean, loadings[:, : len(yy)], loadings[:, len(yy) :], residual)
