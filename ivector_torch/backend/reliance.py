"""Choosing `backend.reliance`: how far held-out speakers support a back end that departs from the cosine."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.fit import BackendOptions, fit_backend
from ivector_torch.backend.held_out import Fold
from ivector_torch.backend.labels import number_speakers
from ivector_torch.backend.near_cosine import NearCosine
from ivector_torch.core.linalg import fitting
from ivector_torch.evaluation import eer

RELIANCES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
# Held-out speakers share the source's channels, and so flatter a back end. A gain of less than this does not count.
_SAME_ERROR = 1.05


class Reliance(NamedTuple):
    value: float
    errors: dict[float, float]  # the held-out EER of each choice; empty if the speakers were too few


@fitting
def choose_reliance(
    embeddings: Sequence[Tensor], speakers: Tensor, folds: Sequence[Fold], options: BackendOptions
) -> Reliance:
    """The least one that is about as good as the best, for the summed scores of each embedder's vectors [N, R]."""
    if not folds:
        return Reliance(0.0, {})
    errors = dict.fromkeys(RELIANCES, 0.0)
    for fold in folds:
        scores = torch.stack([_held_out_scores(own.double(), speakers, fold, options) for own in embeddings]).sum(0)
        for reliance, own in zip(RELIANCES, scores.cpu(), strict=True):
            errors[reliance] += eer(own, fold.is_target) / len(folds)
    return Reliance(next(one for one in RELIANCES if errors[one] <= _SAME_ERROR * min(errors.values())), errors)


def _held_out_scores(vectors: Tensor, speakers: Tensor, fold: Fold, options: BackendOptions) -> Tensor:
    """[reliances, trials]."""
    training, tested = (vectors[fold.training], number_speakers(speakers[fold.training])), vectors[fold.tested]
    seen = NearCosine.of(*training)
    full = fit_backend(*training, dataclasses.replace(options, reliance=1.0))
    scorers = [*(seen.plda(reliance) for reliance in RELIANCES[:-1]), full]
    return torch.stack([scorer(tested, tested)[fold.enroll, fold.test] for scorer in scorers])
