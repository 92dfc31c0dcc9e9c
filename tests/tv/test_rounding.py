"""Rounding the factors on a CPU gives a tensor core's error. It must move scores by under 1/100 of their spread."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import close, planted_statistics, random_gmm

from ivector_torch import Frames
from ivector_torch.core.precision import precision
from ivector_torch.distributed import World
from ivector_torch.gmm import DiagonalGMM, PrunedGMM, Statistics, collect_statistics
from ivector_torch.kernels import products
from ivector_torch.tv import Subspace, SubspaceOptions, refine_subspace, train_subspace

each_rounding = pytest.mark.parametrize("rounding", ["tf32", "bfloat16"])


def subspace_like_speechs(gmm, rank):
    """Its directions differ a hundredfold in variance, and are not the axes of w."""
    matrix = torch.randn(*gmm.means.shape, rank).mul_(torch.logspace(0, -1, rank) / rank**0.5)
    matrix = products.matmul(matrix.flatten(0, 1), torch.linalg.qr(torch.randn(rank, rank)).Q).view_as(matrix)
    return Subspace(matrix.mul_(gmm.variances.sqrt()[..., None]), gmm.variances)


def shift(vectors, exact):
    """Of the cosine scores, as a share of their spread."""
    pairs = tuple(torch.triu_indices(len(exact), len(exact), 1))
    scores, expected = (torch.corrcoef(side.cpu().double())[pairs] for side in (vectors, exact))
    return (scores - expected).std() / expected.std()


def in_both(rounding, function):
    with precision(rounding):
        rounded = function()
    with precision("exact"):
        return rounded, function()


def uneven_statistics(subspace, utterances, frames):
    """Each utterance favours some Gaussians, as a channel makes it do."""
    counts = frames * torch.randn(utterances, len(subspace.matrix), 1).softmax(1)
    first = counts * subspace.offsets(torch.randn(utterances, subspace.rank))
    return Statistics(counts[..., 0], first + (counts * subspace.variances).sqrt() * torch.randn_like(first))


@each_rounding
@pytest.mark.parametrize("frames", [300, 180_000], ids=["3 s", "half an hour"])
@pytest.mark.parametrize("halves", [1, 2], ids=["plain", "concatenated"])
def test_extraction(halves, frames, rounding, device):
    subspace = subspace_like_speechs(random_gmm(128, 20), 50)
    overlapping = [subspace.matrix + 0.02 * torch.randn_like(subspace.matrix) for _ in range(halves)]
    subspace = subspace.replace(matrix=torch.cat(overlapping, 2))
    statistics = uneven_statistics(subspace, 40, frames)
    assert 0 < shift(*in_both(rounding, lambda: subspace.to(device)(statistics))) < 0.01


def test_extraction_at_voxcelebs_sizes():
    """With few dimensions, which only lengthen the sums."""
    subspace = subspace_like_speechs(random_gmm(2048, 2), 600)
    statistics, rotated = uneven_statistics(subspace, 12, 10_000), subspace.rotated(subspace.principal_axes())
    results = [rotated.posterior(statistics, True, rounding).means for rounding in ("float32", "bfloat16")]
    assert 0 < shift(*results) < 0.01


@each_rounding
def test_a_long_recording_of_a_few_gaussians_is_not_rounded(rounding):
    subspace = subspace_like_speechs(random_gmm(128, 20), 50)
    statistics = uneven_statistics(subspace, 40, 1e7)
    statistics.counts[0, 2:], statistics.first[0, 2:] = 0, 0
    rounded, exact = in_both(rounding, lambda: subspace(statistics))
    close(rounded[1:], exact[1:], 1e-4)
    close(rounded[0], exact[0], 0.01)


@each_rounding
def test_a_model_of_kaldis_kind(rounding):
    gmm = random_gmm(128, 20)
    roots = (torch.eye(20) + 0.1 * torch.randn(128, 20, 20)).tril()
    ubm = PrunedGMM(gmm, roots, gmm.means, roots)
    subspace, frames = subspace_like_speechs(ubm, 50), Frames.pack(torch.randn(20, 200, 20) + torch.randn(20, 1, 20))
    assert 0 < shift(*in_both(rounding, lambda: subspace(collect_statistics(ubm, frames)))) < 0.01


@each_rounding
@pytest.mark.parametrize(("start", "frames"), [("spectral", 8.0), ("random", 8.0), ("spectral", 1400.0)])
def test_training(start, frames, rounding, device):
    gmm = random_gmm(128, 20)
    statistics = planted_statistics(gmm, subspace_like_speechs(gmm, 40).matrix, 600, frames)[0]
    options = SubspaceOptions(rank=40, start=start)
    rounded, exact = in_both(rounding, lambda: train_subspace(gmm.to(device), statistics, options))
    assert 0 < shift(rounded(statistics[:100]), exact(statistics[:100])) < 0.01
    close(rounded.matrix, exact.matrix, 0.02)  # on the same axes


@each_rounding
def test_adapting_with_a_prior_keeps_the_axes(rounding):
    gmm = random_gmm(128, 20)
    source = subspace_like_speechs(gmm, 40)
    statistics = planted_statistics(gmm, subspace_like_speechs(gmm, 40).matrix, 200)[0]
    options, prior = SubspaceOptions(minimum_divergence=False), (source, torch.full((128,), 500.0))
    rounded, exact = in_both(rounding, lambda: refine_subspace(source, statistics, options, prior=prior))
    close(rounded.matrix, exact.matrix, 0.01)
    close(rounded.variances, exact.variances, 0.01)


def test_processes_that_find_other_eigenvectors_add_on_the_same_axes(monkeypatch):
    gmm, once = random_gmm(128, 20), SubspaceOptions(iterations=1)
    start = subspace_like_speechs(gmm, 40)
    halves = [planted_statistics(gmm, start.matrix, 150)[0] for _ in range(2)]
    expected, axes, calls = refine_subspace(start, halves, once), start.principal_axes(), itertools.count()
    together, parts = threading.Barrier(2, timeout=20), {}

    def add(world, *tensors):
        parts[world.rank] = [tensor.clone() for tensor in tensors]
        together.wait()
        for tensor, *terms in zip(tensors, parts[0], parts[1], strict=True):
            tensor.copy_(sum(terms))
        together.wait()

    def process(rank):
        with precision("bfloat16"):
            return refine_subspace(start, halves[rank], once, World(rank, 2))

    monkeypatch.setattr(World, "add", add)
    monkeypatch.setattr(Subspace, "principal_axes", lambda self: axes.roll(next(calls), 1))
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(process, range(2)):
            close(result.matrix, expected.matrix, 0.01)


def test_training_on_a_few_long_recordings_is_not_rounded():
    gmm = random_gmm(128, 20)
    start = subspace_like_speechs(gmm, 40)
    statistics = planted_statistics(gmm, start.matrix, 10, frames=2000.0)[0]
    rounded, exact = in_both("bfloat16", lambda: refine_subspace(start, statistics, SubspaceOptions(iterations=1)))
    assert rounded.matrix.equal(exact.matrix)


@pytest.mark.parametrize("narrowest", [1, 1e-3])
def test_posteriors_in_tf32_whatever_the_features_offset_and_scale(narrowest):
    gmm, scale = random_gmm(64, 40), torch.logspace(1, 4, 40)
    gmm.variances[0] *= narrowest
    gmm = DiagonalGMM(gmm.weights, (0.3 * gmm.means + 50) * scale, gmm.variances * scale**2)
    frames = Frames.pack((torch.randn(20, 200, 40) + 0.3 * torch.randn(20, 1, 40) + 50) * scale)
    subspace = subspace_like_speechs(gmm, 30)
    moved = shift(*in_both("tf32", lambda: subspace(collect_statistics(gmm, frames))))
    assert 0 < moved < 0.002 if narrowest == 1 else moved == 0


def test_a_processor_without_bfloat16_rounds_alike(monkeypatch):
    left, right = torch.randn(100, 300), torch.randn(300, 120)
    expected = left.bfloat16().double() @ right.bfloat16().double()
    for has_it in {False, products.cpu_has_bfloat16()}:
        monkeypatch.setattr(products, "cpu_has_bfloat16", lambda has_it=has_it: has_it)
        product = products.matmul(left, right, "bfloat16")
        assert (product == expected.bfloat16()).float().mean() > 0.999


def test_tf32_keeps_ten_bits_of_each_factor():
    values = torch.tensor([[1 + 2**-10, 1 + 2**-12, -1 - 3 * 2**-12]])
    assert products.matmul(values, torch.eye(3), "tf32").tolist() == [[1 + 2**-10, 1, -1 - 2**-10]]


def test_a_gpu_uses_tf32_for_the_large_products_alone(gpus):
    gmm = random_gmm(128, 20)
    subspace, frames = subspace_like_speechs(gmm, 40).cuda(), Frames.pack(torch.randn(60, 50, 20))

    def products_with_tf32(name, wants_gradients=False):
        frames.values.requires_grad_(wants_gradients)
        with precision(name), gpus.counting() as counts:
            subspace(statistics := collect_statistics(gmm.cuda(), frames))
            if not wants_gradients:
                refine_subspace(subspace, statistics, SubspaceOptions(iterations=1))
        assert not counts.rounded and torch.backends.cuda.matmul.allow_tf32  # as the host had it
        return counts.on_tensor_cores.total()

    # Two for the statistics, two for extraction, and four for the E-step.
    assert [products_with_tf32("auto"), products_with_tf32("exact"), products_with_tf32("auto", True)] == [8, 0, 0]
