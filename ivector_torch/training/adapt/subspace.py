"""The stage that adapts T, and the centring that follows a damped one."""

import torch

from ivector_torch.adaptation.backend import center
from ivector_torch.adaptation.subspace import SubspaceAdaptation
from ivector_torch.core.errors import InputError
from ivector_torch.model.embedders import Embedder, extractors_among
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.cache import digest
from ivector_torch.runs.passes import CachedStatistics
from ivector_torch.training.adapt.stages import Adaptation, Need, Stage
from ivector_torch.training.recipe import Recipe
from ivector_torch.training.sizes import require_room_for_subspace


class AdaptSubspace(Stage):
    """`iterative`, `concat`, `combined` and `map`, for every i-vector view. Each EM iteration is a checkpoint."""

    order = 20

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.name = self.options.method
        # Only `map` keeps the coordinates that the back end reads.
        self.needs = Need.SUBSPACE if self.name == "map" else Need.SUBSPACE | Need.SOURCE

    def check(self, system: IVectorSystem, device: torch.device) -> None:
        if not (extractors := extractors_among(system.embedders)):
            raise InputError(f"+adapt={self.name} adapts T, and this system has none. It can take +adapt=auto")
        for components, dimension, rank in (extractor.subspace.matrix.shape for extractor in extractors):
            require_room_for_subspace(components, dimension, self.options.adapted_rank(rank), device)

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        run, tv, seed, extractors = job.new.run, self.recipe.tv, self.recipe.seed, extractors_among(system.embedders)
        statistics = CachedStatistics(job.new, extractors, system.detector).compute()

        def adapted(embedder: Embedder) -> Embedder:
            if not (extractor := embedder.extractor):
                return embedder
            steps = SubspaceAdaptation(
                extractor.subspace, extractor.ubm, statistics.of(extractor), self.options, tv, seed, run.world
            )
            view = f", view {extractors.index(extractor) + 1}" * (len(extractors) > 1)
            key = digest(statistics.shards.key, extractor, self.options, tv, seed)
            title = f"{self.name} adaptation, {job.new.name}{view}"
            subspace = run.iterate(title, key, self.options.iterations, steps.start, steps.step)
            return extractor.replace(subspace=steps.finish(subspace))

        job.subspace_data = []
        return job.with_embedders(system, [adapted(embedder) for embedder in system.embedders])


class DampedCentring(Stage):
    """Centres the back ends as far as the shift exceeds chance, unless another stage sees to the mean.

    An adapted T also learns the offset that all of the new domain shares. A back end that is trained on the source
    would take that offset for a likeness between the voices.
    """

    name, order = "centring", 35

    @property
    def is_chosen(self) -> bool:
        is_damped = self.options.method not in ("none", "map") and self.recipe.tv.damping > 0
        return is_damped and not {"center", "whiten", "coral", "auto"} & set(self.options.stages)

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        shift = job.shift(system, new := job.embed(system))
        assert shift, "these methods have the source"
        damped = f"{self.options.method} is damped (tv.damping=0 gives the published algorithm)"
        if not shift.weight:
            job.note(f"{damped}. The audio shows no offset that the back end should be centred on.")
            return system
        job.note(f"{damped}, and the back end is centred {shift.weight:.0%} of the way.")
        return job.with_scorers(
            system,
            lambda scorers, vectors: [center(*pair, shift.weight) for pair in zip(scorers, vectors, strict=True)],
            new,
        )
