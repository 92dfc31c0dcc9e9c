"""A Kaldi i-vector system as an ordinary model."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from torch import Tensor

from ivector_torch.backend import PLDA, Cosine, Projection, Scorer
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import symmetric
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions, KaldiVadOptions
from ivector_torch.gmm import DiagonalGMM, PrunedGMM
from ivector_torch.io.kaldi import Reader, open_reader
from ivector_torch.io.lists.table import numbered_lines
from ivector_torch.model.embedders import IVectorExtractor
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem
from ivector_torch.tv import Subspace

# They leave the features of undithered audio as they are.
_IGNORED = {"dither", "allow_downsample", "allow_upsample", "max_feature_vectors", "verbose", "min_duration"}
_UNUSED_UNLESS_TRUE = {"htk_compat", "subtract_mean", "debug_mel"}


def import_kaldi(*folders: Path) -> IVectorSystem:
    """Each file is taken from the first of `folders` that has it, there or in its conf/."""

    def find(*names: str) -> Path | None:
        places = (place / name for name in names for folder in folders for place in (folder, folder / "conf"))
        return next((path for path in places if path.is_file()), None)

    def require(*names: str) -> Path:
        if (path := find(*names)) is None:
            raise InputError(f"{', '.join(map(str, folders))}: there is no {' or '.join(names)}")
        return path

    extractor_path, ubm_path = require("final.ie"), require("final.ubm", "final.dubm")
    matrix, whiteners, offset = _read_extractor(extractor_path)
    selector, roots = _read_ubm(ubm_path)
    if selector.means.shape != matrix.shape[:2]:
        raise InputError(f"{ubm_path} is {list(selector.means.shape)}, but {extractor_path} is {list(matrix.shape)}")
    # Kaldi keeps the means in T's first column, and subtracts the offset from the i-vector's first element.
    ubm = PrunedGMM(selector, roots, (offset * matrix[..., 0]).float(), whiteners.float())
    subspace = Subspace((whiteners.mT @ matrix).float(), ubm.variances, ubm=ubm.fingerprint())
    frontend = _frontend(require("mfcc.conf"), require("vad.conf"), find("delta_opts"), matrix.shape[1])
    files = {name: find(name) for name in ("mean.vec", "transform.mat", "plda")}
    notes = ["Imported from Kaldi."]
    if missing := [name for name, path in files.items() if not path]:
        notes.append(f"There was no {', '.join(missing)}.")
    scorer = _scorer(files["mean.vec"], files["transform.mat"], files["plda"], subspace.rank)
    return IVectorSystem([Subsystem(IVectorExtractor(frontend, ubm, subspace), scorer)], info={"notes": notes})


def _tensor(reader: Reader, values: np.ndarray | list[np.ndarray], *shape: int | None) -> Tensor:
    """With `shape`, where None is any size."""
    if isinstance(values, list) and len({block.shape for block in values}) != 1:
        reader.fail("the Gaussians' matrices are missing or differ in size")
    tensor = torch.from_numpy(np.asarray(values, np.float64))
    wanted = [size or actual for size, actual in zip(shape, tensor.shape, strict=False)]
    if not (tensor.dim() == len(shape) and list(tensor.shape) == wanted and tensor.numel() and tensor.isfinite().all()):
        reader.fail(f"expected finite values of shape {[size or 'any' for size in shape]}, found {list(tensor.shape)}")
    return tensor


def _read_array(path: Path, *shape: int | None) -> Tensor:
    with open_reader(path) as reader:
        return _tensor(reader, reader.start().array(), *shape)


def _roots(reader: Reader, count: int, dimension: int) -> Tensor:
    """Cholesky factors of the inverse covariances that come next."""
    precisions = _tensor(reader, [reader.array(triangular=True) for _ in range(count)], count, dimension, dimension)
    roots, failures = torch.linalg.cholesky_ex(precisions)
    if failures.any():
        reader.fail(f"the covariance of Gaussian {int(failures.nonzero()[0])} is not positive definite")
    return roots


def _read_extractor(path: Path) -> tuple[Tensor, Tensor, float]:
    with open_reader(path) as reader:
        if reader.start().expect("<IvectorExtractor>").expect("<w>").array().size:
            raise InputError(f"{path}: was made with --use-weights=true, which cannot be imported")
        reader.expect("<w_vec>").array()
        matrix = _tensor(reader, [reader.array() for _ in range(reader.expect("<M>").integer())], None, None, None)
        whiteners = _roots(reader.expect("<SigmaInv>"), *matrix.shape[:2])
        return matrix, whiteners, reader.expect("<IvectorOffset>").real()


def _read_ubm(path: Path) -> tuple[DiagonalGMM, Tensor | None]:
    """The diagonal model, and for a full one the roots of its inverse covariances."""
    with open_reader(path) as reader:
        is_full = reader.start().peek().startswith("<FullGMM")
        reader.expect("<DiagGMM>", "<DiagGMMBegin>", "<FullGMM>", "<FullGMMBegin>")
        if reader.peek() == "<GCONSTS>":
            reader.expect("<GCONSTS>").array()
        weights = _tensor(reader, reader.expect("<WEIGHTS>").array(), None)
        scaled = _tensor(reader, reader.expect("<MEANS_INVCOVARS>", "<MEANS_INVVARS>").array(), len(weights), None)
        if not is_full:
            variances = 1 / _tensor(reader, reader.expect("<INV_VARS>").array(), *scaled.shape)
            return DiagonalGMM(weights, scaled * variances, variances).float(), None
        roots = _roots(reader.expect("<INV_COVARS>"), *scaled.shape)
    covariances = torch.cholesky_inverse(roots)
    means, variances = (covariances @ scaled[..., None])[..., 0], covariances.diagonal(dim1=1, dim2=2)
    return DiagonalGMM(weights, means, variances).float(), roots.float() if roots.tril(-1).any() else None


def _read_options(path: Path | None, schema: Any, **fixed: Any) -> Any:
    """Lines of --name=value, with comments after #."""
    known, values = {field.name for field in dataclasses.fields(schema)} - set(fixed), {}
    for number, line in numbered_lines(path) if path else []:
        for word in line.partition("#")[0].split():
            name, equals, value = word.removeprefix("--").partition("=")
            name, value = name.lower().replace("-", "_"), value if equals else "true"
            if name in known:
                values[name] = value
            elif name not in _IGNORED and (name not in _UNUSED_UNLESS_TRUE or value.lower() not in ("false", "f", "0")):
                raise InputError(f"{path}, line {number}: the option {word[:80]} is not supported")
    try:
        return schema(**values, **fixed)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path}: --{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}") from None


def _frontend(mfcc_path: Path, vad_path: Path, delta_path: Path | None, dimension: int) -> KaldiFrontend:
    mfcc, vad = _read_options(mfcc_path, KaldiMfccOptions), _read_options(vad_path, KaldiVadOptions)
    options = _read_options(delta_path, KaldiFrontendOptions, statics=mfcc.num_ceps, mfcc=mfcc, vad=vad)
    if options.dimension != dimension or mfcc.num_ceps > mfcc.num_mel_bins:
        raise InputError(f"{mfcc_path}: gives {options.dimension} features with deltas, but final.ie reads {dimension}")
    return KaldiFrontend(options)


def _scorer(mean_path: Path | None, transform_path: Path | None, plda_path: Path | None, rank: int) -> Scorer:
    """Centre, transform and normalise the length, then PLDA; without a PLDA file, the cosine."""
    mean, matrix = _read_array(mean_path, rank) if mean_path else torch.zeros(rank).double(), torch.eye(rank).double()
    if transform_path:
        rows = _read_array(transform_path, None, None)
        if rows.shape[1] not in (rank, rank + 1):
            raise InputError(f"{transform_path}: has {rows.shape[1]} columns, but the i-vectors have {rank} dimensions")
        matrix = rows[:, :rank].T
        if rows.shape[1] > rank:  # a last column is an offset, which is the same as another mean
            mean = mean - torch.linalg.pinv(matrix.T) @ rows[:, rank]
    projection, size = Projection(mean, matrix, fixed_length=True), matrix.shape[1]
    if not plda_path:
        return Cosine(projection)
    with open_reader(plda_path) as reader:
        reader.start().expect("<Plda>")
        centre, transform, psi = (_tensor(reader, reader.array(), *shape) for shape in ([size], [size, size], [size]))
    back = torch.linalg.pinv(transform)
    return PLDA(projection, centre, symmetric(back * psi @ back.T), back @ back.T, renormalize=True)
