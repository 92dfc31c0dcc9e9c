"""Padded batches, rows without speech, vectors beside audio, and the members that users see."""

import inspect

import pytest
import soundfile
import torch
from helpers import close
from make_stored_fixture import Pooler

from ivector_torch import InputError, IVectorSystem
from ivector_torch.backend.calibration import NO_EVIDENCE
from ivector_torch.model.views import WeightedSum
from ivector_torch.store import models


@pytest.fixture(scope="module")
def bundled():
    return IVectorSystem.load()


def samples_of(path):
    return torch.from_numpy(soundfile.read(path, dtype="float32")[0])


def test_rows_without_speech_can_be_zeros_that_score_as_no_evidence(system, recordings):
    speech = samples_of(recordings[0])
    batch = torch.stack([torch.zeros_like(speech), speech, speech, speech]).requires_grad_()
    lengths = [len(speech), len(speech), 200, 0]
    with pytest.raises(InputError, match="audio 0: silent"):
        system(batch, 8000, lengths=lengths)

    vectors = system(batch, 8000, lengths=lengths, unusable="zero")
    close(vectors[1], system.embed(recordings[0])[0], 1e-3)
    assert not vectors[[0, 2, 3]].any()
    vectors.square().sum().backward()
    assert batch.grad[1].any() and not batch.grad[[0, 2, 3]].any()
    assert not system.embed(torch.zeros(2, 8000), 8000, unusable="zero").any()

    empty, voice = vectors.detach()[:2]
    scores = system.compare([empty, voice, [empty, voice]], [empty, voice])
    assert scores[0].tolist() == [NO_EVIDENCE] * 2 and scores[:, 0].tolist() == [NO_EVIDENCE] * 3
    assert scores[1, 1] > 0 and float(scores[2, 1]) == pytest.approx(float(scores[1, 1]))


@pytest.mark.parametrize("lengths", [torch.tensor([8000, 7000]), torch.tensor([8000]), [8000, 7000]])
def test_lengths_in_the_place_of_the_sample_rate_are_named(system, lengths):
    with pytest.raises(InputError, match=r"sample_rate .* lengths="):
        system(torch.randn(len(lengths), 8000), lengths)


def test_vectors_are_never_taken_for_audio(bundled, recordings):
    first, second = recordings[:2]
    vectors, samples = bundled.embed([first, second]), samples_of(second)
    assert vectors.shape[1] > 800  # more than the least of samples at 8 kHz
    expected = bundled.score(bundled.enroll(bundled.embeddings(vectors)), bundled.embeddings(second))
    assert bundled.verify(vectors[:1], second) == pytest.approx(float(expected[0]), abs=1e-3)
    assert bundled.verify(vectors[0].numpy(), samples, sample_rate=8000) == pytest.approx(float(expected[0]), abs=1e-3)
    close(bundled.compare(vectors, samples, sample_rate=8000), expected, 1e-3)
    mixed = bundled.embeddings([vectors[1], first, vectors[0]])
    close(torch.cat(mixed.items, 1), vectors[[1, 0, 0]], 1e-3)
    assert mixed.speech_seconds.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize(("options", "has_copies"), [({}, False), ({"augmentation": 1}, True)])
def test_a_network_hears_each_file_once_unless_copies_are_asked_for(recordings, options, has_copies):
    calls = []

    class Counting(Pooler):
        def forward(self, waveforms):
            calls.append(len(waveforms))
            return super().forward(waveforms)

    IVectorSystem.fit(recordings, [path.parent.name for path in recordings], options=options, embedder=Counting(8))
    heard = sum(calls) - 1  # one call finds the size of its vectors
    assert heard > len(recordings) if has_copies else heard == len(recordings)


def test_the_roles_of_a_blend_are_stored_and_those_of_an_older_one_restored(bundled, tmp_path, monkeypatch):
    """As after matching a channel: a system's views beside the full-band ones of another."""
    views = list(bundled.subsystems)
    single = [view.replace(clean_scorer=None) for view in views[:5]]
    combiner = WeightedSum.of([0.5, 0.5], parts=[bundled.combiner, WeightedSum.of([0.2] * 5)])
    blend = IVectorSystem([*views, *single], combiner, bundled.detector)
    small = [False, False, True, True, False, True, True, False, False, True, True, False]
    blend.save(tmp_path / "new")
    monkeypatch.setattr(models, "FORMAT_VERSION", 2)
    plain = [view.replace(embedder=view.embedder.replace(role=type(view.embedder.role)())) for view in blend.subsystems]
    blend.replace(subsystems=plain).save(tmp_path / "old")
    monkeypatch.undo()
    for name in ("new", "old"):
        assert [embedder.role.is_small for embedder in IVectorSystem.load(tmp_path / name).embedders] == small


def test_the_public_members_are_few_and_documented():
    members = [name for name in dir(IVectorSystem) if not (name.startswith("_") or hasattr(torch.nn.Module, name))]
    assert len(members) <= 36
    assert [name for name in members if not inspect.getdoc(getattr(IVectorSystem, name))] == []
