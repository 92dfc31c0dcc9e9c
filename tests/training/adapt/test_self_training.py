"""Adapting and calibrating without labels, and keeping the old answers outside the new domain."""

import pytest
import torch
from helpers import close, train_with

from ivector_torch import InputError, IVectorSystem
from ivector_torch.backend import Cosine, Projection
from ivector_torch.evaluation import DetectionCurve
from ivector_torch.model.domain import _either
from ivector_torch.model.embedders import PrecomputedEmbedder
from ivector_torch.model.views import Subsystem
from ivector_torch.training.adapt.self_training import self_adapted

SIZE = 24


def speech(seed, speakers, each, offset=0.0, spread=0.6):
    """A domain has an offset that all its recordings share, and its own spread within a speaker."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(speakers).repeat_interleave(each)
    voices, noise = (torch.randn(count, SIZE, generator=generator) for count in (speakers, len(labels)))
    return voices[labels] + spread * noise + offset, labels


def shifted(seed, speakers, each):
    return speech(seed, speakers, each, 1.5, 0.8)


def curve_of(system, vectors, labels):
    scores = system.compare(vectors[::2], vectors[1::2]).flatten()
    return DetectionCurve(scores.numpy(), (labels[::2, None] == labels[1::2]).flatten().numpy())


def share_alike(first, second, enrolled, tested):
    """The domains' Gaussians overlap, so a few recordings lie at the other's edge."""
    return first.compare(enrolled, tested).isclose(second.compare(enrolled, tested), atol=1e-4).float().mean()


@pytest.fixture(scope="module")
def trained_plda():
    return IVectorSystem.fit(*speech(0, 200, 6), options={"backend.reliance": 1})


@pytest.fixture(scope="module")
def cosine():
    """As an imported network is: nothing has been trained."""
    plain = Cosine(Projection(torch.zeros(SIZE).double(), torch.eye(SIZE).double()))
    return IVectorSystem([Subsystem(PrecomputedEmbedder(SIZE), plain)])


@pytest.fixture(scope="module")
def adapted(trained_plda):
    return trained_plda.adapt(shifted(1, 50, 10)[0])


@pytest.mark.parametrize("method", ["auto", "center", "kaldi", "cluster"])
def test_every_adaptation_ends_calibrated_and_keeps_the_old_answers_elsewhere(trained_plda, method):
    adapted, (new, labels), old = (
        trained_plda.adapt(shifted(1, 50, 10)[0], method),
        shifted(2, 60, 6),
        speech(3, 20, 2)[0],
    )
    before, after = curve_of(trained_plda, new, labels), curve_of(adapted, new, labels)
    assert adapted.calibrated and after.cllr() < after.min_cllr() + 0.15 < before.cllr()
    assert after.errors_at(0)[1] < 0.2 < before.errors_at(0)[1]
    for enrolled, tested in ((old, old), (old, new), (new, old)):
        assert share_alike(adapted, trained_plda, enrolled, tested) > 0.95


def test_at_a_domains_edge_the_two_answers_mix_as_probabilities():
    adapted, former, share = 4 * torch.randn(50), 4 * torch.randn(50), torch.linspace(0, 1, 50)
    close(
        _either(adapted, former, share),
        former.double().sigmoid().lerp(adapted.double().sigmoid(), share.double()).logit(),
    )
    assert _either(torch.tensor(500.0), torch.tensor(-500.0), torch.tensor(0.5)) == 0


def test_a_second_adaptation_keeps_the_first_ones_answers_in_its_domain(trained_plda, adapted):
    twice, first, old = adapted.adapt(speech(4, 50, 10, -1.5)[0]), shifted(2, 10, 2)[0], speech(3, 10, 2)[0]
    assert share_alike(twice, adapted, first, first) > 0.95
    assert share_alike(twice, trained_plda, old, old) > 0.95
    before, after = (curve_of(system, *speech(5, 60, 6, -1.5)) for system in (adapted, twice))
    assert after.cllr() < after.min_cllr() + 0.15 < before.cllr()


def test_an_adapted_model_is_stored_whole_and_scores_pairs_as_it_scores_a_matrix(adapted, tmp_path, device):
    adapted.save(tmp_path)
    loaded, vectors = IVectorSystem.load(tmp_path, device), torch.cat([shifted(1, 50, 10)[0][:9], speech(3, 3, 3)[0]])
    close(matrix := loaded.compare(vectors, vectors), adapted.compare(vectors, vectors))
    embeddings, pairs = loaded.embeddings(vectors), torch.randint(18, (2, 30), device=device)
    close(loaded.score(loaded.enroll(embeddings), embeddings, tuple(pairs)), matrix[tuple(pairs)])
    assert loaded.calibrated and loaded.info["threshold"] == adapted.info["threshold"]


def test_a_cosine_without_a_source_is_calibrated_inside_and_sure_of_nothing_outside(cosine):
    adapted, (new, labels) = cosine.adapt(shifted(1, 50, 10)[0]), shifted(2, 100, 6)
    after = curve_of(adapted, new, labels)
    assert adapted.calibrated and after.cllr() < after.min_cllr() + 0.1
    assert after.eer() < curve_of(cosine, new, labels).eer()
    assert 0.003 < after.errors_at(adapted.info["threshold"]["score"])[1] < 0.03
    elsewhere = speech(3, 20, 4, -1.5)
    scores = adapted.compare(elsewhere[0], elsewhere[0])
    assert scores.min() > -1 and scores.max() < 0
    assert curve_of(adapted, *elsewhere).eer() == pytest.approx(curve_of(cosine, *elsewhere).eer())


def test_a_view_that_tells_nothing_in_the_domain_loses_its_weight(cosine):
    def with_noise(vectors, labels):
        return torch.cat([vectors, torch.randn_like(vectors)], 1), labels

    both = IVectorSystem([*cosine.subsystems, *cosine.subsystems])
    adapted, tested = both.adapt(with_noise(*speech(1, 50, 10))[0]), with_noise(*speech(2, 60, 6))
    assert curve_of(adapted, *tested).eer() < 0.5 * curve_of(both, *tested).eer()


def test_an_archives_own_recordings_gain_from_their_clusters(trained_plda):
    vectors, labels = speech(1, 30, 20, 1.5, 1.0)
    result = self_adapted(trained_plda, trained_plda.embeddings(vectors))
    plain = result.system.replace(domain=result.system.domain.replace(voices=None))
    assert result.is_adapted and "speakers in 600 recordings" in result.note
    assert curve_of(result.system, vectors, labels).eer() < 0.7 * curve_of(plain, vectors, labels).eer()


@pytest.mark.parametrize("kind", ["trained_plda", "cosine"])
@pytest.mark.parametrize(("speakers", "each"), [(5, 4), (1, 200), (3, 60), (60, 1), (400, 1)])
def test_an_archive_that_cannot_teach_leaves_the_system_as_it_is(kind, speakers, each, request):
    system = request.getfixturevalue(kind)
    result = self_adapted(system, system.embeddings(shifted(1, speakers, each)[0]))
    assert result.system is system and not result.is_adapted and "Too few people" in result.note


@pytest.mark.parametrize("kind", ["trained_plda", "cosine"])
def test_a_voice_that_dominates_stays_one_voice(kind, request):
    system, (many, others) = request.getfixturevalue(kind), (speech(1, 1, 400, 0.3)[0], speech(2, 25, 8, 0.3)[0])
    result = self_adapted(system, system.embeddings(torch.cat([many, others])))
    assert result.is_adapted and (result.system.compare(many[:40], many[40:80]) > 0).float().mean() > 0.9


@pytest.mark.parametrize("method", ["auto", "center"])
def test_audio_that_cannot_calibrate_ends_the_decisions(trained_plda, method):
    vectors = shifted(1, 200, 1)[0]
    adapted = trained_plda.adapt(vectors, method)
    close(adapted.scorer.projection.mean, vectors.mean(0), 0.1)
    with pytest.raises(InputError, match="not calibrated"):
        adapted.decide(vectors[0], vectors[1])


def in_new_domain(system, speakers):
    """Vectors for the default system, in which the first view tells the speakers apart far better than the others."""
    size, first = sum(embedder.dimension for embedder in system.embedders), system.subspace.rank
    labels = torch.arange(speakers).repeat_interleave(10)
    vectors = 0.6 * torch.randn(speakers, size)[labels] + 0.3 * torch.randn(len(labels), size)
    vectors[:, :first] = torch.randn(speakers, first)[labels] + 0.3 * torch.randn(len(labels), first)
    return 2 * vectors, labels


def test_the_default_adapts_without_its_source_and_stores_no_second_extractor(trained_default, tmp_path):
    system = IVectorSystem.load(trained_default / "model")
    system.adapt(in_new_domain(system, 40)[0]).save(tmp_path)
    adapted, tested = IVectorSystem.load(tmp_path), in_new_domain(system, 30)
    before, after = curve_of(system, *tested), curve_of(adapted, *tested)
    assert (
        "threshold" in adapted.info
        and adapted.calibrated
        and after.eer() < 0.8 * before.eer()
        and after.cllr() < before.cllr()
    )
    assert not any(embedder.reads_audio for embedder in adapted.domain.former.embedders)


def test_centring_without_clusters_does_not_sink_the_defaults_ratios(trained_default, monkeypatch):
    monkeypatch.setattr("ivector_torch.training.adapt.self_training.find_speakers", lambda *_: None)
    system = IVectorSystem.load(trained_default / "model")
    vectors = in_new_domain(system, 40)[0] + 3
    centred = system.adapt(vectors)
    monkeypatch.setattr("ivector_torch.training.adapt.stages._LEVEL_KEPT", 0.0)
    before, after, sunk = (
        each.compare(vectors[::2], vectors[1::2]).median() for each in (system, centred, system.adapt(vectors))
    )
    assert centred.calibrated and sunk < before - 1 and (before + sunk) / 2 < after < before


def test_too_little_audio_leaves_the_default_as_it_is(trained_default, corpus, tmp_path):
    keys = f"data.adapt={corpus}/eval/eval000", f"data.eval={corpus}/eval", f"out={tmp_path}"
    train_with(f"model={trained_default}/model", "+adapt=auto", *keys)
    assert (tmp_path / "scores.txt").read_text() == (tmp_path / "scores.unadapted.txt").read_text()
    assert IVectorSystem.load(tmp_path / "model").calibrated
