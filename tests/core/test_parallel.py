"""The pool of threads gives one thread's results, and works from any thread of the host."""

import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from helpers import ROOT, close, random_gmm

from ivector_torch import Frames
from ivector_torch.core import parallel
from ivector_torch.gmm import collect_statistics
from ivector_torch.runs.run import RunOptions, start_run


def test_the_thread_pool_gives_one_threads_result_and_leaves_new_threads_alone():
    gmm, frames = random_gmm(64, 10), Frames.pack([torch.randn(9000, 10) for _ in range(6)])
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(1) as caller:  # its thread count is its own
        caller.submit(torch.get_num_threads).result()
        found = []
        for count in (1, 3):
            caller.submit(torch.set_num_threads, count).result()
            found.append(caller.submit(collect_statistics, gmm, frames).result())
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == 3
        caller.submit(torch.set_num_threads, threads).result()
    close(found[0].first, found[1].first, 1e-6)


def test_small_trainings_run_at_once_and_are_recorded_in_their_own_order(tmp_path, monkeypatch):
    start, last_has_ended = random_gmm(4, 3), threading.Event()

    def train(index, run):
        def step(gmm, observe):
            observe(float(index))
            return gmm.replace(means=gmm.means + index)

        assert index or last_has_ended.wait(20)
        trained = run.iterate(f"view {index}", str(index), 2, lambda: start, step)
        last_has_ended.set()
        return trained

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(parallel, "_pool", lambda *_: ThreadPoolExecutor(2))
    with start_run(RunOptions(device="cpu"), tmp_path, False) as run:
        first, second = run.side_by_side("views", [functools.partial(train, index) for index in range(2)])
    close(second.means - 2, first.means)
    assert list(run.console.objectives.items()) == [("view 0", [0.0, 0.0]), ("view 1", [1.0, 1.0])]


def test_it_works_from_its_own_readers_and_after_the_main_thread_has_ended():
    program = """
import threading, torch
from ivector_torch.core.parallel import map_blocks, read_ahead

def total(count):
    with torch.no_grad():
        return sum(map_blocks(abs, range(count), torch.device("cpu")))

def nested():
    with torch.no_grad():
        return list(map_blocks(lambda count: sum(read_ahead(total, [count] * 2, 2)), [3, 4], torch.device("cpu")))

def late():
    threading.main_thread().join()
    print(nested())

torch.set_num_threads(2)
print(nested())
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True, timeout=120) == "[6, 12]\n" * 2
