"""Joint factor analysis, M = m + V y + U x + D z, with linear scoring."""

import dataclasses

from torch import Tensor

from ivector_torch.adaptation import concatenate_subspaces
from ivector_torch.backend.labels import require_trainable
from ivector_torch.backend.scorer import Scorer, pooled
from ivector_torch.core.linalg import fitting, kernel
from ivector_torch.gmm import DiagonalGMM, Statistics
from ivector_torch.systems.baselines.options import SystemOptions
from ivector_torch.tv import Subspace, SubspaceOptions, train_subspace


class JFA(Scorer):
    voices: Subspace  # V
    channels: Subspace  # U
    diagonal: Tensor  # D [C, D]

    def __init__(self, voices: Subspace, channels: Subspace, diagonal: Tensor) -> None:
        super().__init__(voices=voices, channels=channels, diagonal=diagonal)

    def _factors(self, statistics: Statistics) -> tuple[Tensor, ...]:
        """Each utterance's y and x, from their joint posterior."""
        joint = self.derived("joint", lambda: concatenate_subspaces(self.voices, self.channels))
        return joint(statistics).split([self.voices.rank, self.channels.rank], 1)

    @kernel
    def embed(self, items: Statistics) -> Tensor:
        return self._factors(items)[0]

    @kernel
    def enroll(self, items: Statistics, groups: Tensor | None = None) -> Tensor:
        """The speaker's offset V y + D z, from statistics with each utterance's channel taken out."""
        items = items.to(self.diagonal.device)
        clean = pooled(_without(items, self.channels.offsets(self._factors(items)[1])), groups)
        voice = self.voices.offsets(self.voices(clean))
        residual, _ = _residual_posterior(_without(clean, voice), self.diagonal, self.voices.variances)
        return (voice + self.diagonal * residual).flatten(1)

    @kernel
    def probe(self, items: Statistics) -> Tensor:
        """Σ⁻¹ (F − N U x) per frame, with x estimated under the UBM."""
        items = items.to(self.diagonal.device)
        clean = _without(items, self.channels.offsets(self.channels(items)))
        return (clean.first / self.channels.variances).flatten(1) / items.counts.sum(1, keepdim=True)


def _without(statistics: Statistics, offsets: Tensor) -> Statistics:
    """The statistics about means that have moved by `offsets` [B, C, D]."""
    first = statistics.first.addcmul(statistics.counts[..., None], offsets, value=-1)
    return Statistics(statistics.counts, first, None, statistics.ubm)


def _residual_posterior(statistics: Statistics, diagonal: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of z, element by element."""
    variance = 1 / (1 + statistics.counts[..., None] * (diagonal.square() / variances))
    return variance * statistics.first * (diagonal / variances), variance


@fitting
def fit_jfa(
    ubm: DiagonalGMM,
    statistics: Statistics,
    speakers: Tensor,
    options: SystemOptions,
    em: SubspaceOptions,
    seed: int = 0,
) -> JFA:
    """Train V on whole speakers, U on what V leaves of each utterance, and D on what both leave of each speaker."""
    require_trainable(speakers)

    def train(on: Statistics, rank: int, seed: int) -> Subspace:
        rank = min(rank, ubm.means.numel())
        return train_subspace(ubm, on, dataclasses.replace(em, rank=rank, update_variances=False), seed)

    statistics = statistics.to(ubm.means.device)
    by_speaker = pooled(statistics, speakers)
    voices = train(by_speaker, min(options.speaker_rank, len(by_speaker) - 1), seed)
    sessions = _without(statistics, voices.offsets(voices(by_speaker))[speakers])
    channels = train(sessions, options.channel_rank, seed + 1)
    left = pooled(_without(sessions, channels.offsets(channels(sessions))), speakers)
    diagonal = (ubm.variances / options.relevance).sqrt()
    for _ in range(em.iteration_count):
        mean, variance = _residual_posterior(left, diagonal, ubm.variances)
        weight = (left.counts[..., None] * (variance + mean.square())).sum(0)
        diagonal = ((left.first * mean).sum(0) / weight).where(weight > em.min_count, diagonal)
    return JFA(voices, channels, diagonal)
