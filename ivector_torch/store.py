"""Models on disk: tensors in model.safetensors, and in model.json how they fit together.

A node of the JSON names one of `TYPES` and gives its constructor's arguments, so loading runs no code from the file.
Those names and arguments are the format: changing one needs a new FORMAT_VERSION and a migration.
"""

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
from ivector_torch.gmm import DiagonalGMM
from ivector_torch.io.atomic import replacing
from ivector_torch.model import Model
from ivector_torch.subsystem import Extractor, Subsystem
from ivector_torch.tv import Subspace

FORMAT = "ivector_torch model"
FORMAT_VERSION = 1
DESCRIPTION, TENSORS = "model.json", "model.safetensors"
TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(Subsystem, Extractor, Frontend, FrontendOptions, DiagonalGMM, Subspace),
        *(Projection, Cosine, PLDA, SVM, ScoreNorm, NormOptions, GMMUBM, SupervectorSVM, JFA),
    )
}


def require_replaceable(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and {f.name for f in folder.iterdir()} <= {DESCRIPTION, TENSORS}):
        raise InputError(f"{folder}: holds other files than a model's, so it will not be replaced")


def save_parts(folder: Path, parts: dict[str, Any], info: dict[str, Any]) -> None:
    """Write models, or lists of them, by name. `info` is any JSON. A model already in `folder` is replaced."""
    require_replaceable(folder)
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

    described = {name: describe(part, name) for name, part in parts.items()}
    content = save(tensors)
    description = {"format": FORMAT, "format_version": FORMAT_VERSION, "crc32": zlib.crc32(content)}
    with replacing(folder) as partial:
        partial.mkdir()
        (partial / TENSORS).write_bytes(content)
        (partial / DESCRIPTION).write_text(
            json.dumps(description | {"info": info, "parts": described}, indent=1) + "\n"
        )


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model" / DESCRIPTION).is_file() else ""
        raise InputError(f"{folder}: not a stored model, since {DESCRIPTION} is missing{hint}")
    try:
        description = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged: {error}") from None
    if (
        not isinstance(description, dict)
        or description.get("format") != FORMAT
        or not isinstance(description.get("info"), dict)
    ):
        raise InputError(f"{path}: not the description of an ivector_torch model")
    if description.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path}: format version {description.get('format_version')}, but this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade ivector_torch"
        )
    return description


def load_parts(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `save_parts` was given, on the CPU."""
    description, path = read_description(folder), folder / TENSORS
    if not path.is_file():
        raise InputError(f"{folder}: incomplete, since {TENSORS} is missing")
    content = path.read_bytes()
    if zlib.crc32(content) != description.get("crc32"):
        raise InputError(f"{path}: damaged or from another model: its checksum is not the one in {DESCRIPTION}")

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return tensors[node["tensor"]]
        return TYPES[node["type"]](**{key: build(value) for key, value in node.items() if key != "type"})

    try:
        with torch.inference_mode(False):
            tensors = load(content)
            return {name: build(node) for name, node in description["parts"].items()}, description["info"]
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder / DESCRIPTION}: damaged: {type(error).__name__}: {error}") from None
