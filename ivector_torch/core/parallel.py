"""Threads: one block of work per CPU core, and reading ahead of the computation."""

import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")

MAX_TASKS = 32
_MAX_WORKERS = 16  # beyond this they queue for the interpreter lock, so each gets several cores instead
# Threads that a worker starts inherit this. If they waited for the pool, all its workers might be waiting for them.
_is_in_pool = contextvars.ContextVar("is_in_pool", default=False)


@functools.cache
def protect_forked_children() -> None:
    """From now on, a forked child runs torch on one thread, as DataLoader's workers do.

    Once OpenMP's threads have started, a child that asks for them waits forever: they do not survive the fork.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def is_pool_worker() -> bool:
    return _is_in_pool.get()


def worker_count(device: torch.device) -> int:
    """How many blocks `map_blocks` would work on at once, called from here."""
    protect_forked_children()
    is_serial = device.type != "cpu" or torch.is_grad_enabled() or is_pool_worker()
    return 1 if is_serial else min(torch.get_num_threads(), _MAX_WORKERS)


def map_blocks(function: Callable[[T], U], blocks: Sequence[T], device: torch.device) -> Iterator[U]:
    """`map`, in order. On a CPU each core takes whole blocks, without gradients.

    Splitting every small operation across the cores scales much worse, and torch's batched LAPACK
    calls do not split the batch at all.
    """
    threads = torch.get_num_threads()
    if worker_count(device) == 1 or len(blocks) < 2:
        return map(function, blocks)
    inference = torch.is_inference_mode_enabled()

    def run(block: T) -> U:
        _is_in_pool.set(True)
        with torch.inference_mode(inference), torch.no_grad():
            return function(block)

    return _in_order(_pool(os.getpid(), threads), run, blocks, ahead=2 * min(threads, _MAX_WORKERS))


def for_blocks(function: Callable[[T], object], blocks: Sequence[T], device: torch.device) -> None:
    """`map_blocks` for a function that writes its own result."""
    deque(map_blocks(function, blocks, device), maxlen=0)


def add_blocks(function: Callable[[T], Tensor], blocks: Sequence[T], device: torch.device) -> Tensor:
    """The sum of the results in float64. They are all kept until then, so pass about `MAX_TASKS` blocks at most.

    Adding them as they came would wake torch's own threads, which then spin on the cores that the blocks need.
    """
    return torch.stack(list(map_blocks(function, blocks, device))).sum(0, dtype=torch.float64)


def read_ahead(function: Callable[[T], U], items: Iterable[T], ahead: int) -> Iterator[U]:
    """`map` on background threads, at most `ahead` items before the consumer. For decoding and file reads."""
    with ThreadPoolExecutor(min(ahead, _reading_cores(), _MAX_WORKERS)) as pool:
        yield from _in_order(pool, function, items, ahead)


def _reading_cores() -> int:
    """torchrun leaves each process one thread, which cannot decode enough for a GPU. It gets its share of the cores."""
    threads, processes = torch.get_num_threads(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if threads > 1 or processes == 1:
        return threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // processes)


def _in_order(pool: ThreadPoolExecutor, function: Callable[[T], U], items: Iterable[T], ahead: int) -> Iterator[U]:
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(_submit(pool, functools.partial(contextvars.copy_context().run, function, item)))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])  # nothing goes on writing after a failure


def _submit(pool: ThreadPoolExecutor, task: Callable[[], U]) -> Future[U]:
    """Pools take no more work once the main thread has ended, and the host's other threads may outlive it."""
    try:
        return pool.submit(task)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    done: Future[U] = Future()
    done.set_result(task())
    return done


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Keyed by process because threads do not survive a fork."""
    workers = min(threads, _MAX_WORKERS)

    def start_worker() -> None:
        torch.get_num_threads()  # torch sets a thread's count on first use, which would undo the next line
        torch.set_num_threads(threads // workers)
        # The count is per thread, but the last call also sets the default for new threads: put that back.
        restore = threading.Thread(target=torch.set_num_threads, args=(threads,))
        restore.start()
        restore.join()

    return ThreadPoolExecutor(workers, initializer=start_worker)
