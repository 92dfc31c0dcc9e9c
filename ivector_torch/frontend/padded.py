"""Padded batches, whose values [B, T, ...] have `lengths` [B] real frames: deltas, windows and normalisation.

Lengths stay on the device here, so nothing waits for it.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, max_pool1d, pad

from ivector_torch.core.memory import block_size, send, send_all, spans

Normalization = Literal["mean", "sliding_mean", "warp", "mva", "heq"]

_ARMA_ORDER = 2  # of MVA's filter
_ARMA_TAPS = 48  # the impulse response is below 1e-12 by then


class PaddedFrames(NamedTuple):
    values: Tensor  # [B, T, D]
    lengths: Tensor  # [B]: how many frames of each row are real
    times: Tensor  # [B, T], in seconds

    @staticmethod
    def kept(values: Tensor, times: Tensor, keep: Tensor) -> "PaddedFrames":
        """Only the frames at which `keep` [B, T] holds. The times may be the same [T] for all rows."""
        order = kept_first(keep)
        return PaddedFrames(take_frames(values, order), keep.sum(1), times.expand_as(order).gather(1, order))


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
    zeros = torch.zeros(max(before, *gaps), dtype=dtype, device=home)
    rows = waveforms if home.type == "cpu" else send_all(waveforms, home, dtype)  # `cat` converts as it copies
    parts = [zeros[:before], *(part for row, gap in zip(rows, gaps, strict=True) for part in (row, zeros[:gap]))]
    return send(torch.cat(parts).to(dtype)[: len(rows) * width].view(len(rows), width), like.device)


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
    """values[b, positions[b, t]], of values [B, T, D], copying whole rows."""
    rows = positions.add(torch.arange(len(values), device=values.device)[:, None], alpha=values.shape[1])
    return embedding(rows, values.flatten(0, 1))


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


def normalized(values: Tensor, lengths: Tensor, step: Normalization, window: int) -> Tensor:
    if step in ("sliding_mean", "warp"):
        return (warp if step == "warp" else subtract_sliding_mean)(values, lengths, window)
    return {"mean": subtract_mean, "mva": mva, "heq": equalize_histogram}[step](values, lengths)


def utterance_mean(values: Tensor, lengths: Tensor) -> Tensor:
    """[B, 1, D]."""
    weights = real_frames(lengths, values.shape[1]).to(values.dtype) / lengths.clamp_min(1)[:, None]
    return weights[:, None] @ values


def subtract_mean(values: Tensor, lengths: Tensor) -> Tensor:
    return values - utterance_mean(values, lengths)


def _windows(lengths: Tensor, frames: int, window: int) -> tuple[Tensor, Tensor]:
    """Start [B, T] and size [B, 1] of each frame's centred window, moved to lie inside the utterance."""
    size = lengths.clamp(1, window)[:, None]
    start = (torch.arange(frames, device=lengths.device) - window // 2).minimum(lengths[:, None] - size)
    return start.clamp_min(0), size


def subtract_sliding_mean(values: Tensor, lengths: Tensor, window: int) -> Tensor:
    values = subtract_mean(values, lengths)  # keeps the running sums small
    start, size = _windows(lengths, values.shape[1], window)
    sums = pad(values, (0, 0, 1, 0)).cumsum(1)
    return values - (take_frames(sums, start + size) - take_frames(sums, start)) / size[..., None]


def _padding_last(values: Tensor, lengths: Tensor, padding: float) -> Tensor:
    """[B, D, T], with padding that ranks above every real value."""
    return values.detach().masked_fill(~real_frames(lengths, values.shape[1])[..., None], padding).mT.contiguous()


def warp(values: Tensor, lengths: Tensor, window: int) -> Tensor:
    """Feature warping: Φ⁻¹((r − ½) / W) for the rank r in a window of W frames. Ties share their mean rank."""
    batch, frames, dimension = values.shape
    window = min(window, frames)
    start, size = _windows(lengths, frames, window)
    series = _padding_last(values, lengths, torch.finfo(values.dtype).max).transpose(0, 1).reshape(dimension, -1)
    windows = series.unfold(1, window, 1)  # [D, B T, W]
    starts = (start + frames * torch.arange(batch, device=values.device)[:, None]).flatten()
    # Σ sign(x − neighbour) = 2r − W − 1, with ties counted as halves.
    balance = torch.empty_like(series)
    for block in spans(batch * frames, block_size(16 * window, values.device)):
        for row in range(dimension):
            neighbours = windows[row].index_select(0, starts[block])
            balance[row, block] = neighbours.sub_(series[row, block, None]).sign_().sum(1)
    balance = (window - size)[..., None] - balance.T.reshape(batch, frames, dimension)  # padding counted as greater
    return _gaussian_quantile((balance / size[..., None] + 1) / 2, lengths)


def equalize_histogram(values: Tensor, lengths: Tensor) -> Tensor:
    """HEQ: warping with the whole utterance as the window."""
    ordered, order = _padding_last(values, lengths, math.inf).sort(2)
    positions = torch.arange(values.shape[1], device=values.device)
    rises = ordered[..., 1:] != ordered[..., :-1]
    first = (pad(rises, (1, 0)) * positions).cummax(2).values  # of each run of equal values
    last = positions[-1] - (pad(rises.flip(2), (1, 0)) * positions).cummax(2).values.flip(2)
    quantiles = (first + last + 1).to(values.dtype) / (2 * lengths.clamp_min(1)[:, None, None])
    return _gaussian_quantile(torch.empty_like(ordered).scatter_(2, order, quantiles).mT, lengths)


def _gaussian_quantile(quantiles: Tensor, lengths: Tensor) -> Tensor:
    quantiles = quantiles.masked_fill(~real_frames(lengths, quantiles.shape[1])[..., None], 0.5)
    return math.sqrt(2) * torch.erfinv(2 * quantiles - 1)


def mva(values: Tensor, lengths: Tensor) -> Tensor:
    """Mean and variance normalisation, then y_t = (y_{t−2} + y_{t−1} + x_t + x_{t+1} + x_{t+2}) / 5.

    x and y are zero, their mean, outside the utterance. The recursion runs as its impulse response.
    """
    frames, terms = values.shape[1], 2 * _ARMA_ORDER + 1
    centred = subtract_mean(values, lengths) * real_frames(lengths, frames)[..., None]
    standard = centred * (utterance_mean(centred.square(), lengths) + 1e-12).rsqrt()
    ahead = pad(standard, (0, 0, 0, _ARMA_ORDER)).unfold(1, _ARMA_ORDER + 1, 1).sum(3) / terms
    response, smooth = [1.0], ahead.clone()
    for lag in range(1, min(_ARMA_TAPS, frames)):
        response.append(sum(response[-_ARMA_ORDER:]) / terms)
        smooth[:, lag:].add_(ahead[:, :-lag], alpha=response[-1])
    return smooth
