"""i-vector speaker verification with unsupervised domain adaptation, as batched PyTorch kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ivector_torch.errors import InputError

if TYPE_CHECKING:
    from ivector_torch.frames import Frames
    from ivector_torch.io.audio import Clip
    from ivector_torch.memory import memory_budget
    from ivector_torch.speakers import Speakers
    from ivector_torch.system import IVectorSystem

__all__ = ["Clip", "Frames", "IVectorSystem", "InputError", "Speakers", "memory_budget"]

_HOMES = {
    "Clip": "io.audio",
    "Speakers": "speakers",
    "Frames": "frames",
    "IVectorSystem": "system",
    "memory_budget": "memory",
}


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed: it is most of a short command's time."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
