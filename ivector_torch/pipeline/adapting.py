"""Adapting subsystems that share their data: the channel, then T, then the back end."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ivector_torch.adaptation import (
    ChannelMatch,
    Shift,
    adapt_backends,
    adapt_by_evidence,
    coral,
    match_channel,
    matching,
    measure_shift,
)
from ivector_torch.adaptation.auto import MIN_SPEAKERS, MIN_UTTERANCES, judge_for
from ivector_torch.adaptation.profile import MIN_SECONDS
from ivector_torch.backend import PLDA, fit_norm
from ivector_torch.errors import InputError
from ivector_torch.frontend import BaseFrontend, Frontend
from ivector_torch.io.audio import Clip
from ivector_torch.linalg import seeded_permutation
from ivector_torch.pipeline.cache import digest
from ivector_torch.pipeline.config import Recipe
from ivector_torch.pipeline.dataset import Dataset
from ivector_torch.pipeline.extractors import adapt_subspaces, train_extractors
from ivector_torch.pipeline.run import Run
from ivector_torch.pipeline.scoring import Material, source_material, train_scoring
from ivector_torch.pipeline.shards import Simulation
from ivector_torch.pipeline.survey import Survey, require_mostly_usable
from ivector_torch.recordings import Recording, load
from ivector_torch.subsystem import Extractor, Subsystem
from ivector_torch.system import IVectorSystem

_MIN_RECORDINGS = 15  # to estimate a channel from
_CONVINCING_RECORDINGS = 80  # with fewer, a channel counts only if several voices share it
_MIXED_SHARE = 0.25  # with so many recordings like the source, training on the new channel alone would cost them
_DENOISE = 2.0


@dataclass(frozen=True)
class Stack:
    """Subsystems whose scores add: a whole system, or one gender's half of it."""

    extractors: Sequence[Extractor | None]
    source: Dataset | None
    parts: list[Subsystem] = field(default_factory=list)  # empty while the back end is still to be trained
    calibrated: bool = False
    material: Material | None = None  # the source, as these extractors give it
    in_sample: bool = False  # whether T was trained on the source, and on nothing else

    @property
    def audible(self) -> list[Extractor]:
        return [extractor for extractor in self.extractors if extractor]

    def with_scoring(
        self, recipe: Recipe, stored: IVectorSystem | None, new: Sequence[Tensor] | None = None
    ) -> "Stack":
        """With `new`, the back ends are trained on the source as CORAL recolours it."""
        assert self.source
        material = self.material or source_material(self.source, self.extractors, recipe, stored)
        if new is not None:
            material = Material(material.utterances, [coral(*pair) for pair in zip(material.items, new, strict=True)])
        parts, calibrated = train_scoring(
            material, self.source, self.extractors, recipe, self.in_sample and new is None
        )
        return Stack(self.extractors, self.source, parts, calibrated, material, self.in_sample)

    def mixed_with(self, other: "Stack", share: float) -> "Stack":
        """The weighted mean of the two stacks' scores, with `share` for this one."""
        weighted = [(part, share) for part in self.parts] + [(part, 1 - share) for part in other.parts]
        parts = [part.replace(scale=weight * part.scale, offset=weight * part.offset) for part, weight in weighted]
        return Stack([*self.extractors, *other.extractors], None, parts, self.calibrated and other.calibrated)


@dataclass
class Adapter:
    new: Survey
    recipe: Recipe
    run: Run
    stored: IVectorSystem | None
    datasets: list[Dataset]  # gains every one that is read, for the list of unusable audio
    notes: list[str] = field(default_factory=list)  # what was done, for the user
    shifts: dict[str, Shift] = field(default_factory=dict)
    _unchanged: float = 0.0

    def adapt(self, stack: Stack) -> Stack:
        options, stored = self.recipe.adapt, stack.parts[:1]
        if (
            stack.source
            and any(part.norm or not isinstance(part.scorer, PLDA) for part in stored)
            and not options.needs_source
        ):
            # For a new cohort, or to measure a shift against.
            stack = dataclasses.replace(
                stack, material=source_material(stack.source, stack.extractors, self.recipe, self.stored)
            )
        if options.auto:
            return self._automatic(stack)
        stack = self._adapt_extractors(stack)
        if options.stages in (["channel"], [options.method], ["channel", options.method]):
            return stack if stack.parts else stack.with_scoring(self.recipe, self.stored)
        return self._adapt_backends(stack, self._vectors(stack))

    def _adapt_extractors(self, stack: Stack) -> Stack:
        """The same stack if nothing changes."""
        options = self.recipe.adapt
        if options.channel or options.auto:
            stack = self._match_channel(stack)
        if options.method == "none":
            return stack
        parts = [] if stack.source else stack.parts  # map without the source keeps the back end
        extractors = adapt_subspaces(stack.audible, self._dataset(stack), self.recipe)
        parts = [part.replace(extractor=extractor) for part, extractor in zip(parts, extractors, strict=False)]
        return Stack(extractors, stack.source, parts, stack.calibrated)

    def _adapt_backends(self, stack: Stack, new: list[Tensor]) -> Stack:
        options = self.recipe.adapt
        if options.coral or not stack.parts:
            stack = stack.with_scoring(self.recipe, self.stored, new if options.coral else None)
        return self._with_scorers(stack, adapt_backends([part.scorer for part in stack.parts], new, options), new)

    def _automatic(self, original: Stack) -> Stack:
        options = self.recipe.adapt
        if not original.parts or options.needs_source:
            original = original.with_scoring(self.recipe, self.stored)
        self._measure("before adapting", original, new := self._vectors(original))
        stack = self._adapt_extractors(original)
        if changed := stack is not original:
            new = self._vectors(stack)
        stack = self._adapt_backends(stack, new)
        shift = self._measure("after matching the channel" if changed else "before adapting", stack, new)
        is_anecdote = shift.speakers < MIN_SPEAKERS and shift.utterances < _CONVINCING_RECORDINGS
        if changed and is_anecdote and options.stages == ["auto"]:
            self._note("That channel was heard from too few speakers to stand for a domain, so nothing is adapted.")
            return original
        stack = self._by_evidence(stack, new, shift)
        if self._unchanged >= _MIXED_SHARE and options.stages == ["auto"] and not self.recipe.gender_dependent:
            self._note(
                f"{self._unchanged:.0%} of the recordings sound like the source: the old system keeps that share."
            )
            return original.mixed_with(stack, self._unchanged)
        return stack

    def _by_evidence(self, stack: Stack, new: list[Tensor], shift: Shift) -> Stack:
        found = f"{shift.utterances:,} utterances, worth about {shift.speakers:.0f} speakers"
        if not shift.enough:
            self._note(f"The back end is not adapted: {found}, and it takes {MIN_UTTERANCES} and {MIN_SPEAKERS:.0f}.")
            return stack
        found += f", lie {shift.distance / shift.chance:.1f} times as far from the source as chance would put them"
        if not shift.weight:
            self._note(f"The back end is not adapted: {found}.")
            return stack
        with self.run.console.stage(f"adapting the back end, {self.new.name}"):
            scorers = adapt_by_evidence([part.scorer for part in stack.parts], new, shift.weight)
            stack = self._with_scorers(stack, scorers, new)
        self._measure("after adapting the back end", stack, new)
        self._note(f"The back end is adapted {shift.weight:.0%} of the way: {found}.")
        return stack

    def _measure(self, moment: str, stack: Stack, new: list[Tensor]) -> Shift:
        if moment not in self.shifts:
            sources = stack.material.items if stack.material else [None] * len(new)
            judges = [
                judge for part, own in zip(stack.parts, sources, strict=True) if (judge := judge_for(part.scorer, own))
            ]
            if not judges:
                raise InputError(
                    "data.train is missing: without a PLDA back end, +adapt=auto needs it to measure the shift"
                )
            with self.run.console.stage(f"measuring the shift, {self.new.name}"):
                self.shifts[moment] = measure_shift(judges, new)
        return self.shifts[moment]

    def _with_scorers(self, stack: Stack, scorers: Sequence[Any], new: list[Tensor]) -> Stack:
        """A cohort is stored as its scorer prepared it, so it is drawn again: from the source, or else from `new`."""
        cohorts, speakers = (stack.material.items, stack.material.speakers) if stack.material else (new, None)
        parts = [
            part
            if scorer is part.scorer
            else part.replace(
                scorer=scorer,
                norm=part.norm and fit_norm(scorer, cohort, speakers, part.norm.options, self.recipe.seed),
            )
            for part, scorer, cohort in zip(stack.parts, scorers, cohorts, strict=True)
        ]
        return dataclasses.replace(stack, parts=parts)

    def _dataset(self, stack: Stack) -> Dataset:
        self.datasets.append(Dataset(self.new, [extractor.frontend for extractor in stack.audible], self.run))
        return self.datasets[-1]

    def _vectors(self, stack: Stack) -> list[Tensor]:
        dataset = self._dataset(stack)
        material = Material.of(dataset, stack.extractors, self.stored)
        require_mostly_usable(dataset.name, len(dataset.usable), dataset.problems)
        if stack.source and stack.source.survey.kind == "embeddings" and self.stored is None:
            sizes = [found.shape[1] for found in (stack.source.embeddings(), material.items[0])]
            if sizes[0] != sizes[1]:
                raise InputError(f"data.train has embeddings of {sizes[0]} dimensions, and data.adapt of {sizes[1]}")
        return material.items

    def _match_channel(self, stack: Stack) -> Stack:
        source, asked = stack.source, self.recipe.adapt.channel
        if source is None or {source.survey.kind, self.new.kind} != {"audio"}:
            self._note("The channel is not matched: that needs audio in data.train and data.adapt.")
            return stack
        rate, seed, match = stack.audible[0].frontend.sample_rate, self.recipe.seed, None
        with self.run.console.stage(f"estimating the channel, {self.new.name}"):
            samples = [_waveforms(survey, rate, seed) for survey in (source.survey, self.new)]
            if enough := min(map(len, samples)) >= _MIN_RECORDINGS:
                # One process decides for all: the choice among simulations is sensitive to rounding.
                match = self.run.world.gather(
                    match_channel(samples[0], samples[1], rate, seed, asked) if self.run.world.leads else None
                )[0]
        if not enough and asked:
            raise InputError(
                f"+adapt=channel needs {_MIN_RECORDINGS} recordings of {MIN_SECONDS} s or more in each domain"
            )
        if match is None:
            self._note(
                f"The channel is not matched: {'it is like the source' if enough else 'there are too few recordings'}."
            )
            return stack
        self._note(f"The new channel has {match.describe()}. It is simulated on the source.")
        self._unchanged = match.unchanged
        frontends = [_suited(extractor.frontend, match) for extractor in stack.audible]
        survey = dataclasses.replace(source.survey, name=f"{source.name} (matched)")
        heard = Dataset(
            survey, frontends, self.run, Simulation(match, digest(source.key, self.new.key, match.fingerprint()))
        )
        return Stack(train_extractors(heard, frontends, self.recipe, stack.audible), heard, in_sample=True)

    def _note(self, text: str) -> None:
        self.notes.append(text)
        self.run.console.say(text)


def _waveforms(survey: Survey, rate: int, seed: int) -> list[Tensor]:
    """The middle few seconds of a sample of the recordings, shuffled."""
    waveforms, chosen = [], survey.sample(0, matching.SAMPLE, seed).readable
    for row in seeded_permutation(seed, len(chosen)).tolist():
        utterance, header = chosen[row]
        assert isinstance(utterance.source, Clip)
        start = utterance.source.start + max(0.0, header.seconds - matching.SECONDS) / 2
        found = load(utterance.source._replace(start=start, end=start + min(header.seconds, matching.SECONDS)))
        if isinstance(found, Recording) and header.seconds >= MIN_SECONDS:
            waveforms.append(found.at_rate(rate, torch.empty(0)))
    return waveforms


def _suited(frontend: BaseFrontend, match: ChannelMatch) -> BaseFrontend:
    """The front end with noise subtraction if there is noise, and without the bands that the channel leaves empty."""
    if not isinstance(frontend, Frontend):
        return frontend
    options, (low, high) = frontend.options, match.band
    if "noise" in match.effects:
        options = dataclasses.replace(options, denoise=max(options.denoise, _DENOISE))
    high = min(high, options.high_hz or 0.475 * frontend.sample_rate)
    try:
        narrow = Frontend(dataclasses.replace(options, low_hz=max(low, options.low_hz), high_hz=high))
    except InputError:  # its bands do not fit into what is left
        narrow = Frontend(options)
    return narrow.to(frontend.placement.device)
