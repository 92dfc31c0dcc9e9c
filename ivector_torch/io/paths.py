"""Finding the file that a list names."""

import os
from pathlib import Path

from ivector_torch.core.errors import InputError


def locate(entry: str, folder: Path, place: str, must_exist: bool = True) -> str:
    """A relative path counts from the working directory, as in Kaldi, or from the list's own folder."""
    found = [path for path in dict.fromkeys([entry, os.path.join(folder, entry)]) if os.path.isfile(path)]
    if not (found or must_exist):
        return os.path.abspath(os.path.join(folder, entry))
    if not found:
        raise InputError(f"{place}: no such file: {entry}")
    if len(found) == 2 and not os.path.samefile(*found):
        raise InputError(f"{place}: {entry} exists both in the working directory and in {folder}; give the full path")
    return os.path.abspath(found[0])
