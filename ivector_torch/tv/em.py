"""Training T: starting points, and the E and M steps. Numbers in brackets are equations of docs/method.md."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import fitting, identity, seeded_normal, whitener
from ivector_torch.core.memory import allocate, shrinking, spans
from ivector_torch.core.options import Count, Natural, NonNegative, Positive, option_set
from ivector_torch.core.precision import Rounding
from ivector_torch.distributed import ALONE, World
from ivector_torch.gmm import Aligner
from ivector_torch.gmm.mixture import Statistics, merged
from ivector_torch.kernels.products import add_outer, as_factor, matmul, project
from ivector_torch.tv.subspace import Subspace

Batches = Statistics | Iterable[Statistics]  # read once per iteration, so not a generator
_POWER_ITERATIONS = 2
_RELEVANCE = 1.0  # frames: keeps a Gaussian that an utterance barely touched from counting in full


@option_set
class SubspaceOptions:
    # of T. None: from the number of utterances. Setting it gives one view, unless fusion=true
    rank: Count | None = None
    iterations: Natural | None = None  # of EM. None: 2, or 1 if simulated channels give many copies
    # spectral, from the principal components of the statistics, or random
    start: Literal["spectral", "random"] = "spectral"
    update_variances: bool = True  # estimate Σ again together with T
    minimum_divergence: bool = True  # rescale T after each iteration, so that EM converges sooner
    variance_floor: Positive = 0.1  # of Σ, as a share of the UBM's variances
    min_count: Positive = 10.0  # a Gaussian with fewer frames keeps its T and Σ
    # iterative, concat and combined: the source's T weighs as so many frames per Gaussian and rank. 0: as published
    damping: NonNegative = 100.0
    # T is trained on a sample of at most so many utterances and copies for each of its dimensions
    utterances_per_dimension: Count = 250

    @property
    def iteration_count(self) -> int:
        return 2 if self.iterations is None else self.iterations

    def rank_for(self, utterances: int, supervector: int) -> int:
        """The chosen rank, or one that leaves about 25 utterances to a dimension."""
        rank = self.rank or min(400, supervector, max(10, utterances // 250 * 10, min(50, utterances // 10)))
        if rank > supervector:
            raise InputError(f"tv.rank={rank} exceeds the {supervector} dimensions of the supervector")
        return rank


class SubspaceAccumulator:
    """The sums of an E-step under one subspace. They add over batches and processes.

    With the subspace's principal `axes`, the products are rounded, and the sums are those of w @ axes.
    """

    @fitting
    def __init__(self, subspace: Subspace, axes: Tensor | None = None) -> None:
        components, dimension, rank = subspace.matrix.shape
        self.subspace, self.axes = subspace, axes
        self._rounding: Rounding = "float32" if axes is None else subspace.rounding
        self._rotated = subspace if axes is None else subspace.rotated(axes)
        # Σ_u N_uc E[w wᵀ], and as one more row Σ_u E[w wᵀ]
        self.moments = subspace.matrix_form.zeros(components + 1, rank, subspace.matrix)
        self.cross = allocate(subspace.matrix, rank, components, dimension).zero_()  # Σ_u E[w] F_ucᵀ
        self.totals = subspace.matrix.new_zeros(components * (dimension + 1) + 2, dtype=torch.float64)
        self.counts, second, self.utterances, self.evidence = self.totals.split(
            [components, components * dimension, 1, 1]
        )
        self.second = second.view(components, dimension)
        self.has_second_order = True

    @fitting
    def add(self, statistics: Statistics) -> None:
        """The E-step on some utterances."""
        statistics = statistics.to(self.cross.device)
        for span in spans(len(statistics), self.subspace.batch_size):
            batch = statistics[span]
            means, evidence, second_moments = self._rotated.posterior(batch, True, self._rounding)
            assert second_moments is not None
            self.moments.add_weighted_sums(pad(batch.counts.to(means), (0, 1), value=1), second_moments, self._rounding)
            add_outer(self.cross, batch.first, means, self._rounding)
            self.evidence += evidence.sum(dtype=torch.float64)
            del second_moments  # or two batches of them would be alive at once
        self.counts += statistics.counts.sum(0, dtype=torch.float64)
        self.utterances += len(statistics)
        if statistics.second is None:
            self.has_second_order = False
        else:
            self.second += statistics.second

    @fitting
    def add_prior(self, prior: Subspace, counts: Tensor) -> None:
        """Add, after `reduce`, what counts [C] of frames from `prior` would give on average: there E[w wᵀ] = I."""
        prior = prior if self.axes is None else shrinking(prior.rotated)(self.axes)
        self.second += counts[:, None] * shrinking(lambda: prior.variances + prior.matrix.square().sum(2))()
        self.moments.add_identity(pad(counts, (0, 1))[:, None])
        self.cross.addcmul_(counts[:, None], prior.matrix.permute(2, 0, 1))
        self.counts += counts

    @fitting
    def reduce(self, world: World) -> None:
        self._rotated.forget_derived()
        world.add(self.moments.storage, self.cross, self.totals)

    @property
    def objective(self) -> float:
        """The log-likelihood (9) per frame, up to a constant. EM never lowers it."""
        variances = self.subspace.variances.double()
        residual = (self.counts[:, None] * variances.log() + self.second / variances).sum() / 2
        return float((self.evidence - residual) / self.counts.sum())

    @fitting
    def maximize(self, options: SubspaceOptions | None = None, world: World = ALONE) -> Subspace:
        """The M-step, after `reduce`. Each process solves its share of the Gaussians."""
        options, old = options or SubspaceOptions(), self.subspace
        if options.update_variances and not self.has_second_order:
            raise InputError("updating Σ needs second-order statistics: collect them, or set update_variances=False")
        if not (self.utterances > 0 and self.totals.isfinite().all()):
            raise InputError("the statistics are empty, or hold NaN, infinite or negative values")
        counts = self.counts.to(old.matrix.dtype, copy=True)
        matrix, variances = self._solve(options, world.share(len(old.matrix)))
        world.add(matrix, variances)
        return old.replace(matrix=matrix, variances=variances, counts=counts)

    @shrinking
    def _solve(self, options: SubspaceOptions, share: range) -> tuple[Tensor, Tensor]:
        """The new T and Σ of a share of the Gaussians, and zeros for the others."""
        old, part = self.subspace, slice(share.start, share.stop)
        matrix, variances = allocate(old.matrix, *old.matrix.shape), torch.zeros_like(old.variances)
        matrix[: part.start], matrix[part.stop :] = 0, 0
        if share:
            # T_c = (Σ_u F_uc E[w]ᵀ) (Σ_u N_uc E[w wᵀ])⁻¹ (7)
            solution = self.moments[part].solve_rows(self.cross[:, part].permute(1, 2, 0), out=matrix[part])
            # Σ_c = (Σ_u S_uc − diag((Σ_u F_uc E[w]ᵀ) T_cᵀ)) / Σ_u N_uc (8)
            residual = (self.second[part] - solution.quadratic_forms) / self.counts[part, None]
            floored = residual.to(matrix.dtype).maximum(options.variance_floor * old.ubm_variances[part])
            # A Gaussian that saw too few frames keeps its T_c and Σ_c.
            updated = solution.definite & (self.counts[part] >= options.min_count)
            variances[part] = floored.where(updated[:, None] & options.update_variances, old.variances[part])
            starved = part.start + (~updated).nonzero()[:, 0]
            matrix[starved] = self._rotated.matrix[starved]
        squares = [] if self.axes is None else [self.axes.T]  # back to the subspace's own axes
        squares += [self.minimum_divergence()] if options.minimum_divergence else []
        return _times(matrix, functools.reduce(torch.mm, squares)) if squares else matrix, variances

    def minimum_divergence(self, prior_utterances: float = 0) -> Tensor:
        """chol(mean_u E[w wᵀ]): multiplying T by it returns the prior of w to N(0, I) (10).

        The mean also counts `prior_utterances` with E[w wᵀ] = I.
        """
        total = self.moments[-1:].dense()[0].double()
        total = total if self.axes is None else self.axes.double() @ total @ self.axes.double().T
        mean = (total + prior_utterances * identity(len(total), total)) / (self.utterances + prior_utterances)
        return torch.linalg.cholesky_ex(mean).L.to(self.cross.dtype)


@fitting
def refine_subspace(
    subspace: Subspace,
    statistics: Batches,
    options: SubspaceOptions | None = None,
    world: World = ALONE,
    observe: Callable[[float], None] | None = None,
    prior: tuple[Subspace, Tensor] | None = None,
) -> Subspace:
    """Run EM from `subspace`, which stays as it is. `observe` gets the objective before each update.

    In a `world`, each process passes its own part of the statistics. `prior` holds `add_prior`'s arguments.
    """
    options = options or SubspaceOptions()
    _require_rereadable(statistics)
    for _ in range(options.iteration_count):
        accumulator = _e_step(subspace, statistics, world)
        objective = accumulator.objective
        if prior:
            accumulator.add_prior(*prior)
        subspace = accumulator.maximize(options, world)
        del accumulator
        if observe:
            observe(objective)
    return subspace


@fitting
def rescale_subspace(
    subspace: Subspace, statistics: Batches, prior_utterances: float, world: World = ALONE
) -> Subspace:
    """The minimum-divergence step alone. The i-vectors keep their axes, and get the prior that `statistics` show."""
    root = _e_step(subspace, statistics, world).minimum_divergence(prior_utterances)
    return subspace.replace(matrix=shrinking(_times)(subspace.matrix, root), readout=subspace.read_out(root.T))


def _e_step(subspace: Subspace, statistics: Batches, world: World) -> SubspaceAccumulator:
    """The sums of all processes."""
    if subspace.rounding != "float32":
        world.add(axes := shrinking(subspace.principal_axes)() * world.leads)  # other hardware finds other eigenvectors
        (accumulator := _accumulate(subspace, statistics, axes)).reduce(world)
        total = accumulator.moments[-1:]  # nearly singular if there are a few long recordings and a high rank
        if total.solve(axes[:1]).tolerates_rounding(total.diagonal()):
            return accumulator
        del accumulator, total
    (accumulator := _accumulate(subspace, statistics, None)).reduce(world)
    return accumulator


@shrinking
def _accumulate(subspace: Subspace, statistics: Batches, axes: Tensor | None) -> SubspaceAccumulator:
    accumulator = SubspaceAccumulator(subspace, axes)
    for batch in merged(statistics, subspace.batch_size):
        accumulator.add(batch)
    return accumulator


def _require_rereadable(statistics: Batches) -> None:
    if isinstance(statistics, Iterator):
        raise InputError("training reads the statistics several times: pass a list or a loader, not a generator")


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
    _require_rereadable(statistics)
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
    basis = as_factor(_orthonormal(directions.contiguous() * scale).mul_(scale), rounding := start.rounding)
    image, energy = like.new_zeros(start.rank, *start.variances.shape), like.new_zeros(start.rank, start.rank)
    shares = like.new_zeros(len(like))  # Σ_u N_uc² / (N_uc + r)
    buffer = basis.new_empty(0)  # for all batches
    for batch in merged(statistics, start.batch_size):
        counts = batch.counts.to(like)
        weights = (counts + _RELEVANCE).rsqrt().to(basis)[..., None]
        buffer = buffer if len(buffer) >= len(batch) else basis.new_empty(batch.first.shape)
        first = buffer[: len(batch)].copy_(weights).mul_(batch.first.to(basis))  # faster than broadcasting
        latent = project(first, None, basis, rounding)
        add_outer(image, first, latent, rounding)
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
