"""Trials among training speakers that a back end is then fitted without, for calibration."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.labels import balanced_order, number_speakers
from ivector_torch.core.linalg import seeded_permutation

MIN_SPEAKERS = 6  # with several utterances each
_TESTED_SPEAKERS, _TESTED_UTTERANCES = 50, 500  # per fold


class Fold(NamedTuple):
    training: Tensor  # positions
    tested: Tensor
    enroll: Tensor  # positions among the tested
    test: Tensor
    is_target: Tensor


def sessions_of(ids: Sequence[str]) -> Tensor:
    """Ids that differ only in their last part, as in `speaker/video/1.wav` or `reader-chapter-1`, share a session."""
    return number_speakers([name.rpartition("/")[0] or re.sub(r"[-_][^-_]*$", "", name) for name in ids])


def folds(speakers: Tensor, sessions: Tensor, count: int, seed: int) -> Iterator[Fold]:
    """Nothing, if the speakers are too few. Where speakers have several sessions, a target trial pairs two of them."""
    sizes = speakers.bincount()
    shuffled = seeded_permutation(seed, len(sizes))
    repeated, single = shuffled[sizes[shuffled] > 1], shuffled[sizes[shuffled] == 1]
    if len(repeated) < MIN_SPEAKERS:
        return
    count = min(count, len(repeated) // 2)
    for index in range(count):
        own = repeated[index::count][:_TESTED_SPEAKERS]
        held = torch.isin(speakers, torch.cat([own, single[index::count][: len(own)]]))
        tested = held.nonzero()[:, 0]
        tested = tested[balanced_order(speakers[tested], seed)[:_TESTED_UTTERANCES]].sort().values
        enroll, test = torch.triu_indices(len(tested), len(tested), 1)
        same, together = (labels[tested[enroll]] == labels[tested[test]] for labels in (speakers, sessions))
        keep = ~(same & together) if 10 * (same & ~together).sum() > same.sum() else torch.ones_like(same)
        yield Fold((~held).nonzero()[:, 0], tested, enroll[keep], test[keep], same[keep])
