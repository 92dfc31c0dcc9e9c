"""Which products round their factors, and keeping all others in float32 whatever the host program allows.

Only a few large products with standardised inputs may round. Elsewhere rounding changes decisions, yet cuDNN rounds to
TF32 by default, and NVIDIA's containers turn that on for matrix products too.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError

Rounding = Literal["float32", "tf32", "bfloat16"]  # of a product's factors
Precision = Literal["auto", "exact", Rounding]  # "exact" is float32 that also keeps cached statistics in 32 bits

# A flag that was never set follows its backend's "all", and that follows the generic one. Reading gives the result.
# The attributes of `torch.backends` are not used, since that of mkldnn's "all" sets the generic flag.
_read_flag, _write_flag = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_GENERAL_FLAGS = ("generic", "all"), ("mkldnn", "all"), ("cuda", "all")
_CPU_FLAGS = ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")
_CUDA_FLAGS = ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")

_precision: ContextVar[Precision] = ContextVar("precision", default="auto")
_is_inside_call = ContextVar("is_inside_call", default=False)


@contextmanager
def precision(name: Precision) -> Iterator[None]:
    """Compute in this precision inside: "exact" is float32 throughout. "auto" keeps the choice that is in force."""
    if name not in get_args(Precision):
        raise InputError(f"precision={name}: expected one of {', '.join(get_args(Precision))}")
    token = _precision.set(_precision.get() if name == "auto" else name)
    try:
        yield
    finally:
        _precision.reset(token)


def precision_in_force(automatic: Precision) -> Precision:
    return automatic if _precision.get() == "auto" else _precision.get()


def scoring_precision(device: torch.device) -> Precision:
    return precision_in_force("tf32" if device.type == "cuda" else "float32")


def fastest_rounding(device: torch.device) -> Rounding:
    """For training. The processor's flags decide, and never a timing, so that runs repeat."""
    return "tf32" if device.type == "cuda" else "bfloat16" if cpu_has_bfloat16() else "float32"


def cpu_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def rounding_for(weights: Tensor) -> Rounding:
    """Of the large products with a model's weights. Gradients, graphs and double precision are never rounded."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or weights.requires_grad:
        return "float32"
    name = scoring_precision(weights.device)
    return "float32" if name in ("auto", "exact") or weights.dtype != torch.float32 else name


@dataclass
class _Callers:
    """The flags belong to the whole process, so the last caller to leave restores them."""

    count: int = 0
    guards_cuda: bool = False
    restore: ExitStack = field(default_factory=ExitStack)
    lock: threading.Lock = field(default_factory=threading.Lock)


_callers_by_process: dict[int, _Callers] = {}  # a lock may be held at the moment of a fork


def _callers() -> _Callers:
    return _callers_by_process.setdefault(os.getpid(), _Callers())


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn torch's own rounding off."""
    callers, is_new_caller = _callers(), not _is_inside_call.get()
    with callers.lock:
        needs_cuda = torch.cuda.is_initialized() and not callers.guards_cuda
        if needs_cuda or any(_read_flag(*flag) not in ("none", "ieee") for flag in _CPU_FLAGS):
            _forbid_rounding(_CPU_FLAGS + _CUDA_FLAGS * needs_cuda, callers.restore)
        callers.count, callers.guards_cuda = callers.count + is_new_caller, callers.guards_cuda or needs_cuda
    token = _is_inside_call.set(True)
    try:
        yield
    finally:
        _is_inside_call.reset(token)
        with callers.lock:
            callers.count -= is_new_caller
            if not callers.count:
                callers.guards_cuda = False
                callers.restore.close()


@contextmanager
def tensor_cores() -> Iterator[None]:
    """Allow TF32 while one product is launched, unless another caller's products would be rounded with it."""
    with full_precision(), (callers := _callers()).lock:
        torch.backends.cuda.matmul.allow_tf32 = callers.count == 1
        try:
            yield
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False


def _forbid_rounding(flags: tuple[tuple[str, str], ...], restore: ExitStack) -> None:
    """From the top down: a flag that still differs has a value of its own, so none that follows another is written."""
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
