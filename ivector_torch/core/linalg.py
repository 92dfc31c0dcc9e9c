"""The decorators that shield our code from the host program, small pieces of linear algebra, and seeded numbers."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from ivector_torch.core.memory import send
from ivector_torch.core.precision import full_precision

P = ParamSpec("P")
T = TypeVar("T")

_SMALL_MATRIX = 256  # rows. This is an estimate, and was not timed on a GPU


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """For what users call: `torch.compile` does not look inside, and new tensors are on the CPU by default."""

    def with_the_cpu_as_default(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.get_default_device().type == "cpu":  # naming a default slows every operation
            return function(*args, **kwargs)
        with torch.device("cpu"):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        may_be_compiling = "torch._dynamo" in sys.modules  # importing it takes a second
        call = torch.compiler.disable(with_the_cpu_as_default) if may_be_compiling else with_the_cpu_as_default
        return call(*args, **kwargs)

    return wrapped


def entry_points(cls: type[T]) -> type[T]:
    """Make each public method of a class an `entry_point`."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(entry_point(member.__func__)))
        elif isinstance(member, FunctionType) and not name.startswith("_"):
            setattr(cls, name, entry_point(member))
    return cls


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Ignore the host's autocast and TF32, and record gradients only if an argument asks for them."""

    @entry_point
    def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        gradients = torch.is_grad_enabled() and any(map(_wants_gradients, (*args, *kwargs.values())))
        with (
            torch.set_grad_enabled(gradients),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            full_precision(),
        ):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        return (function if torch.compiler.is_compiling() else shielded)(*args, **kwargs)

    return wrapped


def fitting(function: Callable[P, T]) -> Callable[P, T]:
    """A kernel that never records gradients."""
    return torch.no_grad()(kernel(function))


def _wants_gradients(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_wants_gradients, value))
    return getattr(value, "requires_grad", False)


def factorization_device(matrix: Tensor) -> torch.device:
    """Where to factorise matrices like this one [R, R] in turn. A small one is not worth the wait for a GPU."""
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
