"""One run at a time writes a model into a folder, and never over a different one unasked."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ivector_torch import store
from ivector_torch.errors import InputError
from ivector_torch.io.atomic import locked, remove_partial_files


@contextmanager
def claim(out: Path, fingerprint: object, overwrite: bool, shares_cache: bool = True) -> Iterator[None]:
    """`fingerprint` stands for all that decides the model to be written to `out`/model."""
    folder = out / "model"
    with locked(out / ".lock", f"out={out}: another run is writing into this folder"):
        store.require_replaceable(folder)
        holds_model = any(folder.glob("model.*"))
        if holds_model and not overwrite and store.read_description(folder)["info"].get("fingerprint") != fingerprint:
            raise InputError(
                f"{folder}: holds a model of other data or options. Choose another out=, or add overwrite=true"
            )
        remove_partial_files(out, folder, *([] if shares_cache else [out / "cache", *out.glob("cache/*/")]))
        yield
