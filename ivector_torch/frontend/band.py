"""The band of a recording, measured from its samples, and the guard for bands that a model never saw.

The levels here were chosen on the development sets, and on their audiobooks through telephone codecs and resamplers.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softsign

from ivector_torch.core.frames import map_groups, similar_lengths
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size, send
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, on_host
from ivector_torch.frontend.padded import stacked
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.signals import frame_spectra, powers

NARROW_HZ = 5000.0  # Speech whose band ends at or below this is narrow-band. Telephone speech measures 3750 to 4750.
_STEP_HZ = 250
_FRAMES_PER_SECOND = 62.5  # Frames of 16 ms have four bins to a step.
_LEAST_FRAMES = 8
_EMPTY_DB = -55.0  # Above the band's edge, even the brightest frames have less than this share of their power,
_FAINT_DB, _CLIFF_DB = -28.0, 22.0  # or they have less than the first, after a fall of the second.
_CLIFF_START = 0.6  # The fall is measured from this share of the frequency.
_SEEN_SHARE = 0.1  # A model has seen a band if this share of its training audio was as narrow.
_TOLERANCE = 0.75  # A band may be this much narrower than what a model saw.
_WEAK_RATIO = 0.5


@fitting
def measure_bands(
    waveforms: Sequence[Tensor], rate: int, speech: Sequence[Tensor] | None, like: Tensor, most_frames: int = 1000
) -> Tensor:
    """The frequency in hertz at which the speech of each waveform ends, or half the rate if it fills the band.

    Wide-band speech has frames, mostly fricatives, with much of their power in the treble. Quantisation noise never
    has, and steady noise is subtracted. `speech` holds the detector's decision for every 10 ms. The spectra are
    computed on the device of `like`, and the result is on the CPU.
    """
    size, decisions = round(rate / _FRAMES_PER_SECOND), None if speech is None else on_host(speech)
    counts = [len(waveform) // size for waveform in waveforms]

    def of_group(group: list[int]) -> list[float]:
        if (longest := counts[group[0]] + 1) <= _LEAST_FRAMES:
            return [rate / 2] * len(group)
        spoken = (_spoken_frames(counts[i], size, rate, decisions[i] if decisions else None) for i in group)
        chosen = [positions[:: len(positions) // most_frames + 1] for positions in spoken]
        rows = torch.from_numpy(np.concatenate([row * longest + positions for row, positions in enumerate(chosen)]))
        frames = stacked([waveforms[i] for i in group], like, 0, longest * size).view(-1, size)
        above = _power_above(frames.index_select(0, send(rows, like.device)).float())
        by_waveform = np.split(above, np.cumsum([len(positions) for positions in chosen])[:-1])
        return [_edge(power, rate) if len(power) >= _LEAST_FRAMES else rate / 2 for power in by_waveform]

    groups = similar_lengths(counts, block_size(8 * size, like.device))
    return torch.tensor(map_groups(of_group, groups, like.device), dtype=torch.float32, device="cpu")


def _spoken_frames(count: int, size: int, rate: int, speech: Tensor | None) -> np.ndarray:
    """The positions of the frames with speech, or of all if those are too few."""
    positions = np.arange(count)
    if speech is not None and len(speech):
        spoken = speech.numpy()[np.minimum(positions * size * DECISIONS_PER_SECOND // rate, len(speech) - 1)]
        positions = positions[spoken] if spoken.sum() >= _LEAST_FRAMES else positions
    return positions


def _power_above(frames: Tensor) -> np.ndarray:
    """[frames, steps]: the power above each multiple of _STEP_HZ. On so few values NumPy is several times faster."""
    size, peaks = frames.shape[1], frames.abs().amax(1, keepdim=True).clamp_min(1e-30)  # so that no square overflows
    power = powers(frame_spectra(frames.div_(peaks).mul_(torch.hann_window(size, device=frames.device))))
    bins = torch.arange(size // 2, device=frames.device)
    above = matmul(power[:, : size // 2], (bins[:, None] >= bins[::4]).float())
    return (above.double() * peaks.double().square()).cpu().numpy()


def _edge(above: np.ndarray, rate: int) -> float:
    above = (above / max(above[:, 0].max(), 1e-300)).astype(np.float32)
    # Loud noise is only turned down, since a band that is full of noise is not an empty one.
    varying = np.maximum(above - 2.5 * _quantile(above, 0.2), 0.03 * above)
    total = above[:, 1:2]
    with np.errstate(all="ignore"):  # silence gives NaN, which is no edge
        levels = 10 * np.log10(_quantile(varying / (total + 0.03 * total.mean()), 0.97))
        fall = levels[(np.arange(len(levels)) * _CLIFF_START).astype(int)] - levels
    beyond = np.flatnonzero((levels < _EMPTY_DB) | (levels < _FAINT_DB) & (fall > _CLIFF_DB))
    return float(beyond[0] * _STEP_HZ) if len(beyond) else rate / 2


def _quantile(values: np.ndarray, share: float) -> np.ndarray:
    """Of each column. `np.quantile` gives the same, but is slower."""
    ordered, (below, rest) = np.sort(values.T), divmod(share * (len(values) - 1), 1)
    return (1 - rest) * ordered[:, int(below)] + rest * ordered[:, int(below) + 1]


def least_known_band(bands: Tensor) -> float:
    """The narrowest band that a model can vouch for, from the bands [N] of the audio that trained or calibrated it.

    For a model with no such record, pass the upper edge of its widest front end as the only band.
    """
    seen = float(bands.float().kthvalue(1 + int(_SEEN_SHARE * len(bands))).values)
    return min(_TOLERANCE * seen, NARROW_HZ)


def without_confidence(ratios: Tensor, unknown: Tensor) -> Tensor:
    """The log-likelihood ratios, with those where `unknown` holds squeezed to just below 0 and the others untouched.

    The squeezed ratios keep their order, and none is accepted at even odds.
    """
    return torch.where(unknown, _WEAK_RATIO / 2 * (softsign(ratios / 10) - 1), ratios)
