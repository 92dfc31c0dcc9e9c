"""The three ways of Li, Zhang, He and Liu (2014) to adapt T. The UBM stays as it is."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import torch

from ivector_torch.distributed import ALONE, World
from ivector_torch.errors import InputError
from ivector_torch.gmm import DiagonalGMM
from ivector_torch.options import Count, option_set
from ivector_torch.tv import Subspace, SubspaceOptions, refine_subspace, train_subspace
from ivector_torch.tv.em import Batches


@option_set
class AdaptOptions:
    method: Literal["none", "iterative", "concat", "combined"] = "none"
    iterations: Count = 6
    rank: Count | None = None  # of concat's new half; None: the source's rank
    variances: Literal["new", "source"] = "new"  # which half gives a concatenated model its Σ

    def adapted_rank(self, rank: int) -> int:
        return rank + {"concat": self.rank or rank, "combined": rank}.get(self.method, 0)


def concatenate_subspaces(source: Subspace, new: Subspace, variances: Literal["new", "source"] = "new") -> Subspace:
    """[T_o ‖ T_n] as one subspace, with one joint posterior."""
    if source.variances.shape != new.variances.shape or source.ubm != new.ubm:
        raise InputError("subspaces of different UBMs cannot be concatenated")
    chosen = new if variances == "new" else source
    return source.replace(matrix=torch.cat([source.matrix, new.matrix], 2), variances=chosen.variances.clone())


def adapt_subspace(
    source: Subspace,
    ubm: DiagonalGMM,
    statistics: Batches,
    options: AdaptOptions,
    training: SubspaceOptions | None = None,
    seed: int = 0,
    world: World = ALONE,
    observe: Callable[[float], None] | None = None,
) -> Subspace:
    """A subspace for the domain of `statistics`. `source` stays as it is; `training` sets how EM runs."""
    training = dataclasses.replace(
        training or SubspaceOptions(), iterations=options.iterations, rank=options.rank or source.rank
    )
    if options.method == "none":
        return source
    if options.method == "concat":
        new = train_subspace(ubm, statistics, training, seed + 1, world, observe).replace(ubm=source.ubm)
    else:
        new = refine_subspace(source, statistics, training, world, observe)
    return new if options.method == "iterative" else concatenate_subspaces(source, new, options.variances)
