"""The stream, and the online i-vectors that are made with it."""

import math
import shutil
import subprocess
from itertools import pairwise

import kaldiio
import numpy as np
import pytest
import soundfile
import torch
from helpers import array, close, run_with

from ivector_torch import Clip, InputError, IVectorSystem, Speakers
from ivector_torch.frontend import resample
from ivector_torch.model.embedders import StatisticsExtractor
from ivector_torch.model.extraction import analyzer_of, embedder_fingerprint, joined_vectors
from ivector_torch.model.recordings import load
from ivector_torch.model.stream import online_matrices

RATE = 8000


def speech_of(paths):
    return np.concatenate([soundfile.read(path, dtype="int16")[0] for path in paths])


def streamed(system, samples, chunk=None, rate=RATE, **options):
    stream = system.stream(rate, **options)
    for start in range(0, len(samples), chunk or len(samples)):
        stream.push(samples[start : start + (chunk or len(samples))])
    return stream


def cosine(a, b):
    return float(torch.cosine_similarity(a.flatten(), b.flatten(), 0))


@pytest.fixture(scope="module")
def voices(recordings):
    """8 s of each of two speakers."""
    return speech_of(recordings[:4]), speech_of(recordings[4:8])


def test_a_short_stream_is_the_recording_and_a_long_one_ends_near_it(trained_default, voices):
    system, long = IVectorSystem.load(trained_default / "model"), np.tile(voices[0], 2)
    stream, whole = streamed(system, voices[0][: 3 * RATE], 800), system.embeddings(voices[0][: 3 * RATE], RATE)
    close(stream.vector, joined_vectors(system, whole)[0], 1e-3)
    close(stream.embeddings.conditions, whole.conditions)
    stream, whole = streamed(system, long, 800), system.embeddings(long, RATE)
    assert cosine(stream.vector, joined_vectors(system, whole)) > 0.97
    assert stream.speech_seconds == pytest.approx(float(whole.speech_seconds), rel=0.05)


@pytest.mark.parametrize(("rate", "half_life"), [(RATE, None), (11025, 3.0)])
def test_neither_the_chunks_nor_reading_change_the_result(system, voices, rate, half_life):
    floats = resample(torch.from_numpy(np.concatenate(voices) / 2**15).float(), RATE, rate)[:-777]
    samples = (floats * 2**15).round().clamp(-(2**15), 2**15 - 1).short().numpy()
    expected = streamed(system, samples, None, rate, half_life=half_life).vector
    close(streamed(system, samples / 2**15, 333, rate, half_life=half_life).vector, expected)
    stream, buffer = system.stream(rate, half_life), np.empty((len(samples), 1), np.float32)
    for start, stop in pairwise([0, 0, 1, 2, 5 * rate + 1, 9 * rate, 9 * rate + 7, len(samples)]):
        buffer[: stop - start, 0] = samples[start:stop] / 2**15
        stream.push(buffer[: stop - start])
        assert stream.vector.isfinite().all()
    close(stream.vector, expected)


def test_a_trace_gives_the_vector_as_it_was(system, voices):
    samples, positions = np.concatenate(voices), [0, 3 * RATE + 5, 9 * RATE, 14 * RATE]
    expected = [streamed(system, samples[:position], 4000).vector for position in positions]
    close(system.stream(RATE).trace(samples, positions), torch.stack(expected))


def test_forgetting_follows_its_equation(system, voices):
    """A frame weighs 2^(−a / h) after a seconds of speech, and w = (I + Σ N TᵀΣ⁻¹T)⁻¹ Σ TᵀΣ⁻¹F."""
    samples, half_life = np.concatenate([voices[0][: 3 * RATE], voices[1][: 3 * RATE]]), 2.0
    (batch,) = analyzer_of(system).batches([samples], RATE, None)
    (frames,), seconds = next(iter(batch.pieces)).frames.values(), float(batch.conditions[0, 0])
    ages = seconds * (1 - (np.arange(len(frames.values)) + 0.5) / len(frames.values))
    posteriors = array(system.ubm(frames.values)) * 2 ** (-ages[:, None] / half_life)
    counts, matrix = posteriors.sum(0), array(system.subspace.matrix)
    first = posteriors.T @ array(frames.values) - counts[:, None] * array(system.ubm.means)
    scaled = matrix / array(system.subspace.variances)[..., None]
    precision = np.eye(matrix.shape[2]) + np.einsum("c,cdr,cds->rs", counts, scaled, matrix)
    stream = streamed(system, samples, half_life=half_life)
    close(stream.vector, np.linalg.solve(precision, np.einsum("cdr,cd->r", scaled, first)), 0.01)
    assert stream.speech_seconds == pytest.approx(counts.sum() * seconds / len(ages), rel=0.01)


def test_forgetting_follows_a_new_speaker_in_constant_memory(system, voices):
    samples, last = np.concatenate([voices[0], voices[0], voices[1], voices[1]]), system.embed(voices[1], RATE)
    forgetting, keeping = (streamed(system, samples, half_life=half_life) for half_life in (2.0, None))
    assert cosine(forgetting.vector, last) > 0.85 > cosine(keeping.vector, last)
    assert forgetting.speech_seconds == pytest.approx(2.0 / math.log(2), rel=0.01)
    assert sum(chunk.untyped_storage().nbytes() for chunk in keeping._chunks) <= 4 * 9 * RATE


@pytest.mark.parametrize("level", [0, 30])
def test_silence_or_noise_before_the_speech_adds_nothing(system, voices, level):
    stream = system.stream(RATE)
    assert not stream.vector.any()
    stream.push((level * np.random.default_rng(0).standard_normal(13 * RATE)).astype(np.int16))
    assert not stream.vector.any() and stream.speech_seconds == 0
    stream.push(voices[0])
    assert cosine(stream.vector, system.embed(voices[0], RATE)) > 0.95


def test_streams_without_speech_are_no_evidence():
    system, time = IVectorSystem.load(), np.arange(4 * 16000) / 16000
    ringing = 0.2 * (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 480 * time)) * (time < 2)
    silent, ringing = (streamed(system, samples, rate=16000) for samples in (0 * ringing, ringing))
    assert system.verify(silent.vector, ringing.vector) <= 0
    assert system.score(system.enroll(silent.embeddings), ringing.embeddings).item() <= 0
    with pytest.raises(InputError, match="no speech"):
        Speakers(system).add(["nobody"], ringing.embeddings)


def test_a_stream_refuses_what_it_cannot_read_and_goes_on(system, voices):
    stream = streamed(system, voices[0][: 2 * RATE])
    for chunk, message in [(b"ab", "not bytes"), (np.ones((2, 80)), "one channel"), (np.full(RATE, np.nan), "NaN")]:
        with pytest.raises(InputError, match=message):
            stream.push(chunk)
    with pytest.raises(InputError, match="from 16000 to 16080"):
        stream.trace(voices[0][:80], [80])
    close(stream.vector, system.embed(voices[0][: 2 * RATE], RATE)[0], 1e-3)
    for options in ({"sample_rate": 16}, {"half_life": 0}):
        with pytest.raises(InputError, match=next(iter(options))):
            system.stream(**options)
    part = system.subsystems[0].replace(embedder=StatisticsExtractor(system.frontend, system.ubm))
    with pytest.raises(InputError, match="only i-vectors"):
        system.replace(subsystems=[part]).stream()


@pytest.fixture
def online(trained, voices, tmp_path):
    """Runs extract online=true on a long recording, its start, and noise."""
    long = np.concatenate(voices)[: 10 * RATE + 123]
    audio = {"long": long, "start": long[: 3 * RATE + 100], "noise": np.random.default_rng(0).normal(0, 0.1, RATE)}
    for name, samples in audio.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE)
    (tmp_path / "wav.scp").write_text("".join(f"{name} {tmp_path}/{name}.wav\n" for name in sorted(audio)))

    def run(*keys):
        run_with("extract", f"model={trained}/model", f"data.eval={tmp_path}", f"out={tmp_path}/out", *keys)
        return dict(kaldiio.load_scp(str(tmp_path / "out/ivector_online.scp")))

    return run


def test_online_rows_know_the_audio_up_to_their_frame(online, system, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"noise\.wav: holds no speech"):
        online("online=true")
    with pytest.raises(InputError, match="need online=true"):
        online("period=5")
    assert not list(tmp_path.glob("out/ivector*"))
    found = online("online=true", "skip_unusable=true")
    assert {name: len(rows) for name, rows in found.items()} == {"long": 100, "start": 30}  # of 1,000 and 299 frames
    assert (tmp_path / "out/ivector_period").read_text() == "10\n"
    close(found["start"], found["long"][:30])
    assert (tmp_path / "out/final.ie.id").read_text() == f"{embedder_fingerprint(system)}\n"
    # Row i ends at 0.1 i + 0.025 s, and the vector changes at 0.5 s and then every 1.5 s.
    assert (np.flatnonzero(np.diff(found["long"], axis=0).any(1)) + 1).tolist() == [5, *range(15, 100, 15)]
    assert not found["long"][:5].any()
    for row in (15, 30):
        close(found["long"][row], system.embed(Clip(tmp_path / "long.wav", end=row / 10))[0], 1e-3)
    assert cosine(torch.tensor(found["long"][-1]), system.embed(Clip(tmp_path / "long.wav", end=9))) > 0.85

    monkeypatch.setattr("ivector_torch.model.recordings.PIECE_SECONDS", 5)
    monkeypatch.setattr("ivector_torch.model.stream._BLOCK_SECONDS", 2)
    monkeypatch.setattr("ivector_torch.model.stream._BATCH_WINDOWS", 4)
    in_blocks = online("online=true", "skip_unusable=true", "period=70", "overwrite=true")
    for name, rows in found.items():
        close(in_blocks[name], rows[::7])


def test_online_rows_forget_and_start_afresh(system, voices):
    both, last = (load(samples, sample_rate=RATE) for samples in (np.concatenate(voices), voices[1]))
    keeping, alone = online_matrices(system, [both, last], 10, None)
    (forgetting,) = online_matrices(system, [both], 10, 2.0)
    close(alone, next(online_matrices(system, [last], 10, None)))
    assert cosine(forgetting[-1], alone[-1]) > cosine(keeping[-1], alone[-1]) + 0.1


@pytest.mark.skipif(not shutil.which("feat-to-len"), reason="Kaldi is not on PATH")
def test_kaldi_reads_a_row_for_every_period_of_its_frames(online, tmp_path):
    online("online=true", "skip_unusable=true", "period=7")

    def lengths(table):
        printed = subprocess.run(["feat-to-len", table, "ark,t:-"], cwd=tmp_path, capture_output=True, text=True).stdout
        return {name: int(count) for name, count in map(str.split, printed.splitlines())}

    frames = lengths(f"ark:compute-mfcc-feats --sample-frequency={RATE} scp:wav.scp ark:- |")
    expected = {name: math.ceil(frames[name] / 7) for name in ("long", "start")}
    assert lengths("scp:out/ivector_online.scp") == expected
