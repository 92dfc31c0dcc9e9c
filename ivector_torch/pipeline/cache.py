"""Finished pieces of work on disk, each under a digest of everything that went into it."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor

from ivector_torch.io.atomic import replacing

CACHE_VERSION = 1  # raise it whenever the same inputs and options would give other values


def digest(*inputs: object) -> str:
    """Of plain values, and of options by their `repr`."""
    return hashlib.sha256(ascii((CACHE_VERSION, inputs)).encode()).hexdigest()[:24]


class Entry(NamedTuple):
    tensors: dict[str, Tensor]
    notes: Any = None  # JSON


class Cache:
    """Entries are mapped from disk when read, so the system's page cache decides what stays in host memory.

    On a GPU, entries also stay on the device until `device_bytes` are used.
    """

    def __init__(self, folder: Path | None, device_bytes: int = 0) -> None:
        self.folder = folder
        self._room = device_bytes
        self._resident: dict[str, Entry] = {}

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / f"{name}.safetensors").exists()

    def get(self, name: str) -> Entry | None:
        if name in self._resident or self.folder is None:
            return self._resident.get(name)
        try:
            with safetensors.safe_open(self.folder / f"{name}.safetensors", "pt") as file:
                keys = file.keys()
                return Entry({key: file.get_tensor(key) for key in keys}, json.loads(file.metadata()["notes"]))
        except (
            FileNotFoundError,
            KeyError,
            TypeError,
            ValueError,
            safetensors.SafetensorError,
        ):  # a damaged entry is computed again
            return None

    def put(self, name: str, entry: Entry) -> None:
        if self.folder is None:
            return
        self.hold(name, entry)
        with replacing(self.folder / f"{name}.safetensors") as partial:
            tensors = {key: tensor.cpu().contiguous() for key, tensor in entry.tensors.items()}
            try:
                save_file(tensors, partial, {"notes": json.dumps(entry.notes)})
            except safetensors.SafetensorError as error:
                raise OSError(f"{self.folder}: cannot write to the cache: {error}") from None

    def hold(self, name: str, entry: Entry) -> None:
        """Keep an entry that is on the device there, if there is room."""
        size = sum(tensor.nbytes for tensor in entry.tensors.values() if tensor.device != torch.device("cpu"))
        if 0 < size <= self._room and name not in self._resident:
            self._room -= size
            self._resident[name] = entry
