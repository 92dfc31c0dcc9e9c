"""Settling a training run's options: against each other, the amount of data, the memory and a stored model."""

import dataclasses
from collections.abc import Collection

import pydantic
import torch

from ivector_torch.backend import PLDA
from ivector_torch.errors import InputError
from ivector_torch.frontend import BaseFrontend, Frontend, FrontendOptions, KaldiFrontend, KaldiFrontendOptions
from ivector_torch.frontend.views import views
from ivector_torch.io.sources import StoredFeatures
from ivector_torch.memory import GB, budget_bytes
from ivector_torch.pipeline.config import Recipe, TrainConfig
from ivector_torch.pipeline.survey import Survey
from ivector_torch.system import IVectorSystem

# A stored model has settled these for good.
_FIXED = ("frontend", "ubm", "system", "gender_dependent", "fusion", "tv.rank", "tv.iterations")


def check_keys(config: TrainConfig) -> None:
    """Refuse combinations that leave something out, or that would silently ignore a key."""
    data, stages = config.data, config.adapt.stages
    if not data.train and config.model and (config.adapt.needs_source or not stages):
        raise InputError("data.train is missing: it names the source data, on which the back end is trained again")
    if not data.train and not config.model and (data.adapt or data.eval or data.trials):
        raise InputError("data.train is missing: it names the source data, and the synthetic corpus is never mixed in")
    if (data.train or config.model) and stages and not data.adapt:
        raise InputError(f"data.adapt is missing: +adapt={stages[0]} needs unlabelled data from the new domain")
    if data.adapt and not stages:
        raise InputError("data.adapt is set but no method is: add +adapt=auto, iterative, concat or combined")
    if config.ubm.shortlist and config.system.kind == "gmm_ubm":
        raise InputError("ubm.shortlist is for statistics, and system=gmm_ubm scores frames: see system.top_gaussians")
    if data.trials and not data.eval:
        raise InputError("data.eval is missing: it names the audio of data.trials")


def own_recipe(config: TrainConfig) -> Recipe:
    return Recipe(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Recipe)})


def inherited_recipe(config: TrainConfig, stored: IVectorSystem, chosen: Collection[str]) -> Recipe:
    """The stored model's recipe, except for the adaptation and for the keys or groups that the user has `chosen`."""
    wanted = dataclasses.asdict(own_recipe(config))
    try:
        merged = dataclasses.asdict(Recipe(**stored.info.get("recipe", {}))) | {"adapt": wanted["adapt"]}
    except (pydantic.ValidationError, TypeError) as error:
        raise InputError(f"{config.model}: its recipe is damaged, or needs a newer release: {error}") from None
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


def changes_scoring(recipe: Recipe, stored: IVectorSystem) -> bool:
    before = Recipe(**stored.info.get("recipe", {}))
    return (recipe.backend, recipe.norm) != (before.backend, before.norm)


def with_sizes(recipe: Recipe, source: Survey, others: list[Survey]) -> tuple[Recipe, list[BaseFrontend]]:
    """Fill in what was left to the data: the front ends, their sample rate, the number of Gaussians and the rank."""
    if source.kind == "embeddings":
        return dataclasses.replace(recipe, fusion=False), []
    can_fuse = source.kind == "audio" and recipe.system.kind == "ivector" and not recipe.gender_dependent
    if recipe.fusion and not can_fuse:
        raise InputError("fusion=true needs audio, system=ivector and gender_dependent=false")
    options, fusion = recipe.frontend, recipe.fusion
    if fusion is None:
        usual = options in (FrontendOptions(sample_rate=rate) for rate in (None, 8000, 16000))
        fusion = can_fuse and usual and recipe.tv.rank is None
    frontends: list[BaseFrontend]
    if isinstance(first := source.readable[0][0].source, StoredFeatures):
        window = 300 if options.normalize else 0
        stored = KaldiFrontendOptions(
            statics=max(1, first.features.read().shape[-1]),
            delta_order=options.deltas,
            delta_window=options.delta_window,
            cmn_window=window,
        )
        frontends = [KaldiFrontend(stored)]
    else:
        lowest = min(rate for survey in (source, *others) for rate in survey.rates)
        options = dataclasses.replace(options, sample_rate=options.sample_rate or (8000 if lowest < 16000 else 16000))
        frontends = [Frontend(view) for view in (views(options) if fusion else [options])]
    halves = 2 if recipe.gender_dependent else 1
    frames = int(1000 * source.seconds / options.hop_ms) // halves
    # Fused views gain nothing from as many Gaussians as a single system has.
    components = recipe.ubm.components_for(frames // 2 if fusion and not recipe.ubm.components else frames)
    rank = recipe.tv.rank_for(len(source.readable) // halves, components * min(f.options.dimension for f in frontends))
    ubm, tv = dataclasses.replace(recipe.ubm, components=components), dataclasses.replace(recipe.tv, rank=rank)
    return dataclasses.replace(recipe, frontend=options, fusion=fusion, ubm=ubm, tv=tv), frontends


def check_adaptable(recipe: Recipe, source: Survey | None, new: Survey, stored: IVectorSystem | None) -> None:
    adapt, kinds = recipe.adapt, {survey.kind for survey in (source, new) if survey}
    if recipe.system.kind != "ivector":
        raise InputError(
            f"+adapt={adapt.stages[0]} adapts an i-vector system, and system={recipe.system.kind} has none"
        )
    if adapt.method != "none" and "embeddings" in kinds:
        raise InputError(f"+adapt={adapt.method} adapts T, which embeddings cannot do. They can take +adapt=auto")
    if adapt.channel and kinds != {"audio"}:
        raise InputError("+adapt=channel needs audio in data.train and data.adapt")
    if recipe.gender_dependent and "embeddings" in kinds:
        raise InputError("adapting a gender-dependent system needs audio, to tell the genders apart")
    if stored and not source and changes_scoring(recipe, stored):
        raise InputError("data.train is missing: another backend= or norm= is trained on it")
    has_plda = stored is not None and isinstance(stored.scorer, PLDA)
    if source and (stored is None or changes_scoring(recipe, stored) or adapt.needs_source or adapt.method != "none"):
        has_plda = "plda" in recipe.backend.kind and any(utterance.speaker for utterance, _ in source.readable)
    if adapt.needs_plda and not has_plda:
        raise InputError("+adapt=kaldi, coral_plus and cluster need a PLDA back end, trained on labelled speakers")
    if len(new.readable) < 2:
        raise InputError(f"data.adapt has {len(new.readable)} usable utterance, and adapting needs at least 2")


def check_feasible(recipe: Recipe, utterances: int, dimension: int, device: torch.device) -> None:
    """Refuse, before the work starts, sizes that cannot fit in memory."""
    kind, components, rank = recipe.system.kind, recipe.ubm.components or 1, recipe.tv.rank or 1
    supervector = components * dimension
    if kind == "ivector":
        # One packed R×R matrix per Gaussian, in training and in extraction, and a few copies of T.
        widest = recipe.adapt.adapted_rank(rank)
        needed = 4 * (components * widest**2 // 2 + 4 * supervector * widest)
        keys = f"ubm.components={components} and tv.rank={rank}"
    else:
        needed = 0 if kind == "gmm_ubm" else 4 * 4 * supervector * utterances
        keys = f"system={kind}, ubm.components={components} and {utterances:,} utterances"
    if needed > budget_bytes(device):
        raise InputError(
            f"{keys} need about {needed / GB:.1f} GB on {device}; the budget is {budget_bytes(device) / GB:.1f} GB. "
            "Lower one of them, or raise memory= if the machine has more"
        )
