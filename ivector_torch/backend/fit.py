"""Training a back end from its options, and choosing how far it may depart from the cosine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from ivector_torch.backend.calibration import Fold
from ivector_torch.backend.plda import PLDA, fit_factors, fit_two_covariance
from ivector_torch.backend.projection import Cosine, Projection, lda_wccn, radial_map, standardize, whitening
from ivector_torch.backend.scorer import Labels, Scatter, Scorer, balanced_order, number_speakers, require_trainable
from ivector_torch.backend.svm import SVM
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import factorization_device, fitting, identity
from ivector_torch.core.memory import send
from ivector_torch.core.options import Count, Natural, NonNegative, Positive, option_set
from ivector_torch.evaluation import eer

_LEAST_VARIANCE = 1e-3  # within or between speakers, where the two add up to about 1
_RELIANCES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)


@option_set
class BackendOptions:
    # plda, factor_plda, cosine or svm; the group backend= also sets the keys that go with it
    kind: Literal["plda", "factor_plda", "cosine", "svm"] = "plda"
    whiten: bool = True  # whiten the embeddings first
    length: Literal["none", "unit", "radial"] = "unit"  # length normalisation: none, unit, or radial Gaussianisation
    lda_dim: Count | None = None  # then LDA and WCCN, to at most this many dimensions and fewer than the speakers
    shrinkage: NonNegative = 6.0  # spherical samples per dimension, added to each covariance estimate
    iterations: Natural = 10  # of EM, for both PLDAs
    smoothing: NonNegative = 0.5  # plda: this share of the within-speaker covariance is added to the between
    scoring: Literal["llr", "cosine"] = "llr"  # for both PLDAs: llr, or the cosine of the speaker factors
    speaker_rank: Count | None = None  # factor_plda; None: half the dimension, and fewer than the speakers
    channel_rank: Natural | None = None  # factor_plda; None: a quarter of the dimension
    background: Count = 1000  # svm: training utterances that stand for the impostors
    cost: Positive = 1.0  # svm: the weight of a margin error
    # plda: how far it departs from the centred cosine, from 0 to 1. None: 1 for i-vectors, else by held-out speakers
    reliance: Annotated[float, Field(ge=0, le=1)] | None = None

    @property
    def is_plain_plda(self) -> bool:
        """Whether `reliance` applies: no other scorer, projection or score is asked for."""
        return (self.kind, self.whiten, self.length, self.lda_dim, self.scoring) == ("plda", True, "unit", None, "llr")


@fitting
def fit_backend(
    vectors: Tensor,
    labels: Labels | None,
    options: BackendOptions | None = None,
    seed: int = 0,
    observe: Callable[[float], None] | None = None,
) -> Scorer:
    """Fit a scorer to embeddings [N, R] and their speakers, in float64. Without labels it is the centred cosine."""
    options, vectors = options or BackendOptions(), vectors.double()
    if not vectors.sum(0).isfinite().all():
        raise InputError("the training embeddings hold NaN or infinite values")
    if labels is None:
        return Cosine(Projection(vectors.mean(0), identity(vectors.shape[1], vectors)))
    if len(labels) != len(vectors):
        raise InputError(f"there are {len(vectors)} embeddings but {len(labels)} speaker labels")
    speakers = number_speakers(labels)
    require_trainable(speakers)
    if options.reliance is not None and options.reliance < 1:
        if not options.is_plain_plda:
            raise InputError("backend.reliance needs backend=plda, with whiten, length, lda_dim and scoring left alone")
        return _NearCosine.of(vectors, speakers).plda(options.reliance)
    projection = _fit_projection(vectors, speakers, options)
    if options.kind == "cosine":
        return Cosine(projection)
    if options.kind == "svm":
        background = vectors[balanced_order(speakers, seed)[-options.background :]]
        return SVM(projection, normalize(projection(background)), options.cost)

    scatter = Scatter.of(projection(vectors), speakers)
    fitted = _fit_covariances(scatter.to(factorization_device(scatter.within)), options, observe)
    mean, between, within = (send(part, vectors.device) for part in fitted)
    return PLDA(projection, mean, between, within, options.scoring)


def _fit_covariances(
    scatter: Scatter, options: BackendOptions, observe: Callable[[float], None] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, and the covariances between and within speakers."""
    if options.kind == "plda":
        mean, between, within = fit_two_covariance(scatter, options.iterations, options.shrinkage, observe)
        return mean, between + options.smoothing * within, within
    size = len(scatter.within)
    speaker_rank = min(options.speaker_rank or max(1, size // 2), len(scatter.means) - 1)
    channel_rank = size // 4 if options.channel_rank is None else options.channel_rank
    factors = fit_factors(scatter, speaker_rank, channel_rank, options.iterations, options.shrinkage, observe)
    return factors.covariances()


def _fit_projection(vectors: Tensor, speakers: Tensor, options: BackendOptions) -> Projection:
    projection = standardize(vectors)
    if options.whiten:
        projection = projection.replace(matrix=projection.matrix @ whitening(projection(vectors), options.shrinkage))
    if options.length == "radial":
        projection = projection.replace(radial_map=radial_map(projection(vectors)))
    projection = projection.replace(fixed_length=options.length == "unit")
    if not options.lda_dim:
        return projection
    return projection.replace(reduction=lda_wccn(projection(vectors), speakers, options.lda_dim, options.shrinkage))


class _NearCosine(NamedTuple):
    """What the training speakers show of centred embeddings of one length. Their axes keep their scales.

    A network was trained on thousands of voices. Whitening its output by the few of a small corpus magnifies the
    directions that it meant to be ignored, and those are where a new channel shows.
    """

    projection: Projection
    between: Tensor
    within: Tensor

    @staticmethod
    def of(vectors: Tensor, speakers: Tensor) -> "_NearCosine":
        standardize(vectors)  # which refuses constant ones
        means = Scatter.of(vectors, speakers).means
        # The speakers' mean, less the share that so few voices would show by chance (James-Stein)
        mean, chance = means.mean(0), means.var(0).sum() / len(means)
        mean = mean * (1 - chance / mean.square().sum().clamp_min(1e-30)).clamp_min(0)
        scale = (vectors - mean).square().mean().rsqrt()  # measuring a shift compares the variances without the length
        projection = Projection(mean, scale * identity(len(mean), mean), fixed_length=True)
        scatter = Scatter.of(projection(vectors), speakers)
        within, of_means = scatter.within / scatter.freedom, scatter.means.T @ scatter.means / len(scatter.means)
        noise = within.trace() * scatter.sizes.reciprocal().mean()  # that is left in a speaker's mean
        return _NearCosine(projection, of_means * (1 - noise / of_means.trace()).clamp_min(0), within)

    def plda(self, reliance: float) -> PLDA:
        """With covariances that lie `reliance` of the way from spheres to those seen. Spheres rank as the cosine."""
        eye = identity(len(self.within), self.within)
        between, within = (
            torch.lerp(seen.diagonal().mean().clamp_min(_LEAST_VARIANCE) * eye, seen, reliance)
            for seen in (self.between, self.within)
        )
        return PLDA(self.projection, torch.zeros_like(eye[0]), between, within)


def is_near_cosine(plda: PLDA) -> bool:
    """Whether it reads the embeddings along their own axes, as those from `_NearCosine` do."""
    projection, matrix = plda.projection, plda.projection.matrix
    is_scaled_identity = matrix.equal(matrix[0, 0] * identity(len(matrix), matrix))
    return is_scaled_identity and projection.fixed_length and not plda.renormalize


@fitting
def reliance_errors(
    embeddings: Sequence[Tensor], speakers: Tensor, folds: Sequence[Fold], options: BackendOptions
) -> dict[float, float]:
    """The held-out EER at each reliance, of the summed scores of each embedder's vectors [N, R]."""
    errors = dict.fromkeys(_RELIANCES, 0.0)
    for fold in folds:
        scores = torch.stack([_held_out_scores(vectors.double(), speakers, fold, options) for vectors in embeddings])
        for reliance, summed in zip(_RELIANCES, scores.sum(0).cpu(), strict=True):
            errors[reliance] += eer(summed, fold.is_target) / len(folds)
    return errors


def _held_out_scores(vectors: Tensor, speakers: Tensor, fold: Fold, options: BackendOptions) -> Tensor:
    """[reliances, trials]."""
    training, tested = (vectors[fold.training], number_speakers(speakers[fold.training])), vectors[fold.tested]
    seen = _NearCosine.of(*training)
    full = fit_backend(*training, dataclasses.replace(options, reliance=1.0))
    scorers = [*(seen.plda(reliance) for reliance in _RELIANCES[:-1]), full]
    return torch.stack([scorer(tested, tested)[fold.enroll, fold.test] for scorer in scorers])
