"""The recipe holds every option that decides a model, and a model's `info` records it with the data.

Keys and groups compose into a recipe here as they do on the command line, with no need of Hydra.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field

from ivector_torch.adaptation import AdaptOptions
from ivector_torch.backend import BackendOptions, NormOptions
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import CONF, option_set, validate
from ivector_torch.frontend import FrontendOptions
from ivector_torch.gmm import UBMOptions
from ivector_torch.model.baselines import SystemOptions
from ivector_torch.model.extraction import reads_embeddings
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import require_one_extractor
from ivector_torch.tv import SubspaceOptions

Keys = dict[str, Any]  # by their dotted names, such as {"tv.rank": 50}

_GROUPS = ("system", "frontend", "backend", "norm", "adapt")
# In a trained model, these cannot change.
_SETTLED = ("frontend", "ubm", "system", "gender_dependent", "fusion", "speech_detector", "tv.rank", "tv.iterations")
_BEFORE_THESE_KEYS = {"augmentation": 0, "speech_detector": "energy"}  # what a model that does not record them had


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
