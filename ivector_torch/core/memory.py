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

from ivector_torch.core.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")

GB = 2**30
_MAX_HALVINGS = 8
_halvings = 0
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


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise InputError(f"device={name}: expected auto, cpu, cuda or cuda:N")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(f"device={name}: needs CUDA device {index}, but this torch sees {torch.cuda.device_count()}")
    return torch.device("cuda", index)


def budget_bytes(device: torch.device) -> int:
    """The budget in force; by default most of the device's memory. It never depends on the load, so runs repeat."""
    if (gigabytes := _budget.get()) is not None:
        return int(gigabytes * GB)
    if device.type == "cuda":
        return int(0.8 * torch.cuda.get_device_properties(device).total_memory)
    return int(0.8 * psutil.virtual_memory().total)


def batch_size(item_bytes: int, device: torch.device) -> int:
    """Utterances per large matrix product. On a CPU more than 256 gain nothing."""
    size = min(256 if device.type == "cpu" else 4096, budget_bytes(device) // 8 // item_bytes)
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
    """CUDA and its libraries also allocate for themselves, and their failures reach torch only as text."""
    signs = "CUDA error: out of memory", "_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def shrinking(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function again when the GPU runs out of memory: first without the caches, then with ever halved batches.

    It must have no side effects, and must not talk to other processes, which would not repeat their part. The smaller
    sizes hold for the rest of the process, unless not even the smallest fit.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        global _halvings
        before = _halvings
        while True:
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if not any(free() for free in _caches):
                    if _halvings >= _MAX_HALVINGS:
                        _halvings = before
                        raise
                    _halvings += 1
            torch.cuda.empty_cache()  # outside the handler, where the failed attempt's tensors are free

    return wrapped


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
        own = [tensors[position] for position in positions]
        joined = send(torch.cat(own, out=_pinned_room(own) if device.type == "cuda" else None), device)
        parts = joined.to(dtype or joined.dtype).split([len(tensor) for tensor in own])
        for position, part in zip(positions, parts, strict=True):
            sent[position] = part
    return sent


def _pinned_room(tensors: Sequence[Tensor]) -> Tensor | None:
    """Joining host tensors straight into pinned memory spares `send` a copy. Autograd does not allow it."""
    if not tensors[0].is_cpu or any(tensor.requires_grad for tensor in tensors):
        return None
    return torch.empty(sum(map(len, tensors)), *tensors[0].shape[1:], dtype=tensors[0].dtype, pin_memory=True)
