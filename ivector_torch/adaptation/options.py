from typing import Annotated, Literal

from pydantic import Field

from ivector_torch.options import Count, NonNegative, option_set

Share = Annotated[float, Field(ge=0, le=1)]
_SWITCHES = ("channel", "center", "whiten", "coral", "kaldi", "coral_plus", "cluster", "auto")


@option_set
class AdaptOptions:
    """Any of the stages can be combined. They run in the order in which they stand here."""

    channel: bool = False  # simulate the new domain's channel on the source, and train on that
    method: Literal["none", "iterative", "concat", "combined", "map"] = "none"  # of adapting T
    iterations: Count = 6
    rank: Count | None = None  # of concat's new half; None: the source's rank
    variances: Literal["new", "source"] = "new"  # which half gives a concatenated model its Σ
    source_weight: NonNegative = 1.0  # map: of the source's frames, beside the new domain's
    coral: bool = False
    center: bool = False
    whiten: bool = False
    kaldi: bool = False
    coral_plus: bool = False
    cluster: bool = False
    cluster_weight: Share = 0.3  # of the clusters' covariances
    auto: bool = False  # the channel and the back end, each as far as the evidence supports

    @property
    def stages(self) -> list[str]:
        return [self.method] * (self.method != "none") + [name for name in _SWITCHES if getattr(self, name)]

    @property
    def needs_source(self) -> bool:
        """Whether the back end must be trained again."""
        return self.channel or self.coral or self.method not in ("none", "map")

    @property
    def needs_plda(self) -> bool:
        return self.kaldi or self.coral_plus or self.cluster

    def adapted_rank(self, rank: int) -> int:
        return rank + {"concat": self.rank or rank, "combined": rank}.get(self.method, 0)
