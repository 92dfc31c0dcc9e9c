import numpy as np
import pytest
import reference
import torch
from helpers import array, close, never_falls, random_gmm
from scipy import special

from ivector_torch import Frames, InputError
from ivector_torch.gmm import (
    UBMOptions,
    collect_statistics,
    gmm_from_posteriors,
    refine_ubm,
    statistics_from_posteriors,
    train_ubm,
)
from ivector_torch.gmm.training import GMMAccumulator


def parameters(gmm):
    return array(gmm.weights), array(gmm.means), array(gmm.variances)


@pytest.mark.parametrize("offset", [0, 300])
def test_posteriors_and_statistics_match_the_reference(offset, device):
    gmm = random_gmm(200, 12)
    gmm = gmm.replace(means=gmm.means + offset).to(device)
    utterances = [torch.randn(n, 12) + offset for n in (50, 1, 0, 47, 6000, 700)]
    joint = reference.log_joint(array(utterances[0]), *parameters(gmm))
    close(gmm(utterances[0].to(device)), special.softmax(joint, 1))
    close(gmm.log_likelihood(utterances[0].to(device)), special.logsumexp(joint, 1))
    found = collect_statistics(gmm, Frames.pack(utterances).to(device))
    counts, first, second = zip(*(reference.statistics(array(u), *parameters(gmm)) for u in utterances), strict=True)
    for row in range(len(utterances)):
        close(found.counts[row], counts[row])
        close(found.first[row], first[row])
    close(found.second, sum(second))


def test_outside_posteriors_give_the_same_statistics_and_the_same_update(device):
    gmm, frames = random_gmm(6, 3).to(device), Frames.pack([torch.randn(n, 3) for n in (400, 0, 90)]).to(device)
    found, expected = statistics_from_posteriors(gmm, frames, gmm(frames.values)), collect_statistics(gmm, frames)
    for name in ("counts", "first", "second"):
        close(getattr(found, name), getattr(expected, name))
    fitted, updated = (
        gmm_from_posteriors(frames.values, gmm(frames.values)),
        refine_ubm(gmm, frames.values, UBMOptions(iterations=1)),
    )
    close(fitted.means, updated.means)
    close(fitted.variances, updated.variances)
    with pytest.raises(InputError, match="logits"):
        statistics_from_posteriors(gmm, frames, gmm(frames.values).log())


def test_an_em_step_matches_the_reference_and_accumulators_add(device):
    gmm, frames = random_gmm(6, 3).to(device), torch.randn(5000, 3, device=device)
    accumulator = GMMAccumulator(gmm)
    for part in frames.split([1, 0, 2999, 2000]):
        accumulator.add(part)
    new = accumulator.maximize(torch.tensor(1e-9, device=device))
    counts, first, second = reference.statistics(array(frames), *parameters(gmm))
    shift = first / counts[:, None]
    close(new.weights, counts / len(frames))
    close(new.means, array(gmm.means) + shift)
    close(new.variances, second / counts[:, None] - shift**2)
    close(accumulator.objective, special.logsumexp(reference.log_joint(array(frames), *parameters(gmm)), 1).mean())


def test_training_recovers_a_mixture_and_never_loses_likelihood(device):
    means = torch.tensor([[-6.0, 0], [0, 6], [6, 0]])
    frames = means.repeat(2000, 1) + torch.randn(6000, 2)
    objectives = []
    options = UBMOptions(components=3, iterations=25, growth_iterations=1)
    gmm = train_ubm(frames.to(device), options, observe=objectives.append)
    never_falls(objectives, 1e-5)
    close(gmm.means[gmm.means[:, 0].argsort()], means, 0.02)
    close(gmm.variances, np.ones((3, 2)), 0.1)


def test_constant_and_repeated_frames_give_a_finite_model(device):
    frames = torch.cat([torch.randn(500, 3), torch.ones(500, 3)]) * torch.tensor([1, 1, 0])
    assert train_ubm(frames.to(device), UBMOptions(components=16)).log_likelihood(frames.to(device)).isfinite().all()


def test_refusals_give_the_numbers():
    with pytest.raises(InputError, match=r"ubm.components=64 needs at least 640 frames.* has 100"):
        train_ubm(torch.randn(100, 3), UBMOptions(components=64))
    with pytest.raises(InputError, match="have 5 dimensions, but the UBM has 3"):
        collect_statistics(random_gmm(4, 3), Frames.pack([torch.randn(10, 5)]))
