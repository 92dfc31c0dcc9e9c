"""Statistics from frame posteriors of the user's own, such as a neural aligner's."""

import dataclasses

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, kernel
from ivector_torch.gmm.mixture import DiagonalGMM
from ivector_torch.gmm.statistics import Statistics
from ivector_torch.gmm.training import GMMAccumulator


@fitting
def gmm_from_posteriors(frames: Tensor, posteriors: Tensor, variance_floor: float = 0.001) -> DiagonalGMM:
    """Each class's weight, mean and variance, from frames [N, D] and posteriors [N, C]."""
    _check(frames, posteriors)
    classes, (variance, mean) = posteriors.shape[1], torch.var_mean(frames, 0)
    overall = DiagonalGMM(
        frames.new_full((classes,), 1 / classes), mean.repeat(classes, 1), variance.repeat(classes, 1)
    )
    accumulator = GMMAccumulator(overall)
    accumulator.moments += posteriors.to(frames).T @ overall.expand(frames)
    return accumulator.maximize(variance_floor * variance)


@kernel
def statistics_from_posteriors(gmm: DiagonalGMM, frames: Frames, posteriors: Tensor) -> Statistics:
    """Statistics about the means of `gmm`, from posteriors [frames, C] that are packed like the frames."""
    _check(frames.values, posteriors, len(gmm.means))
    return dataclasses.replace(gmm.statistics_given(frames, posteriors.to(gmm.means)), ubm=gmm.fingerprint())


def _check(frames: Tensor, posteriors: Tensor, classes: int | None = None) -> None:
    if posteriors.dim() != 2 or len(posteriors) != len(frames) or classes not in (None, posteriors.shape[1]):
        raise InputError(f"expected posteriors [{len(frames)}, {classes or 'C'}], not {list(posteriors.shape)}")
    if not (posteriors >= 0).all():
        raise InputError("posteriors must be probabilities: these hold negative or NaN values, as logits would")
