"""The front door: a whole system that is trained, adapted, calibrated, stored and used from Python.

Training is imported only when it is asked for, so that loading a model and scoring with it start quickly.
"""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.core.trials import Turn
from ivector_torch.diarization.several import embed_and_check
from ivector_torch.diarization.turns import diarize, require_diarizable
from ivector_torch.model import scoring
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.recordings import Audio, LongRecording, Recording, Recordings, as_list, load
from ivector_torch.model.speakers import Speakers as EnrolledSpeakers
from ivector_torch.model.stream import Stream
from ivector_torch.model.system import Verifier
from ivector_torch.model.windows import extractors_of, windows
from ivector_torch.store import models

if TYPE_CHECKING:
    from ivector_torch.training.fit import EmbedderChoice
    from ivector_torch.training.inputs import Data, Speakers
    from ivector_torch.training.scoring import TrialSet

Options = Mapping[str, Any] | None


class IVectorSystem(Verifier):
    """`fit`, `refit`, `adapt` and `calibrate` each return a new system, with frozen weights of its own.

    Their data is anything that the key `data.train` takes, or a list of recordings with `speakers` beside it.
    `options` holds the commands' keys and groups, such as `{"recipe": "fast", "tv.rank": 50}`.
    """

    @classmethod
    def of(cls, system: Verifier) -> Self:
        return cls(**system.arguments())

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str] | None = None,
        device: torch.device | str = "cpu",
        *,
        frontend: nn.Module | None = None,
        embedder: "EmbedderChoice" = None,
    ) -> Self:
        """Without a folder, or with the text `bundled`, this is the model that comes with the package.

        A model that was fitted with modules of your own needs them again. Copies of them get the stored weights.
        """
        given = [frontend, *(embedder if isinstance(embedder, list | tuple) else [embedder])]
        modules = [one for one in given if isinstance(one, nn.Module)]
        return cls.of(models.load_model(models.model_folder(folder), modules)).to(device)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        if not overwrite and (Path(folder) / models.DESCRIPTION).exists():
            raise InputError(f"{folder}: already holds a model; pass overwrite=True to replace it")
        models.save_model(Path(folder), self)

    def embeddings_of_single_speakers(
        self, recordings: Sequence[Audio], sample_rate: int | None = None, channel: int | None = None
    ) -> Embeddings:
        """It warns of each recording that seems to hold several."""
        if any(self._is_vectors(one, sample_rate) for one in recordings):
            return self.embeddings(recordings, sample_rate, channel)
        embeddings, flags = embed_and_check(self, recordings, sample_rate, channel)
        for position, one in compress(enumerate(recordings), flags):
            name = one if isinstance(one, str | os.PathLike) else f"audio {position}"
            warnings.warn(f"{name} seems to hold more than one speaker. `diarize` says who speaks when", stacklevel=4)
        return embeddings

    def stream(self, sample_rate: int = 16000, half_life: float | None = None) -> Stream:
        """For audio that arrives in chunks. Speech counts half after `half_life` seconds of later speech."""
        stream = Stream(self, sample_rate, half_life)
        self.analyzer.warn_if_narrow({"the stream": stream.sample_rate})
        return stream

    @torch.no_grad()
    def cluster(
        self,
        audio: Recordings,
        num_speakers: int | None = None,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> Tensor:
        """Group recordings, or vectors from `embed`, by speaker. Each gets its speaker's number [N], from 0."""
        listed = self._listed(audio, sample_rate, channel is not None)
        scoring.require_clusterable(self, len(listed), num_speakers)
        return scoring.cluster_recordings(self, self.embeddings(listed, sample_rate, channel), num_speakers)

    def windows(
        self,
        audio: Audio,
        window: float = 1.5,
        hop: float = 0.25,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The middles [N] in seconds and the i-vectors [N, R] of one recording's windows, where they hold speech."""
        return windows(self, self._one_recording(audio, sample_rate, channel), window, hop)

    def diarize(
        self,
        audio: Audio,
        speakers: EnrolledSpeakers | str | os.PathLike[str] | None = None,
        num_speakers: int | None = None,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> list[Turn]:
        """Who spoke when: (start, end, speaker) in seconds. The voices in `speakers`, or its file, get their names."""
        if isinstance(speakers, str | os.PathLike):
            speakers = EnrolledSpeakers.load(speakers, self)
        require_diarizable(self, speakers, num_speakers)
        return diarize(self, self._one_recording(audio, sample_rate, channel), speakers, num_speakers)

    def _one_recording(self, audio: Audio, sample_rate: int | None, channel: int | None) -> Recording | LongRecording:
        extractors_of(self)
        if len(listed := as_list(audio, rows_are_channels=True)) != 1:
            raise InputError(f"expected one recording, and these are {len(listed)}")
        if isinstance(loaded := load(listed[0], "audio", sample_rate, channel), str):
            raise UnusableAudio(loaded)
        self.analyzer.warn_if_narrow({loaded.name: loaded.rate})
        return loaded

    @classmethod
    def fit(
        cls,
        data: "Data",
        speakers: "Speakers" = None,
        sample_rate: int | None = None,
        options: Options = None,
        *,
        frontend: nn.Module | None = None,
        embedder: "EmbedderChoice" = None,
        verbose: bool = False,
    ) -> Self:
        """Train a system. `frontend` and `embedder` take modules of your own: see docs/python.md."""
        from ivector_torch.training import fit, inputs, recipe

        with inputs.open_call(data, options, sample_rate, verbose, None) as call:
            chosen = inputs.without_adaptation(recipe.recipe_of(call.keys))
            source = call.dataset("data.train", data, speakers, genders=chosen.gender_dependent)
            return cls.of(fit.fit(source, fit.plan(source, chosen, frontend, embedder)))

    def refit(
        self,
        data: "Data",
        speakers: "Speakers" = None,
        sample_rate: int | None = None,
        options: Options = None,
        *,
        verbose: bool = False,
    ) -> Self:
        """Keep the embedders, and train the back ends, cohorts and calibration again, as after fine-tuning."""
        from ivector_torch.training import fit, inputs, recipe

        with inputs.open_call(data, options, sample_rate, verbose, self.device) as call:
            chosen = inputs.without_adaptation(recipe.inherited_recipe(self.info, call.keys))
            source = call.dataset("data.train", data, speakers, genders=self.gender_dependent)
            return self.of(fit.refit(self._frozen_copy(call.run.device), source, chosen))

    def adapt(
        self,
        new: "Data",
        method: str | Sequence[str] | None = "auto",
        source: "Data | tuple[Data, Speakers] | None" = None,
        sample_rate: int | None = None,
        options: Options = None,
        *,
        verbose: bool = False,
    ) -> Self:
        """To the domain of the unlabelled `new`. `method` is what `+adapt=` takes; `info["notes"]` says what it did."""
        from ivector_torch.training import adapt, inputs, recipe

        with inputs.open_call(new, {"adapt": method, **(options or {})}, sample_rate, verbose, self.device) as call:
            chosen, labelled = recipe.inherited_recipe(self.info, call.keys), None
            if source is not None:
                labelled = call.dataset("data.train", *inputs.with_speakers(source), genders=self.gender_dependent)
            unlabelled = call.dataset("data.adapt", new, labels=False)
            return self.of(adapt.adapt(self._frozen_copy(call.run.device), unlabelled, labelled, chosen))

    def calibrate(
        self,
        data: "Data | TrialSet",
        speakers: "Speakers" = None,
        sample_rate: int | None = None,
        options: Options = None,
        *,
        prior: float = 0.1,
        verbose: bool = False,
    ) -> Self:
        """Make the scores log-likelihood ratios in the domain of labelled `data`, at their best near `prior`."""
        from ivector_torch.training import calibrate, inputs

        with inputs.open_call(data, options, sample_rate, verbose, self.device) as call:
            prior = call.keys.pop("prior", prior)
            if call.keys:
                raise InputError(f"{next(iter(call.keys))}: calibrating has no such key")
            tests = call.trials(data, speakers, self.gender_dependent)
            return self.of(calibrate.calibrate(self._frozen_copy(call.run.device), tests, prior))

    def _frozen_copy(self, device: torch.device) -> Self:
        return copy.deepcopy(self).to(device).requires_grad_(False).eval()
