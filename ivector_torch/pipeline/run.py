"""The setting of one job: its device, processes, folders and console."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from ivector_torch import store
from ivector_torch.distributed import ALONE, World
from ivector_torch.errors import InputError
from ivector_torch.io.atomic import followed, remove_partial_files
from ivector_torch.io.folders import require_outside_models
from ivector_torch.memory import budget_bytes, choose_device, memory_budget
from ivector_torch.model import Model
from ivector_torch.pipeline.cache import Cache, Entry, digest
from ivector_torch.pipeline.claim import MODEL, Claim, OutputFolder
from ivector_torch.pipeline.config import RunConfig
from ivector_torch.pipeline.console import Console

M = TypeVar("M", bound=Model)
Observer = Callable[[float], None]
_PATIENCE = timedelta(hours=12)  # for a slower process to finish its share; a dead one is noticed at once


@dataclass(frozen=True)
class Run:
    out: OutputFolder  # only the leading process writes
    device: torch.device
    world: World
    cache: Cache
    shares_cache: bool  # with other runs, so that even what this one reads once is worth keeping
    console: Console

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
        name, console = f"checkpoints/{digest(key, iterations)}", self.console
        entry = self.cache.get(name)
        # Only if every process sees the same checkpoint may they skip the same steps.
        agreed = len(set(self.world.gather(None if entry is None else len(entry.notes["objective"])))) == 1
        model, observe = None, console.observer(stage)
        objectives = console.objectives[stage]
        if entry is not None and agreed:
            tensors = {key: tensor.clone() for key, tensor in entry.tensors.items()}
            model = store.put_together(entry.notes["model"], tensors).to(self.device)
            objectives += entry.notes["objective"]
            if len(objectives) == iterations:
                console.say(f"  cached    {stage}")
                return model
        before()
        with console.stage(stage, iterations - len(objectives)):
            while model is None or len(objectives) < iterations:
                model = start() if model is None else step(model, observe)
                if self.world.leads:
                    tree, tensors = store.take_apart(model)
                    self.cache.put(name, Entry(tensors, {"model": tree, "objective": objectives}))
        return model

    def claim(self, claim: Claim) -> None:
        """Refuse, before the work, a folder in which something would be lost. Training holds it from then on."""
        cache = self.cache.folder
        if self.world.leads:
            if cache and claim.stores_model and followed(cache).is_relative_to(followed(self.out.path / MODEL)):
                raise InputError(f"cache={cache}: lies where the model will be stored")
            self.out.claim(claim, hold=claim.command == "train")
            if cache and not self.shares_cache:
                remove_partial_files(cache, *cache.glob("*/"))
        self.world.gather(None)  # nobody writes until the leader has tidied up


@contextmanager
def open_run(config: RunConfig, needs_cache: bool = False) -> Iterator[Run]:
    """Under torchrun, this joins the other processes."""
    device = choose_device(config.device)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(memory_budget(config.memory))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        world = ALONE
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
            stack.callback(dist.destroy_process_group)
            world = World.current()
        out = stack.enter_context(OutputFolder(config.out, getattr(config, "overwrite", False)))
        folder = Path(config.cache).expanduser() if config.cache else None
        if folder:
            require_outside_models(folder, f"cache={config.cache}")
        elif needs_cache:
            folder = world.gather(out.path / "cache" if world.leads else None)[0]
        console = Console(quiet=not world.leads)
        if device.type == "cuda":
            console.wait = torch.cuda.synchronize
        cache = Cache(folder, budget_bytes(device) // 2 if device.type == "cuda" else 0)
        try:
            yield Run(out, device, world, cache, config.cache is not None, console)
        except torch.OutOfMemoryError as error:
            keys = "memory=, ubm.components or tv.rank" if needs_cache else "memory="
            raise InputError(f"{device} ran out of memory; lower {keys}. {error}") from None
