"""Windows, VBx, the clustering around it, and `diarize` from Python and as a command."""

import re
import shutil

import numpy as np
import pytest
import soundfile
import torch
from helpers import array, close, metrics_of, run_with
from store.test_kaldi_import import handmade  # noqa: F401

from ivector_torch import Frames, InputError, IVectorSystem, Speakers
from ivector_torch.backend import Cosine
from ivector_torch.core.errors import UnusableAudio
from ivector_torch.core.trials import Turn
from ivector_torch.diarization.cells import Cells, Settings, centred_directions
from ivector_torch.diarization.clustering import find_speakers, forward_backward, resegment
from ivector_torch.diarization.several import embed_and_check
from ivector_torch.diarization.turns import find_turns, turns_of, with_names
from ivector_torch.evaluation.der import diarization_errors
from ivector_torch.io.lists.rttm import read_rttm, write_rttm
from ivector_torch.model import recordings as reading
from ivector_torch.model.embedders import ModuleEmbedder
from ivector_torch.model.extraction import analyzer_of, joined_vectors
from ivector_torch.model.scoring import marked_calibrated, recalibrated
from ivector_torch.simulation.synthetic import RATE

ORDER = (0, 1, 0, 6, 1, 0)  # of the talk's speakers, who say two utterances in each turn


def conversation(recordings, order):
    """Samples, and the true turns."""
    parts, turns, said = [], [], dict.fromkeys(order, 0)
    for speaker in order:
        start = sum(map(len, parts)) / RATE
        for _ in range(2):
            parts.append(soundfile.read(recordings[4 * speaker + said[speaker] % 4], dtype="float32")[0])
            said[speaker] += 1
        turns.append(Turn(start, sum(map(len, parts)) / RATE, f"voice{speaker}"))
        parts.append(np.zeros(RATE // 2, np.float32))
    return np.concatenate(parts), turns


@pytest.fixture(scope="module")
def talk(recordings):
    return conversation(recordings, ORDER)


@pytest.fixture
def default(trained_default, device):
    return IVectorSystem.load(trained_default / "model", device)


def der(reference, found):
    return diarization_errors(reference, found).rates()["der"]


def plain_windows(system, samples, rate, starts, window):
    """Each window's frames, extracted by themselves."""
    pieces, views = list(analyzer_of(system)([reading.load(samples, sample_rate=rate)]).pieces), []
    for extractor in system.embedders:
        frames = Frames.concatenate([piece.frames[extractor.frontend.identity] for piece in pieces])
        times = frames.times.double()
        views.append(extractor(Frames.pack([frames.values[(times >= one) & (times < one + window)] for one in starts])))
    return torch.cat(views, 1)


@pytest.mark.parametrize(("window", "hop"), [(1.5, 0.25), (0.9317, 0.4013), (0.5, 1.3013), (11.0, 0.7013)])
@pytest.mark.parametrize("piece_seconds", [600, 8])
def test_windows_are_the_ivectors_of_their_frames(system, talk, window, hop, piece_seconds, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_SECONDS", piece_seconds)
    samples = np.concatenate([talk[0][: 9 * RATE], np.zeros(9 * RATE, np.float32), talk[0][: 3 * RATE]])
    times, vectors = system.windows(samples, window, hop, sample_rate=RATE)
    steps = (times - window / 2) / hop
    close(steps, steps.round())
    assert steps[0] == 0 and (steps.diff() > 0.5).all() and 21 - hop < times[-1] + window / 2 <= 21
    assert not ((times - window / 2 > 9.1) & (times + window / 2 < 17.9)).any()
    close(vectors, plain_windows(system, samples, RATE, (times - window / 2).tolist(), window), 1e-3)


def test_a_window_of_the_whole_recording_is_what_embed_gives(default, recordings):
    times, vectors = default.windows(recordings[0], window=60)
    assert times.tolist() == pytest.approx([soundfile.info(recordings[0]).duration / 2])
    close(vectors, default.embed(recordings[0]), 1e-3)
    assert default.compare(vectors, default.windows(recordings[1])[1]).isfinite().all()


def test_several_views_diarize_together(default, talk):
    turns = default.diarize(talk[0], num_speakers=3, sample_rate=RATE)
    assert der(talk[1], turns) < der(talk[1], [turn._replace(speaker="one") for turn in turns])


def test_an_imported_kaldi_model_has_windows_and_turns(handmade, talk, tmp_path):  # noqa: F811
    run_with("import_kaldi", f"kaldi={tmp_path}", f"out={tmp_path}/imported")
    system = IVectorSystem.load(tmp_path / "imported/model")
    samples = analyzer_of(system)([reading.load(talk[0][: 6 * RATE], sample_rate=RATE)]).pieces[0].waveforms[0]
    times, vectors = system.windows(samples, 1.0013, 0.5013, sample_rate=system.sample_rate)
    close(vectors, plain_windows(system, samples, system.sample_rate, (times - 1.0013 / 2).tolist(), 1.0013), 1e-3)
    assert len({turn.speaker for turn in system.diarize(samples, None, 2, system.sample_rate)}) == 2


def plain_forward_backward(log_likelihoods, stay, shares):
    likelihoods, (count, speakers) = np.exp(log_likelihoods), log_likelihoods.shape
    transitions = [one * np.eye(speakers) + (1 - one) * shares for one in stay]
    forward, backward = np.empty_like(likelihoods), np.ones_like(likelihoods)
    forward[0] = shares * likelihoods[0]
    for t in range(1, count):
        forward[t] = forward[t - 1] / forward[t - 1].sum() @ transitions[t] * likelihoods[t]
    for t in reversed(range(count - 1)):
        backward[t] = transitions[t + 1] @ (likelihoods[t + 1] * backward[t + 1] / backward[t + 1].sum())
    return forward * backward / (forward * backward).sum(1, keepdims=True)


@pytest.mark.parametrize(("count", "evidence"), [(1, 1), (16, 3), (203, 3), (203, 0.05)])
def test_forward_backward_is_the_plain_recursion(count, evidence, device):
    inputs = evidence * torch.randn(count, 4), 1 - 0.3 * torch.rand(count) ** 9, torch.tensor([0.5, 0.3, 0.15, 0.05])
    close(forward_backward(*(one.to(device) for one in inputs)), plain_forward_backward(*map(array, inputs)), 1e-3)


def planted_cells(speakers, turns, device="cpu"):
    """Turns of 3 s, in an order in which some speakers come late. As in speech, noise lasts for several cells."""
    labels = torch.cat([torch.randint(min(2, speakers), (turns // 2,)), torch.arange(turns - turns // 2) % speakers])
    labels = labels.repeat_interleave(12)
    noise = torch.randn(len(labels) + 3, 100).unfold(0, 4, 1).sum(2) / 2
    vectors = centred_directions([0.7 * torch.randn(speakers, 100)[labels] + noise], torch.ones(len(labels)))
    starts = torch.arange(len(labels), dtype=torch.float64) / 4
    return Cells(starts, starts + 0.25, vectors.to(device)), labels


def test_resegmenting_is_one_step_of_vbx():
    (cells, _), settings = planted_cells(3, 6), Settings(iterations=1, evidence_per_second=30)
    labels = torch.arange(len(cells)).roll(5) * 3 // len(cells)
    vectors, seconds = array(cells.vectors), labels.bincount().numpy() / 4
    precisions = seconds + settings.prior_seconds
    voices = np.stack([vectors[labels == speaker].sum(0) / 4 for speaker in range(3)]) / precisions[:, None]
    errors = np.square(vectors[:, None] - voices).sum(2) + settings.noise_seconds / precisions
    stay = np.full(len(cells), settings.stay_in_speech)
    expected = plain_forward_backward(-30 / 4 * errors / 2, stay, seconds / seconds.sum()).argmax(1)
    assert resegment(cells, labels, settings).tolist() == expected.tolist() != labels.tolist()


@pytest.mark.parametrize(("speakers", "turns"), [(1, 2), (1, 30), (4, 30), (1, 300), (14, 300)])
def test_the_number_of_speakers_does_not_grow_with_the_length(speakers, turns, device):
    cells, labels = planted_cells(speakers, turns, device)
    reference, found = (
        turns_of(cells, one, 1e6, Settings()) for one in (labels, find_speakers(cells, None, Settings()))
    )
    assert len({turn.speaker for turn in found}) == speakers and der(reference, found) < 0.02


@pytest.mark.parametrize(("count", "turns"), [(1, 10), (2, 10), (7, 10), (30, 1), (2, 120), (25, 120)])
def test_a_given_number_of_speakers_is_kept(count, turns):
    cells, _ = planted_cells(3, turns)
    assert find_speakers(cells, count, Settings()).unique().tolist() == list(range(min(count, len(cells))))


def test_too_high_a_number_splits_off_little_speech():
    cells, labels = planted_cells(1, 20)
    assert find_speakers(cells, 3, Settings()).bincount().max() > 0.7 * len(labels)


def test_turns_bridge_short_pauses_and_stay_inside_the_recording():
    starts = torch.tensor([0.05, 1.0, 3.0, 3.5, 4.1], dtype=torch.float64)
    settings = Settings(bridged_seconds=1.0, margin_seconds=0.1)
    turns = turns_of(Cells(starts, starts + 0.5, torch.empty(5, 0)), torch.tensor([1, 1, 1, 0, 1]), 4.6504, settings)
    assert turns == [(0, 1.6, "speaker1"), (2.9, 3.5, "speaker1"), (3.5, 4.05, "speaker2"), (4.05, 4.65, "speaker1")]


@pytest.mark.parametrize("piece_seconds", [600, 20])
def test_diarize_finds_who_spoke_when(system, talk, piece_seconds, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_SECONDS", piece_seconds)
    samples, reference = talk
    turns = system.diarize(np.stack([0 * samples, samples]), num_speakers=3, sample_rate=RATE, channel=1)
    assert {turn.speaker for turn in turns} == {"speaker1", "speaker2", "speaker3"} and der(reference, turns) < 0.1
    edges = [time for turn in turns for time in turn[:2]]
    assert edges == sorted(edges) and edges[0] >= 0 and edges[-1] <= len(samples) / RATE


@pytest.mark.parametrize(("offset", "speakers"), [(100, 1), (-100, 2)])
def test_the_systems_score_decides_on_voices_that_are_fairly_close(system, talk, offset, speakers):
    starts = torch.arange(40, dtype=torch.float64) / 2
    cells = Cells(starts, starts + 0.5, 0.6 * torch.eye(2, 1000).repeat_interleave(20, 0).to(system.device))
    recording = reading.load(talk[0], sample_rate=RATE)  # The two voices lie 0.72 − 2 / 10 − 0.006 apart.

    def found(system, count=None, **settings):
        return len(
            {
                turn.speaker
                for turn in find_turns(system, recording, cells, count, Settings(single_view_share=1, **settings))
            }
        )

    biased, uncalibrated = recalibrated(system, 1, offset), marked_calibrated(system, False)
    assert found(biased, doubtful_distance=0.52) == speakers
    assert found(biased, doubtful_distance=0.51) == found(biased, 2, doubtful_distance=0.52) == 2
    assert (found(uncalibrated, uncalibrated_distance=0.52), found(uncalibrated, uncalibrated_distance=0.51)) == (1, 2)


def test_one_short_utterance_is_one_speaker(default, recordings):
    assert [{turn.speaker for turn in default.diarize(path)} for path in recordings[::8]] == [{"speaker1"}] * 5


def test_a_cosine_back_end_diarizes_too(system, talk):
    cosine = system.replace(subsystems=[system.subsystems[0].replace(scorer=Cosine(system.scorer.projection))])
    assert der(talk[1], cosine.diarize(talk[0], num_speakers=3, sample_rate=RATE)) < 0.3


@pytest.mark.parametrize("piece_seconds", [600, 20])
def test_enrolled_voices_get_their_names_and_strangers_none(system, talk, recordings, piece_seconds, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_SECONDS", piece_seconds)
    speakers = Speakers(system)
    speakers.enroll("Ana María", recordings[4:8])
    speakers.enroll("unknown1", recordings[36:])
    turns = [*talk[1], Turn(0, 0.05, "a cough")]
    named = with_names(turns, reading.load(talk[0], sample_rate=RATE), speakers)
    expected = {"voice0": "unknown2", "voice1": "Ana María", "voice6": "unknown3", "a cough": "unknown4"}
    assert named == [turn._replace(speaker=expected[turn.speaker]) for turn in turns]
    assert with_names(turns[-1:], reading.load(talk[0], sample_rate=RATE), speakers)[0].speaker == "unknown2"


def test_bad_arguments_are_refused(system, recordings):
    path, nobody = recordings[0], Speakers(system)
    uncalibrated = Speakers(marked_calibrated(system, False))
    uncalibrated.enroll("ana", path)
    other_kind = system.replace(
        subsystems=[system.subsystems[0].replace(embedder=ModuleEmbedder(torch.nn.Tanh(), 8000, 2))]
    )
    calls = {
        "window=0.01: must be": lambda: system.windows(path, window=0.01),
        "hop=nan: must be": lambda: system.windows(path, hop=float("nan")),
        "one recording": lambda: system.windows([path, path]),
        "num_speakers=0: must be": lambda: system.diarize(path, num_speakers=0),
        "num_speakers=2.5: must be": lambda: system.diarize(path, num_speakers=2.5),
        "nobody is enrolled": lambda: system.diarize(path, nobody),
        "expected a Speakers": lambda: system.diarize(path, 2),
        "not calibrated": lambda: system.diarize(path, uncalibrated),
        "need i-vectors": lambda: other_kind.diarize(path),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(UnusableAudio, match="no speech"):
        system.diarize(np.sin(np.arange(3 * RATE) / 3), sample_rate=RATE)


def test_two_speakers_in_one_recording_are_flagged(system, recordings):
    audio = [conversation(recordings, order)[0] for order in [(0, 0), (0, 4), (6, 6), (5, 6, 5)]]
    audio.insert(1, audio[1][: 2 * RATE])
    embeddings, flags = embed_and_check(system, audio, RATE)
    assert flags == [False, False, True, False, True]
    close(joined_vectors(system, embeddings), system.embed(audio, RATE))


def test_the_command_writes_turns_metrics_and_timelines(trained, talk, recordings, tmp_path, capsys):
    data, out, model = tmp_path / "data", tmp_path / "out", trained / "model"
    (data / "day 1").mkdir(parents=True)
    soundfile.write(data / "day 1/<b>talk.wav", talk[0], RATE)
    soundfile.write(data / "hum.wav", np.sin(np.arange(RATE) / 3), RATE)
    soundfile.write(data / "stereo.wav", np.stack([talk[0][:RATE], talk[0][-RATE:]], 1), RATE)
    shutil.copy(recordings[0], data / "other.wav")
    write_rttm(data / "Reference.rttm", {"<b>talk": talk[1], "hum": [Turn(0, 1, "x")], "absent": [Turn(0, 1, "x")]})
    system = IVectorSystem.load(model)
    speakers = Speakers(system)
    speakers.enroll("<i>Ana María", recordings[4:8])
    speakers.save(tmp_path / "known")
    keys = f"model={model}", f"data.eval={data}", f"speakers={tmp_path}/known", f"out={out}"
    run_with("diarize", *keys, "num_speakers=3")

    expected = system.diarize(data / "day 1/<b>talk.wav", tmp_path / "known", 3)
    written = read_rttm(out / "diarization.rttm")
    assert list(written) == ["day%201/<b>talk.wav", "other.wav"]
    close([turn[:2] for turn in written["day%201/<b>talk.wav"]], [turn[:2] for turn in expected], 1e-9)
    assert {turn.speaker for turn in written["day%201/<b>talk.wav"]} == {"<i>Ana%20María", "unknown1", "unknown2"}
    metrics, errors = metrics_of(out), diarization_errors(talk[1], expected)
    assert metrics["recordings"]["hum.wav"]["missed"] == 1
    assert metrics["der"] == pytest.approx((sum(errors[1:]) + 0.5) / (errors.speech + 0.5), abs=1e-3)
    skipped, page = (out / "skipped.txt").read_text(), (out / "report.html").read_text("utf-8")
    assert "hum.wav: holds no speech" in skipped and "stereo.wav" in skipped
    assert page.count("<section") == 2 and "&lt;i&gt;Ana María" in page and "&lt;b&gt;talk" in page
    assert not re.search("<i>|<b>talk|<script|src=|https?:", page)
    assert re.search("no turns for them: other.wav, stereo.wav\n.* has them: absent", capsys.readouterr().out)

    with pytest.raises(InputError, match="overwrite=true"):
        run_with("diarize", *keys, "num_speakers=2")
    run_with("diarize", f"model={model}", f"data.eval={data}/other.wav", f"out={out}", "overwrite=true")
    assert sorted(path.name for path in out.glob("[!.]*")) == ["diarization.rttm", "report.html"]
