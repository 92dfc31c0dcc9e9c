"""GMM-UBM: relevance-MAP means, scored by the mean log-likelihood ratio per frame."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ivector_torch.backend.scorer import Scorer, pooled
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, kernel, sum_by
from ivector_torch.core.memory import block_size, send, shrinking
from ivector_torch.core.parallel import map_blocks
from ivector_torch.core.spans import spans
from ivector_torch.gmm import DiagonalGMM, Statistics, collect_statistics
from ivector_torch.kernels.densities import LN2
from ivector_torch.kernels.groups import Groups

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
    relevance: float
    top: int

    def __init__(self, ubm: DiagonalGMM, relevance: float = 16.0, top: int = 5) -> None:
        super().__init__(ubm=ubm, relevance=relevance, top=top)

    @kernel
    def enroll(self, items: Frames, groups: Tensor | None = None) -> Tensor:
        statistics = pooled(collect_statistics(self.ubm, items, second_order=False), groups)
        return map_offsets(statistics, self.relevance).flatten(1)

    def probe(self, items: Frames) -> Frames:
        return items

    @kernel
    def embed(self, items: Frames) -> Tensor:
        return supervectors(self.ubm, collect_statistics(self.ubm, items, second_order=False), self.relevance)

    @shrinking
    @fitting
    def matrix(self, models: Tensor, probes: Frames) -> Tensor:
        # A Gaussian's log ratio is linear in the frame: (x − m)ᵀ Σ⁻¹ δ − ½ δᵀ Σ⁻¹ δ for the model's offset δ.
        tables, device = [], self.ubm.means.device
        models, frames = send(models, device), send(probes.values, device)
        for block in models.split(_MODELS_PER_BLOCK):
            offsets = block.unflatten(1, self.ubm.means.shape)
            slopes = offsets / self.ubm.variances
            table = torch.cat(
                [slopes, -(slopes * offsets).sum(2, keepdim=True) / 2, torch.ones_like(slopes[..., :1])], 2
            )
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
