"""Models on disk: tensors in model.safetensors, and in model.json how they fit together.

A node of the JSON names one of `TYPES` and gives its constructor's arguments, so loading runs no code from the file.
Of a user's own module only the state is stored, and the user passes the module in again.
What a file gives is checked against each class's declaration, so that the model works or is refused.
The names and arguments are the format: changing one needs a new FORMAT_VERSION and a migration.
"""

import contextlib
import copy
import dataclasses
import inspect
import json
import os
import types
import typing
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic
import safetensors
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from ivector_torch.backend import ceiling, fusion, norm, plda, projection, svm
from ivector_torch.core.errors import InputError, warn
from ivector_torch.core.model import Model, require, require_shapes
from ivector_torch.core.parallel import protect_forked_children
from ivector_torch.frontend import detector, frontend, kaldi
from ivector_torch.gmm import DiagonalGMM, PrunedGMM, ShortlistGMM
from ivector_torch.io import atomic
from ivector_torch.model import baselines, domain, embedders, network, scoring, views
from ivector_torch.model.embedders import Embedder, PrecomputedEmbedder, Role
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import GENDERS, Combiner, GenderRouter, Subsystem, WeightedSum, for_bands
from ivector_torch.tv import Subspace

M = TypeVar("M", bound=Model)
FORMAT, FORMAT_VERSION = "ivector_torch model", 3
MAX_DESCRIPTION_BYTES = 2**24
DESCRIPTION, TENSOR_FILES = atomic.MODEL_DESCRIPTION, atomic.MODEL_TENSOR_FILES
NAME = "bundled"  # of the model that comes with the package
FOLDER = Path(__file__).parents[1] / NAME
NEEDS_NEWER = "needs a newer release, since it has {}. Upgrade ivector_torch"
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


@dataclasses.dataclass(frozen=True)
class Quantized:
    """The bundled model's form of a large tensor. It becomes codes × steps when it is loaded."""

    codes: Tensor  # integers
    steps: Tensor  # one for each row of the codes, or one for all

    def values(self) -> Tensor:
        codes, steps = self.codes, self.steps
        require(isinstance(codes, Tensor) and not codes.is_floating_point(), "the codes are not integers")
        require(isinstance(steps, Tensor) and steps.is_floating_point(), "the steps are not real numbers")
        require(steps.shape in ((), (*codes.shape[:-1], 1)), "the steps do not fit their codes")
        return _checked_tensor("the product of codes and steps", codes * steps)


class _Mismatch(Exception):
    """The file is whole, but it is not for this release, or not for the modules that the user passed."""


TYPES: dict[str, Any] = {"Verifier": IVectorSystem} | {
    cls.__name__: cls
    for cls in (
        *(Subsystem, Quantized, detector.EnergyDetector, detector.SileroDetector),
        *(WeightedSum, GenderRouter, views.FusedScores, fusion.Fusion, fusion.ChannelTraits),
        *(embedders.IVectorExtractor, embedders.StatisticsExtractor, embedders.FrameExtractor, Role),
        *(embedders.ModuleEmbedder, PrecomputedEmbedder, DiagonalGMM, PrunedGMM, ShortlistGMM, Subspace),
        *(frontend.Frontend, frontend.FrontendOptions, frontend.ModuleFrontend),
        *(network.Network, network.FilterBank),
        *(kaldi.KaldiFrontend, kaldi.KaldiFrontendOptions, kaldi.KaldiMfccOptions, kaldi.KaldiVadOptions),
        *(projection.Projection, projection.Cosine, plda.PLDA, svm.SVM, ceiling.Ceiling, ceiling.VoiceSpace),
        *(norm.ScoreNorm, norm.EmbeddingNorm, norm.NormOptions),
        *(domain.Domain, domain.Region, domain.Reweighted, domain.Voices),
        *(baselines.GMMUBM, baselines.SupervectorSVM, baselines.JFA),
    )
}
_TYPE_NAMES = {cls: name for name, cls in TYPES.items()}


def model_folder(model: str | os.PathLike[str] | None) -> Path:
    """None and the text `bundled` mean the bundled model. A `Path` always means the folder that it names."""
    if model == NAME and Path(NAME, DESCRIPTION).exists():
        warn(f"{NAME} names the package's model; for the folder of that name, give ./{NAME}")
    return FOLDER if model is None or model == NAME else Path(model).expanduser()


def take_apart(root: Any) -> tuple[Any, dict[str, Tensor]]:
    """A model, or a list of them, as JSON and as tensors on the CPU."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}  # a tensor that two parts share is stored once
    modules: dict[int, Any] = {}  # the nodes of the user's own, in order of appearance

    def describe(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            if names.setdefault(id(value), name) == name:
                tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": names[id(value)]}
        if isinstance(value, list | tuple | nn.ModuleList):
            return [describe(item, f"{name}.{index}") for index, item in enumerate(value)]
        if isinstance(value, nn.Module) and not isinstance(value, Model):
            if id(value) not in modules:
                state = {key: describe(item, f"{name}.{key}") for key, item in value.state_dict(keep_vars=True).items()}
                modules[id(value)] = {"user_module": len(modules), "name": type(value).__name__, "state": state}
            return modules[id(value)]
        if isinstance(value, Model) or dataclasses.is_dataclass(value):
            if type(value) not in _TYPE_NAMES:
                raise InputError(f"{name}: a {type(value).__name__} cannot be stored; only the package's own can")
            arguments = value._arguments() if isinstance(value, Model) else vars(value)
            arguments = {key: part for key, part in arguments.items() if key != "info"}  # it stands outside the tree
            return {"type": _TYPE_NAMES[type(value)]} | {k: describe(v, f"{name}.{k}") for k, v in arguments.items()}
        return value

    return describe(root, "model"), tensors


def put_together(
    node: Any, tensors: dict[str, Tensor], checked: bool = False, modules: Sequence[nn.Module] = ()
) -> Any:
    """The reverse of `take_apart`. What comes from a user's file must be `checked`."""
    if isinstance(node, list):
        return [put_together(item, tensors, checked, modules) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        if checked:
            tensors[node["tensor"]] = _checked_tensor(node["tensor"], tensors[node["tensor"]])
        return tensors[node["tensor"]]
    if "user_module" in node:
        return _with_stored_state(node, tensors, modules)
    if (cls := TYPES.get(node["type"])) is None:
        raise _Mismatch(NEEDS_NEWER.format(f"the type {node['type']!r:.60}"))
    arguments = {key: put_together(value, tensors, checked, modules) for key, value in node.items() if key != "type"}
    part = _checked_part(cls, arguments) if checked else cls(**arguments)
    for key, parameter in part.named_parameters(recurse=False) if isinstance(part, Model) else ():
        if "tensor" in node[key]:  # the next part that names it shares this parameter
            tensors[node[key]["tensor"]] = parameter
    return part.values() if isinstance(part, Quantized) else part


def _with_stored_state(node: dict[str, Any], tensors: dict[str, Tensor], modules: Sequence[nn.Module]) -> nn.Module:
    name = f"{node['name']!s:.60}"
    if node["user_module"] not in range(len(modules)):
        raise _Mismatch(
            f"was fitted with your own module {name}. Load it in Python and pass one in, as you did to fit: "
            "IVectorSystem.load(folder, embedder=module), or frontend=module"
        )
    module = modules[node["user_module"]]
    state = {key: put_together(item, tensors) for key, item in dict(node["state"]).items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise _Mismatch(f"its weights are those of a {name}, and do not fit the module: {error}") from None
    return module


def _checked_tensor(name: str, tensor: Tensor) -> Tensor:
    """The kernels do not run in half precision, so a model that was stored in it opens in single precision."""
    tensor = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
    special = {"codes": (torch.int8, torch.int16), "onnx": (torch.uint8,)}
    allowed = special.get(name.rpartition(".")[2], (torch.float32, torch.float64, torch.int64))
    require(tensor.dtype in allowed, f"{name} is of type {tensor.dtype}")
    if tensor.numel():
        low, high = tensor.aminmax()
        require(-_LARGEST < float(low) <= float(high) < _LARGEST, f"{name} holds NaN, infinite or huge values")
    return tensor


def _checked_part(cls: Any, arguments: dict[str, Any]) -> Any:
    """A model or an option set, from arguments that have passed themselves. Option sets check their own values."""
    is_model = issubclass(cls, Model)
    if unknown := [name for name in arguments if name not in (cls._declared if is_model else cls.__dataclass_fields__)]:
        raise _Mismatch(NEEDS_NEWER.format(f"the setting {cls.__name__}.{unknown[0]:.60}"))
    if not is_model:
        return cls(**arguments)
    annotations = {name: kind for base in reversed(cls.__mro__) for name, kind in inspect.get_annotations(base).items()}
    for name, value in arguments.items():
        if not (_is_a(value, annotations[name]) or value is cls._declared[name].default):
            if isinstance(value, str) and typing.get_origin(annotations[name]) is Literal:
                raise _Mismatch(NEEDS_NEWER.format(f"the choice {cls.__name__}.{name}={value!r:.60}"))
            raise ValueError(f"{cls.__name__}.{name} cannot be {value!r:.60}")
    return _checked_model(cls(**arguments))


def _checked_model(model: M) -> M:
    for name, declared in model._declared.items():
        value, label = getattr(model, name), f"{type(model).__name__}.{name}"
        if isinstance(value, Tensor):
            require(value.numel() or declared.may_be_empty, f"{label} is empty")
            require(value.is_floating_point() != declared.integers, f"{label} is of type {value.dtype}")
        if declared.positive and value is not None:
            require(torch.as_tensor(value, dtype=torch.float64).min() > 1 / _LARGEST, f"{label} is not positive")
    # These convert between their parts.
    converting = IVectorSystem, Subsystem, Embedder, WeightedSum, GenderRouter, domain.Domain, domain.Reweighted
    parts = [model] if isinstance(model, converting) else model.modules()
    declarations = ((part, *pair) for part in parts if isinstance(part, Model) for pair in part._declared.items())
    values = (getattr(part, name) for part, name, declared in declarations if not declared.any_precision)
    precisions = {value.dtype for value in values if isinstance(value, Tensor) and value.is_floating_point()}
    require(len(precisions) < 2, f"the tensors of {type(model).__name__} differ in type")
    require_shapes(model, model._sizes())
    model._check_stored()
    return model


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


def require_replaceable(folder: Path) -> None:
    """Refuse a folder in which storing a model would harm anything but the model that is there."""
    atomic.require_outside_models(atomic.followed(folder).parent, str(folder))
    ours = (DESCRIPTION, *TENSOR_FILES)
    if folder.exists() and not (folder.is_dir() and all(f.name in ours or f.name[0] == "." for f in folder.iterdir())):
        raise InputError(f"{folder}: holds other files than a model's, so it will not be replaced")
    for path in (folder / name for name in ours):
        if path.is_symlink():  # a model's files change together, so following one link would break the other model
            raise InputError(f"{path}: is a link, so it will not be replaced. Link to the model's whole folder instead")
        atomic.require_writable(path)


def write_model(folder: Path, tree: dict[str, Any], tensors: dict[str, Tensor], info: dict[str, Any]) -> None:
    """Whenever this stops, `folder` holds the old model or the new one, whole."""
    require_replaceable(folder)
    tree, content = {key: node for key, node in tree.items() if key != "info"}, save(tensors)
    description = {"format": FORMAT, "format_version": FORMAT_VERSION, "crc32": zlib.crc32(content)}
    description |= {"system_crc32": _checksum(tree), "info": info, "system": tree}
    if folder.exists():
        with atomic.locked(folder / ".lock", f"{folder}: another process is storing a model here", patience=600):
            _write_files(folder, description, content)
    else:
        with atomic.appearing(atomic.followed(folder)) as partial:
            _write_files(partial, description, content)


def _write_files(folder: Path, description: dict[str, Any], content: bytes) -> None:
    atomic.remove_partial_files(folder)
    name, other = TENSOR_FILES
    with contextlib.suppress(InputError):
        old = read_description(folder)
        if (old["tensors"] == name) == (old["crc32"] != description["crc32"]):
            name, other = other, name
    atomic.write_durably(folder / name, content, like=folder / other if (folder / other).exists() else None)
    atomic.write_durably(folder / DESCRIPTION, json.dumps({"tensors": name} | description, indent=1).encode())
    (folder / other).unlink(missing_ok=True)


def _checksum(tree: Any) -> int:
    return zlib.crc32(json.dumps(tree, sort_keys=True).encode())


def checksum(folder: Path) -> str:
    """Tells stored models apart by their content, without reading the tensors."""
    description = read_description(folder)
    return f"{description['crc32']} {description['system_crc32']}"


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model" / DESCRIPTION).is_file() else ""
        raise InputError(f"{folder}: not a stored model, since {DESCRIPTION} is missing{hint}")
    try:
        with open(path, "rb") as file:
            description = json.loads(file.read(MAX_DESCRIPTION_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged: {error}") from None
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise InputError(f"{path}: not the description of an ivector_torch model")
    version = description.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path}: {NEEDS_NEWER.format(f'format version {version}')}")
    if version == 1:
        description |= {"system": description.get("subsystems"), "system_crc32": description.get("subsystems_crc32")}
    whole = (
        version in range(1, FORMAT_VERSION + 1)
        and description.get("tensors") in TENSOR_FILES
        and isinstance(description.get("info"), dict)
        and "crc32" in description
    )
    if not whole or description.get("system_crc32") != _checksum(description.get("system")):
        raise InputError(f"{path}: damaged or edited: a field is missing, or the checksum does not match")
    return description


def _read_files(folder: Path) -> tuple[dict[str, Any], bytes]:
    """The description, and the tensors that it names. If another process replaces the model meanwhile, start again."""

    def written() -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = (folder / DESCRIPTION).stat()
            return status.st_ino, status.st_mtime_ns
        return None

    while True:
        before, description = written(), read_description(folder)
        path = folder / description["tensors"]
        try:
            content = path.read_bytes()
            if zlib.crc32(content) == description["crc32"]:
                return description, content
            problem = f"{path}: damaged or from another model: its checksum is not the one in {DESCRIPTION}"
        except (FileNotFoundError, IsADirectoryError):
            problem = f"{folder}: incomplete, since {path.name} is missing"
        if written() == before:
            raise InputError(problem)


def load_model(folder: Path, modules: Sequence[nn.Module] = ()) -> IVectorSystem:
    """The stored system, on the CPU."""
    protect_forked_children()
    description, content = _read_files(folder)
    try:
        with torch.inference_mode(False):
            copies = [copy.deepcopy(module).to("cpu", torch.float32).requires_grad_(False) for module in modules]
            system = _build(description, load(content), copies)
        if unused := [type(module).__name__ for module in copies if module not in set(system.modules())]:
            raise _Mismatch(f"was not fitted with a module such as {unused[0]}")
    except _Mismatch as error:
        raise InputError(f"{folder}: {error}") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        setting = f"{error.title}.{'.'.join(map(str, problem['loc']))}={problem['input']!r:.60}"
        if problem["type"] == "literal_error" and isinstance(problem["input"], str):
            raise InputError(f"{folder}: {NEEDS_NEWER.format(f'the choice {setting}')}") from None
        raise InputError(f"{folder / DESCRIPTION}: damaged: {setting}: {problem['msg']}") from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError, safetensors.SafetensorError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{folder / DESCRIPTION}: damaged: {cause}") from None
    return system


def _build(description: dict[str, Any], tensors: dict[str, Tensor], modules: Sequence[nn.Module]) -> IVectorSystem:
    tree, info = description["system"], description["info"]
    if description["format_version"] == 1:
        system = _from_version_1(tree, info, lambda node: put_together(node, tensors, True))
    else:
        system = put_together(tree, tensors, True, modules)
        require(isinstance(system, IVectorSystem), "it describes no system")
        system = _checked_model(system.replace(info=info))
    return _with_roles(system) if description["format_version"] < 3 else system


def _with_roles(system: IVectorSystem) -> IVectorSystem:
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


def _from_version_1(old: Any, info: dict[str, Any], build: Callable[[Any], Any]) -> IVectorSystem:
    """Version 1 is a list of subsystems. Their genders, scales and offsets now belong to the combiner."""
    views = [_view_from_version_1(node, build) for node in old]
    scales, offsets = ([float(node.get(key, usual)) for node in old] for key, usual in (("scale", 1), ("offset", 0)))
    combiner: Combiner = WeightedSum.of(scales, sum(offsets))
    if (genders := tuple(node.get("gender") for node in old)) == GENDERS:
        combiner = GenderRouter([WeightedSum.of([scales[half]], offsets[half]) for half in (0, 1)])
    elif any(genders) or not torch.tensor([*scales, *offsets]).isfinite().all():
        raise ValueError("its genders or its calibration are not those of a trained system")
    kept = {key: value for key, value in info.items() if key != "calibrated"}
    if isinstance(notes := kept.get("notes"), list):  # whether a system is calibrated is now worked out, and not noted
        kept["notes"] = [note for note in notes if "not calibrated" not in str(note)]
    system = _checked_model(IVectorSystem(views, combiner, info=kept))
    return scoring.marked_calibrated(system, bool(info.get("calibrated")))


def _view_from_version_1(old: Any, build: Callable[[Any], Any]) -> Subsystem:
    """It had one type of extractor for every kind of system, and none for embeddings."""
    if not isinstance(old, dict) or not isinstance(extractor := old["extractor"], dict | None):
        raise ValueError("it describes no system")
    scorer, cohort = build(old["scorer"]), build(old.get("norm"))
    if extractor is None:
        require(hasattr(scorer, "projection"), "it has no extractor, and its back end reads no embeddings")
        embedder = PrecomputedEmbedder(len(scorer.projection.mean))
    else:
        node = {"frontend": extractor["frontend"], "ubm": extractor["ubm"]}
        node["type"] = "FrameExtractor" if extractor.get("keeps_frames") else "StatisticsExtractor"
        if extractor["subspace"] is not None:
            node |= {"type": "IVectorExtractor", "subspace": extractor["subspace"]}
        embedder = build(node)
    view = _checked_part(Subsystem, {"embedder": embedder, "scorer": scorer, "norm": cohort})
    if not (isinstance(scorer, plda.PLDA) and isinstance(cohort, norm.ScoreNorm)):
        return view
    # A PLDA's cohort was stored as coordinates in an eigenbasis, but the basis was not. It is computed here on the CPU.
    # That gives the true embeddings only if this processor, LAPACK and thread count give training's eigenvectors.
    embeddings, moments = scorer.projected_from_probes(cohort.probes), cohort.model_moments
    return view.replace(norm=norm.EmbeddingNorm(cohort.options, embeddings, model_moments=moments, projected=True))
