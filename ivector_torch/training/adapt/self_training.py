"""Clusters of unlabelled recordings, taken for speakers: to adapt back ends, weigh views and calibrate with."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.adaptation.backend import WHITENED_STEPS, center, interpolate, widen
from ivector_torch.backend import PLDA, Scorer, fit_calibration
from ivector_torch.backend.calibration import voice_types
from ivector_torch.backend.clustering import agglomerate
from ivector_torch.core.linalg import seeded_permutation
from ivector_torch.model.combiners import FusedScores
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.scoring import marked_calibrated, pair_scores
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import scores_among

_MOST_RECORDINGS = 2500  # all their pairs are scored
_FOLDS = 3
_LEAST_CLUSTERS, _LEAST_MEMBERS = 8, 3  # to calibrate, so many clusters need so many recordings each,
_LEAST_RECURRING_SHARE = 0.5  # and together this share of all: among single recordings, clusters are chance likenesses

# These were chosen on the development trials of eight tasks.
_LEAST_CENTRING = 0.5
_ENOUGH_CLUSTERS = 20
_ROUNDS = 2


class Clustered(NamedTuple):
    embeddings: Embeddings
    speakers: Tensor  # [N], from 0

    def at(self, rows: Tensor) -> "Clustered":
        return Clustered(self.embeddings[rows], self.speakers[rows].unique(return_inverse=True)[1])

    @property
    def recurring(self) -> int:
        """How many clusters have several recordings."""
        return int((self.speakers.bincount() >= _LEAST_MEMBERS).sum())

    @property
    def variety(self) -> float:
        """From 0 to 1: how far so many voices can stand for a domain."""
        return min(1.0, self.recurring / _ENOUGH_CLUSTERS)

    @property
    def can_calibrate(self) -> bool:
        sizes = self.speakers.bincount()
        recurring_share = float(sizes[sizes >= _LEAST_MEMBERS].sum() / sizes.sum())
        return self.recurring >= _LEAST_CLUSTERS and recurring_share >= _LEAST_RECURRING_SHARE


def clusterable(new: Embeddings) -> Embeddings:
    return new[seeded_permutation(0, len(new))[:_MOST_RECORDINGS].sort().values]


def clustered_by(system: IVectorSystem, new: Embeddings) -> Clustered:
    """By the system's own scores, read as log-likelihood ratios."""
    return Clustered(new, agglomerate(pair_scores(system, new)))


def self_trained(system: IVectorSystem, new: Clustered, shift: float) -> IVectorSystem:
    """Each back end centred, widened by the `shift` (0 to 1), and mixed with the clusters' covariances."""
    voices = new.variety
    residuals = len(new.speakers) - int(new.speakers.max()) - 1

    def adapt(scorer: Scorer, vectors: Tensor) -> Scorer:
        scorer = _moved(scorer, vectors, shift, voices)
        if not isinstance(scorer, PLDA):
            return scorer
        share = voices * min(1.0, residuals / (3 * len(scorer.mean)))
        within, between = share * WHITENED_STEPS.cluster_within, share * WHITENED_STEPS.cluster_between
        return interpolate(scorer, vectors, new.speakers, within, between)

    return _with_each_scorer(system, new.embeddings.items, adapt)


def find_speakers(system: IVectorSystem, new: Embeddings, shift: float) -> Clustered:
    """For a system whose scores are near log-likelihood ratios. Each round clusters with what the last one learned."""
    found = clustered_by(_with_each_scorer(system, new.items, lambda scorer, own: _moved(scorer, own, shift, 1.0)), new)
    for _ in range(_ROUNDS - 1):
        found = clustered_by(self_trained(system, found, shift), new)
    return found


def _moved(scorer: Scorer, vectors: Tensor, shift: float, voices: float) -> Scorer:
    scorer = center(scorer, vectors, max(shift, _LEAST_CENTRING * voices))  # type: ignore[type-var]
    share, margin = shift * WHITENED_STEPS.excess_share, WHITENED_STEPS.excess_margin
    return widen(scorer, vectors, share, share, margin) if share and isinstance(scorer, PLDA) else scorer


def _with_each_scorer(
    system: IVectorSystem, items: Sequence[Tensor], change: Callable[[Scorer, Tensor], Scorer]
) -> IVectorSystem:
    parts = [
        part.replace(scorer=change(part.scorer, own), clean_scorer=part.clean_scorer and change(part.clean_scorer, own))
        for part, own in zip(system.subsystems, items, strict=True)
    ]
    return system.replace(subsystems=parts)


def held_out_pairs(
    new: Clustered, adapted_on: Callable[[Clustered], IVectorSystem]
) -> Iterator[tuple[IVectorSystem, Embeddings, tuple[Tensor, Tensor], Tensor]]:
    """For each third of the clusters: the system adapted on the others, its recordings, their pairs, and the answers.

    A back end rates the clusters that it was adapted on far too highly. Only voices of one type are paired.
    """
    folds = (new.speakers.bincount().argsort(descending=True, stable=True).argsort() % _FOLDS)[new.speakers]
    types = voice_types(torch.cat(new.embeddings.items, 1), new.speakers)
    for fold in range(_FOLDS):
        system = marked_calibrated(adapted_on(new.at((folds != fold).nonzero()[:, 0])), False)
        rows = (folds == fold).nonzero()[:, 0]
        enroll, test = (types[rows, None] == types[rows]).triu(1).nonzero().T
        is_same = new.speakers[rows[enroll]] == new.speakers[rows[test]]
        yield system, new.embeddings[rows], (enroll.to(system.device), test.to(system.device)), is_same


def calibration_without_labels(
    new: Clustered, adapted_on: Callable[[Clustered], IVectorSystem]
) -> tuple[float, float] | None:
    """The scale and offset that make a system's scores log-likelihood ratios. None if the clusters are too few."""
    if not new.can_calibrate:
        return None
    folds = [
        (system.score(system.enroll(held), held, pairs).cpu(), is_same)
        for system, held, pairs, is_same in held_out_pairs(new, adapted_on)
    ]
    scores, is_same = map(torch.cat, zip(*folds, strict=True))
    found = None if is_same.all() else fit_calibration(scores, is_same, 0.5)
    return (float(found.weights), float(found.offset)) if found and found.weights > 0 else None


# These were chosen on the development trials of eight tasks.
_LEAST_PAIRS = 200  # of each answer, in a band
_INVERSE_PENALTY = 500.0  # on the weights of standardised scores, against the mean loss
_SHARE = 0.7  # of the result. The rest stays the fusion's ratio, which knows the durations and channels


def familiar_with(system: IVectorSystem, new: Embeddings) -> IVectorSystem:
    """The system with its trained fusion alone, to which the new channels are not strange. A blend stays as it is."""
    for one in system.combiner.modules():
        if isinstance(one, FusedScores) and one.count == len(system.subsystems):
            traits = one.fusion.traits.familiar_with(torch.cat(new.items, 1), new.conditions)
            return system.replace(combiner=FusedScores(one.fusion.replace(traits=traits), one.count))
    return system


def with_view_weights(
    system: IVectorSystem, new: Clustered, adapted_on: Callable[[Clustered], IVectorSystem]
) -> FusedScores | None:
    """The system's fusion with weights for the domain. None if it has no single fusion, or the clusters are too few."""
    if not (isinstance(fused := system.combiner, FusedScores) and new.can_calibrate):
        return None
    folds = []
    for fold, held, pairs, is_same in held_out_pairs(new, adapted_on):
        scores, traits = scores_among(fold.subsystems, held.items, pairs), fused.prepare(held, None)
        folds.append(
            (fused.terms(scores, traits, traits, pairs).cpu(), fused.is_narrow(traits, traits, pairs).cpu(), is_same)
        )
    terms, is_narrow, is_same = map(torch.cat, zip(*folds, strict=True))
    share = _SHARE * new.variety
    rows = [_fit(terms[is_narrow == band], is_same[is_narrow == band], share) for band in (False, True)]
    return fused.replace(domain_weights=torch.stack(rows).to(fused.fusion.output))


def _fit(terms: Tensor, is_same: Tensor, share: float) -> Tensor:
    """A weight for each of the terms [pairs, V + 1], and an offset. The sum keeps the scale of the first, the ratio."""
    from sklearn.linear_model import LogisticRegression  # a slow import

    unchanged = torch.eye(terms.shape[1] + 1)[0]
    if min(int(is_same.sum()), int((~is_same).sum())) < _LEAST_PAIRS:
        return unchanged
    deviations, ratios = terms.std(0).clamp_min(1e-6), terms[:, 0]
    regression = LogisticRegression(C=_INVERSE_PENALTY / len(terms), class_weight="balanced", max_iter=1000)
    weights = (
        torch.tensor(regression.fit((terms / deviations).numpy(), is_same.numpy()).coef_[0]).to(terms) / deviations
    )
    sums = terms @ weights

    # The two answers' means stay where the ratios have them, so the calibration is still nearly right.
    low, high = (
        torch.stack([values[is_same == answer].mean() for values in (ratios, sums)]) for answer in (False, True)
    )
    scale = (high - low)[0] / (high - low)[1].clamp_min(1e-6)
    fitted = torch.cat([scale * weights, (low[0] - scale * low[1])[None]])
    return unchanged.lerp(fitted.float(), share) if scale > 0 else unchanged
