"""What the commands that run a model share: their common keys, a run, an output folder, and cautions."""

import json
import math
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ivector_torch.backend import Cosine
from ivector_torch.commands.claim import MODEL, Claim, OutputFolder
from ivector_torch.commands.outputs import required
from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import choose_device
from ivector_torch.core.options import Natural, option_set
from ivector_torch.io.atomic import followed, remove_partial_files
from ivector_torch.io.lists.corpus import ReadingOptions
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.scoring import has_unknown_band
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.run import Run, RunOptions, joined_world, start_run
from ivector_torch.store import models

_BUNDLED = "Using the bundled model; model=RUN/model chooses another."
_UNLABELLED = "data.train has no speaker labels: the scores are centred cosines, and are not calibrated."
_UNCALIBRATED = "The scores are not calibrated. `ivector-torch calibrate` does that from a few labelled trials."


@option_set
class JobOptions(RunOptions):
    model: str | None = None  # a stored model, such as RUN/model, or `bundled`. None: the bundled one
    out: str | None = None  # the folder for the results. None: runs/DATE_TIME


class Job(NamedTuple):
    run: Run
    out: OutputFolder  # only the leading process writes

    def load(self, model: str | Path) -> IVectorSystem:
        return IVectorSystem.load(model, self.run.device)

    def claim(self, claim: Claim) -> None:
        """Refuse, before the work, a folder in which something would be lost. Training holds it from then on."""
        cache = self.run.cache.folder
        if self.run.world.leads:
            if cache and claim.stores_model and followed(cache).is_relative_to(followed(self.out.path / MODEL)):
                raise InputError(f"cache={cache}: lies where the model will be stored")
            self.out.claim(claim, hold=claim.command == "train")
            if cache and not self.run.shares_cache:
                remove_partial_files(cache, *cache.glob("*/"))
        self.run.world.gather(None)  # nobody writes until the leader has tidied up


@contextmanager
def open_job(config: JobOptions, needs_cache: bool = False) -> Iterator[Job]:
    with joined_world(config.device) as world, OutputFolder(config.out, getattr(config, "overwrite", False)) as out:
        cache = world.gather(out.path / "cache" if world.leads else None)[0] if needs_cache else None
        with start_run(config, cache, True, world) as run:
            yield Job(run, out)


def chosen_model(model: str | None, prints_json: bool = False) -> Path:
    """The folder that the key `model` names. Without the key, the user is told that it is the bundled model."""
    if model == "":  # such as a shell variable that is not set
        raise InputError("model is empty: it names a stored model, such as RUN/model")
    if model is None:
        print(_BUNDLED, file=sys.stderr if prints_json else sys.stdout)
    return models.model_folder(model)


def notes_on(system: IVectorSystem) -> list[str]:
    """What a user should know beside the system's scores."""
    notes = [str(note) for note in system.info.get("notes", [])]
    if system.calibrated:
        return notes
    is_unlabelled = system.info.get("data", {}).get("data.train", {}).get("speakers") == 0
    return [*notes, _UNLABELLED if is_unlabelled and isinstance(system.scorer, Cosine) else _UNCALIBRATED]


_WEAK_ODDS, _SHORT_SECONDS = 10, 3.0


@option_set
class QuestionOptions:
    model: str | None = None  # a stored model, such as RUN/model, or `bundled`. None: the bundled one
    speakers: str | None = None  # the file of enrolled speakers
    test: str | None = None  # the recording in question
    channel: Natural | None = None  # of recordings with several, from 0
    format: Literal["text", "json"] = "text"  # of the answer about one recording: text or json
    device: str = "auto"  # auto, cpu, cuda or cuda:N

    @property
    def test_path(self) -> Path:
        return required(self.test, "test", "the recording to test")

    def load(self) -> IVectorSystem:
        return IVectorSystem.load(chosen_model(self.model, self.format == "json"), choose_device(self.device))

    def several_speakers_caution(
        self, system: IVectorSystem, name: str | Path, data: str | Path, reading: ReadingOptions
    ) -> str:
        """About the recording `name`, with the command line that diarizes `data` as it was read here."""
        keys = {"data.eval": data, "model": self.model, "speakers": self.speakers if system.calibrated else None}
        keys |= {f"data.{key}": json.dumps(value) for key, value in vars(reading).items() if value is not False}
        typed = shlex.join(f"{key}={value}" for key, value in keys.items() if value not in (None, "null"))
        return (
            f"{name} seems to hold more than one speaker, so the answer may be about either or neither. "
            f"To see who speaks when: ivector-torch diarize {typed}"
        )


def print_json(answer: dict[str, Any]) -> None:
    """On one line, so that the answers of many commands make a JSON Lines file."""
    print(json.dumps(answer, allow_nan=False))


def weak_evidence(system: IVectorSystem, recordings: Embeddings, scores: list[float]) -> list[str | None]:
    """For each score, why it should not be relied on, if it should not.

    There is a recording for each score, or there is one score that rests on all the recordings.
    """
    bands = recordings.bands.where(has_unknown_band(system, recordings), math.inf).view(len(scores), -1).amin(1)
    are_short = (recordings.speech_seconds < _SHORT_SECONDS).view(len(scores), -1).any(1)
    is_calibrated = system.calibrated

    def caution(score: float, unknown_band: float, is_short: bool) -> str | None:
        if math.isfinite(unknown_band):
            return (
                f"The evidence is weak: the speech ends at {unknown_band:.0f} Hz, and the model has not seen such a "
                "narrow band. Adapt or calibrate it on audio like this."
            )
        if is_calibrated and abs(score) < math.log(_WEAK_ODDS):
            return f"The evidence is weak: it is less than {_WEAK_ODDS} to 1.{' More speech would help.' * is_short}"
        return None

    return list(map(caution, scores, bands.tolist(), are_short.tolist()))
