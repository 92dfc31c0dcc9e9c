"""A gender-dependent system is two whole systems, each trained or adapted by itself, behind a `GenderRouter`."""

from collections.abc import Mapping, Sequence

import torch

from ivector_torch.core.errors import InputError
from ivector_torch.model.combiners import GENDERS, Combiner, GenderRouter, WeightedSum
from ivector_torch.model.scoring import marked_calibrated
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import embed_dataset


def joined(halves: Sequence[IVectorSystem]) -> IVectorSystem:
    """The one system, if there is only one."""
    if len(halves) == 1:
        return halves[0]
    views = [view for half in halves for view in half.subsystems]
    both = halves[0].replace(subsystems=views, combiner=GenderRouter([half.combiner for half in halves]))
    return marked_calibrated(both, all(half.calibrated for half in halves))


def halves_of(system: IVectorSystem) -> list[IVectorSystem]:
    """The system itself, if it does not depend on gender."""
    if len(combiners := _split(system.combiner)) == 1:
        return [system]
    views, count = list(system.subsystems), combiners[0].count
    first = system.replace(subsystems=views[:count], combiner=combiners[0])
    second = system.replace(subsystems=views[count:], combiner=combiners[1], ceiling=None)  # it reads the first's views
    return [marked_calibrated(half, system.calibrated) for half in (first, second)]


def _split(combiner: Combiner) -> list[Combiner]:
    if isinstance(combiner, GenderRouter):
        return list(combiner.parts)
    if isinstance(combiner, WeightedSum) and len(combiner.parts) == 1:  # a later calibration applies to both halves
        return [combiner.replace(parts=[half]) for half in _split(combiner.parts[0])]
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
