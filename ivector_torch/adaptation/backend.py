"""Adapting a back end with unlabelled embeddings [N, R] of the new domain. Each function returns a new scorer.

Even with no shift, the mean of a few speakers lies far from the source's, and moving there costs accuracy. So the
distance is weighed against what so many speakers would show by chance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ivector_torch.backend import PLDA, SVM, Cosine, Projection, Scorer
from ivector_torch.backend.clustering import agglomerate
from ivector_torch.backend.fit import is_near_cosine
from ivector_torch.backend.projection import shrunk
from ivector_torch.backend.scorer import Scatter
from ivector_torch.core.linalg import diagonalize, fitting, seeded_permutation, symmetric

S = TypeVar("S", bound=PLDA | Cosine | SVM)

MAX_CLUSTERED = 5000  # clustering is quadratic, and covariances need no more
_FULL_CLUSTER = 5  # members from which a cluster's mean counts in full


def _covariance(rows: Tensor) -> Tensor:
    """About zero, and shrunk so that it can be inverted however few the rows."""
    return shrunk(rows.T @ rows / len(rows), len(rows), 1.0)


def _power(covariance: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values**exponent @ vectors.T


def _excess(covariance: Tensor, over: Tensor, margin: float = 1.0) -> Tensor:
    """The part of `covariance` beyond `margin` times `over`, direction by direction in the basis diagonal for both."""
    ratios, basis = diagonalize(covariance, over)
    back = over @ basis
    return symmetric(back * (ratios - margin).clamp_min(0) @ back.T)


@fitting
def coral(source: Tensor, new: Tensor) -> Tensor:
    """CORAL (Sun et al. 2016): the source embeddings with the new domain's mean and covariance, to train on."""
    source, new = source.double(), new.double()
    scale = source.std(0).clamp_min(1e-30)
    old, target = ((vectors - vectors.mean(0)) / scale for vectors in (source, new))
    return old @ _power(_covariance(old), -0.5) @ _power(_covariance(target), 0.5) * scale + new.mean(0)


@fitting
def center(scorer: S, new: Tensor, weight: float = 1.0) -> S:
    """Move the mean that precedes length normalisation toward the new domain's."""
    projection = scorer.projection
    mean = torch.lerp(projection.mean, new.to(projection.mean).mean(0), weight)
    return scorer.replace(projection=projection.replace(mean=mean))  # type: ignore[return-value]


@fitting
def whiten(scorer: S, new: Tensor) -> S:
    """Centre and whiten with the new domain's statistics. The symmetric root turns the axes as little as possible."""
    projection = center(scorer, new).projection
    rows = (new.to(projection.mean) - projection.mean) @ projection.matrix
    matrix = projection.matrix @ _power(_covariance(rows), -0.5)
    return scorer.replace(projection=projection.replace(matrix=matrix))  # type: ignore[return-value]


@fitting
def widen(plda: PLDA, new: Tensor, within: float = 0.75, between: float = 0.25, margin: float = 1.0) -> PLDA:
    """Kaldi's adaptation: share out the new domain's excess of total covariance."""
    rows = plda.projection(new) - plda.mean
    excess = _excess(rows.T @ rows / len(rows), plda.between + plda.within, margin)
    return plda.replace(within=plda.within + within * excess, between=plda.between + between * excess)


@fitting
def coral_plus(plda: PLDA, new: Tensor, weight: float = 0.5) -> PLDA:
    """CORAL+ (Lee et al. 2019): recolour the two covariances, and keep a share of the increases only."""
    total = plda.between + plda.within
    recolour = _power(_covariance(plda.projection(new) - plda.mean), 0.5) @ _power(total, -0.5)
    floor = 1e-6 * total  # the between-speaker covariance may be singular
    within, between = (c + weight * _excess(recolour @ c @ recolour.T, c + floor) for c in (plda.within, plda.between))
    return plda.replace(within=within, between=between)


def mean_ratios(pldas: Sequence[PLDA], vectors: Sequence[Tensor]) -> Tensor:
    """All pairs' log-likelihood ratios, averaged over the subsystems."""
    total = sum(plda.replace(scoring="llr")(own, own) for plda, own in zip(pldas, vectors, strict=True))
    return torch.as_tensor(total) / len(pldas)


def at_most_clusterable(vectors: Sequence[Tensor]) -> list[Tensor]:
    chosen = seeded_permutation(0, len(vectors[0]))[:MAX_CLUSTERED].sort().values
    return [own[chosen] for own in vectors]


@fitting
def interpolate(plda: PLDA, new: Tensor, clusters: Tensor, within: float, between: float) -> PLDA:
    """Mix in the covariances of clusters taken for speakers (Garcia-Romero et al. 2014)."""
    scatter = Scatter.of(plda.projection(new), clusters)
    if not scatter.freedom:
        return plda
    means, weights = scatter.means - plda.mean, scatter.sizes.clamp_max(_FULL_CLUSTER)
    return plda.replace(
        within=torch.lerp(plda.within, scatter.within / scatter.freedom, min(within, 0.99)),
        between=torch.lerp(plda.between, (weights * means).T @ means / weights.sum(), between),
    )


def interpolate_clusters(pldas: Sequence[PLDA], new: Sequence[Tensor], weight: float) -> list[PLDA]:
    """Cluster the new domain by all the PLDAs together, and mix `weight` of the clusters' covariances into each."""
    new = at_most_clusterable(new)
    clusters = agglomerate(mean_ratios(pldas, new))
    return [interpolate(plda, vectors, clusters, weight, weight) for plda, vectors in zip(pldas, new, strict=True)]


MIN_UTTERANCES, MIN_SPEAKERS = 50, 8.0
_CHANCE_MARGIN = 1.5  # a shift below this many times chance is ignored
_SOURCE_SPEAKERS = 100  # the source's own mean is taken to be as uncertain as that of this many speakers
_UNWHITENED_CHANCE = 2.0  # where a few directions hold most of the variance, chance often lies far above its mean
_STRETCH = 1.4  # new utterances have smaller i-vectors than those that trained T, and would merge too readily
_ROUNDS = 2  # of clustering, each with the last one's model


class _Steps(NamedTuple):
    """How far PLDA's covariances move at full weight."""

    excess_margin: float  # variance up to this many times the model's is no excess
    excess_share: float
    cluster_within: float
    cluster_between: float


WHITENED_STEPS = _Steps(3.0, 0.3, 0.4, 0.2)
_NEAR_COSINE = _Steps(10.0, 0.1, 0.15, 0.0)  # even the source's voices exceed a sphere in many directions


@dataclass(frozen=True)
class Shift:
    utterances: int
    speakers: float  # the effective number, as if all spoke equally often
    distance: float  # squared, from the source's mean to the new one, as a share of the source's variance
    chance: float  # the distance that so many speakers would show with no shift

    @property
    def enough(self) -> bool:
        """With fewer voices, a shift of the domain cannot be told from the voices themselves."""
        return self.utterances >= MIN_UTTERANCES and self.speakers >= MIN_SPEAKERS

    @property
    def weight(self) -> float:
        """How far to adapt, from 0 to 1."""
        return max(0.0, 1 - (_CHANCE_MARGIN * self.chance / max(self.distance, 1e-30)) ** 2) if self.enough else 0.0


def judge_for(scorer: Scorer, source: Tensor | None) -> PLDA | None:
    """A PLDA to measure a shift with: the scorer itself, or one with half the source's variance as speakers'."""
    if isinstance(scorer, PLDA) or source is None:
        return scorer if isinstance(scorer, PLDA) else None
    plain = scorer.projection.replace(fixed_length=False, radial_map=None)  # type: ignore[union-attr, operator]
    rows = plain(source) - plain(source).mean(0)
    half = shrunk(rows.T @ rows / len(rows), len(rows), 1.0) / 2
    return PLDA(plain, torch.zeros_like(rows[0]), half, half)


@fitting
def measure_shift(pldas: Sequence[PLDA], new: Sequence[Tensor]) -> Shift:
    """For each subsystem, its PLDA and its embeddings of the same new-domain utterances."""
    new = at_most_clusterable(new)
    count, distances, linear, directions = len(new[0]), [], [], []
    for plda, own in zip(pldas, new, strict=True):
        # Without length normalisation: it would blow one speaker's utterances up into a crowd.
        plain = plda.projection.replace(fixed_length=False, radial_map=None)
        rows, total = plain(own), plda.between + plda.within
        spread, mean = rows.var(0, correction=0).sum(), rows.mean(0)
        distances.append(float(mean.square().sum() / spread.clamp_min(total.trace() / 2)))
        # S speakers stand out in S − 1 directions from what one voice spans in a sample of this size.
        ratios, _ = diagonalize((rows - mean).T @ (rows - mean) / count, plda.within)
        directions.append(int((ratios > (1 + math.sqrt(len(mean) / count)) ** 2).sum()))
        centred = Projection(own.to(plain.mean).mean(0), _STRETCH * plain.matrix, reduction=plain.reduction)
        linear.append(PLDA(centred, torch.zeros_like(plda.mean), plda.between, plda.within))
    sizes = agglomerate(mean_ratios(linear, new)).bincount().double()
    speakers = count**2 / float(sizes.square().sum())
    if max(directions) < len(mean) / 2:  # clusters of a single voice are noise
        speakers = min(speakers, 1 + 2 * sum(directions) / len(directions))
    chance = (1 / speakers + 1 / count + 1 / _SOURCE_SPEAKERS) / 2  # about half of the variance is between speakers
    chance *= _UNWHITENED_CHANCE if all(map(is_near_cosine, pldas)) else 1
    return Shift(count, speakers, sum(distances) / len(distances), chance)


@fitting
def adapt_by_evidence(scorers: Sequence[Scorer], new: Sequence[Tensor], weight: float) -> list[Scorer]:
    """Centre; for PLDA also widen, cluster and interpolate. Every step is scaled by `weight`."""
    if not weight:
        return list(scorers)
    centred: list = [center(scorer, own, weight) for scorer, own in zip(scorers, new, strict=True)]  # type: ignore[type-var]
    if not all(isinstance(scorer, PLDA) for scorer in centred):
        return centred
    steps = _NEAR_COSINE if all(map(is_near_cosine, centred)) else WHITENED_STEPS
    new, share = at_most_clusterable(new), weight * steps.excess_share
    pairs = [(widen(plda, own, share, share, steps.excess_margin), own) for plda, own in zip(centred, new, strict=True)]
    adapted = [plda for plda, _ in pairs]
    for _ in range(_ROUNDS):
        clusters = agglomerate(mean_ratios(adapted, new))
        seen = weight * min(
            1.0, (len(clusters) - int(clusters.max()) - 1) / (2 * len(adapted[0].mean))
        )  # few residuals count less
        adapted = [
            interpolate(plda, own, clusters, seen * steps.cluster_within, seen * steps.cluster_between)
            for plda, own in pairs
        ]
    return list(adapted)
