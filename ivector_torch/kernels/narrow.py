"""Batched products in which one size is about 16, for the tuned CPU kernels.

NumPy's OpenBLAS has AVX-512 kernels for these that are twice as fast as torch.bmm on AMD processors, and NumPy slices
ten times faster than torch. Where those kernels exist, `operand` turns a tensor into an array over the same memory.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.spans import spans
from ivector_torch.kernels.products import numpy_blas, prefers_openblas

Operand = Any  # a tensor or an array. Use only what they share: slices, `swapaxes`, `shape` and arithmetic

_MAX_PRODUCTS = 100**3  # up to here OpenBLAS copies no operand, and stays on the calling thread


def _numpy_has_small_kernels() -> bool:
    return numpy_blas().get("architecture") in ("SkylakeX", "Cooperlake", "SapphireRapids")


def operand(tensor: Tensor) -> Operand:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    return tensor.detach().numpy() if is_plain and (_numpy_has_small_kernels() or prefers_openblas()) else tensor


def as_tensor(matrices: Operand) -> Tensor:
    return matrices if isinstance(matrices, Tensor) else torch.from_numpy(matrices)


def products(left: Operand, right: Operand, out: Operand) -> None:
    """out = left @ right, for [n, M, K] and [n, K, N] or [K, N]. All three may be parts of one buffer."""
    if isinstance(out, np.ndarray):
        _array_products(left, right, out)
    elif out.is_contiguous():
        torch.matmul(left, right, out=out)
    else:
        out.copy_(left @ right)  # writing through strides, torch would take the matrices one by one


def _array_products(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    (_, height, width), room = out.shape, _MAX_PRODUCTS // max(1, left.shape[2])
    if height * width <= room or prefers_openblas():
        np.matmul(left, right, out=out)
        return
    across = min(width, max(64, room // height // 64 * 64))  # the kernel is four vectors wide
    for rows, start in itertools.product(spans(height, max(1, room // across)), range(0, width, across)):
        np.matmul(left[:, rows], right[..., start : start + across], out=out[:, rows, start : start + across])


def transposed(matrices: Operand) -> Operand:
    return matrices.swapaxes(1, 2)
