"""Settings for a process that is ours alone. The commands apply them; importing the library never does."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


@contextmanager
def starting() -> Iterator[None]:
    """Import torch and the job inside this.

    What the imports make lives to the end. Searching it for cycles, as it grows and at exit, takes a third of a second.
    """
    _tune_libraries()
    # NVIDIA's containers ask for TF32, which changes decisions. The second variable overrides any flag of torch's.
    os.environ.update(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="0", NVIDIA_TF32_OVERRIDE="0")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _tune_libraries() -> None:
    # Idle OpenMP threads otherwise spin for milliseconds on cores that are busy with blocks of work.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's products run inside those blocks
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages for its large tensors
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # so that torch can reuse what the lists took
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        # Keep freed memory for the next batch: faulting it in again costs more than most passes over it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_TOP_PAD, 2**26)
