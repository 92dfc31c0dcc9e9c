"""The full-covariance UBM against float64 equations, and Kaldi's recipe as a whole."""

import numpy as np
import pytest
import reference
import torch
from helpers import array, close, metrics_of, never_falls, train_with
from scipy import special, stats

from ivector_torch import Frames, InputError, IVectorSystem
from ivector_torch.frontend import KaldiFrontend
from ivector_torch.gmm import PrunedGMM, UBMOptions, refine_ubm, train_ubm

FULL = UBMOptions(components=25, covariance="full", iterations=1)
SIZES = "ubm.components=12", "tv.rank=20"


@pytest.fixture
def mixture():
    """The weights, means and covariances of 25 Gaussians in 4 dimensions, and 3,000 of their frames."""
    roots = 0.7 * torch.eye(4) + 0.3 * torch.randn(25, 4, 4).tril(-1)
    weights, means = torch.full((25,), 1 / 25), 1.5 * torch.randn(25, 4)
    drawn = torch.randint(25, (3000,))
    return (weights, means, roots @ roots.mT), means[drawn] + (roots[drawn] @ torch.randn(3000, 4, 1))[..., 0]


def aligned(frames, weights, means, covariances):
    """The pruned posteriors [N, C], and each frame's log-likelihood under its 20 best Gaussians."""
    rough = reference.log_joint(frames, weights, means, np.diagonal(covariances, 0, 1, 2))
    densities = [stats.multivariate_normal.logpdf(frames, *pair) for pair in zip(means, covariances, strict=True)]
    joint = np.where(rough >= np.sort(rough)[:, [-20]], np.log(weights) + np.array(densities).T, -np.inf)
    posteriors = special.softmax(joint, 1)
    posteriors[posteriors < 0.025] = 0
    return posteriors / posteriors.sum(1, keepdims=True), special.logsumexp(joint, 1)


def test_an_iteration_matches_the_equations(mixture, device):
    (parts, frames), objectives = mixture, []
    updated = refine_ubm(PrunedGMM.of(*parts).to(device), frames, FULL, observe=objectives.append)
    posteriors, log_likelihoods = aligned(x := array(frames), *map(array, parts))
    counts = posteriors.sum(0)
    covariances = np.array([np.cov(x.T, aweights=column, bias=True) for column in posteriors.T])
    share = (counts / (counts + 4))[:, None, None]
    close(objectives, [log_likelihoods.mean()])
    close(updated.selector.weights, counts / 3000, 1e-3)
    close(updated.means, posteriors.T @ x / counts[:, None], 1e-3)
    inverses = np.linalg.inv(covariances * (share + (1 - share) * np.eye(4)))
    close(updated.precision_roots @ updated.precision_roots.mT, inverses, 1e-3)


@pytest.mark.parametrize("gradients", [False, True], ids=["tuned", "plain"])
def test_the_statistics_are_whitened_by_each_covariance(gradients, mixture, device):
    parts, frames = mixture
    gmm, frames = PrunedGMM.of(*parts).to(device), frames[:300].requires_grad_(gradients)
    statistics = gmm.statistics(Frames.pack([frames[:100], frames[100:]]))
    posteriors, _ = aligned(x := array(frames), *map(array, parts))
    whitened = np.einsum("tcd,cde->tce", x[:, None] - array(parts[1]), array(gmm.whiteners))
    close(gmm.whiteners.mT.cpu() @ parts[2] @ gmm.whiteners.cpu(), np.tile(np.eye(4), (25, 1, 1)))
    close(statistics.counts[1], posteriors[100:].sum(0))
    close(statistics.first[1], np.einsum("tc,tce->ce", posteriors[100:], whitened[100:]))
    close(statistics.second, np.einsum("tc,tce->ce", posteriors, whitened**2))
    assert statistics.first.requires_grad == gradients


def test_training_never_lowers_the_objective_and_beats_diagonal_covariances(mixture, device):
    frames, diagonal, full = mixture[1].to(device), [], []
    train_ubm(frames, UBMOptions(components=8, iterations=6), observe=diagonal.append)
    train_ubm(frames, UBMOptions(components=8, iterations=6, covariance="full"), observe=full.append)
    never_falls(full)
    assert full[0] == pytest.approx(diagonal[0], abs=1e-3) and full[-1] > diagonal[-1] + 0.02


def test_equal_and_unseen_gaussians_and_constant_features_stay_finite(mixture, device):
    (weights, means, covariances), frames = mixture
    means[:22], covariances[:22], means[24] = means[0].clone(), covariances[0].clone(), 100  # ties in the shortlists
    frames[:, 3], frames[:, 2] = 1, frames[:, 1]
    gmm = refine_ubm(PrunedGMM.of(weights, means, covariances).to(device), frames, FULL)
    close(gmm.means[24], means[24])
    close(gmm(frames).sum(1), np.ones(3000))


def test_the_recipe_trains_kaldis_system_and_is_stored_whole(corpus, recordings, tmp_path):
    data = f"data.train={corpus}/source", f"data.eval={corpus}/eval"
    train_with("+recipe=voxceleb", *SIZES, *data, f"out={tmp_path}")
    system = IVectorSystem.load(tmp_path / "model")
    assert isinstance(system.frontend, KaldiFrontend) and system.frontend.dimension == 72
    assert system.ubm.precision_roots.triu(1).any() and system.scorer.projection.reduction is not None
    assert system.ubm.top == 8 and metrics_of(tmp_path)["eer"] < 0.3

    extractor, features = system.embedders[0], torch.randn(3, 40, 72) * system.ubm.selector.variances[0].sqrt()
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("frames")}
    exported = torch.export.export(extractor, (features[:2, :30].clone(),), dynamic_shapes=(sizes,)).module()
    close(exported(features), extractor(features), 1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"frontend.denoise": 1}, "frontend.denoise: Kaldi's front end has no such option"),
        ({"frontend.normalize": ["warp"]}, "frontend.normalize"),
        ({"frontend.high_hz": 7000}, "below 4000 Hz"),
        ({"ubm.shortlist": 4}, "shortlist"),
        ({"system": "gmm_ubm"}, "ubm.covariance=full"),
        ({"fusion": True}, "fusion=true"),
    ],
)
def test_what_the_recipe_cannot_do_is_refused(keys, message, corpus):
    with pytest.raises(InputError, match=message):
        IVectorSystem.fit(corpus / "source", options={"recipe": "voxceleb", "ubm.components": 8, "tv.rank": 20} | keys)
