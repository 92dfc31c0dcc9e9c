"""The setting of one job: its device, processes, folders and console."""

import os
import re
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
from ivector_torch.memory import budget_bytes, memory_budget
from ivector_torch.model import Model
from ivector_torch.pipeline.cache import Cache
from ivector_torch.pipeline.config import RunConfig
from ivector_torch.pipeline.console import Console
from ivector_torch.pipeline.outputs import output_folder

M = TypeVar("M", bound=Model)
_PATIENCE = timedelta(hours=12)  # for a slower process to finish its share; a dead one is noticed at once


@dataclass(frozen=True)
class Run:
    out: Path
    device: torch.device
    world: World
    cache: Cache
    shares_cache: bool  # with other runs, so that even what this one reads once is worth keeping
    console: Console

    def checkpointed(self, stage: str, key: str, steps: int, train: Callable[[Callable[[float], None]], M]) -> M:
        """The model that `train(observe)` makes, or the one that it made for the same key before."""
        assert self.cache.folder
        folder = self.cache.folder / "models" / key
        try:
            parts, info = store.load_parts(folder)
        except InputError:
            parts, info = {}, {}
        if all(self.world.gather(bool(parts))):
            self.console.objectives[stage] = info["objective"]
            self.console.say(f"  cached    {stage}")
            return parts["model"].to(self.device)
        with self.console.stage(stage, steps):
            model = train(self.console.observer(stage))
            if self.world.leads:
                store.save_parts(folder, {"model": model}, {"objective": self.console.objectives[stage]})
        return model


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
        out = world.gather(output_folder(config.out))[0]
        folder = Path(config.cache).expanduser() if config.cache else out / "cache" if needs_cache else None
        console = Console(quiet=not world.leads)
        if device.type == "cuda":
            console.wait = torch.cuda.synchronize
        cache = Cache(folder, budget_bytes(device) // 2 if device.type == "cuda" else 0)
        yield Run(out, device, world, cache, config.cache is not None, console)


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise InputError(f"device={name}: expected auto, cpu, cuda or cuda:N")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(f"device={name}: needs CUDA device {index}, but this torch sees {torch.cuda.device_count()}")
    return torch.device("cuda", index)
