"""The cache of a run on a GPU: it writes while the device computes, and gives way when memory runs out."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import close, planted_statistics, random_gmm
from safetensors.torch import save_file

from ivector_torch import InputError
from ivector_torch.core import memory
from ivector_torch.runs.run import Cache, Entry, RunOptions, start_run
from ivector_torch.tv import Subspace, SubspaceOptions, train_subspace
from ivector_torch.tv.em import SubspaceAccumulator

ON_GPU = RunOptions(device="cuda")


def test_putting_waits_for_neither_the_device_nor_the_disk(gpus, tmp_path, monkeypatch):
    disk_is_ready, save = threading.Event(), save_file
    monkeypatch.setattr(
        "ivector_torch.runs.run.save_file", lambda *arguments: disk_is_ready.wait(20) and save(*arguments)
    )
    values, notes = torch.arange(6.0, device="cuda").view(2, 3), [1]
    with start_run(ON_GPU, tmp_path, False) as run:
        with gpus.counting() as counts:
            run.cache.put("a", Entry({"values": values.T}, notes))
        assert not counts.waits and run.cache.has("a") and not Cache(tmp_path).has("a")
        values.zero_(), notes.append(2)
        disk_is_ready.set()
    stored = Cache(tmp_path).get("a")
    assert stored.tensors["values"].tolist() == [[0, 3], [1, 4], [2, 5]] and stored.notes == [1]


def test_the_last_checkpoint_is_the_one_that_stays(device, tmp_path):
    with start_run(RunOptions(device=str(device)), tmp_path, False) as run:
        for step in range(20):
            run.cache.put("checkpoint", Entry({"values": torch.full((100_000 // (1 + step),), step)}))
        assert run.cache.get("checkpoint").tensors["values"][0] == 19


def test_a_failed_write_ends_the_run_with_its_cause(gpus, tmp_path):
    (tmp_path / "statistics").touch()
    with pytest.raises(OSError, match="statistics"), start_run(ON_GPU, tmp_path, False) as run:
        run.cache.put("statistics/a", Entry({"values": torch.ones(3, device="cuda")}))


def test_the_m_step_gets_the_caches_memory_and_then_takes_smaller_blocks(gpus, tmp_path):
    gmm, matrix = random_gmm(64, 4), torch.randn(64, 4, 30)
    statistics = planted_statistics(gmm, matrix, 50)[0]
    with start_run(ON_GPU, tmp_path, False) as run:
        accumulator = SubspaceAccumulator(Subspace(matrix, gmm.variances).cuda())
        accumulator.add(statistics)
        expected = accumulator.maximize().matrix.cpu()
        run.cache.put("a", Entry({"values": torch.ones(2**18, device="cuda")}))
        gpus.free_bytes = gpus.used + 1000
        close(accumulator.maximize().matrix, expected)
        assert memory._halvings == 0 and run.cache.get("a").tensors["values"].sum() == 2**18
        gpus.free_bytes = gpus.used + 4 * matrix.nbytes + 100_000
        close(accumulator.maximize().matrix, expected)
        assert memory._halvings > 0


@pytest.mark.parametrize("start", ["spectral", "random"])
def test_training_fits_wherever_it_would_without_the_cache(start, gpus, tmp_path):
    gmm, matrix = random_gmm(16, 4), torch.randn(16, 4, 6)
    statistics, options = planted_statistics(gmm, matrix, 50)[0], SubspaceOptions(rank=6, start=start)
    expected = train_subspace(gmm.cuda(), statistics, options).matrix.cpu()
    with start_run(ON_GPU, tmp_path, False) as run:
        run.cache.put("a", Entry({"values": torch.ones(gpus.peak, dtype=torch.uint8, device="cuda")}))
        gpus.free_bytes = gpus.used + 4 * matrix.nbytes
        close(train_subspace(gmm, statistics, options).matrix, expected)
        assert memory._halvings == 0 and run.cache.get("a").tensors["values"].is_cpu


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"),
    ],
)
def test_memory_that_never_suffices_is_named_with_the_keys(error, gpus, tmp_path):
    attempts = []

    @memory.shrinking
    def failing():
        attempts.append(memory.batch_size(1, torch.device("cuda")))
        raise error

    with pytest.raises(InputError, match="ran out of memory; lower memory="), start_run(ON_GPU, tmp_path, False):
        failing()
    assert attempts == [4096 >> halvings for halvings in range(9)]


@pytest.mark.parametrize(("failures", "halvings"), [(1, 0), (3, 2)])
def test_fft_plans_are_freed_before_batches_are_halved(failures, halvings, gpus):
    plans_at_the_start = []

    @memory.shrinking
    def transform():
        plans_at_the_start.append(gpus.fft_plans[1].size)
        gpus.fft_plans[1].size += 2
        if len(plans_at_the_start) <= failures:
            raise RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR")

    transform()
    assert plans_at_the_start == [0] * (1 + failures) and memory._halvings == halvings


def test_threads_that_run_out_of_memory_together_halve_once(gpus):
    together = threading.Barrier(4, timeout=20)

    @memory.shrinking
    def work(_):
        if not memory._halvings:
            together.wait()
            raise torch.OutOfMemoryError

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert memory._halvings == 1
