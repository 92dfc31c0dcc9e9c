"""Shared numerics."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from ivector_torch.spans import round_up

P = ParamSpec("P")
T = TypeVar("T")

# torch.mm calls MKL, which leaves AVX-512 unused on AMD processors; oneDNN is twice as fast there.
_PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MIN_PRODUCTS = 3_000_000  # below this its call overhead outweighs the gain


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Ignore the host's autocast, and record gradients only if an argument asks for them."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        gradients = torch.is_grad_enabled() and any(map(_wants_gradients, (*args, *kwargs.values())))
        with (
            torch.set_grad_enabled(gradients),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            return function(*args, **kwargs)

    return wrapped


def fitting(function: Callable[P, T]) -> Callable[P, T]:
    """A kernel that never records gradients."""
    return torch.no_grad()(kernel(function))


def _wants_gradients(value: object) -> bool:
    if isinstance(value, torch.nn.Module):
        return any(buffer.requires_grad for buffer in value.buffers())
    if isinstance(value, list | tuple):
        return any(map(_wants_gradients, value))
    return getattr(value, "requires_grad", False)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """[M, K] @ [K, N], where the right side or both may be a batch, by the fastest library for the device."""
    if not (
        _PREFER_ONEDNN
        and left.device.type == "cpu"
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


def symmetric(matrix: Tensor) -> Tensor:
    return (matrix + matrix.mT) / 2


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def whitener(covariance: Tensor) -> Tensor:
    """The matrix A with Aᵀ covariance A = I, so that x @ A is white."""
    factor = torch.linalg.cholesky(covariance)
    return torch.linalg.solve_triangular(factor.T, identity(len(factor), factor), upper=True)


def diagonalize(between: Tensor, within: Tensor) -> tuple[Tensor, Tensor]:
    """Descending ψ and A with Aᵀ within A = I and Aᵀ between A = diag(ψ)."""
    white = whitener(within)
    values, vectors = torch.linalg.eigh(symmetric(white.T @ between @ white))
    return values.flip(0).clamp_min(0), white @ vectors.flip(1)


def sum_by(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Add the rows of `values` that share a group: [N, ...] to [count, ...]."""
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, groups, values)


def seeded_normal(seed: int, like: Tensor, *shape: int) -> Tensor:
    """Standard normal values that are the same on every device, and leave the global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(like)


def seeded_permutation(seed: int, count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def seeded_sample(seed: int, rows: Tensor, count: int) -> Tensor:
    """`count` of the rows, or all if there are fewer, in a random order."""
    return rows.index_select(0, seeded_permutation(seed, len(rows))[:count].to(rows.device))
