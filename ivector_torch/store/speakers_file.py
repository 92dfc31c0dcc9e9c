"""The file of enrolled speakers: safetensors, with each utterance's embeddings and its speaker's name."""

import json
from contextlib import suppress
from pathlib import Path

import safetensors
import torch
from safetensors.torch import save

from ivector_torch.core.errors import InputError, needs_newer_release
from ivector_torch.io.atomic import replacing, require_outside_models, write_durably
from ivector_torch.model.embedders import CONDITIONS, Embeddings, as_tensors, from_tensors
from ivector_torch.model.extraction import embedder_fingerprint, measures_of
from ivector_torch.model.system import IVectorSystem
from ivector_torch.store import models

FORMAT, FORMAT_VERSION = "ivector_torch speakers", 2  # version 1 has no conditions


def write(path: Path, owners: list[str], embeddings: Embeddings | None, embedder: str) -> None:
    require_outside_models(path, str(path))
    tensors = {"lists": torch.frombuffer(bytearray(json.dumps({"owners": owners}).encode()), dtype=torch.uint8)}
    if embeddings is not None:
        tensors["conditions"] = embeddings.conditions
        for index, items in enumerate([embeddings.routing, *embeddings.items]):
            tensors |= {f"{index}.{name}": tensor for name, tensor in as_tensors(items).items()}
    tensors = {name: one.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, one in tensors.items()}
    with replacing(path) as partial:
        metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "extractor": embedder}
        write_durably(partial, save(tensors, metadata))


def read(path: Path, system: IVectorSystem) -> tuple[list[str], Embeddings | None]:
    """Each utterance's speaker, and the embeddings if there are any."""
    if not path.is_file():
        raise InputError(f"{path}: no such file of enrolled speakers")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, keys = file.metadata(), file.keys()
            tensors = {key: file.get_tensor(key).clone() for key in keys}
        if metadata["format"] != FORMAT:
            raise ValueError(f"it is {metadata['format']}")
        version, embedder = int(metadata["format_version"]), metadata.get("extractor")
        if version <= FORMAT_VERSION and embedder == embedder_fingerprint(system):
            owners = json.loads(tensors["lists"].numpy().tobytes())["owners"]
            return owners, _embeddings(tensors, len(owners), system) if owners else None
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{path}: damaged, or not a file of enrolled speakers that this release reads: {error}"
        ) from None
    if version > FORMAT_VERSION:
        raise needs_newer_release(path, f"format version {version}")
    raise InputError(
        f"{path}: these speakers were enrolled with another extractor. {_how_to_choose(embedder)}, or enrol them again "
        "with this model, into a new file: ivector-torch enroll model=MODEL data.enroll=DATA speakers=NEW_FILE"
    )


def _how_to_choose(embedder: str | None) -> str:
    """What to type for the model whose embedders have this fingerprint."""
    with suppress(InputError):  # The advice is still good if the package's model is damaged.
        if embedder_fingerprint(models.load_model(models.FOLDER)) == embedder:
            return f"It was the bundled model's, so give model={models.NAME}"
    return "Give the model that they were enrolled with, as in model=RUN/model"


def _embeddings(tensors: dict[str, torch.Tensor], count: int, system: IVectorSystem) -> Embeddings:
    items = [
        from_tensors({key.partition(".")[2]: one for key, one in tensors.items() if key.startswith(f"{index + 1}.")})
        for index in range(len(system.subsystems))
    ]
    routing = tensors["0.vectors"][
        :, : len(measures_of(system)) - len(system.subsystems)
    ]  # version 1 wrote unused zeros
    conditions = tensors.get("conditions", torch.full((count, CONDITIONS), torch.nan))
    if {len(own) for own in (routing, *items)} != {count} or conditions.shape != (count, CONDITIONS):
        raise ValueError("its lists and tensors differ in length")
    return Embeddings(items, conditions, routing)
