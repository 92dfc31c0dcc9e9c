"""Training a whole system on a source dataset, with any modules of the user's own.

A gender-dependent system is two whole systems, each trained or adapted by itself, behind a `GenderRouter`.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ivector_torch.backend.scorer import number_speakers, require_trainable
from ivector_torch.core.errors import InputError, warn
from ivector_torch.frontend import BaseFrontend, EnergyDetector, SileroDetector, SpeechDetector
from ivector_torch.frontend.frontend import ModuleFrontend, call_module
from ivector_torch.model import embedders
from ivector_torch.model.embedders import Embedder, FrameExtractor, ModuleEmbedder, Role, StatisticsExtractor
from ivector_torch.model.scoring import marked_calibrated
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import GENDERS, Combiner, GenderRouter, WeightedSum
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import embed_dataset, require_one_extractor
from ivector_torch.training import recipe as recipes
from ivector_torch.training.backends import train_backends
from ivector_torch.training.extractors import train_subspaces, train_ubms, with_copies
from ivector_torch.training.recipe import Recipe

EmbedderChoice = nn.Module | Sequence[nn.Module | str] | None  # "ivector" in a list stands for the i-vector system
_TRIAL_SECONDS = 3


class Plan(NamedTuple):
    """All that is decided, and all that can be refused, before the long work starts."""

    recipe: Recipe  # with its sizes filled in
    frontends: list[BaseFrontend]  # each gets a UBM
    detector: SpeechDetector | None
    ready: list[Embedder]  # those that need no training
    roles: Sequence[Role] = ()  # of the front ends


def plan(source: Dataset, recipe: Recipe, frontend: nn.Module | None = None, embedder: EmbedderChoice = None) -> Plan:
    _check_source(source, recipe)
    networks, wants_ivectors = _split_embedders(embedder)
    if not wants_ivectors:  # A back end that stays near the cosine gains nothing by copies.
        recipe = dataclasses.replace(recipe, augmentation=recipe.augmentation or 0)
    recipe = recipes.with_audio_choices(recipe, source)
    modules, device, kind = [*networks, *filter(None, [frontend])], source.run.device, recipe.system.kind
    if modules and (source.kind != "audio" or (networks and (kind != "ivector" or recipe.gender_dependent))):
        raise InputError("a module of your own needs audio; as an embedder, also system=ivector and one system for all")
    if modules and source.run.shares_cache:
        raise InputError("a shared cache cannot tell when the code of your module changes: leave `cache` out")
    if frontend is not None and not wants_ivectors:
        raise InputError('a front end is for i-vectors: add "ivector" to the list of embedders')
    if source.kind == "embeddings":
        precomputed = embedders.PrecomputedEmbedder(source.vectors().shape[1])
        return Plan(dataclasses.replace(recipe, fusion=False), [], None, [precomputed])
    if modules:
        rate = _rate_of(modules, recipe.frontend.sample_rate) or recipes.sample_rate_for([source])
        recipe = dataclasses.replace(recipe, frontend=dataclasses.replace(recipe.frontend, sample_rate=rate))
    ready: list[Embedder] = [ModuleEmbedder(*_frozen(network, rate, device, 1)).to(device) for network in networks]
    is_neural = recipe.speech_detector == "neural" and recipe.frontend.detect_speech and source.kind == "audio"
    detector: SpeechDetector | None = SileroDetector().to(device) if is_neural else None
    if not wants_ivectors:
        return Plan(dataclasses.replace(recipe, fusion=False), [], detector, ready)
    if frontend is None:
        recipe, frontends, roles = recipes.frontends_for(recipe, source)
    else:
        recipe = dataclasses.replace(recipe, fusion=False)
        frontends, roles = [ModuleFrontend(*_frozen(frontend, rate, device, 2))], [Role()]
    recipe = recipes.with_sizes(recipe, source, frontends)
    components, dimension = recipe.ubm.components or 1, max(view.dimension for view in frontends)
    if kind == "ivector":
        recipes.require_room_for_subspace(components, dimension, recipe.adapt.adapted_rank(recipe.tv.rank or 1), device)
    elif recipe.system.needs_speakers:  # these keep all the statistics in memory, in a few copies
        keys = f"system={kind}, ubm.components={components} and {len(source.entries):,} utterances"
        recipes.require_room(16 * components * dimension * len(source.entries), keys, device)
    options, is_shared = recipe.frontend, recipe.fusion or recipe.augmentation or frontend is not None
    if options.detect_speech and is_shared and not is_neural:
        detector = EnergyDetector(options.speech_margin_db, options.hangover).to(device)
    return Plan(recipe, [view.to(device) for view in frontends], detector, ready, roles)


def fit(source: Dataset, planned: Plan) -> IVectorSystem:
    recipe, frontends, detector, *_ = planned
    labelled, leads = sum(row.speaker is not None for row in source.utterances), source.run.world.leads
    if leads and 0 < labelled < len(source.entries):
        share = f"{labelled:,} of {len(source.entries):,} utterances have a speaker"
        warn(f"{source.place}: only {share}, and the back end is trained on those alone")
    if leads and frontends:
        source.run.console.say(_describe(planned, source))
        analyzer = embedders.frontend_analyzer(frontends, detector)
        dataclasses.replace(analyzer, knows_narrow_band=bool(recipe.augmentation)).warn_if_narrow(source.rates)
    parts = by_labelled_gender(source) if recipe.gender_dependent else [source]
    system = join_halves([_fit_one(part, planned) for part in parts])
    return recipes.with_history(system, {}, recipe, [source], [part.id_digest for part in parts])


def _fit_one(source: Dataset, planned: Plan) -> IVectorSystem:
    recipe, frontends, detector, ready, roles = planned
    source, trained = with_copies(source, recipe, [*frontends, *ready][0]), list[Embedder]()
    if frontends:
        ubms = train_ubms(source, frontends, roles, detector, recipe)
        views = list(map(FrameExtractor if recipe.system.kind == "gmm_ubm" else StatisticsExtractor, frontends, ubms))
        trained += train_subspaces(source, views, roles, detector, recipe) if recipe.system.kind == "ivector" else views
    return train_backends(source, [*trained, *ready], detector, recipe, trained_on_source=True)


def refit(system: IVectorSystem, source: Dataset, recipe: Recipe) -> IVectorSystem:
    """The same embedders, with back ends, cohorts and a calibration that are trained again."""
    _check_source(source, recipe)
    require_one_extractor(system, source.utterances)
    halves, seen = halves_of(system), system.info.get("subspace_data", [])
    parts = by_labelled_gender(source) if len(halves) > 1 else [source]
    trained = []
    for half, part in zip(halves, parts, strict=True):
        is_seen = part.id_digest in seen and part.kind != "embeddings"
        trained.append(train_backends(with_copies(part, recipe, half), half.embedders, half.detector, recipe, is_seen))
    return recipes.with_history(join_halves(trained), system.info, recipe, [source], seen)


def _check_source(source: Dataset, recipe: Recipe) -> None:
    kind = recipe.system.kind
    if recipe.ubm.shortlist and kind == "gmm_ubm":
        raise InputError("ubm.shortlist is for statistics, and system=gmm_ubm scores frames: see system.top_gaussians")
    if recipe.ubm.covariance == "full" and kind != "ivector":
        raise InputError(f"ubm.covariance=full is for i-vectors, and system={kind} needs diagonal covariances")
    if source.kind == "embeddings" and (kind != "ivector" or recipe.gender_dependent):
        raise InputError(f"{source.place}: embeddings cannot train system={kind}, or two genders' systems")
    if recipe.gender_dependent:
        by_labelled_gender(source)
    if not source.labelled and recipe.system.needs_speakers:
        raise InputError(f"{source.place}: has no speaker labels, which system={kind} needs")
    if source.labelled and kind != "gmm_ubm":
        try:
            require_trainable(number_speakers([u.speaker for u in source.utterances if u.speaker is not None]))
        except InputError as error:
            raise InputError(f"{source.place}: {error}") from None


def _describe(planned: Plan, source: Dataset) -> str:
    recipe, frontends, *_ = planned
    kind = "i-vectors" if recipe.system.kind == "ivector" else recipe.system.kind
    what = f"{len(frontends)} views of " * (len(frontends) > 1) + kind
    rate = f" at {frontends[0].sample_rate} Hz" if source.kind == "audio" else ""
    size = "up to " * (len(frontends) > 1) + f"{recipe.ubm.components} Gaussians"
    rank = f" and rank {recipe.tv.rank}" * (recipe.system.kind == "ivector")
    processes = f" in {source.run.world.size} processes" * (source.run.world.size > 1)
    return f"Training {what}{rate}, with {size}{rank}, on {source.run.device}{processes}"


def _split_embedders(choice: EmbedderChoice) -> tuple[list[nn.Module], bool]:
    """The user's modules, and whether i-vectors are wanted too."""
    listed = ["ivector"] if choice is None else list(choice) if isinstance(choice, list | tuple) else [choice]
    if not listed or not all(isinstance(entry, nn.Module) or entry == "ivector" for entry in listed):
        raise InputError('embedder takes an nn.Module, or a list of modules that may also hold "ivector"')
    return [entry for entry in listed if isinstance(entry, nn.Module)], "ivector" in listed


def _rate_of(modules: Sequence[nn.Module], chosen: int | None) -> int | None:
    """A module may state the rate that it needs, as its attribute `sample_rate`."""
    rates = {getattr(module, "sample_rate", None) for module in modules} | {chosen}
    if len(known := sorted(int(rate) for rate in rates if rate)) > 1:
        raise InputError(f"a system has one sample rate, but its modules and frontend.sample_rate ask for {known}")
    return known[0] if known else None


def _frozen(module: nn.Module, rate: int, device: torch.device, dimensions: int) -> tuple[nn.Module, int, int]:
    """A copy of the user's module, its sample rate, and the width of its output."""
    frozen = copy.deepcopy(module).to(device, torch.float32).eval().requires_grad_(False)
    noise = 0.1 * torch.randn(_TRIAL_SECONDS * rate, generator=torch.Generator().manual_seed(0)).to(device)
    return frozen, rate, call_module(frozen, noise, noise, dimensions).shape[-1]


def join_halves(halves: Sequence[IVectorSystem]) -> IVectorSystem:
    """The one system, if there is only one."""
    if len(halves) == 1:
        return halves[0]
    views = [view for half in halves for view in half.subsystems]
    both = halves[0].replace(subsystems=views, combiner=GenderRouter([half.combiner for half in halves]))
    return marked_calibrated(both, all(half.calibrated for half in halves))


def halves_of(system: IVectorSystem) -> list[IVectorSystem]:
    """The system itself, if it does not depend on gender."""
    if len(combiners := _split_combiner(system.combiner)) == 1:
        return [system]
    views, count = list(system.subsystems), combiners[0].count
    first = system.replace(subsystems=views[:count], combiner=combiners[0])
    second = system.replace(subsystems=views[count:], combiner=combiners[1], ceiling=None)  # it reads the first's views
    return [marked_calibrated(half, system.calibrated) for half in (first, second)]


def _split_combiner(combiner: Combiner) -> list[Combiner]:
    if isinstance(combiner, GenderRouter):
        return list(combiner.parts)
    if isinstance(combiner, WeightedSum) and len(combiner.parts) == 1:  # a later calibration applies to both halves
        return [combiner.replace(parts=[half]) for half in _split_combiner(combiner.parts[0])]
    return [combiner]


def by_labelled_gender(dataset: Dataset) -> list[Dataset]:
    if not all(utterance.gender for utterance in dataset.utterances):
        raise InputError(f"gender_dependent=true needs a speaker for each utterance of {dataset.name}, and spk2gender")
    return _by_gender(dataset, {utterance.id: utterance.gender for utterance in dataset.utterances})


def by_guessed_gender(dataset: Dataset, system: IVectorSystem) -> list[Dataset]:
    """Unlabelled audio goes to the gender whose UBM fits it better."""
    if dataset.kind == "embeddings":
        raise InputError("adapting a gender-dependent system needs audio, to tell the genders apart")
    corpus = embed_dataset(dataset, system.combiner.measures(system.embedders), system.detector, "genders")
    guesses = zip(corpus.utterances, torch.cat(corpus.embeddings.items, 1).argmax(1).tolist(), strict=True)
    return _by_gender(dataset, {utterance.id: GENDERS[guess] for utterance, guess in guesses})


def _by_gender(dataset: Dataset, genders: Mapping[str, str | None]) -> list[Dataset]:
    halves = []
    for gender in GENDERS:
        entries = [entry for entry in dataset.entries if genders.get(entry.utterance.id) == gender]
        if len(entries) < 2:
            raise InputError(f"gender_dependent=true: {dataset.name} ({gender}) has fewer than two utterances")
        halves.append(dataset.part(entries, f"{dataset.name} ({gender})"))
    return halves
