import numpy as np
import pytest
import reference
import torch
from helpers import array, close
from torch.nn.utils.rnn import pad_sequence

from ivector_torch import InputError
from ivector_torch.frontend import Frontend, FrontendOptions, resample
from ivector_torch.frontend import padded as normalize
from ivector_torch.frontend.detector import detect_speech, drop_quietest, subtract_noise
from ivector_torch.frontend.frontend import frames_of
from ivector_torch.io.audio.clips import Clip, read_audio
from ivector_torch.model.views import ALL_VIEWS


@pytest.fixture
def speech(recordings):
    return [read_audio(Clip(str(path)))[0] / 32768 for path in recordings[:6]]


def frontend(**options):
    return Frontend(FrontendOptions(**{"sample_rate": 8000} | options))


@pytest.mark.parametrize("rate", [8000, 16000])
def test_mfcc_and_deltas_match_the_reference(rate, device):
    waveforms = [torch.randn(n) for n in (rate // 40, 3001, 2900, 12 * rate)]  # the last spans several blocks
    options = {"cepstra": 13, "mel_bands": 24, "deltas": 2, "delta_window": 2, "detect_speech": False, "normalize": ()}
    found = frontend(sample_rate=rate, **options).to(device)(waveforms)
    for waveform, frames in zip(waveforms, found.unpack(), strict=True):
        expected = reference.with_deltas(reference.mfcc(array(waveform), rate, 24, 13), 2)
        expected[:, 0] -= expected[:, 0].mean()
        close(frames, expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"sample_rate": 22050}, {"frame_ms": 32, "hop_ms": 32}, {"frame_ms": 16, "hop_ms": 40}, {"mel_bands": 49}],
)
def test_a_waveform_is_untouched_by_its_neighbours_in_the_batch(options, device):
    model, waveforms = frontend(**options).to(device), [torch.randn(n) for n in (9000, 8959, 8960, 8961, 8000)]
    alone = [model([waveform]).values for waveform in waveforms]
    waveforms[1], waveforms[3] = torch.full((9000,), torch.nan), 1e30 * waveforms[3]
    for index, frames in enumerate(model(waveforms).unpack()):
        if index != 1:
            close(frames, alone[index])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (normalize.subtract_mean, lambda x: x - x.mean(0)),
        (lambda *a: normalize.subtract_sliding_mean(*a, 21), lambda x: reference.sliding_mean(x, 21)),
        (lambda *a: normalize.warp(*a, 21), lambda x: reference.warp(x, 21)),
        (lambda *a: normalize.warp(*a, 20), lambda x: reference.warp(x, 20)),
        (lambda *a: normalize.warp(*a, 301), lambda x: reference.warp(x, 301)),
        (normalize.equalize_histogram, lambda x: reference.warp(x, len(x))),
        (normalize.mva, reference.mva),
    ],
    ids=["mean", "sliding", "warp", "even warp", "one window", "heq", "mva"],
)
def test_normalisation_matches_the_reference(function, expected, device):
    utterances = [(torch.randn(n, 3) * 4).round() + 2 for n in (90, 21, 7, 22)]  # rounded, so with many ties
    padded = pad_sequence(utterances, batch_first=True, padding_value=-3).to(device)
    found = function(padded, torch.tensor([len(u) for u in utterances], device=device))
    for row, utterance in zip(found, utterances, strict=True):
        close(row[: len(utterance)], expected(array(utterance)))


def test_detector_follows_the_noise_floor_and_hangs_over(device):
    levels = torch.full((1, 3000), -50.0)
    levels[0, 1500:] = -25  # the noise rises above the first burst
    levels[0, 300:400], levels[0, 2500:2600] = -30, -5
    keep = detect_speech(levels.to(device), torch.tensor([3000], device=device), 6, 5)[0].cpu()
    assert keep[:1400].nonzero().flatten().tolist() == list(range(295, 405))
    assert (keep[1800:].nonzero().flatten() + 1800).tolist() == list(range(2495, 2605))


def test_noise_subtraction_matches_the_reference(device):
    bands = torch.rand(2, 120, 3) ** 4 + 0.01
    found = subtract_noise(bands.to(device), torch.tensor([120, 50], device=device), 2.0)
    for row, length in enumerate((120, 50)):  # both are shorter than the floor's reach
        power = array(bands[row, :length])
        smooth = np.array([power[np.clip(np.arange(t - 2, t + 3), 0, length - 1)].mean(0) for t in range(length)])
        close(found[row, :length], power * np.maximum(1 - 2 * smooth.min(0) / smooth, 0.1))


@pytest.mark.parametrize("rate", [8000, 16000])
def test_every_default_view_is_the_same_alone_and_in_a_batch(speech, rate, device):
    for options in (view.of(FrontendOptions(sample_rate=rate)) for view in ALL_VIEWS):
        module = Frontend(options).to(device)
        close(module([0.1 * speech[2]]).values, module(speech).unpack()[2], 1e-3)


def test_views_that_share_a_transform_give_what_each_gives_alone(speech, device):
    modules = [Frontend(view.of(FrontendOptions(sample_rate=8000))).to(device) for view in ALL_VIEWS]
    assert len({module.framing for module in modules}) == 2
    for module, shared in zip(modules, frames_of(modules, speech), strict=True):
        alone = module(speech)
        assert torch.equal(shared.lengths, alone.lengths) and torch.equal(shared.times, alone.times)
        close(shared.values, alone.values)


def test_the_quietest_quarter_of_the_speech_is_dropped(device):
    levels = torch.tensor([[5.0, 1, 7, 0, 3, 2, 8, 6, 4]], device=device)
    assert levels[drop_quietest(levels, levels > 0, 0.25)].tolist() == [5, 7, 3, 8, 6, 4]


@pytest.mark.parametrize("steps", [("mean",), (), ("sliding_mean",)])
def test_features_do_not_depend_on_the_batch_or_the_level(speech, steps, device):
    module = frontend(normalize=steps).to(device)
    for waveform, together in zip(speech, module(speech).unpack(), strict=True):
        close(module([0.1 * waveform]).values, together, 1e-3)


def test_digital_silence_changes_little(speech, device):
    zeros, cut = torch.zeros(40000), 8000
    padded = torch.cat([zeros, speech[0][:cut], zeros, speech[0][cut:], zeros])
    plain, found = frontend().to(device)([speech[0], padded]).unpack()
    assert abs(len(found) - len(plain)) <= 6  # frames beside the four edges
    close(found.std(0), plain.std(0), 0.05)


def test_no_sound_gives_no_frames(speech, device):
    found = frontend().to(device)([torch.zeros(0), torch.randn(100), torch.zeros(24000), speech[0]])
    assert found.lengths[:3].tolist() == [0, 0, 0] and found.values.isfinite().all()


@pytest.mark.parametrize(
    ("rate", "new_rate"), [(44100, 16000), (48000, 16000), (8000, 16000), (16000, 8000), (22050, 8000)]
)
def test_resampling_keeps_the_band_and_stops_aliases(rate, new_rate, device):
    def tone(hertz, at):
        return torch.sin(2 * np.pi * hertz * torch.arange(at, dtype=torch.float64) / at).float()

    kept = 0.47 * min(rate, new_rate)
    waveform = tone(kept, rate) + (tone(0.52 * new_rate, rate) if rate > new_rate else 0)
    close(resample(waveform.to(device), rate, new_rate)[500:-500], tone(kept, new_rate)[500:-500], 2e-3)


def test_impossible_bands_are_refused():
    with pytest.raises(InputError, match="high_hz"):
        frontend(high_hz=7600)([torch.randn(800)])
    with pytest.raises(ValueError, match="cannot exceed"):
        FrontendOptions(cepstra=40, mel_bands=30)
