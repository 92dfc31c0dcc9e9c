"""The pretended GPUs refuse what CUDA refuses, and count what it would do."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, host: here + host,
        lambda here, host: here.sum(0) * here.to("cuda:1"),
        lambda here, host: here[1:].T @ host[1:],
        lambda here, host: torch.cat([host, here.clone()]),
        lambda here, host: torch.stack([here.sum(), host.sum()]),
        lambda here, host: host.sum().add_(here.sum()),
        lambda here, host: host[here.argmax(1)],
        lambda here, host: here.index_select(0, torch.tensor([0])),
        lambda here, host: here.__setitem__(torch.tensor([0, 1]), host[:2]),
        lambda here, host: torch.nn.Linear(3, 3).cuda()(host),
        lambda here, host: here.new_zeros(3) - torch.arange(3),
        lambda here, host: here.numpy(),
        lambda here, host: np.asarray(here),
        lambda here, host: here.long() @ here.long(),
        lambda here, host: torch.randn(3, generator=torch.Generator(), device="cuda"),
        lambda here, host: host.to("cuda:2"),
    ],
)
def test_a_mistake_is_caught_in_any_thread(mistake, gpus):
    host = torch.randn(3, 3)
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|device"):
        mistake(host.cuda(), host)
    with ThreadPoolExecutor(1) as pool, pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|device"):
        pool.submit(mistake, host.cuda(), host).result()


def test_what_cuda_allows_works_and_is_counted(gpus):
    host = torch.arange(6.0)
    here = host.to("cuda:1")
    with gpus.counting() as counts:
        result = (here.view(2, 3).T * host.sum())[torch.tensor([2, 0])]
    assert (counts.operations.total(), counts.waits.total()) == (2, 1)
    assert result.device == torch.device("cuda:1") and result.is_cuda and host.is_cpu
    with gpus.counting() as counts:
        assert result.tolist() == [[30, 75], [0, 45]] and len(here[here > 2]) == 3 and float(here[1]) == 1
    assert counts.waits.total() == 3


def test_a_copy_to_the_host_is_rubbish_until_it_is_waited_for(gpus):
    copy = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1, 1]


def test_memory_runs_out_and_is_freed(gpus):
    gpus.free_bytes = 6000
    first = torch.zeros(1000, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        first + 1
    del first
    assert torch.zeros(1000, device="cuda").nbytes == gpus.peak == 4000
