"""The stages that train and adapt one subsystem."""

from collections.abc import Callable

import torch

from ivector_torch.adaptation import adapt_subspace
from ivector_torch.backend import Scorer, fit_backend, fit_norm
from ivector_torch.backend.scorer import Items
from ivector_torch.backend.speakers import balanced_order, number_speakers
from ivector_torch.baselines import GMMUBM, fit_jfa, fit_supervector_svm
from ivector_torch.errors import InputError
from ivector_torch.frontend import Frontend
from ivector_torch.gmm import DiagonalGMM, Statistics, train_ubm
from ivector_torch.pipeline.cache import digest
from ivector_torch.pipeline.config import Recipe
from ivector_torch.pipeline.dataset import Dataset, Shard
from ivector_torch.subsystem import Extractor, Subsystem
from ivector_torch.tv import train_subspace


def train_extractor(source: Dataset, frontend: Frontend, recipe: Recipe) -> Extractor:
    run, ubm = source.run, _train_ubm(source, frontend, recipe)
    if recipe.system.kind != "ivector":
        return Extractor(frontend, ubm, None, keeps_frames=recipe.system.kind == "gmm_ubm")
    statistics = source.statistics(frontend, ubm)
    subspace = run.checkpointed(
        f"subspace, {source.name}",
        digest(source.key, ubm.fingerprint(), recipe.tv, recipe.seed),
        recipe.tv.iterations,
        lambda observe: train_subspace(ubm, statistics, recipe.tv, recipe.seed, run.world, observe),
    )
    return Extractor(frontend, ubm, subspace)


def _train_ubm(source: Dataset, frontend: Frontend, recipe: Recipe) -> DiagonalGMM:
    options = recipe.ubm
    wanted = options.components_for(source.frame_counts[frontend.options]) * options.frames_per_gaussian
    return source.run.checkpointed(
        f"UBM, {source.name}",
        digest(source.key, frontend.options, options, recipe.seed),
        options.iterations,
        lambda observe: train_ubm(
            source.sample_frames(frontend, wanted, recipe.seed), options, recipe.seed, source.run.world, observe
        ),
    )


def adapt_extractor(extractor: Extractor, new: Dataset, recipe: Recipe) -> Extractor:
    run, ubm, source = new.run, extractor.ubm, extractor.subspace
    assert source is not None
    statistics = new.statistics(extractor.frontend, ubm)
    subspace = run.checkpointed(
        f"{recipe.adapt.method} adaptation, {new.name}",
        digest(new.key, ubm.fingerprint(), source.fingerprint(), recipe.adapt, recipe.tv, recipe.seed),
        recipe.adapt.iterations,
        lambda observe: adapt_subspace(
            source, ubm, statistics, recipe.adapt, recipe.tv, recipe.seed, run.world, observe
        ),
    )
    return extractor.replace(subspace=subspace)


def train_scoring(source: Dataset, extractor: Extractor, recipe: Recipe, label: str = "") -> Subsystem:
    """The back end and the cohort, from the source's labelled utterances, or from all if none has a label."""
    console = source.run.console
    chosen = [u for u in source.usable if u.speaker is not None] or source.usable
    labelled = chosen[0].speaker is not None
    if extractor.keeps_frames:  # only the cohort is needed, and all the frames might not fit
        order = balanced_order(number_speakers([u.speaker or u.id for u in chosen]), recipe.seed)
        chosen = [chosen[i] for i in order[: recipe.norm.cohort].sort().values.tolist()]
    ids = {utterance.id for utterance in chosen}

    def select(shard: Shard) -> list[Items]:
        (items,) = source.items(shard, [extractor])
        keep = torch.tensor([utterance.id in ids for utterance in shard.utterances], dtype=torch.bool)
        return [items if keep.all() else items[keep]]

    with console.stage(f"{label}extraction, {source.name}", source.steps):
        (items,) = source.collect(select)
    if extractor.subspace is not None:
        extractor.subspace.forget_derived()
    speakers = number_speakers([utterance.speaker for utterance in chosen]) if labelled else None
    with console.stage(name := f"{label}back end, {source.name}"):
        scorer = _fit_scorer(items, speakers, extractor.ubm, recipe, console.observer(name))
        return Subsystem(extractor, scorer, fit_norm(scorer, items, speakers, recipe.norm, recipe.seed))


def _fit_scorer(
    items: Items, speakers: torch.Tensor | None, ubm: DiagonalGMM, recipe: Recipe, observe: Callable[[float], None]
) -> Scorer:
    system = recipe.system
    if isinstance(items, torch.Tensor):
        return fit_backend(items, speakers, recipe.backend, recipe.seed, observe)
    if not isinstance(items, Statistics):
        return GMMUBM(ubm, system.relevance, system.top_gaussians)
    if speakers is None:
        raise InputError(f"system={system.kind} needs speaker labels in data.train")
    if system.kind == "jfa":
        return fit_jfa(ubm, items, speakers, system, recipe.tv, recipe.seed)
    return fit_supervector_svm(ubm, items, speakers, system, recipe.backend, recipe.seed)
