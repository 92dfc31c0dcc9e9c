"""GSV-SVM: MAP supervectors, nuisance attribute projection, and one linear SVM per enrolled speaker."""

import torch
from torch import Tensor

from ivector_torch.backend import BackendOptions
from ivector_torch.backend.labels import balanced_order, require_trainable
from ivector_torch.backend.scorer import Scorer, group_means
from ivector_torch.backend.svm import train_svms, with_bias
from ivector_torch.core.linalg import fitting, kernel, seeded_normal
from ivector_torch.gmm import DiagonalGMM, Statistics
from ivector_torch.kernels.products import matmul
from ivector_torch.systems.baselines.gmm_ubm import supervectors
from ivector_torch.systems.baselines.options import SystemOptions

_POWER_ITERATIONS = 8


class SupervectorSVM(Scorer):
    ubm: DiagonalGMM
    relevance: float
    nuisance: Tensor  # [C D, rank], orthonormal
    background: Tensor  # [N, C D], projected
    cost: float

    def __init__(self, ubm: DiagonalGMM, relevance: float, nuisance: Tensor, background: Tensor, cost: float) -> None:
        super().__init__(ubm=ubm, relevance=relevance, nuisance=nuisance, background=background, cost=cost)

    @kernel
    def embed(self, items: Statistics) -> Tensor:
        return _remove(supervectors(self.ubm, items, self.relevance), self.nuisance)

    def enroll(self, items: Statistics, groups: Tensor | None = None) -> Tensor:
        return train_svms(self.embed(items), groups, self.background, self.cost)

    def probe(self, items: Statistics) -> Tensor:
        return with_bias(self.embed(items))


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
