"""Each library that can stand behind a product or a spectrum gives what float64 NumPy does."""

import numpy as np
import pytest
import torch
from helpers import array, close

from ivector_torch.kernels import products
from ivector_torch.kernels import signals as spectra


@pytest.mark.parametrize("library", ["torch", "openblas", "onednn"])
def test_products_of_any_layout(library, monkeypatch):
    if library == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "_prefers_openblas", lambda: library == "openblas")
    monkeypatch.setattr(products, "_HAS_ONEDNN", library == "onednn")
    monkeypatch.setattr(products, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(products, "_LEAST_FOR_ONEDNN", 1)
    wide = torch.randn(3, 40, 60)
    lefts = (
        wide[0, :20, :30],
        wide[1, :30, :20].T,
        wide[2, ::2, ::2],
        wide[0, 0].unfold(0, 30, 1)[:20],
        wide[:, :20, :30],
    )
    for left in lefts:
        for right in (wide[:, :30, :7], wide[:, :7, :30].mT, wide[1, :30, ::3], wide[1, :30, :7]):
            close(products.matmul(left, right), array(left) @ array(right))


@pytest.mark.parametrize("is_tuned", [False, True])
def test_spectra(is_tuned):
    signals = torch.randn(3, 96)
    expected = np.fft.rfft(array(signals), 128)
    with torch.set_grad_enabled(not is_tuned):
        found = spectra.long_transform(signals, 128)
        close(spectra.magnitudes(found[:, 3:20]), np.abs(expected[:, 3:20]))
        close(spectra.logarithms(signals.abs()[:, ::2]), np.log(np.abs(array(signals))[:, ::2]))
        close(spectra.powers(found), np.abs(expected) ** 2)
        close(spectra.long_inverse(found)[:, :96], array(signals))
