"""Adapting a back end with unlabelled embeddings [N, R] of the new domain. Each function returns a new scorer."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ivector_torch.adaptation.options import AdaptOptions
from ivector_torch.backend import PLDA, SVM, Cosine, Scorer
from ivector_torch.backend.clustering import agglomerate
from ivector_torch.backend.labels import Scatter
from ivector_torch.backend.projection import shrunk
from ivector_torch.core.errors import InputError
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


def adapt_backends(scorers: Sequence[Scorer], new: Sequence[Tensor], options: AdaptOptions) -> list[Scorer]:
    """The stages of `options` that change a trained back end, for each subsystem's scorer and embeddings."""
    adapted: list = list(scorers)
    if options.needs_plda and not all(isinstance(scorer, PLDA) for scorer in scorers):
        raise InputError("the adaptations kaldi, coral_plus and cluster need a PLDA back end")
    for wanted, stage in (
        (options.center, center),
        (options.whiten, whiten),
        (options.kaldi, widen),
        (options.coral_plus, coral_plus),
    ):
        if wanted:
            adapted = [stage(scorer, own) for scorer, own in zip(adapted, new, strict=True)]  # type: ignore[operator]
    if options.cluster:
        new, weight = at_most_clusterable(new), options.cluster_weight
        clusters = agglomerate(mean_ratios(adapted, new))
        adapted = [interpolate(plda, own, clusters, weight, weight) for plda, own in zip(adapted, new, strict=True)]
    return adapted
