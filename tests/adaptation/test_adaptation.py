"""The later adaptations, on embeddings and waveforms."""

import numpy as np
import pytest
import reference
import scipy
import torch
from helpers import array, close, planted_statistics, random_gmm, speaker_vectors

from ivector_torch.adaptation import (
    AdaptOptions,
    adapt_subspace,
    coral,
    measure_shift,
)
from ivector_torch.adaptation.backend import center, coral_plus, interpolate, undo_shift, whiten, widen
from ivector_torch.backend import PLDA, BackendOptions, Projection, fit_backend
from ivector_torch.backend.clustering import Dendrogram
from ivector_torch.evaluation import eer
from ivector_torch.io.audio.clips import Clip, read_audio
from ivector_torch.simulation.channel import BANDS, OFF, Channel, Passage, simulate
from ivector_torch.simulation.matching import match_channel
from ivector_torch.tv import Subspace, SubspaceOptions


def plain_plda(between, within):
    zero = torch.zeros(len(between)).double()
    return PLDA(
        Projection(zero, torch.eye(len(zero)).double()),
        zero,
        torch.tensor(between).double().diag(),
        torch.tensor(within).double().diag(),
    )


def with_variances(*variances):
    """Rows whose second moment is exactly diagonal."""
    return torch.linalg.qr(torch.randn(200_000, len(variances)).double()).Q * (200_000 * torch.tensor(variances)).sqrt()


def test_kaldis_adaptation_shares_out_only_the_excess(device):
    adapted = widen(plain_plda([1, 3], [1, 1]).to(device), with_variances(6, 1))
    close(adapted.within, np.diag([1 + 0.75 * 4, 1]))
    close(adapted.between, np.diag([1 + 0.25 * 4, 3]))


def test_coral_plus_recolours_and_keeps_only_increases(device):
    adapted = coral_plus(plain_plda([1, 3], [2, 1]).to(device), with_variances(9, 1))
    close(adapted.within, np.diag([2 + 0.5 * 4, 1]), 1e-3)
    close(adapted.between, np.diag([1 + 0.5 * 2, 3]), 1e-3)


def test_coral_gives_the_source_the_new_mean_and_covariance(device):
    source, new = (torch.randn(20_000, 4) @ (torch.eye(4) + 0.3 * torch.randn(4, 4)) + shift for shift in (0, 5))
    found = coral(source.to(device), new.to(device))
    close(found.mean(0), new.mean(0))
    close(found.T.cov(), new.T.cov(), 0.01)


def test_centring_and_whitening_take_the_new_domains_statistics(device):
    scorer = fit_backend(*speaker_vectors(100, 4, 4), BackendOptions(length="none")).to(device)
    new = (torch.randn(20_000, 4) * torch.tensor([1, 2, 3, 4]) + 7).to(device)
    centred, white = center(scorer, new), whiten(scorer, new)
    assert centred.projection(new).mean(0).abs().max() < 1e-6 < scorer.projection(new).mean(0).abs().max()
    close(white.projection(new).T.cov(), np.eye(4), 0.01)


def test_clustering_finds_the_speakers_and_interpolates_their_covariances(device):
    vectors, labels = speaker_vectors(12, 6, 30, spread=2.0)
    plda, vectors = plain_plda([4] * 30, [1] * 30).to(device), vectors.to(device)
    clusters = Dendrogram(plda(vectors, vectors)).cut()
    assert torch.equal(clusters[:, None] == clusters, labels[:, None] == labels)
    groups = array(vectors).reshape(12, 6, 30)
    residuals, means = (groups - groups.mean(1, keepdims=True)).reshape(72, 30), groups.mean(1)
    adapted = interpolate(plda, vectors, clusters, 0.25, 0.5)
    close(adapted.within, 0.75 * np.eye(30) + 0.25 * residuals.T @ residuals / 60)
    close(adapted.between, 0.5 * 4 * np.eye(30) + 0.5 * means.T @ means / 12)


def test_the_map_update_matches_its_equations_and_its_limits(device):
    gmm, matrix = random_gmm(6, 4), 0.3 * torch.randn(6, 4, 3)
    source = Subspace(matrix, gmm.variances, counts=torch.linspace(100, 600, 6)).to(device)
    new = planted_statistics(gmm, 0.3 * torch.randn(6, 4, 3), 50)[0]

    def adapt(method, weight):
        options = AdaptOptions(method=method, iterations=1, source_weight=weight)
        return adapt_subspace(source, gmm, new, options, SubspaceOptions(minimum_divergence=False, damping=0))

    counts, first, old = array(new.counts), array(new.first), array(matrix)
    posteriors = [
        reference.latent_posterior(n, f, old, array(gmm.variances)) for n, f in zip(counts, first, strict=True)
    ]
    moments = np.array([np.linalg.inv(precision) + np.outer(w, w) for w, precision in posteriors])
    cross = first[:, 5].T @ np.array([w for w, _ in posteriors]) + 300 * old[5]
    close(adapt("map", 0.5).matrix[5], cross @ np.linalg.inv(np.tensordot(counts[:, 5], moments, 1) + 300 * np.eye(3)))
    close(adapt("map", 0).matrix, adapt("iterative", 0).matrix)
    close(adapt("map", 1e6).matrix, matrix, 1e-3)
    close(adapt("map", 1e6).variances, gmm.variances, 1e-3)


class TestEvidence:
    @pytest.fixture
    def plda(self, device):
        return fit_backend(*speaker_vectors(400, 5, 40)).to(device)

    @pytest.mark.parametrize(("speakers", "each"), [(40, 20), (8, 50), (2, 200), (1, 300), (20, 1)])
    def test_no_shift_or_too_few_voices_change_nothing(self, plda, speakers, each):
        assert measure_shift([plda], [speaker_vectors(speakers, each, 40)[0]]) == 0

    @pytest.mark.parametrize("labelled", [True, False])
    def test_a_real_shift_is_undone(self, plda, labelled, device):
        source = speaker_vectors(400, 5, 40)[0]
        scorer = plda if labelled else fit_backend(source, None).to(device)
        vectors, labels = speaker_vectors(90, 10, 40)
        vectors += 3 * torch.randn(40) + 2 * torch.randn(900, 2).double() @ torch.randn(2, 40).double() / 3
        new, tested, (first, second) = vectors[:600].to(device), vectors[600:], torch.triu_indices(300, 300, 1)
        weight = measure_shift([scorer], [new])
        adapted = undo_shift(scorer, new, weight)
        before, after = (
            eer(s(tested, tested).cpu()[first, second], labels[first] == labels[second]) for s in (scorer, adapted)
        )
        assert weight > 0.9 and after < (0.7 if labelled else 0.9) * before  # a cosine is only centred
        assert measure_shift([adapted], [new]) == 0


def channel(**effects):
    flat = torch.zeros(BANDS)
    return Channel(
        **{
            "decay": 0.5,
            "reverb": OFF,
            "babble": OFF,
            "clipped": 0,
            "noise": OFF,
            "response": flat,
            "noise_spectrum": flat,
        }
        | effects
    )


def decibels(part, whole):
    return float(20 * (part.norm() / whole.norm()).log10())


def test_a_simulated_channel_has_the_stated_levels():
    speech, talkers = torch.randn(40_000), torch.randn(30_000)

    def heard(samples=speech, seed=0, **effects):
        return simulate([Passage(samples, channel(**effects), seed)], 8000, talkers)[0]

    assert decibels(heard() - speech, speech) < -55
    for effect in ("noise", "babble", "reverb", "coding_noise"):
        assert decibels(heard(**{effect: -10}) - speech, speech) == pytest.approx(-10, abs=0.5)
    assert decibels(heard(noise=-10, hum_hz=50) - speech, speech) == pytest.approx(-10, abs=0.5)
    assert decibels(heard(noise=-10, noise_swing=3) - speech, speech) == pytest.approx(-10, abs=1.5)
    clipped = heard(clipped=0.2).abs()
    assert float((clipped > 0.99 * clipped.max()).float().mean()) == pytest.approx(0.2, abs=0.03)
    tail = heard(torch.eye(8000)[0], 3, reverb=0, decay=0.6)
    assert -50 < decibels(tail[1700:2100], tail[100:500]) < -15  # 0.2 s later: 20 dB, and more in the treble


class TestMatching:
    @pytest.fixture
    def speech(self, corpus):
        waveforms = [
            read_audio(Clip(str(path)))[0][:12000].float() for path in sorted((corpus / "source").glob("*/*.wav"))
        ]
        return waveforms[:90], waveforms[90:]

    def test_a_narrow_noisy_channel_is_found_and_reproduced(self, speech):
        low_pass, random = scipy.signal.ellip(10, 0.5, 80, 2900, fs=8000, output="sos"), np.random.default_rng(0)
        noisy = [array(x) + 0.3 * float(x.std()) * random.standard_normal(len(x)) for x in speech[1]]
        new = [torch.tensor(scipy.signal.sosfilt(low_pass, x)) for x in noisy]
        match = match_channel(speech[0], new, 8000)
        assert match.effects["noise"] > 0.7 and "clipping" not in match.effects and 2900 < match.band[1] < 3300

        def spectrum(waveforms):
            return 10 * np.log10(np.mean([scipy.signal.welch(array(x / x.std()), nperseg=64)[1] for x in waveforms], 0))

        heard = spectrum([match.apply(x, seed) for seed, x in enumerate(speech[0])])
        assert np.abs(heard - spectrum(new))[2:22].max() < 3 and heard[28] < heard[20] - 30
