"""The model that comes with the package, and the name by which users ask for it."""

import os
import warnings
from pathlib import Path

from ivector_torch.io.folders import MODEL_DESCRIPTION

NAME = "bundled"
FOLDER = Path(__file__).parents[1] / NAME


def model_folder(model: str | os.PathLike[str] | None) -> Path:
    """None and the text `bundled` mean the bundled model. A `Path` always means the folder that it names."""
    if model == NAME and Path(NAME, MODEL_DESCRIPTION).exists():
        warnings.warn(f"{NAME} names the package's model; for the folder of that name, give ./{NAME}", stacklevel=3)
    return FOLDER if model is None or model == NAME else Path(model).expanduser()
