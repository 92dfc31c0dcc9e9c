"""Where outputs may go: into a new folder that no other run has, and never inside a stored model."""

import itertools
import time
from contextlib import suppress
from pathlib import Path

from ivector_torch.core.errors import InputError
from ivector_torch.io.atomic import followed

MODEL_DESCRIPTION = "model.json"
# A model that replaces another takes the name that is free, so the old one is whole until the description changes.
MODEL_TENSOR_FILES = ("model.safetensors", "model.2.safetensors")


def new_run_folder() -> Path:
    """Make runs/DATE_TIME, with a number if that is taken. Making the folder is what reserves the name."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in itertools.count():
        folder = Path("runs", f"{stamp}_{number}" if number else stamp)
        folder.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def require_outside_models(path: Path, name: str) -> None:
    """Other files in a model's folder would keep the model from ever being replaced. `name` is for the message."""
    for folder in (followed(path), *followed(path).parents):
        if (folder / MODEL_DESCRIPTION).is_file() and any((folder / file).is_file() for file in MODEL_TENSOR_FILES):
            raise InputError(f"{name}: lies inside the stored model {folder}, which holds nothing but the model")
