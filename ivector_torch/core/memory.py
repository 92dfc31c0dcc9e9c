"""How large a piece of work may be on a device, and how tensors get there."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from ivector_torch.core.errors import InputError, warn

P = ParamSpec("P")
T = TypeVar("T")

GB = 2**30
_MAX_HALVINGS = 8
# CUDA's libraries also allocate for themselves, and their failures reach torch only as text.
_OUT_OF_MEMORY = "CUDA error: out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "CUFFT_INTERNAL_ERROR"
_halvings = 0  # of all threads' batches, since they share the device
_caches: list[Callable[[], bool]] = []
_budget: ContextVar[float | None] = ContextVar("memory_budget", default=None)


@contextmanager
def memory_budget(gigabytes: float | None) -> Iterator[None]:
    """Size the batches of every kernel called inside for this much working memory."""
    token = _budget.set(gigabytes)
    try:
        yield
    finally:
        _budget.reset(token)


def choose_device(name: torch.device | str | int) -> torch.device:
    """Without an index, CUDA is this process's GPU under torchrun, and otherwise the current one."""
    name = f"cuda:{name}" if isinstance(name, int) else str(name)
    if not re.fullmatch(r"auto|cpu(:0)?|cuda(:\d{1,3})?", name):
        raise InputError(f"device={name}: expected auto, cpu, cuda or cuda:N. Other devices are not supported")
    if name.startswith("cpu") or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK") or current)
    if index >= torch.cuda.device_count():
        found = f"only {count}, and this needs number {index}" if (count := torch.cuda.device_count()) else "no GPU"
        raise InputError(f"device={name}: torch finds {found} here")
    if _has_kernels_for(index):
        return torch.device("cuda", index)
    cause = f"torch {torch.__version__} has no kernels for this GPU, {torch.cuda.get_device_name(index)}"
    if name != "auto":
        raise InputError(f"device={name}: {cause}. Install a build that has, or use device=cpu")
    warn(f"{cause}, so the CPU is used")
    return torch.device("cpu")


def _has_kernels_for(index: int) -> bool:
    """Machine code (sm) runs on the later GPUs of its own generation, and PTX (compute) on all later ones."""
    major, minor = torch.cuda.get_device_capability(index)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none under ROCm
    return not builds or any(
        (int(generation), int(revision)) <= (major, minor) and (kind == "compute" or int(generation) == major)
        for kind, generation, revision in builds
    )


def budget_bytes(device: torch.device) -> int:
    """The budget in force; by default most of the device's memory. It never depends on the load, so runs repeat."""
    if (gigabytes := _budget.get()) is not None:
        return int(gigabytes * GB)
    if device.type == "cuda":
        return int(0.8 * torch.cuda.get_device_properties(device).total_memory)
    return int(0.8 * psutil.virtual_memory().total)


def batch_size(item_bytes: int, device: torch.device) -> int:
    """Utterances per large matrix product. On a CPU more than 256 gain nothing, but a shard may hold a few more."""
    size = min(384 if device.type == "cpu" else 4096, budget_bytes(device) // 8 // item_bytes)
    return max(1, size >> _halvings)


def block_size(item_bytes: int, device: torch.device) -> int:
    """Items per chain of element-wise passes: few enough for a CPU's cache, or enough to fill a GPU."""
    block_bytes = 2**22 if device.type == "cpu" else min(2**30, budget_bytes(device) // 32)
    return max(1, (block_bytes >> _halvings) // max(1, item_bytes))


@contextmanager
def giving_way(free: Callable[[], bool]) -> Iterator[None]:
    """Inside, `shrinking` first calls `free`, which empties a cache on the device and says whether it held anything."""
    _caches.append(free)
    try:
        yield
    finally:
        _caches.remove(free)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)


def shrinking(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function again when the GPU runs out of memory: first without the caches, then with ever halved batches.

    It must have no side effects, and must not talk to other processes, which would not repeat their part. The smaller
    sizes hold for the rest of the process, unless not even the smallest fit.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        global _halvings
        before, is_first_attempt = _halvings, True
        while True:
            tried = _halvings
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                freed = sum(free() for free in (_free_fft_plans, *_caches))
                if not (freed and is_first_attempt):  # each attempt makes new plans
                    if tried >= _MAX_HALVINGS:
                        _halvings = before
                        raise
                    _halvings = max(_halvings, tried + 1)  # threads that fail together halve once
            is_first_attempt = False
            torch.cuda.empty_cache()  # outside the handler, where the failed attempt's tensors are free

    return wrapped


def _free_fft_plans() -> bool:
    """cuFFT keeps a plan for each shape outside torch's allocator, so `empty_cache` leaves them."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    filled = [plans for index in devices if (plans := torch.backends.cuda.cufft_plan_cache[index]).size]
    for plans in filled:
        plans.clear()
    return bool(filled)


def allocate(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty` for large buffers. NumPy asks for huge pages, which makes the first write much faster."""
    if like.device.type == "cpu" and like.dtype == torch.float32 and type(like) in (Tensor, torch.nn.Parameter):
        size = math.prod(shape)
        raw = np.empty(size + 16, np.float32)
        skip = -raw.ctypes.data % 64 // 4  # align as torch does: BLAS rounds differently otherwise
        return torch.from_numpy(raw[skip : skip + size].reshape(shape))  # autograd refuses some writes to a view
    return like.new_empty(shape)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        pinned = tensor if tensor.is_pinned() else tensor.contiguous().pin_memory()  # an expanded one cannot be pinned
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


def send_all(tensors: Sequence[Tensor], device: torch.device, dtype: torch.dtype | None = None) -> list[Tensor]:
    """`send` and convert tensors that differ only in length, with one copy for each device and type among them."""
    sent = list(tensors)
    kinds: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(tensors):
        if tensor.device != device or dtype not in (None, tensor.dtype):
            kinds.setdefault((tensor.device, tensor.dtype), []).append(position)
    for positions in kinds.values():
        alike = [tensors[position] for position in positions]
        joined = send(torch.cat(alike, out=_pinned_room(alike) if device.type == "cuda" else None), device)
        parts = joined.to(dtype or joined.dtype).split([len(tensor) for tensor in alike])
        for position, part in zip(positions, parts, strict=True):
            sent[position] = part
    return sent


def _pinned_room(tensors: Sequence[Tensor]) -> Tensor | None:
    """Joining host tensors straight into pinned memory spares `send` a copy. Autograd does not allow it."""
    if not tensors[0].is_cpu or any(tensor.requires_grad for tensor in tensors):
        return None
    shape = sum(map(len, tensors)), *tensors[0].shape[1:]
    return torch.empty(shape, dtype=tensors[0].dtype, device="cpu", pin_memory=True)


def spans(count: int, size: int) -> list[slice]:
    """Cover range(count) with nearly equal slices of at most `size`."""
    pieces = math.ceil(count / size)
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step
