"""The stage that adapts T, and the centring that follows a damped one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ivector_torch.adaptation.backend import center, widen
from ivector_torch.adaptation.subspace import Step, SubspaceAdaptation
from ivector_torch.backend import PLDA
from ivector_torch.core.errors import InputError
from ivector_torch.model.embedders import Embedder, extractors_among
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.cache import digest
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import CachedStatistics
from ivector_torch.training.adapt.stages import Adaptation, Need, Stage
from ivector_torch.training.recipe import Recipe
from ivector_torch.training.sizes import require_room_for_subspace
from ivector_torch.tv import Subspace

_LARGEST_VOICE_SHARE = 0.035  # of all variance, that voices add along one direction. Chosen on the development trials


class AdaptSubspace(Stage):
    """`iterative`, `concat`, `combined` and `map`, for every i-vector view. Each EM iteration is a checkpoint."""

    order = 20

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.name = self.options.method
        keeps_axes = self.name == "map" or (self.name == "iterative" and recipe.tv.damping > 0)
        self.needs = Need.SUBSPACE if keeps_axes else Need.SUBSPACE | Need.SOURCE

    def check(self, system: IVectorSystem, device: torch.device) -> None:
        if not (extractors := extractors_among(system.embedders)):
            raise InputError(f"+adapt={self.name} adapts T, and this system has none. It can take +adapt=auto")
        for components, dimension, rank in (extractor.subspace.matrix.shape for extractor in extractors):
            require_room_for_subspace(components, dimension, self.options.adapted_rank(rank), device)

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        extractors, embedders = extractors_among(system.embedders), list[Embedder]()
        statistics = CachedStatistics(job.new, extractors, system.detector).compute()
        for number, embedder in enumerate(system.embedders, 1):
            title = job.new.name + f", view {number}" * (len(extractors) > 1)
            embedders += self._adapted(embedder, statistics, job.new, title)
        job.subspace_data = []
        job.notes.append("T is adapted to the new audio, so speakers who were enrolled before must be enrolled again.")
        return job.with_embedders(system, embedders)

    def _adapted(self, embedder: Embedder, cached: CachedStatistics, new: Dataset, title: str) -> list[Embedder]:
        """The view, and after it the new half if that is separate. The two share their front end and statistics."""
        if not (extractor := embedder.extractor):
            return [embedder]
        options, tv, seed, run = self.options, self.recipe.tv, self.recipe.seed, new.run

        def iterate(name: str, start: Callable[[], Subspace], step: Step) -> Subspace:
            key = digest(cached.shards.key, extractor, name, options, tv, seed)
            return run.iterate(f"{name}, {title}", key, options.iterations, start, step)

        inputs = extractor.subspace, extractor.ubm, cached.of(extractor)
        adaptation = SubspaceAdaptation(*inputs, options, tv, iterate, seed, run.world, len(new.entries))
        first, *halves = adaptation.subspaces()
        role = dataclasses.replace(extractor.role, weight=extractor.role.weight * adaptation.new_half_weight)
        return [extractor.replace(subspace=first), *(extractor.replace(subspace=half, role=role) for half in halves)]


class DampedCentring(Stage):
    """Centres the back ends as far as the shift exceeds chance, unless another stage sees to the mean.

    An adapted T also learns the offset that all of the new domain shares, and in a mix of channels the few directions
    that part them. A back end from the source would take both for a likeness between the voices.
    """

    name, order = "centring", 35

    @property
    def is_chosen(self) -> bool:
        is_damped = self.options.method != "none" and self.recipe.tv.damping > 0
        return is_damped and not {"center", "whiten", "coral", "auto"} & set(self.options.stages)

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        return job.centred(system, self._centred)

    def _centred(self, scorer: Any, vectors: Tensor, weight: float) -> Any:
        scorer = center(scorer, vectors, weight**2)  # the new prior of w has taken up a small offset already
        if not isinstance(scorer, PLDA):
            return scorer
        return widen(scorer, vectors, within=1.0, between=0.0, margin=1 + _LARGEST_VOICE_SHARE * len(scorer.mean))
