"""The front ends of the default system. Each covers another aspect of the voice, so their fusion beats any one."""

import dataclasses
from typing import Any

from ivector_torch.frontend.options import FrontendOptions

# Without mean normalisation a view also keeps the long-term spectrum, which is the voice and the microphone together.
# The two views that have it keep the system working when the microphone changes.
_PLAIN: dict[str, Any] = {"normalize": (), "denoise": 1.0}
_VIEWS: list[dict[str, Any]] = [
    _PLAIN | {"mel_bands": 64, "cepstra": 40, "deltas": 1},  # fine detail
    {"scale": "linear", "mel_bands": 36, "cepstra": 28, "frame_ms": 16},  # the upper formants, in short frames
    _PLAIN | {"high_hz": 1500, "mel_bands": 40, "cepstra": 30, "deltas": 1, "frame_ms": 50},  # the pitch
    _PLAIN | {"scale": "linear", "low_hz": 2000, "cepstra": 20, "denoise": 2.0},  # the treble
    {"frame_ms": 20, "delta_window": 3},  # the classic front end
]


def views(base: FrontendOptions) -> list[FrontendOptions]:
    return [dataclasses.replace(base, **changes) for changes in _VIEWS]
