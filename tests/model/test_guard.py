"""Strangers who share a processing, in every way of asking. The voices are synthetic."""

import io
import math

import numpy as np
import pytest
import soundfile
import torch
from helpers import close, unguarded
from scipy import signal
from sounds import RATE, SOUNDS

from ivector_torch import IVectorSystem, Speakers
from ivector_torch.evaluation import eer
from ivector_torch.frontend import resample
from ivector_torch.model.extraction import embedder_fingerprint
from ivector_torch.model.scoring import recalibrated
from ivector_torch.simulation import synthetic

SURE = math.log(10)
PEOPLE = torch.arange(40) // 4
IS_STRANGER = PEOPLE[:, None] != PEOPLE


def mp3(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, format="MP3", compression_level=0.9, bitrate_mode="CONSTANT")
    return soundfile.read(io.BytesIO(file.getvalue()))[0]


def behind(name):
    return lambda samples: samples + 0.3 * samples.std() * np.resize(SOUNDS[name] / SOUNDS[name].std(), len(samples))


def band(low, high):
    return lambda samples: signal.sosfilt(signal.ellip(8, 0.5, 90, [low, high], "band", fs=RATE, output="sos"), samples)


PROCESSINGS = {
    "mp3": mp3,
    "gate": lambda samples: samples * (np.convolve(abs(samples), np.ones(160) / 160, "same") > 0.4 * samples.std()),
    "music": behind("chords"),
    "hum": behind("hum"),
    "clipping": lambda samples: np.clip(30 * samples, -1, 1),
    "headset": lambda samples: np.tanh(8 * signal.lfilter(*signal.iirpeak(2500, 2, RATE), samples) + samples),
}


@pytest.fixture(scope="module")
def voices(recordings):
    read = (torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in recordings)
    return [0.05 * resample(samples / samples.std(), synthetic.RATE, RATE).numpy() for samples in read]


@pytest.fixture(scope="module")
def bundled():
    return IVectorSystem.load()


@pytest.fixture(scope="module")
def shifted(bundled, voices):
    """Bare vectors, all moved as by one channel that nobody simulated."""
    vectors = bundled.embed(voices, RATE)
    return vectors + 2 * vectors.std(0) * torch.randn(vectors.shape[1], generator=torch.Generator().manual_seed(0))


def sure_of_strangers(scores):
    return float((scores[IS_STRANGER] > SURE).float().mean())


@pytest.mark.parametrize("name", PROCESSINGS)
def test_a_shared_processing_makes_it_sure_of_few_strangers(bundled, voices, name):
    vectors = bundled.embed([PROCESSINGS[name](voice) for voice in voices], RATE, unusable="zero")
    guarded, plain = (system.compare(vectors, vectors) for system in (bundled, unguarded(bundled)))
    assert sure_of_strangers(guarded) < 0.02 and sure_of_strangers(plain) > 0.1


def test_a_shared_shift_makes_only_the_unguarded_system_sure(bundled, shifted):
    guarded, plain = (system.compare(shifted, shifted) for system in (bundled, unguarded(bundled)))
    assert sure_of_strangers(guarded) < 0.1 < 0.5 < sure_of_strangers(plain)


@pytest.mark.parametrize(("seconds", "length"), [(3.0, 0), (30.0, math.log(5)), (600.0, math.log(10))])
def test_the_fusions_discount_for_a_shared_shift_follows_its_formula(bundled, shifted, seconds, length):
    embeddings, space = bundled.embeddings(shifted), bundled.combiner.space
    embeddings.speech_seconds[:] = seconds
    views = zip(space.projections, embeddings.items, strict=False)
    points = torch.cat([(rows.double() - view.mean) @ view.matrix.double() for view, rows in views], 1)
    elsewhere = 1 - space.voice_shares.double()
    shift = ((points * elsewhere) @ points.T / elsewhere.sum()).clamp_min(0).log1p()
    systems = unguarded(bundled), bundled.replace(ceiling=None)
    plain, discounted = (system.score(system.enroll(embeddings), embeddings) for system in systems)
    close(plain - discounted, bundled.combiner.fusion.trust * (0.75 + length) * shift, 1e-3)
    assert shift.min() > 0.5


def test_the_guard_comes_after_any_calibration(bundled, shifted, tmp_path):
    recalibrated(bundled, 2, 5).save(tmp_path / "bold")
    assert sure_of_strangers(IVectorSystem.load(tmp_path / "bold").compare(shifted, shifted)) < 0.1


def test_enrolled_speakers_are_guarded_too(bundled, shifted, tmp_path):
    earlier = Speakers(unguarded(bundled))
    earlier.enroll("first", shifted[:4])
    earlier.save(tmp_path / "speakers")
    later = Speakers.load(tmp_path / "speakers", bundled)
    named = [sum(known.identify(row).ranking[0].probability > 0.9 for row in shifted[4:]) for known in (later, earlier)]
    assert named[0] <= 3 < 18 < named[1]


def test_a_few_narrower_calls_keep_their_place_among_the_others(bundled, voices):
    calls = [band(300, 2600 if number < 4 else 3400)(voice) for number, voice in enumerate(voices[:24])]
    scores = bundled.compare(calls[:4], calls, RATE)
    assert scores[:, :4].triu(1).max() > 0.5
    assert eer(scores[:, 1:].flatten(), ~IS_STRANGER[:4, 1:24].flatten()) < 0.2


def test_refitting_gives_a_stored_model_the_guard_and_keeps_its_vectors(trained, corpus):
    stored = IVectorSystem.load(trained / "model")
    refitted = stored.refit(corpus / "source", options={"augmentation": 1, "calibration_folds": 1})
    assert stored.ceiling is None and refitted.ceiling.line[0] < 0 and refitted.calibrated
    assert embedder_fingerprint(refitted) == embedder_fingerprint(stored)
