"""The recipe holds every option that decides a model, and a model's `info` records it with the data.

Keys and groups compose into a recipe here as they do on the command line, with no need of Hydra. What a recipe leaves
to the data is settled here too: the sample rate, the front ends, the Gaussians and the rank.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Annotated, Any, Literal

import torch
import yaml
from pydantic import Field

from ivector_torch.adaptation import AdaptOptions
from ivector_torch.backend import BackendOptions, NormOptions
from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import GB, budget_bytes
from ivector_torch.core.options import CONF, option_set, validate
from ivector_torch.frontend import BaseFrontend, Frontend, FrontendOptions, KaldiFrontend, KaldiFrontendOptions
from ivector_torch.gmm import UBMOptions
from ivector_torch.io.lists.corpus import StoredFeatures
from ivector_torch.model.baselines import SystemOptions
from ivector_torch.model.embedders import Role
from ivector_torch.model.extraction import reads_embeddings
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import ALL_VIEWS, for_bands
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import require_one_extractor
from ivector_torch.tv import SubspaceOptions

Keys = dict[str, Any]  # by their dotted names, such as {"tv.rank": 50}

_GROUPS = ("system", "frontend", "backend", "norm", "adapt")
# In a trained model, these cannot change.
_SETTLED = ("frontend", "ubm", "system", "gender_dependent", "fusion", "speech_detector", "tv.rank", "tv.iterations")
_BEFORE_THESE_KEYS = {"augmentation": 0, "speech_detector": "energy"}  # what a model that does not record them had
_NARROW_SHARE = 0.25  # fewer narrow-band recordings than this are strays, which should not cost the rest their band
_COPIES, _COPIED_UTTERANCES = (1.5, 3.0), 5000  # Each utterance gets copies in this range, for about so many in all.
# With copies and so many rows for each dimension, T needs only a sample of this size and one EM iteration.
_PLENTIFUL_ROWS, _SAMPLED_ROWS = 65, 45
_FRAMES_PER_SECOND = 100  # as the UBM's options count them
_SPARSE_HOP_SECONDS = 0.02  # With fewer frames than this gives, a lower rank did as well on the development trials.
_SPARSE_RANK = 0.7  # the share of the rank that a single view of such frames has
_SMALL_COMPONENTS, _SMALL_RANK = 0.5, 0.85  # Fused views have these shares, and a small one among them has both again.
_LEAST_REDUCED = 64, 50  # The first reduction stops at these sizes, which cost little.


@option_set
class Recipe:
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0  # of every random choice
    gender_dependent: bool = False  # one system and cohort per gender, from spk2gender
    fusion: bool | None = None  # of several views. None: unless tv.rank or the front end is set, or it does not apply
    # copies of each utterance through simulated channels. None: for i-vectors from audio, 3 or in a large corpus fewer
    augmentation: Annotated[float, Field(ge=0, le=100)] | None = None
    # neural tells speech from other sound; energy is faster. None: neural, unless a key of the energy detector is set
    speech_detector: Literal["neural", "energy"] | None = None
    calibration_folds: Annotated[int, Field(ge=0, le=4)] = 4  # each holds out a quarter of the speakers; 0: none
    system: SystemOptions = field(default_factory=SystemOptions)
    frontend: FrontendOptions = field(default_factory=FrontendOptions)
    ubm: UBMOptions = field(default_factory=UBMOptions)
    tv: SubspaceOptions = field(default_factory=SubspaceOptions)
    adapt: AdaptOptions = field(default_factory=AdaptOptions)
    backend: BackendOptions = field(default_factory=BackendOptions)
    norm: NormOptions = field(default_factory=NormOptions)

    def without_adaptation(self) -> "Recipe":
        """How halves are read is kept, since it belongs to a paper's recipe and not to one run."""
        return dataclasses.replace(self, adapt=AdaptOptions(posterior=self.adapt.posterior))


def flattened(values: Mapping[str, Any], prefix: str = "") -> Keys:
    keys: Keys = {}
    for name, value in values.items():
        keys |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return keys


def nested(keys: Keys) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in keys.items():
        section, dot, name = key.partition(".")
        values[section] = values.get(section, {}) | {name: value} if dot else value
    return values


def keys_of(recipe: Recipe) -> Keys:
    """Of a recipe, or of a command's options that include one."""
    values = dataclasses.asdict(recipe)
    return flattened({field.name: values[field.name] for field in dataclasses.fields(Recipe)})


def expand_groups(options: Mapping[str, Any]) -> Keys:
    """Every key that `options` sets. As on the command line, a key overrides a recipe, and a recipe its groups."""
    keys = flattened({name.lstrip("+"): value for name, value in options.items()})
    defaults, choice = keys_of(Recipe()), keys.pop("recipe", None)
    recipe = merged_choices("recipe", choice) if choice else {}
    lines = recipe.pop("defaults", [])  # Hydra's list of the groups that the recipe chooses
    choices = {group.removeprefix("override /"): name for line in lines for group, name in line.items()}
    grouped = defaults.copy() if choice else {}
    for group in _GROUPS:
        if names := keys.pop(group, None) or choices.get(group):
            grouped |= {key: value for key, value in defaults.items() if key.startswith(f"{group}.")}
            grouped |= flattened({group: merged_choices(group, names)})
    return grouped | recipe | keys


def merged_choices(group: str, chosen: str | Sequence[str]) -> Keys:
    """What a group's files set. Only `adapt` takes several choices, and no two of them may set one key differently."""
    names = [chosen] if isinstance(chosen, str) else list(dict.fromkeys(chosen))
    files = {path.stem: path for path in sorted((CONF / group).glob("*.yaml"))}
    shown = f"{group}={names[0]}" if len(names) == 1 else f"{group}=[{','.join(map(str, names))}]"
    if not set(names) <= set(files):
        raise InputError(f"{shown}: choose from {', '.join(files)}")
    if len(names) > 1 and group != "adapt":
        raise InputError(f"{shown}: {group} takes one choice")
    keys, setters = Keys(), dict[str, str]()
    for name in names:
        for key, value in flattened(yaml.safe_load(files[name].read_bytes())).items():
            if keys.setdefault(key, value) != value:
                raise InputError(f"{shown}: {setters[key]} and {name} both set {group}.{key}, so cannot be combined")
            setters[key] = name
    return keys


def recipe_of(keys: Keys) -> Recipe:
    return validate(Recipe, nested(keys))


def stored_recipe(info: Mapping[str, Any]) -> Recipe:
    """How a model was trained, without the adaptation that it may have had since."""
    try:
        return recipe_of(_BEFORE_THESE_KEYS | flattened(info.get("recipe", {}))).without_adaptation()
    except InputError as error:
        raise InputError(f"the model's recipe is damaged, or needs a newer release: {error}") from None


def inherited_recipe(info: Mapping[str, Any], keys: Keys) -> Recipe:
    """A trained model's recipe with `keys` changed. Those that its UBM and T have settled cannot change."""
    before = keys_of(stored_recipe(info))
    wanted = keys_of(recipe_of(before | keys))
    if before["tv.damping"] == 0 and "adapt.posterior" not in flattened(info.get("recipe", {})):
        before["adapt.posterior"] = "joint"  # Before that key, no damping meant the published algorithms.
    wanted |= {key: before[key] for key in ("augmentation", "adapt.posterior") if wanted[key] is None}
    for key in keys:
        if {key, key.partition(".")[0]} & set(_SETTLED) and wanted[key] != before[key]:
            if wanted[key] is not None:
                raise InputError(
                    f"{key}={wanted[key]}: the model was trained with {before[key]}, and is not trained again"
                )
            wanted[key] = before[key]
    return recipe_of(wanted)


def with_history(
    system: IVectorSystem,
    earlier: Mapping[str, Any],
    recipe: Recipe,
    datasets: Sequence[Dataset],
    subspace_data: Sequence[str],
    notes: Sequence[str] = (),
) -> IVectorSystem:
    """`subspace_data` holds the id digests of the datasets that T was trained on, unless it has seen others since."""
    info: dict[str, Any] = {
        "recipe": json.loads(json.dumps(dataclasses.asdict(recipe))),  # as it will be after saving and loading
        "data": earlier.get("data", {}) | {dataset.name: _summary(dataset) for dataset in datasets},
        "precision": datasets[0].run.precision,
        "subspace_data": list(subspace_data),
        "notes": list(notes),
    }
    if "credit" in earlier:  # for the speech that trained it, whose licence may ask for that
        info["credit"] = earlier["credit"]
    utterances = (utterance for dataset in datasets for utterance in dataset.utterances)
    if reads_embeddings(system):
        info["embeddings_extractor"] = earlier.get("embeddings_extractor") or require_one_extractor(None, utterances)
    return system.replace(info=info)


def _summary(dataset: Dataset) -> dict[str, object]:
    speakers = {utterance.speaker for utterance in dataset.utterances} - {None}
    hours = dataset.seconds / 3600
    return {"kind": dataset.kind, "utterances": len(dataset.entries), "speakers": len(speakers), "hours": hours}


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
