import pytest
import soundfile
import torch

from ivector_torch import IVectorSystem
from ivector_torch.backend.calibration import UNCHANGED
from ivector_torch.evaluation import eer
from ivector_torch.frontend.band import NARROW_HZ, measure_bands
from ivector_torch.model.scoring import is_fused
from ivector_torch.simulation import channel as simulator
from ivector_torch.simulation.channel import BANDS, OFF, Channel, Passage, Processing, simulate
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
    planned = [(Copy(number, 1 + number % 3 / 10, 0.5, number), samples, speech) for number in range(1, 33)]
    for one, (together, _) in zip(planned, augmentation.make(planned), strict=True):
        ((alone, _),) = augmentation.make([one])
        assert abs(len(alone) - one[0].seconds * rate) < 1 and alone.isfinite().all() and alone.std() > 0
        assert (alone - together).norm() < 1e-3 * alone.norm()


def test_telephone_channels_are_narrow():
    samples = bursts(16000)
    passages = [Passage(samples, random_channel(number, 16000, 0), 0) for number in range(4, 40, 4)]
    assert measure_bands(simulate(passages, 16000, samples), 16000, None, torch.empty(0)).max() <= NARROW_HZ


def test_a_channel_keeps_its_room_from_one_recording_to_the_next():
    channel = random_channel(1, 8000, 0)._replace(reverb=5.0, babble=OFF, noise=OFF, coding_noise=OFF)
    samples = bursts(8000)
    first, second = simulate([Passage(samples, channel, seed) for seed in (1, 2)], 8000, samples)
    assert (first - second).norm() < 0.01 * first.norm()


def test_only_spectra_of_real_signals_are_inverted(monkeypatch):
    """cuFFT does not ignore an imaginary part in the first or the last bin."""
    ends, inverse, samples = [], simulator.long_inverse, bursts(8000)
    monkeypatch.setattr(simulator, "long_inverse", lambda bins: ends.append(bins[:, [0, -1]].imag) or inverse(bins))
    simulate([Passage(samples, random_channel(number, 8000, 0), 0) for number in range(1, 33)], 8000, samples)
    assert not torch.cat(ends).any()


def through(samples, seed=0, **effects):
    channel = Channel(0.3, OFF, OFF, 0, OFF, torch.zeros(BANDS), torch.zeros(BANDS), room=1, **effects)
    return simulate([Passage(samples, channel, seed)], 16000, samples)[0]


def tone(hertz):
    return torch.sin(torch.arange(48000) * (2 * torch.pi * hertz / 16000))


def amplitude(samples, hertz):
    return float(torch.fft.rfft(samples)[3 * hertz].abs() * 2 / len(samples))


def test_processing_that_finds_nothing_weak_leaves_the_sound():
    samples = torch.randn(48000, generator=torch.Generator().manual_seed(0))
    assert (through(samples, processing=Processing()) - samples).norm() < 0.01 * samples.norm()


def test_a_gate_shuts_in_the_quiet_half():
    samples = tone(500) * torch.tensor([1, 0.1]).repeat_interleave(24000)
    heard = through(samples, processing=Processing(gate=-10, depth=-40))
    assert (heard - samples)[:23000].std() < 0.01 and float(heard[25000:-1000].std()) == pytest.approx(0.0007, rel=0.3)


@pytest.mark.parametrize(
    ("processing", "kept"),
    [
        (Processing(masking=0), [1, 0]),  # the faint tone is a hole beside the loud one
        (Processing(suppression=-3), [1, 0.03]),  # both are steady, so neither is weak for its frequency
        (Processing(suppression=3), [0, 0]),
        (Processing(cutoff_hz=3000), [1, 0]),
    ],
)
def test_weak_cells_become_holes(processing, kept):
    heard = through(tone(500) + 0.03 * tone(5000), processing=processing)
    assert [amplitude(heard, 500), amplitude(heard, 5000)] == pytest.approx(kept, rel=0.03, abs=0.003)


def test_music_has_its_level_and_moves_while_tones_stay():
    samples = bursts(16000)
    music, tones = (through(samples, music=-6, note_seconds=seconds) - samples for seconds in (0.3, float("inf")))
    similarities = []
    for added in (music, tones):
        assert float(added.norm() / samples.norm()) == pytest.approx(0.5, rel=0.03)
        spectra = torch.fft.rfft(added.view(2, -1)).abs()
        assert spectra.square().topk(600).values.sum() > 0.9 * spectra.square().sum()  # of 12,001 bins
        similarities.append(float(torch.cosine_similarity(*spectra, 0)))
    assert similarities[0] < 0.8 and similarities[1] > 0.99


def test_few_channels_already_hold_every_artefact():
    channels = [random_channel(number, 16000, 0) for number in range(1, 33)]
    processings = [channel.processing for channel in channels if channel.processing]
    assert all(any(getattr(used, name) > OFF for used in processings) for name in ("gate", "suppression", "masking"))
    assert {channel.note_seconds < 2 for channel in channels if channel.music > OFF} == {True, False}
    assert any(channel.overloaded > 0 for channel in channels)


def test_an_overloaded_converter_clips_its_share_of_the_samples():
    heard = through(tone(333), overloaded=0.6).abs()
    assert float((heard == heard.max()).float().mean()) == pytest.approx(0.6, abs=0.03)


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
