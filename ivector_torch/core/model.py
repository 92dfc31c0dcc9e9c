"""The base class of every model, and how models and options are identified."""

import dataclasses
import functools
import hashlib
import inspect
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


@functools.cache
def _building(process: int) -> threading.RLock:
    """Threads that need the same large tensor wait for one of them to build it. A forked child gets a new lock."""
    return threading.RLock()


class Model(nn.Module):
    """A module that is whole from construction: each constructor argument is kept under its own name.

    That rule lets `replace` and the model store rebuild any model. The tensors named in `trainable` become frozen
    parameters. The others are buffers: tables, counts, and the variances that a gradient step could make negative.
    """

    trainable: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        self._derived_values: dict[str, Any] = {}
        self._derived_from: list[tuple[int, int]] = []
        self._tensor_names: list[str] = []
        self.add_parts(**parts)

    def add_parts(self, **parts: Any) -> None:
        for name, part in parts.items():
            if not isinstance(part, Tensor):
                setattr(self, name, part)
                continue
            self._tensor_names.append(name)
            is_in_a_graph = part.requires_grad and not isinstance(part, nn.Parameter)  # a parameter would cut it
            if name in self.trainable and not is_in_a_graph:
                self.register_parameter(name, part if isinstance(part, nn.Parameter) else nn.Parameter(part, False))
            else:
                self.register_buffer(name, part)

    def _arguments(self) -> dict[str, Any]:
        names = [name for name in inspect.signature(type(self).__init__).parameters if name != "self"]
        return {name: getattr(self, "_calibrated_for" if name == "calibrated_for" else name) for name in names}

    def replace(self, **changes: Any) -> Self:
        """A new model with some parts changed. The others are shared."""
        return type(self)(**arguments_of(self) | changes)

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in tensors_of(self))

    def _derived(self, name: str, build: Callable[[], T]) -> T:
        """A function of the model's tensors, built on first use and again whenever one of them has changed."""
        if torch.compiler.is_compiling():
            return build()
        tensors = tensors_of(self)
        if any(tensor.requires_grad for tensor in tensors):
            self._derived_values = {}  # some optimisers change a weight without counting a new version of it
            return build()
        versions = [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
        if versions != self._derived_from or name not in self._derived_values:
            gradients = torch.is_grad_enabled()
            # Not as inference tensors: a later call may want gradients through them.
            with _building(os.getpid()), torch.inference_mode(False), torch.set_grad_enabled(gradients):
                if versions != self._derived_from:
                    self._derived_values, self._derived_from = {}, versions
                if name not in self._derived_values:
                    self._derived_values[name] = build()
        return self._derived_values[name]

    def forget_derived(self) -> None:
        """Free the derived tensors of this model and its parts, which can be several times the size of the model."""
        for part in self.modules():
            if isinstance(part, Model):
                part._derived_values = {}

    def fingerprint(self) -> str:
        """A digest of the tensors that is the same on every device, and in single or double precision.

        Stored subspaces and files of enrolled speakers hold these digests, so the way to compute them cannot change.
        """
        return self._derived("fingerprint", lambda: _digest_of(tensors_of(self)))

    @property
    def identity(self) -> str:
        """The same for models that compute the same: see `identity_of`."""
        return self._derived("identity", lambda: hashlib.sha256(ascii(identity_of(self)).encode()).hexdigest()[:16])

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._derived_values = {}
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._derived_values = {}
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived_values": {}}


def arguments_of(model: Model) -> dict[str, Any]:
    return model._arguments()


def tensors_of(model: Model) -> list[Tensor]:
    """Parameters and buffers, each once, in the order of the constructors' arguments."""
    tensors: dict[int, Tensor] = {}
    _gather_tensors(model, tensors)
    return list(tensors.values())


def joint_fingerprint(fingerprints: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16]


def _gather_tensors(module: nn.Module, found: dict[int, Tensor]) -> None:
    """This runs on every use of a derived tensor, and is several times faster than `parameters()` and `buffers()`."""
    own = {**module._parameters, **module._buffers}
    for name in module._tensor_names if isinstance(module, Model) else own:
        if (tensor := own.get(name)) is not None and name not in module._non_persistent_buffers_set:
            found[id(tensor)] = tensor
    for child in module._modules.values():
        if child is not None:
            _gather_tensors(child, found)


def _digest_of(tensors: Iterable[Tensor]) -> str:
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return state.hexdigest()[:16]


def identity_of(value: Any) -> Any:
    """Options and models as plain values: the options that differ from their defaults, and a digest of the tensors.

    A new option therefore leaves the identity of everything that does not use it as it was.
    """
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Model):
        settings = {name: part for name, part in arguments_of(value).items() if not isinstance(part, Tensor)}
        return [type(value).__name__, identity_of(settings), value.fingerprint()]
    if isinstance(value, list | tuple | nn.ModuleList):
        return [identity_of(part) for part in value]
    if isinstance(value, nn.Module):
        return type(value).__qualname__  # its tensors count toward the model that holds it
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        changed = {field.name: identity_of(found) for field, found in fields if found != field.default}
        return {name: found for name, found in changed.items() if found != {}}
    if isinstance(value, dict):
        return {name: identity_of(part) for name, part in value.items()}
    return value
