"""Training the UBM and T of each view, on the source and its copies. Every EM iteration is a checkpoint."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from torch import Tensor

from ivector_torch.backend.scorer import number_speakers
from ivector_torch.core.model import Model
from ivector_torch.frontend import BaseFrontend, SpeechDetector
from ivector_torch.gmm import Aligner, DiagonalGMM, refine_ubm, train_ubm, with_shortlists
from ivector_torch.model.embedders import IVectorExtractor, Role, StatisticsExtractor, frontend_analyzer
from ivector_torch.model.recordings import PIECE_SECONDS
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import CachedStatistics, require_cache_room, sample_frames
from ivector_torch.runs.run import Run, digest
from ivector_torch.simulation.copies import BABBLE_SECONDS, BABBLE_UTTERANCES, Augmentation, plan_copies
from ivector_torch.training.recipe import Recipe, view_recipe
from ivector_torch.tv import Subspace, refine_subspace, spectral_subspace, train_subspace

_SAMPLED_UTTERANCES = 400  # at least so many give frames to the UBM, so that it covers many speakers
_SAMPLE_MARGIN = 1.5  # of audio over the frames that are wanted, for the pauses
_SMALL_GRAM = 2**23  # numbers in TᵀΣ⁻¹T. Up to here the cores gain more from a view each than from sharing one
_USUAL_HOP_SECONDS = 0.01  # The UBM's options count such frames. A longer hop has as much to tell in fewer.


def with_copies(source: Dataset, recipe: Recipe, reader: Model) -> Dataset:
    """Each pass over the result makes the copies anew from their seeds, so they are never stored.

    `reader` is the front end, embedder or system whose sample rate they have.
    """
    if not recipe.augmentation or source.kind != "audio" or recipe.system.kind != "ivector":
        return replace(source, measures_bands=False)  # only a fusion needs more than a sample of them
    entries, rate = source.entries.copy(), cast(int, reader.sample_rate)
    rows = [row for row, entry in enumerate(entries) if entry.header.seconds <= PIECE_SECONDS]
    talkers = source.excerpts(BABBLE_UTTERANCES, BABBLE_SECONDS, rate, recipe.seed)
    if not (rows and talkers):
        return source
    speakers = number_speakers([entries[row].utterance.speaker or entries[row].utterance.id for row in rows])
    planned = defaultdict(list)
    for position, copy in plan_copies(speakers, recipe.augmentation, recipe.seed):
        planned[rows[position]].append(copy)
    for row, copies in planned.items():
        entries[row] = entries[row]._replace(copies=tuple(copies))
    return replace(source, entries=entries, augmentation=Augmentation.of(talkers, rate, recipe.seed, source.run.device))


def train_ubms(
    source: Dataset,
    frontends: Sequence[BaseFrontend],
    roles: Sequence[Role],
    detector: SpeechDetector | None,
    recipe: Recipe,
    starts: Sequence[Aligner] = (),
) -> list[Aligner]:
    """One per front end: from scratch, or by more EM from `starts`."""
    if recipe.system.kind == "ivector" and not starts:
        sizes = [view_recipe(recipe, role).ubm.components or 1 for role in roles]
        require_cache_room(source, [(size, f.dimension) for size, f in zip(sizes, frontends, strict=True)], recipe.tv)
    run, seed, hop = source.run, recipe.seed, frontends[0].hop_seconds
    counts = recipe.ubm.frames_per_gaussian, recipe.ubm.growth_frames_per_gaussian
    full, growing = (math.ceil(min(1, _USUAL_HOP_SECONDS / hop) * count) for count in counts)
    wanted = (len(starts[0].means) if starts else recipe.ubm.components or 1) * full
    least = _SAMPLED_UTTERANCES // (3 if source.augmentation else 1)  # copies bring variety of their own
    sample, analyzer = source.sample(_SAMPLE_MARGIN * wanted * hop, least, seed), frontend_analyzer(frontends, detector)
    all_frames = functools.cache(lambda: sample_frames(sample, analyzer, wanted, seed))  # unless all is cached
    key = digest([entry.key for entry in sample.entries], analyzer.identity, source.channel_key)

    def train(index: int, frontend: BaseFrontend) -> Aligner:
        if (start := starts[index] if starts else None) is not None and not isinstance(start, DiagonalGMM):
            return start  # an imported UBM stays as it is
        options, stage = view_recipe(recipe, roles[index]).ubm, f"UBM, {_view_name(source, index, len(frontends))}"
        # Without the shortlist, so that a sweep over its size shares the mixture.
        options = replace(options, shortlist=None, frames_per_gaussian=full, growth_frames_per_gaussian=growing)

        def frames() -> Tensor:
            return all_frames()[frontend.identity]

        exact = run.iterate(
            stage,
            digest(key, frontend.identity, options, seed, start),
            options.iterations,
            lambda: start or train_ubm(frames(), replace(options, iterations=0), seed, run.world),
            lambda gmm, observe: refine_ubm(gmm, frames(), replace(options, iterations=1), run.world, observe),
            before=frames,
        )
        if (size := recipe.ubm.shortlist) is None:
            return exact
        return run.iterate(
            f"shortlists of the {stage}",
            digest(key, exact, size, seed),
            0,
            lambda: with_shortlists(exact, frames(), size, seed, run.world),
            lambda gmm, observe: gmm,
            before=frames,
        )

    return [train(index, frontend) for index, frontend in enumerate(frontends)]


def train_subspaces(
    source: Dataset,
    views: Sequence[StatisticsExtractor],
    roles: Sequence[Role],
    detector: SpeechDetector | None,
    recipe: Recipe,
    starts: Sequence[Subspace] = (),
) -> list[IVectorExtractor]:
    """One per view: from scratch, or by more EM from `starts`."""
    cached = CachedStatistics(source, views, detector, recipe.tv).compute()

    def train(index: int, view: StatisticsExtractor, run: Run) -> IVectorExtractor:
        ubm, statistics, start = view.ubm, cached.of(view), starts[index] if starts else None
        options = view_recipe(recipe, roles[index]).tv

        def first() -> Subspace:
            if start is None:
                return train_subspace(ubm, statistics, replace(options, iterations=0), recipe.seed, run.world)
            moved = Subspace(start.matrix, ubm.variances.clone(), ubm.variances.clone(), ubm.fingerprint())
            return spectral_subspace(moved, statistics, run.world)

        subspace = run.iterate(
            f"subspace, {_view_name(source, index, len(views))}",
            digest(cached.shards.key, view.summary_identity, options, recipe.seed, start),
            options.iteration_count,
            first,
            lambda last, observe: refine_subspace(last, statistics, replace(options, iterations=1), run.world, observe),
        )
        return IVectorExtractor(view.frontend, ubm, subspace, roles[index])

    jobs = [functools.partial(train, index, view) for index, view in enumerate(views)]
    is_small = len(views[0].ubm.means) * (recipe.tv.rank or math.inf) ** 2 <= _SMALL_GRAM
    return source.run.side_by_side(f"subspaces, {source.name}", jobs) if is_small else [job(source.run) for job in jobs]


def _view_name(dataset: Dataset, index: int, count: int) -> str:
    return f"{dataset.name}, view {index + 1}" if count > 1 else dataset.name
