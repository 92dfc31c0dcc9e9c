"""Giving a source dataset its copies through simulated channels."""

import dataclasses
from collections import defaultdict
from typing import cast

from ivector_torch.adaptation.augmentation import BABBLE_SECONDS, BABBLE_UTTERANCES, Augmentation, plan_copies
from ivector_torch.backend.labels import number_speakers
from ivector_torch.core.model import Model
from ivector_torch.runs.dataset import Dataset
from ivector_torch.systems.recordings import PIECE_SECONDS
from ivector_torch.training.recipe import Recipe


def with_copies(source: Dataset, recipe: Recipe, reader: Model) -> Dataset:
    """Each pass over the result makes the copies anew from their seeds, so they are never stored.

    `reader` is the front end, embedder or system whose sample rate they have.
    """
    if not recipe.augmentation or source.kind != "audio" or recipe.system.kind != "ivector":
        return dataclasses.replace(source, measures_bands=False)  # only a fusion needs more than a sample of them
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
    return dataclasses.replace(
        source, entries=entries, augmentation=Augmentation.of(talkers, rate, recipe.seed, source.run.device)
    )
