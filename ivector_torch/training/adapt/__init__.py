"""Adapting a whole system to a new domain, from unlabelled data."""

from ivector_torch.backend import PLDA
from ivector_torch.core.errors import InputError
from ivector_torch.model.embedders import IVectorExtractor
from ivector_torch.model.extraction import analyzer_of
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import require_one_extractor
from ivector_torch.training import genders
from ivector_torch.training.adapt.auto import adapt_automatically, calibrated_for_new_domain
from ivector_torch.training.adapt.stages import Adaptation, adapt_extractors, adapt_scorers
from ivector_torch.training.adapt.subspace import centred
from ivector_torch.training.backends import with_source_rank
from ivector_torch.training.extractors import with_copies
from ivector_torch.training.fit import refit
from ivector_torch.training.recipe import Recipe, stored_recipe, with_history
from ivector_torch.training.sizes import require_room_for_subspace


def adapt(system: IVectorSystem, new: Dataset, source: Dataset | None, recipe: Recipe) -> IVectorSystem:
    """By the stages of `recipe.adapt`. Their notes and the measured shifts go into the result's `info`."""
    check_adaptable(recipe, source, new, system)
    require_one_extractor(system, [*new.utterances, *(source.utterances if source else [])])
    if new.kind == "audio" and new.run.world.leads:
        analyzer_of(system).warn_if_narrow(new.rates)
    if source and changes_scoring(recipe, system):
        system = refit(system, source, recipe)
    recipe = with_source_rank(recipe, system)
    halves, seen = genders.halves_of(system), system.info.get("subspace_data", [])
    sources: list[Dataset | None] = [source] * len(halves)
    if len(halves) > 1 and source:
        sources[:] = genders.by_labelled_gender(source)
    results = []
    for half, own_source, own_new in zip(
        halves, sources, genders.by_guessed_gender(new, system) if len(halves) > 1 else [new], strict=True
    ):
        is_seen = own_source is not None and own_source.kind != "embeddings" and own_source.id_digest in seen
        state = Adaptation(half, own_source and with_copies(own_source, recipe, half), own_new, recipe, is_seen)
        state = adapt_automatically(state) if recipe.adapt.auto else adapt_scorers(centred(adapt_extractors(state)))
        results.append(calibrated_for_new_domain(state))
    return with_history(
        genders.joined([result.system for result in results]),
        system.info,
        recipe,
        [dataset for dataset in (source, new) if dataset],
        [result.source.id_digest for result in results if result.source and result.trained_on_source],
        [note for result in results for note in result.notes],
        {moment: shift for result in results for moment, shift in result.shifts.items()},
    )


def changes_scoring(recipe: Recipe, system: IVectorSystem) -> bool:
    before = stored_recipe(system.info)
    return (recipe.backend, recipe.norm) != (before.backend, before.norm)


def check_adaptable(recipe: Recipe, source: Dataset | None, new: Dataset, system: IVectorSystem | None) -> None:
    """Without `system`, this is for the one that is about to be trained on `source`."""
    options, kinds = recipe.adapt, {dataset.kind for dataset in (source, new) if dataset}
    if not options.stages:
        raise InputError("no method of adapting is chosen: use auto, iterative, concat or combined")
    if recipe.system.kind != "ivector":
        raise InputError(
            f"+adapt={options.stages[0]} adapts an i-vector system, and system={recipe.system.kind} has none"
        )
    if len(kinds) > 1 and (system is None or "embeddings" in kinds) and source:
        raise InputError(
            f"the data must all be of one kind, but {source.name} is {source.kind}, {new.name} is {new.kind}"
        )
    if options.method != "none" and "embeddings" in kinds:
        raise InputError(f"+adapt={options.method} adapts T, which embeddings cannot do. They can take +adapt=auto")
    if not source and (options.needs_source or (system and changes_scoring(recipe, system))):
        raise InputError("data.train is missing (source= in Python): the back end is trained again on the source")
    if options.channel and kinds != {"audio"}:
        raise InputError("+adapt=channel needs audio in data.train and data.adapt")
    has_plda = system is not None and isinstance(system.scorer, PLDA)
    if source and (
        system is None or changes_scoring(recipe, system) or options.needs_source or options.method != "none"
    ):
        has_plda = "plda" in recipe.backend.kind and source.labelled
    if options.needs_plda and not has_plda:
        raise InputError("+adapt=kaldi, coral_plus and cluster need a PLDA back end, trained on labelled speakers")
    if len(new.entries) < 2:
        raise InputError(f"{new.name} has {len(new.entries)} usable utterance, and adapting needs at least 2")
    if system and options.method != "none":
        subspaces = [embedder.subspace for embedder in system.embedders if isinstance(embedder, IVectorExtractor)]
        if not subspaces:
            raise InputError(f"+adapt={options.method} adapts T, and this system has none. It can take +adapt=auto")
        for components, dimension, rank in (subspace.matrix.shape for subspace in subspaces):
            require_room_for_subspace(components, dimension, options.adapted_rank(rank), new.run.device)
