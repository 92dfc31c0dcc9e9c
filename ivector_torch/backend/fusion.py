"""Fusion: from the raw scores of several back ends to one log-likelihood ratio that knows the recording conditions.

    ratio = slope × Σ weight_v × score_v + offset

A small network sets the weights, the slope and the offset of each trial from the traits of its two recordings: their
seconds of speech, whether they are narrow-band, and their channel coordinates, which are an LDA of the i-vectors by
simulated channel. The constants were chosen on the development trials of the eight tasks.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad, softplus
from torch.optim.adam import adam

from ivector_torch.backend.calibration import NO_EVIDENCE, UNCHANGED, FusionTrials, RecordingLabels
from ivector_torch.backend.projection import shrunk
from ivector_torch.backend.scorer import Pairs, group_means
from ivector_torch.core.linalg import diagonalize, fitting, kernel, seeded_normal
from ivector_torch.core.memory import block_size, spans
from ivector_torch.core.model import Model, Sizes, require, tensor
from ivector_torch.frontend.band import NARROW_HZ
from ivector_torch.kernels.products import matmul

FAMILIARITY, IS_NARROW = 0, 2  # Their columns among a recording's traits.
_COORDINATES = 32  # All of them give the cosine between two channels,
_LEADING = 8  # and the network sees this many one by one.
_SECONDS = (0.5, 12.0)  # Training has too few recordings outside this range to learn from.
_LOG_SECONDS_MEAN, _LOG_SECONDS_DEVIATION = 1.0, 0.7  # Roughly those of the training copies.
_LEAST_ROUTED_SHARE = 0.05  # Of each band in training. With less, as at 8 kHz, all audio is treated alike.

_HIDDEN = 16
_STEPS, _BATCH, _LEARNING_RATE = 600, 1024, 0.03
# The optimiser's class would import torch's compiler, which takes two seconds.
_adam_step = partial(adam, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False)
_WEIGHT_DECAY, _UNEQUAL_WEIGHTS_COST = 1e-3, 0.003
_USUAL_SPEAKERS = 70  # in the target trials. Both penalties grow with fewer, and shrink with more.
_TRUSTED_SPEAKERS = 20  # With fewer, the ratios shrink. This was chosen on synthetic corpora of 8 and 30 speakers.

# Fusions of format 2 have no ceiling after them, and cautions of their own. Ratios move toward no evidence with a
# channel's distance from the clean one, and no score exceeds the mean of the robust ones by so many deviations.
_FAMILIARITY_POWER, _LARGEST_EXCESS = 4, 0.75


class ChannelTraits(Model):
    """What the fusion needs to know of one recording."""

    origin: Tensor = tensor("R")  # the mean i-vector of clean audio
    basis: Tensor = tensor("R, K")  # scaled so that each coordinate has unit variance in training
    importance: Tensor = tensor("K")  # how well each coordinate tells channels apart
    narrowness: Tensor = tensor("K+1")  # a linear guess at whether the audio is narrow-band
    limits: Tensor = tensor(
        "L"
    )  # the band that counts as narrow, the usual seconds, and in format 2 a familiar distance

    @kernel
    def forward(self, vectors: Tensor, conditions: Tensor | None = None) -> Tensor:
        """The traits [N, 3 + K] of i-vectors [N, R]: familiarity, duration, narrow band and channel coordinates.

        `conditions` [N, 2] holds the seconds of speech and the band in hertz. NaN or None stands for unknown.
        """
        narrow_hz, usual_seconds, *familiar = self.limits
        coordinates = (vectors.to(self.origin) - self.origin) @ self.basis
        conditions = coordinates.new_full((len(vectors), 2), math.nan) if conditions is None else conditions
        seconds, bands = conditions.to(coordinates).T
        seconds = seconds.where(~seconds.isnan(), usual_seconds).clamp(*_SECONDS)
        duration = (seconds.log() - _LOG_SECONDS_MEAN) / _LOG_SECONDS_DEVIATION
        seems_narrow = pad(coordinates, (0, 1), value=1) @ self.narrowness > 0.5
        is_narrow = (bands <= narrow_hz) | seems_narrow & (bands.isnan() | bool(familiar))  # format 2 always guesses
        # The coordinates of narrow-band audio mostly describe what fills its empty band, which differs on every line.
        coordinates = coordinates * ~is_narrow[:, None]
        familiarity = torch.ones_like(duration)
        if familiar:
            familiarity = (familiar[0] / coordinates.norm(dim=1).maximum(familiar[0])) ** _FAMILIARITY_POWER
        return torch.cat([torch.stack([familiarity, duration, is_narrow], 1), coordinates], 1)

    def of_pairs(self, enroll: Tensor, test: Tensor) -> Tensor:
        """The network's inputs [T, F] from the traits of the two sides. Swapping the sides changes nothing."""
        left, right, weights = enroll[:, 3:], test[:, 3:], self.importance.square()[:, None]
        cosine = (left * right) @ weights / (((left * left) @ weights) * ((right * right) @ weights) + 1e-30).sqrt()
        enroll, test = enroll[:, 1 : 3 + _LEADING], test[:, 1 : 3 + _LEADING]
        return torch.cat(
            [(enroll + test) / 2, (enroll - test).abs(), 2 * cosine, 2 * cosine.relu().square().square()], 1
        )

    def _check_stored(self) -> None:
        require(len(self.limits) in (2, 3) and self.limits[1:].min() > 0, "the limits of the channel traits are wrong")


class Fusion(Model):
    """V is the number of scores per trial, F that of the network's inputs, and H that of its hidden units."""

    traits: ChannelTraits
    routes: Tensor = tensor("2, V")  # 1 for the scores that count in wide-band trials, and in those with a narrow side
    robust: Tensor | None = tensor("V")  # in format 2: 1 for the scores that a fixed filter does not move
    score_moments: Tensor = tensor("2")  # the mean and the standard deviation of the raw scores
    input_mean: Tensor = tensor("F")
    hidden: Tensor = tensor("F+1, H", trainable=True)
    output: Tensor = tensor("F+H+1, V+2", trainable=True)
    trust: float = 1.0  # Below 1 if few speakers trained it, and the ceiling too. It moves ratios toward no evidence.

    @kernel
    def forward(self, scores: Tensor, enroll: Tensor, test: Tensor, pairs: Pairs = None) -> Tensor:
        """The ratios [E, N] of scores [E, N, V], or the ratios [T] of the scores [T, V] of some `pairs` of positions.

        `enroll` [E, ...] and `test` [N, ...] come from `traits`, one row for each recording.
        """
        flat = scores.flatten(0, -2).to(self.output)
        ratios = [flat.new_empty(0)]
        for block in spans(len(flat), block_size(512, flat.device)):
            if pairs:
                rows, columns = pairs[0][block], pairs[1][block]
            else:
                cells = torch.arange(block.start, block.start + len(flat[block]), device=flat.device)
                rows, columns = cells // len(test), cells % len(test)
            left, right = enroll.index_select(0, rows), test.index_select(0, columns)
            ratio, _ = self.network(flat[block], left, right)
            share = self.trust * left[:, FAMILIARITY].minimum(right[:, FAMILIARITY])
            ratios.append(NO_EVIDENCE + share * (ratio - NO_EVIDENCE))
        return torch.cat(ratios).view(scores.shape[:-1])

    def network(self, scores: Tensor, enroll: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
        """The ratios [T] of aligned trials before familiarity counts, and the logarithms of the weights [T, V]."""
        inputs = self.traits.of_pairs(enroll, test) - self.input_mean
        hidden = torch.addmm(self.hidden[-1], inputs, self.hidden[:-1]).tanh()
        # From here the trials lie along the rows, [V, T]: sums over a short last axis take several times as long.
        outputs = torch.addmm(self.output[-1:].T, self.output[:-1].T, torch.cat([inputs, hidden], 1).T)
        log_weights, slope, offset, scores = outputs[:-2], 3 * softplus(outputs[-2]), 2 * outputs[-1], scores.T
        wide, narrow = self.routes[..., None]
        routes = wide.lerp(narrow, enroll[:, IS_NARROW].maximum(test[:, IS_NARROW]))
        mean, deviation = self.score_moments
        if self.robust is not None:
            scores = scores.minimum(_mean_by(routes * self.robust[:, None], scores) + _LARGEST_EXCESS * deviation)
        return slope * (_mean_by(log_weights.softmax(0) * routes, scores) - mean) / deviation + offset, log_weights.T

    def _sizes(self) -> Sizes:
        usual = self.traits(self.traits.origin[None])
        return {"F": self.traits.of_pairs(usual, usual).shape[1]}

    def _check_stored(self) -> None:
        require(0 < self.trust <= 1, "the fusion's trust is not a share")
        require(self.score_moments[1] > 1e-15, "the fusion's scores have no spread")


def _mean_by(weights: Tensor, scores: Tensor) -> Tensor:
    return (weights * scores).sum(0) / weights.sum(0).clamp_min(1e-12)


@fitting
def fit_traits(vectors: Tensor, conditions: Tensor, channels: Tensor) -> ChannelTraits:
    """From the i-vectors [N, R], conditions [N, 2] and channel numbers [N] of the training audio and its copies."""
    vectors, conditions = vectors.cpu().float(), conditions.cpu().float()
    deviation = vectors.std(0).clamp_min(1e-12)
    origin = vectors[channels == UNCHANGED].mean(0)
    standard, groups = (vectors - origin) / deviation, channels.unique(return_inverse=True)[1]
    means, _ = group_means(standard, groups)
    residuals, centred = standard - means[groups], (means - means.mean(0)).double()
    within = shrunk(matmul(residuals.T, residuals).double() / len(vectors), len(vectors), 1)
    basis = diagonalize(centred.T @ centred, within)[1][:, : min(_COORDINATES, len(means) - 1)].float()
    basis = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()  # The same signs on all hardware.
    coordinates = standard @ basis
    importance = (coordinates - coordinates.mean(0)).square().mean(0).sqrt()
    coordinates = coordinates / importance

    seconds, bands = conditions.T
    is_narrow = bands <= NARROW_HZ
    is_routed = _LEAST_ROUTED_SHARE < float(is_narrow.float().mean()) < 1 - _LEAST_ROUTED_SHARE
    is_narrow &= is_routed
    narrowness = torch.linalg.pinv(pad(coordinates, (0, 1), value=1)) @ is_narrow.float()
    limits = torch.tensor([NARROW_HZ * is_routed, seconds.median()])
    return ChannelTraits(origin, basis / importance / deviation[:, None], importance, narrowness, limits)


def fit_fusion(
    vectors: Tensor,
    conditions: Tensor,
    recordings: RecordingLabels,
    trials: FusionTrials,
    scores: Tensor,
    routes: Tensor,
    seed: int = 0,
) -> Fusion:
    """Fit to the held-out `trials` of all folds and their raw scores [T, V], on the CPU. `Fusion` explains the rest."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        traits = fit_traits(vectors, conditions, recordings.channels)
        described, scores = traits(vectors.cpu(), conditions), scores.detach().to("cpu", torch.float32, copy=True)
        routes = routes if traits.limits[0] else routes.amax(0).repeat(2, 1)
        batches = trials.balanced(_STEPS * _BATCH, seed).view(_STEPS, _BATCH)
        input_mean = traits.of_pairs(described[trials.enroll[batches[0]]], described[trials.test[batches[0]]]).mean(0)
        hidden = pad(0.2 * seeded_normal(seed, scores, len(input_mean), _HIDDEN), (0, 0, 0, 1)).requires_grad_()
        output = torch.zeros(len(input_mean) + _HIDDEN + 1, scores.shape[1] + 2, requires_grad=True)
        moments = torch.stack([scores.mean(), scores.mean(1).std().clamp_min(1e-12)])
        fusion = Fusion(traits, routes, None, moments, input_mean, hidden, output)

        speakers = len(recordings.speakers[trials.enroll[trials.is_target]].unique())
        caution = _USUAL_SPEAKERS / speakers
        weights = [hidden, output]
        averages, squares = ([torch.zeros_like(layer) for layer in weights] for _ in range(2))
        counts = [torch.tensor(0.0) for _ in weights]
        for step, batch in enumerate(batches):
            sides = (described.index_select(0, side[batch]) for side in (trials.enroll, trials.test))
            ratios, log_weights = fusion.network(scores.index_select(0, batch), *sides)
            penalty = _WEIGHT_DECAY * (hidden[:-1].square().sum() + output[:-1].square().sum())
            penalty = (
                penalty + _UNEQUAL_WEIGHTS_COST * (log_weights - log_weights.mean(1, keepdim=True)).square().mean()
            )
            loss = binary_cross_entropy_with_logits(ratios, trials.is_target[batch].float()) + caution * penalty
            gradients, rate = list(torch.autograd.grad(loss, weights)), _LEARNING_RATE * (1 - step / _STEPS)
            with torch.no_grad():
                _adam_step(weights, gradients, averages, squares, [], counts, lr=rate)
        trust = min(1.0, speakers / _TRUSTED_SPEAKERS)
        return fusion.replace(hidden=hidden.detach(), output=output.detach(), trust=trust)
