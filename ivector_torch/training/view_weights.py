"""Weighing a fused system's scores for one domain, with clusters of its recordings as speakers."""

from collections.abc import Callable

import torch
from torch import Tensor

from ivector_torch.systems.combiners import FusedScores
from ivector_torch.systems.embeddings import Embeddings
from ivector_torch.systems.subsystem import scores_among
from ivector_torch.systems.verifier import Verifier
from ivector_torch.training.pseudo_labels import Clustered, held_out_pairs

# These were chosen on the development trials of eight tasks.
_LEAST_PAIRS = 200  # of each answer, in a band
_INVERSE_PENALTY = 500.0  # on the weights of standardised scores, against the mean loss
_SHARE = 0.7  # of the result. The rest stays the fusion's ratio, which knows the durations and channels


def familiar_with(system: Verifier, new: Embeddings) -> Verifier:
    """The system with its trained fusion alone, to which the new channels are not strange. A blend stays as it is."""
    for one in system.combiner.modules():
        if isinstance(one, FusedScores) and one.count == len(system.subsystems):
            traits = one.fusion.traits.familiar_with(torch.cat(new.items, 1), new.conditions)
            return system.replace(combiner=FusedScores(one.fusion.replace(traits=traits), one.count))
    return system


def with_view_weights(
    system: Verifier, new: Clustered, adapted_on: Callable[[Clustered], Verifier]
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
