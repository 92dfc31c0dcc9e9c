"""A gender-dependent system is two whole systems, each trained or adapted by itself, behind a `GenderRouter`."""

from collections.abc import Mapping, Sequence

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
    parts, router = [part for half in halves for part in half.subsystems], GenderRouter([h.combiner for h in halves])
    return marked_calibrated(
        halves[0].replace(subsystems=parts, combiner=router), all(half.calibrated for half in halves)
    )


def halves_of(system: IVectorSystem) -> list[IVectorSystem]:
    """The system itself, if it does not depend on gender."""
    found = _split(system.combiner)
    if len(found) == 1:
        return [system]
    parts = list(system.subsystems)
    pairs = zip((parts[: found[0].count], parts[found[0].count :]), found, strict=True)
    return [
        marked_calibrated(system.replace(subsystems=own, combiner=combiner), system.calibrated)
        for own, combiner in pairs
    ]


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
    utterances, found, _ = embed_dataset(
        dataset, system.combiner.measures(system.embedders), system.detector, "genders"
    )
    is_second = (found.items[1] > found.items[0])[:, 0].tolist()
    return _by_gender(dataset, {one.id: GENDERS[second] for one, second in zip(utterances, is_second, strict=True)})


def _by_gender(dataset: Dataset, genders: Mapping[str, str | None]) -> list[Dataset]:
    halves = [
        dataset.part(
            (e for e in dataset.entries if genders.get(e.utterance.id) == gender), f"{dataset.name} ({gender})"
        )
        for gender in GENDERS
    ]
    if empty := [half.name for half in halves if len(half.entries) < 2]:
        raise InputError(f"gender_dependent=true: {empty[0]} has fewer than two utterances")
    return halves
