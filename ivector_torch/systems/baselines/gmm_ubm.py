"""GMM-UBM: relevance-MAP means, scored by the mean log-likelihood ratio per frame."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from ivector_torch.backend.scorer import Scorer, pooled
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting, kernel, sum_by
from ivector_torch.core.parallel import map_blocks
from ivector_torch.core.spans import spans
from ivector_torch.gmm import DiagonalGMM, Statistics, collect_statistics
from ivector_torch.kernels.densities import LN2

_MODELS_PER_BLOCK = 128
_FRAMES_PER_BLOCK = 16384


def map_offsets(statistics: Statistics, relevance: float) -> Tensor:
    """The relevance-MAP means minus the UBM's: [B, C, D]."""
    return statistics.first / (statistics.counts[..., None] + relevance)


def supervectors(ubm: DiagonalGMM, statistics: Statistics, relevance: float) -> Tensor:
    """MAP offsets scaled by √π_c Σ_c^(−½), so that their squared distance bounds the divergence: [B, C D]."""
    return (map_offsets(statistics, relevance) * (ubm.weights[:, None] / ubm.variances).sqrt()).flatten(1)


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

    @fitting
    def matrix(self, models: Tensor, probes: Frames) -> Tensor:
        # A Gaussian's log ratio is linear in the frame: (x − m)ᵀ Σ⁻¹ δ − ½ δᵀ Σ⁻¹ δ for the model's offset δ.
        tables = []
        for block in models.split(_MODELS_PER_BLOCK):
            offsets = block.unflatten(1, self.ubm.means.shape)
            slopes = offsets / self.ubm.variances
            table = torch.cat(
                [slopes, -(slopes * offsets).sum(2, keepdim=True) / 2, torch.ones_like(slopes[..., :1])], 2
            )
            tables.append(table.permute(1, 2, 0).contiguous())  # [C, D + 2, models]
        lengths = probes.lengths.to(models.device)
        owners = torch.repeat_interleave(lengths, output_size=len(probes.values))

        def score(block: slice) -> tuple[slice, Tensor]:
            return block, self._frame_sums(tables, probes.values[block], owners[block] - owners[block.start])

        totals = models.new_zeros(len(probes), len(models))
        for block, sums in map_blocks(score, spans(len(owners), _FRAMES_PER_BLOCK), models.device):
            totals.narrow(0, int(owners[block.start]), len(sums)).add_(sums)
        return totals.T / lengths

    def _frame_sums(self, tables: list[Tensor], frames: Tensor, owners: Tensor) -> Tensor:
        """Σ_t log Σ_c γ_tc exp(Gaussian c's log ratio), per utterance and model."""
        best, gaussians = (LN2 * self.ubm.log2_joint(self.ubm.expand(frames)).T).topk(
            min(self.top, len(self.ubm.means))
        )
        # One row per frame and chosen Gaussian, sorted by Gaussian so that each takes one product.
        chosen, order = gaussians.flatten().sort(stable=True)
        centred = pad(frames[order // best.shape[1]] - self.ubm.means[chosen], (0, 1), value=1)
        rows = torch.cat([centred, best.log_softmax(1).view(-1, 1)[order]], 1)
        pieces = rows.split(chosen.bincount(minlength=len(self.ubm.means)).tolist())
        frame_rows, utterances = order.argsort().view(best.shape), int(owners[-1]) + 1
        sums = []
        for table in tables:
            ratios = rows.new_empty(len(rows), table.shape[2])
            for piece, weights, out in zip(pieces, table, ratios.split([len(p) for p in pieces]), strict=True):
                torch.mm(piece, weights, out=out)
            likelihoods = embedding_bag(frame_rows, ratios.clamp_(-80, 80).exp_(), mode="sum")
            sums.append(sum_by(likelihoods.log_(), owners, utterances))
        return torch.cat(sums, 1)
