"""i-vector speaker verification with unsupervised domain adaptation, as batched PyTorch kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ivector_torch.core.errors import InputError

if TYPE_CHECKING:
    from ivector_torch.core.frames import Frames
    from ivector_torch.core.memory import memory_budget
    from ivector_torch.core.precision import precision
    from ivector_torch.io.audio.clips import Clip
    from ivector_torch.model.speakers import Speakers
    from ivector_torch.model.system import IVectorSystem

__all__ = ["Clip", "Frames", "IVectorSystem", "InputError", "Speakers", "memory_budget", "precision"]

_HOMES = {
    "Clip": "io.audio.clips",
    "Speakers": "model.speakers",
    "Frames": "core.frames",
    "IVectorSystem": "model.system",
    "memory_budget": "core.memory",
    "precision": "core.precision",
}


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed: it is most of a short command's time."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
