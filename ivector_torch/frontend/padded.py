"""Operations on padded batches: values [B, T, ...] of which the first `lengths` [B] frames are real.

Lengths stay on the device here, so nothing waits for it.
"""

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d


def real_frames(lengths: Tensor, frames: int) -> Tensor:
    """[B, T], true where a frame is not padding."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


def widen(mask: Tensor, reach: int) -> Tensor:
    """[B, T], true within `reach` frames of where `mask` is."""
    return max_pool1d(mask.float(), 2 * reach + 1, 1, reach) > 0


def take_frames(values: Tensor, positions: Tensor) -> Tensor:
    """values[b, positions[b, t]], copying whole rows."""
    rows = positions + values.shape[1] * torch.arange(len(values), device=values.device)[:, None]
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, positions.shape)


def repeat_edges(values: Tensor, lengths: Tensor, reach: int) -> Tensor:
    """[B, T + 2 reach, ...], with each row's first and last real frames repeated outward."""
    positions = torch.arange(-reach, values.shape[1] + reach, device=values.device)
    return take_frames(values, positions.minimum(lengths[:, None] - 1).clamp_min(0))


def kept_first(keep: Tensor) -> Tensor:
    """Positions [B, T] that bring the kept frames to the front, in order."""
    kept_so_far = keep.cumsum(1)
    positions = torch.arange(keep.shape[1], device=keep.device).expand_as(keep)
    destinations = torch.where(keep, kept_so_far - 1, kept_so_far[:, -1:] + positions - kept_so_far)
    return torch.empty_like(destinations).scatter_(1, destinations, positions)


def add_deltas(values: Tensor, lengths: Tensor, orders: int, window: int) -> Tensor:
    """Append regression slopes over ±window frames, and slopes of those. The first and last frames repeat outward."""
    if not orders:
        return values
    frames, reach = values.shape[1], orders * window
    current, parts = repeat_edges(values, lengths, reach), [values]
    scale = 1 / (2 * sum(lag * lag for lag in range(1, window + 1)))
    for _ in range(orders):
        reach, size = reach - window, current.shape[1] - 2 * window
        slope = torch.zeros_like(current[:, :size])
        for lag in range(1, window + 1):
            slope.add_(current.narrow(1, window + lag, size) - current.narrow(1, window - lag, size), alpha=lag * scale)
        current = slope
        parts.append(slope.narrow(1, reach, frames))
    return torch.cat(parts, 2)
