"""Telling speech from noise by a running noise floor, in padded batches. Levels [B, T] are in decibels."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from ivector_torch.core.spans import round_up
from ivector_torch.frontend.padded import real_frames, repeat_edges, take_frames, widen

FLOOR_STEP = 25  # frames between updates of the noise floor
FLOOR_REACH = 10  # steps on each side: the floor is the minimum over about 5 s
DYNAMIC_RANGE_DB = 60.0  # anything further below the loudest frame is not speech
_SMOOTHING = 5  # frames
_LEAST_GAIN = 0.1  # of noise subtraction


def noise_floor(values: Tensor, lengths: Tensor) -> Tensor:
    """The running minimum of [B, T, bands]."""
    frames = values.shape[1]
    positions = torch.arange(round_up(frames, FLOOR_STEP), device=values.device)
    filled = take_frames(values, positions.minimum(lengths[:, None] - 1).clamp_min(0))  # the last frame repeats
    steps = filled.unflatten(1, (-1, FLOOR_STEP)).amin(2)
    floor = -max_pool1d(-steps.mT, 2 * FLOOR_REACH + 1, 1, FLOOR_REACH).mT
    return take_frames(floor, (positions[:frames] // FLOOR_STEP).expand(len(values), -1))


def subtract_noise(bands: Tensor, lengths: Tensor, strength: float) -> Tensor:
    """Spectral subtraction on powers [B, T, bands], as a gain that follows their moving average."""
    frames, extended = bands.shape[1], repeat_edges(bands, lengths, _SMOOTHING // 2)
    smooth = extended[:, :frames] + extended[:, 1 : 1 + frames]
    for lag in range(2, _SMOOTHING):
        smooth += extended[:, lag : lag + frames]
    share = (noise_floor(smooth, lengths) / smooth).clamp_max(1)
    return bands * torch.rsub(share, 1, alpha=strength).clamp_min(_LEAST_GAIN)


def detect_speech(levels: Tensor, lengths: Tensor, margin_db: float, hangover: int) -> Tensor:
    """Frames that stand `margin_db` above a running noise floor, and `hangover` frames around them.

    A recording with less contrast than twice the margin keeps the frames within the margin of its loudest.
    """
    real = real_frames(lengths, levels.shape[1])
    levels = levels.masked_fill(~real, -math.inf)
    loudest = levels.amax(1, keepdim=True)
    floor = noise_floor(levels[..., None], lengths)[..., 0]
    threshold = (floor + margin_db).minimum(loudest - margin_db).maximum(loudest - DYNAMIC_RANGE_DB)
    return widen(levels >= threshold, hangover) & real


def drop_quietest(levels: Tensor, keep: Tensor, share: float) -> Tensor:
    """Take the quietest `share` of each row's kept frames out of `keep`."""
    order = levels.masked_fill(~keep, math.inf).argsort(dim=1, stable=True)
    dropped = real_frames((keep.sum(1) * share).long(), levels.shape[1])
    return keep & ~torch.empty_like(keep).scatter_(1, order, dropped)
