"""Imported networks, on a tiny one: the mean over time of a random layer."""

import copy
import math
import sys

import numpy as np
import onnx
import pytest
import soundfile
import torch
from helpers import close, run_with
from onnx import TensorProto, helper, numpy_helper
from torchaudio.compliance import kaldi

from ivector_torch import InputError, IVectorSystem, Speakers
from ivector_torch.core.frames import Frames
from ivector_torch.model import network

RATE = 8000
LAYER = np.random.default_rng(0).standard_normal((40, 12)).astype(np.float32) / 10
SHERPA = {"framework": "3d-speaker", "normalize_samples": "1", "feature_normalize_type": "global-mean"}


def write_network(path, names=("feature", "embedding"), shape=("B", "T", 40), metadata=None, **saving):
    nodes = [
        helper.make_node("MatMul", [names[0], "layer"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("ReduceMean", ["active"], [names[1]], axes=[1], keepdims=0),
    ]
    ports = zip(names, (shape, (shape[0], 12)), strict=True)
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)] for name, sizes in ports]
    graph = helper.make_graph(nodes, "tiny", *ports, [numpy_helper.from_array(LAYER, "layer")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, {"sample_rate": str(RATE)} if metadata is None else metadata)
    onnx.save(model, path, **saving)
    return path


def reference(features):
    centred = features.double() - features.double().mean(0)
    return (centred @ torch.from_numpy(LAYER).double()).relu().mean(0)


@pytest.fixture
def tiny(tmp_path):
    return write_network(tmp_path / "tiny.onnx")


@pytest.mark.parametrize(
    ("names", "metadata", "keys", "window", "scale"),
    [
        (("feature", "embedding"), {}, {}, "povey", 1),
        (("feats", "embs"), {}, {}, "hamming", 2**15),
        (("x", "embedding"), SHERPA, {}, "povey", 1),
        (("feats", "embs"), {"framework": "wespeaker", "normalize_samples": "0"}, {}, "hamming", 2**15),
        (("x", "y"), {"normalize_samples": "0"}, {"family": "3d-speaker"}, "povey", 2**15),
    ],
)
def test_each_family_gets_its_features_of_the_speech(names, metadata, keys, window, scale, recordings, tmp_path):
    path = write_network(tmp_path / "a.onnx", names, metadata=metadata)
    system = IVectorSystem.from_onnx(path, sample_rate=RATE, **keys)
    samples = torch.from_numpy(soundfile.read(recordings[0], dtype="float32")[0])
    samples = torch.cat([1e-5 * torch.randn(RATE), (samples - samples.mean()) / 100])  # so quiet that the floor matters
    features = kaldi.fbank(scale * samples[None], num_mel_bins=40, sample_frequency=RATE, window_type=window)
    is_speech = system.detector([samples], RATE)[0][1 : len(features) + 1]
    assert not is_speech[:50].any() and is_speech.sum() > 50
    close(system.embed(samples, RATE)[0], reference(features[is_speech]), 1e-3)


@pytest.mark.parametrize("batch", ["B", 1])
def test_utterances_of_any_lengths_get_their_own_vectors(batch, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_MOST_FRAMES", 100)
    (embedder,) = IVectorSystem.from_onnx(write_network(tmp_path / "a.onnx", shape=(batch, "T", 40))).embedders
    utterances = [10 + torch.randn(length, 40) for length in (60, 7, 300, 60, 0, 61)]
    expected = [reference(frames) if len(frames) else torch.zeros(12) for frames in utterances]
    close(embedder(Frames.pack(utterances)), torch.stack(expected))


def test_a_stored_model_holds_the_network(tiny, recordings, tmp_path):
    system = IVectorSystem.from_onnx(tiny)
    vectors = system.embed(recordings[:2])
    run_with("import_onnx", f"onnx={tiny}", f"out={tmp_path}/out")
    tiny.unlink()
    loaded = IVectorSystem.load(tmp_path / "out/model")
    assert torch.equal(loaded.embed(recordings[:2]), vectors) and not loaded.calibrated
    assert torch.equal(copy.deepcopy(system).embed(recordings[:2]), vectors)
    speakers = Speakers(loaded)
    speakers.enroll("a", recordings[0])
    speakers.save(tmp_path / "speakers")
    assert Speakers.load(tmp_path / "speakers", system).verify("a", recordings[0]) == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_gpu_gives_the_same_vectors(tiny, gpu, recordings):
    vectors = IVectorSystem.from_onnx(tiny, gpu).embed(recordings[:3])
    assert vectors.is_cuda
    close(vectors, IVectorSystem.from_onnx(tiny).embed(recordings[:3]), 1e-2)


def test_beside_a_model_it_is_one_more_view(tiny, trained, recordings, tmp_path):
    run_with("import_onnx", f"onnx={tiny}", f"model={trained}/model", f"out={tmp_path}/out")
    systems = IVectorSystem.load(trained / "model"), IVectorSystem.from_onnx(tiny)
    both = IVectorSystem.load(tmp_path / "out/model")
    parts = [system.replace(detector=both.detector).embed(recordings[:2]) for system in systems]
    close(both.embed(recordings[:2]), torch.cat(parts, 1))
    assert math.isfinite(both.verify(*recordings[:2])) and not both.calibrated
    with pytest.raises(InputError, match="8000 Hz, and the model at 16000 Hz"):
        IVectorSystem.from_onnx(tiny, beside=IVectorSystem.load())


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ({"names": ("x", "y")}, {}, "does not say which features 'x' takes"),
        ({"metadata": {"framework": "nemo"}}, {}, "family 'nemo' are unknown"),
        ({"metadata": SHERPA | {"feature_normalize_type": "per_feature"}}, {}, "'per_feature' is unknown"),
        ({"metadata": SHERPA}, {"family": "wespeaker"}, "says that its framework is '3d-speaker'"),
        ({}, {"sample_rate": 16000}, "says that its sample_rate is '8000'"),
        ({"metadata": {"sample_rate": "fast"}}, {}, "sample_rate"),
        ({"shape": ("B", 200, 40)}, {}, "any number of frames"),
        ({"shape": ("B", "T", "bands")}, {}, "fails on features"),
        ({"save_as_external_data": True, "location": "weights", "size_threshold": 0}, {}, "weights in other files"),
    ],
)
def test_what_is_unknown_is_refused_by_name(file, keys, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where ONNX Runtime would look for weights
    with pytest.raises(InputError, match=rf"a\.onnx: .*{message}"):
        IVectorSystem.from_onnx(write_network(tmp_path / "a.onnx", **file), **keys)


def test_other_files_and_a_missing_runtime_are_named(tiny, tmp_path, monkeypatch):
    (tmp_path / "cut.onnx").write_bytes(tiny.read_bytes()[:500])
    for name, message in (("cut.onnx", "not a network"), ("gone.onnx", "no such ONNX file")):
        with pytest.raises(InputError, match=f"{name}: {message}"):
            IVectorSystem.from_onnx(tmp_path / name)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="pip install onnxruntime"):
        IVectorSystem.from_onnx(tiny)
