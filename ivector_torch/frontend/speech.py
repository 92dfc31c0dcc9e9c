"""Speech detection from frame energy. Levels are in decibels, as padded batches [B, T]."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from ivector_torch.frontend.padded import real_frames, widen

FLOOR_STEP = 25  # frames between updates of the noise floor
FLOOR_REACH = 10  # steps on each side: the floor is the minimum over about 5 s
DYNAMIC_RANGE_DB = 60.0  # anything further below the loudest frame is not speech


def detect_speech(levels: Tensor, lengths: Tensor, margin_db: float, hangover: int) -> Tensor:
    """Frames that stand `margin_db` above a running noise floor, and `hangover` frames around them.

    A recording with less contrast than twice the margin keeps the frames within the margin of its loudest.
    """
    real = real_frames(lengths, levels.shape[1])
    levels = levels.masked_fill(~real, -math.inf)
    loudest = levels.amax(1, keepdim=True)
    quiet = max_pool1d((-levels).masked_fill(~real, -math.inf), FLOOR_STEP, ceil_mode=True)
    floor = -max_pool1d(quiet, 2 * FLOOR_REACH + 1, 1, FLOOR_REACH)
    floor = floor.repeat_interleave(FLOOR_STEP, 1)[:, : levels.shape[1]]
    threshold = (floor + margin_db).minimum(loudest - margin_db).maximum(loudest - DYNAMIC_RANGE_DB)
    return widen(levels >= threshold, hangover) & real


def drop_quietest(levels: Tensor, keep: Tensor, share: float) -> Tensor:
    """Take the quietest `share` of each row's kept frames out of `keep`."""
    order = levels.masked_fill(~keep, math.inf).argsort(dim=1, stable=True)
    dropped = real_frames((keep.sum(1) * share).long(), levels.shape[1])
    return keep & ~torch.empty_like(keep).scatter_(1, order, dropped)
