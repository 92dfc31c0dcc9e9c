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
from ivector_torch.io.corpus import ReadingOptions
from ivector_torch.options import Count, Fraction, Natural, Positive, Probability, option_set
from ivector_torch.tv import SubspaceOptions


@option_set
class EvalData(ReadingOptions):
    eval: str | None = None
    trials: str | None = None  # None: EVAL/trials, or else all pairs
    enroll: tuple[str, ...] | str = ()  # the list of each model's utterances, or several; by default EVAL/enroll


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
    overwrite: bool = False  # replace other vectors in `out`


@option_set
class ScoreConfig(RunConfig):
    data: EvalData = field(default_factory=EvalData)
    metrics: MetricOptions = field(default_factory=MetricOptions)
    overwrite: bool = False  # replace other results in `out`


@option_set
class Recipe:
    """Everything that decides the model, besides the data."""

    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0
    gender_dependent: bool = False
    fusion: bool | None = None  # five front ends; None: unless tv.rank or the front end is set, or it does not apply
    calibration_folds: Annotated[int, Field(ge=0, le=4)] = 4  # each holds out a quarter of the speakers; 0: none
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
    overwrite: bool = False  # replace another model or other results in `out`


@option_set
class CalibrateConfig(RunConfig):
    data: EvalData = field(default_factory=EvalData)
    prior: Probability = 0.1  # of a target: the operating point at which the calibration is best
    overwrite: bool = False


@option_set
class EnrollData(ReadingOptions):
    enroll: str | None = None


@option_set
class EnrollConfig(RunConfig):
    speakers: str | None = None  # the file of enrolments, which is made or extended
    data: EnrollData = field(default_factory=EnrollData)
    name: str | None = None  # the speaker of everything in data.enroll; None: its own labels
    remove: tuple[str, ...] | str = ()


@option_set
class ListeningConfig:
    model: str | None = None
    speakers: str | None = None
    test: str | None = None
    channel: Natural | None = None
    device: str = "auto"


@option_set
class VerifyConfig(ListeningConfig):
    enroll: tuple[str, ...] | str = ()  # recordings, or with `speakers` a name
    prior: Probability = 0.5  # that the speaker is the same


@option_set
class IdentifyConfig(ListeningConfig):
    top: Count = 5
    unknown_prior: Fraction = 0.5  # that the speaker is none of the enrolled


@option_set
class ImportConfig:
    kaldi: tuple[str, ...] | str = ()  # one folder, or several to search in order
    out: str | None = None
    overwrite: bool = False


@option_set
class InspectConfig:
    model: str | None = None
    data: TrainData = field(default_factory=TrainData)
