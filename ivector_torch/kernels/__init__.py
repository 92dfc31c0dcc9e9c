"""The few operations that take most of the time.

Each has a plain form in ordinary torch, which is differentiable and exportable and which CUDA uses. Where it pays, a
tuned form for the CPU stands beside it.
"""

import torch
from torch import Tensor


def is_tuned_for(tensor: Tensor) -> bool:
    """Whether the tuned forms apply: on the CPU, while neither gradients nor a graph are being recorded."""
    return tensor.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_compiling()
