"""Adapting from a stored model alone, and calibrating without labels."""

import pytest
import torch
from helpers import metrics_of, train_with

from ivector_torch import InputError, IVectorSystem
from ivector_torch.evaluation import DetectionCurve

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
    assert adapted.calibrated and "without labels" in adapted.info["notes"][-1]
    assert after.cllr() < after.min_cllr() + 0.15 < before.cllr()
    assert after.errors_at(0)[1] < 0.2 < before.errors_at(0)[1]


@pytest.mark.parametrize(("speakers", "each"), [(5, 4), (1, 200), (60, 1)])
def test_audio_that_cannot_calibrate_ends_the_decisions(source_system, speakers, each):
    vectors = embeddings(1, speakers, each, False)[0]
    adapted = source_system.adapt(vectors, "center")
    with pytest.raises(InputError, match="not calibrated"):
        adapted.decide(vectors[0], vectors[1])


def test_the_default_adapts_without_its_source(adapted_default):
    adapted, found = IVectorSystem.load(adapted_default / "model"), metrics_of(adapted_default)
    assert adapted.calibrated and any("clusters" in note for note in adapted.info["notes"])
    assert found["eer"] < found["unadapted"]["eer"] + 0.03  # two of the 60 targets
    assert found["cllr"] < found["min_cllr"] + 0.15


def test_too_little_audio_leaves_the_default_as_it_is(trained_default, corpus, tmp_path):
    keys = f"data.adapt={corpus}/eval/eval000", f"data.eval={corpus}/eval", f"out={tmp_path}"
    train_with(f"model={trained_default}/model", "+adapt=auto", *keys)
    assert (tmp_path / "scores.txt").read_text() == (tmp_path / "scores.unadapted.txt").read_text()
    assert IVectorSystem.load(tmp_path / "model").calibrated
