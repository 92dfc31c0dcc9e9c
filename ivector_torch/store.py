"""Models on disk: tensors in model.safetensors, and in model.json how they fit together.

A node of the JSON names one of `TYPES` and gives its constructor's arguments, so loading runs no code from the file.
Those names and arguments are the format: changing one needs a new FORMAT_VERSION and a migration.
"""

import contextlib
import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors.torch import load, save
from torch import Tensor

from ivector_torch.backend import PLDA, SVM, Cosine, NormOptions, Projection, ScoreNorm
from ivector_torch.baselines import GMMUBM, JFA, SupervectorSVM
from ivector_torch.errors import InputError
from ivector_torch.frontend import Frontend, FrontendOptions
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions, KaldiVadOptions
from ivector_torch.gmm import DiagonalGMM, PrunedGMM, ShortlistGMM
from ivector_torch.io.atomic import replacing, write_durably
from ivector_torch.model import Model
from ivector_torch.subsystem import Extractor, Subsystem
from ivector_torch.tv import Subspace

FORMAT, FORMAT_VERSION = "ivector_torch model", 1
DESCRIPTION = "model.json"
# A model that replaces another takes the name that is free, so the old one is whole until the description changes.
TENSOR_FILES = ("model.safetensors", "model.2.safetensors")
MAX_DESCRIPTION_BYTES = 2**24
TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(Subsystem, Extractor, Frontend, FrontendOptions, DiagonalGMM, PrunedGMM, ShortlistGMM, Subspace),
        *(KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions, KaldiVadOptions),
        *(Projection, Cosine, PLDA, SVM, ScoreNorm, NormOptions, GMMUBM, SupervectorSVM, JFA),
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


def put_together(node: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [put_together(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return tensors[node["tensor"]]
    return TYPES[node["type"]](**{key: put_together(value, tensors) for key, value in node.items() if key != "type"})


def require_replaceable(folder: Path) -> None:
    ours = {DESCRIPTION, *TENSOR_FILES}
    if folder.exists() and not (folder.is_dir() and all(f.name in ours or f.name[0] == "." for f in folder.iterdir())):
        raise InputError(f"{folder}: holds other files than a model's, so it will not be replaced")


def save_model(folder: Path, subsystems: list[Subsystem], info: dict[str, Any]) -> None:
    """`info` is any JSON. Whenever this stops, `folder` holds the old model or the new one, whole."""
    require_replaceable(folder)
    tree, tensors = take_apart(subsystems)
    content, name = save(tensors), TENSOR_FILES[0]
    with contextlib.suppress(InputError):
        old = read_description(folder)
        name = TENSOR_FILES[(old["tensors"] == name) == (old["crc32"] != zlib.crc32(content))]
    description = {"format": FORMAT, "format_version": FORMAT_VERSION, "tensors": name, "crc32": zlib.crc32(content)}
    description |= {"subsystems_crc32": _checksum(tree), "info": info, "subsystems": tree}
    with contextlib.nullcontext(folder) if folder.exists() else replacing(folder) as target:
        for file, data in ((name, content), (DESCRIPTION, json.dumps(description, indent=1).encode())):
            with replacing(target / file) as partial:
                write_durably(partial, data)
    (folder / TENSOR_FILES[name == TENSOR_FILES[0]]).unlink(missing_ok=True)


def _checksum(tree: Any) -> int:
    return zlib.crc32(json.dumps(tree, sort_keys=True).encode())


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
    if description.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path}: format version {description.get('format_version')}, but this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade ivector_torch"
        )
    whole = (
        description.get("tensors") in TENSOR_FILES
        and isinstance(description.get("info"), dict)
        and "crc32" in description
    )
    if not whole or description.get("subsystems_crc32") != _checksum(description.get("subsystems")):
        raise InputError(f"{path}: damaged or edited: a field is missing, or the checksum does not match")
    return description


def load_model(folder: Path) -> tuple[list[Subsystem], dict[str, Any]]:
    """What `save_model` was given, on the CPU."""
    description = read_description(folder)
    path = folder / description["tensors"]
    if not path.is_file():
        raise InputError(f"{folder}: incomplete, since {path.name} is missing")
    content = path.read_bytes()
    if zlib.crc32(content) != description["crc32"]:
        raise InputError(f"{path}: damaged or from another model: its checksum is not the one in {DESCRIPTION}")
    try:
        with torch.inference_mode(False):
            subsystems = put_together(description["subsystems"], load(content))
        if not (isinstance(subsystems, list) and subsystems and all(isinstance(s, Subsystem) for s in subsystems)):
            raise ValueError("it describes no system")
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder / DESCRIPTION}: damaged: {type(error).__name__}: {error}") from None
    return subsystems, description["info"]
