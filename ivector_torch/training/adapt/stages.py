"""The stages of an adaptation, in their order: the channel, then T, then the back end."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ivector_torch.adaptation import Shift, adapt_backends
from ivector_torch.adaptation.backend import judge_for
from ivector_torch.backend import PLDA, Scorer, fit_norm
from ivector_torch.model.embedders import Embedder, Embeddings, IVectorExtractor
from ivector_torch.model.scoring import is_fused, marked_calibrated
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import FULL_BAND_VIEWS
from ivector_torch.runs.dataset import Dataset, require_mostly_usable
from ivector_torch.runs.passes import EmbeddedCorpus, embed_dataset
from ivector_torch.simulation.matching import ChannelMatch
from ivector_torch.training.adapt.channel import estimate_channel, train_further
from ivector_torch.training.adapt.self_training import Clustered
from ivector_torch.training.backends import embed_source, train_backends
from ivector_torch.training.extractors import adapt_subspaces
from ivector_torch.training.recipe import Recipe


@dataclass(frozen=True)
class Adaptation:
    """A system on its way to the new domain. Each stage returns a new one of these."""

    system: IVectorSystem
    source: Dataset | None  # as the system's back end was trained on it: through the matched channel, if there is one
    new: Dataset
    recipe: Recipe
    trained_on_source: bool  # whether T has seen `source`, and nothing else
    match: ChannelMatch | None = None
    recoloured: bool = False  # by CORAL
    clusters: Clustered | None = None  # of the new domain, if a stage has found them
    adapted_on: Callable[[Clustered], IVectorSystem] | None = None  # repeats the last stage on a part of the new domain
    notes: tuple[str, ...] = ()  # what was done, for the user
    shifts: Mapping[str, Shift] = field(default_factory=dict)  # how far the new domain lay, at each step

    def noting(self, text: str) -> "Adaptation":
        return dataclasses.replace(self, notes=(*self.notes, text))

    def new_embeddings(self, embedders: Sequence[Embedder] | None = None) -> Embeddings:
        utterances, embeddings, _ = embed_dataset(self.new, embedders or self.system.embedders, self.system.detector)
        failed = self.new.problems.keys() & {utterance.id for utterance in self.new.utterances}
        require_mostly_usable(
            self.new.name, len(utterances), {name: self.new.problems[name] for name in sorted(failed)}
        )
        return embeddings

    def embedded_source(self, new: Embeddings) -> EmbeddedCorpus:
        """As the back ends were trained on it."""
        assert self.source
        system = self.system
        return embed_source(
            self.source, system.embedders, system.detector, self.recipe, new if self.recoloured else None
        )

    def judges(self, new: Embeddings) -> list[PLDA] | None:
        """A PLDA for each subsystem, to measure a shift with. Other back ends need the source for that."""
        scorers = [part.scorer for part in self.system.subsystems]
        if all(isinstance(scorer, PLDA) for scorer in scorers):
            return scorers
        if self.source is None:
            return None
        source = self.embedded_source(new)
        return [judge_for(*pair) for pair in zip(scorers, source.embeddings.items, strict=True)]  # type: ignore[misc]

    def scorers_with(self, new: Embeddings) -> tuple[list[Any], list[Any]]:
        """Each subsystem's one or two scorers in turn, and beside each the embeddings that it reads."""
        pairs = [
            (one, own) for part, own in zip(self.system.subsystems, new.items, strict=True) for one in part.scorers
        ]
        return [scorer for scorer, _ in pairs], [own for _, own in pairs]

    def with_scorers(self, scorers: Sequence[Scorer], new: Embeddings) -> "Adaptation":
        """A cohort belongs to its scorer, so it is drawn again: from the source, or else from the new domain.

        `scorers` are in the order of `scorers_with`.
        """
        system, cohorts, speakers = self.system, new.items, None
        if self.source and any(part.norm for part in system.subsystems):
            corpus = self.embedded_source(new)
            cohorts, speakers = corpus.embeddings.items, corpus.speakers
        parts, remaining = [], iter(scorers)
        for part, cohort in zip(system.subsystems, cohorts, strict=True):
            scorer, clean_scorer = next(remaining), part.clean_scorer and next(remaining)
            norm = part.norm and fit_norm(scorer, cohort, speakers, part.norm.options, self.recipe.seed)
            parts.append(part.replace(scorer=scorer, clean_scorer=clean_scorer, norm=norm))
        return dataclasses.replace(self, system=marked_calibrated(system.replace(subsystems=parts), system.calibrated))


def adapt_extractors(state: Adaptation) -> Adaptation:
    """The channel and T, as far as the recipe asks. With the source, the back ends are then trained again."""
    system, recipe, options = state.system, state.recipe, state.recipe.adapt
    extractors = [embedder for embedder in system.embedders if isinstance(embedder, IVectorExtractor)]
    if options.channel or options.auto:
        match, note = estimate_channel(state.source, state.new, system, recipe)
        state = state.noting(note)
        if match and state.source:
            matched = dataclasses.replace(
                state.source.without_copies(), name=f"{state.source.name} (matched)", channel=match, measures_bands=True
            )
            extractors = (
                extractors[: len(FULL_BAND_VIEWS)] if is_fused(system) else extractors
            )  # each gets the new band
            extractors = train_further(matched, extractors, system, match, recipe) if extractors else []
            state = dataclasses.replace(state, source=matched, match=match, trained_on_source=True)
    if options.method != "none":
        extractors = adapt_subspaces(state.new, extractors, system.detector, recipe)
        state = dataclasses.replace(state, trained_on_source=False)
    if not (state.match or options.method != "none" or options.coral):
        return state
    embedders = [*extractors, *(one for one in system.embedders if not isinstance(one, IVectorExtractor))]
    if state.source is None:  # map keeps the coordinates that the back end reads
        changed = iter(extractors)
        parts = [
            part.replace(embedder=next(changed)) if isinstance(part.embedder, IVectorExtractor) else part
            for part in system.subsystems
        ]
        return dataclasses.replace(state, system=marked_calibrated(system.replace(subsystems=parts), system.calibrated))
    recolour_as = state.new_embeddings(embedders) if options.coral else None
    if state.match and is_fused(system):  # the calibration for the new domain follows, so a rough one serves here
        recipe = dataclasses.replace(recipe, calibration_folds=min(recipe.calibration_folds, 1))
    system = train_backends(state.source, embedders, system.detector, recipe, state.trained_on_source, recolour_as)
    return dataclasses.replace(state, system=system, recoloured=options.coral)


def adapt_scorers(state: Adaptation) -> Adaptation:
    """The single stages that change a trained back end."""
    if not state.recipe.adapt.changes_scorers:
        return state

    def adapted_on(new: Embeddings) -> Adaptation:
        scorers, items = state.scorers_with(new)
        return state.with_scorers(adapt_backends(scorers, items, state.recipe.adapt), new)

    return dataclasses.replace(
        adapted_on(state.new_embeddings()), adapted_on=lambda part: adapted_on(part.embeddings).system
    )
