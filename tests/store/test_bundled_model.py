"""The model that comes with the package, its compact form, and the script that trains it."""

import importlib.util
import json
import zlib

import pytest
import safetensors.torch
import soundfile
import torch
import yaml
from helpers import ROOT

from ivector_torch import InputError, IVectorSystem
from ivector_torch.evaluation import eer
from ivector_torch.model.extraction import embedder_fingerprint
from ivector_torch.model.scoring import is_fused
from ivector_torch.store import models


@pytest.fixture
def script():
    specification = importlib.util.spec_from_file_location("script", ROOT / "scripts/build_bundled_model.py")
    specification.loader.exec_module(script := importlib.util.module_from_spec(specification))
    return script


def test_it_is_small_calibrated_and_credits_its_speech():
    system = IVectorSystem.load()
    assert sum(file.stat().st_size for file in models.FOLDER.iterdir()) <= 12_000_000
    assert system.calibrated and is_fused(system) and system.ceiling and system.sample_rate == 16000
    assert len(system.info["credit"]) == 3 and all("CC BY 4.0" in line for line in system.info["credit"])
    # Users' files of enrolled speakers hold this, so another extractor would cost them their enrolments.
    assert embedder_fingerprint(system) == "7118c835783d5865"


def test_it_tells_synthetic_voices_apart_and_survives_saving(recordings, device, tmp_path):
    system = IVectorSystem.load(device=device)
    # To it these voices are one strange channel, in which the ceiling flattens the ratios.
    scores = system.replace(ceiling=None).compare(recordings[::2], recordings[1::2]).cpu()
    assert eer(scores.flatten(), (torch.arange(20)[:, None] // 2 == torch.arange(20) // 2).flatten()) < 0.3
    system.save(tmp_path / "copy")
    saved = IVectorSystem.load(tmp_path / "copy")
    assert saved.calibrated and saved.fingerprint() == system.fingerprint()


def test_it_adapts_and_keeps_its_credit(recordings):
    system = IVectorSystem.load()
    adapted = system.adapt(recordings[:12])
    assert adapted.calibrated and adapted.info["credit"] == system.info["credit"]


def test_a_compact_model_scores_as_the_whole_one(script, trained, recordings, tmp_path):
    whole = IVectorSystem.load(trained / "model")
    script.save_compact(tmp_path / "compact", whole)
    compact = IVectorSystem.load(tmp_path / "compact")
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (tmp_path / "compact", trained / "model")]
    assert sizes[0] < 0.5 * sizes[1] and compact.calibrated
    expected, found = (system.compare(recordings[:8], recordings[8:16]) for system in (whole, compact))
    assert 0 < (expected - found).abs().max() < 0.03 * expected.std()


@pytest.mark.parametrize("change", [lambda steps: steps[:1, :1].clone(), torch.Tensor.long, lambda steps: steps + 1e14])
def test_steps_that_do_not_fit_their_codes_are_refused(change, script, trained, tmp_path):
    script.save_compact(tmp_path / "model", IVectorSystem.load(trained / "model"))
    tensors = safetensors.torch.load_file(path := tmp_path / "model/model.safetensors")
    name = next(name for name in tensors if name.endswith("subspace.matrix.steps"))
    path.write_bytes(content := safetensors.torch.save(tensors | {name: change(tensors[name])}))
    description = json.loads((tmp_path / "model/model.json").read_text())
    (tmp_path / "model/model.json").write_text(json.dumps(description | {"crc32": zlib.crc32(content)}))
    with pytest.raises(InputError, match=r"damaged.*steps"):
        IVectorSystem.load(tmp_path / "model")


def test_the_script_trains_on_the_listed_speakers_of_each_layout(script, recordings, tmp_path, monkeypatch):
    layouts = {
        "librispeech": "dev-clean/{speaker}/7/{speaker}-7-{take}.flac",
        "speechocean762": "WAVE/SPEAKER{speaker}/0{speaker}{take}.WAV",
        "commands": "word{take}/{speaker}_nohash_0.wav",
    }
    for number, path in enumerate(recordings):
        for corpus, layout in layouts.items():
            target = tmp_path / corpus / layout.format(speaker=f"000{number // 4}", take=number % 4)
            target.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(target, *soundfile.read(path))
    listed = {"librispeech": {"0000": 4, "0001": 2}, "speechocean762": {"0002": 9}, "commands": {"0003": 1}}
    (tmp_path / "speakers.yaml").write_text(yaml.safe_dump(listed))
    keys = ["fusion=false", "ubm.components=8", "tv.rank=5", "augmentation=0", "speech_detector=energy"]
    words = ["script", *(tmp_path / name for name in (*layouts, "out")), *keys]

    monkeypatch.setattr("sys.argv", [*map(str, words), f"--speakers={tmp_path}/speakers.yaml"])
    script.main()
    info = IVectorSystem.load(tmp_path / "out").info
    assert (info["data"]["data.train"]["utterances"], info["data"]["data.train"]["speakers"]) == (11, 4)
    monkeypatch.setattr("sys.argv", list(map(str, words)))
    with pytest.raises(SystemExit, match="has too little of 357 speakers of librispeech"):
        script.main()
