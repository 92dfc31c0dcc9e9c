"""PLDA: scoring, and training of the two-covariance model and of the one with eigenvoices and eigenchannels."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ivector_torch.backend.projection import Projection, shrunk
from ivector_torch.backend.scorer import Scatter, Scorer, group_means
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import diagonalize, factorization_device, identity, kernel, symmetric
from ivector_torch.core.memory import send
from ivector_torch.core.model import Sizes, require, tensor


class PLDA(Scorer):
    """A projected embedding is mean + y + ε, with the speaker's y ~ N(0, between) and ε ~ N(0, within).

    The score is the log-likelihood ratio, or the cosine between the posterior means of the speaker factors.

    The rows of `enroll` and `probe` are in an eigenbasis that differs between processors, thread counts and devices.
    They serve only while this model keeps its derived tensors: store embeddings, never rows.
    """

    projection: Projection
    mean: Tensor = tensor("K", trainable=True)
    between: Tensor = tensor("K, K")
    within: Tensor = tensor("K, K")
    scoring: Literal["llr", "cosine"] = "llr"
    renormalize: bool = False  # Kaldi's second length normalisation, in the diagonal basis

    def _diagonal_form(self) -> tuple[Tensor, Tensor]:
        """The basis where within = I and between = diag(ψ), without directions that tell no speakers apart."""
        home = factorization_device(self.within)
        psi, basis = diagonalize(self.between.to(home, torch.float64), self.within.to(home, torch.float64))
        useful = (psi >= 1e-10 * psi[0]) | self.renormalize
        psi, basis = (send(part[..., useful], self.mean.device).to(self.mean.dtype) for part in (psi, basis))
        return psi, basis

    def _coordinates(self, projected: Tensor, groups: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Each group's mean in the diagonal basis, its size, and ψ."""
        psi, basis = self._derived("diagonal", self._diagonal_form)
        means, sizes = group_means((projected.to(self.mean) - self.mean) @ basis, groups)
        if self.renormalize:
            means = means * (means.square() / (psi + 1 / sizes)).mean(1, keepdim=True).rsqrt()
        return means, sizes, psi

    @kernel
    def diagonal_coordinates(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """Embeddings [N, R] in the basis where within = I and between = diag(ψ), and ψ."""
        coordinates, _, psi = self._coordinates(self.projection(items))
        return coordinates, psi

    def enroll(self, items: Tensor, groups: Tensor | None = None) -> Tensor:
        return self.enroll_projected(self.projection(items), groups)

    def probe(self, items: Tensor) -> Tensor:
        return self.probe_projected(self.projection(items))

    @kernel
    def enroll_projected(self, projected: Tensor, groups: Tensor | None = None) -> Tensor:
        means, sizes, psi = self._coordinates(projected, groups)
        uncertainty = psi / (1 + sizes * psi)
        voice = sizes * uncertainty * means
        if self.scoring == "cosine":
            return normalize(voice * psi.clamp_min(1e-30).rsqrt())
        # log N(t; voice, 1 + uncertainty) − log N(t; 0, 1 + ψ), as coefficients of [t, t², 1]
        variance = 1 + uncertainty
        constant = (psi.log1p() - variance.log() - voice.square() / variance).sum(1, keepdim=True) / 2
        return torch.cat([voice / variance, (1 / (1 + psi) - 1 / variance) / 2, constant], 1)

    @kernel
    def probe_projected(self, projected: Tensor) -> Tensor:
        if self.scoring == "cosine":
            return self.enroll_projected(projected)
        coordinates, *_ = self._coordinates(projected)
        return torch.cat([coordinates, coordinates.square(), torch.ones_like(coordinates[:, :1])], 1)

    @kernel
    def projected_from_probes(self, probes: Tensor) -> Tensor:
        """Projected embeddings [N, K] for which `probe_projected` gives these rows."""
        psi, basis = self._derived("diagonal", self._diagonal_form)
        if probes.shape[1] != (len(psi) if self.scoring == "cosine" else 2 * len(psi) + 1):
            raise InputError(f"rows of {probes.shape[1]} values are not of a PLDA with {len(psi)} speaker directions")
        coordinates = probes[:, : len(psi)].to(basis)
        if self.scoring == "cosine":  # the length is lost, and does not matter to a cosine
            coordinates = coordinates * ((1 + psi) * psi.rsqrt()).where(psi > 1e-10 * psi[0], 0)
        return self.mean + coordinates @ (self.within @ basis).T

    def _sizes(self) -> Sizes:
        return {"K": self.projection.size}

    def _check_stored(self) -> None:
        require(not torch.linalg.cholesky_ex(self.within.double()).info, "PLDA.within is not positive definite")


def log_likelihood(scatter: Scatter, mean: Tensor, between: Tensor, within: Tensor) -> float:
    """Of the training embeddings, per utterance."""
    psi, basis = diagonalize(between, within)
    variances = 1 + scatter.sizes * psi
    of_means = (scatter.sizes * ((scatter.means - mean) @ basis).square() / variances + variances.log()).sum()
    total = of_means + (basis * (scatter.within @ basis)).sum()
    return -float(total / scatter.utterances + within.logdet() + len(mean) * math.log(2 * math.pi)) / 2


def fit_two_covariance(
    scatter: Scatter, iterations: int, strength: float, observe: Callable[[float], None] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, between and within covariances by EM. `observe` gets the likelihood before each update.

    The within-speaker scatter is shrunk once, beforehand, so EM still has one objective that never falls.
    """
    freedom, speakers, sizes = scatter.freedom, len(scatter.means), scatter.sizes
    within = shrunk(scatter.within / freedom, freedom, strength)
    scatter = Scatter(scatter.means, sizes, within * freedom)
    mean = scatter.means.mean(0)
    centred = scatter.means - mean
    between = centred.T @ centred / speakers
    centred, sizes, shares = _condensed(centred, sizes)
    for _ in range(iterations):
        if observe:
            observe(log_likelihood(scatter, mean, between, within))
        psi, basis = diagonalize(between, within)
        back = within @ basis  # the inverse of basisᵀ
        coordinates = centred @ basis
        uncertainty = psi / (1 + sizes * psi)
        voices = sizes * uncertainty * coordinates
        errors = (coordinates - voices) * sizes.sqrt()
        between = symmetric(back @ (voices.T @ voices + (shares * uncertainty).sum(0).diag()) @ back.T) / speakers
        explained = back @ (errors.T @ errors + (shares * sizes * uncertainty).sum(0).diag()) @ back.T
        within = symmetric(scatter.within + explained) / (freedom + speakers)
    return mean, between, within


def _condensed(centred: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fewer rows that give the same EM: their values, their sizes, and how many speakers each stands for.

    Speakers of one size count only through the scatter of their means, which R rows can carry.
    """
    rank, (distinct, counts) = centred.shape[1], sizes.unique(return_counts=True)
    common = distinct[counts > 2 * rank]
    rare = ~torch.isin(sizes[:, 0], common)
    parts = [(centred[rare], sizes[rare], centred.new_ones(int(rare.sum()), 1))]
    for size in common:
        members = centred[sizes[:, 0] == size]
        root = torch.linalg.qr(members, mode="r").R
        parts.append((root, size.expand(rank, 1), centred.new_full((rank, 1), len(members) / rank)))
    values, sizes, shares = map(torch.cat, zip(*parts, strict=True))
    return values, sizes, shares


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
