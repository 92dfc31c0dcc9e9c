"""Operations on padded batches: values [B, T, ...] of which the first `lengths` [B] frames are real.

Lengths stay on the device here, so nothing waits for it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from ivector_torch.core.memory import send, send_all


def real_frames(lengths: Tensor, frames: int) -> Tensor:
    """[B, T], true where a frame is not padding."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


def stacked(waveforms: Sequence[Tensor], like: Tensor, before: int, width: int) -> Tensor:
    """Waveforms as the rows of [B, width] on the device of `like`, each after `before` zeros and followed by zeros.

    16-bit audio stays as it is, and so travels at half the bytes. Anything else gets the precision of `like`.
    """
    dtype = torch.int16 if all(waveform.dtype == torch.int16 for waveform in waveforms) else like.dtype
    home = torch.device("cpu") if all(waveform.is_cpu for waveform in waveforms) else like.device
    gaps = [width - len(waveform) for waveform in waveforms]
    zeros, own = torch.zeros(max(before, *gaps), dtype=dtype, device=home), send_all(waveforms, home, dtype)
    parts = [zeros[:before], *(part for one, gap in zip(own, gaps, strict=True) for part in (one, zeros[:gap]))]
    return send(torch.cat(parts)[: len(own) * width].view(len(own), width), like.device)


def full_scale(waveform: Tensor) -> float:
    """The factor that brings a waveform's full scale to 1. It holds floats or 16-bit integers."""
    return 1.0 if waveform.is_floating_point() else 2**-15


def full_scales(waveforms: Sequence[Tensor], device: torch.device) -> Tensor:
    """[B, 1]: `full_scale` of each."""
    return send(torch.tensor([[full_scale(waveform)] for waveform in waveforms]), device)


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
        slope = current.narrow(1, window + 1, size) - current.narrow(1, window - 1, size)
        for lag in range(2, window + 1):
            slope.add_(current.narrow(1, window + lag, size) - current.narrow(1, window - lag, size), alpha=lag)
        current = slope.mul_(scale)
        parts.append(slope.narrow(1, reach, frames))
    return torch.cat(parts, 2)
