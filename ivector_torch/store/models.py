"""Models on disk: tensors in model.safetensors, and in model.json how they fit together.

A node of the JSON names one of `TYPES` and gives its constructor's arguments, so loading runs no code from the file.
Of a user's own module only the state is stored, and the user passes the module in again.
Those names and arguments are the format: changing one needs a new FORMAT_VERSION and a migration.
"""

import contextlib
import copy
import dataclasses
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from ivector_torch.backend import ceiling, fusion, norm, plda, projection, svm
from ivector_torch.core.errors import InputError, UnknownToThisRelease, needs_newer_release, warn
from ivector_torch.core.model import Model, arguments_of, require
from ivector_torch.core.parallel import protect_forked_children
from ivector_torch.frontend import detector, frontend, kaldi, mfcc, silero
from ivector_torch.gmm import DiagonalGMM, PrunedGMM, ShortlistGMM
from ivector_torch.io import atomic
from ivector_torch.model import baselines, combiners, domain, embedders, network
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem
from ivector_torch.store import parts
from ivector_torch.tv import Subspace

FORMAT, FORMAT_VERSION = "ivector_torch model", 3
MAX_DESCRIPTION_BYTES = 2**24
DESCRIPTION, TENSOR_FILES = atomic.MODEL_DESCRIPTION, atomic.MODEL_TENSOR_FILES
NAME = "bundled"  # of the model that comes with the package
FOLDER = Path(__file__).parents[1] / NAME
TYPES: dict[str, Any] = {"Verifier": IVectorSystem} | {
    cls.__name__: cls
    for cls in (
        *(Subsystem, parts.Quantized, detector.EnergyDetector, silero.SileroDetector),
        *(combiners.WeightedSum, combiners.GenderRouter, combiners.FusedScores, fusion.Fusion, fusion.ChannelTraits),
        *(embedders.IVectorExtractor, embedders.StatisticsExtractor, embedders.FrameExtractor, embedders.Role),
        *(embedders.ModuleEmbedder, embedders.PrecomputedEmbedder, DiagonalGMM, PrunedGMM, ShortlistGMM, Subspace),
        *(frontend.Frontend, mfcc.FrontendOptions, frontend.ModuleFrontend),
        *(network.Network, network.FilterBank),
        *(kaldi.KaldiFrontend, kaldi.KaldiFrontendOptions, kaldi.KaldiMfccOptions, kaldi.KaldiVadOptions),
        *(projection.Projection, projection.Cosine, plda.PLDA, svm.SVM, ceiling.Ceiling, ceiling.Distance),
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
            arguments = arguments_of(value) if isinstance(value, Model) else vars(value)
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
            tensors[node["tensor"]] = parts.checked_tensor(node["tensor"], tensors[node["tensor"]])
        return tensors[node["tensor"]]
    if "user_module" in node:
        return _with_stored_state(node, tensors, modules)
    if (cls := TYPES.get(node["type"])) is None:
        raise UnknownToThisRelease(f"the type {node['type']!r:.60}")
    arguments = {key: put_together(value, tensors, checked, modules) for key, value in node.items() if key != "type"}
    part = parts.checked_part(cls, arguments) if checked else cls(**arguments)
    for key, parameter in part.named_parameters(recurse=False) if isinstance(part, Model) else ():
        if "tensor" in node[key]:  # the next part that names it shares this parameter
            tensors[node[key]["tensor"]] = parameter
    return part.values() if isinstance(part, parts.Quantized) else part


class _ModuleMismatch(Exception):
    """The file is whole, but the modules that the user passed are not those that it was fitted with."""


def _with_stored_state(node: dict[str, Any], tensors: dict[str, Tensor], modules: Sequence[nn.Module]) -> nn.Module:
    name = f"{node['name']!s:.60}"
    if node["user_module"] not in range(len(modules)):
        raise _ModuleMismatch(
            f"was fitted with your own module {name}. Load it in Python and pass one in, as you did to fit: "
            "IVectorSystem.load(folder, embedder=module), or frontend=module"
        )
    module = modules[node["user_module"]]
    state = {key: put_together(item, tensors) for key, item in dict(node["state"]).items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise _ModuleMismatch(f"its weights are those of a {name}, and do not fit the module: {error}") from None
    return module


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


def save_model(folder: Path, system: IVectorSystem) -> None:
    write_model(folder, *take_apart(IVectorSystem(**arguments_of(system))), system.info)


def write_model(folder: Path, tree: dict[str, Any], tensors: dict[str, Tensor], info: dict[str, Any]) -> None:
    """Whenever this stops, `folder` holds the old model or the new one, whole."""
    require_replaceable(folder)
    tree = {key: node for key, node in tree.items() if key != "info"}  # it stands outside the checksum
    content = save(tensors)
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
    text = json.dumps({"tensors": name} | description, indent=1)
    with atomic.replacing(folder / name, like=folder / other if (folder / other).exists() else None) as partial:
        atomic.write_durably(partial, content)
    with atomic.replacing(folder / DESCRIPTION) as partial:
        atomic.write_durably(partial, text.encode())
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
        raise needs_newer_release(path, f"format version {version}")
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
    """What `save_model` was given, on the CPU."""
    protect_forked_children()
    description, content = _read_files(folder)
    try:
        with torch.inference_mode(False):
            copies = [copy.deepcopy(module).to("cpu", torch.float32).requires_grad_(False) for module in modules]
            system = _build(description, load(content), copies)
        if unused := [type(module).__name__ for module in copies if module not in set(system.modules())]:
            raise _ModuleMismatch(f"was not fitted with a module such as {unused[0]}")
    except _ModuleMismatch as error:
        raise InputError(f"{folder}: {error}") from None
    except UnknownToThisRelease as error:
        raise needs_newer_release(folder / DESCRIPTION, str(error)) from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        setting = f"{error.title}.{'.'.join(map(str, problem['loc']))}={problem['input']!r:.60}"
        if problem["type"] == "literal_error" and isinstance(problem["input"], str):
            raise needs_newer_release(folder / DESCRIPTION, f"the choice {setting}") from None
        raise InputError(f"{folder / DESCRIPTION}: damaged: {setting}: {problem['msg']}") from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError, safetensors.SafetensorError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{folder / DESCRIPTION}: damaged: {cause}") from None
    return system


def _build(description: dict[str, Any], tensors: dict[str, Tensor], modules: Sequence[nn.Module]) -> IVectorSystem:
    tree, info = description["system"], description["info"]
    if description["format_version"] == 1:
        system = parts.from_version_1(tree, info, lambda node: put_together(node, tensors, True))
    else:
        system = put_together(tree, tensors, True, modules)
        require(isinstance(system, IVectorSystem), "it describes no system")
        system = parts.checked_model(system.replace(info=info))
    return parts.with_roles(system) if description["format_version"] < 3 else system
