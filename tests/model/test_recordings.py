"""The forms that a recording may take, and what must not change its vector."""

import io
import math
import shutil

import numpy as np
import pytest
import soundfile
import torch
from helpers import SMALL, close, run_with, train_with
from make_stored_fixture import STORED

from ivector_torch import Clip, InputError, IVectorSystem, Speakers
from ivector_torch.frontend import Frontend, FrontendOptions, resample
from ivector_torch.frontend.filters import remove_offset
from ivector_torch.model import analyzer
from ivector_torch.model import recordings as loading
from ivector_torch.model.extraction import joined_vectors


@pytest.fixture
def voices(recordings):
    """Two speakers' samples, of one length."""
    return np.stack([soundfile.read(recordings[i], frames=12000, dtype="float32")[0] for i in (0, 9)])


def cosine(a, b):
    return float(torch.cosine_similarity(a, b).min())


@pytest.mark.parametrize("rate", [8000, 44100])
@pytest.mark.parametrize("offset", [lambda t: 0.01, lambda t: -0.3, lambda t: 0.03 * t, lambda t: 0.05 * (6 * t).sin()])
def test_an_offset_or_a_drift_leaves_the_clean_vector(offset, rate, system, voices):
    clean = resample(torch.from_numpy(voices[0]), 8000, rate)
    shifted = clean + offset(torch.arange(len(clean)) / rate)
    assert cosine(system.embed([shifted, (shifted * 32767).short()], rate), system.embed(clean, rate)) > 0.995


def test_audio_without_an_offset_is_left_as_it_is():
    samples = (3000 * torch.randn(16001).diff()).short()
    assert remove_offset(samples, 16000) is samples


@pytest.mark.parametrize(("rate", "new_rate"), [(48000, 16000), (8000, 16000), (12000, 16000)])
def test_the_tuned_resampler_is_torchaudios(rate, new_rate):
    waveform = torch.randn(10_001)
    close(resample(waveform, rate, new_rate), resample(waveform.clone().requires_grad_(), rate, new_rate))


def test_bytes_file_objects_and_padded_batches_are_read(system, recordings, voices):
    with open(recordings[0], "rb") as file:
        forms = [file, recordings[0].read_bytes(), io.BytesIO(recordings[0].read_bytes())]
        close(torch.cat([system.embed(one) for one in forms]), system.embed(recordings[:1] * 3))
    padded = torch.tensor(voices).index_fill(1, torch.arange(9000, 12000), 0.5)
    close(system.embed(padded, 8000, lengths=[9000, 7000]), system.embed([voices[0, :9000], voices[1, :7000]], 8000))
    for lengths in ([9000], [9000, 12001], [1.0, 0.5]):
        with pytest.raises(InputError, match="lengths must give"):
            system.embed(padded, 8000, lengths=lengths)


def test_a_channel_is_obeyed_beside_a_clip_and_an_array(system, voices, tmp_path):
    soundfile.write(path := tmp_path / "call.wav", voices.T, 8000)
    expected, speakers = system.embed(voices[1], 8000), Speakers(system)
    for audio in (Clip(path), voices, [voices]):
        close(system.embed(audio, 8000, channel=1), expected, 1e-3)
    speakers.enroll("x", voices, 8000, channel=1)
    close(joined_vectors(system, speakers.embeddings_of("x")), expected, 1e-3)
    with pytest.raises(InputError, match="channels differ"):
        speakers.enroll("y", voices, 8000)


def test_repeats_are_known_by_their_content(system, recordings, tmp_path):
    speakers = Speakers(system)
    for take in recordings[:3]:
        speakers.enroll("takes", shutil.copy(take, tmp_path / "take.wav"))
    soundfile.write(tmp_path / "copy.flac", *soundfile.read(recordings[0]))
    for audio in (*[Clip(recordings[0])] * 3, tmp_path / "copy.flac", recordings[0].read_bytes()):
        speakers.enroll("once", audio)
    assert [len(speakers.embeddings_of(name)) for name in ("takes", "once")] == [3, 1]


@pytest.fixture
def short_pieces(monkeypatch):
    for module in (loading, analyzer):
        monkeypatch.setattr(module, "PIECE_SECONDS", 20)
    monkeypatch.setattr(loading, "_SHORT_FILE_BYTES", 0)


@pytest.mark.parametrize("model", ["trained", "trained_default"])
def test_a_long_recording_gives_its_vector_piece_by_piece(model, recordings, tmp_path, request):
    """Its last third is faint noise, which a piece that decided alone would take for speech."""
    folder = request.getfixturevalue(model) / "model"
    speech = np.concatenate([soundfile.read(path)[0] for path in recordings[:4] * 5])
    samples = np.concatenate([speech, 1e-4 * np.random.default_rng(0).standard_normal(8000 * 21)])
    soundfile.write(tmp_path / "long.wav", samples, 8000)
    soundfile.write(tmp_path / "short.wav", speech[:16000], 8000)
    system = IVectorSystem.load(folder)
    whole = system.embed([tmp_path / "long.wav", tmp_path / "short.wav"])
    request.getfixturevalue("short_pieces")
    run_with("extract", f"model={folder}", f"data.eval={tmp_path}", f"out={tmp_path}/out")
    for found in (system.embed([samples, speech[:16000]], 8000), np.load(tmp_path / "out/ivectors.npz")["vectors"]):
        assert 0.97 < cosine(torch.as_tensor(found), whole) < 1 - 1e-6


def test_every_kind_of_system_adds_up_the_pieces(recordings, request):
    samples = np.concatenate([soundfile.read(path)[0] for path in recordings[:4] * 5])
    parts = [IVectorSystem([part]) for part in IVectorSystem.load(STORED / "version1/model").subsystems]
    whole = [part.embed(samples, 8000) for part in parts]
    request.getfixturevalue("short_pieces")
    assert all(cosine(part.embed(samples, 8000), own) > 0.9 for part, own in zip(parts, whole, strict=True))


def test_alternating_segments_of_many_pipes_run_each_once_and_keep_their_order(trained, recordings, tmp_path):
    paths, count = recordings[:12], tmp_path / "count"
    (tmp_path / "wav.scp").write_text("".join(f"r{i} echo >> {count}; cat {p} |\n" for i, p in enumerate(paths)))
    rows = [(f"u{j}-{i}", i, 0.5 * j) for j in range(2) for i in range(12)]
    (tmp_path / "segments").write_text("".join(f"{u} r{i} {start} {start + 1}\n" for u, i, start in rows))
    keys = f"model={trained}/model", f"data.eval={tmp_path}", "data.allow_commands=true", f"out={tmp_path}/out"
    run_with("extract", *keys)
    found = np.load(tmp_path / "out/ivectors.npz")
    assert len(count.read_text()) == 12 and found["ids"].tolist() == [row[0] for row in rows]
    expected = IVectorSystem.load(trained / "model").embed([Clip(paths[i], start, start + 1) for _, i, start in rows])
    close(found["vectors"], expected, 1e-3)


def test_a_stray_narrow_file_is_named_and_does_not_set_the_rate(corpus, tmp_path):
    paths = sorted((corpus / "source").glob("*/*.wav"))[:60]
    for narrow, rate in ((1, 16000), (20, 8000)):
        for index, path in enumerate(paths):
            (target := tmp_path / "mixed" / path.parent.name).mkdir(parents=True, exist_ok=True)
            factor = 1 if index < narrow else 2
            soundfile.write(target / path.name, soundfile.read(path)[0].repeat(factor), 8000 * factor)
        keys = *SMALL, "calibration_folds=0", f"data.train={tmp_path}/mixed", f"out={tmp_path}/{rate}"
        if narrow == 1:
            with pytest.warns(UserWarning, match=f"8000 Hz meets a 16000 Hz model.*{paths[0].name}"):
                train_with(*keys)
        else:
            train_with(*keys)
        assert IVectorSystem.load(tmp_path / f"{rate}/model").sample_rate == rate


@pytest.mark.filterwarnings("error")
def test_a_model_for_the_telephone_band_takes_8_khz_without_a_warning(system, recordings):
    (part,), options = system.subsystems, FrontendOptions(sample_rate=16000, high_hz=3700)
    narrow = IVectorSystem([part.replace(embedder=part.embedder.replace(frontend=Frontend(options)))]).to(system.device)
    assert math.isfinite(narrow.verify(*recordings[:2]))


def test_a_manifest_with_few_labels_says_how_many(corpus, tmp_path):
    paths = sorted((corpus / "source").glob("*/*.wav"))
    rows = [f"{path},{path.parent.name * (index < 40)}\n" for index, path in enumerate(paths)]
    (tmp_path / "list.csv").write_text("".join(["path,speaker\n", *rows]))
    with pytest.warns(UserWarning, match="only 40 of 150 utterances have a speaker"):
        train_with(*SMALL, "calibration_folds=0", f"data.train={tmp_path}/list.csv", f"out={tmp_path}/run")
