"""The total-variability model, and the posterior that extraction, training, adaptation and JFA all use.

The numbers in brackets are those of the equations in docs/method.md.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import factorization_device, kernel
from ivector_torch.core.memory import batch_size, send, shrinking, spans
from ivector_torch.core.model import Model, digest, require, tensor
from ivector_torch.core.precision import Rounding, rounding_for
from ivector_torch.gmm import Aligner, Statistics
from ivector_torch.kernels import is_tuned_for
from ivector_torch.kernels.products import as_factor, matmul, project
from ivector_torch.kernels.symmetric import StripBatch, SymmetricBatch

# Training holds a second array of the size of TᵀΣ⁻¹T. Past so many numbers TᵀΣ⁻¹T is not kept: computing it for each
# batch takes a tenth more time at C=1024 and R=400, and halves the memory.
_LARGE_GRAM = 2**26
_LARGE_BFLOAT16_GRAM = 2**28  # it takes half the room, and computing it is a larger share of the time
_LEAST_ROUNDED = 100_000  # numbers in T. With fewer, rounding gains no time
# T's variance of a typical mean, over the UBM's own variance. Training gives about 1 or less; far above this limit,
# the identity in the i-vector's precision is lost to single precision.
_MOST_SPREAD = 10_000


class Posterior(NamedTuple):
    means: Tensor  # E[w] [B, R]
    evidence: Tensor  # ½ E[w]ᵀ L E[w] − ½ log|L| [B], the first term of (9)
    second_moments: SymmetricBatch | None  # E[w wᵀ]


class Subspace(Model):
    """An utterance's Gaussians have the means M = m + T w, with w ~ N(0, I) (3)."""

    matrix: Tensor = tensor("C, D, R", trainable=True)  # T
    variances: Tensor = tensor("C, D", positive=True)  # Σ
    ubm_variances: Tensor = tensor("C, D", default=None, positive=True)  # the scale of Σ's floor; by default Σ
    ubm: str = digest("ubm_digest", default="")  # the fingerprint of the UBM that it was trained with, if known
    # The frames that it was trained on: the weight of its prior in a MAP update
    counts: Tensor | None = tensor("C", default=None, any_precision=True)
    # After adapting, the i-vector is E[w] @ readout, which keeps the axes that the back ends were trained on
    readout: Tensor | None = tensor("R, R", default=None)

    def __post_init__(self) -> None:
        if self.ubm_variances is self.variances:  # one tensor counts once in the fingerprint, also after `.to()`
            self._tensor_names.remove("ubm_variances")
        if self.ubm_variances is None:
            self.ubm_variances = self.variances
        self.partners: list[Aligner] = []  # the UBM of its extractor, which it still fits after both are fine-tuned

    def _arguments(self) -> dict[str, Any]:
        is_shared = "ubm_variances" not in self._tensor_names and self.variances.equal(self.ubm_variances)
        return super()._arguments() | ({"ubm_variances": self.variances} if is_shared else {})

    @property
    def rank(self) -> int:
        return self.matrix.shape[2]

    @property
    def batch_size(self) -> int:
        """Utterances at a time, within the memory budget."""
        matrices = 1 if is_tuned_for(self.matrix) else 4  # the plain form keeps whole factors and inverses
        item = self.matrix.element_size() * (matrices * self.rank**2 + 2 * self.variances.numel())
        return batch_size(item, self.matrix.device)

    @property
    def matrix_form(self) -> type[SymmetricBatch]:
        return StripBatch if is_tuned_for(self.matrix) else SymmetricBatch

    @property
    def rounding(self) -> Rounding:
        return rounding_for(self.matrix) if self.matrix.numel() >= _LEAST_ROUNDED else "float32"

    @kernel
    def principal_axes(self) -> Tensor:
        """The rotation of w [R, R] under which a typical L is diagonal, so that rounding its entries does no harm."""
        weights = self.variances.reciprocal() if self.counts is None else self.counts[:, None] / self.variances
        scaled = (self.matrix * weights.sqrt().to(self.matrix)[..., None]).flatten(0, 1)
        gram = matmul(scaled.T, scaled).double().nan_to_num(0, 0, 0)
        return torch.linalg.eigh(gram.to(factorization_device(gram))).eigenvectors.to(self.matrix).contiguous()

    def rotated(self, axes: Tensor) -> "Subspace":
        """The same distribution of means, with w @ axes for w."""
        rotated = self.replace(matrix=matmul(self.matrix.flatten(0, 1), axes).view_as(self.matrix))
        rotated.partners = self.partners
        return rotated

    @shrinking
    @kernel
    def forward(self, statistics: Statistics) -> Tensor:
        """The i-vectors [B, R]."""
        if torch.compiler.is_compiling():
            return self.read_out(self.posterior(statistics).means)
        batches = (statistics[batch] for batch in spans(len(statistics), self.batch_size))
        if (rounding := self.rounding) == "float32":
            vectors = [self.posterior(batch).means for batch in batches]
        else:
            axes = self._derived("axes", self.principal_axes)
            rotated = self._derived("rotated", lambda: self.rotated(axes))
            vectors = [matmul(rotated.posterior(batch, rounding=rounding).means, axes.T) for batch in batches]
        return self.read_out(torch.cat([self.matrix.new_empty(0, self.rank), *vectors]))

    def read_out(self, means: Tensor) -> Tensor:
        """The i-vectors [B, R] of posterior means."""
        return means if self.readout is None else means @ self.readout

    @kernel
    def precisions(self, counts: Tensor, training: bool = False, rounding: Rounding = "float32") -> SymmetricBatch:
        """L = I + Σ_c N_c T_cᵀ Σ_c⁻¹ T_c (4), for counts [B, C]."""
        form, largest = self.matrix_form, _LARGE_BFLOAT16_GRAM if rounding == "bfloat16" else _LARGE_GRAM
        is_transient = training and len(self.matrix) * self.rank**2 > largest
        build = functools.partial(form.gram, self.matrix, self.variances, is_transient, rounding)
        gram = build() if is_transient else self._derived(f"{form.__name__} {rounding == 'bfloat16'}", build)
        precisions = gram.weighted_sums(send(counts, self.matrix.device).to(self.matrix.dtype), rounding)
        precisions.add_identity(1)
        return precisions

    @kernel
    def posterior(
        self, statistics: Statistics, second_moments: bool = False, rounding: Rounding = "float32"
    ) -> Posterior:
        """E[w] = L⁻¹ Σ_c T_cᵀ Σ_c⁻¹ F_c (5) and E[w wᵀ] = L⁻¹ + E[w] E[w]ᵀ (6), for one batch.

        `rounding` is for a subspace on its principal axes. A batch that it would harm is done again without.
        """
        self._check(statistics)
        statistics = statistics.to(self.matrix.device)
        matrices = self.precisions(statistics.counts, second_moments, rounding)
        if rounding == "float32":
            projected = project(statistics.first.to(self.matrix.dtype), self.variances.reciprocal(), self.matrix)
            solution = matrices.solve(projected, second_moments)
        else:
            weights = self._derived(rounding, lambda: as_factor(self.matrix / self.variances[..., None], rounding))
            diagonal = matrices.diagonal()
            solution = matrices.solve(project(statistics.first, None, weights, rounding), second_moments)
            if not solution.tolerates_rounding(diagonal):
                return self.posterior(statistics, second_moments)
        means, quadratic_forms, pivots, definite = solution
        evidence = quadratic_forms / 2 - pivots.log().sum(1)
        return Posterior(
            means.where(definite[:, None], torch.nan),
            evidence.where(definite, torch.nan),
            matrices if second_moments else None,
        )

    @kernel
    def covariances(self, statistics: Statistics) -> Tensor:
        """The uncertainty of the i-vectors, L⁻¹ [B, R, R]."""
        precisions = self.precisions(statistics.counts).dense()
        return self.read_out(self.read_out(torch.cholesky_inverse(torch.linalg.cholesky(precisions))).mT)

    def offsets(self, latent: Tensor) -> Tensor:
        """T w: [B, R] to [B, C, D]."""
        return matmul(latent.to(self.matrix.device), self.matrix.flatten(0, 1).T).unflatten(1, self.variances.shape)

    def _check(self, statistics: Statistics) -> None:
        if statistics.first.shape[1:] != self.variances.shape:
            given, expected = (" × ".join(map(str, t.shape[-2:])) for t in (statistics.first, self.variances))
            raise InputError(f"the statistics are {given} (Gaussians × dimensions), but the subspace is {expected}")
        is_foreign = statistics.ubm and self.ubm and self.ubm != statistics.ubm
        if is_foreign and not any(partner.fingerprint() == statistics.ubm for partner in self.partners):
            raise InputError("the statistics were collected with another UBM than the subspace was trained with")

    def _check_stored(self) -> None:
        spread = (self.matrix.norm(dim=2).square() / self.ubm_variances).median()
        require(spread < _MOST_SPREAD, "T is too large for its variances")
