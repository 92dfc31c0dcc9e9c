"""The compact form in which the bundled model stores its large tensors."""

from typing import Any

import torch
from torch import Tensor

from ivector_torch.core.model import Model

_LEAST_VALUES = 2000  # a smaller tensor is not worth rounding


class Quantized(Model):
    """Stands for the tensor codes × steps, and becomes that when it is loaded."""

    codes: Tensor  # integers
    steps: Tensor  # one for each row of the codes, or one for all

    def __init__(self, codes: Tensor, steps: Tensor) -> None:
        super().__init__(codes=codes, steps=steps)

    @staticmethod
    def of(values: Tensor, dtype: torch.dtype, by_row: bool) -> "Quantized":
        largest = values.abs().amax(-1, keepdim=True) if by_row else values.abs().max()
        steps = largest.clamp_min(1e-12) / torch.iinfo(dtype).max
        return Quantized((values / steps).round().to(dtype), steps)

    def values(self) -> Tensor:
        return self.codes * self.steps


def quantized(node: Any, tensors: dict[str, Tensor]) -> Any:
    """A stored model's description with T in 8 bits and the back ends' matrices in 16. `tensors` changes to match.

    T is estimated far less precisely than that. The matrices have a single step, which keeps them symmetric.
    """
    if isinstance(node, list):
        return [quantized(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if (name := node.get("tensor")) is None:
        return {key: quantized(value, tensors) for key, value in node.items()}
    if (values := tensors.get(name)) is not None:  # a shared tensor is met twice
        is_subspace = values.dim() == 3
        if values.numel() < _LEAST_VALUES or not (is_subspace or values.dtype == torch.float64):
            return node
        parts = Quantized.of(tensors.pop(name), torch.int8 if is_subspace else torch.int16, is_subspace).arguments()
        tensors.update({f"{name}.{key}": part for key, part in parts.items()})
    return {"type": "Quantized", "codes": {"tensor": f"{name}.codes"}, "steps": {"tensor": f"{name}.steps"}}
