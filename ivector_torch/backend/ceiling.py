"""The guard: no log-likelihood ratio may stand far above what the difference between its two recordings supports.

A codec, a gate or a headset that two strangers share moves both of their vectors alike, and often draws them closer.
A back end takes that for a rare voice which both have. But two recordings of one voice differ less in the directions
that tell voices apart than in the others, and neither a shared shift nor a shared scale changes that proportion. The
ceiling follows it, and falls as the two recordings share more of what no voice explains.

Its level is set by strangers who share a simulated channel. The constants were chosen on the development trials of
the eight tasks, and on their audio through other processing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softsign

from ivector_torch.backend.calibration import FusionTrials, TrialKind
from ivector_torch.backend.projection import Projection, shrunk
from ivector_torch.backend.scorer import Pairs, Scatter, Scorer, group_means, number_speakers, sides
from ivector_torch.core.linalg import diagonalize, fitting, kernel
from ivector_torch.core.model import Model, Sizes, require, tensor

_SHRINKAGE = 6.0
# Mean squares, in within-speaker variances. Long recordings of one voice differ little in every direction.
_LEAST_IN_VOICE, _LEAST_ELSEWHERE = 1e-3, 0.45
_LEAST_TRIALS = 50  # With fewer strangers who share a channel, all strangers stand in for them.
_USUAL_CEILING, _SLOPE = 0.35, 1.0  # for those strangers: the mean, and the fall for a deviation in the proportion
_SHARED_FALL = 1.5  # for a factor of e in what the recordings share
# Strangers go on drawing closer with more speech than training has, so the ceiling falls between these durations.
_LONG_SECONDS, _LONGEST_SECONDS = 6.0, 60.0
_UNKNOWN_SECONDS = 20.0  # A bare vector may be of a long recording.
_LOWEST = -2.5  # Under a strong shift all ceilings lie here, and the ratios alone rank the trials.
_HEADROOM = 4.0  # Above the ceiling a ratio flattens toward this much more, so that it keeps its rank.

Side = tuple[Tensor, Tensor]  # the coordinates [N, K] of models or of tests, and their seconds of speech [N]


class PairMeasures(NamedTuple):
    """Logarithms, laid out as the scores are. The two sides of a trial are a and b."""

    distance: Tensor  # of the mean square of a − b in the directions of the voice
    proportion: Tensor  # the same, over that in the other directions
    shared: Tensor  # of the mean square of a + b in the other directions
    shift: Tensor  # of 1 + the mean product of a and b there, which is 0 unless something has moved both alike
    length: Tensor  # of the seconds of speech, over those from which a recording is long. It is 0 for shorter ones


class VoiceSpace(Scorer):
    """Coordinates for a system's first views, without length normalisation. Adapting a back end does not move them."""

    projections: Sequence[Projection]  # of each view, to where within = I and between = diag(ψ)
    voice_shares: Tensor = tensor("K")  # ψ / (1 + ψ), for the views side by side

    @staticmethod
    @fitting
    def of(items: Sequence[Tensor], speakers: Tensor) -> "VoiceSpace":
        """From each view's vectors [N, R] of clean audio, and their speakers [N]."""
        projections, shares = [], []
        for vectors in items:
            scatter = Scatter.of(vectors.double(), number_speakers(speakers))
            within = shrunk(scatter.within / scatter.freedom, scatter.freedom, _SHRINKAGE)
            psi, basis = diagonalize(torch.atleast_2d(scatter.means.T.cov()), within)
            projections.append(Projection(scatter.means.mean(0), basis))
            shares.append((psi / (1 + psi)).clamp_min(0))
        return VoiceSpace(projections, torch.cat(shares)).float()

    @kernel
    def prepare(self, items: Sequence[Tensor], seconds: Tensor, groups: Tensor | None = None) -> Side:
        """For either side of a trial. The seconds of speech [N] are NaN for bare vectors."""
        coordinates = [project(vectors) for project, vectors in zip(self.projections, items, strict=False)]
        seconds = seconds.nan_to_num(_UNKNOWN_SECONDS)[:, None]
        return group_means(torch.cat(coordinates, 1), groups)[0], group_means(seconds, groups)[0][:, 0]

    def measure(self, models: Side, tests: Side, pairs: Pairs) -> PairMeasures:
        (a, enrolled), (b, tested) = models, tests
        distance = torch.sub(*self._moments(a, b, self.voice_shares, pairs)).clamp_min(_LEAST_IN_VOICE).log()
        squares, products = self._moments(a, b, 1 - self.voice_shares, pairs)
        apart, shared = (x.clamp_min(_LEAST_ELSEWHERE).log() for x in (squares - products, squares + products))
        seconds = (2 / torch.add(*sides(1 / enrolled, 1 / tested, pairs))).clamp(_LONG_SECONDS, _LONGEST_SECONDS)
        shift, length = products.relu().log1p(), (seconds / _LONG_SECONDS).log()
        return PairMeasures(distance, distance - apart, shared, shift, length)

    def _moments(self, a: Tensor, b: Tensor, weights: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """The means of (a² + b²) / 2 and of a × b, over the weighted coordinates."""
        weights = weights / weights.sum().clamp_min(1e-30)
        squares = torch.add(*sides((a.square() * weights).sum(1), (b.square() * weights).sum(1), pairs)) / 2
        return squares, self.pairs(a * weights, b, *pairs) if pairs else self.matrix(a * weights, b)

    def fits(self, dimensions: list[int]) -> bool:
        return [len(projection.mean) for projection in self.projections] == dimensions[: len(self.projections)]

    def _sizes(self) -> Sizes:
        return {"K": sum(projection.size for projection in self.projections)}

    def _check_stored(self) -> None:
        require(((self.voice_shares >= 0) & (self.voice_shares <= 1)).all(), "the voice's shares are not shares")


class Ceiling(Model):
    space: VoiceSpace
    line: Tensor = tensor("2")  # the slope in the proportion, and the offset

    def forward(self, ratios: Tensor, models: Side, tests: Side, pairs: Pairs) -> Tensor:
        """`ratios` are [models, tests], or those of some `pairs`. None rises."""
        measures = self.space.measure(models, tests, pairs)
        falls = _SHARED_FALL * measures.shared + measures.length
        ceiling = (self.line[0] * measures.proportion + self.line[1] - falls).clamp_min(_LOWEST).to(ratios)
        return ratios.minimum(ceiling) + _HEADROOM * softsign((ratios - ceiling).relu() / _HEADROOM)


def fit_ceiling(space: VoiceSpace, trials: FusionTrials, measures: PairMeasures) -> Ceiling:
    """From held-out trials, as spaces that were fitted without their speakers measure them."""
    share_a_channel = ~trials.is_target & (trials.kinds == TrialKind.SHARED_CHANNEL)
    strangers = share_a_channel if share_a_channel.sum() >= _LEAST_TRIALS else ~trials.is_target
    proportions, shared = measures.proportion[strangers], measures.shared[strangers]
    slope = -_SLOPE / proportions.std(correction=0).clamp_min(1e-2)
    return Ceiling(space, torch.stack([slope, _USUAL_CEILING - (slope * proportions - _SHARED_FALL * shared).mean()]))
