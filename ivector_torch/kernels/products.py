"""Large matrix products, by the fastest library for the device."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import torch
from torch import Tensor

from ivector_torch.core.spans import round_up

# torch.mm calls MKL, which is slow on AMD processors. With AVX-512 oneDNN is twice as fast there, and with AVX2
# NumPy's OpenBLAS is a third faster.
_PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_PRODUCTS = 3_000_000  # below this, the overhead of calling either outweighs the gain


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """[M, K] @ [K, N], where the right side or both may be a batch, by the fastest library for the device."""
    if (
        not left.is_cpu
        or torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad))
        or left.dtype != right.dtype
        or right.numel() * left.shape[-2] < _LEAST_PRODUCTS
    ):
        return left @ right
    if _PREFER_ONEDNN and left.dtype == torch.float32 and torch.backends.mkldnn.enabled:
        return _onednn_product(left, right)
    if prefers_openblas() and _is_blas_operand(left) and _is_blas_operand(right):
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.matmul(left.detach().numpy(), right.detach().numpy()))
    return left @ right


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    if right.dim() == 3:
        if right[0].numel() * left.shape[-2] < _LEAST_PRODUCTS:
            return left @ right
        products = [matmul(left[index] if left.dim() == 3 else left, other) for index, other in enumerate(right)]
        return products[0][None] if len(products) == 1 else torch.stack(products)
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # other strides fall to oneDNN's slow reference code
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


@functools.cache
def numpy_blas() -> dict[str, Any]:
    """What threadpoolctl says of the library that NumPy's wheel carries; nothing for another build of NumPy."""
    found = (one for one in threadpoolctl.threadpool_info() if "numpy" in Path(one["filepath"]).parent.name)
    return next(found, {})


def prefers_openblas() -> bool:
    """Only where this thread is to use one core and OpenBLAS does so too, since its count is the whole process's."""
    library = numpy_blas()
    is_avx2 = library.get("architecture") in ("Haswell", "Zen")
    return is_avx2 and library["num_threads"] == 1 and torch.get_num_threads() == 1


def _is_blas_operand(tensor: Tensor) -> bool:
    """NumPy passes a matrix to BLAS if its rows or its columns are contiguous and do not overlap."""
    (rows, columns), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype in (torch.float32, torch.float64)
    return is_plain and ((across == 1 and down >= columns) or (down == 1 and across >= rows))


def reused_size(count: int) -> int:
    """What to pad a varying size to: oneDNN compiles a kernel for each new shape, which takes half a millisecond.

    There are eight sizes to an octave. They stop short of the powers of two, whose rows would collide in the cache.
    """
    return round_up(count, 16) if count <= 240 else round_up(count + 16, 2 ** ((count + 15).bit_length() - 4)) - 16
