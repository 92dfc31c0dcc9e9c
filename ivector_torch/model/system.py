"""The public class: a whole system that is trained, adapted, calibrated, stored and used from Python.

Its methods hand their work to the layers above, which they import only when they are called. So loading a model and
scoring with it start quickly.
"""

import copy
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import torch
from torch import Tensor, nn

from ivector_torch.backend import Scorer
from ivector_torch.backend.ceiling import Ceiling
from ivector_torch.backend.scorer import Pairs
from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.core.linalg import entry_points
from ivector_torch.core.memory import choose_device
from ivector_torch.core.model import Model, digest, joint_fingerprint, require, setting
from ivector_torch.core.trials import Turn
from ivector_torch.frontend import BaseFrontend, SpeechDetector
from ivector_torch.gmm import Aligner
from ivector_torch.model import extraction, scoring
from ivector_torch.model.analyzer import Batch
from ivector_torch.model.domain import Domain
from ivector_torch.model.embedders import Embedder, Embeddings, StatisticsExtractor, only_ivectors
from ivector_torch.model.extraction import analyzer_of, as_recordings, embed_batches
from ivector_torch.model.recordings import Audio, Recordings, as_list, load, speech_channels
from ivector_torch.model.views import Combiner, GenderRouter, Subsystem, WeightedSum
from ivector_torch.tv import Subspace

if TYPE_CHECKING:
    from ivector_torch.model.speakers import Speakers
    from ivector_torch.model.stream import Stream
    from ivector_torch.training.fit import EmbedderChoice
    from ivector_torch.training.inputs import Data, SpeakerLabels
    from ivector_torch.training.trials import TrialSet

Options = Mapping[str, Any] | None
Lengths = Sequence[int] | Tensor | None


@entry_points
class IVectorSystem(Model):
    """A speaker recogniser, from audio to scores and decisions. Get one from `load` or `fit`.

    A recording is a path, a `Clip`, a file's bytes, a file object, or samples with `sample_rate=`. Several are a list.
    `channel` chooses one of several channels, from 0. A system that was trained on embeddings takes those instead.

    `fit`, `refit`, `adapt` and `calibrate` each return a new system, with frozen weights of its own. Their data is
    anything that the key `data.train` takes, or a list of recordings with `speakers` beside it. `options` holds the
    commands' keys and groups, such as `{"recipe": "fast", "tv.rank": 50}`. `info` says how a system was made.
    """

    subsystems: Sequence[Subsystem]  # the views
    combiner: Combiner = setting(default=None)  # by default the views' scores add
    detector: SpeechDetector | None = None
    calibrated_for: str = digest("calibration_digest", default="")  # the `fingerprint` that gave log-likelihood ratios
    info: dict[str, Any] = setting(default=None)
    least_known_band: float | None = None  # in hertz: audio this narrow gets no confident answer. None: not recorded
    pools_enrolments: bool = False  # several enrolments are scored one by one, and not by each scorer's own rule
    ceiling: Ceiling | None = None  # the guard, which limits calibrated scores after all else
    domain: Domain | None = None  # where an adapted system answers, and what answers outside it

    def __post_init__(self) -> None:
        require(len(self.subsystems), "a system needs at least one subsystem")
        self.combiner = (self.combiner or WeightedSum.of([1.0] * len(self.subsystems))).to(self.device)
        read = self.combiner.score_count, self.combiner.count
        given = sum(len(view.scorers) for view in self.subsystems), len(self.subsystems)
        require(read == given, "the combiner reads {} scores of {} subsystems, and not {} of {}".format(*read, *given))
        self.info = dict(self.info or {})
        self.eval()  # a user's module may have dropout

    # Storing

    @staticmethod
    def load(
        folder: str | os.PathLike[str] | None = None,
        device: torch.device | str = "cpu",
        *,
        frontend: nn.Module | None = None,
        embedder: "EmbedderChoice" = None,
    ) -> "IVectorSystem":
        """Open a stored model. Without a folder, or with the text `bundled`, it is the one that comes with the package.

        A model that was fitted with modules of your own needs them again. Copies of them get the stored weights.
        """
        from ivector_torch.store import models

        given = [frontend, *(embedder if isinstance(embedder, list | tuple) else [embedder])]
        modules = [module for module in given if isinstance(module, nn.Module)]
        return models.load_model(models.model_folder(folder), modules).to(choose_device(device))

    @staticmethod
    def from_onnx(
        path: str | os.PathLike[str],
        device: torch.device | str = "cpu",
        *,
        beside: "IVectorSystem | None" = None,
        family: str | None = None,
        sample_rate: int | None = None,
    ) -> "IVectorSystem":
        """Import a pretrained speaker network, alone or as one more view `beside` those of another system.

        `family` (`wespeaker` or `3d-speaker`) and `sample_rate` give what the file does not say. The result ranks by
        the network's cosine until it is adapted or calibrated.
        """
        from ivector_torch.model.network import import_onnx

        return import_onnx(Path(path).expanduser(), beside and copy.deepcopy(beside), family, sample_rate).to(device)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Store the model in a folder, whole or not at all. Replacing another one takes `overwrite=True`."""
        from ivector_torch.store import models

        if not overwrite and (Path(folder) / models.DESCRIPTION).exists():
            raise InputError(f"{folder}: already holds a model; pass overwrite=True to replace it")
        models.write_model(Path(folder), *models.take_apart(IVectorSystem(**self._arguments())), self.info)

    # Training

    @staticmethod
    def fit(
        data: "Data",
        speakers: "SpeakerLabels" = None,
        sample_rate: int | None = None,
        options: Options = None,
        *,
        frontend: nn.Module | None = None,
        embedder: "EmbedderChoice" = None,
        verbose: bool = False,
    ) -> "IVectorSystem":
        """Train a system on labelled speech.

        `frontend` is a module of your own that turns `[1, samples]` into frames, and `embedder` one that gives a
        vector. `embedder=["ivector", module]` fuses that with the i-vectors.
        """
        from ivector_torch.training import fit, inputs, recipe

        with inputs.open_call(data, options, sample_rate, verbose, None) as call:
            chosen = inputs.without_adaptation(recipe.recipe_of(call.keys))
            source = call.dataset("data.train", data, speakers, genders=chosen.gender_dependent)
            return fit.fit(source, fit.plan(source, chosen, frontend, embedder))

    def refit(
        self,
        data: "Data",
        speakers: "SpeakerLabels" = None,
        sample_rate: int | None = None,
        options: Options = None,
        *,
        verbose: bool = False,
    ) -> "IVectorSystem":
        """Keep the embedders, and train the back ends, cohorts and calibration again, as after fine-tuning."""
        from ivector_torch.training import fit, inputs, recipe

        with inputs.open_call(data, options, sample_rate, verbose, self.device) as call:
            chosen = inputs.without_adaptation(recipe.inherited_recipe(self.info, call.keys))
            source = call.dataset("data.train", data, speakers, genders=self.gender_dependent)
            return fit.refit(self._frozen_copy(call.run.device), source, chosen)

    def adapt(
        self,
        new: "Data",
        method: str | Sequence[str] | None = "auto",
        source: "Data | tuple[Data, SpeakerLabels] | None" = None,
        sample_rate: int | None = None,
        options: Options = None,
        *,
        verbose: bool = False,
    ) -> "IVectorSystem":
        """Adapt to the domain of the unlabelled audio `new`.

        `method` is what `+adapt=` takes. Some methods need the labelled `source` again: a corpus, or a pair of
        recordings and their speakers. The result's `info["notes"]` says what was done.
        """
        from ivector_torch.training import adapt, inputs, recipe

        with inputs.open_call(new, {"adapt": method, **(options or {})}, sample_rate, verbose, self.device) as call:
            chosen, labelled = recipe.inherited_recipe(self.info, call.keys), None
            if source is not None:
                labelled = call.dataset("data.train", *inputs.with_speakers(source), genders=self.gender_dependent)
            unlabelled = call.dataset("data.adapt", new, labels=False)
            return adapt.adapt(self._frozen_copy(call.run.device), unlabelled, labelled, chosen)

    def calibrate(
        self,
        data: "Data | TrialSet",
        speakers: "SpeakerLabels" = None,
        sample_rate: int | None = None,
        options: Options = None,
        *,
        prior: float = 0.1,
        verbose: bool = False,
    ) -> "IVectorSystem":
        """Make the scores log-likelihood ratios in the domain of labelled `data`, at their best near `prior`."""
        from ivector_torch.training import inputs, trials

        with inputs.open_call(data, options, sample_rate, verbose, self.device) as call:
            prior = call.keys.pop("prior", prior)
            if call.keys:
                raise InputError(f"{next(iter(call.keys))}: calibrating has no such key")
            tests = call.trials(data, speakers, self.gender_dependent)
            return trials.calibrate(self._frozen_copy(call.run.device), tests, prior)

    # Vectors

    def embed(
        self,
        audio: Recordings,
        sample_rate: int | None = None,
        channel: int | None = None,
        lengths: Lengths = None,
        unusable: Literal["raise", "zero"] = "raise",
    ) -> Tensor:
        """One vector per recording, [N, R], on the system's device. A single recording gives [1, R].

        One tensor is [batch, samples], of which `lengths` are real; with `channel`, it is [channels, samples].
        A recording without speech is an error. With `unusable="zero"` it gets zeros, which score as no evidence.
        Calling the system does the same.
        """
        require(unusable in ("raise", "zero"), f'unusable={unusable!r}: choose "raise" or "zero"')
        analyzer = analyzer_of(self, measures_band=False)
        batches = analyzer.batches(as_list(audio, channel is not None, lengths), sample_rate, channel)
        batches = batches if unusable == "zero" else map(Batch.require_usable, batches)
        return torch.cat(embed_batches(batches, extraction.vector_embedders(self), with_zeros=True).items, 1)

    forward = embed

    def embeddings(self, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> Embeddings:
        """What `enroll` and `score` read: the vectors, with each recording's seconds of speech and its band.

        It also takes vectors from `embed`, which lack those two.
        """
        return extraction.embed_recordings(self, as_recordings(self, audio, True), sample_rate, channel)

    def posterior(
        self, audio: Recordings, sample_rate: int | None = None, channel: int | None = None, lengths: Lengths = None
    ) -> tuple[Tensor, Tensor]:
        """The i-vectors [N, R] that `embed` gives, and their covariances [N, R, R], with a block for each view."""
        extractors = only_ivectors(self.embedders, "only i-vectors have a posterior")
        counters = [StatisticsExtractor(view.frontend, view.ubm) for view in extractors]
        batches = analyzer_of(self).batches(as_list(audio, channel is not None, lengths), sample_rate, channel)
        views = list(zip(extractors, embed_batches(map(Batch.require_usable, batches), counters).items, strict=True))
        means = torch.cat([view.subspace(statistics) for view, statistics in views], 1)
        covariances, end = means.new_zeros(*means.shape, means.shape[1]), 0
        for view, statistics in views:
            start, end = end, end + view.dimension
            covariances[:, start:end, start:end] = view.subspace.covariances(statistics)
        return means, covariances

    def windows(
        self,
        audio: Audio,
        window: float = 1.5,
        hop: float = 0.25,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The middles [N] in seconds and the vectors [N, R] of one recording's windows, where they hold speech."""
        from ivector_torch.model.windows import windows

        if isinstance(loaded := load(_only_recording(audio), "audio", sample_rate, channel), UnusableAudio):
            raise loaded
        analyzer_of(self).warn_if_narrow({loaded.name: loaded.rate})
        return windows(self, loaded, window, hop)

    def stream(self, sample_rate: int = 16000, half_life: float | None = None) -> "Stream":
        """The i-vector of audio arriving in chunks. Speech counts half after `half_life` seconds of later speech."""
        from ivector_torch.model.stream import Stream

        stream = Stream(self, sample_rate, half_life)
        analyzer_of(self).warn_if_narrow({"the stream": stream.sample_rate})
        return stream

    # Scores and decisions

    @torch.no_grad()
    def verify(
        self, enroll: Recordings, test: Audio, sample_rate: int | None = None, channel: int | None = None
    ) -> float:
        """The score of `test` against the speaker of `enroll`, which may be a list. Higher means more alike.

        If the system is `calibrated`, this is a natural log-likelihood ratio. Either side may be vectors from `embed`.
        """
        enrolled = as_recordings(self, enroll, rows_are_channels=True)
        if not enrolled:
            raise InputError("verify needs at least one enrolment recording")
        embeddings = self._embed_single_speakers([*enrolled, test], sample_rate, channel)
        return scoring.score_one(self, embeddings[:-1], embeddings[-1:])

    def decide(
        self,
        enroll: Recordings,
        test: Audio,
        prior: float = 0.5,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> bool:
        """Whether the speaker is more likely the same than not, given the `prior` probability that it is."""
        return self.threshold(prior) <= self.verify(enroll, test, sample_rate, channel)

    def threshold(self, prior: float) -> float:
        """The score from which the same speaker is the likelier answer, given its `prior` probability."""
        if not 0 < prior < 1:
            raise InputError(f"prior={prior}: must lie between 0 and 1")
        if not self.calibrated:
            raise InputError("this model's scores are not calibrated, so it cannot decide: calibrate it first")
        return math.log((1 - prior) / prior)

    def compare(
        self,
        enrolments: Recordings | Sequence[Recordings],
        tests: Recordings,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> Tensor:
        """The scores of every enrolment against every test, [E, T]. Either side may be vectors from `embed`.

        An enrolment that is itself a list is one speaker's model of several recordings.
        """
        listed = as_recordings(self, enrolments, channel is not None)  # type: ignore[arg-type]
        speakers = [entry if isinstance(entry, list) else [entry] for entry in listed]
        probes = as_recordings(self, tests, channel is not None)
        if not (speakers and all(speakers) and probes):
            raise InputError("comparing needs at least one recording for each enrolment, and at least one test")
        groups = torch.repeat_interleave(torch.tensor([len(recordings) for recordings in speakers]))
        enrolled = self.embeddings(list(itertools.chain(*speakers)), sample_rate, channel)
        return self.score(self.enroll(enrolled, groups), self.embeddings(probes, sample_rate, channel))

    def enroll(self, embeddings: Embeddings, groups: Tensor | None = None) -> scoring.SpeakerModels:
        """Speakers' models for `score`. `groups` [N] gives each recording's speaker, from 0; by default each is one."""
        return (self.domain.enroll if self.domain else scoring.enroll_speakers)(self, embeddings, groups)

    def score(self, models: scoring.SpeakerModels, tests: Embeddings, pairs: Pairs = None) -> Tensor:
        """The scores [models, tests], or those of some `pairs`: a tensor of models' positions, and one of tests'."""
        return (self.domain.score if self.domain else scoring.score_trials)(self, models, tests, pairs)

    @torch.no_grad()
    def cluster(
        self,
        audio: Recordings,
        num_speakers: int | None = None,
        sample_rate: int | None = None,
        channel: int | None = None,
        self_adapt: bool = True,
    ) -> Tensor:
        """Group recordings, or vectors from `embed`, by speaker. Each gets its speaker's number [N], from 0.

        With `self_adapt`, a copy of the system first adapts to them, where enough people recur.
        """
        from ivector_torch.training.archives import cluster_archive, require_clusterable

        require_clusterable(len(listed := as_recordings(self, audio, channel is not None)), num_speakers)
        return cluster_archive(self, self.embeddings(listed, sample_rate, channel), num_speakers, self_adapt)[0]

    def diarize(
        self,
        audio: Audio,
        speakers: "Speakers | str | os.PathLike[str] | None" = None,
        num_speakers: int | None = None,
        sample_rate: int | None = None,
        channel: int | None = None,
        min_speakers: int | None = None,
        max_speakers: int | None = None,
        unknown_prior: float = 0.5,
    ) -> list[Turn]:
        """Who spoke when: (start, end, speaker) in seconds, on one timeline for all the channels with their own speech.

        The voices in `speakers`, or its file, get their names as by `Speakers.identify` with this `unknown_prior`.
        """
        from ivector_torch.diarization.turns import Diarizer
        from ivector_torch.model.speakers import Speakers

        if isinstance(speakers, str | os.PathLike):
            speakers = Speakers.load(speakers, self)
        diarizer = Diarizer(self, speakers, num_speakers, min_speakers, max_speakers, unknown_prior)
        channels = speech_channels(_only_recording(audio), "audio", sample_rate, channel)
        analyzer_of(self).warn_if_narrow({channels[0].name: channels[0].rate})
        return diarizer(channels)

    # Parts and properties

    @property
    def calibrated(self) -> bool:
        """Whether the scores are natural log-likelihood ratios. That ends as soon as any weight changes."""
        return bool(self.calibrated_for) and self.calibrated_for == self.fingerprint()

    @property
    def sample_rate(self) -> int:
        """The rate in hertz at which the system listens. Audio at another rate is resampled."""
        return self.embedders[0].sample_rate

    @property
    def device(self) -> torch.device:
        """Where the weights are, and so the results."""
        return self.get_buffer("calibration_digest").device

    @property
    def gender_dependent(self) -> bool:
        """Whether it holds one system for each gender."""
        return any(isinstance(part, GenderRouter) for part in self.combiner.modules())

    @property
    def embedders(self) -> list[Embedder]:
        """Each view's module from audio to a vector. `embed` gives their vectors side by side."""
        return [view.embedder for view in self.subsystems]

    @property
    def frontend(self) -> BaseFrontend:
        """The first view's front end, from waveforms to frames."""
        return self.embedders[0].frontends[0]

    @property
    def ubm(self) -> Aligner:
        """The first view's universal background model."""
        return cast(Aligner, self.embedders[0].get_submodule("ubm"))

    @property
    def subspace(self) -> Subspace | None:
        """The first view's total-variability model, whose `matrix` is T. None if it gives no i-vectors."""
        extractor = self.embedders[0].extractor
        return None if extractor is None else extractor.subspace

    @property
    def scorer(self) -> Scorer:
        """The first view's back end."""
        return self.subsystems[0].scorer

    def fingerprint(self) -> str:
        """A digest of all the weights, which is the same on every device."""
        parts = (cast(Model, part) for view in self.subsystems for part in view.children())
        digests = (part.fingerprint() for part in itertools.chain(parts, [self.combiner]))
        return self._derived("fingerprint", lambda: joint_fingerprint(digests))

    def _embed_single_speakers(
        self, audio: Sequence[Audio], sample_rate: int | None, channel: int | None
    ) -> Embeddings:
        from ivector_torch.diarization.several import embed_single_speakers

        return embed_single_speakers(self, audio, sample_rate, channel)

    def _frozen_copy(self, device: torch.device) -> Self:
        return copy.deepcopy(self).to(device).requires_grad_(False).eval()

    def _check_stored(self) -> None:
        require(self.domain is None or self.domain.fits(self.subsystems), "its domain is of other views")
        sizes = [embedder.dimension for embedder in self.embedders]
        require(self.ceiling is None or self.ceiling.space.fits(sizes), "the ceiling is of other embedders")
        require(self.combiner.fits(sizes), "the fusion is of other embedders")
        require(len({embedder.reads_audio for embedder in self.embedders}) == 1, "only some parts read audio")
        for key, kind in {"notes": list, "subspace_data": list, "data": dict, "recipe": dict}.items():
            require(isinstance(self.info.get(key, kind()), kind), f"info.{key} is not a {kind.__name__}")
        require(all(isinstance(entry, dict) for entry in self.info.get("data", {}).values()), "info.data is not data")


def _only_recording(audio: Audio) -> Audio:
    if len(listed := as_list(audio, rows_are_channels=True)) != 1:
        raise InputError(f"expected one recording, and these are {len(listed)}")
    return listed[0]
