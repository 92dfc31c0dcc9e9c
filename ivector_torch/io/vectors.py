"""Embeddings in Kaldi's and NumPy's formats."""

from collections.abc import Sequence
from pathlib import Path

import kaldiio
import numpy as np

from ivector_torch.io.atomic import replacing
from ivector_torch.io.table import listed


def write_vectors(folder: Path, ids: Sequence[str], vectors: np.ndarray) -> None:
    """ivectors.ark, ivectors.scp and ivectors.npz."""
    ark = (folder / "ivectors.ark").absolute()
    with (
        replacing(folder / "ivectors.scp") as scp_path,
        replacing(ark) as ark_path,
        replacing(folder / "ivectors.npz") as npz_path,
        open(scp_path, "w", encoding="utf-8") as scp,
        open(ark_path, "wb") as archive,
        open(npz_path, "wb") as npz,
    ):
        for name, vector in zip(map(listed, ids), vectors, strict=True):
            archive.write(f"{name} ".encode())
            scp.write(f"{name} {ark}:{archive.tell()}\n")
            kaldiio.save_mat(archive, vector)
        np.savez(npz, ids=np.array(ids), vectors=vectors)
