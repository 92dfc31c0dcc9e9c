"""Small pieces of linear algebra, seeded random numbers, and the decorators that control gradients."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from ivector_torch.core.memory import send
from ivector_torch.core.precision import full_precision

P = ParamSpec("P")
T = TypeVar("T")

_SMALL_MATRIX = 256  # rows. This is an estimate, and was not timed on a GPU


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Ignore the host's autocast and TF32, and record gradients only if an argument asks for them."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        gradients = torch.is_grad_enabled() and any(map(_wants_gradients, (*args, *kwargs.values())))
        with (
            torch.set_grad_enabled(gradients),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            full_precision(),
        ):
            return function(*args, **kwargs)

    return wrapped


def fitting(function: Callable[P, T]) -> Callable[P, T]:
    """A kernel that never records gradients."""
    return torch.no_grad()(kernel(function))


def _wants_gradients(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_wants_gradients, value))
    return getattr(value, "requires_grad", False)


def home_of_chains(matrix: Tensor) -> torch.device:
    """Where to run a chain of factorisations of matrices like this one [R, R].

    A GPU makes the host wait for each of them, and a small one is too little work to make up for that.
    """
    return torch.device("cpu") if len(matrix) <= _SMALL_MATRIX else matrix.device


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
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, send(groups, values.device), values)


def seeded_normal(seed: int, like: Tensor, *shape: int) -> Tensor:
    """Standard normal values that are the same on every device, and leave the global generator alone."""
    return send(torch.randn(shape, generator=torch.Generator().manual_seed(seed)), like.device).to(like.dtype)


def seeded_permutation(seed: int, count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def seeded_sample(seed: int, rows: Tensor, count: int) -> Tensor:
    """`count` of the rows, or all if there are fewer, in a random order."""
    return rows.index_select(0, send(seeded_permutation(seed, len(rows))[:count], rows.device))
