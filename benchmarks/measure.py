"""Timing, and running each measurement in a fresh process on chosen cores. This process never imports torch."""

import importlib
import multiprocessing
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ivector_torch.commands import starting

CORES = sorted(os.sched_getaffinity(0))
CPU_TIME = "BENCHMARKS_CPU_TIME"  # the variable that passes --cpu-time on to the measuring processes
_THREAD_COUNTS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"


class Measurement(NamedTuple):
    seconds: float  # per unit of work
    output: Any = None  # to compare with the other tools'
    gigabytes: float = 0.0  # the peak, of the host's memory or else the device's


def clock() -> float:
    """Wall seconds, or with --cpu-time the processor's seconds in this process and those that it has waited for."""
    if not os.environ.get(CPU_TIME):
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(function: Callable[[], Any], units: float = 1, enough: float = 2.0) -> Measurement:
    """The median of three to nine runs after a warm-up. A run of over twice `enough` seconds stands alone."""
    times: list[float] = []
    while len(times) < 4 or (sum(times) < enough and len(times) < 10):
        result = None  # so that two results are never in memory at once
        start = clock()
        result = function()
        if cuda := _cuda_in_use():
            cuda.synchronize()
        times.append(clock() - start)
        if times[0] > 2 * enough and not cuda:
            return Measurement(times[0] / units, result)
    return Measurement(statistics.median(times[1:]) / units, result)


def _cuda_in_use() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


@contextmanager
def on_cores(threads: int) -> Iterator[None]:
    """Processes started inside get that many cores, and every library in them that many threads."""
    saved = dict(os.environ)
    os.environ.update(dict.fromkeys(_THREAD_COUNTS, str(threads)))
    for handicap in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(handicap, None)
    os.sched_setaffinity(0, CORES[:threads])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)
        os.environ.clear()
        os.environ.update(saved)


def isolated(module: str, function: str, *arguments: Any, threads: int = len(CORES)) -> Any:
    """Call `benchmarks.module.function` in a new process. A `Measurement` gains that process's peak memory."""
    with on_cores(threads), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, module, function, arguments).result()


def _call(module: str, function: str, arguments: Sequence[Any]) -> Any:
    with starting():  # for the peers too
        measure = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    result = measure(*arguments)
    if not isinstance(result, Measurement):
        return result
    process_peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    peak = 1024 * max(process_peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    cuda = _cuda_in_use()
    output = result.output.cpu().numpy() if hasattr(result.output, "cpu") else result.output
    return Measurement(result.seconds, output, (cuda.max_memory_allocated() if cuda else peak) / 2**30)


def run_program(*words: object, folder: Path | None = None, environment: dict[str, str] | None = None) -> Measurement:
    """Run one program, with no shell: its wall time, what it printed, and its peak memory."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = clock()
        process = subprocess.Popen(
            [str(word) for word in words], cwd=folder, env=environment, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = clock() - start, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{words[0]} failed with status {process.returncode}:\n{errors.read()[-2000:]}")
        return Measurement(seconds, output.read(), usage.ru_maxrss / 2**20)


def run_kaldi(line: str, folder: Path) -> Measurement:
    """Kaldi uses several cores through jobs and threads of its own. BLAS threads on top of those slow it manyfold."""
    return run_program(*line.split(), folder=folder, environment=os.environ | dict.fromkeys(_THREAD_COUNTS, "1"))


def run_command(name: str, *keys: object, **paths: Path | str) -> Measurement:
    """One of our commands. In `paths`, data_eval stands for data.eval."""
    quoted = [f"{key.replace('_', '.')}='{path}'" for key, path in paths.items()]
    return run_program(sys.executable, "-m", f"ivector_torch.{name}", *keys, *quoted)


def processor_name() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def describe_machine(device: str) -> str:
    return f"{processor_name()}, {len(CORES)} cores; {isolated('peers.ours', 'describe', device)}"


def duration(seconds: float) -> str:
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")) if seconds >= s or u == "ns"
    )
    return f"{seconds / scale:.3g} {unit}" if seconds < 1000 else f"{seconds:.0f} s"
