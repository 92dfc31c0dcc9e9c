"""Settling a training run's options: against each other, the amount of data, the memory and a stored model."""

import dataclasses
from collections.abc import Collection
from typing import Any

import pydantic
import torch

from ivector_torch.errors import InputError
from ivector_torch.memory import GB, budget_bytes
from ivector_torch.pipeline.config import Recipe, TrainConfig
from ivector_torch.pipeline.dataset import Survey
from ivector_torch.system import IVectorSystem

# A stored model has settled these for good.
_FIXED = ("frontend", "ubm", "system", "gender_dependent", "tv.rank", "tv.iterations")


def check_keys(config: TrainConfig) -> None:
    """Refuse combinations that leave something out, or that would silently ignore a key."""
    data, method = config.data, config.adapt.method
    if not data.train and (config.model or data.adapt or data.eval or data.trials):
        why = (
            "the back end is trained again on the source" if config.model else "the synthetic corpus is never mixed in"
        )
        raise InputError(f"data.train is missing: it names the source audio, and {why}")
    if data.train and method != "none" and not data.adapt:
        raise InputError(f"data.adapt is missing: +adapt={method} needs unlabelled audio from the new domain")
    if data.adapt and method == "none":
        raise InputError("data.adapt is set but no method is: add +adapt=iterative, concat or combined")
    if data.trials and not data.eval:
        raise InputError("data.eval is missing: it names the audio of data.trials")


def own_recipe(config: TrainConfig) -> Recipe:
    return Recipe(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Recipe)})


def inherited_recipe(config: TrainConfig, stored: IVectorSystem, chosen: Collection[str]) -> Recipe:
    """The stored model's recipe, except for the adaptation and for the keys or groups that the user has `chosen`."""
    if "recipe" not in stored.info:
        return own_recipe(config)
    wanted = dataclasses.asdict(own_recipe(config))
    try:
        merged = dataclasses.asdict(Recipe(**stored.info["recipe"])) | {"adapt": wanted["adapt"]}
    except (pydantic.ValidationError, TypeError) as error:
        raise InputError(f"{config.model}: its recipe is damaged: {error}") from None
    for section, value in wanted.items():
        for name, new in value.items() if isinstance(value, dict) else [("", value)]:
            key = f"{section}.{name}".rstrip(".")
            holder, slot = (merged[section], name) if name else (merged, section)
            if not {key, section, "recipe"} & set(chosen) or new == holder[slot]:
                continue
            if not {key, section} & set(_FIXED):
                holder[slot] = new
            elif new is not None:
                raise InputError(
                    f"{key}={new}: {config.model} was trained with {holder[slot]}, and is not trained again"
                )
    return Recipe(**merged)


def with_sizes(recipe: Recipe, source: Survey, others: list[Survey]) -> Recipe:
    """Fill in the sample rate, the number of Gaussians and the rank where they were left to the data."""
    lowest = min(rate for survey in (source, *others) for rate in survey.rates)
    frontend = dataclasses.replace(
        recipe.frontend, sample_rate=recipe.frontend.sample_rate or (8000 if lowest < 16000 else 16000)
    )
    systems = 2 if recipe.gender_dependent else 1
    components = recipe.ubm.components_for(int(1000 * source.seconds / frontend.hop_ms) // systems)
    rank = recipe.tv.rank_for(len(source.readable) // systems, components * frontend.dimension)
    sizes: dict[str, Any] = {
        "ubm": dataclasses.replace(recipe.ubm, components=components),
        "tv": dataclasses.replace(recipe.tv, rank=rank),
    }
    return dataclasses.replace(recipe, frontend=frontend, **sizes)


def check_feasible(recipe: Recipe, source: Survey, device: torch.device) -> None:
    """Refuse, before the work starts, what the system or the memory cannot do."""
    kind, components, rank = recipe.system.kind, recipe.ubm.components or 1, recipe.tv.rank or 1
    supervector = components * recipe.frontend.dimension
    if kind == "ivector":
        # Two packed R×R matrices per Gaussian while training, one while extracting, and a few copies of T.
        widest = recipe.adapt.adapted_rank(rank)
        needed = 4 * max(
            components * rank**2 + 4 * supervector * rank, components * widest**2 // 2 + 3 * supervector * widest
        )
        keys = f"ubm.components={components} and tv.rank={rank}"
    elif recipe.adapt.method != "none":
        raise InputError(f"+adapt={recipe.adapt.method} adapts an i-vector subspace, and system={kind} has none")
    else:
        needed = 0 if kind == "gmm_ubm" else 4 * 4 * supervector * len(source.readable)
        keys = f"system={kind}, ubm.components={components} and {len(source.readable):,} utterances"
    if needed > budget_bytes(device):
        raise InputError(
            f"{keys} need about {needed / GB:.1f} GB on {device}; the budget is {budget_bytes(device) / GB:.1f} GB. "
            "Lower one of them, or raise memory= if the machine has more"
        )
