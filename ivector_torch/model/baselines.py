"""The systems that i-vectors are compared with: GMM-UBM, GSV-SVM and JFA. Each scores statistics or frames."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ivector_torch.adaptation import concatenate_subspaces
from ivector_torch.backend import BackendOptions
from ivector_torch.backend.scorer import Scorer, balanced_order, group_means, pooled, require_trainable
from ivector_torch.backend.svm import train_svms, with_bias
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, kernel, seeded_normal, sum_by
from ivector_torch.core.memory import block_size, send, shrinking, spans
from ivector_torch.core.model import Sizes, require, setting, tensor
from ivector_torch.core.options import Count, Natural, Positive, option_set
from ivector_torch.core.parallel import map_blocks
from ivector_torch.gmm import DiagonalGMM, Statistics, collect_statistics
from ivector_torch.kernels.densities import LN2, Groups
from ivector_torch.kernels.products import matmul
from ivector_torch.tv import Subspace, SubspaceOptions, train_subspace


@option_set
class SystemOptions:
    # ivector, or one of the compared systems gmm_ubm, gsv_svm and jfa
    kind: Literal["ivector", "gmm_ubm", "gsv_svm", "jfa"] = "ivector"
    relevance: Positive = 16.0  # of the MAP means; jfa starts its D from it
    top_gaussians: Count = 5  # gmm_ubm: per frame, chosen by the UBM
    nap_rank: Natural = 40  # gsv_svm: nuisance directions to project away
    speaker_rank: Count = 100  # jfa: eigenvoices, at most one less than the speakers
    channel_rank: Count = 50  # jfa: eigenchannels

    @property
    def needs_speakers(self) -> bool:
        return self.kind in ("gsv_svm", "jfa")


_MODELS_PER_BLOCK = 128
_FRAMES_PER_BLOCK = 16384  # on a CPU, where each Gaussian should get many of them


def map_offsets(statistics: Statistics, relevance: float) -> Tensor:
    """The relevance-MAP means minus the UBM's: [B, C, D]."""
    return statistics.first / (statistics.counts[..., None] + relevance)


def supervectors(ubm: DiagonalGMM, statistics: Statistics, relevance: float) -> Tensor:
    """MAP offsets scaled by √π_c Σ_c^(−½), so that their squared distance bounds the divergence: [B, C D]."""
    offsets = map_offsets(statistics.to(ubm.means.device), relevance)
    return (offsets * (ubm.weights[:, None] / ubm.variances).sqrt()).flatten(1)


class GMMUBM(Scorer):
    """Both likelihoods sum over the `top` Gaussians that the UBM ranks highest for the frame."""

    ubm: DiagonalGMM
    relevance: float = setting(default=16.0, positive=True)
    top: int = setting(default=5, positive=True)

    @kernel
    def enroll(self, items: Frames, groups: Tensor | None = None) -> Tensor:
        statistics = pooled(collect_statistics(self.ubm, items, second_order=False), groups)
        return map_offsets(statistics, self.relevance).flatten(1)

    def probe(self, items: Frames) -> Frames:
        return items

    @kernel
    def embed(self, items: Frames | Statistics) -> Tensor:
        statistics = collect_statistics(self.ubm, items, second_order=False) if isinstance(items, Frames) else items
        return supervectors(self.ubm, statistics, self.relevance)

    @shrinking
    @fitting
    def matrix(self, models: Tensor, probes: Frames) -> Tensor:
        # A Gaussian's log ratio is linear in the frame: (x − m)ᵀ Σ⁻¹ δ − ½ δᵀ Σ⁻¹ δ for the model's offset δ.
        tables, device = [], self.ubm.means.device
        models, frames = send(models, device), send(probes.values, device)
        for block in models.split(_MODELS_PER_BLOCK):
            offsets = block.unflatten(1, self.ubm.means.shape)
            slopes = offsets / self.ubm.variances
            constants = -(slopes * offsets).sum(2, keepdim=True) / 2
            table = torch.cat([slopes, constants, torch.ones_like(constants)], 2)
            tables.append(table.permute(1, 2, 0).contiguous())  # [C, D + 2, models]
        owners = torch.repeat_interleave(probes.lengths)  # on the host, so that no block waits for the device

        def score(block: slice) -> tuple[int, Tensor]:
            first = int(owners[block.start])
            return first, self._frame_sums(tables, frames[block], owners[block] - first)

        frame_bytes = 4 * max(len(self.ubm.means), 4 * self.top * _MODELS_PER_BLOCK)
        size = _FRAMES_PER_BLOCK if frames.is_cpu else block_size(frame_bytes, device)
        totals = models.new_zeros(len(probes), len(models))
        for first, sums in map_blocks(score, spans(len(owners), size), device):
            totals.narrow(0, first, len(sums)).add_(sums)
        return totals.T / send(probes.lengths, device)

    def _frame_sums(self, tables: list[Tensor], frames: Tensor, owners: Tensor) -> Tensor:
        """Σ_t log Σ_c γ_tc exp(Gaussian c's log ratio), per utterance and model."""
        means, top = self.ubm.means, min(self.top, len(self.ubm.means))
        best, gaussians = (LN2 * self.ubm.log2_joint(self.ubm.expand(frames)).T).topk(top)
        # One row per frame and chosen Gaussian, grouped by Gaussian so that many share each product.
        groups = Groups(chosen := gaussians.flatten(), len(means))
        centred = frames.index_select(0, groups.items // top) - means.index_select(0, chosen[groups.items])
        log_posteriors = best.log_softmax(1).view(-1, 1)[groups.items]
        pieces = groups.split(rows := torch.cat([centred, torch.ones_like(log_posteriors), log_posteriors], 1))
        utterances, owners = int(owners[-1]) + 1, send(owners, frames.device)
        sums = []
        for table in tables:
            ratios = rows.new_empty(len(rows), table.shape[2])
            for gaussian, piece, out in zip(groups.keys, pieces, groups.split(ratios), strict=True):
                torch.matmul(piece, table[gaussian], out=out)
            likelihoods = embedding_bag(groups.slots.view(-1, top), ratios.clamp_(-80, 80).exp_(), mode="sum")
            sums.append(sum_by(likelihoods.log_(), owners, utterances))
        return torch.cat(sums, 1)


_POWER_ITERATIONS = 8


class SupervectorSVM(Scorer):
    ubm: DiagonalGMM
    relevance: float = setting(positive=True)
    nuisance: Tensor = tensor("CD, rank", may_be_empty=True)  # orthonormal
    background: Tensor = tensor("N, CD")  # projected
    cost: float = setting(positive=True)

    @kernel
    def embed(self, items: Statistics) -> Tensor:
        return _remove(supervectors(self.ubm, items, self.relevance), self.nuisance)

    def enroll(self, items: Statistics, groups: Tensor | None = None) -> Tensor:
        return train_svms(self.embed(items), groups, self.background, self.cost)

    def probe(self, items: Statistics) -> Tensor:
        return with_bias(self.embed(items))

    def _sizes(self) -> Sizes:
        return {"CD": self.ubm.means.numel()}


def _remove(vectors: Tensor, directions: Tensor) -> Tensor:
    return vectors - matmul(matmul(vectors, directions), directions.T)


@fitting
def fit_supervector_svm(
    ubm: DiagonalGMM,
    statistics: Statistics,
    speakers: Tensor,
    options: SystemOptions,
    svm: BackendOptions,
    seed: int = 0,
) -> SupervectorSVM:
    """The nuisance directions are the leading principal components of the variation within speakers."""
    require_trainable(speakers)
    vectors = supervectors(ubm, statistics, options.relevance)
    means, _ = group_means(vectors, speakers)
    residuals = vectors - means[speakers]
    rank = min(options.nap_rank, len(vectors) - len(means), vectors.shape[1] // 2)
    basis = seeded_normal(seed, vectors, vectors.shape[1], 2 * rank)  # spare columns speed up convergence
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(matmul(matmul(residuals, basis).T, residuals).T).Q
    nuisance = basis @ torch.linalg.svd(matmul(residuals, basis), full_matrices=False).Vh[:rank].T
    background = _remove(vectors[balanced_order(speakers, seed)[-svm.background :]], nuisance)
    cost = svm.cost / float(background.square().sum(1).mean())  # as if the supervectors had unit length
    return SupervectorSVM(ubm, options.relevance, nuisance, background, cost)


class JFA(Scorer):
    voices: Subspace  # V
    channels: Subspace  # U
    diagonal: Tensor = tensor("C, D")  # D

    def _factors(self, statistics: Statistics) -> tuple[Tensor, ...]:
        """Each utterance's y and x, from their joint posterior."""
        joint = self._derived("joint", lambda: concatenate_subspaces(self.voices, self.channels))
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

    def _check_stored(self) -> None:
        shapes = {self.voices.variances.shape, self.channels.variances.shape, self.diagonal.shape}
        require(len(shapes) == 1, "JFA's parts are of different UBMs")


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
