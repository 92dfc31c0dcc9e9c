"""Embeddings in Kaldi's and NumPy's formats, with a note of the extractor that made them."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import kaldiio
import numpy as np

from ivector_torch.io.lists.table import listed

VECTOR_FILES = ARK, SCP, NPZ = "ivectors.ark", "ivectors.scp", "ivectors.npz"
ONLINE_FILES = ONLINE_ARK, ONLINE_SCP, PERIOD = "ivector_online.ark", "ivector_online.scp", "ivector_period"


class Provenance(NamedTuple):
    """It is the comment of the npz file, so it travels with the vectors and adds no array."""

    extractor: str  # its digest
    archive: str  # the path that the scp file gives
    archive_bytes: int


def write_vectors(
    folder: Path, stage: Callable[[str], Path], ids: Sequence[str], vectors: np.ndarray, extractor: str
) -> None:
    """`stage` says where to write the file that will have a name in `folder`."""
    ark = (folder / ARK).absolute()
    size = _write_archive(ark, stage(ARK), stage(SCP), ids, zip(ids, vectors, strict=True))
    provenance = Provenance(extractor, str(ark), size)
    with open(stage(NPZ), "w+b") as npz:
        np.savez(npz, ids=np.array(ids), vectors=vectors)
        with ZipFile(npz, "a") as arrays:
            arrays.comment = json.dumps(provenance._asdict()).encode()


def write_online_vectors(
    folder: Path,
    stage: Callable[[str], Path],
    ids: Sequence[str],
    matrices: Iterable[tuple[str, np.ndarray]],
    period: int,
) -> None:
    """The folder that Kaldi's scripts take as --online-ivector-dir."""
    _write_archive((folder / ONLINE_ARK).absolute(), stage(ONLINE_ARK), stage(ONLINE_SCP), ids, matrices)
    stage(PERIOD).write_text(f"{period}\n")


def _write_archive(
    final_path: Path, ark: Path, scp: Path, ids: Sequence[str], arrays: Iterable[tuple[str, np.ndarray]]
) -> int:
    """The arrays come with their ids, in any order, and `scp` lists them in that of `ids`. Returns the ark's size."""
    offsets = {}
    with open(ark, "wb") as archive:
        for name, values in arrays:
            archive.write(f"{listed(name)} ".encode())
            offsets[name] = archive.tell()
            kaldiio.save_mat(archive, values)
        size = archive.tell()
    scp.write_text(
        "".join(f"{listed(name)} {final_path}:{offsets[name]}\n" for name in ids if name in offsets), "utf-8"
    )
    return size


def extractor_of(path: str | Path) -> str | None:
    """The digest of the extractor whose vectors an npz or ark file holds, if `write_vectors` wrote it."""
    path = Path(path) if Path(path).with_name(NPZ).exists() else Path(path).resolve()
    is_archive = path.name == ARK
    provenance = _provenance(path.with_name(NPZ) if is_archive else path)
    if provenance is None or (is_archive and path.stat().st_size != provenance.archive_bytes):
        return None
    return provenance.extractor


def own_archive(entry: str, folder: Path) -> str:
    """The archive that an scp file in `folder` means by `entry`.

    Kaldi needs full paths there, which lead nowhere, or to another run's vectors, once the folder is moved or copied.
    """
    if Path(entry).name != ARK or not (folder / ARK).is_file():
        return entry
    provenance = _provenance(folder / NPZ)
    is_own = entry == provenance.archive if provenance else (folder / NPZ).exists() and not Path(entry).exists()
    return str((folder / ARK).absolute()) if is_own else entry


def _provenance(npz: Path) -> Provenance | None:
    with suppress(OSError, BadZipFile, NotImplementedError, ValueError, TypeError), ZipFile(npz) as arrays:
        return Provenance(**json.loads(arrays.comment))
    return None
