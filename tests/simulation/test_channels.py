import pytest
import soundfile
import torch

from ivector_torch import IVectorSystem
from ivector_torch.backend.calibration import UNCHANGED
from ivector_torch.evaluation import eer
from ivector_torch.frontend.band import NARROW_HZ, measure_band
from ivector_torch.model.scoring import is_fused
from ivector_torch.simulation import channel as simulator
from ivector_torch.simulation.channel import OFF, Passage, simulate
from ivector_torch.simulation.copies import Augmentation, Copy, plan_copies, random_channel

SPEAKERS = torch.arange(30).repeat_interleave(5)


def bursts(rate):
    noise = torch.randn(3 * rate, generator=torch.Generator().manual_seed(0))
    return noise * (torch.arange(3 * rate) * 5 // rate % 3 > 0)


def test_the_plan_follows_its_seed_and_amount():
    plan = plan_copies(SPEAKERS, 3, 0)
    assert len(plan) == 450 and plan == plan_copies(SPEAKERS, 3, 0) != plan_copies(SPEAKERS, 3, 1)
    assert [position for position, _ in plan] == torch.arange(150).repeat_interleave(3).tolist()
    assert plan_copies(SPEAKERS, 0, 0) == []


def test_a_large_corpus_gets_fewer_copies_per_utterance():
    assert len(plan_copies(torch.arange(40_000) // 40, 1, 0)) == pytest.approx(40_000 / 10**0.5, abs=1)


def test_every_channel_serves_many_speakers():
    speakers = torch.arange(2000) // 20
    heard: dict[int, set[int]] = {}
    for position, copy in plan_copies(speakers, 3, 0):
        heard.setdefault(copy.channel, set()).add(int(speakers[position]))
    assert len(heard) > 100 and sum(len(voices) >= 8 for voices in heard.values()) > 0.9 * len(heard)


def test_a_copy_holds_the_planned_speech_and_its_decisions():
    samples, speech = torch.arange(24000.0), torch.arange(300) // 50 % 2 == 1
    ((cropped, kept),) = Augmentation(samples, 8000, 0).make([(Copy(UNCHANGED, 1.0, 1.0, 0), samples, speech)])
    assert torch.equal(cropped, samples[12000:]) and torch.equal(kept, speech[150:])


@pytest.mark.parametrize("rate", [8000, 16000, 22050])
def test_every_channel_gives_the_same_finite_audio_alone_and_in_a_batch(rate, device):
    samples, speech = bursts(rate), torch.ones(300, dtype=torch.bool)
    augmentation = Augmentation.of([samples], rate, 0, device)
    planned = [(Copy(number, 1 + number % 3 / 10, 0.5, number), samples, speech) for number in range(1, 25)]
    for one, (together, _) in zip(planned, augmentation.make(planned), strict=True):
        ((alone, _),) = augmentation.make([one])
        assert abs(len(alone) - one[0].seconds * rate) < 1 and alone.isfinite().all() and alone.std() > 0
        assert (alone - together).norm() < 1e-3 * alone.norm()


def test_telephone_channels_are_narrow():
    samples = bursts(16000)
    passages = [Passage(samples, random_channel(number, 16000, 0), 0) for number in range(4, 40, 4)]
    assert all(measure_band(heard, 16000) <= NARROW_HZ for heard in simulate(passages, 16000, samples))


def test_a_channel_keeps_its_room_from_one_recording_to_the_next():
    channel = random_channel(1, 8000, 0)._replace(reverb=5.0, babble=OFF, noise=OFF, coding_noise=OFF)
    samples = bursts(8000)
    first, second = simulate([Passage(samples, channel, seed) for seed in (1, 2)], 8000, samples)
    assert (first - second).norm() < 0.01 * first.norm()


def test_only_spectra_of_real_signals_are_inverted(monkeypatch):
    """cuFFT does not ignore an imaginary part in the first or the last bin."""
    ends, inverse, samples = [], simulator.long_inverse, bursts(8000)
    monkeypatch.setattr(simulator, "long_inverse", lambda bins: ends.append(bins[:, [0, -1]].imag) or inverse(bins))
    simulate([Passage(samples, random_channel(number, 8000, 0), 0) for number in range(1, 25)], 8000, samples)
    assert not torch.cat(ends).any()


QUICK = {"ubm.components": 16, "tv.rank": 20, "augmentation": 1, "speech_detector": "energy", "calibration_folds": 1}


@pytest.mark.parametrize("keys", [{"backend": "cosine", "norm": "s"}, {"frontend.detect_speech": False}])
def test_copies_serve_other_systems_too(keys, recordings, tmp_path):
    """One recording is unusable, and the rows of the others' copies must still meet their speakers."""
    soundfile.write(silent := tmp_path / "silent.wav", torch.zeros(8000), 8000)
    with pytest.warns(UserWarning, match="silent"):
        system = IVectorSystem.fit([silent, *recordings], [0, *(torch.arange(40) // 4)], options=QUICK | keys)
    system.save(tmp_path / "model")
    loaded = IVectorSystem.load(tmp_path / "model")
    assert is_fused(loaded) and loaded.calibrated and loaded.compare(recordings[:2], recordings[2:4]).isfinite().all()
    # The back end is judged alone, because a fusion from three held-out speakers ranks differently with every seed.
    vectors, same = loaded.embed(recordings), torch.arange(20)[:, None] // 2 == torch.arange(20) // 2
    assert eer(loaded.scorer(vectors[::2], vectors[1::2]).flatten(), same.flatten()) < 0.25
