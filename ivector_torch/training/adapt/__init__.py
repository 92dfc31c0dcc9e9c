"""Adapting a whole system to a new domain, from unlabelled data: the chosen stages in turn, and then a calibration."""

import importlib
import pkgutil

from ivector_torch.backend import PLDA
from ivector_torch.core.errors import InputError
from ivector_torch.model.domain import confined
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import embed_dataset, require_one_extractor
from ivector_torch.training.adapt.stages import Adaptation, Need, Stage
from ivector_torch.training.extractors import with_copies
from ivector_torch.training.fit import by_guessed_gender, by_labelled_gender, halves_of, join_halves, refit
from ivector_torch.training.recipe import Recipe, stored_recipe, with_history

for _module in pkgutil.iter_modules(__path__):  # A stage is known once its module is imported.
    importlib.import_module(f"{__name__}.{_module.name}")


def adapt(system: IVectorSystem, new: Dataset, source: Dataset | None, recipe: Recipe) -> IVectorSystem:
    """By the stages of `recipe.adapt`. Their notes go into the result's `info`."""
    check_adaptable(recipe, source, new, system)
    require_one_extractor(system, [*new.utterances, *(source.utterances if source else [])])
    new.warn_if_narrow(system)
    if source and changes_scoring(recipe, system):
        system = refit(system, source, recipe)
    jobs = _jobs(system, new, source, recipe)
    adapted = join_halves([_run_stages(job) for job in jobs])
    if len(jobs) > 1:  # each half knows only its own gender's part of the domain
        embeddings = embed_dataset(new, adapted.embedders, adapted.detector).embeddings
        former = join_halves([job.former() for job in jobs])
        adapted = confined(adapted, former, embeddings) if adapted.calibrated else adapted.replace(domain=None)
    seen = list(dict.fromkeys(digest for job in jobs for digest in job.subspace_data))
    notes = [note for job in jobs for note in job.notes]
    result = with_history(adapted, system.info, recipe, [source, new] if source else [new], seen, notes)
    return result.replace(info=result.info | adapted.info)  # with what the stages recorded


def _chosen_stages(recipe: Recipe) -> list[Stage]:
    """In the order in which they run."""
    stages = [kind(recipe) for kind in sorted(Stage.kinds, key=lambda kind: kind.order)]
    if unknown := set(recipe.adapt.stages) - {stage.name for stage in stages}:
        raise InputError(f"+adapt={min(unknown)}: conf/adapt offers it, but no stage has that name")
    return [stage for stage in stages if stage.is_chosen]


def _run_stages(job: Adaptation) -> IVectorSystem:
    system = job.unshifted
    for stage in _chosen_stages(job.recipe):
        system = stage.apply(system, job)
    return system


def _jobs(system: IVectorSystem, new: Dataset, source: Dataset | None, recipe: Recipe) -> list[Adaptation]:
    """One, or one for each half of a gender-dependent system."""
    halves = halves_of(system.replace(domain=None) if system.gender_dependent else system)
    is_split = len(halves) > 1
    sources = by_labelled_gender(source) if is_split and source else [source] * len(halves)
    domains = by_guessed_gender(new, system) if is_split else [new]
    seen = system.info.get("subspace_data", [])
    return [
        Adaptation(labelled and with_copies(labelled, recipe, half), domain, recipe, seen, half.replace(info={}))
        for half, labelled, domain in zip(halves, sources, domains, strict=True)
    ]


def changes_scoring(recipe: Recipe, system: IVectorSystem) -> bool:
    before = stored_recipe(system.info)
    return (recipe.backend, recipe.norm) != (before.backend, before.norm)


def check_adaptable(recipe: Recipe, source: Dataset | None, new: Dataset, system: IVectorSystem | None) -> None:
    """Refuse a run that lacks what a stage needs. Without `system`, for the one about to be trained on `source`."""
    stages, kinds = _chosen_stages(recipe), {dataset.kind for dataset in (source, new) if dataset}
    if not stages:
        raise InputError("no method of adapting is chosen: use auto, iterative, concat or combined")
    if recipe.system.kind != "ivector":
        name = recipe.adapt.stages[0]
        raise InputError(f"+adapt={name} adapts an i-vector system, and system={recipe.system.kind} has none")
    if len(kinds) > 1 and (system is None or "embeddings" in kinds) and source:
        raise InputError(
            f"the data must all be of one kind, but {source.name} is {source.kind}, {new.name} is {new.kind}"
        )
    no_source = "data.train is missing (source= in Python): the back end is trained again on the source"
    if system and changes_scoring(recipe, system) and not source:
        raise InputError(no_source)

    is_retrained = any(stage.needs & (Need.SOURCE | Need.SUBSPACE) for stage in stages)
    if source and (system is None or is_retrained or changes_scoring(recipe, system)):
        has_plda = "plda" in recipe.backend.kind and source.labelled
    else:
        has_plda = system is not None and isinstance(system.scorer, PLDA)
    for stage in stages:
        if Need.SUBSPACE in stage.needs and "embeddings" in kinds:
            raise InputError(f"+adapt={stage.name} adapts T, which embeddings cannot do. They can take +adapt=auto")
        if Need.SOURCE in stage.needs and not source:
            raise InputError(no_source)
        if Need.AUDIO in stage.needs and kinds != {"audio"}:
            raise InputError(f"+adapt={stage.name} needs audio in data.train and data.adapt")
        if Need.PLDA in stage.needs and not has_plda:
            raise InputError(f"+adapt={stage.name} needs a PLDA back end, trained on labelled speakers")
        if system:
            stage.check(system, new.run.device)
    if len(new.entries) < 2:
        raise InputError(f"{new.name} has {len(new.entries)} usable utterance, and adapting needs at least 2")
