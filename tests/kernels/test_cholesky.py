import numpy as np
import pytest
import torch
from helpers import array, close

from ivector_torch.kernels import products
from ivector_torch.kernels.symmetric import StripBatch, SymmetricBatch, system_blocks


@pytest.fixture(autouse=True, params=["tensors", "arrays"])
def operands(request, monkeypatch):
    monkeypatch.setattr(products, "_numpy_has_small_kernels", lambda: request.param == "arrays")
    with torch.no_grad():
        yield


def systems(device, rank, sides, condition=100.0):
    rotations = torch.linalg.qr(torch.randn(3, rank, rank).double()).Q
    matrices = (rotations * torch.logspace(0, np.log10(condition), rank) @ rotations.mT).float().to(device)
    return matrices, torch.randn(3, rank, sides, device=device)


@pytest.fixture(params=[StripBatch, SymmetricBatch])
def packed(request):
    def pack(matrices):
        batch = request.param.zeros(*matrices.shape[:2], matrices)
        if request.param is SymmetricBatch:
            batch.storage += matrices
        for index in getattr(batch, "indices", ()):
            batch.strip(index).copy_(matrices[:, 16 * index : 16 * index + 16, 16 * index :])
        return batch

    return pack


def solved(batch, right):
    return batch.solve_rows(right.mT, torch.empty_like(right.mT, memory_format=torch.contiguous_format))


# The last rank is large enough for products to be cut into pieces.
@pytest.mark.parametrize("rank", [1, 15, 16, 17, 50, 300])
@pytest.mark.parametrize("sides", [1, 5, 16, 39])
def test_every_result_matches_float64(rank, sides, packed, device):
    matrices, right = systems(device, rank, sides)
    inverse = np.linalg.inv(array(matrices))
    solution = inverse @ array(right)
    found, batch = solved(packed(matrices), right), packed(matrices)
    assert found.definite.all()
    close(found.values.mT, solution)
    close(found.quadratic_forms, (solution * array(right)).sum(1))
    assert np.allclose(array(found.pivots.log().sum(1)), np.linalg.slogdet(array(matrices))[1] / 2, atol=1e-3)
    close(batch.solve(right[..., 0], into_second_moments=True).values, solution[..., 0])
    close(batch.dense(), inverse + solution[..., :1] @ solution[..., :1].swapaxes(1, 2))


@pytest.mark.parametrize("form", [StripBatch, SymmetricBatch])
@pytest.mark.parametrize("transient", [False, True])
def test_gram_matrices_and_their_sums_match_float64(form, transient, device):
    matrix, variances, weights = (torch.rand(shape, device=device) + 0.5 for shape in ((5, 3, 37), (5, 3), (4, 5)))
    expected = np.einsum("bc,cdr,cd,cds->brs", *map(array, (weights, matrix, 1 / variances, matrix))) + np.eye(37)
    sums, total = form.gram(matrix, variances, transient).weighted_sums(weights), form.zeros(5, 37, matrix)
    sums.add_identity(1)
    total.add_weighted_sums(weights, sums)
    close(sums.dense(), expected)
    close(total[1:].dense(), np.einsum("bc,brs->crs", array(weights), expected)[1:])


def test_a_bad_condition_costs_no_more_than_with_lapack(packed, device):
    matrices, right = systems(device, 100, 4, condition=1e5)
    exact = torch.linalg.solve(matrices.double(), right.double())
    lapack = torch.cholesky_solve(right, torch.linalg.cholesky(matrices))
    assert (solved(packed(matrices), right).values.mT - exact).norm() < 3 * (lapack - exact).norm()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", [-1e3, float("nan"), -float("inf")])
@pytest.mark.parametrize("row", [0, 20, 39])
def test_a_matrix_that_is_not_definite_is_marked_and_spoils_no_other(fault, row, packed, device):
    matrices, right = systems(device, 40, 2)
    expected = torch.linalg.solve(matrices.double(), right.double())
    matrices[1, row, row] = fault
    found = solved(packed(matrices), right)
    assert found.definite.tolist() == [True, False, True]
    close(found.values.mT[::2], expected[::2])
    close(packed(matrices).solve(right[..., 0], into_second_moments=True).values[::2], expected[::2, :, 0])


@pytest.mark.parametrize("sizes", [(16, 600, 640), (72, 600, 64), (16, 2000, 100), (400, 16, 16), (16, 0, 32)])
def test_numpy_only_sees_products_that_openblas_keeps_on_one_thread(sizes, monkeypatch):
    rows, inner, columns = sizes
    left, right = (np.random.default_rng(0).random(shape) for shape in ((2, rows, inner), (inner, columns)))
    expected, matmul, seen = left @ right, np.matmul, []
    monkeypatch.setattr(products, "_prefers_openblas", lambda: False)  # then OpenBLAS may have several threads
    monkeypatch.setattr(np, "matmul", lambda a, b, out: seen.append(out[0].size * inner) or matmul(a, b, out=out))
    products.products(left, right, out := np.full_like(expected, np.nan))
    assert np.allclose(out, expected) and max(seen) <= 100**3


@pytest.mark.parametrize("count", [0, 1, 7, 256, 1025])
def test_blocks_cover_every_system_once(count):
    blocks = system_blocks(count, 400, torch.device("cpu"))
    assert [index for block in blocks for index in range(count)[block]] == list(range(count))
