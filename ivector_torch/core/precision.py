"""Keeping float32 products in float32, whatever the host program allows.

cuDNN rounds factors to TF32 by default, and NVIDIA's containers turn that on for matrix products too.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import torch

# A flag that was never set follows its backend's "all", and that follows the generic one. Reading gives the result.
# The attributes of `torch.backends` are not used, since that of mkldnn's "all" sets the generic flag.
_read_flag, _write_flag = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_GENERAL_FLAGS = ("generic", "all"), ("mkldnn", "all"), ("cuda", "all")
_CPU_FLAGS = ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")
_CUDA_FLAGS = ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")


@dataclass
class _Callers:
    """The flags belong to the whole process, so the last caller to leave restores them."""

    count: int = 0
    restore: ExitStack = field(default_factory=ExitStack)
    lock: threading.Lock = field(default_factory=threading.Lock)


_callers_by_process: dict[int, _Callers] = {}  # a lock may be held at the moment of a fork


@contextmanager
def full_precision() -> Iterator[None]:
    callers = _callers_by_process.setdefault(os.getpid(), _Callers())
    with callers.lock:
        _forbid_rounding(callers.restore)
        callers.count += 1
    try:
        yield
    finally:
        with callers.lock:
            callers.count -= 1
            if not callers.count:
                callers.restore.close()


def _forbid_rounding(restore: ExitStack) -> None:
    """From the top down: a flag that still differs has a value of its own, so none that follows another is written."""
    flags = _CPU_FLAGS + (_CUDA_FLAGS if torch.cuda.is_initialized() else ())
    if all(_read_flag(*flag) in ("none", "ieee") for flag in flags):
        return
    for flag in _GENERAL_FLAGS:  # cleared first, so that what is read of the products' flags is their own
        restore.callback(_write_flag, *flag, _read_flag(*flag))
        _write_flag(*flag, "none")
    for flag in ("mkldnn", "matmul"), ("cuda", "matmul"):
        restore.callback(_write_flag, *flag, _read_flag(*flag))
    with suppress(RuntimeError):  # torch refuses to read its older flag where the newer ones contradict it
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    _write_flag("generic", "all", "ieee")
    for flag in flags:
        if (value := _read_flag(*flag)) != "ieee":
            restore.callback(_write_flag, *flag, value)
            _write_flag(*flag, "ieee")
