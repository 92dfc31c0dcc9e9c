"""The trials that train the fusion: pairs of recordings of speakers that the back ends are then fitted without."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivector_torch.backend.held_out import MIN_SPEAKERS
from ivector_torch.backend.scorer import group_means
from ivector_torch.core.linalg import seeded_permutation

UNCHANGED = 0  # The channel number of audio that went through no simulated channel.
_FOLDS = 4
_TESTED_SPEAKERS, _TESTED_RECORDINGS = 100, 3500  # per fold
_TRIALS = 6000  # per fold, kind and answer
_SHORT_SECONDS, _LONG_SECONDS = 1.6, 9.0


class Kind(IntEnum):
    """Each kind has targets and non-targets of equal weight, so that only OWN_DEVICE makes the channel evidence."""

    CLEAN = 0  # Neither side went through a simulated channel.
    SHARED_CHANNEL = 1
    DIFFERENT_CHANNELS = 2
    OWN_DEVICE = 3  # Targets come from one sitting, and impostors speak into another close microphone.
    SHORT = 4
    LONG = 5
    LONG_SITTING = 6  # Long clean recordings, with targets from one sitting.


class Recordings(NamedTuple):
    """The labels [N] of the training utterances and their copies, on the CPU. Numbers count from 0."""

    speakers: Tensor
    sessions: Tensor
    utterances: Tensor  # A copy has the number of its original.
    channels: Tensor
    is_close: Tensor  # The channel has neither a room nor a telephone line.
    seconds: Tensor  # of speech


class Trials(NamedTuple):
    enroll: Tensor  # positions among the recordings
    test: Tensor
    is_target: Tensor
    kinds: Tensor

    @property
    def are_of_both_answers(self) -> bool:
        """Whether some kind has targets and non-targets."""
        return bool(torch.isin(self.kinds[self.is_target], self.kinds[~self.is_target]).any())


def held_out_trials(recordings: Recordings, vectors: Tensor, seed: int) -> Iterator[tuple[Tensor, Trials]]:
    """For each fold, which recordings [N] may train its back ends, and its trials. Nothing if speakers are too few.

    `vectors` [N, R] are the recordings' i-vectors of all views, side by side.
    """
    speakers = recordings.speakers
    sizes = torch.stack([speakers, recordings.utterances]).unique(dim=1)[0].bincount()
    shuffled = seeded_permutation(seed, len(sizes))
    repeated, single = shuffled[sizes[shuffled] > 1], shuffled[sizes[shuffled] == 1]
    if len(repeated) < MIN_SPEAKERS:
        return
    types, count = voice_types(vectors, speakers), min(_FOLDS, len(repeated) // 2)
    random = np.random.default_rng(seed)
    for fold in range(count):
        held = torch.isin(speakers, torch.cat([some[fold::count][:_TESTED_SPEAKERS] for some in (repeated, single)]))
        tested = _at_most(held.numpy(), _TESTED_RECORDINGS, random)
        yield ~held, _draw(recordings, types, tested, random)


def voice_types(vectors: Tensor, speakers: Tensor) -> Tensor:
    """The side [N] of the speakers' first principal axis that each recording's speaker is on, which is mostly the sex.

    Impostors are drawn from the same side. Otherwise the sex alone would be evidence enough to accept them.
    """
    means = group_means(vectors, speakers)[0].cpu().double()
    means -= means.mean(0)
    return (means @ torch.linalg.eigh(means.T @ means).eigenvectors[:, -1] > 0)[speakers]


def _draw(recordings: Recordings, types: Tensor, tested: np.ndarray, random: np.random.Generator) -> Trials:
    """From masks over all pairs of the tested recordings. NumPy searches those several times faster than torch."""

    def same(labels: Tensor) -> np.ndarray:
        own = labels.int().numpy()[tested]
        return own[:, None] == own

    def both(holds: Tensor) -> np.ndarray:
        own = holds.numpy()[tested]
        return own[:, None] & own

    one_speaker, one_channel, once = (
        same(recordings.speakers),
        same(recordings.channels),
        ~np.tri(len(tested), dtype=bool),
    )
    targets = once & one_speaker & ~same(recordings.utterances)
    one_sitting = targets & same(recordings.sessions)
    if 10 * np.count_nonzero(targets & ~one_sitting) > np.count_nonzero(targets):
        targets &= ~one_sitting
    impostors = once & ~one_speaker & same(types)
    impostors = impostors if impostors.any() else once & ~one_speaker
    clean, long = both(recordings.channels == UNCHANGED), both(recordings.seconds > _LONG_SECONDS)
    conditions = {
        Kind.CLEAN: clean,
        Kind.SHARED_CHANNEL: one_channel & ~clean,
        Kind.DIFFERENT_CHANNELS: ~one_channel,
        Kind.SHORT: both(recordings.seconds < _SHORT_SECONDS) & (clean | ~one_channel),
        Kind.LONG: long,
    }
    candidates = {kind: (impostors & holds, targets & holds) for kind, holds in conditions.items()}
    candidates[Kind.OWN_DEVICE] = (impostors & both(recordings.is_close), one_sitting & clean)
    candidates[Kind.LONG_SITTING] = (impostors & long & clean, one_sitting & long & clean)
    columns = []
    for kind, answers in candidates.items():
        for is_target, allowed in enumerate(answers):
            pairs = tested[np.stack(divmod(_at_most(allowed, _TRIALS, random), len(tested)))]
            columns.append(np.concatenate([pairs, np.tile([[is_target], [kind]], pairs.shape[1])]))
    enroll, test, is_targets, kinds = torch.from_numpy(np.concatenate(columns, 1))
    return Trials(enroll, test, is_targets.bool(), kinds)


def _at_most(allowed: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Random flat positions at which a mask holds."""
    positions = np.flatnonzero(allowed)
    return random.choice(positions, min(count, len(positions)), replace=False)
