"""Large matrix products, by the fastest library for the device."""

import torch
from torch import Tensor

from ivector_torch.core.spans import round_up

# torch.mm calls MKL, which leaves AVX-512 unused on AMD processors; oneDNN is twice as fast there.
_PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MIN_PRODUCTS = 3_000_000  # below this its call overhead outweighs the gain


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """[M, K] @ [K, N], where the right side or both may be a batch, by the fastest library for the device."""
    if not (
        _PREFER_ONEDNN
        and left.device.type == "cpu"
        and not torch.compiler.is_compiling()
        and left.dtype == right.dtype == torch.float32
        and left.shape[-2] * left.shape[-1] * right.shape[-1] >= _ONEDNN_MIN_PRODUCTS
        and torch.backends.mkldnn.enabled
        and not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad))
    ):
        return left @ right
    if right.dim() == 3:
        products = [matmul(left[index] if left.dim() == 3 else left, other) for index, other in enumerate(right)]
        return products[0][None] if len(products) == 1 else torch.stack(products)
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # other strides fall to oneDNN's slow reference code
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


def reused_size(count: int) -> int:
    """What to pad a varying size to: oneDNN compiles a kernel for each new shape, which takes half a millisecond.

    There are eight sizes to an octave. They stop short of the powers of two, whose rows would collide in the cache.
    """
    return round_up(count, 16) if count <= 240 else round_up(count + 16, 2 ** ((count + 15).bit_length() - 4)) - 16
