"""From cells to speakers: too many agglomerative clusters, which VBx and merges then refine in turn.

The method is that of Landini, Profant, Diez and Burget (2022), with spherical covariances: the vectors arrive in the
PLDA's diagonal form, and are scaled by its between-speaker variances already.

VBx alone keeps more speakers the longer a recording is, since any small difference becomes certain. So the number of
speakers comes from the distance between voices, which does not grow with the length.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ivector_torch.backend.clustering import agglomerate
from ivector_torch.core.linalg import fitting, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.spans import spans
from ivector_torch.diarization.cells import Cells, Settings, pauses_before

_STEPS = 16  # The recursion over time runs on all stretches of so many cells at once.
_TOLERANCE = 1e-4
_LEAST_LOG_LIKELIHOOD = -30.0  # Relative to the best speaker's. It keeps the products above zero.
_LEAST_SHARE = 1e-6


def resegment(cells: Cells, labels: Tensor, settings: Settings) -> Tensor:
    """Improve the cells' speakers [T], which count from 0. A speaker may be left without cells."""
    vectors, seconds = cells.vectors, cells.seconds[:, None]
    follows_pause = send(pauses_before(cells.starts, cells.ends) > settings.pause_seconds, vectors.device)
    stay = torch.where(follows_pause, settings.stay_over_pause, settings.stay_in_speech).to(vectors)
    posteriors = one_hot(labels).to(vectors)
    for _ in range(settings.iterations):
        # The Gaussian posterior of each voice: its mean [S, K], and the trace of its covariance [S].
        weights = posteriors * seconds
        spoken = weights.sum(0)
        voices = weights.T @ vectors / (spoken + settings.prior_seconds)[:, None]
        uncertainties = settings.noise_seconds / (spoken + settings.prior_seconds)
        # The expected log-likelihood of each cell under each voice, without the terms that all voices share.
        fits = vectors @ voices.T - (voices.square().sum(1) + uncertainties) / 2
        shares = (spoken / spoken.sum()).clamp_min(_LEAST_SHARE)
        posteriors = forward_backward(settings.evidence_per_second * seconds * fits, stay, shares)
    return posteriors.argmax(1)


def forward_backward(log_likelihoods: Tensor, stay: Tensor, shares: Tensor) -> Tensor:
    """The posteriors [T, S] of the speakers, from their log-likelihoods [T, S].

    Cell t keeps the speaker of the cell before it with probability stay[t], and otherwise draws one by `shares` [S].
    Such a chain is the same in both directions, so the backward pass is the forward pass of the reversed cells.
    """
    likelihoods = (log_likelihoods - log_likelihoods.amax(1, keepdim=True)).clamp_min(_LEAST_LOG_LIKELIHOOD).exp()
    both_ways = torch.cat([pad(stay[1:], (1, 0)), pad(stay[1:].flip(0), (1, 0))])
    forward, backward = _predictions(torch.cat([likelihoods, likelihoods.flip(0)]), both_ways, shares).chunk(2)
    joint = forward * likelihoods * (backward.flip(0) / shares)
    return joint / joint.sum(1, keepdim=True)


def _predictions(likelihoods: Tensor, stay: Tensor, shares: Tensor) -> Tensor:
    """P(speaker of cell t | the cells before t), [T, S].

    Each stretch starts from where the stretch before it ended in the last sweep. The chain soon forgets its past, so
    a few sweeps reach the result of the plain recursion, whatever the length.
    """
    count, padding = len(likelihoods), -len(likelihoods) % _STEPS
    likelihoods = pad(likelihoods, (0, 0, 0, padding), value=1).unflatten(0, (-1, _STEPS))
    stay = pad(stay, (0, padding)).view(-1, _STEPS, 1)
    steps = list(zip(likelihoods.unbind(1), stay.unbind(1), strict=True))
    entering = shares.expand(len(likelihoods), -1)
    for _ in range(len(likelihoods)):
        belief, predictions = entering, []
        for likelihood, stays in steps:
            predictions.append(torch.lerp(shares, belief, stays))
            belief = predictions[-1] * likelihood
            belief /= belief.sum(1, keepdim=True)
        before, entering = entering, torch.cat([shares[None], belief[:-1]])
        if (entering - before).abs().max() < _TOLERANCE:
            break
    return torch.stack(predictions, 1).flatten(0, 1)[:count]


_LARGEST_DISTANCE = 4  # The squared distance between two opposite unit vectors.
_KEPT_IN_BLOCKS = 10  # Up to so many of a given number of speakers stay apart in each block, however close they are.


class _Goal(NamedTuple):
    """What merging must reach."""

    least: int  # voices
    most: float
    distance: float  # Closer voices merge,
    seconds: float  # and so does a voice with less speech than this.
    is_counted: bool  # Whether the number of speakers is given.


@fitting
def find_speakers(cells: Cells, count: int | None, settings: Settings) -> Tensor:
    """Each cell's speaker [T], from 0. With `count` there are that many, unless there are fewer cells."""
    seconds, least = float(cells.seconds.sum()), count or 1
    block_count = math.ceil(seconds / settings.block_seconds)
    # A block may lack some of a given number of speakers, but the blocks together must be able to reach it.
    least_in_block = min(least, max(_KEPT_IN_BLOCKS, math.ceil(least / block_count)))
    least_seconds = 0 if count else settings.least_share * seconds / block_count
    in_block = _Goal(least_in_block, math.inf, settings.least_distance, least_seconds, bool(count))
    across_blocks = _Goal(least, math.inf, settings.linking_distance, 0, bool(count))

    # Agglomerative clustering compares all pairs. Blocks keep its cost in proportion to the recording's length.
    # `voices` are those of all the blocks so far, and `owners` says to which of them each local label belongs.
    local_labels, owners = [], torch.zeros(0, dtype=torch.long, device=cells.vectors.device)
    voices = Voices(cells.vectors[:0], cells.seconds[:0], cells.seconds[:0])
    for span in spans(len(cells), math.ceil(len(cells) / block_count)):
        labels = _refined(cells[span], _agglomerated(cells[span], in_block.least, settings), in_block, settings)
        local_labels.append(labels + len(owners))
        new = Voices.of(cells[span], labels, settings)
        owners = torch.cat([owners, len(voices) + torch.arange(len(new), device=owners.device)])
        voices, merged = voices.beside(new).merged(across_blocks)
        owners = merged[owners]
    return _refined(cells, owners[torch.cat(local_labels)], across_blocks._replace(most=count or math.inf), settings)


def _agglomerated(cells: Cells, least: int, settings: Settings) -> Tensor:
    """Refining never splits a cluster, so these must be small enough to hold one voice each."""
    count = 2 * least + math.ceil(float(cells.seconds.sum()) / settings.initial_seconds)
    return send(agglomerate(cells.vectors @ cells.vectors.T, count=min(count, len(cells))), cells.vectors.device)


def _refined(cells: Cells, labels: Tensor, goal: _Goal, settings: Settings) -> Tensor:
    """Rounds of VBx and then merges, until there is nothing to merge."""
    while True:
        left, improved = resegment(cells, labels, settings).unique(return_inverse=True)
        if len(left) >= goal.least:
            labels = improved
        voices = Voices.of(cells, labels, settings)
        in_this_round = goal._replace(least=max(goal.least, int(settings.kept_per_round * len(voices))))
        fewer, merged = voices.merged(in_this_round)
        if len(fewer) == len(voices):
            return labels
        labels = merged[labels]


@dataclass(frozen=True)
class Voices:
    """Clusters of cells, as sums."""

    sums: Tensor  # [S, K], of the vectors times their seconds
    seconds: Tensor  # [S]
    energies: Tensor  # [S]: the squared length of the mean less what chance adds to it, times the seconds

    @staticmethod
    def of(cells: Cells, labels: Tensor, settings: Settings) -> "Voices":
        weights = one_hot(labels).to(cells.vectors) * cells.seconds[:, None]
        sums, seconds = weights.T @ cells.vectors, weights.sum(0)
        shortness = (1 / seconds.sum() - 1 / settings.ample_seconds).clamp_min(0)
        by_chance = settings.split_distance / sums.shape[1] + settings.short_distance * shortness
        excess = settings.noise_seconds + seconds * by_chance / 2
        return Voices(sums, seconds, sums.square().sum(1) / seconds - excess)

    @property
    def totals(self) -> tuple[Tensor, ...]:
        """They all add when voices merge. The distance to a merged voice is then the mean of those to its parts."""
        return self.sums, self.seconds, self.energies

    def __len__(self) -> int:
        return len(self.seconds)

    def beside(self, others: "Voices") -> "Voices":
        return Voices(*map(torch.cat, zip(self.totals, others.totals, strict=True)))

    def distances(self) -> Tensor:
        """[S, S]: the squared distances between the voices, less what chance adds to them."""
        means, own = self.sums / self.seconds[:, None], self.energies / self.seconds
        return (own[:, None] + own - 2 * means @ means.T).fill_diagonal_(math.inf)

    def merged(self, goal: _Goal) -> tuple["Voices", Tensor]:
        """The voices after the closest two have merged again and again, and each old one's new number [S]."""
        voices, owners = self, torch.arange(len(self), device=self.sums.device)
        while len(voices) > goal.least and (pair := voices._closest(goal)):
            (kept, gone), numbers = pair, torch.arange(len(voices), device=owners.device)
            numbers = (numbers - (numbers > gone).long()).where(numbers != gone, kept)
            voices = Voices(*(sum_by(values, numbers, len(voices) - 1) for values in voices.totals))
            owners = numbers[owners]
        return voices, owners

    def _closest(self, goal: _Goal) -> list[int] | None:
        """The two voices to merge next, in rising order. None: the goal is reached."""
        is_brief = self.seconds < goal.seconds
        distances = self.distances() - _LARGEST_DISTANCE * (is_brief[:, None] | is_brief)
        if distances.min() > goal.distance and len(self) <= goal.most:
            return None
        if goal.is_counted:
            # The number may stop the merges early or force more, so they go by the speech at stake, as in Ward's
            # method: the halves of a large voice merge first, and two large voices that differ merge last.
            distances = (distances - goal.distance) / (1 / self.seconds[:, None] + 1 / self.seconds)
        return sorted(divmod(int(distances.argmin()), len(self)))
