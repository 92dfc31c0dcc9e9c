"""Finished pieces of work on disk, each under a digest of everything that went into it."""

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor

from ivector_torch.core.model import identity_of
from ivector_torch.io.atomic import appearing

CACHE_VERSION = 2  # raise it whenever the same inputs and options would give other values


def digest(*inputs: object) -> str:
    """Of plain values, options and models."""
    return hashlib.sha256(ascii((CACHE_VERSION, identity_of(inputs))).encode()).hexdigest()[:24]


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
        path = self.folder / f"{name}.safetensors"
        if path.exists() and not os.access(path, os.R_OK):
            warnings.warn(f"{self.folder}: entries that you may not read are computed again", stacklevel=1)
            return None
        try:
            with safetensors.safe_open(path, "pt") as file:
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
        with appearing(self.folder / f"{name}.safetensors") as partial:
            partial.touch()
            mode = partial.stat().st_mode  # the umask's; safetensors would leave a file that only its owner can read
            tensors = {key: tensor.cpu().contiguous() for key, tensor in entry.tensors.items()}
            try:
                save_file(tensors, partial, {"notes": json.dumps(entry.notes)})
            except safetensors.SafetensorError as error:
                raise OSError(f"{self.folder}: cannot write to the cache: {error}") from None
            partial.chmod(mode)

    def hold(self, name: str, entry: Entry) -> None:
        """Keep an entry that is on the device there, if there is room."""
        size = sum(tensor.nbytes for tensor in entry.tensors.values() if tensor.device != torch.device("cpu"))
        if 0 < size <= self._room and name not in self._resident:
            self._room -= size
            self._resident[name] = entry
