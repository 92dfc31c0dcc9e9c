"""The band of a recording, measured from its samples, and the guard for bands that a model never saw.

The levels here were chosen on the development sets, and on their audiobooks through telephone codecs and resamplers.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softsign

from ivector_torch.core.linalg import fitting
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND

NARROW_HZ = 5000.0  # Speech whose band ends at or below this is narrow-band. Telephone speech measures 3750 to 4750.
_STEP_HZ = 250
_FRAMES_PER_SECOND = 62.5  # Frames of 16 ms have four bins to a step.
_MOST_FRAMES = 1000
_LEAST_FRAMES = 8
_EMPTY_DB = -55.0  # Above the band's edge, even the brightest frames have less than this share of their power,
_FAINT_DB, _CLIFF_DB = -28.0, 22.0  # or they have less than the first, after a fall of the second.
_CLIFF_START = 0.6  # The fall is measured from this share of the frequency.
_SEEN_SHARE = 0.1  # A model has seen a band if this share of its training audio was as narrow.
_TOLERANCE = 0.75  # A band may be this much narrower than what a model saw.
_WEAK_RATIO = 0.5


@fitting
def measure_band(samples: Tensor, rate: int, speech: Tensor | None = None) -> float:
    """The frequency in hertz at which the speech in `samples` ends, or half the rate if it fills the band.

    Wide-band speech has frames, mostly fricatives, with much of their power in the treble. Quantisation noise never
    has, and steady noise is subtracted. `speech` holds the detector's decision for every 10 ms.
    """
    size = round(rate / _FRAMES_PER_SECOND)
    count = len(samples) // size
    if count < _LEAST_FRAMES:
        return rate / 2
    positions = torch.arange(count, device=samples.device)
    if speech is not None and len(speech):
        spoken = speech.to(samples.device)[(positions * size * DECISIONS_PER_SECOND // rate).clamp_max(len(speech) - 1)]
        positions = positions[spoken] if int(spoken.sum()) >= _LEAST_FRAMES else positions
    frames = (
        samples[: count * size].reshape(count, size).index_select(0, positions[:: len(positions) // _MOST_FRAMES + 1])
    )
    frames, (low, high) = frames.float(), frames.aminmax()
    frames *= torch.hann_window(size, device=samples.device) / max(-float(low), float(high), 1e-30)
    parts = torch.view_as_real(torch.fft.rfft(frames)).flatten(1)[:, : size // 2 * 2]
    # [frames, steps]: the power above each multiple of _STEP_HZ. On so few values NumPy is several times faster.
    is_above = torch.arange(parts.shape[1], device=samples.device)[:, None] >= torch.arange(
        0, parts.shape[1], 8, device=samples.device
    )
    above = (parts.square() @ is_above.float()).cpu().numpy()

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


def is_unknown_band(bands: Tensor, least_known: float) -> Tensor:
    """Which recordings are too narrow for the model. A band that was not measured is NaN, and passes."""
    return bands <= least_known


def without_confidence(ratios: Tensor, unknown: Tensor) -> Tensor:
    """The log-likelihood ratios, with those where `unknown` holds squeezed to just below 0 and the others untouched.

    The squeezed ratios keep their order, and none is accepted at even odds.
    """
    return torch.where(unknown, _WEAK_RATIO / 2 * (softsign(ratios / 10) - 1), ratios)
