"""The Python interface, from audio to scores."""

import copy
import json
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, SMALL, close, has_right_gradients, scores_of, train_with
from scipy import signal

from ivector_torch import InputError, IVectorSystem
from ivector_torch.io.audio.clips import Clip
from ivector_torch.store import models


@pytest.fixture
def samples(recordings):
    return soundfile.read(recordings[0], dtype="float32")[0]


def cosine(a, b):
    return float(torch.cosine_similarity(a, b).min())


def test_verify_gives_the_commands_score_and_is_symmetric(system, trained, corpus):
    for (enroll, test), score in list(scores_of(trained).items())[:6]:
        a, b = corpus / "eval" / enroll, corpus / "eval" / test
        assert system.verify(a, b) == pytest.approx(score, abs=2e-3)
        assert system.verify(str(b), str(a)) == pytest.approx(score, abs=2e-3)


def test_several_enrolments_sharpen_the_decision(system, recordings):
    assert system.verify(recordings[:3], recordings[3]) > system.verify(recordings[4:7], recordings[3])


def test_vectors_do_not_depend_on_the_batch_and_torch_is_left_alone(system, recordings):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    vectors = system.embed(recordings)
    assert vectors.shape == (40, 20) and not vectors.requires_grad and system.embed([]).shape == (0, 20)
    close(system.embed(recordings[::-1] * 8)[-40:].flip(0), vectors)
    close(system.embed(recordings[7]), vectors[7:8])
    assert torch.equal(state, torch.get_rng_state()) and torch.get_num_threads() == threads


def test_autocast_inference_mode_and_copies_change_nothing(system, recordings, device):
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        found = system.embed(recordings[:2])
    close(found, copy.deepcopy(system).embed(recordings[:2]), 1e-6)


class Files(torch.utils.data.Dataset):
    def __init__(self, system, paths):
        self.system, self.paths = system, paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.system.embed(self.paths[index])[0]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_system_works_in_data_loader_workers(start, trained, recordings):
    system = IVectorSystem.load(trained / "model")
    expected = system.embed(recordings)  # first, so that the parent has threads and derived tensors
    loader = torch.utils.data.DataLoader(
        Files(system, recordings), 40, num_workers=1, multiprocessing_context=start, timeout=120
    )
    close(next(iter(loader)), expected)


def test_a_state_dict_carries_the_model(system, corpus, recordings, tmp_path):
    train_with(*SMALL, "seed=1", f"data.train={corpus}/source", f"out={tmp_path}")
    other = IVectorSystem.load(tmp_path / "model")
    assert other.verify(*recordings[:2]) != pytest.approx(system.verify(*recordings[:2]), abs=0.01)
    other.load_state_dict(system.state_dict())
    assert other.verify(*recordings[:2]) == pytest.approx(system.verify(*recordings[:2]), abs=1e-4)
    assert other.float().verify(*recordings[:2]) == pytest.approx(system.verify(*recordings[:2]), abs=1e-2)


def test_every_encoding_gives_the_same_vector(system, recordings, samples, tmp_path):
    expected, paths = system.embed(recordings[0]), []
    for name, subtype, endian in [
        ("a.wav", "PCM_24", None),
        ("b.wav", "FLOAT", None),
        ("c.flac", "PCM_16", None),
        ("d.nist", "PCM_16", "BIG"),
        ("e.nist", "PCM_16", "LITTLE"),
    ]:
        soundfile.write(tmp_path / name, samples, 8000, subtype, endian)
        paths.append(tmp_path / name)
    tensors = [
        torch.tensor(samples),
        samples.astype(np.float64),
        torch.tensor(samples * 32768).short(),
        samples[None] / 10,
    ]
    close(system.embed(paths + tensors, sample_rate=8000), expected.expand(9, -1), 1e-3)
    close(system.embed(torch.tensor(samples).expand(2, -1), 8000), expected.expand(2, -1), 1e-3)


@pytest.mark.parametrize("rate", [16000, 44100, 48000])
def test_other_rates_are_resampled(rate, system, recordings, samples):
    assert (
        cosine(system.embed(signal.resample(samples, len(samples) * rate // 8000), rate), system.embed(recordings[0]))
        > 0.99
    )


def test_narrow_audio_is_said_plainly(system, samples):
    with pytest.warns(UserWarning, match="audio at 4000 Hz meets a 8000 Hz model"):
        system.embed(samples[::2], 4000)


def test_a_clip_is_that_part_of_the_file(system, recordings, samples):
    close(system.embed(Clip(str(recordings[0]), 0.25, 1.5)), system.embed(samples[2000:12000], 8000), 1e-3)


def test_channels_are_never_mixed(system, recordings, samples, tmp_path):
    other = np.resize(soundfile.read(recordings[9])[0], len(samples))
    for name, channels in {
        "call": [other, samples],
        "copy": [samples, 0.5 * samples],
        "half": [0 * samples, samples],
    }.items():
        soundfile.write(tmp_path / f"{name}.wav", np.stack(channels, 1), 8000)
    with pytest.raises(InputError, match=r"call.wav: its 2 channels differ.*channel="):
        system.embed(tmp_path / "call.wav")
    expected = system.embed(recordings[0])
    close(system.embed(tmp_path / "call.wav", channel=1), expected, 1e-3)
    close(system.embed([tmp_path / "copy.wav", tmp_path / "half.wav"]), expected.expand(2, -1), 1e-3)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.zeros(0), "no samples"),
        (np.arange(100) / 200, "too short"),
        (np.zeros(24000), "silent"),
        (np.full(24000, 0.3), "silent"),
        (np.full(9000, np.nan), "NaN"),
    ],
)
def test_audio_without_a_speaker_is_never_scored(bad, cause, system, recordings, tmp_path):
    soundfile.write(tmp_path / "bad.wav", bad, 8000, "FLOAT")
    with pytest.raises(InputError, match=f"bad.wav: .*{cause}"):
        system.verify(recordings[0], tmp_path / "bad.wav")


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "nist", "aiff"])
def test_a_truncated_file_is_refused(suffix, system, samples, tmp_path):
    path = tmp_path / f"cut.{suffix}"
    soundfile.write(path, np.tile(samples, 5), 8000)
    assert system.embed(path).isfinite().all()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"cut.{suffix}: (truncated|cannot be decoded)"):
        system.embed(path)


@pytest.mark.parametrize("length", [0x7FFFF000, 0xFFFFFFFF])
def test_a_streamed_header_is_read_to_the_end(length, system, recordings, tmp_path):
    content, size = recordings[0].read_bytes(), length.to_bytes(4, "little")
    (tmp_path / "piped.wav").write_bytes(content[:4] + size + content[8:40] + size + content[44:])
    close(system.embed(tmp_path / "piped.wav"), system.embed(recordings[0]))


def test_samples_in_the_low_end_of_their_container_are_refused(system, samples, tmp_path):
    data = ((samples * 2**22).astype("<i4") & 0xFFFFFF).tobytes()
    header = struct.pack(
        "<4sI8sIHHIIHH4sI", b"RIFF", 36 + len(data), b"WAVEfmt ", 16, 1, 1, 8000, 32000, 4, 24, b"data", len(data)
    )
    (tmp_path / "padded.wav").write_bytes(header + data)
    with pytest.raises(InputError, match=r"padded.wav: .*non-standard"):
        system.embed(tmp_path / "padded.wav")


def test_gradients_reach_the_waveform(system, samples):
    waveform = torch.tensor(samples[4000:5500]).double().requires_grad_()
    system = system.double()
    assert has_right_gradients(lambda x: system.embed(x, 8000), waveform, fast_mode=True, eps=1e-7, atol=1e-4)


def test_a_saved_model_is_whole_and_is_not_replaced_silently(system, recordings, tmp_path):
    system.save(tmp_path / "copy")
    with pytest.raises(InputError, match="already holds a model"):
        system.save(tmp_path / "copy")
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="other files"):
        system.save(tmp_path, overwrite=True)
    loaded = IVectorSystem.load((tmp_path / "copy").rename(tmp_path / "moved"))
    assert loaded.verify(*recordings[:2]) == pytest.approx(system.verify(*recordings[:2]), abs=1e-3)
    assert loaded.info == system.info


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "model.safetensors: damaged"),
        ("model.json", None, "not a stored model"),
        ("model.json", lambda b: b[:100], "model.json: damaged"),
        ("model.json", lambda b: b.replace(b'"PLDA"', b'"os.system"'), "model.json: damaged"),
        ("model.json", lambda b: json.dumps(json.loads(b) | {"format_version": 99}).encode(), "format version 99"),
    ],
)
def test_a_damaged_model_is_refused_by_name(name, damage, message, trained, tmp_path):
    path = shutil.copytree(trained / "model", tmp_path / "model") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InputError, match=message):
        IVectorSystem.load(path.parent)


@pytest.mark.parametrize("name", ["os.system", "builtins.eval", "IVectorSystem", "__class__"])
def test_a_description_can_name_only_the_packages_models(name, trained, tmp_path):
    path = shutil.copytree(trained / "model", tmp_path / "model") / "model.json"
    tree = [{"type": name, "command": f"touch {tmp_path}/ran"}]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"system": tree, "system_crc32": models._checksum(tree)}))
    with pytest.raises(InputError, match=f"the type '{name}'"):
        IVectorSystem.load(path.parent)


def test_the_library_imports_no_command_line_or_plotting_packages():
    code = "import sys; from ivector_torch import IVectorSystem; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.split()
    assert "torch" in modules and not {"hydra", "omegaconf", "matplotlib", "sklearn", "pyarrow"} & set(modules)


def test_a_batch_of_mixed_lengths_has_the_gradients_of_each_alone_in_double(system, recordings):
    signals = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in recordings[:3]]
    waveforms = [signal[:length].requires_grad_() for signal, length in zip(signals, (16000, 6000, 5900), strict=True)]
    system.embed(waveforms, sample_rate=8000).square().sum().backward()
    for waveform in waveforms:
        alone = waveform.detach().double().requires_grad_()
        system.double().embed([alone], sample_rate=8000).square().sum().backward()
        close(waveform.grad, alone.grad, 5e-3)
