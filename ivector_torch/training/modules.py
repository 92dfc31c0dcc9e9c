"""Taking a user's own `nn.Module` into a system."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from ivector_torch.core.errors import InputError
from ivector_torch.frontend.custom import ModuleFrontend, call_module
from ivector_torch.systems.embedders import ModuleEmbedder

EmbedderChoice = nn.Module | Sequence[nn.Module | str] | None  # "ivector" in a list stands for the i-vector system
_TRIAL_SECONDS = 3


def split_embedders(choice: EmbedderChoice) -> tuple[list[nn.Module], bool]:
    """The user's modules, and whether i-vectors are wanted too."""
    listed = ["ivector"] if choice is None else list(choice) if isinstance(choice, list | tuple) else [choice]
    if not listed or not all(isinstance(one, nn.Module) or one == "ivector" for one in listed):
        raise InputError('embedder takes an nn.Module, or a list of modules that may also hold "ivector"')
    return [one for one in listed if isinstance(one, nn.Module)], "ivector" in listed


def rate_of(modules: Sequence[nn.Module], chosen: int | None) -> int | None:
    """A module may state the rate that it needs, as its attribute `sample_rate`."""
    rates = {getattr(module, "sample_rate", None) for module in modules} | {chosen}
    if len(known := sorted(int(rate) for rate in rates if rate)) > 1:
        raise InputError(f"a system has one sample rate, but its modules and frontend.sample_rate ask for {known}")
    return known[0] if known else None


def as_frontend(module: nn.Module, rate: int, device: torch.device) -> ModuleFrontend:
    own, width = _frozen_copy(module, rate, device, 2)
    return ModuleFrontend(own, rate, width).to(device)


def as_embedder(module: nn.Module, rate: int, device: torch.device) -> ModuleEmbedder:
    own, width = _frozen_copy(module, rate, device, 1)
    return ModuleEmbedder(own, rate, width).to(device)


def _frozen_copy(module: nn.Module, rate: int, device: torch.device, dimensions: int) -> tuple[nn.Module, int]:
    """With the width of its output. The user's module stays as it is."""
    own = copy.deepcopy(module).to(device, torch.float32).eval().requires_grad_(False)
    noise = 0.1 * torch.randn(_TRIAL_SECONDS * rate, generator=torch.Generator().manual_seed(0)).to(device)
    return own, call_module(own, noise, noise, dimensions).shape[-1]
