"""The base class of every model, and how models and options are identified."""

import dataclasses
import functools
import hashlib
import inspect
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, ClassVar, Literal, Self, TypeVar, dataclass_transform, get_origin

import torch
from torch import Tensor, nn

from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import send
from ivector_torch.core.parallel import is_pool_worker

T = TypeVar("T")
Sizes = dict[str, int]  # of the named axes of tensors, such as {"C": 512}
_REQUIRED: Any = inspect.Parameter.empty


@dataclasses.dataclass(frozen=True)
class Argument:
    """What a model's class declares about one of its constructor's arguments, beside the type."""

    default: Any = _REQUIRED
    buffer: str | None = None  # of a digest
    axes: tuple[str, ...] | None = None
    trainable: bool = False
    positive: bool = False
    integers: bool = False
    may_be_empty: bool = False
    any_precision: bool = False  # the others of a model share one


def tensor(axes: str, *, default: Any = _REQUIRED, **qualities: bool) -> Any:
    """Declare a tensor with axes such as "C, D" or "2, K+1". Within a class, each name stands for one size.

    A `trainable` one becomes a frozen parameter. The others are buffers: tables, counts, and the variances that a
    gradient step could make negative. A stored one must be `positive`, or hold `integers`, if it says so.
    """
    return Argument(default, None, tuple(axes.replace(",", " ").split()), **qualities)


def setting(*, default: Any = _REQUIRED, positive: bool = False) -> Any:
    return Argument(default, positive=positive)


def digest(buffer: str, *, default: str = "") -> Any:
    """Declare a fingerprint. It is kept as bytes in a buffer of that name, so that it travels in the state dict."""
    return Argument(default, buffer=buffer)


def _read_digest(buffer: str, model: "Model") -> str:
    """The fingerprint that the model's weights, or its parent's, had when this was recorded. Empty if there is none."""
    return model._derived(buffer, lambda: bytes(getattr(model, buffer).tolist()).decode().strip())


def placement(init: Literal[False] = False) -> Any:
    """Declare an empty tensor that follows `.to()`, for a model that has no weights to show its device."""


@dataclass_transform(eq_default=False, field_specifiers=(tensor, setting, digest, placement))
class Model(nn.Module):
    """A module that is whole from construction. As in a dataclass, the class's annotations are its arguments.

    That one declaration gives the constructor, `replace`, the stored form, and the checks of a stored model.
    """

    _declared: ClassVar[dict[str, Argument]] = {}
    __signature__: ClassVar[inspect.Signature] = inspect.Signature()

    def __init_subclass__(cls) -> None:
        cls._declared = dict(cls._declared)
        for name, annotation in inspect.get_annotations(cls).items():
            value = vars(cls).get(name, _REQUIRED)
            if get_origin(annotation) is ClassVar:
                continue
            if isinstance(value, Argument) and value.buffer:
                setattr(cls, name, property(functools.partial(_read_digest, value.buffer), doc=_read_digest.__doc__))
            elif name in vars(cls):
                delattr(cls, name)  # it would hide the instance's tensor or module
            if name != "placement":
                cls._declared[name] = value if isinstance(value, Argument) else Argument(value)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        cls.__signature__ = inspect.Signature(
            [inspect.Parameter(name, kind, default=declared.default) for name, declared in cls._declared.items()]
        )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self._derived_values: dict[object, dict[str, Any]] = {}
        self._tensor_names: list[str] = []
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        digests = {}
        for name, value in bound.arguments.items():
            if buffer := self._declared[name].buffer:
                digests[buffer] = torch.tensor(list(value.encode().ljust(16)), dtype=torch.uint8)
            elif self._declared[name].axes is not None:
                self._add_tensor(name, value, self._declared[name].trainable)
            else:
                setattr(self, name, nn.ModuleList(value) if isinstance(value, list | tuple) else value)
        require_shapes(self)
        for name, encoded in digests.items():
            self._add_tensor(name, send(encoded, next(iter(tensors_of(self)), encoded).device))
        if any("placement" in inspect.get_annotations(cls) for cls in type(self).__mro__):
            self.register_buffer("placement", torch.empty(0), persistent=False)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Fill in what the arguments leave open, and refuse what cannot work."""

    def _check_stored(self) -> None:
        """Raise ValueError if a file's values break a rule that the declarations do not state."""

    def _sizes(self) -> Sizes:
        """The sizes of its tensors' axes that its other parts decide."""
        return {}

    def _add_tensor(self, name: str, value: Tensor | None, trainable: bool = False) -> None:
        if value is not None:
            self._tensor_names.append(name)
            value = value.contiguous()
            if trainable and (isinstance(value, nn.Parameter) or not value.requires_grad):  # or it would cut a graph
                self.register_parameter(name, value if isinstance(value, nn.Parameter) else nn.Parameter(value, False))
                return
        self.register_buffer(name, value)

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._declared}

    def replace(self, **changes: Any) -> Self:
        """A new model with some of the constructor's arguments changed. It shares the others."""
        return type(self)(**self._arguments() | changes)

    @property
    def requires_grad(self) -> bool:
        """Whether any weight asks for gradients."""
        return any(weight.requires_grad for weight in tensors_of(self))

    def _derived(self, name: str, build: Callable[[], T]) -> T:
        """A function of the model's tensors, built on first use and again whenever one of them has changed."""
        if torch.compiler.is_compiling():
            return build()
        tensors = tensors_of(self)
        if any(weight.requires_grad for weight in tensors):
            self._derived_values = {}  # some optimisers change a weight without counting a new version of it
            return build()
        versions = tuple((id(weight), 0 if weight.is_inference() else weight._version) for weight in tensors)
        values = self._derived_values.setdefault(versions, {})
        if name not in values:
            self._derived_values, gradients = {versions: values}, torch.is_grad_enabled()
            # The pool's workers wait for one of them to build a large tensor. No other thread may hold that lock: its
            # build may need the pool. The first result counts, and is no inference tensor, as gradients may pass it.
            in_turn = _workers_lock(os.getpid()) if is_pool_worker() else nullcontext()
            with in_turn, torch.inference_mode(False), torch.set_grad_enabled(gradients):
                if name not in values:
                    values.setdefault(name, build())
        return values[name]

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
        """A digest of the weights and the options, which is the same for models that compute the same."""
        return self._derived("identity", lambda: hashlib.sha256(ascii(identity_of(self)).encode()).hexdigest()[:16])

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._derived_values = {}
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._derived_values = {}
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived_values": {}}


@functools.cache
def _workers_lock(process: int) -> threading.RLock:
    """A forked child gets a new one."""
    return threading.RLock()


def require(condition: object, cause: str) -> None:
    if not condition:
        raise InputError(cause)


def require_shapes(model: Model, known: Sizes | None = None) -> None:
    """Each declared tensor has its axes. A name gets its size where it first stands, unless that is `known`."""
    sizes = dict(known or {})

    def fits(axis: str, size: int) -> bool:
        terms = [int(term) if term.isdigit() else sizes.get(term) for term in axis.split("+")]
        return size == (sizes.setdefault(axis, size) if None in terms else sum(filter(None, terms)))

    for name, declared in model._declared.items():
        if declared.axes is None or (value := getattr(model, name)) is None:
            continue
        if value.dim() != len(declared.axes) or not all(map(fits, declared.axes, value.shape)):
            expected = ", ".join(str(sizes.get(axis, axis)) for axis in declared.axes)
            raise InputError(f"{type(model).__name__}.{name} is {list(value.shape)}, not [{expected}]")


def tensors_of(model: Model) -> list[Tensor]:
    """Parameters and buffers, each once, in the order of the constructors' arguments."""
    tensors: dict[int, Tensor] = {}
    _gather_tensors(model, tensors)
    return list(tensors.values())


def joint_fingerprint(fingerprints: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16]


def _gather_tensors(module: nn.Module, tensors: dict[int, Tensor]) -> None:
    """This runs on every use of a derived tensor, and is several times faster than `parameters()` and `buffers()`."""
    registered = {**module._parameters, **module._buffers}
    for name in module._tensor_names if isinstance(module, Model) else registered:
        if (value := registered.get(name)) is not None and name not in module._non_persistent_buffers_set:
            tensors[id(value)] = value
    for child in module._modules.values():
        if child is not None:
            _gather_tensors(child, tensors)


def _digest_of(tensors: Iterable[Tensor]) -> str:
    state = hashlib.sha256()
    for value in tensors:
        state.update(value.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return state.hexdigest()[:16]


def identity_of(value: Any) -> Any:
    """Options and models as plain values: the options that differ from their defaults, and a digest of the tensors.

    A new option therefore leaves the identity of everything that does not use it as it was.
    """
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Model):
        settings = {name: part for name, part in value._arguments().items() if not isinstance(part, Tensor)}
        return [type(value).__name__, identity_of(settings), value.fingerprint()]
    if isinstance(value, list | tuple | nn.ModuleList):
        return [identity_of(part) for part in value]
    if isinstance(value, nn.Module):
        return type(value).__qualname__  # its tensors count toward the model that holds it
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        changed = {field.name: identity_of(member) for field, member in fields if member != field.default}
        return {name: member for name, member in changed.items() if member != {}}
    if isinstance(value, dict):
        return {name: identity_of(part) for name, part in value.items()}
    return value
