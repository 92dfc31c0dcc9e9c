"""VBx: variational Bayes in a hidden Markov model whose states are the speakers.

The method is that of Landini, Profant, Diez and Burget (2022), with spherical covariances: the vectors arrive in the
PLDA's diagonal form, and are scaled by its between-speaker variances already.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ivector_torch.core.memory import send
from ivector_torch.diarization.cells import Cells, pauses_before
from ivector_torch.diarization.settings import Settings

_STEPS = 16  # The recursion over time runs on all stretches of so many cells at once.
_TOLERANCE = 1e-4
_LEAST_LOG_LIKELIHOOD = -30.0  # Relative to the best speaker's. It keeps the products above zero.
_LEAST_SHARE = 1e-6


def resegment(cells: Cells, labels: Tensor, settings: Settings) -> Tensor:
    """Improve the cells' speakers [T], which count from 0. A speaker may be left without cells."""
    vectors, seconds = cells.vectors, cells.seconds[:, None]
    follows_pause = send(pauses_before(cells.starts, cells.ends) > settings.pause_seconds, vectors.device)
    stay = torch.where(follows_pause, settings.stay_over_pause, settings.stay_in_speech).to(vectors)
    posteriors = one_hot(labels).to(vectors)
    for _ in range(settings.iterations):
        # The Gaussian posterior of each voice: its mean [S, K], and the trace of its covariance [S].
        weights = posteriors * seconds
        spoken = weights.sum(0)
        voices = weights.T @ vectors / (spoken + settings.prior_seconds)[:, None]
        uncertainties = settings.noise_seconds / (spoken + settings.prior_seconds)
        # The expected log-likelihood of each cell under each voice, without the terms that all voices share.
        fits = vectors @ voices.T - (voices.square().sum(1) + uncertainties) / 2
        shares = (spoken / spoken.sum()).clamp_min(_LEAST_SHARE)
        posteriors = forward_backward(settings.evidence_per_second * seconds * fits, stay, shares)
    return posteriors.argmax(1)


def forward_backward(log_likelihoods: Tensor, stay: Tensor, shares: Tensor) -> Tensor:
    """The posteriors [T, S] of the speakers, from their log-likelihoods [T, S].

    Cell t keeps the speaker of the cell before it with probability stay[t], and otherwise draws one by `shares` [S].
    Such a chain is the same in both directions, so the backward pass is the forward pass of the reversed cells.
    """
    likelihoods = (log_likelihoods - log_likelihoods.amax(1, keepdim=True)).clamp_min(_LEAST_LOG_LIKELIHOOD).exp()
    both_ways = torch.cat([pad(stay[1:], (1, 0)), pad(stay[1:].flip(0), (1, 0))])
    forward, backward = _predictions(torch.cat([likelihoods, likelihoods.flip(0)]), both_ways, shares).chunk(2)
    joint = forward * likelihoods * (backward.flip(0) / shares)
    return joint / joint.sum(1, keepdim=True)


def _predictions(likelihoods: Tensor, stay: Tensor, shares: Tensor) -> Tensor:
    """P(speaker of cell t | the cells before t), [T, S].

    Each stretch starts from where the stretch before it ended in the last sweep. The chain soon forgets its past, so
    a few sweeps reach the result of the plain recursion, whatever the length.
    """
    count, padding = len(likelihoods), -len(likelihoods) % _STEPS
    likelihoods = pad(likelihoods, (0, 0, 0, padding), value=1).unflatten(0, (-1, _STEPS))
    stay = pad(stay, (0, padding)).view(-1, _STEPS, 1)
    steps = list(zip(likelihoods.unbind(1), stay.unbind(1), strict=True))
    entering = shares.expand(len(likelihoods), -1)
    for _ in range(len(likelihoods)):
        belief, predictions = entering, []
        for likelihood, stays in steps:
            predictions.append(torch.lerp(shares, belief, stays))
            belief = predictions[-1] * likelihood
            belief /= belief.sum(1, keepdim=True)
        before, entering = entering, torch.cat([shares[None], belief[:-1]])
        if (entering - before).abs().max() < _TOLERANCE:
            break
    return torch.stack(predictions, 1).flatten(0, 1)[:count]
