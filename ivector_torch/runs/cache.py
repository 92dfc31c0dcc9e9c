"""Finished pieces of work on disk, each under a digest of everything that went into it."""

import copy
import hashlib
import json
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor

from ivector_torch.core.errors import InputError, warn
from ivector_torch.core.memory import GB
from ivector_torch.core.model import identity_of
from ivector_torch.io.atomic import appearing

CACHE_VERSION = 6  # raise it whenever the same inputs and options would give other values
_MISSING_OR_DAMAGED = FileNotFoundError, KeyError, TypeError, ValueError, safetensors.SafetensorError
_WRITERS = 4
_UNWRITTEN_BYTES = 2**30  # of host memory, at which the computation waits for the disk


def digest(*inputs: object) -> str:
    """Of plain values, options and models."""
    return hashlib.sha256(ascii((CACHE_VERSION, identity_of(inputs))).encode()).hexdigest()[:24]


class Entry(NamedTuple):
    tensors: dict[str, Tensor]
    notes: Any = None  # JSON


class Cache:
    """Entries are mapped from disk when read, so the system's page cache decides what stays in host memory."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / f"{name}.safetensors").exists()

    def get(self, name: str) -> Entry | None:
        """None for a damaged entry too, which is then computed again."""
        if self.folder is None:
            return None
        path = self.folder / f"{name}.safetensors"
        if path.exists() and not os.access(path, os.R_OK):
            warn(f"{self.folder}: entries that you may not read are computed again")
            return None
        with suppress(*_MISSING_OR_DAMAGED), safetensors.safe_open(path, "pt") as file:
            keys = file.keys()
            return Entry({key: file.get_tensor(key) for key in keys}, json.loads(file.metadata()["notes"]))
        return None

    def put(self, name: str, entry: Entry) -> None:
        if self.folder is None:
            return
        path = self.folder / f"{name}.safetensors"
        # Windows refuses to replace a file that another run is reading. The entry that is there serves as well.
        with suppress(PermissionError) if path.exists() else nullcontext(), appearing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # the umask's; safetensors would leave a file that only its owner can read
            tensors = {key: tensor.cpu().contiguous() for key, tensor in entry.tensors.items()}
            try:
                save_file(tensors, partial, {"notes": json.dumps(entry.notes)})
            except safetensors.SafetensorError as error:
                raise OSError(f"{self.folder}: cannot write to the cache: {error}") from None
            partial.chmod(mode)

    def size_of(self, kind: str) -> int:
        """The bytes of the entries in one subfolder."""
        return sum(path.stat().st_size for path in self.folder.glob(f"{kind}/*.safetensors")) if self.folder else 0

    def require_room(self, needed: int, purpose: str) -> None:
        if self.folder is None:
            return
        free = shutil.disk_usage(next(filter(Path.exists, (self.folder, *self.folder.absolute().parents)))).free
        if needed > free:
            raise InputError(
                f"{self.folder}: {purpose} need {needed / GB:.3g} GB of disk, and {free / GB:.3g} GB are free. Name "
                "a folder on another disk with cache=, or lower tv.utterances_per_dimension or ubm.components"
            )

    def hold(self, name: str, entry: Entry) -> None:
        """Offer an entry that is on a GPU to be kept there."""


class DeviceCache(Cache):
    """For a GPU: entries also stay on it until `room` bytes are used, and other threads write them meanwhile."""

    def __init__(self, folder: Path | None, device: torch.device, room: int) -> None:
        super().__init__(folder)
        self._device, self._room = device, room
        self._resident: dict[str, Entry] = {}
        self._unwritten: dict[str, tuple[Future[None], int]] = {}  # oldest first, with their bytes
        self.writers = ThreadPoolExecutor(_WRITERS)

    def has(self, name: str) -> bool:
        return name in self._unwritten or super().has(name)

    def get(self, name: str) -> Entry | None:
        if entry := self._resident.get(name):
            return entry
        self._finish(name)
        return super().get(name)

    def put(self, name: str, entry: Entry) -> None:
        """A failed write is raised by a later call, at the latest by `flush`."""
        if self.folder is None:
            return
        self._finish(name)  # a checkpoint must not be overtaken by the one before it
        for other, (write, _) in list(self._unwritten.items()):
            if write.done() or sum(size for _, size in self._unwritten.values()) > _UNWRITTEN_BYTES:
                self._finish(other)
        self.hold(name, entry)
        tensors = {
            key: tensor.contiguous().to("cpu", non_blocking=True, copy=True) for key, tensor in entry.tensors.items()
        }
        copied, notes = torch.cuda.current_stream(self._device).record_event(), copy.deepcopy(entry.notes)

        def write_when_copied() -> None:
            copied.synchronize()
            Cache.put(self, name, Entry(tensors, notes))

        size = sum(tensor.nbytes for tensor in tensors.values())
        self._unwritten[name] = self.writers.submit(write_when_copied), size

    def hold(self, name: str, entry: Entry) -> None:
        size = sum(tensor.nbytes for tensor in entry.tensors.values() if tensor.is_cuda)
        if 0 < size <= self._room and name not in self._resident:
            self._room -= size
            self._resident[name] = entry

    def give_way(self) -> bool:
        """Leave the device's memory to the computation from now on, and say whether that frees any."""
        held, self._resident, self._room = self._resident, {}, 0
        return bool(held)

    def flush(self) -> None:
        """Wait for the device, and until every entry is on disk."""
        torch.cuda.synchronize(self._device)
        for name in list(self._unwritten):
            self._finish(name)

    def _finish(self, name: str) -> None:
        if name in self._unwritten:
            self._unwritten.pop(name)[0].result()
