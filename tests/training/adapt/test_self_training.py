"""Adapting from a stored model alone, and calibrating without labels."""

import pytest
import torch
from helpers import metrics_of, run_with, train_with

from ivector_torch import InputError, IVectorSystem
from ivector_torch.evaluation import DetectionCurve
from ivector_torch.training.adapt.self_training import Clustered, with_view_weights

SIZE = 20


def embeddings(seed, speakers, each, is_shifted):
    """A shifted domain has an offset that all its recordings share, and more spread within a speaker."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(speakers).repeat_interleave(each)
    voices, noise = (torch.randn(count, SIZE, generator=generator) for count in (speakers, len(labels)))
    return voices[labels] + (0.8 * noise + 1.5 if is_shifted else 0.6 * noise), labels


@pytest.fixture(scope="module")
def source_system():
    return IVectorSystem.fit(*embeddings(0, 200, 6, False), options={"backend.reliance": 1})


def curve_of(system):
    vectors, labels = embeddings(2, 60, 6, True)
    scores = system.compare(vectors[::2], vectors[1::2]).flatten()
    return DetectionCurve(scores.numpy(), (labels[::2, None] == labels[1::2]).flatten().numpy())


@pytest.mark.parametrize("method", ["auto", "center", "kaldi", "cluster"])
def test_every_adaptation_ends_calibrated_for_the_new_domain(source_system, method):
    adapted = source_system.adapt(embeddings(1, 50, 10, True)[0], method)
    before, after = curve_of(source_system), curve_of(adapted)
    assert adapted.calibrated and adapted.info["notes"][-1].startswith("Calibrated")
    assert after.cllr() < after.min_cllr() + 0.15 < before.cllr()
    assert after.errors_at(0)[1] < 0.2 < before.errors_at(0)[1]


@pytest.mark.parametrize(("speakers", "each"), [(5, 4), (1, 200), (60, 1)])
def test_audio_that_cannot_calibrate_ends_the_decisions(source_system, speakers, each):
    vectors = embeddings(1, speakers, each, False)[0]
    adapted = source_system.adapt(vectors, "center")
    with pytest.raises(InputError, match="not calibrated"):
        adapted.decide(vectors[0], vectors[1])


def in_new_domain(system, speakers):
    """Vectors for the default system, in which the first view tells the speakers apart far better than the others."""
    size, first = sum(one.dimension for one in system.embedders), system.subspace.rank
    labels = torch.arange(speakers).repeat_interleave(10)
    vectors = 0.3 * torch.randn(speakers, size)[labels] + 0.3 * torch.randn(len(labels), size)
    vectors[:, :first] = torch.randn(speakers, first)[labels] + 0.3 * torch.randn(len(labels), first)
    return 2 * vectors, labels


def test_the_default_adapts_and_calibrates_without_its_source(trained_default):
    system = IVectorSystem.load(trained_default / "model")
    adapted, (vectors, labels) = system.adapt(in_new_domain(system, 40)[0]), in_new_domain(system, 30)
    same = (labels[::2, None] == labels[1::2]).flatten().numpy()
    before, after = (
        DetectionCurve(one.compare(vectors[::2], vectors[1::2]).flatten().numpy(), same) for one in (system, adapted)
    )
    assert adapted.calibrated and adapted.info["notes"][-1].startswith("Calibrated")
    assert after.eer() < 0.8 * before.eer() and after.cllr() < before.cllr()


def test_with_its_source_the_default_stays_beside_a_system_for_the_matched_channel(
    adapted_default, trained_default, noisy, tmp_path
):
    for name, run in (("before", trained_default), ("after", adapted_default)):
        run_with("score", f"model={run}/model", f"data.eval={noisy}/eval", f"out={tmp_path / name}")
    adapted, before, after = (
        IVectorSystem.load(adapted_default / "model"),
        *(metrics_of(tmp_path / name) for name in ("before", "after")),
    )
    assert len(adapted.subsystems) == 10 and adapted.calibrated
    assert after["eer"] < before["eer"] and after["cllr"] < 1


def test_too_little_audio_leaves_the_default_as_it_is(trained_default, corpus, tmp_path):
    keys = f"data.adapt={corpus}/eval/eval000", f"data.eval={corpus}/eval", f"out={tmp_path}"
    train_with(f"model={trained_default}/model", "+adapt=auto", *keys)
    assert (tmp_path / "scores.txt").read_text() == (tmp_path / "scores.unadapted.txt").read_text()
    assert IVectorSystem.load(tmp_path / "model").calibrated


def test_the_views_weights_find_the_view_that_suits_the_domain(trained_default):
    system = IVectorSystem.load(trained_default / "model")
    vectors, labels = in_new_domain(system, 60)
    new = Clustered(system.embeddings(vectors), labels)
    weights = with_view_weights(system, new, lambda _: system).domain_weights
    assert weights[0, 1:3].sum() > 2 * weights[0, 3:-1].abs().max()
    assert weights[1].tolist() == [1] + [0] * 11  # no trial was narrow-band
