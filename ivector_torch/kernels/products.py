"""Matrix products by the fastest library for the device: large ones, thin batched ones, and those with T."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import torch
from torch import Tensor

from ivector_torch.core.memory import block_size
from ivector_torch.core.parallel import MAX_TASKS, for_blocks, map_blocks
from ivector_torch.core.spans import round_up, spans
from ivector_torch.kernels import is_tuned_for

# torch.mm calls MKL, which is slow on AMD processors. With AVX-512 oneDNN is twice as fast there, and with AVX2
# NumPy's OpenBLAS is a third faster.
_PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_PRODUCTS = 3_000_000  # below this, the overhead of calling either outweighs the gain
_MAX_PRODUCTS = 100**3  # up to here OpenBLAS copies no operand, and stays on the calling thread

Operand = Any  # a tensor or an array. Use only what they share: slices, `swapaxes`, `shape` and arithmetic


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
    if _prefers_openblas() and _is_blas_operand(left) and _is_blas_operand(right):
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
def _numpy_blas() -> dict[str, Any]:
    """What threadpoolctl says of the library that NumPy's wheel carries; nothing for another build of NumPy."""
    libraries = threadpoolctl.threadpool_info()
    return next((library for library in libraries if "numpy" in Path(library["filepath"]).parent.name), {})


def _prefers_openblas() -> bool:
    """Only where this thread is to use one core and OpenBLAS does so too, since its count is the whole process's."""
    library = _numpy_blas()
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


def _numpy_has_small_kernels() -> bool:
    return _numpy_blas().get("architecture") in ("SkylakeX", "Cooperlake", "SapphireRapids")


def operand(tensor: Tensor) -> Operand:
    """What `products` takes: an array over the same memory where NumPy is the faster, and otherwise the tensor.

    For batches in which one size is about 16, OpenBLAS's AVX-512 kernels are twice as fast as torch.bmm on AMD
    processors. NumPy also slices ten times faster than torch.
    """
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    return tensor.detach().numpy() if is_plain and (_numpy_has_small_kernels() or _prefers_openblas()) else tensor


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
    if height * width <= room or _prefers_openblas():
        np.matmul(left, right, out=out)
        return
    across = min(width, max(64, room // height // 64 * 64))  # the kernel is four vectors wide
    for rows, start in itertools.product(spans(height, max(1, room // across)), range(0, width, across)):
        np.matmul(left[:, rows], right[..., start : start + across], out=out[:, rows, start : start + across])


def transposed(matrices: Operand) -> Operand:
    return matrices.swapaxes(1, 2)


def _gaussian_blocks(matrix: Tensor) -> list[slice]:
    if not is_tuned_for(matrix):
        return [slice(None)]
    size = block_size(4 * matrix.shape[1] * max(256, matrix.shape[2]), matrix.device)
    return spans(len(matrix), max(size, len(matrix) // MAX_TASKS))


def project(first: Tensor, scale: Tensor, matrix: Tensor) -> Tensor:
    """Σ_c (first_bc ∘ scale_bc) matrix_c: [B, C, D] and [C, D, R] to [B, R]. `scale` is [C, D] or [B, C, 1]."""

    def part(block: slice) -> Tensor:
        return matmul((first[:, block] * scale[..., block, :]).flatten(1), matrix[block].flatten(0, 1))

    return functools.reduce(torch.add, list(map_blocks(part, _gaussian_blocks(matrix), first.device)))


def add_outer(total: Tensor, first: Tensor, latent: Tensor, scale: Tensor | None = None) -> None:
    """total += Σ_b latent_b ⊗ (first_b ∘ scale_b), into [R, C, D]: in that order no large array is transposed."""
    transposed = latent.T.contiguous()

    def add(block: slice) -> None:
        scaled = first[:, block] if scale is None else first[:, block] * scale[:, block]
        total[:, block].flatten(1).add_(matmul(transposed, scaled.flatten(1)))

    for_blocks(add, _gaussian_blocks(total.permute(1, 2, 0)), first.device)
