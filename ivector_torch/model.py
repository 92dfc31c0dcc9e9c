"""The base of every stored model."""

import functools
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


@functools.cache
def _building(process: int) -> threading.RLock:
    """Threads that need the same large tensor wait for one of them to build it. A forked child gets a new lock."""
    return threading.RLock()


class Model(nn.Module):
    """A module that is whole from construction: each constructor argument is kept under its own name.

    That rule lets `replace` and the model store rebuild any model. Tensors become buffers.
    """

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        self._derived: dict[str, Any] = {}
        for name, part in parts.items():
            if isinstance(part, Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def arguments(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in inspect.signature(type(self).__init__).parameters if name != "self"
        }

    def replace(self, **changes: Any) -> Self:
        """A new model with some parts changed. The others are shared."""
        return type(self)(**self.arguments() | changes)

    def derived(self, name: str, build: Callable[[], T]) -> T:
        """A function of the buffers, built on first use and again after `.to()` or `load_state_dict`."""
        if any(buffer.requires_grad for buffer in self.buffers()):
            return build()
        if name not in self._derived:
            gradients = torch.is_grad_enabled()
            # Not as inference tensors: a later call may want gradients through them.
            with _building(os.getpid()), torch.inference_mode(False), torch.set_grad_enabled(gradients):
                if name not in self._derived:
                    self._derived[name] = build()
        return self._derived[name]

    def forget_derived(self) -> None:
        """Free the derived tensors, which can be several times the size of the model."""
        self._derived = {}

    def fingerprint(self) -> str:
        """A digest of the tensors that is the same on every device, and in single or double precision."""

        def digest() -> str:
            state = hashlib.sha256()
            for tensor in self.buffers():
                state.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
            return state.hexdigest()[:16]

        return self.derived("fingerprint", digest)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.forget_derived()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forget_derived()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived": {}}
