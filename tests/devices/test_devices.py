"""The GPU path, as far as it can be checked without one. Meta tensors hold no values, so reading one fails."""

import pytest
import torch
from helpers import close, planted_statistics, random_gmm

from ivector_torch import Frames, InputError
from ivector_torch.core import memory
from ivector_torch.core.model import Model
from ivector_torch.frontend import Frontend, FrontendOptions, resample
from ivector_torch.gmm import collect_statistics
from ivector_torch.gmm.training import GMMAccumulator
from ivector_torch.tv import Subspace, SubspaceOptions, refine_subspace
from ivector_torch.tv.em import SubspaceAccumulator


def test_the_batch_kernels_stay_on_the_device_and_never_wait_for_it(monkeypatch):
    monkeypatch.setattr(Model, "fingerprint", lambda self: "")  # read once per model, not per batch
    options = FrontendOptions(drop_quietest=0.2, normalize=("mean", "sliding_mean", "warp", "mva", "heq"))
    waveforms = [torch.zeros(9000, dtype=torch.int16), resample(torch.zeros(4000, device="meta"), 8000, 16000)]
    values, lengths, _ = Frontend(options).to("meta").padded(waveforms)
    assert values.is_meta and lengths.is_meta and values.shape[::2] == (2, options.dimension)

    gmm, frames = random_gmm(8, 3).to("meta"), Frames.pack([torch.zeros(n, 3) for n in (90, 80, 5)])
    GMMAccumulator(gmm).add(frames.values.to("meta"))
    statistics = collect_statistics(gmm, frames)
    subspace = Subspace(torch.zeros(8, 3, 20), torch.ones(8, 3)).to("meta")
    SubspaceAccumulator(subspace).add(statistics)
    assert subspace(statistics).is_meta and subspace(statistics).shape == (3, 20)


def test_batches_shrink_when_memory_runs_out_and_nothing_is_counted_twice(monkeypatch, device):
    gmm, matrix = random_gmm(6, 4), torch.randn(6, 4, 3)
    statistics, subspace = planted_statistics(gmm, matrix, 5000)[0], Subspace(matrix, gmm.variances).to(device)
    form = type(SubspaceAccumulator(subspace).moments)
    expected, accumulate = (
        refine_subspace(subspace, statistics, SubspaceOptions(iterations=2)),
        form.add_weighted_sums,
    )
    room = 40

    def cramped(self, weights, *arguments):
        accumulate(self, weights, *arguments)
        if len(weights) > room:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(memory, "_halvings", 0)
    monkeypatch.setattr(form, "add_weighted_sums", cramped)
    close(refine_subspace(subspace, statistics, SubspaceOptions(iterations=2)).matrix, expected.matrix)
    assert 20 < torch.no_grad()(lambda: subspace.batch_size)() <= 40
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        refine_subspace(subspace, statistics)
    assert 20 < torch.no_grad()(lambda: subspace.batch_size)() <= 40


@pytest.mark.parametrize(
    ("capability", "is_usable"), [((7, 0), False), ((6, 1), False), ((11, 0), False), ((8, 6), True), ((13, 0), True)]
)
def test_a_gpu_that_torch_has_no_kernels_for_is_passed_over(capability, is_usable, gpus):
    gpus.capability = capability
    if is_usable:
        assert memory.choose_device("auto") == torch.device("cuda:0")
        return
    with pytest.warns(UserWarning, match="no kernels for this GPU, a pretended GPU, so the CPU is used"):
        assert memory.choose_device("auto") == torch.device("cpu")
    with pytest.raises(InputError, match=r"no kernels .* use device=cpu"):
        memory.choose_device("cuda")


def test_cuda_without_an_index_is_the_current_gpu(gpus):
    with torch.cuda.device(1):
        assert memory.choose_device(torch.device("cuda")) == memory.choose_device(1) == torch.device("cuda:1")
