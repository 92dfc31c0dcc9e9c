from torch import Tensor
from torch.nn.functional import normalize

from ivector_torch.backend.projection import Projection
from ivector_torch.backend.scorer import Scorer, group_means
from ivector_torch.core.linalg import kernel


class Cosine(Scorer):
    """The cosine after a projection. A model of several utterances is the mean of their directions."""

    projection: Projection

    def __init__(self, projection: Projection) -> None:
        super().__init__(projection=projection)

    @kernel
    def enroll(self, items: Tensor, groups: Tensor | None = None) -> Tensor:
        return normalize(group_means(self.probe(items), groups)[0])

    @kernel
    def probe(self, items: Tensor) -> Tensor:
        return normalize(self.projection(items))
