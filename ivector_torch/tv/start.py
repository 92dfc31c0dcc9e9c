"""Starting points for T, and training from scratch."""

from collections.abc import Callable

from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import fitting, identity, seeded_normal, whitener
from ivector_torch.core.memory import shrinking
from ivector_torch.distributed import ALONE, World
from ivector_torch.gmm import Aligner
from ivector_torch.gmm.statistics import merged
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.supervectors import add_outer, project
from ivector_torch.tv.em import Batches, SubspaceOptions, refine_subspace, require_rereadable
from ivector_torch.tv.subspace import Subspace

_POWER_ITERATIONS = 2
_RELEVANCE = 1.0  # frames: keeps a Gaussian that an utterance barely touched from counting in full


def random_subspace(ubm: Aligner, rank: int, seed: int = 0) -> Subspace:
    """A random T that explains a hundredth of each variance."""
    matrix = seeded_normal(seed, ubm.means, *ubm.means.shape, rank).mul_(
        (0.01 * ubm.variances / rank).sqrt()[..., None]
    )
    return Subspace(matrix, ubm.variances.clone(), ubm.variances.clone(), ubm.fingerprint())


@fitting
def spectral_subspace(start: Subspace, statistics: Batches, world: World = ALONE) -> Subspace:
    """Turn `start` toward the leading principal components of F / √(N Σ), by block power iteration.

    A pass needs no R×R matrix per utterance, so it costs a fraction of an EM iteration.
    """
    require_rereadable(statistics)
    basis = start.matrix
    for _ in range(_POWER_ITERATIONS):
        image, energy, shares = _power_step(start, basis, statistics)
        world.add(image, energy, shares)
        basis = image.permute(1, 2, 0)
    # Some of the start is kept, since EM could never fill a direction that the data left empty.
    return start.replace(matrix=_from_image(basis, energy, shares).add_(start.matrix, alpha=0.01))


@shrinking
def _power_step(start: Subspace, directions: Tensor, statistics: Batches) -> tuple[Tensor, Tensor, Tensor]:
    """One process's sums: the image [R, C, D] of the directions [C, D, R], their energy [R, R], and the shares [C]."""
    scale, like = start.variances.rsqrt()[..., None], start.matrix
    basis = _orthonormal(directions.contiguous() * scale).mul_(scale)
    image, energy = like.new_zeros(start.rank, *start.variances.shape), like.new_zeros(start.rank, start.rank)
    shares = like.new_zeros(len(like))  # Σ_u N_uc² / (N_uc + r)
    for batch in merged(statistics, start.batch_size):
        counts, first = batch.counts.to(like), batch.first.to(like)
        weights = (counts + _RELEVANCE).rsqrt()[..., None]
        latent = project(first, weights, basis)
        add_outer(image, first, latent, weights)
        energy += latent.T @ latent
        shares += (counts.square() / (counts + _RELEVANCE)).sum(0)
    return image, energy, shares


@shrinking
def _from_image(image: Tensor, energy: Tensor, shares: Tensor) -> Tensor:
    """Nyström: the covariance is about image energy⁻¹ imageᵀ / utterances, and Gaussian c carries √N_c T_c of it."""
    return _times(image.contiguous(), whitener(_ridged(energy))) * (shares + 1).rsqrt()[:, None, None]


def _ridged(gram: Tensor) -> Tensor:
    return gram.double() + (1e-4 * gram.diagonal().mean() + 1e-30) * identity(len(gram), gram).double()


def _times(matrix: Tensor, square: Tensor) -> Tensor:
    return matmul(matrix.flatten(0, 1), square.to(matrix.dtype)).view(matrix.shape)


def _orthonormal(basis: Tensor) -> Tensor:
    columns = basis.flatten(0, 1)
    return _times(basis, whitener(_ridged(matmul(columns.T, columns))))


def train_subspace(
    ubm: Aligner,
    statistics: Batches,
    options: SubspaceOptions,
    seed: int = 0,
    world: World = ALONE,
    observe: Callable[[float], None] | None = None,
) -> Subspace:
    """Train T of `options.rank` from scratch."""
    if options.rank is None:
        raise InputError("train_subspace needs options.rank; options.rank_for(...) suggests one")
    subspace = random_subspace(ubm, options.rank, seed)
    if options.start == "spectral":
        subspace = spectral_subspace(subspace, statistics, world)
    return refine_subspace(subspace, statistics, options, world, observe)
