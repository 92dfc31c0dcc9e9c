"""Outputs appear whole or not at all, keep the links and permissions of what they replace, and stay out of models."""

import errno
import itertools
import os
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ivector_torch.core.errors import InputError

# What Lustre, NFS and others answer where they have no flock. The last is Linux's own ENOTSUPP, which NFS lets through.
_WITHOUT_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)
_LEASE_SECONDS = 30.0


def followed(path: Path) -> Path:
    """Where `path` leads through any symbolic links, whether or not a file is there yet."""
    return Path(os.path.realpath(path))


def require_writable(path: Path) -> None:
    """Refuse to write a file that is read-only or no regular file, or into a read-only folder."""
    target = followed(path)
    if target.is_symlink():
        raise InputError(f"{path}: is a loop of symbolic links")
    if target.exists() and not target.is_file():
        raise InputError(f"{path}: is not a regular file, so it will not be replaced")
    if target.exists() and _is_read_only(target):
        raise InputError(f"{path}: is read-only, so it will not be replaced")
    require_writable_folder(target.parent)


def require_writable_folder(folder: Path) -> None:
    """The folder need not exist yet."""
    existing = next(path for path in (followed(folder), *followed(folder).parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, not a folder")
    if _is_read_only(existing):
        raise InputError(f"{existing}: the folder is read-only")


def _is_read_only(path: Path) -> bool:
    """The permission bits count too, because the system lets root write anywhere."""
    return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a hidden name for a file. If the block ends well, it replaces the file that `path` leads to.

    It has the owner and mode of `like`, which is by default the file that it replaces.
    """
    require_writable(path)
    target, like = followed(path), like or path
    with appearing(target) as partial:
        if like.exists():
            status = like.stat()
            partial.touch(0o600)  # private until it has its mode, in case the old file was
            if hasattr(os, "chown"):
                with suppress(OSError):  # only root may give a file away, but any member may keep its group
                    os.chown(partial, -1, status.st_gid)
                    os.chown(partial, status.st_uid, -1)
            partial.chmod(stat.S_IMODE(status.st_mode))
        yield partial


@contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path` for a file or a new folder. It becomes `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno is not None:  # without a number, setting the name would hide the message
            error.filename = error.filename or str(path)  # a full disk names no file by itself
        raise
    finally:
        _remove(partial)


def write_durably(path: Path, content: bytes, like: Path | None = None) -> None:
    """`replacing`, for what cannot be computed again: it is on the disk before it takes the place of anything."""
    with replacing(path, like) as partial, open(partial, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def locked(path: Path, busy: str, patience: float = 0) -> Iterator[None]:
    """Wait `patience` seconds at most. The lock ends with its process, however that dies.

    Without flock it is a lease that its holder renews. One that nobody renews is taken over when it has run out.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=patience)
        except OSError as error:
            if error.errno not in _WITHOUT_FLOCK:
                raise
            lock = filelock.SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=_LEASE_SECONDS)
            lock.acquire(timeout=patience + 1.5 * _LEASE_SECONDS)
    except filelock.Timeout:
        raise InputError(busy) from None
    try:
        yield
    finally:
        lock.release()


def remove_partial_files(*folders: Path, name: str = "*") -> None:
    """What killed runs left behind. Call it only while nothing else writes into the folders."""
    for path in [path for folder in folders for path in folder.glob(f".{name}.????????.partial")]:
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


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
