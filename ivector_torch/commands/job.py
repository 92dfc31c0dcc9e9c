"""What the commands that run a model share: their common keys, a run, and an output folder."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ivector_torch.backend import Cosine
from ivector_torch.commands.claim import MODEL, Claim, OutputFolder
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import option_set
from ivector_torch.io.atomic import followed, remove_partial_files
from ivector_torch.runs.run import Run, RunOptions, joined_world, start_run
from ivector_torch.system import IVectorSystem
from ivector_torch.systems import bundled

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
    return bundled.model_folder(model)


def notes_on(system: IVectorSystem) -> list[str]:
    """What a user should know beside the system's scores."""
    notes = [str(note) for note in system.info.get("notes", [])]
    if system.calibrated:
        return notes
    is_unlabelled = system.info.get("data", {}).get("data.train", {}).get("speakers") == 0
    return [*notes, _UNLABELLED if is_unlabelled and isinstance(system.scorer, Cosine) else _UNCALIBRATED]
