"""Adapting T: the three ways of Li, Zhang, He and Liu (2014), and a MAP update. The UBM stays as it is."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from ivector_torch.adaptation.options import AdaptOptions
from ivector_torch.core.errors import InputError
from ivector_torch.distributed import ALONE, World
from ivector_torch.gmm import Aligner
from ivector_torch.tv import Subspace, SubspaceOptions, refine_subspace, train_subspace
from ivector_torch.tv.em import Batches

_ASSUMED_FRAMES = 10_000.0  # per Gaussian, behind a subspace that does not know, such as an imported one


def concatenate_subspaces(source: Subspace, new: Subspace, variances: Literal["new", "source"] = "new") -> Subspace:
    """[T_o ‖ T_n] as one subspace, with one joint posterior."""
    if source.variances.shape != new.variances.shape or source.ubm != new.ubm:
        raise InputError("subspaces of different UBMs cannot be concatenated")
    chosen = new if variances == "new" else source
    matrix = torch.cat([source.matrix, new.matrix], 2)
    return source.replace(matrix=matrix, variances=chosen.variances.clone())


@dataclass(frozen=True)
class SubspaceAdaptation:
    """`start`, then `step` once per iteration, then `finish`: a caller can keep a checkpoint between steps."""

    source: Subspace
    ubm: Aligner
    statistics: Batches
    options: AdaptOptions
    training: SubspaceOptions
    seed: int = 0
    world: World = ALONE

    def start(self) -> Subspace:
        if self.options.method != "concat":
            return self.source
        fresh = dataclasses.replace(self.training, iterations=0, rank=self.options.rank or self.source.rank)
        return train_subspace(self.ubm, self.statistics, fresh, self.seed + 1, self.world).replace(ubm=self.source.ubm)

    def step(self, subspace: Subspace, observe: Callable[[float], None] | None = None) -> Subspace:
        once, prior = dataclasses.replace(self.training, iterations=1), None
        if self.options.method == "map":
            counts = self.source.counts
            counts = torch.full_like(subspace.variances[:, 0], _ASSUMED_FRAMES) if counts is None else counts
            # Without minimum divergence the coordinates stay those that the source's back end reads.
            once, prior = (
                dataclasses.replace(once, minimum_divergence=False),
                (self.source, self.options.source_weight * counts),
            )
        return refine_subspace(subspace, self.statistics, once, self.world, observe, prior)

    def finish(self, subspace: Subspace) -> Subspace:
        if self.options.method in ("concat", "combined"):
            return concatenate_subspaces(self.source, subspace, self.options.variances)
        return subspace


def adapt_subspace(
    source: Subspace,
    ubm: Aligner,
    statistics: Batches,
    options: AdaptOptions,
    training: SubspaceOptions | None = None,
    seed: int = 0,
    world: World = ALONE,
    observe: Callable[[float], None] | None = None,
) -> Subspace:
    """A subspace for the domain of `statistics`. `source` stays as it is; `training` sets how EM runs."""
    if options.method == "none":
        return source
    adaptation = SubspaceAdaptation(source, ubm, statistics, options, training or SubspaceOptions(), seed, world)
    subspace = adaptation.start()
    for _ in range(options.iterations):
        subspace = adaptation.step(subspace, observe)
    return adaptation.finish(subspace)
