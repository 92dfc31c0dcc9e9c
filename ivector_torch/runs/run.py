"""The setting of one job: its device, processes, cache and console."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import budget_bytes, choose_device, giving_way, is_out_of_memory, memory_budget
from ivector_torch.core.model import Model
from ivector_torch.core.options import Positive, option_set
from ivector_torch.core.parallel import map_blocks, worker_count
from ivector_torch.core.precision import Precision, fastest_rounding, full_precision, precision, precision_in_force
from ivector_torch.distributed import ALONE, World
from ivector_torch.io.atomic import require_outside_models
from ivector_torch.runs.cache import Cache, DeviceCache, Entry, digest
from ivector_torch.runs.console import Console
from ivector_torch.store import models

M = TypeVar("M", bound=Model)
Observer = Callable[[float], None]
_PATIENCE = timedelta(hours=12)  # for a slower process. Ending the job when one has died is up to the launcher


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
