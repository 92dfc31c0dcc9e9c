import copy

import numpy as np
import pytest
import reference
import torch
from helpers import array, close, has_right_gradients, never_falls, planted_statistics, random_gmm
from scipy.linalg import subspace_angles

from ivector_torch import Frames, InputError, memory_budget
from ivector_torch.adaptation import AdaptOptions, adapt_subspace
from ivector_torch.gmm import Statistics, collect_statistics
from ivector_torch.kernels.symmetric import SymmetricBatch
from ivector_torch.tv import Subspace, SubspaceOptions, refine_subspace, train_subspace
from ivector_torch.tv.em import SubspaceAccumulator, random_subspace

PUBLISHED = SubspaceOptions(damping=0)


def problem(device, components=12, dimension=5, rank=4, utterances=300):
    gmm, matrix = random_gmm(components, dimension), 0.5 * torch.randn(components, dimension, rank) / rank**0.5
    statistics, _ = planted_statistics(gmm, matrix, utterances)
    return gmm.to(device), Subspace(matrix, gmm.variances).to(device), statistics.to(device)


def expected_ivectors(subspace, statistics):
    model = array(subspace.matrix), array(subspace.variances)
    pairs = zip(array(statistics.counts), array(statistics.first), strict=True)
    return np.array([reference.latent_posterior(n, f, *model)[0] for n, f in pairs])


# The last size is large enough for several blocks and for the oneDNN path.
@pytest.mark.parametrize("sizes", [(3, 2, 1, 20), (12, 5, 16, 40), (12, 5, 37, 60), (48, 12, 130, 70)])
@pytest.mark.parametrize("minimum_divergence", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_extraction_and_em_match_the_reference(sizes, minimum_divergence, plain, device, monkeypatch):
    if plain:  # the form that CUDA and gradients use
        monkeypatch.setattr(Subspace, "matrix_form", SymmetricBatch)
    _, subspace, statistics = problem(device, *sizes)
    close(subspace(statistics), expected_ivectors(subspace, statistics))
    accumulator = SubspaceAccumulator(subspace)
    accumulator.add(statistics)
    new = accumulator.maximize(SubspaceOptions(minimum_divergence=minimum_divergence, variance_floor=1e-6))
    inputs = statistics.counts, statistics.first, statistics.second, subspace.matrix, subspace.variances
    matrix, variances, objective = reference.subspace_em(*map(array, inputs), minimum_divergence)
    close(new.matrix, matrix)
    close(new.variances, variances)
    close(accumulator.objective, objective / float(statistics.counts.sum()), 1e-5)


@pytest.mark.parametrize("start", ["random", "spectral"])
@pytest.mark.parametrize("minimum_divergence", [False, True])
def test_em_never_loses_and_recovers_a_planted_subspace(start, minimum_divergence, device):
    gmm, planted, statistics = problem(device, utterances=2000)
    objectives = []
    options = SubspaceOptions(rank=4, iterations=12, start=start, minimum_divergence=minimum_divergence)
    found = train_subspace(gmm, statistics, options, observe=objectives.append)
    never_falls(objectives)
    assert subspace_angles(*(array(s.matrix.flatten(0, 1)) for s in (found, planted))).max() < 0.1
    close(found.variances, gmm.variances, 0.05)


def test_batches_and_the_memory_budget_do_not_change_the_result(device):
    _, subspace, statistics = problem(device)
    whole = refine_subspace(subspace, statistics)
    pieces = [statistics[:7], statistics[7:7], statistics[7:]]
    pieces = [Statistics(p.counts, p.first, statistics.second / 3) for p in pieces]
    with memory_budget(1e-4):
        assert subspace.batch_size < 30
        close(refine_subspace(subspace, pieces).matrix, whole.matrix)
    close(subspace(statistics[5:6]), subspace(statistics)[5:6])


def test_training_gives_the_same_without_keeping_the_gram_matrices(device, monkeypatch):
    _, subspace, statistics = problem(device, rank=37)
    kept = refine_subspace(subspace, statistics)
    monkeypatch.setattr("ivector_torch.tv.subspace._LARGE_GRAM", 0)
    SubspaceAccumulator(subspace).add(statistics)
    assert "StripBatch" not in subspace._derived_values
    assert torch.equal(refine_subspace(subspace, statistics).matrix, kept.matrix)


def test_a_starved_gaussian_keeps_its_rows_and_variances_are_floored(device):
    _, subspace, statistics = problem(device)
    statistics.counts[:, 0], statistics.first[:, :2], statistics.second[:2] = 0, 0, 0
    new = refine_subspace(subspace, statistics, SubspaceOptions(iterations=2, minimum_divergence=False))
    assert torch.equal(new.matrix[0], subspace.matrix[0]) and torch.equal(new.variances[0], subspace.variances[0])
    close(new.variances[1], 0.1 * subspace.variances[1])


def test_more_rank_than_utterances_stays_finite(device):
    gmm, _, statistics = problem(device, utterances=5)
    assert train_subspace(gmm, statistics, SubspaceOptions(rank=40, iterations=8))(statistics).isfinite().all()


def test_derived_tensors_follow_the_buffers(device):
    gmm, subspace, statistics = problem(device)
    other = random_subspace(gmm, 4)
    other(statistics)
    other.load_state_dict(subspace.state_dict())
    close(other(statistics), subspace(statistics))
    close(copy.deepcopy(other).double()(statistics), expected_ivectors(subspace, statistics), 1e-6)


def test_extraction_is_differentiable(device):
    gmm = random_gmm(3, 2).double().to(device)
    subspace = Subspace(torch.randn(3, 2, 20).to(gmm.means), gmm.variances)
    frames = torch.randn(9, 2).to(gmm.means).requires_grad_()
    assert has_right_gradients(lambda x: subspace(collect_statistics(gmm, Frames(x, torch.tensor([4, 5])))), frames)


def test_gradients_reach_the_subspace(device):
    _, subspace, statistics = problem(device, 3, 2, 18, 4)
    matrix = subspace.matrix.double().requires_grad_()
    assert has_right_gradients(lambda t: Subspace(t, subspace.variances.double())(statistics), matrix, fast_mode=True)


def test_mismatches_are_refused():
    gmm, subspace, statistics = problem("cpu")
    with pytest.raises(InputError, match="another UBM"):
        random_subspace(gmm, 3)(collect_statistics(random_gmm(12, 5), Frames.pack([torch.randn(9, 5)])))
    with pytest.raises(InputError, match=r"12 × 4 .* 12 × 5"):
        subspace(Statistics(statistics.counts, statistics.first[..., :4]))
    with pytest.raises(InputError, match="not a generator"):
        refine_subspace(subspace, iter([statistics]))
    with pytest.raises(InputError, match="second-order"):
        refine_subspace(subspace, statistics[:10])


def test_iterative_starts_from_the_source_and_leaves_it_unchanged(device):
    gmm, source, _ = problem(device)
    *_, new = problem(device)
    before = copy.deepcopy(source)
    adapted = adapt_subspace(source, gmm, new, AdaptOptions(method="iterative", iterations=1), PUBLISHED)
    inputs = new.counts, new.first, new.second, before.matrix, before.variances
    matrix, variances, _ = reference.subspace_em(*map(array, inputs), minimum_divergence=True)
    close(adapted.matrix, matrix)
    close(adapted.variances, variances)
    assert torch.equal(source.matrix, before.matrix) and torch.equal(source.variances, before.variances)


@pytest.mark.parametrize(("method", "rank", "total"), [("concat", None, 8), ("concat", 2, 6), ("combined", None, 8)])
@pytest.mark.parametrize("training", [PUBLISHED, SubspaceOptions()], ids=["published", "damped"])
def test_a_concatenated_subspace_has_one_joint_posterior(method, rank, total, training, device):
    gmm, source, _ = problem(device)
    *_, new = problem(device)
    adapted = adapt_subspace(source, gmm, new, AdaptOptions(method=method, rank=rank), training)
    assert adapted.rank == total and torch.equal(adapted.matrix[..., :4], source.matrix)
    close(adapted(new), expected_ivectors(adapted, new))
    alone = Subspace(source.matrix, adapted.variances)(new)
    assert (adapted(new)[:, :4] - alone).abs().max() > 0.1
    if method == "combined":
        iterative = adapt_subspace(source, gmm, new, AdaptOptions(method="iterative"), training)
        close(adapted.matrix[..., 4:], iterative.matrix)
        close(adapted.variances, iterative.variances)
    assert not torch.equal(adapted.variances, source.variances)
    kept = adapt_subspace(source, gmm, new, AdaptOptions(method=method, variances="source"), training)
    assert torch.equal(kept.variances, source.variances)
