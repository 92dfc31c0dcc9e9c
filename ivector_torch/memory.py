"""How large a piece of work may be on a device, and how tensors get there."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import psutil
import torch
from torch import Tensor

GB = 2**30
_budget: ContextVar[float | None] = ContextVar("memory_budget", default=None)


@contextmanager
def memory_budget(gigabytes: float | None) -> Iterator[None]:
    """Size the batches of every kernel called inside for this much working memory."""
    token = _budget.set(gigabytes)
    try:
        yield
    finally:
        _budget.reset(token)


def budget_bytes(device: torch.device) -> int:
    """The budget in force; by default most of the device's memory. It never depends on the load, so runs repeat."""
    if (gigabytes := _budget.get()) is not None:
        return int(gigabytes * GB)
    if device.type == "cuda":
        return int(0.8 * torch.cuda.get_device_properties(device).total_memory)
    return int(0.8 * psutil.virtual_memory().total)


def batch_size(item_bytes: int, device: torch.device) -> int:
    """Utterances per large matrix product. On a CPU more than 256 gain nothing."""
    return max(1, min(256 if device.type == "cpu" else 4096, budget_bytes(device) // 8 // item_bytes))


def block_size(item_bytes: int, device: torch.device) -> int:
    """Items per chain of element-wise passes: few enough for a CPU's cache, or enough to fill a GPU."""
    return max(1, (2**22 if device.type == "cpu" else min(2**30, budget_bytes(device) // 32)) // max(1, item_bytes))


def allocate(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty` for large buffers. NumPy asks for huge pages, which makes the first write much faster."""
    if like.device.type == "cpu" and like.dtype == torch.float32 and type(like) is Tensor:
        size = math.prod(shape)
        raw = np.empty(size + 16, np.float32)
        skip = -raw.ctypes.data % 64 // 4  # align as torch does: BLAS rounds differently otherwise
        return torch.from_numpy(raw[skip : skip + size]).view(shape)
    return like.new_empty(shape)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
