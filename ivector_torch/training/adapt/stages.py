"""The stages of adaptation, in the order in which they run, and what they work with.

A new stage is a subclass of `Stage` in any module of this folder, and `NAME: true` in `conf/adapt/NAME.yaml`.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from ivector_torch.adaptation import backend
from ivector_torch.adaptation.subspace import Step, SubspaceAdaptation
from ivector_torch.backend import PLDA, fit_norm
from ivector_torch.core.errors import InputError
from ivector_torch.frontend import BaseFrontend, Frontend
from ivector_torch.model.domain import confined
from ivector_torch.model.embedders import Embedder, Embeddings, IVectorExtractor, StatisticsExtractor, extractors_among
from ivector_torch.model.scoring import is_fused, marked_calibrated, pair_scores, recalibrated
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import for_bands
from ivector_torch.runs.dataset import Dataset, require_mostly_usable
from ivector_torch.runs.passes import CachedStatistics, embed_dataset
from ivector_torch.runs.run import digest
from ivector_torch.simulation import matching
from ivector_torch.simulation.matching import MIN_SECONDS, ChannelMatch, match_channel
from ivector_torch.training.adapt.self_training import TOO_FEW, AdaptedOn, self_calibrated, self_trained
from ivector_torch.training.backends import embed_source, train_backends
from ivector_torch.training.extractors import train_subspaces, train_ubms
from ivector_torch.training.recipe import Recipe, require_room_for_subspace
from ivector_torch.tv import Subspace

_MIN_RECORDINGS = 15  # to estimate a channel from
_LEVEL_SAMPLE, _LEVEL_KEPT = 300, 0.7  # recordings; the share of their median ratio's fall that is given back
_DENOISE = 2.0  # times the noise floor; chosen on development trials in simulated rooms
_LARGEST_VOICE_SHARE = 0.035  # of all variance, that voices add along one direction. Chosen on the development trials

# From each scorer of a system, and beside each the new domain's vectors [N, R] that it reads, to new scorers.
ScorerChange = Callable[[list[Any], list[Tensor]], Iterable[Any]]


class Need(enum.Flag):
    """What a stage cannot do without. A run that lacks it is refused before any work."""

    NOTHING = 0
    SOURCE = enum.auto()  # the labelled source, on which the back ends are trained again
    AUDIO = enum.auto()  # stored features or embeddings will not do
    SUBSPACE = enum.auto()  # an i-vector extractor, and frames for it
    PLDA = enum.auto()


@dataclass
class Adaptation:
    """One job: the data that its stages read, and the record that they keep."""

    source: Dataset | None  # as the back ends are trained on it: through the matched channel, if there is one
    new: Dataset
    recipe: Recipe
    subspace_data: list[str]  # the id digests of the datasets that T was trained on, unless it has seen others since
    unshifted: IVectorSystem  # the latest system whose back ends are the source's own. It answers outside the domain
    unmatched: Dataset | None = None  # the source as it was, if a channel has been matched
    recoloured: bool = False  # whether CORAL gives the source's embeddings the new domain's covariance
    adapted_on: AdaptedOn | None = None  # repeats the `ScorerStage`s on a part of the new domain
    notes: list[str] = field(default_factory=list)  # what was done, for the user

    def embed(self, system: IVectorSystem) -> Embeddings:
        """Of the new domain's usable recordings. The run's cache keeps them."""
        utterances, embeddings, _ = embed_dataset(self.new, system.embedders, system.detector)
        failed = self.new.problems.keys() & {utterance.id for utterance in self.new.utterances}
        problems = {name: self.new.problems[name] for name in sorted(failed)}
        require_mostly_usable(self.new.name, len(utterances), problems)
        return embeddings

    def with_embedders(self, system: IVectorSystem, embedders: Sequence[Embedder]) -> IVectorSystem:
        """The back ends are trained again on the source. Without it they stay, so the coordinates must stay too."""
        if self.source is None:
            views = [view.replace(embedder=new) for view, new in zip(system.subsystems, embedders, strict=True)]
            self.unshifted = marked_calibrated(system.replace(subsystems=views), system.calibrated)
            return self.unshifted
        is_seen = self.source.kind != "embeddings" and self.source.id_digest in self.subspace_data
        recolour_as = self.embed(system) if self.recoloured else None
        system = train_backends(self.source, embedders, system.detector, self.recipe, is_seen, recolour_as)
        self.unshifted = self.unshifted if self.recoloured else system
        return system

    def former(self) -> IVectorSystem:
        """What answers outside the new domain: the source's back ends for the present embedders."""
        if self.unmatched:
            embedders, detector = self.unshifted.embedders, self.unshifted.detector
            self.unshifted = train_backends(self.unmatched, embedders, detector, self.recipe, False)
            self.unmatched = None
        return self.unshifted

    def with_scorers(self, system: IVectorSystem, change: ScorerChange, new: Embeddings) -> IVectorSystem:
        """A cohort belongs to its scorer, so it is drawn again: from the source, or else from the new domain."""
        scorers = [scorer for part in system.subsystems for scorer in part.scorers]
        vectors = [items for part, items in zip(system.subsystems, new.items, strict=True) for _ in part.scorers]
        changed = iter(change(scorers, vectors))
        cohorts, speakers = new.items, None
        if self.source and any(part.norm for part in system.subsystems):
            recolour_as = new if self.recoloured else None  # as the back ends were trained
            source = embed_source(self.source, system.embedders, system.detector, self.recipe, recolour_as)
            cohorts, speakers = source.embeddings.items, source.speakers
        parts = []
        for part, cohort in zip(system.subsystems, cohorts, strict=True):
            scorer, clean_scorer = next(changed), part.clean_scorer and next(changed)
            norm = part.norm and fit_norm(scorer, cohort, speakers, part.norm.options, self.recipe.seed)
            parts.append(part.replace(scorer=scorer, clean_scorer=clean_scorer, norm=norm))
        return marked_calibrated(system.replace(subsystems=parts), system.calibrated)

    def centred(self, system: IVectorSystem, undo: Callable[..., Any]) -> IVectorSystem:
        """If the new domain's shift exceeds chance, each scorer becomes `undo(scorer, vectors, weight=how far)`."""
        new = self.embed(system)
        with self.new.run.console.stage(f"measuring the shift, {self.new.name}"):
            weight = backend.measure_shift([view.scorer for view in system.subsystems], new.items)
        if not weight:
            return system
        self.notes.append("The audio differs clearly from the training audio, so the model is centred on it.")
        centred = self.with_scorers(system, partial(map, partial(undo, weight=weight)), new)
        if not (system.calibrated and is_fused(system)):
            return centred
        # A fusion's calibration allows for the shift already, so centring lowers every ratio too far.
        sample = new[:: 1 + len(new) // _LEVEL_SAMPLE]
        before, after = (float(pair_scores(each, sample).median()) for each in (system, centred))
        return recalibrated(centred, 1.0, _LEVEL_KEPT * (before - after))


class Stage:
    """One step of an adaptation: it says what it needs, and turns a system into a new one."""

    kinds: ClassVar[list[type["Stage"]]] = []  # every subclass that has an `order`
    name: str  # as in +adapt=NAME
    order: ClassVar[int]  # lower ones run first: the channel at 10, T at 20, back ends from 30, and `auto` at 90
    needs = Need.NOTHING

    def __init_subclass__(cls) -> None:
        if "order" in vars(cls):
            Stage.kinds.append(cls)

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.options = recipe, recipe.adapt

    @property
    def is_chosen(self) -> bool:
        return self.name in self.options.stages

    def check(self, system: IVectorSystem, device: torch.device) -> None:
        """Refuse, before the work, what `needs` cannot express."""

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        raise NotImplementedError


class MatchChannel(Stage):
    """Estimates the new domain's channel, and trains further on the source as it sounds through it."""

    name, order, needs = "channel", 10, Need.SOURCE | Need.AUDIO

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        assert job.source
        match = self._estimate(system, job.source, job.new)
        job.notes.append(f"The new channel has {match.describe()}. It is simulated on the source.")
        job.unmatched = job.source
        originals, name = [entry._replace(copies=()) for entry in job.source.entries], f"{job.source.name} (matched)"
        job.source = replace(job.source.part(originals, name), augmentation=None, channel=match, measures_bands=True)
        job.subspace_data = [job.source.id_digest]
        extractors = extractors_among(system.embedders)
        others = [embedder for embedder in system.embedders if not embedder.extractor]
        if is_fused(system):
            extractors = [view for view in extractors if not view.role.is_telephone]  # each gets the new band
            # The calibration for the new domain follows, so a rough one serves here.
            job.recipe = replace(job.recipe, calibration_folds=min(job.recipe.calibration_folds, 1))
        trained = self._trained_further(extractors, system, job.source, match) if extractors else []
        return job.with_embedders(system, [*trained, *others])

    def _estimate(self, system: IVectorSystem, source: Dataset, new: Dataset) -> ChannelMatch:
        rate, seed, run = system.sample_rate, self.recipe.seed, new.run
        with run.console.stage(f"estimating the channel, {new.name}"):
            sample = matching.SAMPLE, matching.SECONDS, rate, seed, MIN_SECONDS
            old_audio, new_audio = source.excerpts(*sample), new.excerpts(*sample)
            if min(len(old_audio), len(new_audio)) < _MIN_RECORDINGS:
                raise InputError(
                    f"+adapt=channel needs {_MIN_RECORDINGS} recordings of {MIN_SECONDS} s or more in each domain"
                )
            # One process decides for all: the choice among simulations is sensitive to rounding.
            match = match_channel(old_audio, new_audio, rate, seed) if run.world.leads else None
            return cast(ChannelMatch, run.world.gather(match)[0])

    def _trained_further(
        self, extractors: Sequence[IVectorExtractor], system: IVectorSystem, matched: Dataset, match: ChannelMatch
    ) -> list[IVectorExtractor]:
        frontends = [_suited(extractor.frontend, match) for extractor in extractors]
        roles = for_bands([extractor.role for extractor in extractors])
        ubms = train_ubms(matched, frontends, roles, system.detector, self.recipe, [view.ubm for view in extractors])
        views = [StatisticsExtractor(*pair) for pair in zip(frontends, ubms, strict=True)]
        starts = [extractor.subspace for extractor in extractors]
        return train_subspaces(matched, views, roles, system.detector, self.recipe, starts)


def _suited(frontend: BaseFrontend, match: ChannelMatch) -> BaseFrontend:
    """The front end with noise subtraction if there is noise, and without the bands that the channel leaves empty."""
    if not isinstance(frontend, Frontend):
        return frontend
    options, (low, high) = frontend.options, match.band
    if "noise" in match.effects:
        options = replace(options, denoise=max(options.denoise, _DENOISE))
    low, high = max(low, options.low_hz), min(high, frontend.highest_frequency)
    try:
        narrow = Frontend(replace(options, low_hz=low, high_hz=high))
    except InputError:  # its bands do not fit into what is left
        narrow = Frontend(options)
    return narrow.to(frontend.placement.device)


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
        role = replace(extractor.role, weight=extractor.role.weight * adaptation.new_half_weight)
        return [extractor.replace(subspace=first), *(extractor.replace(subspace=half, role=role) for half in halves)]


class Coral(Stage):
    name, order, needs = "coral", 30, Need.SOURCE

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        job.recoloured = True
        return job.with_embedders(system, system.embedders)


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
        scorer = backend.center(scorer, vectors, weight**2)  # the new prior of w has taken up a small offset already
        if not isinstance(scorer, PLDA):
            return scorer
        margin = 1 + _LARGEST_VOICE_SHARE * len(scorer.mean)
        return backend.widen(scorer, vectors, within=1.0, between=0.0, margin=margin)


class ScorerStage(Stage):
    """A stage that changes trained scorers. The calibration repeats it without the recordings that it tests on."""

    def adapt(self, scorer: Any, vectors: Tensor, /) -> Any:
        """One scorer, for the new domain's vectors [N, R]."""
        raise NotImplementedError

    def adapt_all(self, scorers: list[Any], vectors: list[Tensor]) -> Sequence[Any]:
        return [self.adapt(*pair) for pair in zip(scorers, vectors, strict=True)]

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        earlier = job.adapted_on or (lambda _: system)
        job.adapted_on = lambda part: job.with_scorers(earlier(part), self.adapt_all, part.embeddings)
        return job.with_scorers(system, self.adapt_all, job.embed(system))


class Center(ScorerStage):
    name, order = "center", 40
    adapt = staticmethod(backend.center)


class Whiten(ScorerStage):
    name, order = "whiten", 41
    adapt = staticmethod(backend.whiten)


class Kaldi(ScorerStage):
    name, order, needs = "kaldi", 50, Need.PLDA
    adapt = staticmethod(backend.widen)


class CoralPlus(ScorerStage):
    name, order, needs = "coral_plus", 51, Need.PLDA
    adapt = staticmethod(backend.coral_plus)


class Cluster(ScorerStage):
    name, order, needs = "cluster", 60, Need.PLDA

    def adapt_all(self, scorers: list[Any], vectors: list[Tensor]) -> Sequence[Any]:
        return backend.interpolate_clusters(scorers, vectors, self.options.cluster_weight)


class Auto(Stage):
    """Self-training, which ends with a calibration of its own."""

    name, order = "auto", 90

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        new, former = job.embed(system), job.former()
        with job.new.run.console.stage(f"adapting the back end, {job.new.name}"):
            system, note, is_adapted = self_trained(system, former, new)
        job.notes.append(note)
        if is_adapted:
            job.notes.append(
                f"Its scores are calibrated for such audio, where about 1% of strangers score above "
                f"{system.info['threshold']['score']:g}. Without labels, allow for several times that."
            )
            return system
        undo = backend.center if is_fused(system) else backend.undo_shift  # Widening would end a fusion's calibration.
        return _without_clusters(job.centred(system, undo), job, new)


class Calibration(Stage):
    """The end of every adaptation without `auto`."""

    name, order = "calibration", 90

    @property
    def is_chosen(self) -> bool:
        return bool(self.options.stages) and "auto" not in self.options.stages

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        new, former = job.embed(system), job.former()
        with job.new.run.console.stage(f"calibration, {job.new.name}"):
            calibrated = self_calibrated(system, former, new, job.adapted_on or (lambda _: system))
        if calibrated:
            job.notes.append("Calibrated for the new audio without labels.")
            return calibrated
        job.notes.append(f"{TOO_FEW} No calibration is fitted.")
        return _without_clusters(system, job, new)


def _without_clusters(system: IVectorSystem, job: Adaptation, new: Embeddings) -> IVectorSystem:
    """Only a fusion's calibration holds in a new domain, and only if no `ScorerStage` has changed its back ends."""
    if not (system.calibrated and is_fused(system)) or job.adapted_on or job.recoloured:
        return marked_calibrated(system, False)
    return system if system is job.former() else confined(system, job.former(), new)
