"""The setting of one job: its device, processes and console, and its cache.

The cache holds finished pieces of work on disk, each under a digest of everything that went into it.
"""

import copy
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import safetensors
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from ivector_torch.core.errors import InputError, warn
from ivector_torch.core.memory import GB, budget_bytes, choose_device, giving_way, is_out_of_memory, memory_budget
from ivector_torch.core.model import Model, identity_of
from ivector_torch.core.options import Positive, option_set
from ivector_torch.core.parallel import map_blocks, worker_count
from ivector_torch.core.precision import Precision, fastest_rounding, full_precision, precision, precision_in_force
from ivector_torch.distributed import ALONE, World
from ivector_torch.io.atomic import appearing, require_outside_models
from ivector_torch.runs.console import Console
from ivector_torch.store import models

CACHE_VERSION = 6  # raise it whenever the same inputs and options would give other values
_MISSING_OR_DAMAGED = FileNotFoundError, KeyError, TypeError, ValueError, safetensors.SafetensorError
_WRITERS = 4
_UNWRITTEN_BYTES = 2**30  # of host memory, at which the computation waits for the disk
M = TypeVar("M", bound=Model)
Observer = Callable[[float], None]
_PATIENCE = timedelta(hours=12)  # for a slower process. Ending the job when one has died is up to the launcher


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


@option_set
class RunOptions:
    cache: str | None = None  # a folder in which runs share statistics, vectors and checkpoints
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    memory: Positive | None = None  # GB of working memory per process. None: most of the device's
    # of the largest products. auto: TF32 on CUDA, and bfloat16 in training on a processor that has it. exact: float32
    precision: Precision = "auto"


@dataclass(frozen=True)
class Run:
    device: torch.device
    world: World
    cache: Cache
    shares_cache: bool  # with other runs, so that even what this one reads once is kept
    console: Console
    precision: Precision  # of training; never "auto"
    record: Cache  # of what "auto" chose

    def record_precision(self) -> None:
        """Call it as training starts, so that the run resumes to the same model on any kind of node."""
        if not self.record.has("precision"):
            self.record.put("precision", Entry({}, self.precision))

    def side_by_side(self, stage: str, jobs: Sequence[Callable[["Run"], M]]) -> list[M]:
        """Jobs that are too small to share among the cores. Each core takes whole ones, all within one stage."""
        if self.world.size > 1 or min(len(jobs), worker_count(self.device)) < 2:
            return [job(self) for job in jobs]
        runs = [replace(self, console=Console(quiet=True)) for _ in jobs]
        with self.console.stage(stage):
            trained = list(map_blocks(lambda index: jobs[index](runs[index]), range(len(jobs)), self.device))
        for run in runs:
            self.console.objectives |= run.console.objectives
        return trained

    def iterate(
        self,
        stage: str,
        key: str,
        iterations: int,
        start: Callable[[], M],
        step: Callable[[M, Observer], M],
        before: Callable[[], object] = lambda: None,
    ) -> M:
        """`start`, then `step` so many times. Each result is a checkpoint, from which a later run with `key` goes on.

        `before` runs first, outside the stage, unless everything is cached.
        """
        name, console = f"checkpoints/{digest(key, iterations, self.precision)}", self.console
        if entry := self.cache.get(name):  # copied, since Windows cannot replace a file that is mapped
            entry = Entry({key: tensor.clone() for key, tensor in entry.tensors.items()}, entry.notes)
        # Only if every process sees the same checkpoint may they skip the same steps.
        agreed = len(set(self.world.gather(None if entry is None else len(entry.notes["objective"])))) == 1
        model, observe = None, console.observer(stage)
        objectives = console.objectives[stage]
        if entry is not None and agreed:
            model = models.put_together(entry.notes["model"], entry.tensors).to(self.device)
            objectives += entry.notes["objective"]
            if len(objectives) == iterations:
                console.say(f"  cached    {stage}")
                return model
        before()
        with console.stage(stage, iterations - len(objectives)), precision(self.precision):
            while model is None or len(objectives) < iterations:
                model = start() if model is None else step(model, observe)
                if self.world.leads:
                    tree, tensors = models.take_apart(model)
                    self.cache.put(name, Entry(tensors, {"model": tree, "objective": objectives}))
        return model


@contextmanager
def joined_world(device_name: str) -> Iterator[World]:
    """Under torchrun, this joins the other processes."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield ALONE
        return
    _require_a_gpu_each(device_name)
    if (device := choose_device(device_name)).type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield World.current()
    dist.destroy_process_group()  # not after an error: it would wait for the others before the message is printed


def _require_a_gpu_each(device_name: str) -> None:
    """NCCL refuses two processes on one GPU, in words that name no remedy."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes == 1 or device_name == "cpu" or not torch.cuda.is_available():
        return
    if device_name.startswith("cuda:"):
        raise InputError(
            f"device={device_name}: {processes} processes cannot share a GPU. Use device=cuda, and choose the GPUs "
            "with CUDA_VISIBLE_DEVICES"
        )
    if processes > torch.cuda.device_count():
        raise InputError(
            f"{processes} processes need a GPU each, and this node has {torch.cuda.device_count()}. "
            "Use torchrun --nproc-per-node gpu, or device=cpu"
        )


@contextmanager
def start_run(options: RunOptions, own_cache: Path | None, verbose: bool, world: World = ALONE) -> Iterator[Run]:
    """`own_cache` is the folder to use unless the options name a shared one. Training needs one of the two."""
    device, shared = choose_device(options.device), Path(options.cache).expanduser() if options.cache else None
    if shared:
        require_outside_models(shared, f"cache={options.cache}")
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # the models may be fine-tuned later
        stack.enter_context(torch.no_grad())
        if options.memory:
            stack.enter_context(memory_budget(options.memory))
        stack.enter_context(full_precision())
        stack.enter_context(precision("auto" if options.precision == "bfloat16" else options.precision))  # of scoring
        console, cache = Console(quiet=not (verbose and world.leads)), Cache(shared or own_cache)
        if device.type == "cuda":
            cache = DeviceCache(cache.folder, device, budget_bytes(device) // 2)
            for context in (torch.cuda.device(device), cache.writers, giving_way(cache.give_way)):
                stack.enter_context(context)
            stack.callback(cache.give_way)
            console.wait = cache.flush
        chosen = precision_in_force("auto") if options.precision == "auto" else options.precision
        record = Cache(own_cache if chosen == "auto" and world.leads else None)
        if chosen == "auto":
            chosen = world.gather(entry.notes if (entry := record.get("precision")) else fastest_rounding(device))[0]
        try:
            yield Run(device, world, cache, shared is not None, console, chosen, record)
            console.wait()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            keys = "memory=, ubm.components or tv.rank" if own_cache else "memory="
            raise InputError(f"{device} ran out of memory; lower {keys}. {error}") from None
