"""Affine maps from scores to log-likelihood ratios, by prior-weighted logistic regression."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import fitting, identity
from ivector_torch.core.model import Model

_NEWTON_STEPS = 50
_MANY_TRIALS = 100_000  # Fewer are fitted on the host: each step waits for a GPU, and would give it next to no work.


class Calibration(Model):
    """scores [..., systems] ↦ scores @ weights + offset. With several systems, this is fusion."""

    weights: Tensor
    offset: Tensor

    def __init__(self, weights: Tensor, offset: Tensor) -> None:
        super().__init__(weights=weights, offset=offset)

    def forward(self, scores: Tensor) -> Tensor:
        return (scores.to(self.weights) * self.weights).sum(-1) + self.offset


@fitting
def fit_calibration(scores: Tensor, is_target: Tensor, prior: float = 0.1) -> Calibration:
    """Fit to scores [N] or [N, systems]. `prior` chooses the operating point at which the fit is best.

    Labels count as 1/(n + 2) uncertain, which keeps the map finite when a few trials are perfectly separated.
    """
    device, home = scores.device, torch.device("cpu") if len(scores) < _MANY_TRIALS else scores.device
    scores, is_target = scores.to(home, torch.float64).reshape(len(scores), -1), is_target.to(home, torch.bool)
    targets, nontargets = int(is_target.sum()), int((~is_target).sum())
    if not (targets and nontargets and 0 < prior < 1 and scores.isfinite().all()):
        raise InputError(
            f"calibration needs finite scores, a prior between 0 and 1, and both kinds of trial: "
            f"there are {targets} targets and {nontargets} non-targets"
        )
    deviation, mean = torch.std_mean(scores, 0)
    deviation = deviation.where(deviation > 0, 1.0)
    features = pad((scores - mean) / deviation, (0, 1), value=1)
    on_target = prior * torch.where(is_target, (targets + 1) / targets, 1 / nontargets).to(scores) / (targets + 2)
    on_other = (
        (1 - prior) * torch.where(is_target, 1 / targets, (nontargets + 1) / nontargets).to(scores) / (nontargets + 2)
    )
    log_odds = math.log(prior / (1 - prior))

    def loss(parameters: Tensor) -> Tensor:
        logits = features @ parameters + log_odds
        return (on_target + on_other) @ softplus(logits) - on_target @ logits

    parameters = features.new_zeros(features.shape[1])
    current = loss(parameters)
    for _ in range(_NEWTON_STEPS):
        posteriors = (features @ parameters + log_odds).sigmoid()
        weighted = (on_target + on_other) * posteriors
        curvature = (features.T * (weighted * (1 - posteriors))) @ features + 1e-10 * identity(
            len(parameters), features
        )
        step = torch.linalg.solve(curvature, (weighted - on_target) @ features)
        while (lower := loss(parameters - step)) > current and step.abs().max() > 1e-9:
            step = step / 2
        parameters, current = parameters - step, lower
        if step.abs().max() < 1e-5:
            break
    weights = parameters[:-1] / deviation
    return Calibration(weights, parameters[-1] - weights @ mean).to(device)
