"""Embeddings in Kaldi's and NumPy's formats, with a note of the extractor that made them."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import kaldiio
import numpy as np

from ivector_torch.io.lists.table import listed

VECTOR_FILES = ARK, SCP, NPZ = "ivectors.ark", "ivectors.scp", "ivectors.npz"
ONLINE_FILES = ONLINE_ARK, ONLINE_SCP, PERIOD = "ivector_online.ark", "ivector_online.scp", "ivector_period"

Stage = Callable[[str], Path]  # says where to write the file that will have a name in the folder
Arrays = Iterable[tuple[str, np.ndarray]]  # with their ids, in any order


def write_vectors(folder: Path, stage: Stage, ids: Sequence[str], vectors: np.ndarray, extractor: str) -> None:
    """`extractor` is the digest of what made them."""
    size = _write_archive(folder / ARK, stage, ids, zip(ids, vectors, strict=True))
    provenance = {"extractor": extractor, "archive": str((folder / ARK).absolute()), "archive_bytes": size}
    with open(stage(NPZ), "w+b") as npz:
        np.savez(npz, ids=np.array(ids), vectors=vectors)
        with ZipFile(npz, "a") as arrays:
            arrays.comment = json.dumps(provenance).encode()  # So it travels with the vectors, and adds no array.


def write_online_vectors(folder: Path, stage: Stage, ids: Sequence[str], matrices: Arrays, period: int) -> None:
    """The folder that Kaldi's scripts take as --online-ivector-dir."""
    _write_archive(folder / ONLINE_ARK, stage, ids, matrices)
    stage(PERIOD).write_text(f"{period}\n")


def _write_archive(ark: Path, stage: Stage, ids: Sequence[str], arrays: Arrays) -> int:
    """The scp beside it lists the arrays in the order of `ids`. Returns the ark's size."""
    lines = {}
    with open(stage(ark.name), "wb") as archive:
        for name, values in arrays:
            archive.write(f"{listed(name)} ".encode())
            lines[name] = f"{listed(name)} {ark.absolute()}:{archive.tell()}\n"
            kaldiio.save_mat(archive, values)
        stage(ark.with_suffix(".scp").name).write_text("".join(lines.get(name, "") for name in ids), "utf-8")
        return archive.tell()


def extractor_of(path: str | Path) -> str | None:
    """The digest of the extractor whose vectors an npz or ark file holds, if `write_vectors` wrote it."""
    path = Path(path) if Path(path).with_name(NPZ).exists() else Path(path).resolve()
    provenance = _provenance(path.with_name(NPZ) if path.name == ARK else path)
    is_unchanged = path.name != ARK or path.stat().st_size == provenance.get("archive_bytes")
    return str(provenance["extractor"]) if is_unchanged and "extractor" in provenance else None


def own_archive(entry: str, folder: Path) -> str:
    """The archive that an scp file in `folder` means by `entry`.

    Kaldi needs full paths there, which lead nowhere, or to another run's vectors, once the folder is moved or copied.
    """
    if Path(entry).name != ARK or not (folder / ARK).is_file():
        return entry
    written = _provenance(folder / NPZ).get("archive")
    is_own = entry == written if written else (folder / NPZ).exists() and not Path(entry).exists()
    return str((folder / ARK).absolute()) if is_own else entry


def _provenance(npz: Path) -> dict[str, Any]:
    with suppress(OSError, BadZipFile, NotImplementedError, ValueError, TypeError), ZipFile(npz) as arrays:
        return dict(json.loads(arrays.comment))
    return {}
