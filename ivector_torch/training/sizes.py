"""Settling what a recipe leaves to the data: the sample rate, the front ends, the Gaussians and the rank."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import GB, budget_bytes
from ivector_torch.frontend import BaseFrontend, Frontend, FrontendOptions, KaldiFrontend, KaldiFrontendOptions
from ivector_torch.io.lists.listings import StoredFeatures
from ivector_torch.model.embedders import Role
from ivector_torch.model.views import ALL_VIEWS, for_bands
from ivector_torch.runs.dataset import Dataset
from ivector_torch.training.recipe import Recipe
from ivector_torch.tv import SubspaceOptions

_NARROW_SHARE = 0.25  # fewer narrow-band recordings than this are strays, which should not cost the rest their band
_COPIES, _COPIED_UTTERANCES = (1.5, 3.0), 5000  # Each utterance gets copies in this range, for about so many in all.
# With copies and so many rows for each dimension, T needs only a sample of this size and one EM iteration.
_PLENTIFUL_ROWS, _SAMPLED_ROWS = 65, 45
_FRAMES_PER_SECOND = 100  # as the UBM's options count them
_SPARSE_HOP_SECONDS = 0.02  # With fewer frames than this gives, a lower rank did as well on the development trials.
_SPARSE_RANK = 0.7  # the share of the rank that a single view of such frames has
_SMALL_COMPONENTS, _SMALL_RANK = 0.5, 0.85  # Fused views have these shares, and a small one among them has both again.
_LEAST_REDUCED = 64, 50  # The first reduction stops at these sizes, which cost little.


def with_audio_choices(recipe: Recipe, source: Dataset) -> Recipe:
    """Fill in the augmentation and the speech detector."""
    can_augment = source.kind == "audio" and recipe.system.kind == "ivector"
    if recipe.augmentation and not can_augment:
        raise InputError(f"augmentation={recipe.augmentation:g} needs audio and system=ivector")
    options, usual = recipe.frontend, FrontendOptions()
    is_tuned = (options.speech_margin_db, options.hangover) != (usual.speech_margin_db, usual.hangover)
    copies = min(max(round(_COPIED_UTTERANCES / max(1, len(source.entries)), 1), _COPIES[0]), _COPIES[1])
    augmentation = copies * can_augment if recipe.augmentation is None else recipe.augmentation
    detector = recipe.speech_detector or ("energy" if is_tuned or source.kind != "audio" else "neural")
    return replace(recipe, augmentation=augmentation, speech_detector=detector)


def sample_rate_for(datasets: Sequence[Dataset]) -> int:
    """16 kHz, or 8 kHz if one of the datasets has much audio below 16 kHz."""
    for dataset in datasets:
        narrow = sum(rate < 16000 for rate in dataset.rates.values())
        if narrow >= max(min(2, len(dataset.entries)), _NARROW_SHARE * len(dataset.entries)):
            return 8000
    return 16000


def frontends_for(recipe: Recipe, source: Dataset) -> tuple[Recipe, list[BaseFrontend], list[Role]]:
    options, fusion = recipe.frontend, recipe.fusion
    kinds = source.kind, recipe.system.kind, options.kind
    can_fuse = kinds == ("audio", "ivector", "native") and not recipe.gender_dependent
    if fusion and not can_fuse:
        raise InputError("fusion=true needs audio, system=ivector, frontend.kind=native and gender_dependent=false")
    if isinstance(first := source.utterances[0].source, StoredFeatures):
        stored = KaldiFrontendOptions(
            statics=max(1, first.features.read().shape[-1]),
            delta_order=options.deltas,
            delta_window=options.delta_window,
            cmn_window=300 if options.normalize else 0,
        )
        return replace(recipe, fusion=False), [KaldiFrontend(stored)], [Role()]
    if fusion is None:
        is_usual = options in (FrontendOptions(sample_rate=rate) for rate in (None, 8000, 16000))
        fusion = can_fuse and is_usual and recipe.tv.rank is None
    options = replace(options, sample_rate=options.sample_rate or sample_rate_for([source]))
    recipe = replace(recipe, frontend=options, fusion=fusion)
    if not fusion:
        single = KaldiFrontend(KaldiFrontendOptions.of(options)) if options.kind == "kaldi" else Frontend(options)
        return recipe, [single], [Role()]
    hears_both_bands = recipe.augmentation and (options.sample_rate or 0) >= 16000
    views = [view for view in ALL_VIEWS if hears_both_bands or not view.role.is_telephone]
    return recipe, [Frontend(view.of(options)) for view in views], for_bands([view.role for view in views])


def with_sizes(recipe: Recipe, source: Dataset, frontends: Sequence[BaseFrontend]) -> Recipe:
    halves = 2 if recipe.gender_dependent else 1
    utterances, tv = len(source.entries) // halves, recipe.tv
    components = recipe.ubm.components_for(int(source.seconds * _FRAMES_PER_SECOND) // halves)
    if recipe.fusion and not recipe.ubm.components:
        components = max(min(components, _LEAST_REDUCED[0]), math.ceil(_SMALL_COMPONENTS * components))
    rank = tv.rank_for(utterances, components * min(frontend.dimension for frontend in frontends))
    if frontends[0].hop_seconds > _SPARSE_HOP_SECONDS and not tv.rank:
        rank = max(min(rank, _LEAST_REDUCED[1]), math.ceil((_SMALL_RANK if recipe.fusion else _SPARSE_RANK) * rank))
    copies, sampled = recipe.augmentation or 0, tv.utterances_per_dimension
    if copies and utterances * (1 + copies) >= _PLENTIFUL_ROWS * rank and tv.iterations is None:
        sampled = _SAMPLED_ROWS if sampled == SubspaceOptions().utterances_per_dimension else sampled
        tv = replace(tv, iterations=1, utterances_per_dimension=sampled)
    tv = replace(tv, rank=rank, iterations=tv.iteration_count)
    return replace(recipe, ubm=replace(recipe.ubm, components=components), tv=tv)


def view_recipe(recipe: Recipe, role: Role) -> Recipe:
    """With the sizes of a view in that role."""
    components, rank = recipe.ubm.components or 1, recipe.tv.rank or 1
    ubm = replace(recipe.ubm, components=math.ceil(_SMALL_COMPONENTS * components))
    small = replace(recipe, ubm=ubm, tv=replace(recipe.tv, rank=math.ceil(_SMALL_RANK * rank)))
    return small if role.is_small and recipe.augmentation else recipe


def require_room_for_subspace(components: int, dimension: int, rank: int, device: torch.device) -> None:
    """One R×R matrix per Gaussian, which a CPU packs into half and a GPU keeps twice, and a few copies of T."""
    matrices = 0.5 if device.type == "cpu" else 2
    needed = 4 * components * rank * (matrices * rank + 4 * dimension)
    require_room(needed, f"ubm.components={components} and tv.rank={rank}", device)


def require_room(needed: float, keys: str, device: torch.device) -> None:
    """Refuse, before the work starts, sizes that cannot fit in memory."""
    if needed > budget_bytes(device):
        raise InputError(
            f"{keys} need about {needed / GB:.1f} GB on {device}; the budget is {budget_bytes(device) / GB:.1f} GB. "
            "Lower one of them, or raise memory= if the machine has more"
        )
