"""Dividing data between the two halves of a gender-dependent system."""

from collections.abc import Mapping, Sequence

import torch

from ivector_torch.backend.scorer import Items
from ivector_torch.errors import InputError
from ivector_torch.pipeline.dataset import Dataset, Shard, Survey
from ivector_torch.subsystem import Extractor

GENDERS = ("f", "m")


def by_known_gender(survey: Survey) -> list[Survey]:
    return _divided(survey, {utterance.id: utterance.gender for utterance, _ in survey.readable})


def by_guessed_gender(survey: Survey, dataset: Dataset, extractors: Sequence[Extractor]) -> list[Dataset]:
    """Unlabelled audio goes to the gender whose UBM fits it better."""

    def guess(shard: Shard) -> list[Items]:
        return [torch.stack([e.affinity(dataset.frames(shard, e.frontend)) for e in extractors], 1).argmax(1)]

    with dataset.run.console.stage(f"genders, {dataset.name}", dataset.steps):
        (guesses,) = dataset.collect(guess)
    genders = {utterance.id: GENDERS[index] for utterance, index in zip(dataset.usable, guesses.tolist(), strict=True)}
    return [
        Dataset(half, list(dataset.frontends.values()), dataset.run).prepare() for half in _divided(survey, genders)
    ]


def _divided(survey: Survey, genders: Mapping[str, str | None]) -> list[Survey]:
    halves = []
    for gender in GENDERS:
        readable = [(utterance, header) for utterance, header in survey.readable if genders.get(utterance.id) == gender]
        if not readable:
            raise InputError(f"gender_dependent=true: {survey.name} has no utterance of gender {gender}")
        halves.append(Survey(f"{survey.name} ({gender})", readable, {}))
    return halves
