import numpy as np
import pytest
import reference
import torch
from helpers import array, close, has_right_gradients, random_gmm
from scipy import special

from ivector_torch import Frames, InputError, memory_budget
from ivector_torch.core.model import Model
from ivector_torch.gmm import (
    DiagonalGMM,
    ShortlistGMM,
    UBMOptions,
    collect_statistics,
    refine_ubm,
    train_ubm,
    with_shortlists,
)
from ivector_torch.kernels import products


def parameters(gmm):
    return array(gmm.weights), array(gmm.means), array(gmm.variances)


def listed_gmm(dimension=9):
    """Gaussian 0 is on no list, and no frame chooses the last list."""
    gmm, selector = random_gmm(40, dimension), random_gmm(5, dimension)
    selector.means[-1] += 100
    lists = torch.stack([1 + torch.randperm(39)[:12] for _ in range(5)])
    return ShortlistGMM(gmm.weights, gmm.means, gmm.variances, selector, lists)


def expected_posteriors(gmm, frames):
    joint, chosen = (reference.log_joint(frames, *parameters(one)) for one in (gmm, gmm.selector))
    posteriors = np.zeros_like(joint)
    for t, listed in enumerate(gmm.lists.cpu().numpy()[chosen.argmax(1)]):
        posteriors[t, listed] = special.softmax(joint[t, listed])
    return posteriors


def clustered_frames(count):
    centres = 6 * torch.randn(16, 5, generator=torch.Generator().manual_seed(1))
    return centres[torch.randint(16, (count,))] + torch.randn(count, 5)


@pytest.mark.parametrize("way", ["tensors", "arrays", "in pieces", "masked"])
@pytest.mark.parametrize("dimension", [2, 9])
def test_statistics_match_the_reference(way, dimension, device, monkeypatch):
    monkeypatch.setattr(products, "_numpy_has_small_kernels", lambda: way == "arrays")
    if way == "in pieces":
        monkeypatch.setattr(ShortlistGMM, "block_frames", 48)
    gmm, utterances = listed_gmm(dimension).to(device), [torch.randn(n, dimension) for n in (50, 1, 0, 3000, 700, 640)]
    frames = Frames.pack(utterances).to(device)
    frames.values.requires_grad_(way == "masked")
    found, second = collect_statistics(gmm, frames), 0
    for row, values in enumerate(map(array, utterances)):
        posteriors = expected_posteriors(gmm, values) if len(values) else np.zeros((0, 40))
        centred = values[:, None] - array(gmm.means)
        assert np.allclose(array(found.counts[row]), posteriors.sum(0), atol=1e-3)
        assert np.allclose(array(found.first[row]), np.einsum("tc,tcd->cd", posteriors, centred), atol=2e-3)
        second += np.einsum("tc,tcd->cd", posteriors, centred**2)
    close(found.second, second)
    close(gmm(utterances[0].to(device)), expected_posteriors(gmm, array(utterances[0])))
    close(collect_statistics(gmm, frames, second_order=False).first, found.first)


def test_empty_utterances_and_a_small_budget_change_nothing():
    gmm, frames = listed_gmm(), Frames.pack([torch.randn(n, 9) for n in (300, 2000)])
    assert not collect_statistics(gmm, Frames.pack([torch.zeros(0, 9)] * 2)).first.any()
    with memory_budget(1e-4):
        cramped = collect_statistics(gmm.double(), frames)
    close(cramped.first, collect_statistics(gmm.float(), frames).first)


def test_statistics_are_differentiable(device):
    gmm, frames = listed_gmm(2).double().to(device), torch.randn(7, 2).double().to(device).requires_grad_()
    assert has_right_gradients(lambda x: collect_statistics(gmm, Frames(x, torch.tensor([3, 4]))).first, frames)


def test_off_the_cpu_nothing_waits_for_the_device(monkeypatch):
    monkeypatch.setattr(Model, "fingerprint", lambda self: "")
    assert collect_statistics(listed_gmm().to("meta"), Frames.pack([torch.zeros(90, 9)])).first.is_meta


def test_trained_lists_hold_nearly_all_the_posterior_of_new_frames(device):
    frames, new = (clustered_frames(count).to(device) for count in (20_000, 2000))
    gmm = train_ubm(frames, UBMOptions(components=64, shortlist=16))
    exact = refine_ubm(gmm, frames, UBMOptions(iterations=0))
    assert gmm.lists.shape == (16, 16) and type(exact) is DiagonalGMM and exact.fingerprint() != gmm.fingerprint()
    assert (gmm(new) > 1e-15).sum(1).max() <= 16
    assert (exact(new) * (gmm(new) > 1e-15)).sum(1).mean() > 0.99
    assert type(with_shortlists(gmm, frames, 64)) is DiagonalGMM


def test_lists_that_do_not_fit_their_selector_are_refused():
    gmm = listed_gmm()
    with pytest.raises(InputError, match="selector"):
        gmm.replace(lists=gmm.lists[1:])
