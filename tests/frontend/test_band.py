import numpy as np
import pytest
import torch
from scipy import signal

from ivector_torch.frontend.band import NARROW_HZ, least_known_band, measure_bands, without_confidence

RATE = 16000


def speech_like(seconds=3):
    """Vowels with a falling spectrum, weaker fricatives and pauses, in turn."""
    noise = np.random.default_rng(0).standard_normal(seconds * RATE)
    vowel, turn = signal.lfilter([1], [1, -0.9], noise), np.arange(len(noise)) // 1600 % 5
    return np.select([turn < 3, turn == 3], [vowel, 0.3 * np.diff(noise, prepend=0)], 0.001 * noise)


def through(samples, rate):
    return signal.resample(signal.resample(samples, len(samples) * rate // RATE), len(samples))


def mu_law(samples):
    scaled = samples / np.abs(samples).max()
    codes = np.round(127 * np.log1p(255 * np.abs(scaled)) / np.log(256))
    return np.sign(scaled) * np.expm1(codes / 127 * np.log(256)) / 255


def band(samples, rate=RATE, speech=None):
    return float(measure_bands([torch.tensor(samples)], rate, None if speech is None else [speech], torch.empty(0)))


@pytest.mark.parametrize("rate", [4000, 8000, 12000, 16000])
@pytest.mark.parametrize("gain", [1e-6, 1e4])
def test_the_band_is_that_of_the_audio_and_not_of_its_rate(rate, gain):
    assert band(gain * through(speech_like(), rate)) == pytest.approx(rate / 2, abs=250)


def test_noise_above_telephone_speech_is_not_taken_for_speech():
    call = through(speech_like(), 8000)
    hiss = 0.02 * call.std() * np.random.default_rng(1).standard_normal(len(call))
    assert band(mu_law(call)) <= NARROW_HZ
    assert band(call + hiss) <= NARROW_HZ


def test_wide_band_speech_in_loud_noise_stays_wide():
    speech = speech_like()
    assert band(speech + speech.std() * np.random.default_rng(1).standard_normal(len(speech))) > NARROW_HZ


def test_only_the_speech_is_measured():
    both, is_call = np.concatenate([speech_like(), through(speech_like(), 8000)]), torch.arange(600) >= 300
    assert band(both, speech=is_call) <= NARROW_HZ < band(both, speech=~is_call)


@pytest.mark.parametrize(("length", "rate"), [(0, 16000), (100, 8000), (16000, 16000), (44100, 44100)])
def test_silence_counts_as_the_whole_band(length, rate):
    assert band(np.zeros(length), rate) == rate / 2


def test_a_model_knows_the_bands_that_it_saw():
    bands = torch.tensor([7000, 4000, 2000, torch.nan])
    wide, mixed = torch.tensor([7600.0]), torch.tensor([7750.0] * 30 + [4000.0] * 10)
    assert (bands <= least_known_band(wide)).tolist() == [False, True, True, False]
    assert (bands <= least_known_band(mixed)).tolist() == [False, False, True, False]


def test_only_unknown_trials_lose_their_confidence():
    ratios = torch.tensor([30.0, -200, 0, 5, 200])
    guarded = without_confidence(ratios, torch.tensor([False, True, True, True, True]))
    assert guarded[0] == 30
    assert (guarded[1:] > -0.5).all() and (guarded[1:] < 0).all() and (guarded[1:].diff() > 0).all()
