"""Whole systems on what is not speech, and on speech unlike their training audio."""

import numpy as np
import pytest
import soundfile
import torch
from helpers import metrics_of, run_with
from scipy import signal
from sounds import RATE, SOUNDS

from ivector_torch import IVectorSystem, Speakers
from ivector_torch.core.errors import UnusableAudio
from ivector_torch.evaluation import DetectionCurve
from ivector_torch.frontend import resample
from ivector_torch.simulation import synthetic


@pytest.fixture(scope="module")
def default(trained_default):
    return IVectorSystem.load(trained_default / "model")


@pytest.fixture(scope="module")
def voices(recordings):
    """Four of each of ten speakers, at the sounds' rate."""
    return [resample(torch.from_numpy(soundfile.read(p, dtype="float32")[0]), synthetic.RATE, RATE) for p in recordings]


def sound(name, level):
    samples = torch.tensor(SOUNDS[name]).float()
    return samples * (level / samples.std())


def error_rates(system, voices):
    """False accepts and misses at even odds, over all pairs."""
    embeddings = system.embeddings(voices, RATE)
    accepted, speakers = system.score(system.enroll(embeddings), embeddings) >= 0, torch.arange(len(voices)) // 4
    same = speakers[:, None] == speakers
    return float(accepted[~same].float().mean()), float(
        (~accepted)[same & ~torch.eye(len(voices)).bool()].float().mean()
    )


@pytest.mark.parametrize("name", SOUNDS)
@pytest.mark.parametrize("model", ["trained_default", "trained", "released"])
def test_every_model_refuses_what_is_not_speech(request, model, name, voices, pytestconfig):
    folder = pytestconfig.rootpath / "tests/stored/version1" if model == "released" else request.getfixturevalue(model)
    system, other = IVectorSystem.load(folder / "model"), sound(name, 0.1)
    speakers = Speakers(system)
    speakers.enroll("a", voices[0], RATE)
    for ask in (
        lambda: system.verify(other, other, RATE),
        lambda: (
            system.decide(voices[0], other, sample_rate=RATE)
            if system.calibrated
            else speakers.verify("a", other, RATE)
        ),
        lambda: speakers.enroll("b", other, RATE),
        lambda: speakers.identify(other, sample_rate=RATE),
    ):
        with pytest.raises(UnusableAudio, match="no speech"):
            ask()


def test_the_guard_leaves_scores_of_speech_as_they_are(trained, recordings):
    system = IVectorSystem.load(trained / "model")
    unguarded = system.compare(system.embed(recordings[:1]), system.embed(recordings[1:2]))
    assert system.verify(*recordings[:2]) == pytest.approx(float(unguarded), abs=1e-4)


@pytest.mark.parametrize(("name", "seconds"), [("beeps", 0.5), ("music", 3)])
def test_a_shared_sound_before_the_speech_lets_no_more_strangers_in(default, voices, name, seconds):
    opening = sound(name, voices[0].std())[: int(seconds * RATE)]
    with_it, without = (
        error_rates(default, [torch.cat([start, v]) for v in voices]) for start in (opening, opening[:0])
    )
    assert with_it[0] < without[0] + 0.05 < 0.4


def test_speech_in_long_rumble_is_as_good_as_the_trimmed_speech(default, voices):
    rumble = sound("rumble", 10 ** (-60 / 20)).repeat(2)
    buried = [torch.cat([rumble, voice, rumble]) for voice in voices[:20]]
    assert default.embeddings(buried[:4], RATE).speech_seconds.max() < 2.5
    assert error_rates(default, buried)[1] < error_rates(default, voices[:20])[1] + 0.1


def test_clips_of_one_second_still_get_honest_ratios(default, voices):
    clips, speakers = [voice[:RATE] for voice in voices], torch.arange(40) // 4
    scores = default.compare(clips[::2], clips[1::2], RATE).flatten()
    curve = DetectionCurve(scores.numpy(), (speakers[::2, None] == speakers[1::2]).flatten().numpy())
    assert curve.cllr() < 1 and curve.errors_at(0)[1] < 0.4


def narrowed(voice, hertz=2000):
    return torch.from_numpy(
        signal.sosfilt(signal.ellip(12, 0.5, 100, hertz, fs=RATE, output="sos"), voice.numpy())
    ).float()


def test_an_unseen_band_is_measured_from_the_audio_and_gets_no_confident_answer(trained, voices, tmp_path, capsys):
    system, calls = IVectorSystem.load(trained / "model"), [narrowed(voice) for voice in voices]
    ratios = system.compare(calls[:8], [*calls[8:16], *voices[:8]], RATE)
    assert ratios.min() > -0.5 and ratios.max() < 0
    for name, call in zip("ab", calls, strict=False):
        soundfile.write(tmp_path / f"{name}.wav", call, RATE)
    run_with("verify", f"model={trained}/model", f"enroll={tmp_path}/a.wav", f"test={tmp_path}/b.wav")
    said = capsys.readouterr().out
    assert "has not seen such a narrow band" in said and "s enrolled" in said


def test_calibrating_teaches_the_band_and_more_enrolments_name_no_more_strangers(trained, voices):
    calls = [narrowed(voice) for voice in voices]
    system = IVectorSystem.load(trained / "model").calibrate(calls, torch.arange(40) // 4, RATE)
    singly = system.compare(calls[:4], calls[4:], RATE)
    together = system.compare([calls[:4]], calls[4:], RATE)
    assert system.verify(calls[0], calls[1], RATE) > 0
    torch.testing.assert_close(together[0], singly.mean(0), atol=1e-3, rtol=0)


def test_pooled_enrolments_score_alike_as_a_matrix_and_as_pairs(default, recordings):
    found, groups = default.embeddings(recordings[:7]), torch.tensor([1, 0, 1, 2, 1, 0, 2])
    models, pairs = default.enroll(found, groups), (torch.tensor([2, 0, 1, 1]), torch.tensor([0, 6, 3, 5]))
    matrix, singly = default.score(models, found), default.score(default.enroll(found), found)
    torch.testing.assert_close(default.score(models, found, pairs), matrix[pairs], atol=1e-4, rtol=0)
    torch.testing.assert_close(matrix[1], singly[groups == 1].mean(0), atol=1e-4, rtol=0)


def test_an_evaluation_goes_on_past_a_recording_without_speech(trained_default, recordings, tmp_path):
    soundfile.write(tmp_path / "hiss.wav", 0.1 * SOUNDS["hiss"], RATE)
    listed = {"a": recordings[0], "b": recordings[1], "c": recordings[4], "hiss": tmp_path / "hiss.wav"}
    (tmp_path / "wav.scp").write_text("".join(f"{name} {path}\n" for name, path in listed.items()))
    (tmp_path / "trials").write_text("hiss a nontarget\na b target\na c nontarget\nb hiss nontarget\n")
    run_with("score", f"model={trained_default}/model", f"data.eval={tmp_path}", f"out={tmp_path}/out")
    scores = np.loadtxt(tmp_path / "out/scores.txt", usecols=2)
    assert scores[[0, 3]].tolist() == [-0.5, -0.5]
    assert scores[1] == pytest.approx(IVectorSystem.load(trained_default / "model").verify(*recordings[:2]), abs=1e-3)
    assert "no speech" in (tmp_path / "out/skipped.txt").read_text()


def test_enrolling_by_command_is_guarded_too(trained, tmp_path):
    soundfile.write(tmp_path / "hiss.wav", 0.1 * SOUNDS["hiss"], RATE)
    with pytest.raises(UnusableAudio, match="no speech"):
        run_with(
            "enroll", f"model={trained}/model", f"data.enroll={tmp_path}/hiss.wav", "name=a", f"speakers={tmp_path}/s"
        )


def test_training_through_channels_keeps_the_ratios_honest_in_noise(trained, trained_default, noisy, tmp_path):
    for name, run in (("clean", trained), ("channels", trained_default)):
        run_with("score", f"model={run}/model", f"data.eval={noisy}/eval", f"out={tmp_path / name}")
    clean, channels = metrics_of(tmp_path / "clean"), metrics_of(tmp_path / "channels")
    assert channels["cllr"] < 1 < clean["cllr"]
    assert channels["at_even_odds"]["false_accepts"] < 0.4


def test_wide_band_training_adds_the_telephone_views(voices):
    options = {"ubm.components": 4, "tv.rank": 6, "fusion": True, "calibration_folds": 1, "augmentation": 2}
    system = IVectorSystem.fit(voices, torch.arange(40) // 4, RATE, options)
    assert [len(part.scorers) for part in system.subsystems] == [2, 2, 2, 2, 1, 2, 1]
    assert system.calibrated and system.verify(voices[0], voices[1], RATE) > system.verify(voices[0], voices[4], RATE)
