"""Building a file's parts, checked and migrated, so that it gives a model that works or is refused.

The types, shapes and signs come from each class's declaration. A check raises ValueError with the cause, and the
store adds the file's name.
"""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from ivector_torch.backend import PLDA, EmbeddingNorm, ScoreNorm
from ivector_torch.core.errors import UnknownToThisRelease
from ivector_torch.core.model import Model, require, require_shapes
from ivector_torch.model.combiners import GENDERS, Combiner, GenderRouter, WeightedSum
from ivector_torch.model.domain import Domain, Reweighted
from ivector_torch.model.embedders import Embedder, PrecomputedEmbedder, Role
from ivector_torch.model.scoring import marked_calibrated
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem, for_bands

M = TypeVar("M", bound=Model)
_LARGEST = 1e15  # far beyond any trained value, and its square still fits single precision
# Before version 3, a system of five or seven i-vector views had these roles, in this order.
_EARLY_ROLES = [
    Role(has_clean_backend=True, scores_narrow_band=False, is_robust=False),
    Role(has_clean_backend=True, scores_narrow_band=False),
    Role(is_small=True, has_clean_backend=True, is_robust=False),
    Role(is_small=True, has_clean_backend=True, scores_narrow_band=False, is_robust=False),
    Role(has_clean_backend=True),
    Role(is_small=True, is_telephone=True, is_robust=False),
    Role(is_small=True, is_telephone=True, scores_wide_band=False),
]


@dataclass(frozen=True)
class Quantized:
    """The bundled model's form of a large tensor. It becomes codes × steps when it is loaded."""

    codes: Tensor  # integers
    steps: Tensor  # one for each row of the codes, or one for all

    def values(self) -> Tensor:
        codes, steps = self.codes, self.steps
        require(isinstance(codes, Tensor) and not codes.is_floating_point(), "the codes are not integers")
        require(isinstance(steps, Tensor) and steps.is_floating_point(), "the steps are not real numbers")
        require(steps.shape in ((), (*codes.shape[:-1], 1)), "the steps do not fit their codes")
        return checked_tensor("the product of codes and steps", codes * steps)


def checked_tensor(name: str, tensor: Tensor) -> Tensor:
    """The kernels do not run in half precision, so a model that was stored in it opens in single precision."""
    tensor = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
    allowed = (torch.int8, torch.int16) if name.endswith(".codes") else (torch.float32, torch.float64, torch.int64)
    require(
        tensor.dtype in ((torch.uint8,) if name.endswith(".onnx") else allowed), f"{name} is of type {tensor.dtype}"
    )
    if tensor.numel():
        low, high = tensor.aminmax()
        require(-_LARGEST < float(low) <= float(high) < _LARGEST, f"{name} holds NaN, infinite or huge values")
    return tensor


def checked_part(cls: Any, arguments: dict[str, Any]) -> Any:
    """A model or an option set, from arguments that have passed themselves. Option sets check their own values."""
    is_model = issubclass(cls, Model)
    if unknown := [name for name in arguments if name not in (cls._declared if is_model else cls.__dataclass_fields__)]:
        raise UnknownToThisRelease(f"the setting {cls.__name__}.{unknown[0]:.60}")
    if not is_model:
        return cls(**arguments)
    annotations = {name: kind for base in reversed(cls.__mro__) for name, kind in inspect.get_annotations(base).items()}
    for name, value in arguments.items():
        if not (_is_a(value, annotations[name]) or value is cls._declared[name].default):
            if isinstance(value, str) and typing.get_origin(annotations[name]) is Literal:
                raise UnknownToThisRelease(f"the choice {cls.__name__}.{name}={value!r:.60}")
            raise ValueError(f"{cls.__name__}.{name} cannot be {value!r:.60}")
    return checked_model(cls(**arguments))


def checked_model(model: M) -> M:
    for name, declared in model._declared.items():
        value, label = getattr(model, name), f"{type(model).__name__}.{name}"
        if isinstance(value, Tensor):
            require(value.numel() or declared.may_be_empty, f"{label} is empty")
            require(value.is_floating_point() != declared.integers, f"{label} is of type {value.dtype}")
        if declared.positive and value is not None:
            require(torch.as_tensor(value, dtype=torch.float64).min() > 1 / _LARGEST, f"{label} is not positive")
    # These convert between their parts.
    converts = isinstance(
        model, IVectorSystem | Subsystem | Embedder | WeightedSum | GenderRouter | Domain | Reweighted
    )
    precisions = {dtype for part in ([model] if converts else model.modules()) for dtype in _precisions_of(part)}
    require(len(precisions) < 2, f"the tensors of {type(model).__name__} differ in type")
    require_shapes(model, model._sizes())
    model._check_stored()
    return model


def _precisions_of(module: nn.Module) -> set[torch.dtype]:
    names = [name for name, declared in getattr(module, "_declared", {}).items() if not declared.any_precision]
    values = (getattr(module, name) for name in names)
    return {value.dtype for value in values if isinstance(value, Tensor) and value.is_floating_point()}


def _is_a(value: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_is_a(value, member) for member in typing.get_args(annotation))
    if origin is Sequence:
        return isinstance(value, list) and all(_is_a(item, *typing.get_args(annotation)) for item in value)
    if origin is Literal:
        return isinstance(value, str) and value in typing.get_args(annotation)
    if annotation in (int, float):
        return type(value) in (int, annotation) and abs(value) < _LARGEST
    return isinstance(value, origin or annotation)


def with_roles(system: IVectorSystem) -> IVectorSystem:
    """For versions 1 and 2. A blend of systems, as after matching a channel, has the roles of each in turn."""

    def restored(combiner: Combiner, views: Sequence[Subsystem]) -> list[Subsystem]:
        if nested := list(zip(getattr(combiner, "parts", ()), getattr(combiner, "ranges", ()), strict=True)):
            return [view for part, span in nested for view in restored(part, views[span])]
        count = sum(bool(view.embedder.extractor) for view in views)
        roles = iter(for_bands(_EARLY_ROLES[:count]) if count in (5, 7) else [Role()] * count)
        return [
            view.replace(embedder=view.embedder.replace(role=next(roles))) if view.embedder.extractor else view
            for view in views
        ]

    return system.replace(subsystems=restored(system.combiner, list(system.subsystems)))


def from_version_1(old: Any, info: dict[str, Any], build: Callable[[Any], Any]) -> IVectorSystem:
    """Version 1 is a list of subsystems. Their genders, scales and offsets now belong to the combiner."""
    views = [_view_from_version_1(node, build) for node in old]
    scales, offsets = ([float(node.get(key, usual)) for node in old] for key, usual in (("scale", 1), ("offset", 0)))
    combiner: Combiner = WeightedSum.of(scales, sum(offsets))
    if (genders := tuple(node.get("gender") for node in old)) == GENDERS:
        combiner = GenderRouter(
            [WeightedSum.of([scale], offset) for scale, offset in zip(scales, offsets, strict=True)]
        )
    elif any(genders) or not torch.tensor([*scales, *offsets]).isfinite().all():
        raise ValueError("its genders or its calibration are not those of a trained system")
    kept = {key: value for key, value in info.items() if key != "calibrated"}
    if isinstance(notes := kept.get("notes"), list):  # whether a system is calibrated is now worked out, and not noted
        kept["notes"] = [note for note in notes if "not calibrated" not in str(note)]
    return marked_calibrated(checked_model(IVectorSystem(views, combiner, info=kept)), bool(info.get("calibrated")))


def _view_from_version_1(old: Any, build: Callable[[Any], Any]) -> Subsystem:
    """It had one type of extractor for every kind of system, and none for embeddings."""
    if not isinstance(old, dict) or not isinstance(extractor := old["extractor"], dict | None):
        raise ValueError("it describes no system")
    scorer, norm = build(old["scorer"]), build(old.get("norm"))
    if extractor is None:
        require(hasattr(scorer, "projection"), "it has no extractor, and its back end reads no embeddings")
        embedder = PrecomputedEmbedder(len(scorer.projection.mean))
    else:
        node = {"frontend": extractor["frontend"], "ubm": extractor["ubm"]}
        node["type"] = "FrameExtractor" if extractor.get("keeps_frames") else "StatisticsExtractor"
        if extractor["subspace"] is not None:
            node |= {"type": "IVectorExtractor", "subspace": extractor["subspace"]}
        embedder = build(node)
    view = checked_part(Subsystem, {"embedder": embedder, "scorer": scorer, "norm": norm})
    if not (isinstance(scorer, PLDA) and isinstance(norm, ScoreNorm)):
        return view
    # A PLDA's cohort was stored as coordinates in an eigenbasis, but the basis was not. It is computed here on the CPU.
    # That gives the true embeddings only if this processor, LAPACK and thread count give training's eigenvectors.
    embeddings = scorer.projected_from_probes(norm.probes)
    return view.replace(norm=EmbeddingNorm(norm.options, embeddings, model_moments=norm.model_moments, projected=True))
