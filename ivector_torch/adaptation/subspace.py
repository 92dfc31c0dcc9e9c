"""The keys `adapt.*`, and adapting T: the three ways of Li, Zhang, He and Liu (2014), and a MAP update.

An hour or two of audio cannot determine a whole T, so the three ways are damped unless `SubspaceOptions.damping` is 0.
The UBM stays as it is. Numbers in brackets are equations of docs/method.md.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeVar, get_args

import torch
from pydantic import Field
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.options import CONF, Count, NonNegative, option_set
from ivector_torch.distributed import ALONE, World
from ivector_torch.gmm import Aligner
from ivector_torch.tv import Subspace, SubspaceOptions, refine_subspace, train_subspace
from ivector_torch.tv.em import Batches, rescale_subspace

T = TypeVar("T")
Method = Literal["none", "iterative", "concat", "combined", "map"]
Step = Callable[[Subspace, Callable[[float], None] | None], Subspace]  # one EM iteration, which reports its objective
Iterate = Callable[[str, Callable[[], Subspace], Step], Subspace]  # runs the EM of that name, from a start

# Every other file in conf/adapt names a stage and switches it on, so a new stage needs no line here.
_SWITCHES = sorted({path.stem for path in (CONF / "adapt").glob("*.yaml")} - set(get_args(Method)))
_ASSUMED_FRAMES = 10_000.0  # per Gaussian, behind a subspace that does not know, such as an imported one
# These were chosen on the development trials.
_FRAMES_PER_PRIOR_UTTERANCE = 100.0  # for so many frames per Gaussian behind T, N(0, I) weighs as one utterance
_UTTERANCES_PER_DIMENSION = 25  # of a new half
_ENOUGH_UTTERANCES = 500  # from so many on, the new audio counts in full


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
    # concat and combined: separate, a posterior and a back end for each half, or joint, one for both.
    # None: separate, unless the model's recipe says joint
    posterior: Literal["separate", "joint"] | None = None
    # of the new half. None: the source's rank if joint or undamped; else at most half of it, by the amount of audio
    rank: Count | None = None
    variances: Literal["new", "source"] = "new"  # joint: which half gives the whole its Σ
    source_weight: NonNegative = 1.0  # map: of the source's frames, beside the new domain's
    cluster_weight: Annotated[float, Field(ge=0, le=1)] = 0.3  # cluster: of the clusters' covariances

    @property
    def stages(self) -> list[str]:
        """The names of the chosen ones."""
        return [self.method] * (self.method != "none") + [name for name in _SWITCHES if getattr(self, name)]

    @property
    def has_halves(self) -> bool:
        return self.method in ("concat", "combined")

    def adapted_rank(self, rank: int) -> int:
        """The largest rank of one posterior, after adapting a T of `rank`."""
        new_rank = (self.rank or rank) * self.has_halves
        return rank + new_rank if self.posterior == "joint" else max(rank, new_rank)


@dataclass(frozen=True)
class SubspaceAdaptation:
    """The methods, for one T. The caller's `iterate` runs each EM, and so can keep checkpoints."""

    source: Subspace
    ubm: Aligner
    statistics: Batches
    options: AdaptOptions
    training: SubspaceOptions
    iterate: Iterate
    seed: int = 0
    world: World = ALONE
    utterances: int = _ENOUGH_UTTERANCES  # of the new domain, in all processes

    def subspaces(self) -> list[Subspace]:
        """The adapted T, or its two halves if they have separate posteriors."""
        if not self.options.has_halves:
            return [self._iterated()]
        if self.options.method == "concat":
            old, new = self.source, self._from_scratch()
        elif self._has_published_halves:
            old, new = self.source, self._iterated()
        else:  # a damped T still holds the source's
            old, new = self._iterated(), self._from_scratch()
        if self.options.posterior == "joint":
            return [concatenate_subspaces(old, new, self.options.variances)]
        return [old, new]

    @property
    def new_half_weight(self) -> float:
        """Of its scores, where those of the old half have 1."""
        return 1.0 if self._has_published_halves else self._evidence

    @property
    def _has_published_halves(self) -> bool:
        return self.options.posterior == "joint" or not self.training.damping

    @property
    def _evidence(self) -> float:
        """How far the new audio counts, up to 1. A few utterances say more about their voices than about the domain."""
        return min(1.0, self.utterances / _ENOUGH_UTTERANCES)

    def _iterated(self) -> Subspace:
        """EM from the source's T. With that T as a prior (11), the i-vectors keep the axes that the back ends read."""
        if self.options.method != "map" and not self.training.damping:
            return self.iterate("iterative adaptation", lambda: self.source, self._step(self.training))
        frames = self._source_frames() / self._evidence
        step = self._step(dataclasses.replace(self.training, minimum_divergence=False), (self.source, frames))
        subspace = self.iterate("damped adaptation", lambda: self.source, step)
        if not self.training.minimum_divergence:
            return subspace
        prior_utterances = float(frames.mean()) / _FRAMES_PER_PRIOR_UTTERANCE
        return rescale_subspace(subspace, self.statistics, prior_utterances, self.world)

    def _source_frames(self) -> Tensor:
        """[C]: how many frames the source's T weighs as. This is all that tells `map` from a damped `iterative`."""
        each = torch.ones_like(self.source.variances[:, 0])
        if self.options.method != "map":  # a Gaussian's block of T needs more frames the higher its rank is
            return self.training.damping * self.source.rank * each
        trained_on = _ASSUMED_FRAMES * each if self.source.counts is None else self.source.counts.to(each)
        return self.options.source_weight * trained_on

    def _from_scratch(self) -> Subspace:
        rank = self.source.rank
        if not self._has_published_halves:
            rank = min(max(1, rank // 2), max(2, self.utterances // _UTTERANCES_PER_DIMENSION))
        untrained = dataclasses.replace(self.training, iterations=0, rank=self.options.rank or rank)

        def start() -> Subspace:
            subspace = train_subspace(self.ubm, self.statistics, untrained, self.seed + 1, self.world)
            return subspace.replace(ubm=self.source.ubm)

        return self.iterate("new half", start, self._step(self.training))

    def _step(self, options: SubspaceOptions, prior: tuple[Subspace, Tensor] | None = None) -> Step:
        once = dataclasses.replace(options, iterations=1)
        return lambda subspace, observe: refine_subspace(subspace, self.statistics, once, self.world, observe, prior)


def concatenate_subspaces(source: Subspace, new: Subspace, variances: Literal["new", "source"] = "new") -> Subspace:
    """[T_o ‖ T_n] as one subspace, with one joint posterior."""
    if source.variances.shape != new.variances.shape or source.ubm != new.ubm:
        raise InputError("subspaces of different UBMs cannot be concatenated")
    matrix = torch.cat([source.matrix, new.matrix], 2)
    chosen = new if variances == "new" else source
    return source.replace(matrix=matrix, variances=chosen.variances.clone(), readout=None)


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
    """A subspace for the domain of `statistics`. `source` stays as it is; `training` sets how EM runs.

    One subspace has one posterior, so the halves of `concat` and `combined` are joint here. The statistics count in
    full, however few they are.
    """
    if options.method == "none":
        return source
    if options.has_halves and options.posterior == "separate":
        raise InputError("separate halves are two subspaces: use system.adapt, or train_subspace for the new half")

    def iterate(name: str, start: Callable[[], Subspace], step: Step) -> Subspace:
        subspace = start()
        for _ in range(options.iterations):
            subspace = step(subspace, observe)
        return subspace

    joint, training = dataclasses.replace(options, posterior="joint"), training or SubspaceOptions()
    return SubspaceAdaptation(source, ubm, statistics, joint, training, iterate, seed, world).subspaces()[0]
