"""The equations typed straight into torch: batched float32, full R×R matrices, explicit inverses."""

import torch
from torch import Tensor

from benchmarks.measure import Measurement, timed
from benchmarks.peers import COMPARED
from benchmarks.peers.ours import tensors
from benchmarks.workload import Workload

_BATCH = 128


def _frame_stage(work: Workload, second_order: bool) -> Measurement:
    weights, means, variances, features = tensors(work, "weights", "means", "variances", "features")
    constant = weights.log() - (means.square() / variances + variances.log()).sum(1) / 2
    linear, quadratic = (means / variances).T, (-0.5 / variances).T

    def collect() -> Tensor:
        counts, moments = torch.zeros_like(weights), []
        for frames in (block for utterance in features for block in utterance.split(2000)):
            gamma = (constant + frames @ linear + frames.square() @ quadratic).softmax(1)
            gamma = torch.threshold(gamma, 1e-20, 0)  # denormal numbers would be an unfair handicap
            counts += gamma.sum(0)
            moments[:] = [gamma.T @ frames, gamma.T @ frames.square() if second_order else None]
        return counts

    return timed(collect, work.frames)


def ubm_pass(work: Workload) -> Measurement:
    return _frame_stage(work, second_order=True)


def posteriors(work: Workload) -> Measurement:
    return _frame_stage(work, second_order=False)


class _Model:
    def __init__(self, work: Workload) -> None:
        self.matrix, self.variances, self.counts, self.first = tensors(work, "matrix", "variances", "counts", "first")
        self.scaled = self.matrix / self.variances[..., None]
        self.gram = self.scaled.mT @ self.matrix
        self.batches = list(zip(self.counts.split(_BATCH), self.first.split(_BATCH), strict=True))

    def posterior(self, counts: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        precisions = torch.tensordot(counts, self.gram, 1) + torch.eye(self.gram.shape[1], device=counts.device)
        covariances = torch.inverse(precisions)
        return (covariances @ torch.tensordot(first, self.scaled, 2)[..., None])[..., 0], covariances

    def accumulators(self) -> tuple[Tensor, Tensor, Tensor]:
        return torch.zeros_like(self.gram), torch.zeros_like(self.matrix), torch.zeros_like(self.gram[0])

    def add(self, weighted: Tensor, cross: Tensor, total: Tensor) -> None:
        for counts, first in self.batches:
            means, covariances = self.posterior(counts, first)
            moments = covariances + means[:, :, None] * means[:, None]
            weighted.flatten(1).addmm_(counts.T, moments.flatten(1))
            cross.flatten(0, 1).addmm_(first.flatten(1).T, means)
            total += moments.sum(0)


def e_step(work: Workload) -> Measurement:
    model = _Model(work)
    model.add(*(sums := model.accumulators()))
    output = sums[0][0, 1:, 1:].clone()
    return timed(lambda: model.add(*sums), work.utterances)._replace(output=output)


def m_step(work: Workload) -> Measurement:
    model, (second,) = _Model(work), tensors(work, "second")
    weighted, cross, total = model.accumulators()
    model.add(weighted, cross, total)
    counts = model.counts.sum(0)
    weighted.diagonal(dim1=1, dim2=2).add_(1e-6)  # for Gaussians that saw nothing

    def update() -> Tensor:
        matrix = cross @ torch.inverse(weighted)
        model.variances = (second - (matrix * cross).sum(2)) / counts[:, None]
        return (matrix @ torch.linalg.cholesky(total / work.utterances))[counts.argmax()].clone()

    return timed(update)


def extraction(work: Workload) -> Measurement:
    model = _Model(work)
    return timed(lambda: torch.cat([model.posterior(*batch)[0] for batch in model.batches])[:COMPARED], work.utterances)
