import math
import sys
from functools import partial
from importlib.metadata import distribution

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from sounds import SOUNDS

from ivector_torch.frontend import Frontend, SileroDetector
from ivector_torch.frontend.detector import _LSTM_STEPS, CHUNK, Silero
from ivector_torch.frontend.detector import SILERO_RATE as RATE
from ivector_torch.frontend.filters import resample
from ivector_torch.simulation import synthetic


@pytest.fixture(scope="module")
def detector():
    return SileroDetector()


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    synthetic.write_corpus(folder, parts={"source": synthetic.Part(6, 1, False, True)})
    return [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in sorted(folder.rglob("*.wav"))]


def probabilities(network, samples):
    return network(torch.nn.functional.pad(samples, (CHUNK, CHUNK)).unflatten(1, (-1, CHUNK)))[:, 1:-1]


def test_the_network_agrees_with_the_package_across_blocks(voices, monkeypatch):
    monkeypatch.setattr("ivector_torch.frontend.detector.block_size", lambda *_: 14)
    batch = torch.stack([resample(voice, synthetic.RATE, RATE)[: 40 * CHUNK] for voice in voices[:2]])
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    original, state, expected = onnxruntime.InferenceSession(str(path)), np.zeros((2, 2, 128), np.float32), []
    for chunk in torch.nn.functional.pad(batch, (64, 0)).unfold(1, 64 + CHUNK, CHUNK).unbind(1):  # with its context
        output, state = original.run(None, {"input": chunk.numpy(), "state": state, "sr": np.array(RATE)})
        expected.append(torch.from_numpy(output))
    torch.testing.assert_close(probabilities(Silero(), batch), torch.cat(expected, 1), atol=1e-4, rtol=0)


def test_building_it_leaves_global_state_alone():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    Silero()
    assert torch.equal(state, torch.get_rng_state())
    assert "silero_vad" not in sys.modules and torch.get_num_threads() == threads


def test_speech_is_found_at_any_level_and_in_any_batch(detector, voices):
    together = detector(voices, synthetic.RATE)
    for voice, speech in zip(voices, together, strict=True):
        assert len(speech) == math.ceil(len(voice) / 80)
        assert speech.float().mean() > 0.7
        for gain in (2.0**-20, 2.0**15):
            assert torch.equal(detector([voice * gain], synthetic.RATE)[0], speech)


@pytest.mark.parametrize("name", SOUNDS)
def test_a_sound_is_refused_alone_and_left_out_beside_speech(detector, voices, name):
    sound, voice = torch.tensor(SOUNDS[name]).float(), resample(voices[0], synthetic.RATE, RATE)
    sound *= voice.std() / sound.std()
    alone, before, after = detector([sound, torch.cat([sound, voice]), torch.cat([voice, sound])], RATE)
    assert not alone.any()
    assert before[:300].sum() <= 15 and after[-300:].sum() <= 50
    assert before[300:].float().mean() > 0.6


@pytest.mark.parametrize("length", [0, 1, 200, 600, 16000])
def test_silence_of_any_length_has_no_speech(detector, length):
    (speech,) = detector([torch.zeros(length, dtype=torch.int16)], RATE)
    assert len(speech) == math.ceil(length / 160) and not speech.any()


def test_the_lstm_takes_a_long_recording_in_stretches_and_keeps_its_state(voices, monkeypatch):
    network, steps = Silero(), []
    batch = resample(voices[0], synthetic.RATE, RATE)[None, : 50 * CHUNK]
    whole = probabilities(network, batch)
    assert _LSTM_STEPS < 2**16  # cuDNN's limit
    monkeypatch.setattr("ivector_torch.frontend.detector._LSTM_STEPS", 16)
    network.lstm.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0].shape[1]))
    torch.testing.assert_close(probabilities(network, batch), whole, atol=1e-5, rtol=0)
    assert steps == [16, 16, 16, 3]


@pytest.mark.parametrize("reader", [lambda: partial(SileroDetector().cuda(), rate=RATE), lambda: Frontend().cuda()])
def test_recordings_of_many_lengths_need_few_fourier_plans(reader, gpus, monkeypatch):
    shapes, transform, read = set(), torch.fft.rfft, reader()
    monkeypatch.setattr(torch.fft, "rfft", lambda frames: shapes.add(frames.shape) or transform(frames))
    for chunks in range(130, 250, 15):
        read([torch.ones(chunks * CHUNK)])
    assert 0 < len(shapes) <= 4
