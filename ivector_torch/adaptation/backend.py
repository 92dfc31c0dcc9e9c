"""Adapting a back end with unlabelled embeddings [N, R] of the new domain. Each function returns a new scorer."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar, cast

import torch
from torch import Tensor

from ivector_torch.backend import PLDA, SVM, Cosine, Projection, Scorer
from ivector_torch.backend.clustering import Dendrogram
from ivector_torch.backend.fit import is_near_cosine
from ivector_torch.backend.projection import shrunk
from ivector_torch.backend.scorer import Scatter
from ivector_torch.core.linalg import diagonalize, fitting, identity, seeded_permutation, symmetric

S = TypeVar("S", bound=PLDA | Cosine | SVM)

_MOST_CLUSTERED = 5000  # clustering is quadratic, and covariances need no more
_FULL_CLUSTER = 5  # members from which a cluster's mean counts in full
_LEAST_UTTERANCES, _LEAST_SPEAKERS = 50, 8.0  # to tell a shift from the voices themselves
_CHANCE_MARGIN = 1.5  # a shift below this many times chance is ignored
_SOURCE_SPEAKERS = 100  # the source's own mean is taken to be as uncertain as that of this many speakers
_UNWHITENED_CHANCE = 2.0  # where a few directions hold most of the variance, chance often lies far above its mean
_EXCESS_SHARE, _EXCESS, _SPHERE_EXCESS = 0.3, 3.0, 6.0  # the voices alone exceed a sphere in many directions
_STRETCH = 1.4  # new utterances have smaller i-vectors than those that trained T, and would merge too readily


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


def _clusters(pldas: Sequence[PLDA], vectors: Sequence[Tensor]) -> Tensor:
    """Labels [N], by all pairs' log-likelihood ratios, averaged over the subsystems."""
    total = sum(plda.replace(scoring="llr")(rows, rows) for plda, rows in zip(pldas, vectors, strict=True))
    return Dendrogram(torch.as_tensor(total) / len(pldas)).cut()


def _at_most_clusterable(vectors: Sequence[Tensor]) -> list[Tensor]:
    chosen = seeded_permutation(0, len(vectors[0]))[:_MOST_CLUSTERED].sort().values
    return [rows[chosen] for rows in vectors]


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
    new = _at_most_clusterable(new)
    clusters = _clusters(pldas, new)
    return [interpolate(plda, vectors, clusters, weight, weight) for plda, vectors in zip(pldas, new, strict=True)]


def as_plda(scorer: Scorer, vectors: Tensor) -> PLDA:
    """A PLDA that gives ratios. A cosine becomes one with spherical covariances, which ranks trials as it does."""
    if isinstance(scorer, PLDA):
        return scorer if scorer.scoring == "llr" else scorer.replace(scoring="llr")
    projection = cast(Cosine, scorer).projection
    matrix = projection.matrix if projection.reduction is None else projection.matrix @ projection.reduction
    # The scale is lost with the length, and matters only to measuring a shift.
    scale = (vectors.to(matrix) @ matrix).var(0).mean().clamp_min(1e-30).rsqrt()
    half = identity(matrix.shape[1], matrix) / 2
    return PLDA(Projection(projection.mean, scale * matrix, fixed_length=True), torch.zeros_like(half[0]), half, half)


@fitting
def measure_shift(scorers: Sequence[Scorer], new: Sequence[Tensor]) -> float:
    """How far to follow the new domain's mean, from 0 to 1. Each view has a scorer, and vectors of the same utterances.

    Even with no shift, the mean of a few speakers lies far from the source's, and moving there costs accuracy. So the
    squared distance is weighed against what so many speakers would show by chance.
    """
    pldas, new = list(map(as_plda, scorers, new)), _at_most_clusterable(new)
    count, distances, linear, directions = len(new[0]), [], [], []
    for plda, vectors in zip(pldas, new, strict=True):
        # Without length normalisation: it would blow one speaker's utterances up into a crowd.
        plain = plda.projection.replace(fixed_length=False, radial_map=None)
        rows, total = plain(vectors), plda.between + plda.within
        spread, mean = rows.var(0, correction=0).sum(), rows.mean(0)
        distances.append(float(mean.square().sum() / spread.clamp_min(total.trace() / 2)))
        # S speakers stand out in S − 1 directions from what one voice spans in a sample of this size.
        ratios, _ = diagonalize((rows - mean).T @ (rows - mean) / count, plda.within)
        directions.append(int((ratios > (1 + math.sqrt(len(mean) / count)) ** 2).sum()))
        centred = Projection(vectors.to(plain.mean).mean(0), _STRETCH * plain.matrix, reduction=plain.reduction)
        linear.append(PLDA(centred, torch.zeros_like(plda.mean), plda.between, plda.within))
    sizes = _clusters(linear, new).bincount().double()
    speakers = count**2 / float(sizes.square().sum())  # as if all spoke equally often
    if max(directions) < len(mean) / 2:  # clusters of a single voice are noise
        speakers = min(speakers, 1 + 2 * fmean(directions))
    if count < _LEAST_UTTERANCES or speakers < _LEAST_SPEAKERS:
        return 0.0
    chance = (1 / speakers + 1 / count + 1 / _SOURCE_SPEAKERS) / 2  # about half of the variance is between speakers
    chance *= _UNWHITENED_CHANCE if all(map(is_near_cosine, pldas)) else 1
    return max(0.0, 1 - (_CHANCE_MARGIN * chance / max(fmean(distances), 1e-30)) ** 2)


def undo_shift(scorer: S, new: Tensor, weight: float) -> S:
    """Centre by `weight`. A PLDA also allows for the directions in which the new domain varies most."""
    scorer, share = center(scorer, new, weight), _EXCESS_SHARE * weight
    if not isinstance(scorer, PLDA):
        return scorer
    return cast(S, widen(scorer, new, share, share, _SPHERE_EXCESS if is_near_cosine(scorer) else _EXCESS))
