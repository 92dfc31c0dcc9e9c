"""Keeping float32 products in float32, whatever the host program allows.

TF32 keeps 10 bits of each factor. A log-likelihood is a small difference of large products, so that changes decisions.
cuDNN uses TF32 by default, and NVIDIA's containers turn it on for matrix products too.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class _Holders:
    """The flags belong to the whole process, so the first to enter sets them and the last to leave restores them."""

    count: int = 0
    restore: ExitStack = field(default_factory=ExitStack)
    lock: threading.Lock = field(default_factory=threading.Lock)


@functools.cache
def _holders(process: int) -> _Holders:
    """Keyed by process, since a lock may be held at the moment of a fork."""
    return _Holders()


@contextmanager
def full_precision() -> Iterator[None]:
    holders = _holders(os.getpid())
    with holders.lock:
        if not holders.count:
            _forbid_rounding(holders.restore)
        holders.count += 1
    try:
        yield
    finally:
        with holders.lock:
            holders.count -= 1
            if not holders.count:
                holders.restore.close()


def _forbid_rounding(restore: ExitStack) -> None:
    backends: Any = torch.backends
    operations = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    for operation in operations:
        restore.callback(_set_precision, operation, operation.fp32_precision)
    # torch also has two older flags, and refuses to read one that the newer flags contradict. So they move together.
    with suppress(RuntimeError):
        if (level := torch.get_float32_matmul_precision()) != "highest":
            restore.callback(torch.set_float32_matmul_precision, level)
            torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        if backends.cudnn.allow_tf32:
            restore.callback(setattr, backends.cudnn, "allow_tf32", True)
            backends.cudnn.allow_tf32 = False
    for operation in operations:
        if operation.fp32_precision != "none":
            _set_precision(operation, "ieee")


def _set_precision(operation: Any, precision: str) -> None:
    """A flag that is never set keeps following the more general ones."""
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
