"""One linear SVM per enrolled speaker, against a fixed background."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ivector_torch.backend.projection import Projection
from ivector_torch.backend.scorer import Scorer
from ivector_torch.core.linalg import fitting, kernel, sum_by
from ivector_torch.core.model import Sizes, setting, tensor
from ivector_torch.kernels.products import matmul

_SAME = 1 - 1e-5  # similarity of two vectors that differ only by rounding


class SVM(Scorer):
    """The cosine-kernel SVM on embeddings."""

    projection: Projection
    background: Tensor = tensor("N, K")  # projected, and of unit length
    cost: float = setting(positive=True)

    def enroll(self, items: Tensor, groups: Tensor | None = None) -> Tensor:
        return train_svms(normalize(self.projection(items)), groups, self.background, self.cost)

    @kernel
    def probe(self, items: Tensor) -> Tensor:
        return with_bias(normalize(self.projection(items)))

    def _sizes(self) -> Sizes:
        return {"K": self.projection.size}


def with_bias(vectors: Tensor) -> Tensor:
    return pad(vectors, (0, 1), value=1)


@fitting
def train_svms(positives: Tensor, groups: Tensor | None, background: Tensor, cost: float) -> Tensor:
    """Weights and bias [models, K + 1]. The kernel among the background is computed once for all the models."""
    import sklearn  # a slow import that only SVM systems need
    from sklearn.svm import SVC

    groups = torch.arange(len(positives)) if groups is None else groups.cpu()
    members = groups.argsort(stable=True).split(groups.bincount().tolist())
    size = len(background)
    among, across = (matmul(side, background.T).cpu().numpy() for side in (background, positives))
    on_host = positives.cpu()  # in one copy, and not one for each model
    background_duals, target_duals = np.zeros((len(members), size)), np.zeros(len(positives))
    biases, gram = np.zeros((len(members), 1)), np.empty((0, 0))
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for model in sorted(range(len(members)), key=lambda m: len(members[m])):
            rows, enrolled = members[model].numpy(), on_host[members[model]]
            if len(gram) != size + len(rows):
                gram = np.pad(among.astype(np.float64), (0, len(rows)))
            gram[size:, :size], gram[:size, size:] = across[rows], across[rows].T
            gram[size:, size:] = (enrolled @ enrolled.T).numpy()
            # A cohort utterance may be in the background too, and cannot be its own impostor.
            squares = gram.diagonal()
            twins = (2 * gram[size:, :size] > _SAME * (squares[size:, None] + squares[:size])).any(0)
            used = np.flatnonzero(np.append(~twins | twins.all(), np.ones(len(rows), bool)))
            machine = SVC(C=cost, kernel="precomputed", random_state=0)
            machine.fit(gram if len(used) == len(gram) else gram[used][:, used], used >= size)
            duals = np.zeros(len(gram))
            duals[used[machine.support_]] = machine.dual_coef_[0]
            background_duals[model], target_duals[rows] = np.split(duals, [size])
            biases[model] = machine.intercept_
    of_background, of_targets, bias = map(background.new_tensor, (background_duals, target_duals, biases))
    weights = matmul(of_background, background)
    weights += sum_by(of_targets[:, None] * positives, groups, len(members))
    return torch.cat([weights, bias], 1)
