import numpy as np
import pytest
import torch
from helpers import array, close

from ivector_torch import thin
from ivector_torch.tv.cholesky import Cholesky, system_blocks
from ivector_torch.tv.triangles import Triangles, strip_rows


@pytest.fixture(autouse=True, params=["tensors", "arrays"])
def operands(request, monkeypatch):
    monkeypatch.setattr(thin, "_numpy_has_small_kernels", lambda: request.param == "arrays")
    with torch.no_grad():
        yield


def systems(device, rank, sides, condition=100.0):
    rotations = torch.linalg.qr(torch.randn(3, rank, rank).double()).Q
    matrices = (rotations * torch.logspace(0, np.log10(condition), rank) @ rotations.mT).float().to(device)
    return matrices, torch.randn(3, rank, sides, device=device)


def packed(matrices):
    return Triangles([matrices[:, rows, rows.start :].clone() for rows in strip_rows(matrices.shape[1])])


# The last rank is large enough for products to be cut into pieces.
@pytest.mark.parametrize("rank", [1, 15, 16, 17, 50, 300])
@pytest.mark.parametrize("sides", [1, 5, 16, 39])
def test_every_result_matches_float64(rank, sides, device):
    matrices, right = systems(device, rank, sides)
    inverse = np.linalg.inv(array(matrices))
    solution = inverse @ array(right)
    factors, moments = Cholesky(packed(matrices), right), packed(matrices)
    assert factors.definite.all()
    close(factors.solve(), solution)
    close(factors.quadratic_forms, (solution * array(right)).sum(1))
    assert np.allclose(array(factors.half_log_determinants), np.linalg.slogdet(array(matrices))[1] / 2, atol=1e-3)
    close(factors.second_moments(moments), solution)
    close(moments.dense(), inverse + solution @ solution.swapaxes(1, 2))


def test_a_bad_condition_costs_no_more_than_with_lapack(device):
    matrices, right = systems(device, 100, 4, condition=1e5)
    exact = torch.linalg.solve(matrices.double(), right.double())
    lapack = torch.cholesky_solve(right, torch.linalg.cholesky(matrices))
    assert (Cholesky(packed(matrices), right).solve() - exact).norm() < 3 * (lapack - exact).norm()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", [-1e3, float("nan"), -float("inf")])
@pytest.mark.parametrize("row", [0, 20, 39])
def test_a_matrix_that_is_not_definite_is_marked_and_spoils_no_other(fault, row, device):
    matrices, right = systems(device, 40, 2)
    expected = torch.linalg.solve(matrices.double(), right.double())
    matrices[1, row, row] = fault
    factors = Cholesky(packed(matrices), right)
    assert factors.definite.tolist() == [True, False, True]
    close(factors.solve()[::2], expected[::2])
    close(factors.second_moments(packed(matrices))[::2], expected[::2])


@pytest.mark.parametrize("sizes", [(16, 600, 640), (72, 600, 64), (16, 2000, 100), (400, 16, 16), (16, 0, 32)])
def test_numpy_only_sees_products_that_openblas_keeps_on_one_thread(sizes, monkeypatch):
    rows, inner, columns = sizes
    left, right = (np.random.default_rng(0).random(shape) for shape in ((2, rows, inner), (inner, columns)))
    expected, matmul, seen = left @ right, np.matmul, []
    monkeypatch.setattr(np, "matmul", lambda a, b, out: seen.append(out[0].size * inner) or matmul(a, b, out=out))
    thin.products(left, right, out := np.full_like(expected, np.nan))
    assert np.allclose(out, expected) and max(seen) <= 100**3


@pytest.mark.parametrize("count", [0, 1, 7, 256, 1025])
def test_blocks_cover_every_system_once(count):
    blocks = system_blocks(count, 400, torch.device("cpu"))
    assert [index for block in blocks for index in range(count)[block]] == list(range(count))
