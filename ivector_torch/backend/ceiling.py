"""The guard: no log-likelihood ratio may stand above what the distance between its two recordings supports.

A codec, a gate or a headset that two strangers share moves both of their vectors alike. A back end takes that for a
rare voice which both have, but it leaves their difference as it is. So a line in the views' mean log distance gives a
ratio that is blunt, and that also holds in channels which training never saw. That ratio, or else 1, is the ceiling.

The constants were chosen on the development trials of the eight tasks, and on their audio through other processing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softsign

from ivector_torch.backend.calibration import UNCHANGED, FusionTrials, RecordingLabels, fit_calibration
from ivector_torch.backend.projection import Projection, shrunk
from ivector_torch.backend.scorer import Pairs, Scatter, Scorer, group_means, number_speakers, sides
from ivector_torch.core.linalg import diagonalize, fitting, kernel
from ivector_torch.core.model import Model, tensor

_DIRECTIONS, _SHRINKAGE = 64, 6.0  # of each view
_TRIALS = 30_000
_LEAST_DISTANCE = 1e-3  # as between a recording and itself
# Strangers go on drawing closer with more speech than training has. Between these durations the ceiling falls,
_LONG_SECONDS, _LONGEST_SECONDS, _FALL = 12.0, 60.0, 1.5  # by this much for a factor of e.
_SLOPE = 0.3  # Within 1 of the ceiling a ratio bends to this slope and then flattens, so that it keeps its rank.


class Distance(Scorer):
    """The squared distance after a linear projection."""

    projection: Projection

    @kernel
    def enroll(self, items: Tensor, groups: Tensor | None = None) -> Tensor:
        points = group_means(self.projection(items), groups)[0]
        return torch.cat([-2 * points, points.square().sum(1, keepdim=True), torch.ones_like(points[:, :1])], 1)

    @kernel
    def probe(self, items: Tensor) -> Tensor:
        points = self.projection(items)
        return torch.cat([points, torch.ones_like(points[:, :1]), points.square().sum(1, keepdim=True)], 1)


class Ceiling(Model):
    """It reads the first views of a system. Its distances are its own, so adapting a back end does not move it."""

    distances: Sequence[Distance]
    line: Tensor = tensor("2")  # the slope and the offset

    def enroll(self, items: Sequence[Tensor], seconds: Tensor, groups: Tensor | None = None) -> list[Tensor]:
        """From each view's vectors [N, R] and the seconds of speech [N], which are NaN for bare vectors."""
        rows = [distance.enroll(vectors, groups) for distance, vectors in zip(self.distances, items, strict=False)]
        return [*rows, group_means(seconds[:, None], groups)[0][:, 0]]

    def forward(
        self, ratios: Tensor, models: list[Tensor], tests: Sequence[Tensor], seconds: Tensor, pairs: Pairs
    ) -> Tensor:
        """`ratios` are [models, tests], or those of some `pairs`. None rises, and a negative one stays as it is."""
        enrolled, tested = sides(models[-1], seconds, pairs)
        duration = (2 / (1 / enrolled + 1 / tested)).nan_to_num(0).clamp(_LONG_SECONDS, _LONGEST_SECONDS)
        supported = self.line[0] * self.log_distances(models, tests, pairs) + self.line[1]
        bend = (supported - _FALL * (duration / _LONG_SECONDS).log() - 1).clamp_min(0).to(ratios)
        return ratios.minimum(bend) + softsign(_SLOPE * (ratios - bend).relu())

    def log_distances(self, models: list[Tensor], tests: Sequence[Tensor], pairs: Pairs) -> Tensor:
        """Their mean, in which each view counts by its number of directions."""
        sizes, total = [distance.projection.matrix.shape[1] for distance in self.distances], self.line.new_zeros(())
        for distance, size, rows, vectors in zip(self.distances, sizes, models, tests, strict=False):
            probes = distance.probe(vectors)
            squares = distance.pairs(rows, probes, *pairs) if pairs else distance.matrix(rows, probes)
            total = total + size / sum(sizes) * squares.clamp_min(_LEAST_DISTANCE).log()
        return total


@fitting
def fit_ceiling(
    items: Sequence[Tensor], recordings: RecordingLabels, folds: Sequence[tuple[Tensor, FusionTrials]], seed: int = 0
) -> Ceiling:
    """From each view's vectors [N, R] and what `held_out_trials` gave."""

    def unscaled(is_training: Tensor) -> Ceiling:
        rows = is_training & (recordings.channels == UNCHANGED)
        speakers = number_speakers(recordings.speakers[rows])
        return Ceiling([_fit_distance(vectors[rows], speakers) for vectors in items], items[0].new_zeros(2).double())

    distances = []
    for is_training, trials in folds:
        rows, pairs = trials.among_their_recordings(items[0].device)
        held_out, tested = unscaled(is_training), [vectors[rows] for vectors in items]
        distances.append(held_out.log_distances(held_out.enroll(tested, recordings.seconds[rows]), tested, pairs))
    trials = FusionTrials.joined(folds)
    chosen = trials.balanced(_TRIALS, seed)
    line = fit_calibration(torch.cat(distances)[chosen], trials.is_target[chosen], prior=0.5)
    return unscaled(recordings.speakers >= 0).replace(line=torch.cat([line.weights, line.offset[None]]))


def _fit_distance(vectors: Tensor, speakers: Tensor) -> Distance:
    """Σ ψ / (1 + ψ) × (a − b)², where within = I and between = diag(ψ): all that PLDA reads in a difference."""
    scatter = Scatter.of(vectors.double(), speakers)
    within = shrunk(scatter.within / scatter.freedom, scatter.freedom, _SHRINKAGE)
    psi, basis = diagonalize(torch.atleast_2d(scatter.means.T.cov()), within)
    matrix = basis * (psi / (1 + psi)).clamp_min(0).sqrt()
    return Distance(Projection(scatter.means.mean(0), matrix[:, :_DIRECTIONS]))
