"""The keys `adapt.*`, and adapting T: the three ways of Li, Zhang, He and Liu (2014), and a MAP update.

An hour or two of audio cannot determine a whole T, so the three ways are damped unless `SubspaceOptions.damping` is 0.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeVar, get_args

import torch
from pydantic import Field
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import fitting
from ivector_torch.core.options import CONF, Count, NonNegative, option_set
from ivector_torch.distributed import ALONE, World
from ivector_torch.gmm import Aligner
from ivector_torch.tv import Subspace, SubspaceOptions, refine_subspace, train_subspace
from ivector_torch.tv.em import Batches, rescale_subspace

T = TypeVar("T")
Method = Literal["none", "iterative", "concat", "combined", "map"]

# Every other file in conf/adapt names a stage and switches it on, so a new stage needs no line here.
_SWITCHES = sorted({path.stem for path in (CONF / "adapt").glob("*.yaml")} - set(get_args(Method)))
_ASSUMED_FRAMES = 10_000.0  # per Gaussian, behind a subspace that does not know, such as an imported one
_LARGEST_NEW_SCALE = 0.5  # of a damped concat's new half, which has learnt nothing from the source


def _with_switches(cls: type[T]) -> type[T]:
    for name in _SWITCHES:
        cls.__annotations__[name] = bool
        setattr(cls, name, field(default=False, metadata={"help": f"run the stage that +adapt={name} is named for"}))
    return cls


@option_set
@_with_switches
class AdaptOptions:
    """Beside these keys, each stage other than those of T has a switch of its own name, such as `center`."""

    method: Method = "none"  # of adapting T: none, iterative, concat, combined or map
    iterations: Count = 6  # of EM on the new audio
    rank: Count | None = None  # of concat's new half; None: the source's rank
    variances: Literal["new", "source"] = "new"  # which half gives a concatenated model its Σ
    source_weight: NonNegative = 1.0  # map: of the source's frames, beside the new domain's
    cluster_weight: Annotated[float, Field(ge=0, le=1)] = 0.3  # cluster: of the clusters' covariances

    @property
    def stages(self) -> list[str]:
        """The names of the chosen ones."""
        return [self.method] * (self.method != "none") + [name for name in _SWITCHES if getattr(self, name)]

    def adapted_rank(self, rank: int) -> int:
        return rank + {"concat": self.rank or rank, "combined": rank}.get(self.method, 0)


def concatenate_subspaces(source: Subspace, new: Subspace, variances: Literal["new", "source"] = "new") -> Subspace:
    """[T_o ‖ T_n] as one subspace, with one joint posterior."""
    if source.variances.shape != new.variances.shape or source.ubm != new.ubm:
        raise InputError("subspaces of different UBMs cannot be concatenated")
    chosen = new if variances == "new" else source
    matrix = torch.cat([source.matrix, new.matrix], 2)
    return source.replace(matrix=matrix, variances=chosen.variances.clone())


@fitting
def strongest_directions(subspace: Subspace, count: int) -> Tensor:
    """The orthonormal directions of w [R, count] that move the Gaussians' means furthest.

    The halves of a concatenated T overlap. What tells them apart is mostly noise, which whitening would magnify.
    """
    gram = subspace.precisions(_frames_behind(subspace)[None]).dense()[0].double()
    directions = torch.linalg.eigh(gram).eigenvectors[:, -count:].flip(1)
    return directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()  # alike on every device


def _frames_behind(subspace: Subspace) -> Tensor:
    """[C]: the frames that it was trained on."""
    return torch.full_like(subspace.variances[:, 0], _ASSUMED_FRAMES) if subspace.counts is None else subspace.counts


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
        once, frames = dataclasses.replace(self.training, iterations=1), self._prior_frames()
        if self.options.method == "concat" or frames is None:
            return refine_subspace(subspace, self.statistics, once, self.world, observe)
        # Without minimum divergence the coordinates stay those of the prior, and of the source's back end.
        once = dataclasses.replace(once, minimum_divergence=False)
        return refine_subspace(subspace, self.statistics, once, self.world, observe, (self.source, frames))

    def finish(self, subspace: Subspace) -> Subspace:
        method, frames = self.options.method, self._prior_frames()
        if method == "concat" and frames is not None:
            subspace = self._weakened(subspace, frames)
        elif method != "map" and frames is not None and self.training.minimum_divergence:
            subspace = rescale_subspace(subspace, self.statistics, subspace.rank, self.world)
        if method in ("concat", "combined"):
            return concatenate_subspaces(self.source, subspace, self.options.variances)
        return subspace

    def _prior_frames(self) -> Tensor | None:
        """[C]: how many frames the source's T weighs as. A Gaussian's block of T needs more the higher its rank is."""
        if self.options.method == "map":
            return self.options.source_weight * _frames_behind(self.source)
        frames = self.training.damping * self.source.rank
        return torch.full_like(self.source.variances[:, 0], frames) if frames else None

    def _weakened(self, new: Subspace, prior_frames: Tensor) -> Subspace:
        """A T from scratch has no prior to lean on. So it and its Σ count by the new domain's share of the frames."""
        frames = _frames_behind(new).sum()
        share = frames / (frames + prior_frames.sum())
        variances = torch.lerp(self.source.variances, new.variances, share)
        return new.replace(matrix=_LARGEST_NEW_SCALE * share * new.matrix, variances=variances)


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
