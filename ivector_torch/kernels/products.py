"""Matrix products by the fastest library for the device: large ones, thin batched ones, and those with T."""

import functools
import itertools
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import torch
from torch import Tensor

from ivector_torch.core.memory import block_size, round_up, spans
from ivector_torch.core.parallel import MAX_TASKS, for_blocks, map_blocks
from ivector_torch.core.precision import Rounding, cpu_has_bfloat16, tensor_cores
from ivector_torch.kernels import is_tuned_for

# torch.mm calls MKL, which is slow on AMD processors. With AVX-512 NumPy's OpenBLAS and oneDNN are twice as fast there,
# and with AVX2 OpenBLAS is a third faster.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_AVX2, _AVX512 = ("Haswell", "Zen"), ("SkylakeX", "Cooperlake", "SapphireRapids")  # OpenBLAS's kernels
_LEAST_PRODUCTS, _LEAST_FOR_ONEDNN = 300_000, 3_000_000  # below these, the overhead of the call outweighs the gain
_LARGE_PRODUCTS, _MANY_ROWS = 50_000_000, 192  # from these on, oneDNN also beats the AVX-512 kernels of OpenBLAS
_MAX_PRODUCTS = 100**3  # up to here OpenBLAS copies no operand, and stays on the calling thread

Operand = Any  # a tensor or an array. Use only what they share: slices, `swapaxes`, `shape` and arithmetic


def matmul(left: Tensor, right: Tensor, rounding: Rounding = "float32") -> Tensor:
    """[M, K] @ [K, N], where either side may be a batch, by the fastest library for the device.

    `rounding` applies to the factors and not to the sums, but bfloat16 is also the type of the result.
    """
    if rounding != "float32":
        return _rounded_product(as_factor(left, rounding), as_factor(right, rounding), rounding)
    if (
        not left.is_cpu
        or torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad))
        or left.dtype != right.dtype
        or right.numel() * left.shape[-2] < _LEAST_PRODUCTS
    ):
        return left @ right
    rows, size = left.shape[-2], math.prod(right.shape[-2:]) * left.shape[-2]
    is_rivalled = _numpy_has_small_kernels() and _prefers_openblas()  # which compile and keep nothing for each shape
    is_large = (size >= _LARGE_PRODUCTS and rows >= _MANY_ROWS) if is_rivalled else size >= _LEAST_FOR_ONEDNN
    if is_large and _HAS_ONEDNN and left.dtype == torch.float32 and torch.backends.mkldnn.enabled:
        return _onednn_product(left, right)
    is_small_batch = right.dim() == 3 and not is_large and _numpy_has_small_kernels()
    if (_prefers_openblas() or is_small_batch) and _is_blas_operand(left) and _is_blas_operand(right):
        result = left.new_empty(*(right.shape[:-2] or left.shape[:-2]), rows, right.shape[-1])
        with np.errstate(all="ignore"):
            _array_products(left.numpy(force=True), right.numpy(force=True), result.numpy())
        return result
    return left @ right


def as_factor(values: Tensor, rounding: Rounding) -> Tensor:
    """In the type that `matmul` would convert them to: for a factor that is used again."""
    return values if rounding == "float32" else values.to(torch.bfloat16 if rounding == "bfloat16" else torch.float32)


def _rounded_product(left: Tensor, right: Tensor, rounding: Rounding) -> Tensor:
    """A CPU that lacks the format rounds as one that has it would: slowly, but a run can resume on it."""
    if not left.is_cpu:
        with tensor_cores():
            return left @ right
    if rounding == "tf32":
        return matmul(_to_tf32(left), _to_tf32(right))
    if cpu_has_bfloat16():
        return _onednn_product(left, right)
    return matmul(left.float(), right.float()).bfloat16()


def _to_tf32(values: Tensor) -> Tensor:
    """Round away the last 13 of float32's 23 bits of mantissa."""
    return (values.view(torch.int32) + 2**12 & -(2**13)).view(torch.float32)


def add_product(total: Tensor, left: Tensor, right: Tensor, rounding: Rounding = "float32") -> None:
    """total += left @ right. A GPU needs no second array of that size."""
    if rounding == "bfloat16":  # adding converts it first, which must not leave the cache
        product = matmul(left, right, rounding)
        for rows in spans(len(total), block_size(4 * total.shape[1], total.device)):
            total[rows].add_(product[rows])
    elif total.is_cpu:
        total.add_(matmul(left, right.to(total), rounding))
    else:
        with tensor_cores() if rounding == "tf32" else nullcontext():
            total.addmm_(left, right.to(total))


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    if right.dim() == 3:
        products = [matmul(left[index] if left.dim() == 3 else left, other) for index, other in enumerate(right)]
        return products[0][None] if len(products) == 1 else torch.stack(products)
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # other strides fall to oneDNN's slow reference code
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


@functools.cache
def _numpy_blas() -> dict[str, Any]:
    """What threadpoolctl says of the library that NumPy's wheel carries; nothing for another build of NumPy."""
    libraries = threadpoolctl.threadpool_info()
    return next((library for library in libraries if "numpy" in Path(library["filepath"]).parent.name), {})


def _prefers_openblas() -> bool:
    """Only where this thread is to use one core and OpenBLAS does so too, since its count is the whole process's."""
    library = _numpy_blas()
    return library.get("architecture") in _AVX2 + _AVX512 and library["num_threads"] == 1 == torch.get_num_threads()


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


def _numpy_has_small_kernels() -> bool:
    return _numpy_blas().get("architecture") in _AVX512


def operand(tensor: Tensor) -> Operand:
    """What `products` takes: an array over the same memory where NumPy is the faster, and otherwise the tensor.

    For batches in which one size is about 16, OpenBLAS's AVX-512 kernels are twice as fast as torch.bmm on AMD
    processors. NumPy also slices ten times faster than torch.
    """
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    return tensor.numpy(force=True) if is_plain and (_numpy_has_small_kernels() or _prefers_openblas()) else tensor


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
    (height, width), room = out.shape[-2:], _MAX_PRODUCTS // max(1, left.shape[-1])
    if height * width <= room or _prefers_openblas():
        np.matmul(left, right, out=out)
        return
    across = min(width, max(64, room // height // 64 * 64))  # the kernel is four vectors wide
    for rows, start in itertools.product(spans(height, max(1, room // across)), range(0, width, across)):
        np.matmul(left[..., rows, :], right[..., start : start + across], out=out[..., rows, start : start + across])


def _gaussian_blocks(matrix: Tensor) -> list[slice]:
    if not is_tuned_for(matrix):
        return [slice(None)]
    size = block_size(4 * matrix.shape[1] * max(256, matrix.shape[2]), matrix.device)
    return spans(len(matrix), max(size, len(matrix) // MAX_TASKS))


def project(first: Tensor, scale: Tensor | None, matrix: Tensor, rounding: Rounding = "float32") -> Tensor:
    """Σ_c (first_bc ∘ scale_c) matrix_c: [B, C, D], [C, D] and [C, D, R] to [B, R]."""

    def part(block: slice) -> Tensor:
        scaled = first[:, block] if scale is None else first[:, block] * scale[block]
        product = matmul(scaled.flatten(1), matrix[block].flatten(0, 1), rounding)
        return product if rounding == "float32" else product.float()

    return functools.reduce(torch.add, list(map_blocks(part, _gaussian_blocks(matrix), first.device)))


def add_outer(total: Tensor, first: Tensor, latent: Tensor, rounding: Rounding = "float32") -> None:
    """total += Σ_b latent_b ⊗ first_b, into [R, C, D]: in that order no large array is transposed."""
    transposed = as_factor(latent.T, rounding).contiguous()

    def add(block: slice) -> None:
        add_product(total[:, block].flatten(1), transposed, first[:, block].flatten(1), rounding)

    for_blocks(add, _gaussian_blocks(total.permute(1, 2, 0)), first.device)
