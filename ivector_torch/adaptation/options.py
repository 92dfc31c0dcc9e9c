from typing import Annotated, Literal

from pydantic import Field

from ivector_torch.core.options import Count, NonNegative, option_set

Share = Annotated[float, Field(ge=0, le=1)]
_SWITCHES = ("channel", "center", "whiten", "coral", "kaldi", "coral_plus", "cluster", "auto")


@option_set
class AdaptOptions:
    """Any of the stages can be combined. They run in the order in which they stand here."""

    channel: bool = False  # simulate the new domain's channel on the source, and train on that
    # of adapting T: none, iterative, concat, combined or map
    method: Literal["none", "iterative", "concat", "combined", "map"] = "none"
    iterations: Count = 6  # of EM on the new audio
    rank: Count | None = None  # of concat's new half; None: the source's rank
    variances: Literal["new", "source"] = "new"  # which half gives a concatenated model its Σ
    source_weight: NonNegative = 1.0  # map: of the source's frames, beside the new domain's
    coral: bool = False  # give the source's embeddings the new domain's covariance, then train the back end
    center: bool = False  # take the back end's mean from the new domain
    whiten: bool = False  # take its mean and covariance from the new domain
    kaldi: bool = False  # widen PLDA by the new domain's excess covariance, as Kaldi does
    coral_plus: bool = False  # recolour PLDA's covariances, and keep half of each increase
    cluster: bool = False  # cluster the new domain, and mix the clusters' covariances into PLDA
    cluster_weight: Share = 0.3  # of the clusters' covariances
    auto: bool = False  # the channel and the back end, each as far as the evidence supports

    @property
    def stages(self) -> list[str]:
        return [self.method] * (self.method != "none") + [name for name in _SWITCHES if getattr(self, name)]

    @property
    def needs_source(self) -> bool:
        """Whether the back end must be trained again."""
        return self.channel or self.coral or self.is_published

    @property
    def is_published(self) -> bool:
        """Whether T is adapted in one of Li et al.'s three ways."""
        return self.method not in ("none", "map")

    @property
    def needs_plda(self) -> bool:
        return self.kaldi or self.coral_plus or self.cluster

    @property
    def changes_scorers(self) -> bool:
        """Whether one of the single stages changes a back end after it is trained."""
        return self.center or self.whiten or self.needs_plda

    def adapted_rank(self, rank: int) -> int:
        return rank + {"concat": self.rank or rank, "combined": rank}.get(self.method, 0)
