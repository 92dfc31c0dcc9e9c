"""From cells to speakers: too many agglomerative clusters, which VBx and merges then refine in turn.

VBx (Landini, Profant, Diez and Burget, 2022) is variational Bayes in a hidden Markov model whose states are the
speakers. By itself it keeps more of them the longer a recording is, since any small difference becomes certain. So
their number comes from one criterion: the log odds that two voices are one speaker's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from ivector_torch.backend.clustering import Dendrogram
from ivector_torch.core.linalg import fitting, sum_by
from ivector_torch.core.memory import send, spans
from ivector_torch.diarization.cells import PAUSE_SECONDS, Cells, compare_voices, networks_of, pauses_before

_BLOCK_SECONDS = 300.0  # So much speech is clustered at once, which keeps the cost in proportion to the length.
_NEARBY_CELLS = 6  # Cells up to so far apart share their words, their tone and even their windows.
_LEAST_PAIRS = 4.0  # A mean of products is shrunk as if so many more pairs of seconds had had none.
_AMPLE_SECONDS = 60.0  # More speech makes a difference no surer: what remains of it is how a voice varies.
_CROWD = 20  # More voices than this are mostly those of many blocks, and no larger crowd.
_CELLS_PER_WINDOW = 3  # So many share their evidence. A short answer, alone between pauses, has all of its own.
_TOLERANCE = 1e-4
_LEAST_LOG_LIKELIHOOD = -30.0  # Relative to the best speaker's. It keeps the products above zero.
_LEAST_SHARE = 1e-6


class Criterion(NamedTuple):
    """The log odds that two voices are one speaker's are a weighted sum of `merge_evidence`. These are the weights."""

    offset: float
    distance: float  # squared, between the means of their cells, without what chance adds to it
    length: float  # the log of the shorter one's seconds: a speaker's odd moments are few
    crowding: float  # the log of the effective number of voices: among more, two are more likely to be alike
    cosine: float  # between their embeddings, in the views that ignore channels
    ratio: float  # the system's own log-likelihood ratio
    agreement: float  # the cosine between the means of their cells: whether they differ from the others alike


class Settings(NamedTuple):
    """Chosen on the development conversations of docs/diarization.md. scripts/tune_diarization.py searches again."""

    for_ivectors: Criterion = Criterion(2.3, -7.6, -1.25, -1.0, 6.9, 0.4, 2.1)
    for_networks: Criterion = Criterion(3.55, -12.9, -0.1, -1.4, 4.1, 0.0, 0.7)  # Their cosines have no common scale.
    initial_seconds: float = 4.0  # Clustering starts with a voice for every so much speech.
    kept_per_round: float = 0.5  # Between two runs of VBx, merges leave at least this share of the voices.
    iterations: int = 2  # of VBx, in each run
    evidence_per_second: float = 60.0  # This scales the log-likelihoods, as VBx's F_A does.
    prior_seconds: float = 2.0  # The prior on a voice weighs as much as this much speech, as VBx's F_B / F_A does.
    stay_in_speech: float = 0.98  # The probability that a cell keeps the last speaker; otherwise one is drawn anew.
    stay_over_pause: float = 0.8


@fitting
def label_cells(cells: Cells, least: int, most: int, settings: Settings) -> Tensor:
    """Each cell's speaker [T], from 0. There are `least` to `most` of them, unless there are fewer cells."""
    block_count = math.ceil(float(cells.seconds.sum()) / _BLOCK_SECONDS)
    if block_count == 1:
        return _refined(cells, _initial_labels(cells, least, settings), least, most, settings)
    # A block may lack some of the speakers, but the blocks together must be able to reach their least number.
    blocks, voice_count = [], 0
    for span in spans(len(cells), math.ceil(len(cells) / block_count)):
        block, least_here = cells[span], math.ceil(least / (block_count - 1))
        labels = _refined(block, _initial_labels(block, least_here, settings), least_here, len(block), settings)
        blocks.append(labels + voice_count)
        voice_count += int(labels.max()) + 1
    labels = torch.cat(blocks)
    while (merged := _merged(cells, labels, least, most, settings)) is not None:
        labels = merged  # VBx waits until the voices are few: its cost is their number times the length.
    return _refined(cells, labels, least, most, settings)


def _initial_labels(cells: Cells, least: int, settings: Settings) -> Tensor:
    """Refining never splits a cluster, so these must be small enough to hold one voice each."""
    count = 2 * least + math.ceil(float(cells.seconds.sum()) / settings.initial_seconds)
    return send(Dendrogram(cells.vectors @ cells.vectors.T).cut(count=min(count, len(cells))), cells.vectors.device)


def _refined(cells: Cells, labels: Tensor, least: int, most: int, settings: Settings) -> Tensor:
    """Rounds of VBx and then merges, until there is nothing to merge."""
    while True:
        left, improved = resegment(cells, labels, settings).unique(return_inverse=True)
        labels = improved if len(left) >= least else labels
        if (merged := _merged(cells, labels, least, most, settings)) is None:
            return labels
        labels = merged


def _merged(cells: Cells, labels: Tensor, least: int, most: int, settings: Settings) -> Tensor | None:
    """The labels after one round of merges, in which the likeliest come first. None: no voices merge."""
    if (count := int(labels.max()) + 1) <= least:
        return None
    weights = settings.for_networks if networks_of(cells.system) else settings.for_ivectors
    tree = Dendrogram(merge_evidence(cells, labels) @ cells.vectors.new_tensor(weights))
    wanted = max(least, int(settings.kept_per_round * count), min(most, int(tree.cut(0.0).max()) + 1))
    return send(tree.cut(count=wanted), labels.device)[labels] if wanted < count else None


def merge_evidence(cells: Cells, labels: Tensor) -> Tensor:
    """[S, S, 7]: for each two voices, the terms of a `Criterion`."""
    weights = one_hot(labels).to(cells.vectors) * cells.seconds[:, None]  # [T, S]
    seconds, products = weights.sum(0), mean_products(cells, labels)
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    lengths = seconds[:, None].minimum(seconds).clamp_max(_AMPLE_SECONDS).log()
    crowding = (seconds.sum().square() / seconds.square().sum()).clamp_max(_CROWD).log()
    directions, *voices = ((weights / seconds).T.to(rows) @ rows for rows in (cells.vectors, *cells.embeddings))
    cosines, ratios = compare_voices(cells.system, voices, seconds)
    agreements = normalize(directions) @ normalize(directions).T
    terms = torch.ones_like(crowding), distances, lengths, crowding, cosines, ratios, agreements
    return torch.stack(torch.broadcast_tensors(*terms), -1)


def mean_products(cells: Cells, labels: Tensor) -> Tensor:
    """[S, S]: of a cell of one voice with a cell of the other, over all such pairs that are not nearby.

    A cell's noise agrees only with its own and its neighbours', so it adds nothing to these, however short a voice is.
    """
    count, seconds = int(labels.max()) + 1, cells.seconds
    weighted = cells.vectors * seconds[:, None]
    sums, lengths = sum_by(weighted, labels, count), sum_by(seconds, labels, count)
    totals = torch.stack([sums @ sums.T, lengths[:, None] * lengths], -1)  # of the products, and of their weights
    for lag in range(min(len(cells), _NEARBY_CELLS + 1)):
        early, late = slice(len(cells) - lag), slice(lag, None)
        pairs = torch.stack([(weighted[early] * weighted[late]).sum(1), seconds[early] * seconds[late]], 1)
        nearby = sum_by(pairs, labels[early] * count + labels[late], count**2).view_as(totals)
        totals -= nearby + nearby.transpose(0, 1) if lag else nearby
    return totals[..., 0] / (totals[..., 1] + _LEAST_PAIRS)


def resegment(cells: Cells, labels: Tensor, settings: Settings) -> Tensor:
    """Improve the cells' speakers [T], which count from 0, by VBx. A speaker may be left without cells.

    The covariances are spherical: the vectors arrive whitened, and one second of speech has a variance of about 1.
    """
    vectors, seconds = cells.vectors, cells.seconds[:, None]
    follows_pause = send(pauses_before(cells.starts, cells.ends) > PAUSE_SECONDS, vectors.device)
    stay = torch.where(follows_pause, settings.stay_over_pause, settings.stay_in_speech).to(vectors)
    is_alone = follows_pause & follows_pause.roll(-1)
    evidence = settings.evidence_per_second * seconds * torch.where(is_alone, _CELLS_PER_WINDOW, 1)[:, None]
    posteriors = one_hot(labels).to(vectors)
    for _ in range(settings.iterations):
        # The Gaussian posterior of each voice: its mean [S, K], and the trace of its covariance [S].
        weights = posteriors * seconds
        spoken = weights.sum(0)
        uncertainties = 1 / (spoken + settings.prior_seconds)
        voices = weights.T @ vectors * uncertainties[:, None]
        # The expected log-likelihood of each cell under each voice, without the terms that all voices share.
        fits = vectors @ voices.T - (voices.square().sum(1) + uncertainties) / 2
        shares = (spoken / spoken.sum()).clamp_min(_LEAST_SHARE)
        posteriors = forward_backward(evidence * fits, stay, shares)
    return posteriors.argmax(1)


def forward_backward(log_likelihoods: Tensor, stay: Tensor, shares: Tensor) -> Tensor:
    """The posteriors [T, S] of the speakers, from their log-likelihoods [T, S].

    Cell t keeps the speaker of the cell before it with probability stay[t], and otherwise draws one by `shares` [S].
    Such a chain is the same in both directions, so the backward pass is the forward pass of the reversed cells.
    """
    likelihoods = (log_likelihoods - log_likelihoods.amax(1, keepdim=True)).clamp_min(_LEAST_LOG_LIKELIHOOD).exp()
    both_ways = torch.cat([pad(stay[1:], (1, 0)), pad(stay[1:].flip(0), (1, 0))])[:, None]
    in_turn = torch.cat([likelihoods, likelihoods.flip(0)])
    # P(speaker of cell t | the cells before t), for all t at once. Each sweep looks one cell further back, and the
    # chain soon forgets its past, so a few of them reach the result of the plain recursion, whatever the length.
    predictions = shares
    for _ in range(len(stay)):
        before, predictions = predictions, shares.lerp(normalize(predictions * in_turn, 1, eps=0).roll(1, 0), both_ways)
        if (predictions - before).abs().max() < _TOLERANCE:
            break
    forward, backward = predictions.chunk(2)
    return normalize(forward * likelihoods * (backward.flip(0) / shares), 1, eps=0)
