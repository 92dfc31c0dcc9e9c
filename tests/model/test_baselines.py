import numpy as np
import reference
import torch
from helpers import array, close, planted_statistics, random_gmm
from scipy import special
from scipy.linalg import subspace_angles

from ivector_torch import Frames
from ivector_torch.backend import BackendOptions
from ivector_torch.evaluation import eer
from ivector_torch.gmm import Statistics
from ivector_torch.model.baselines import GMMUBM, SystemOptions, fit_jfa, fit_supervector_svm
from ivector_torch.tv import SubspaceOptions


def test_gmm_ubm_is_the_mean_frame_ratio_over_the_top_gaussians(device):
    gmm = random_gmm(8, 4).to(device)
    weights, means, variances = array(gmm.weights), array(gmm.means), array(gmm.variances)
    enrolled, tests = [torch.randn(40, 4) + 0.5 for _ in range(131)], [torch.randn(n, 4) for n in (30, 20000, 5)]
    groups = torch.tensor([0, *range(130)])
    for top in (3, 8):
        scorer = GMMUBM(gmm, 16.0, top)
        models, probes = scorer.enroll(Frames.pack(enrolled).to(device), groups), Frames.pack(tests).to(device)
        found = scorer.matrix(models, probes)
        for model, frames in ((0, torch.cat(enrolled[:2])), (129, enrolled[130])):
            counts, first, _ = reference.statistics(array(frames), weights, means, variances)
            adapted = means + first / (counts[:, None] + 16)
            for column, test in enumerate(tests):
                background, own = (reference.log_joint(array(test), weights, m, variances) for m in (means, adapted))
                best = background.argsort(1)[:, -top:]
                own, background = (special.logsumexp(np.take_along_axis(j, best, 1), 1) for j in (own, background))
                close(found[model, column], (own - background).mean(), 1e-3)
    enroll, test = torch.randint(130, (200,), device=device), torch.randint(39, (200,), device=device)
    many = Frames.pack(enrolled[:39]).to(device)
    close(scorer.pairs(models, many, enroll, test), scorer.matrix(models, many)[enroll, test])


def sessions(device, speakers=150, each=6):
    """Statistics with planted eigenvoices, and eigenchannels that are stronger."""
    gmm, voices, channels = random_gmm(10, 6), 0.3 * torch.randn(10, 6, 4), 0.8 * torch.randn(10, 6, 2)
    labels = torch.arange(speakers).repeat_interleave(each)
    noisy, _ = planted_statistics(gmm, channels, len(labels))
    offsets = torch.einsum("cdr,ur->ucd", voices, torch.randn(speakers, 4)[labels])
    statistics = Statistics(noisy.counts, noisy.first + noisy.counts[..., None] * offsets)
    return gmm.to(device), statistics.to(device), labels, voices, channels


def held_out_eer(scorer, statistics, labels):
    first, second = torch.triu_indices(120, 120, 1)
    return eer(scorer(statistics[-120:], statistics[-120:]).cpu()[first, second], labels[first] == labels[second])


def test_nap_removes_the_within_speaker_directions(device):
    gmm, statistics, labels, *_ = sessions(device)

    def fit(rank):
        return fit_supervector_svm(
            gmm, statistics[:-120], labels[:-120], SystemOptions(nap_rank=rank), BackendOptions(background=50)
        )

    scorer, scale = fit(2), np.sqrt(array(gmm.weights[:, None] / gmm.variances))
    vectors = (scale * array(statistics.first) / (array(statistics.counts)[..., None] + 16)).reshape(-1, 6, 60)[:-20]
    nuisance = np.linalg.svd((vectors - vectors.mean(1, keepdims=True)).reshape(-1, 60), full_matrices=False)[2][:2]
    close(scorer.embed(statistics[:6]), vectors[0] - vectors[0] @ nuisance.T @ nuisance, 1e-3)
    assert held_out_eer(scorer, statistics, labels) < 0.85 * held_out_eer(fit(0), statistics, labels)


def test_jfa_recovers_the_channels_and_scores_linearly(device):
    gmm, statistics, labels, _, channels = sessions(device)
    options = SystemOptions(speaker_rank=6, channel_rank=2)
    jfa = fit_jfa(gmm, statistics[:-120], labels[:-120], options, SubspaceOptions(iterations=8))
    assert subspace_angles(array(jfa.channels.matrix).reshape(60, 2), array(channels).reshape(60, 2)).max() < 0.15
    assert held_out_eer(jfa, statistics, labels) < 0.25

    v, u, d, variances = map(array, (jfa.voices.matrix, jfa.channels.matrix, jfa.diagonal, gmm.variances))
    counts, first = array(statistics.counts), array(statistics.first)
    xs = [reference.latent_posterior(counts[i], first[i], np.dstack([v, u]), variances)[0][6:] for i in (0, 1)]
    n, f = counts[:2].sum(0)[:, None], sum(first[i] - counts[i][:, None] * (u @ xs[i]) for i in (0, 1))
    voice = v @ reference.latent_posterior(n[:, 0], f, v, variances)[0]
    model = voice + d * d * (f - n * voice) / (variances + n * d * d)
    x = reference.latent_posterior(counts[2], first[2], u, variances)[0]
    expected = (model * (first[2] - counts[2][:, None] * (u @ x)) / variances).sum() / counts[2].sum()
    found = jfa.matrix(jfa.enroll(statistics[:2], torch.tensor([0, 0])), jfa.probe(statistics[2:3]))
    close(found[0, 0], expected, 1e-3)
