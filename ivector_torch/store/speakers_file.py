"""The file of enrolled speakers: safetensors, with each utterance's embeddings and its speaker's name."""

import dataclasses
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import safetensors
import torch
from safetensors.torch import save
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.io.atomic import require_outside_models, write_durably
from ivector_torch.model.embedders import CONDITIONS, Embeddings, as_tensors, from_tensors
from ivector_torch.model.extraction import embedder_fingerprint, measures_of
from ivector_torch.model.speakers import Enrolments
from ivector_torch.model.system import IVectorSystem
from ivector_torch.store import models

FORMAT, FORMAT_VERSION = "ivector_torch speakers", 2  # version 1 has no conditions


def write(path: Path, enrolments: Enrolments) -> None:
    require_outside_models(path, str(path))
    owners, embeddings, embedder, vectors_from = enrolments
    tensors = {"lists": torch.frombuffer(bytearray(json.dumps({"owners": owners}).encode()), dtype=torch.uint8)}
    if embeddings is not None:
        tensors["conditions"] = embeddings.conditions
        for index, items in enumerate([embeddings.routing, *embeddings.items]):
            tensors |= {f"{index}.{name}": tensor for name, tensor in as_tensors(items).items()}
    tensors = {key: tensor.cpu().clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "extractor": embedder}
    write_durably(path, save(tensors, metadata | ({"vectors_from": vectors_from} if vectors_from else {})))


def read(path: Path) -> Enrolments:
    if not path.is_file():
        remedy = f". It is a folder: ivector-torch enroll data.enroll={path} speakers=FILE makes one" * path.is_dir()
        raise InputError(f"{path}: no such file of enrolled speakers{remedy}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, keys = file.metadata(), file.keys()
            tensors = {key: file.get_tensor(key).clone() for key in keys}
        if metadata["format"] != FORMAT:
            raise ValueError(f"it is {metadata['format']}")
        if (version := int(metadata["format_version"])) <= FORMAT_VERSION:
            owners = json.loads(tensors["lists"].numpy().tobytes())["owners"]
            embeddings = _embeddings(tensors, len(owners)) if owners else None
            return Enrolments(owners, embeddings, metadata["extractor"], metadata.get("vectors_from"))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{path}: damaged, or not a file of enrolled speakers: {error}") from None
    raise InputError(f"{path}: {models.NEEDS_NEWER.format(f'format version {version}')}")


def read_for(path: Path, system: IVectorSystem) -> Enrolments:
    """All systems for others' vectors have one fingerprint. The vectors' size and extractor tell them apart."""
    owners, embeddings, embedder, vectors_from = read(path)
    extractors = {vectors_from, system.info.get("embeddings_extractor")} - {None}
    sizes = [items.shape[1:] if isinstance(items, Tensor) else None for items in embeddings.items] if embeddings else []
    fits = len(sizes) == len(system.embedders) and all(
        size in (None, (view.dimension,)) for size, view in zip(sizes, system.embedders, strict=True)
    )
    if embedder != embedder_fingerprint(system) or len(extractors) > 1 or (embeddings and not fits):
        raise InputError(
            f"{path}: these speakers were enrolled with another extractor. {_how_to_choose(embedder)}, or enrol them "
            "again with this model, in a new file: ivector-torch enroll model=MODEL data.enroll=DATA speakers=NEW_FILE"
        )
    if embeddings:  # Version 1 wrote unused zeros after what the combiner measures.
        routing = embeddings.routing[:, : len(measures_of(system)) - len(system.subsystems)]
        embeddings = dataclasses.replace(embeddings, routing=routing)
    return Enrolments(owners, embeddings, embedder, next(iter(extractors), None))


def _how_to_choose(embedder: str | None) -> str:
    """What to type for the model whose embedders have this fingerprint."""
    with suppress(InputError):  # The advice is still good if the package's model is damaged.
        if embedder_fingerprint(models.load_model(models.FOLDER)) == embedder:
            return f"It was the bundled model's, so give model={models.NAME}"
    return "Give the model that they were enrolled with, as in model=RUN/model"


def _embeddings(tensors: dict[str, Tensor], count: int) -> Embeddings:
    """Tensors are named `N.field`, where 0 is the routing and the views count from 1."""
    parts = defaultdict[int, dict[str, Tensor]](dict)
    for key in tensors.keys() - {"lists", "conditions"}:
        number, _, name = key.partition(".")
        parts[int(number)][name] = tensors[key]
    routing, items = parts[0]["vectors"].flatten(1), [from_tensors(parts[number]) for number in range(1, len(parts))]
    conditions = tensors.get("conditions", torch.full((count, CONDITIONS), torch.nan))
    if {len(rows) for rows in (routing, *items)} != {count} or conditions.shape != (count, CONDITIONS):
        raise ValueError("its lists and tensors differ in length")
    return Embeddings(items, conditions, routing)
