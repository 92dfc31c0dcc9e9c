"""The stages that train extractors and adapt them. Every EM iteration is a checkpoint."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ivector_torch.adaptation.subspace import SubspaceAdaptation
from ivector_torch.frontend import BaseFrontend
from ivector_torch.gmm import UBM, DiagonalGMM, refine_ubm, train_ubm, with_shortlists
from ivector_torch.linalg import seeded_sample
from ivector_torch.pipeline.cache import digest
from ivector_torch.pipeline.config import Recipe
from ivector_torch.pipeline.dataset import Dataset
from ivector_torch.subsystem import Extractor
from ivector_torch.tv import Subspace, refine_subspace, spectral_subspace, train_subspace
from ivector_torch.tv.em import Batches

_SAMPLED_UTTERANCES = 400  # at least so many give frames to the UBM, so that it hears many speakers


def train_extractors(
    source: Dataset, frontends: Sequence[BaseFrontend], recipe: Recipe, starts: Sequence[Extractor] | None = None
) -> list[Extractor]:
    """One per front end: from scratch, or by more EM from `starts`."""
    names = [f"{source.name}{_view(index, len(frontends))}" for index in range(len(frontends))]
    earlier: Sequence[Extractor | None] = starts or [None] * len(frontends)
    wanted = (len(starts[0].ubm.means) if starts else recipe.ubm.components or 1) * recipe.ubm.frames_per_gaussian
    sample = source.part(
        source.survey.sample(2 * wanted * recipe.frontend.hop_ms / 1000, _SAMPLED_UTTERANCES, recipe.seed)
    )

    @functools.cache
    def frames() -> dict[Any, Tensor]:
        drawn = sample.sample_frames(wanted, recipe.seed)
        source.problems |= sample.problems
        return {options: seeded_sample(recipe.seed, some, wanted) for options, some in drawn.items()}

    extractors = []
    for name, frontend, start in zip(names, frontends, earlier, strict=True):
        ubm = _ubm(f"UBM, {name}", sample, frontend, frames, recipe, start.ubm if start else None)
        extractors.append(Extractor(frontend, ubm, None, keeps_frames=recipe.system.kind == "gmm_ubm"))
    frames.cache_clear()
    if recipe.system.kind != "ivector":
        return extractors
    return [
        extractor.replace(
            subspace=_subspace(
                f"subspace, {name}", source, extractor, stream, recipe, start.subspace if start else None
            )
        )
        for name, extractor, stream, start in zip(
            names, extractors, source.statistics(extractors), earlier, strict=True
        )
    ]


def _view(index: int, count: int) -> str:
    return f", view {index + 1}" if count > 1 else ""


def _ubm(
    stage: str,
    sample: Dataset,
    frontend: BaseFrontend,
    frames: Callable[[], dict[Any, Tensor]],
    recipe: Recipe,
    start: UBM | None,
) -> UBM:
    if start is not None and not isinstance(start, DiagonalGMM):
        return start  # an imported UBM stays as it is
    run, size, world = sample.run, recipe.ubm.shortlist, sample.run.world
    options = dataclasses.replace(recipe.ubm, shortlist=None)  # a sweep over its size shares the mixture
    grow, once = (dataclasses.replace(options, iterations=n) for n in (0, 1))
    exact = run.iterate(
        stage,
        digest(sample.key, frontend.options, options, recipe.seed, start and start.fingerprint()),
        options.iterations,
        lambda: start or train_ubm(frames()[frontend.options], grow, recipe.seed, world),
        lambda gmm, observe: refine_ubm(gmm, frames()[frontend.options], once, world, observe),
        before=frames,
    )
    if size is None:
        return exact
    return run.iterate(
        f"shortlists of the {stage}",
        digest(sample.key, frontend.options, exact.fingerprint(), size, recipe.seed),
        0,
        lambda: with_shortlists(exact, frames()[frontend.options], size, recipe.seed, world),
        lambda gmm, observe: gmm,
        before=frames,
    )


def _subspace(
    stage: str, source: Dataset, extractor: Extractor, statistics: Batches, recipe: Recipe, start: Subspace | None
) -> Subspace:
    ubm, world = extractor.ubm, source.run.world
    begin, once = (dataclasses.replace(recipe.tv, iterations=n) for n in (0, 1))

    def first() -> Subspace:
        if start is None:
            return train_subspace(ubm, statistics, begin, recipe.seed, world)
        moved = Subspace(start.matrix, ubm.variances.clone(), ubm.variances.clone(), ubm.fingerprint())
        return spectral_subspace(moved, statistics, world)

    return source.run.iterate(
        stage,
        digest(
            source.key,
            extractor.frontend.options,
            ubm.fingerprint(),
            recipe.tv,
            recipe.seed,
            start and start.fingerprint(),
        ),
        recipe.tv.iterations,
        first,
        lambda subspace, observe: refine_subspace(subspace, statistics, once, world, observe),
    )


def adapt_subspaces(extractors: Sequence[Extractor], new: Dataset, recipe: Recipe) -> list[Extractor]:
    adapted, run, options = [], new.run, recipe.adapt
    for index, (extractor, statistics) in enumerate(zip(extractors, new.statistics(extractors), strict=True)):
        ubm, source = extractor.ubm, extractor.subspace
        assert source is not None
        adaptation = SubspaceAdaptation(source, ubm, statistics, options, recipe.tv, recipe.seed, run.world)
        key = digest(new.key, extractor.frontend.options, extractor.fingerprint(), options, recipe.tv, recipe.seed)
        stage = f"{options.method} adaptation, {new.name}{_view(index, len(extractors))}"
        subspace = run.iterate(stage, key, options.iterations, adaptation.start, adaptation.step)
        adapted.append(extractor.replace(subspace=adaptation.finish(subspace)))
    return adapted
