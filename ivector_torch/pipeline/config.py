"""The keys of each command, with their defaults."""

from dataclasses import field
from typing import Annotated

from pydantic import Field

from ivector_torch.adaptation import AdaptOptions
from ivector_torch.backend import BackendOptions, NormOptions
from ivector_torch.baselines import SystemOptions
from ivector_torch.evaluation.summary import MetricOptions
from ivector_torch.frontend import FrontendOptions
from ivector_torch.gmm import UBMOptions
from ivector_torch.options import Natural, Positive, option_set
from ivector_torch.tv import SubspaceOptions


@option_set
class EvalData:
    eval: str | None = None
    trials: str | None = None  # None: EVAL/trials, or else all pairs
    channel: Natural | None = None  # of recordings with several, from 0


@option_set
class TrainData(EvalData):
    train: str | None = None
    adapt: str | None = None


@option_set
class RunConfig:
    out: str | None = None  # None: runs/DATE_TIME
    model: str | None = None
    cache: str | None = None  # a folder to share between runs
    device: str = "auto"
    memory: Positive | None = None  # GB of working memory per process; None: most of the device's


@option_set
class ExtractConfig(RunConfig):
    data: EvalData = field(default_factory=EvalData)
    skip_unusable: bool = False  # list recordings without speech in skipped.txt instead of stopping


@option_set
class ScoreConfig(RunConfig):
    data: EvalData = field(default_factory=EvalData)
    metrics: MetricOptions = field(default_factory=MetricOptions)


@option_set
class Recipe:
    """Everything that decides the model, besides the data."""

    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0
    gender_dependent: bool = False
    system: SystemOptions = field(default_factory=SystemOptions)
    frontend: FrontendOptions = field(default_factory=FrontendOptions)
    ubm: UBMOptions = field(default_factory=UBMOptions)
    tv: SubspaceOptions = field(default_factory=SubspaceOptions)
    adapt: AdaptOptions = field(default_factory=AdaptOptions)
    backend: BackendOptions = field(default_factory=BackendOptions)
    norm: NormOptions = field(default_factory=NormOptions)


@option_set
class TrainConfig(Recipe, RunConfig):
    data: TrainData = field(default_factory=TrainData)
    metrics: MetricOptions = field(default_factory=MetricOptions)
    overwrite: bool = False  # replace a different model in `out`
