"""The keys `adapt.*`."""

from dataclasses import field
from typing import Annotated, Literal, TypeVar, get_args

from pydantic import Field

from ivector_torch.core.options import CONF, Count, NonNegative, option_set

T = TypeVar("T")
Share = Annotated[float, Field(ge=0, le=1)]
Method = Literal["none", "iterative", "concat", "combined", "map"]

# Every other file in conf/adapt names a stage and switches it on, so a new stage needs no line here.
_SWITCHES = sorted({path.stem for path in (CONF / "adapt").glob("*.yaml")} - set(get_args(Method)))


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
    cluster_weight: Share = 0.3  # cluster: of the clusters' covariances

    @property
    def stages(self) -> list[str]:
        """The names of the chosen ones."""
        return [self.method] * (self.method != "none") + [name for name in _SWITCHES if getattr(self, name)]

    def adapted_rank(self, rank: int) -> int:
        return rank + {"concat": self.rank or rank, "combined": rank}.get(self.method, 0)

    @property
    def needs_source(self) -> bool:
        return bool({"channel", "coral", "iterative", "concat", "combined"} & set(self.stages))
