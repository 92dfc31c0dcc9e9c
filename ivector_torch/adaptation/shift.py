"""Adapting a back end only as far as the evidence supports.

Even with no shift, the mean of a few speakers lies far from the source's, and moving there costs accuracy. So the
distance is weighed against what so many speakers would show by chance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.adaptation.backend import at_most_clusterable, center, interpolate, mean_ratios, widen
from ivector_torch.backend import PLDA, Projection, Scorer
from ivector_torch.backend.clustering import agglomerate
from ivector_torch.backend.near_cosine import is_near_cosine
from ivector_torch.backend.projection import shrunk
from ivector_torch.core.linalg import diagonalize, fitting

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
