"""Calibration by logistic regression, and the trials of held-out speakers that train it and the fusion."""

import math
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ivector_torch.backend.scorer import balanced_order, group_means, number_speakers
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import fitting, seeded_permutation
from ivector_torch.core.model import Model, tensor

UNCHANGED = 0  # The channel number of audio that went through no simulated channel.
NO_EVIDENCE = -0.5  # the ratio that says next to nothing, and is not accepted at even odds
_NEWTON_STEPS = 50
_MANY_TRIALS = 100_000  # Fewer are fitted on the host: each step waits for a GPU, and would give it next to no work.
_FOLDS, _LEAST_FOLDS = 4, 3  # With fewer, too few speakers are left to train a back end.
_TESTED_SPEAKERS, _TESTED_UTTERANCES = 50, 500  # in a fold for a calibration
_FUSION_SPEAKERS, _FUSION_RECORDINGS = 100, 3500  # in a fold for a fusion
_FUSION_TRIALS = 6000  # per fold, kind and answer
_ENOUGH_TRIALS = 200  # A kind with fewer targets or non-targets has less than its weight.
_SHORT_SECONDS, _LONG_SECONDS = 1.6, 9.0


class Calibration(Model):
    """scores [..., systems] ↦ scores @ weights + offset. With several systems, this is fusion."""

    weights: Tensor = tensor("systems")
    offset: Tensor = tensor("")

    def forward(self, scores: Tensor) -> Tensor:
        return (scores.to(self.weights) * self.weights).sum(-1) + self.offset


@fitting
def fit_calibration(scores: Tensor, is_target: Tensor, prior: float = 0.1, penalty: float = 0.0) -> Calibration:
    """Fit to scores [N] or [N, systems]. `prior` chooses the operating point at which the fit is best.

    Labels count as 1/(n + 2) uncertain, which keeps the map finite when a few trials are perfectly separated.
    `penalty` times half the squared weights of the standardised scores is added to the mean loss.
    """
    device, home = scores.device, torch.device("cpu") if len(scores) < _MANY_TRIALS else scores.device
    scores, is_target = scores.to(home, torch.float64).reshape(len(scores), -1), is_target.to(home, torch.bool)
    targets, nontargets = int(is_target.sum()), int((~is_target).sum())
    if not (targets and nontargets and 0 < prior < 1 and scores.isfinite().all()):
        raise InputError(
            f"calibration needs finite scores, a prior between 0 and 1, and both kinds of trial: "
            f"there are {targets} targets and {nontargets} non-targets"
        )
    deviation, mean = torch.std_mean(scores, 0)
    deviation = deviation.where(deviation > 0, 1.0)
    features = pad((scores - mean) / deviation, (0, 1), value=1)
    as_target = torch.where(is_target, (targets + 1) / targets, 1 / nontargets).to(scores)
    as_other = torch.where(is_target, 1 / targets, (nontargets + 1) / nontargets).to(scores)
    on_target, on_other = prior * as_target / (targets + 2), (1 - prior) * as_other / (nontargets + 2)
    log_odds, ridge = math.log(prior / (1 - prior)), pad(torch.full_like(mean, penalty), (0, 1))

    def loss(parameters: Tensor) -> Tensor:
        logits = features @ parameters + log_odds
        return (on_target + on_other) @ softplus(logits) - on_target @ logits + ridge @ parameters.square() / 2

    parameters = features.new_zeros(features.shape[1])
    current = loss(parameters)
    for _ in range(_NEWTON_STEPS):
        posteriors = (features @ parameters + log_odds).sigmoid()
        weighted = (on_target + on_other) * posteriors
        curvature = (features.T * (weighted * (1 - posteriors))) @ features
        curvature.diagonal().add_(ridge + 1e-10)
        step = torch.linalg.solve(curvature, (weighted - on_target) @ features + ridge * parameters)
        while (lower := loss(parameters - step)) > current and step.abs().max() > 1e-9:
            step = step / 2
        parameters, current = parameters - step, lower
        if step.abs().max() < 1e-5:
            break
    weights = parameters[:-1] / deviation
    return Calibration(weights, parameters[-1] - weights @ mean).to(device)


def speaker_folds(speakers: Tensor, count: int, seed: int, most: int | None = None, least: int = 2) -> list[Tensor]:
    """For each of `least` to `count` folds, or none, which of the items [N] it holds out. `speakers` [N] count from 0.

    A fold gets at least two speakers who recur. It gets at `most` so many of them, and so many who occur once.
    """
    sizes = speakers.bincount()
    shuffled = seeded_permutation(seed, len(sizes))
    recurring, single = shuffled[sizes[shuffled] > 1], shuffled[sizes[shuffled] == 1]
    count = min(count, len(recurring) // 2)
    held = (torch.cat([recurring[fold::count][:most], single[fold::count][:most]]) for fold in range(count))
    return [torch.isin(speakers, some) for some in held] if count >= least else []


class Fold(NamedTuple):
    training: Tensor  # positions
    tested: Tensor
    enroll: Tensor  # positions among the tested
    test: Tensor
    is_target: Tensor


def sessions_of(ids: Sequence[str]) -> Tensor:
    """Ids that differ only in their last part, as in `speaker/video/1.wav` or `reader-chapter-1`, share a session."""
    return number_speakers([name.rpartition("/")[0] or re.sub(r"[-_][^-_]*$", "", name) for name in ids])


def folds(speakers: Tensor, sessions: Tensor, seed: int) -> Iterator[Fold]:
    """Nothing, if the speakers are too few. Where speakers have several sessions, a target trial pairs two of them."""
    for held in speaker_folds(speakers, _FOLDS, seed, _TESTED_SPEAKERS, _LEAST_FOLDS):
        tested = held.nonzero()[:, 0]
        tested = tested[balanced_order(speakers[tested], seed)[:_TESTED_UTTERANCES]].sort().values
        enroll, test = torch.triu_indices(len(tested), len(tested), 1)
        same, together = (labels[tested[enroll]] == labels[tested[test]] for labels in (speakers, sessions))
        keep = ~(same & together) if 10 * (same & ~together).sum() > same.sum() else torch.ones_like(same)
        yield Fold((~held).nonzero()[:, 0], tested, enroll[keep], test[keep], same[keep])


class TrialKind(IntEnum):
    """Each kind has targets and non-targets of equal weight, so that only OWN_DEVICE makes the channel evidence."""

    CLEAN = 0  # Neither side went through a simulated channel.
    SHARED_CHANNEL = 1
    DIFFERENT_CHANNELS = 2
    OWN_DEVICE = 3  # Targets come from one sitting, and impostors speak into another close microphone.
    SHORT = 4
    LONG = 5
    LONG_SITTING = 6  # Long clean recordings, with targets from one sitting.


_KIND_WEIGHTS = (0.5, 0.5, 1.5, 3.0, 0.1, 0.2, 0.05)  # in that order. They were chosen on the development trials.


class RecordingLabels(NamedTuple):
    """The labels [N] of the training utterances and their copies, on the CPU. Numbers count from 0."""

    speakers: Tensor
    sessions: Tensor
    utterances: Tensor  # A copy has the number of its original.
    channels: Tensor
    is_close: Tensor  # The channel has neither a room nor a telephone line.
    seconds: Tensor  # of speech


class FusionTrials(NamedTuple):
    enroll: Tensor  # positions among the recordings
    test: Tensor
    is_target: Tensor
    kinds: Tensor

    @staticmethod
    def joined(folds: "Sequence[tuple[Tensor, FusionTrials]]") -> "FusionTrials":
        return FusionTrials(*map(torch.cat, zip(*(trials for _, trials in folds), strict=True)))

    @property
    def are_of_both_answers(self) -> bool:
        """Whether some kind has targets and non-targets."""
        return bool(torch.isin(self.kinds[self.is_target], self.kinds[~self.is_target]).any())

    def balanced(self, count: int, seed: int) -> Tensor:
        """Random positions, among which each kind has its weight, half of it in targets."""
        counts = (2 * self.kinds + self.is_target).bincount(minlength=2 * len(TrialKind)).view(-1, 2)
        weights = torch.tensor(_KIND_WEIGHTS) * (counts.amin(1) / _ENOUGH_TRIALS).clamp_max(1)
        chances = weights[self.kinds] / counts[self.kinds, self.is_target.long()]
        return torch.multinomial(chances, count, replacement=True, generator=torch.Generator().manual_seed(seed))

    def among_their_recordings(self, device: torch.device) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The positions of the recordings that are tried, and the trials as pairs of positions among those."""
        rows, pairs = torch.stack([self.enroll, self.test]).unique(return_inverse=True)
        return rows, (pairs[0].to(device), pairs[1].to(device))


def held_out_trials(recordings: RecordingLabels, vectors: Tensor, seed: int) -> Iterator[tuple[Tensor, FusionTrials]]:
    """For each fold, which recordings [N] may train its back ends, and its trials. Nothing if speakers are too few.

    `vectors` [N, R] are the recordings' i-vectors of all views, side by side.
    """
    speakers = recordings.speakers
    of_utterances = torch.stack([speakers, recordings.utterances]).unique(dim=1)[0]  # a copy is no second utterance
    types, random = voice_types(vectors, speakers), np.random.default_rng(seed)
    for held_utterances in speaker_folds(of_utterances, _FOLDS, seed, _FUSION_SPEAKERS, _LEAST_FOLDS):
        held = torch.isin(speakers, of_utterances[held_utterances])
        yield ~held, _draw(recordings, types, _at_most(held.numpy(), _FUSION_RECORDINGS, random), random)


def voice_types(vectors: Tensor, speakers: Tensor) -> Tensor:
    """The side [N] of the speakers' first principal axis that each recording's speaker is on, which is mostly the sex.

    Impostors are drawn from the same side. Otherwise the sex alone would be evidence enough to accept them.
    """
    means = group_means(vectors, speakers)[0].cpu().double()
    means -= means.mean(0)
    return (means @ torch.linalg.eigh(means.T @ means).eigenvectors[:, -1] > 0)[speakers]


def _draw(recordings: RecordingLabels, types: Tensor, tested: np.ndarray, random: np.random.Generator) -> FusionTrials:
    """From masks over all pairs of the tested recordings. NumPy searches those several times faster than torch."""

    def same(labels: Tensor) -> np.ndarray:
        return np.equal.outer(labels.int().numpy()[tested], labels.int().numpy()[tested])

    def both(holds: Tensor) -> np.ndarray:
        return np.logical_and.outer(holds.numpy()[tested], holds.numpy()[tested])

    same_speaker, same_channel = same(recordings.speakers), same(recordings.channels)
    once = ~np.tri(len(tested), dtype=bool)
    targets = once & same_speaker & ~same(recordings.utterances)
    same_sitting = targets & same(recordings.sessions)
    if 10 * np.count_nonzero(targets & ~same_sitting) > np.count_nonzero(targets):
        targets &= ~same_sitting
    impostors = once & ~same_speaker & same(types)
    impostors = impostors if impostors.any() else once & ~same_speaker
    clean, long = both(recordings.channels == UNCHANGED), both(recordings.seconds > _LONG_SECONDS)
    conditions = {
        TrialKind.CLEAN: clean,
        TrialKind.SHARED_CHANNEL: same_channel & ~clean,
        TrialKind.DIFFERENT_CHANNELS: ~same_channel,
        TrialKind.SHORT: both(recordings.seconds < _SHORT_SECONDS) & (clean | ~same_channel),
        TrialKind.LONG: long,
    }
    candidates = {kind: (impostors & holds, targets & holds) for kind, holds in conditions.items()}
    candidates[TrialKind.OWN_DEVICE] = (impostors & both(recordings.is_close), same_sitting & clean)
    candidates[TrialKind.LONG_SITTING] = (impostors & long & clean, same_sitting & long & clean)
    columns = []
    for kind, answers in candidates.items():
        for is_target, allowed in enumerate(answers):
            pairs = tested[np.stack(divmod(_at_most(allowed, _FUSION_TRIALS, random), len(tested)))]
            columns.append(np.concatenate([pairs, np.tile([[is_target], [kind]], pairs.shape[1])]))
    enroll, test, is_targets, kinds = torch.from_numpy(np.concatenate(columns, 1))
    return FusionTrials(enroll, test, is_targets.bool(), kinds)


def _at_most(allowed: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Random flat positions at which a mask holds."""
    positions = np.flatnonzero(allowed)
    return random.choice(positions, min(count, len(positions)), replace=False)
