"""Batched forms against one item at a time."""

import numpy as np
import pytest
import torch
from helpers import array, close, random_gmm

from ivector_torch.core.linalg import seeded_normal
from ivector_torch.core.memory import send_all
from ivector_torch.core.model import tensors_of
from ivector_torch.frontend import EnergyDetector
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions, KaldiVadOptions
from ivector_torch.gmm.training import _split
from ivector_torch.kernels.densities import Groups


@pytest.fixture
def waveforms():
    """Floats and integers with pauses, one with digital silence inside, and one that is shorter than a frame."""
    sounds = [torch.randn(n) * (0.001 + torch.arange(n).div(1500).sin() ** 8) / 5 for n in (9000, 9841, 8080, 9999, 90)]
    sounds[2][2000:4000] = 0
    return [(32767 * one).short() if row % 2 else one for row, one in enumerate(sounds)]


@pytest.mark.parametrize(("items", "used"), [(0, 1), (3, 9), (700, 1), (700, 9), (4000, 4)])
def test_each_row_meets_its_groups_matrix(items, used, gpu):
    owners, rows, matrices = 8 - torch.randint(used, (items,)), torch.randn(items, 3), torch.randn(9, 3, 2)
    expected = np.einsum("pk,pkm->pm", array(rows), array(matrices[owners]))
    for device in ("cpu", gpu):
        groups = Groups(owners.to(device), 9)
        parts = zip(groups.keys, groups.split(rows.to(device)[groups.items]), strict=True)
        found = torch.cat([(part @ matrices.to(device)[key]).flatten(0, -2) for key, part in parts])
        np.testing.assert_allclose(array(found[groups.slots]), expected, atol=1e-5)
        assert groups.is_filled.sum() == items and groups.is_filled[groups.slots].all()


@pytest.mark.parametrize("power", [0, 1, 8])
def test_splitting_halves_the_heaviest_gaussian_each_time(power):
    gmm = random_gmm(7, 2)
    gmm = gmm.replace(weights=gmm.weights**power / (gmm.weights**power).sum())
    weights, means, variances = (list(array(part)) for part in (gmm.weights, gmm.means, gmm.variances))
    for direction in array(seeded_normal(13, gmm.means, 13, 2).sign())[7:]:
        old = np.argmax(weights)
        shift, weights[old] = direction * np.sqrt(variances[old] / 2), weights[old] / 2
        weights, variances, means = [*weights, weights[old]], [*variances, variances[old]], [*means, means[old] + shift]
        means[old] = means[old] - shift
    for found, expected in zip(tensors_of(_split(gmm, 13, 0)), (weights, means, variances), strict=True):
        close(found, expected, 1e-6)


@pytest.mark.parametrize("options", [{}, {"snip_edges": False}, {"snip_edges": False, "frame_shift": 40}])
def test_kaldis_features_do_not_depend_on_the_batch(options, waveforms):
    mfcc = KaldiMfccOptions(**options)
    frontend = KaldiFrontend(KaldiFrontendOptions(statics=13, mfcc=mfcc, vad=KaldiVadOptions()))
    for speech in (None, [torch.rand(-(-len(one) // 160)) > 0.3 for one in waveforms]):
        together = frontend(waveforms, speech)
        alone = [frontend([one], speech and [speech[row]]).values for row, one in enumerate(waveforms)]
        assert together.lengths.tolist() == list(map(len, alone)) and together.lengths.bool().tolist() == [
            1,
            1,
            1,
            1,
            0,
        ]
        close(together.values, torch.cat(alone))
    close(frontend.mfcc(waveforms[1]), frontend.mfcc(waveforms[1] / 32768))


@pytest.mark.parametrize("rate", [8000, 11025])
def test_the_energy_detector_does_not_depend_on_the_batch(rate, waveforms):
    detector = EnergyDetector(hangover=1)
    for waveform, decisions in zip(waveforms, detector(waveforms, rate), strict=True):
        assert decisions.equal(detector.decide(detector.speech_scores([waveform], rate)[0]))
        assert len(waveform) < 100 or 0.2 < decisions.float().mean() < 0.9


def test_a_list_is_sent_in_its_order_and_with_its_gradients(waveforms, gpu):
    given = [waveforms[0].requires_grad_(), waveforms[1], waveforms[2].to(gpu), waveforms[3], waveforms[4].to("cuda:0")]
    sent = send_all(given, given[2].device, torch.float32)
    for found, expected in zip(sent, waveforms, strict=True):
        assert found.device == given[2].device and found.cpu().equal(expected.float())
    sent[0].sum().backward()
    assert given[0].grad.eq(1).all() and sent[2] is given[2]
