"""Products between first-order statistics [B, C, D] and T [C, D, R], a block of Gaussians at a time."""

import functools

import torch
from torch import Tensor

from ivector_torch.core.memory import block_size
from ivector_torch.core.parallel import MAX_TASKS, for_blocks, map_blocks
from ivector_torch.core.spans import spans
from ivector_torch.kernels import is_tuned_for
from ivector_torch.kernels.products import matmul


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
