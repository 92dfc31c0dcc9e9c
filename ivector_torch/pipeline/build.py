"""From surveyed data to systems: one stack of subsystems, or one per gender."""

from collections.abc import Mapping, Sequence

import torch

from ivector_torch.errors import InputError
from ivector_torch.frontend import BaseFrontend
from ivector_torch.pipeline.adapting import Adapter, Stack
from ivector_torch.pipeline.config import Recipe
from ivector_torch.pipeline.dataset import Dataset
from ivector_torch.pipeline.extractors import train_extractors
from ivector_torch.pipeline.outputs import list_skipped
from ivector_torch.pipeline.recipe import changes_scoring
from ivector_torch.pipeline.run import Run
from ivector_torch.pipeline.survey import Survey
from ivector_torch.system import IVectorSystem

GENDERS = ("f", "m")
UNLABELLED = "data.train has no speaker labels: the scores are centred cosines, and are not calibrated."
UNCALIBRATED = "The scores are not calibrated. ivector_torch.calibrate does that from a few labelled trials."


def build_systems(
    run: Run,
    recipe: Recipe,
    frontends: Sequence[BaseFrontend],
    source: Survey | None,
    new: Survey | None,
    stored: IVectorSystem | None,
    compare: bool,
) -> dict[str, IVectorSystem]:
    """The systems by name: the unadapted one if it is the result or is to be compared, then the adapted one."""
    sources: Sequence[Survey | None] = [source]
    if recipe.gender_dependent:
        sources = _halves(source, {u.id: u.gender for u, _ in source.readable}) if source else [None, None]
    stacks = [_stack(index, survey, run, recipe, frontends, stored, bool(new)) for index, survey in enumerate(sources)]
    datasets, notes, systems = [stack.source for stack in stacks if stack.source], [], {}
    if compare or not new:
        stacks = [stack if stack.parts else stack.with_scoring(recipe, stored) for stack in stacks]
        systems["unadapted" if new else "result"] = _system(stacks, recipe)
    if new:
        halves = _by_guessed_gender(new, stacks, datasets, run) if recipe.gender_dependent else [new]
        adapters = [Adapter(half, recipe, run, stored, datasets) for half in halves]
        stacks = [adapter.adapt(stack) for adapter, stack in zip(adapters, stacks, strict=True)]
        systems[" + ".join(recipe.adapt.stages)] = _system(stacks, recipe)
        notes = [note for adapter in adapters for note in adapter.notes]
        run.console.shifts |= {f"{a.new.name}, {moment}": shift for a in adapters for moment, shift in a.shifts.items()}

    final = list(systems.values())[-1]
    if not final.calibrated:
        unlabelled = source and recipe.system.kind == "ivector" and not any(u.speaker for u, _ in source.readable)
        notes.append(UNLABELLED if unlabelled else UNCALIBRATED)
        run.console.say(notes[-1])
    final.info["notes"] = notes
    final.info["subspace_data"] = [s.source.survey.id_digest for s in stacks if s.source and s.in_sample]
    if run.world.leads:
        problems = [problem for found in (source, new, *datasets) if found for problem in found.problems.values()]
        list_skipped(run.out, run.console, list(dict.fromkeys(problems)))
    return systems


def _stack(
    index: int,
    source: Survey | None,
    run: Run,
    recipe: Recipe,
    frontends: Sequence[BaseFrontend],
    stored: IVectorSystem | None,
    adapts: bool,
) -> Stack:
    """The back end is left to be trained, unless a stored one is the baseline of an adaptation."""
    if stored is None:
        assert source
        dataset = Dataset(source, frontends, run)
        return Stack(train_extractors(dataset, frontends, recipe) if frontends else [None], dataset, in_sample=True)
    parts = [stored.subsystems[index]] if recipe.gender_dependent else stored.subsystems
    extractors = [part.extractor for part in parts]
    if source is None:
        return Stack(extractors, None, parts, stored.calibrated)
    dataset = Dataset(source, [extractor.frontend for extractor in extractors if extractor], run)
    in_sample = source.id_digest in stored.info.get("subspace_data", ())
    if adapts and not changes_scoring(recipe, stored):
        return Stack(extractors, dataset, parts, stored.calibrated, in_sample=in_sample)
    return Stack(extractors, dataset, in_sample=in_sample)


def _system(stacks: Sequence[Stack], recipe: Recipe) -> IVectorSystem:
    genders = GENDERS if recipe.gender_dependent else [None]
    parts = [part.replace(gender=gender) for stack, gender in zip(stacks, genders, strict=True) for part in stack.parts]
    return IVectorSystem(parts, {"calibrated": all(stack.calibrated for stack in stacks)})


def _by_guessed_gender(new: Survey, stacks: Sequence[Stack], datasets: list[Dataset], run: Run) -> list[Survey]:
    """Unlabelled audio goes to the gender whose UBM fits it better."""
    extractors = [stack.audible[0] for stack in stacks]
    datasets.append(dataset := Dataset(new, [extractor.frontend for extractor in extractors], run))
    (guesses,) = dataset.collect(
        "genders",
        lambda shard: [torch.stack([e.affinity(shard.frames[e.frontend.options]) for e in extractors], 1).argmax(1)],
    )
    return _halves(new, {u.id: GENDERS[index] for u, index in zip(dataset.usable, guesses.tolist(), strict=True)})


def _halves(survey: Survey, genders: Mapping[str, str | None]) -> list[Survey]:
    halves = [
        survey.part(
            (pair for pair in survey.readable if genders.get(pair[0].id) == gender), f"{survey.name} ({gender})"
        )
        for gender in GENDERS
    ]
    if empty := [half.name for half in halves if len(half.readable) < 2]:
        raise InputError(f"gender_dependent=true: {empty[0]} has fewer than two utterances")
    return halves
