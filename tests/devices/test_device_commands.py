"""The commands and the Python API on a GPU give what they give on the CPU."""

import re
from contextlib import nullcontext

import kaldiio
import numpy as np
import pytest
import soundfile
import torch
from helpers import close, run_with, scores_of, train_with
from pretended import Counts, assert_no_growth
from store.test_kaldi_import import handmade  # noqa: F401

from ivector_torch import IVectorSystem, Speakers
from ivector_torch.model import recordings as loading
from ivector_torch.simulation import synthetic
from ivector_torch.simulation.copies import random_channel
from ivector_torch.simulation.matching import ChannelMatch
from ivector_torch.simulation.synthetic import Part

TINY = "ubm.components=4", "tv.rank=4", "augmentation=0", "speech_detector=energy", "calibration_folds=1"


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """The least corpus that every method accepts."""
    folder = tmp_path_factory.mktemp("few")
    parts = {"source": Part(12, 2, False, True), "adapt": Part(10, 3, True, False), "eval": Part(3, 2, False, True)}
    synthetic.write_corpus(folder, parts=parts, seconds=1.5)
    for part in ("source", "eval"):
        speakers = sorted(path.name for path in (folder / part).iterdir())
        (folder / part / "spk2gender").write_text("".join(f"{s} {'fm'[i % 2]}\n" for i, s in enumerate(speakers)))
    return folder


@pytest.fixture
def files(few):
    return sorted(few.glob("eval/*/*.wav"))


@pytest.fixture
def talk(files, tmp_path):
    """Of two speakers."""
    soundfile.write(tmp_path / "talk.wav", np.concatenate([soundfile.read(path)[0] for path in files[:4]]), 8000)
    return tmp_path / "talk.wav"


@pytest.fixture(autouse=True)
def less_work_on_the_host(monkeypatch):
    """The charts, the fusion's steps and the channel's estimate never see a device, and would take most of the time."""

    def match_channel(source, new, rate, *_):
        talkers = torch.cat([samples.float() for samples in source])
        return ChannelMatch([random_channel(1, rate, 0)], {"noise": 1.0}, 9.0, (0, rate / 2), talkers, rate)

    monkeypatch.setattr("ivector_torch.commands.outputs.render_report", lambda *_: "")
    monkeypatch.setattr("ivector_torch.backend.fusion._STEPS", 10)
    monkeypatch.setattr("ivector_torch.training.adapt.stages.match_channel", match_channel)


def assert_trains(gpu, few, out, *keys):
    """The stored model must give on the CPU the scores that its training gave on the GPU."""
    tests = f"data.eval={few}/eval", "metrics.resamples=10"
    adapts = [f"data.adapt={few}/adapt"] * any(key.startswith("+adapt") for key in keys)
    train_with(*keys, *adapts, f"data.train={few}/source", *tests, f"device={gpu}", f"out={out}/gpu")
    run_with("score", f"model={out}/gpu/model", *tests, "device=cpu", f"out={out}/cpu")
    close(*(list(scores_of(out / name).values()) for name in ("gpu", "cpu")), 5e-3)


def test_the_default_trains_and_adapts(gpu, few, tmp_path):
    assert_trains(
        gpu, few, tmp_path, "+adapt=[channel,auto]", "ubm.components=2", "augmentation=2", "calibration_folds=1"
    )
    system = IVectorSystem.load(tmp_path / "gpu/model")
    assert "It is simulated on the source" in " ".join(system.info["notes"])


@pytest.mark.parametrize(
    "keys",
    [
        "+adapt=[combined,coral,center] backend=factor_plda norm=as norm.top=5 ubm.shortlist=3",
        "+adapt=[map,kaldi] norm=zt",
        "+adapt=[concat,whiten,coral_plus,cluster] gender_dependent=true",
        "+recipe=li2014 backend=svm",
        "system=gmm_ubm norm=zt",
        "system=gsv_svm norm=t system.nap_rank=2",
        "system=jfa norm=z system.channel_rank=2",
    ],
)
def test_every_kind_of_system_trains(keys, gpu, few, tmp_path):
    assert_trains(gpu, few, tmp_path, *TINY, *keys.split())


def test_an_imported_kaldi_model_adapts(handmade, gpu, few, tmp_path):  # noqa: F811
    run_with("import_kaldi", f"kaldi={tmp_path}", f"out={tmp_path}/imported")
    assert_trains(gpu, few, tmp_path, f"model={tmp_path}/imported/model", "+adapt=map")


def numbers_in(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+(?:e-?\d+)?", text)]


def test_the_commands_that_use_a_model(trained_default, gpu, few, files, talk, tmp_path, capsys, monkeypatch):
    def results(device):
        (folder := tmp_path / device.partition(":")[0]).mkdir()
        monkeypatch.chdir(folder)

        def run(name, *keys):
            capsys.readouterr()
            run_with(name, f"model={trained_default}/model", f"device={device}", *keys)
            return capsys.readouterr().out

        data, people = f"data.eval={few}/eval", "speakers=people"
        run("extract", data, "out=whole")
        run("extract", f"data.eval={files[0]}", "online=true", "period=70", "half_life=1", "out=online")
        run("calibrate", data, "out=calibrated")
        run("cluster", data, "num_speakers=3", "out=clusters")
        run("enroll", f"data.enroll={few}/eval", people)
        run("identify", f"test={few}/eval", people, "out=identified")
        run("diarize", f"data.eval={talk}", people, "num_speakers=2", "out=turns")
        return [
            np.stack([vector for _, vector in kaldiio.load_ark("whole/ivectors.ark")]),
            next(kaldiio.load_ark(str(next(folder.glob("online/*.ark")))))[1],
            [IVectorSystem.load("calibrated/model").verify(*files[1:3])],
            [int(line[-1]) for line in (folder / "clusters/utt2spk").read_text().splitlines()],
            numbers_in((folder / "turns/diarization.rttm").read_text()),
            numbers_in((folder / "identified/identified.csv").read_text()),
            numbers_in(run("identify", f"test={files[0]}", people, "format=json")),
            numbers_in(run("verify", f"enroll={files[0]}", f"test={talk}", "format=json")),
        ]

    for found, expected in zip(results(gpu), results("cpu"), strict=True):
        close(found, expected, 5e-3)


def test_the_python_calls_take_audio_from_any_device(trained_default, gpu, files, tmp_path, monkeypatch, request):
    monkeypatch.setattr(loading, "PIECE_SECONDS", 3)
    waveforms = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in files[:4]]

    def results(device, source):
        system, audio = IVectorSystem.load(trained_default / "model", device), [one.to(source) for one in waveforms]
        vectors = system.embed([files[0], audio[1], (32767 * audio[2]).short().cpu(), audio[3] + 0.05], 8000)
        assert vectors.device == system.device
        stream, speakers = system.stream(8000), Speakers(system)
        stream.push(audio[0])
        speakers.enroll("a", audio[:2], sample_rate=8000)
        speakers.enroll("b", vectors[2:].to(source))
        speakers.save(tmp_path / "people", overwrite=True)
        ranking = Speakers.load(tmp_path / "people", system).identify(audio[0], sample_rate=8000).ranking
        system.embed(wanted := audio[0].clone().requires_grad_(), 8000).square().sum().backward()
        return [
            vectors,
            system.embed(audio[0].repeat_interleave(2).expand(2, -1), 16000, channel=1),
            system.embed(torch.cat(audio), 8000),  # in pieces
            system.posterior(audio[0], 8000)[1],
            system.compare([audio[:2], audio[2]], vectors.to(source), 8000),
            stream.vector,
            system.windows(audio[0], 0.5, sample_rate=8000)[1],
            [turn[:2] for turn in system.diarize(torch.cat(audio), speakers, 2, 8000)],
            [one.score for one in ranking],
            system.cluster(vectors.to(source), 2),
            wanted.grad,
        ]

    with request.getfixturevalue("gpus").counting() if gpu != "cuda" else nullcontext(Counts()) as counts:
        on_gpu = results(gpu, "cuda:0")
    for found, expected in zip(on_gpu, results("cpu", "cpu"), strict=True):
        close(found, expected, 5e-3)
    assert not counts.rounded


@pytest.mark.parametrize("source", ["cpu", "cuda:0"])
def test_a_batch_takes_no_more_operations_or_waits_for_more_recordings(source, trained_default, gpus, files):
    system = IVectorSystem.load(trained_default / "model", "cuda:1")
    waveform = torch.from_numpy(soundfile.read(files[0], dtype="float32")[0]).repeat_interleave(2)

    def counted(recordings):
        audio = [one.to(source) for one in (waveform, (32767 * waveform).short())] * (recordings // 2)
        with gpus.counting() as counts:
            system.compare(audio, system.posterior(audio, 16000)[0].to(source), 16000)
        return counts

    counted(2)
    assert_no_growth(counted(2), counted(6))
