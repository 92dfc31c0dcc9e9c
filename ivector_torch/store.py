"""Models on disk: tensors in model.safetensors, and in model.json how they fit together.

A node of the JSON names one of `TYPES` and gives its constructor's arguments, so loading runs no code from the file.
Those names and arguments are the format: changing one needs a new FORMAT_VERSION and a migration.
"""

import contextlib
import dataclasses
import inspect
import json
import zlib
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import torch
from safetensors.torch import load, save
from torch import Tensor

from ivector_torch import migration, store_checks
from ivector_torch.backend import PLDA, SVM, Cosine, EmbeddingNorm, NormOptions, Projection, ScoreNorm
from ivector_torch.baselines import GMMUBM, JFA, SupervectorSVM
from ivector_torch.errors import InputError, UnknownToThisRelease, needs_newer_release
from ivector_torch.frontend import Frontend, FrontendOptions
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions, KaldiVadOptions
from ivector_torch.gmm import DiagonalGMM, PrunedGMM, ShortlistGMM
from ivector_torch.io.atomic import (
    appearing,
    followed,
    locked,
    remove_partial_files,
    replacing,
    require_writable,
    write_durably,
)
from ivector_torch.io.folders import MODEL_DESCRIPTION as DESCRIPTION
from ivector_torch.io.folders import MODEL_TENSOR_FILES as TENSOR_FILES
from ivector_torch.io.folders import require_outside_models
from ivector_torch.model import Model
from ivector_torch.parallel import protect_forked_children
from ivector_torch.subsystem import Extractor, Subsystem
from ivector_torch.tv import Subspace

FORMAT, FORMAT_VERSION = "ivector_torch model", 2
MAX_DESCRIPTION_BYTES = 2**24
TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(Subsystem, Extractor, Frontend, FrontendOptions, DiagonalGMM, PrunedGMM, ShortlistGMM, Subspace),
        *(KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions, KaldiVadOptions),
        *(Projection, Cosine, PLDA, SVM, ScoreNorm, EmbeddingNorm, NormOptions, GMMUBM, SupervectorSVM, JFA),
    )
}


def take_apart(root: Any) -> tuple[Any, dict[str, Tensor]]:
    """A model, or a list of them, as JSON and as tensors on the CPU."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}  # a tensor that two parts share is stored once

    def describe(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            if names.setdefault(id(value), name) == name:
                tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": names[id(value)]}
        if isinstance(value, list | tuple):
            return [describe(item, f"{name}.{index}") for index, item in enumerate(value)]
        if isinstance(value, Model) or dataclasses.is_dataclass(value):
            if TYPES.get(type(value).__name__) is not type(value):
                raise InputError(
                    f"{name}: a {type(value).__name__} cannot be stored; only the package's own models can"
                )
            arguments = value.arguments() if isinstance(value, Model) else vars(value)
            return {"type": type(value).__name__} | {k: describe(v, f"{name}.{k}") for k, v in arguments.items()}
        return value

    return describe(root, "model"), tensors


def put_together(node: Any, tensors: dict[str, Tensor], checked: bool = False) -> Any:
    """The reverse of `take_apart`. What comes from a user's file must be `checked`."""
    if isinstance(node, list):
        return [put_together(item, tensors, checked) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return tensors[node["tensor"]]
    if (cls := TYPES.get(node["type"])) is None:
        raise UnknownToThisRelease(f"the type {node['type']!r:.60}")
    arguments = {key: put_together(value, tensors, checked) for key, value in node.items() if key != "type"}
    if not checked:
        return cls(**arguments)
    known = cls.__dataclass_fields__ if dataclasses.is_dataclass(cls) else inspect.signature(cls.__init__).parameters
    if unknown := [name for name in arguments if name not in known]:
        raise UnknownToThisRelease(f"the setting {cls.__name__}.{unknown[0]:.60}")
    store_checks.check_arguments(cls, arguments)
    part = cls(**arguments)
    store_checks.check_part(part)
    return part


def require_replaceable(folder: Path) -> None:
    """Refuse a folder in which storing a model would harm anything but the model that is there."""
    require_outside_models(followed(folder).parent, str(folder))
    ours = (DESCRIPTION, *TENSOR_FILES)
    if folder.exists() and not (folder.is_dir() and all(f.name in ours or f.name[0] == "." for f in folder.iterdir())):
        raise InputError(f"{folder}: holds other files than a model's, so it will not be replaced")
    for path in (folder / name for name in ours):
        if path.is_symlink():  # a model's files change together, so following one link would break the other model
            raise InputError(f"{path}: is a link, so it will not be replaced. Link to the model's whole folder instead")
        require_writable(path)


def save_model(folder: Path, subsystems: list[Subsystem], info: dict[str, Any]) -> None:
    """`info` is any JSON. Whenever this stops, `folder` holds the old model or the new one, whole."""
    require_replaceable(folder)
    tree, tensors = take_apart(subsystems)
    content = save(tensors)
    description = {"format": FORMAT, "format_version": FORMAT_VERSION, "crc32": zlib.crc32(content)}
    description |= {"subsystems_crc32": _checksum(tree), "info": info, "subsystems": tree}
    if folder.exists():
        with locked(folder / ".lock", f"{folder}: another process is storing a model here", patience=600):
            _write_files(folder, description, content)
    else:
        with appearing(followed(folder)) as partial:
            _write_files(partial, description, content)


def _write_files(folder: Path, description: dict[str, Any], content: bytes) -> None:
    remove_partial_files(folder)
    name, other = TENSOR_FILES
    with contextlib.suppress(InputError):
        old = read_description(folder)
        if (old["tensors"] == name) == (old["crc32"] != description["crc32"]):
            name, other = other, name
    text = json.dumps({"tensors": name} | description, indent=1)
    with replacing(folder / name, like=folder / other if (folder / other).exists() else None) as partial:
        write_durably(partial, content)
    with replacing(folder / DESCRIPTION) as partial:
        write_durably(partial, text.encode())
    (folder / other).unlink(missing_ok=True)


def _checksum(tree: Any) -> int:
    return zlib.crc32(json.dumps(tree, sort_keys=True).encode())


def checksum(folder: Path) -> str:
    """Tells stored models apart by their content, without reading the tensors."""
    description = read_description(folder)
    return f"{description['crc32']} {description['subsystems_crc32']}"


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
    whole = (
        version in range(1, FORMAT_VERSION + 1)
        and description.get("tensors") in TENSOR_FILES
        and isinstance(description.get("info"), dict)
        and "crc32" in description
    )
    if not whole or description.get("subsystems_crc32") != _checksum(description.get("subsystems")):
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


def load_model(folder: Path) -> tuple[list[Subsystem], dict[str, Any]]:
    """What `save_model` was given, on the CPU."""
    protect_forked_children()
    description, content = _read_files(folder)
    try:
        with torch.inference_mode(False):
            tensors = {name: store_checks.checked_tensor(name, tensor) for name, tensor in load(content).items()}
            subsystems = put_together(description["subsystems"], tensors, checked=True)
            store_checks.check_system(subsystems, description["info"])
            subsystems = [migration.with_basis_free_cohort(subsystem) for subsystem in subsystems]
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
    return subsystems, description["info"]
