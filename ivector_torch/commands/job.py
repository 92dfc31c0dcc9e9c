"""The prologue of the commands that run a model: their common keys, the model, a run and an output folder."""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ivector_torch.commands.outputs import MODEL, Claim, OutputFolder, OutputOptions, fingerprint
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import option_set
from ivector_torch.diarization.several import SeveralSpeakers, without_flags
from ivector_torch.io.atomic import followed, remove_partial_files
from ivector_torch.io.lists.corpus import Corpus, ReadingOptions
from ivector_torch.model.extraction import speech_check_of
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import EmbeddedCorpus, embed_for, require_one_extractor
from ivector_torch.runs.run import Run, RunOptions, joined_world, start_run
from ivector_torch.store import models

_BUNDLED = "Using the bundled model; model=RUN/model chooses another."
_UNCALIBRATED = "The scores rank, but are not calibrated. For decisions, run `train +adapt=auto` or `calibrate`."


@option_set
class ModelOptions(RunOptions):
    model: str | None = None  # a stored model, such as RUN/model, or `bundled`. None: the bundled one


@option_set
class JobOptions(ModelOptions, OutputOptions):
    """Of the commands that write results into a folder."""


@option_set
class AudioData(ReadingOptions):
    eval: str | None = None  # the recordings: one file, a folder, a Kaldi directory or a manifest


class Job:
    """A command reads its data, claims its results, does the work, stages its files in `out`, and finishes.

    Under torchrun every process does the work, and only the one that `leads` writes.
    """

    def __init__(self, config: JobOptions, run: Run, out: OutputFolder) -> None:
        self._config, self.run, self.out = config, run, out
        self.console = out.console = run.console
        self.leads = run.world.leads

    @functools.cached_property
    def model(self) -> Path:
        return chosen_model(self._config.model)

    @functools.cached_property
    def system(self) -> IVectorSystem:
        return IVectorSystem.load(self.model, self.run.device)

    def note_extractor(self, corpus: Corpus) -> None:
        """If a corpus of vectors names their extractor, the model and its enrolled speakers must be of the same."""
        self.system.info["embeddings_extractor"] = require_one_extractor(self.system, corpus.utterances)

    def claim_results(
        self, command: str, files: Sequence[str], *inputs: object, reads: Sequence[str | Path | None] = ()
    ) -> None:
        """Claim `files`, which the model and `inputs` decide."""
        stored = models.checksum(self.model)
        self.claim(Claim(command, fingerprint(command, stored, *inputs), files, [self.model, *reads], stored))

    def claim(self, claim: Claim) -> None:
        """Refuse, before the work, a folder in which something would be lost."""
        cache = self.run.cache.folder
        if self.leads:
            if cache and claim.stores_model and followed(cache).is_relative_to(followed(self.out.path / MODEL)):
                raise InputError(f"cache={cache}: lies where the model will be stored")
            self.out.claim(claim)
            if cache and not self.run.shares_cache:
                remove_partial_files(cache, *cache.glob("*/"))
        self.run.world.gather(None)  # nobody writes until the leader has tidied up

    def embed_and_check(self, dataset: Dataset) -> tuple[EmbeddedCorpus, list[bool]]:
        """The usable recordings, and whether each seems to hold several speakers, from one pass."""
        (corpus,) = embed_for([self.system], dataset, speech_check_of(self.system), SeveralSpeakers.of(self.system))
        embeddings, flags = without_flags(self.system, corpus.embeddings)
        return corpus._replace(embeddings=embeddings), flags

    def finish(self, dataset: Dataset, written: str) -> None:
        """List what was left out, give the staged files their names, and say what they hold."""
        if self.leads:
            self.out.list_skipped(dataset.problems.values())
            self.out.commit()
            self.console.say(f"Wrote {written}")


@contextmanager
def open_job(config: JobOptions, needs_cache: bool = False) -> Iterator[Job]:
    with joined_world(config.device) as world, OutputFolder(config.out, config.overwrite) as out:
        cache = world.gather(out.path / "cache" if world.leads else None)[0] if needs_cache else None
        with start_run(config, cache, True, world) as run:
            yield Job(config, run, out)


def chosen_model(model: str | None, prints_json: bool = False) -> Path:
    """The folder that the key `model` names. Without the key, the user is told that it is the bundled model."""
    if model == "":  # such as a shell variable that is not set
        raise InputError("model is empty: it names a stored model, such as RUN/model")
    if model is None:
        print(_BUNDLED, file=sys.stderr if prints_json else sys.stdout)
    return models.model_folder(model)


def notes_on(system: IVectorSystem) -> list[str]:
    """What a user should know beside the system's scores."""
    return [*map(str, system.info.get("notes", [])), *([] if system.calibrated else [_UNCALIBRATED])]
