"""Windows, VBx, the clustering around it, and `diarize` from Python and as a command."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import torch
from helpers import array, close, metrics_of, run_with, unguarded
from store.test_kaldi_import import handmade  # noqa: F401
from store.test_onnx import write_network

from ivector_torch import Frames, InputError, IVectorSystem, Speakers
from ivector_torch.backend import Cosine, Projection
from ivector_torch.core.errors import UnusableAudio
from ivector_torch.core.trials import Reference, Turn
from ivector_torch.diarization.cells import Cells, centred_directions, compare_voices, speech_cells
from ivector_torch.diarization.clustering import Settings, forward_backward, label_cells, mean_products, resegment
from ivector_torch.diarization.several import embed_and_check
from ivector_torch.diarization.turns import turns_of
from ivector_torch.evaluation.der import diarization_errors
from ivector_torch.io.lists.rttm import read_references, rttm_lines
from ivector_torch.model import recordings as reading
from ivector_torch.model.embedders import ModuleEmbedder
from ivector_torch.model.extraction import analyzer_of, joined_vectors
from ivector_torch.model.scoring import marked_calibrated
from ivector_torch.model.views import Subsystem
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


def der(reference, hypothesis):
    return diarization_errors(Reference(reference), hypothesis).rates()["der"]


def voices(turns):
    return {turn.speaker for turn in turns}


def plain_windows(system, samples, rate, starts, window):
    """Each window's frames, extracted by themselves."""
    pieces, views = list(analyzer_of(system)([reading.load(samples, sample_rate=rate)]).pieces), []
    for extractor in system.embedders:
        frames = Frames.concatenate([piece.frames[extractor.frontend.identity] for piece in pieces])
        times = frames.times.double()
        views.append(extractor(Frames.pack([frames.values[(times >= at) & (times < at + window)] for at in starts])))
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


def test_the_mean_of_a_voices_cells_is_near_its_ivector(system, talk):
    recording = reading.load(talk[0], sample_rate=RATE)
    cells, (start, end, _) = speech_cells(system, [recording]), talk[1][3]
    inside = ((cells.starts > start - 0.2) & (cells.ends < end + 0.2)).to(system.device)
    voice, whole = (
        weights @ cells.embeddings[0] / weights.sum() for weights in (cells.seconds * inside, cells.seconds)
    )
    exact = plain_windows(system, talk[0], RATE, [start], end - start)[0]
    close(whole[None], system.embed(talk[0], RATE), 0.1)
    assert torch.cosine_similarity(voice - whole, exact - whole, 0) > 0.8


def test_an_imported_kaldi_model_has_windows_and_turns(handmade, talk, tmp_path):  # noqa: F811
    run_with("import_kaldi", f"kaldi={tmp_path}", f"out={tmp_path}/imported")
    system = IVectorSystem.load(tmp_path / "imported/model")
    samples = analyzer_of(system)([reading.load(talk[0][: 6 * RATE], sample_rate=RATE)]).pieces[0].waveforms[0]
    times, vectors = system.windows(samples, 1.0013, 0.5013, sample_rate=system.sample_rate)
    close(vectors, plain_windows(system, samples, system.sample_rate, (times - 1.0013 / 2).tolist(), 1.0013), 1e-3)
    assert len({turn.speaker for turn in system.diarize(samples, None, 2, system.sample_rate)}) == 2


def plain_forward_backward(log_likelihoods, stay, shares):
    likelihoods, (count, speakers) = np.exp(log_likelihoods), log_likelihoods.shape
    transitions = [p * np.eye(speakers) + (1 - p) * shares for p in stay]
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
    close(forward_backward(*(x.to(device) for x in inputs)), plain_forward_backward(*map(array, inputs)), 1e-3)


def cells_of(starts, length, noisy):
    """From each cell's embedding [T, K], with a system that compares them by their cosine."""
    size, device = noisy.shape[1], noisy.device
    plain = Subsystem(
        ModuleEmbedder(torch.nn.Identity(), RATE, size), Cosine(Projection(torch.zeros(size), torch.eye(size)))
    )
    vectors = centred_directions([noisy.clone()], torch.ones(len(noisy), device=device))
    return Cells(starts, starts + length, vectors, [noisy], IVectorSystem([plain]).to(device))


def planted_cells(speakers, turns, device="cpu"):
    """Turns of 3 s, in an order in which some speakers come late. As in speech, noise lasts for several cells."""
    labels = torch.cat([torch.randint(min(2, speakers), (turns // 2,)), torch.arange(turns - turns // 2) % speakers])
    labels = labels.repeat_interleave(12)
    noise = torch.randn(len(labels) + 3, 100).unfold(0, 4, 1).sum(2) / 2
    noisy = 0.7 * torch.randn(speakers, 100)[labels] + noise
    return cells_of(torch.arange(len(labels), dtype=torch.float64) / 4, 0.25, noisy.to(device)), labels


def test_mean_products_are_those_of_the_pairs_that_are_not_nearby(device):
    cells, _ = planted_cells(3, 4, device)
    cells.ends.sub_(torch.rand(len(cells)) / 8)
    labels, places = torch.randint(3, (len(cells),)), np.arange(len(cells))
    weights, is_far = np.eye(3)[labels] * array(cells.seconds)[:, None], abs(places[:, None] - places) > 6
    products = array(cells.vectors) @ array(cells.vectors).T
    expected = weights.T @ (products * is_far) @ weights / (weights.T @ is_far @ weights + 4)
    close(mean_products(cells, labels.to(device)), expected, 1e-3)


def test_resegmenting_is_one_step_of_vbx():
    (cells, _), settings = planted_cells(3, 6), Settings(iterations=1, evidence_per_second=30)
    labels = torch.arange(len(cells)).roll(5) * 3 // len(cells)
    vectors, seconds = array(cells.vectors), labels.bincount().numpy() / 4
    precisions = seconds + settings.prior_seconds
    voices = np.stack([vectors[labels == speaker].sum(0) / 4 for speaker in range(3)]) / precisions[:, None]
    errors = np.square(vectors[:, None] - voices).sum(2) + 1 / precisions
    stay = np.full(len(cells), settings.stay_in_speech)
    expected = plain_forward_backward(-30 / 4 * errors / 2, stay, seconds / seconds.sum()).argmax(1)
    assert resegment(cells, labels, settings).tolist() == expected.tolist() != labels.tolist()


@pytest.mark.parametrize(("speakers", "turns"), [(1, 2), (1, 30), (4, 30), (1, 300), (14, 300)])
def test_the_number_of_speakers_does_not_grow_with_the_length(speakers, turns, device):
    cells, labels = planted_cells(speakers, turns, device)
    reference, hypothesis = (turns_of(cells, x, [(0, 1e6)]) for x in (labels, label_cells(cells, 1, 100, Settings())))
    assert len(voices(hypothesis)) == speakers and der(reference, hypothesis) < 0.02


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("speakers", [1, 4])
def test_the_number_of_speakers_does_not_hang_on_what_all_of_a_networks_vectors_share(speakers, shared):
    cells, _ = planted_cells(speakers, 30)
    moved = cells_of(cells.starts, 0.25, cells.embeddings[0] + shared)
    assert len(label_cells(moved, 1, 100, Settings()).unique()) == speakers


@pytest.mark.parametrize(("count", "turns"), [(1, 10), (2, 10), (7, 10), (30, 1), (2, 120), (25, 120)])
def test_a_given_number_of_speakers_is_kept(count, turns):
    cells, _ = planted_cells(3, turns)
    assert label_cells(cells, count, count, Settings()).unique().tolist() == list(range(min(count, len(cells))))


@pytest.mark.parametrize(("least", "most", "expected"), [(1, 3, 3), (2, 9, 4), (6, 9, 6)])
def test_bounds_change_only_a_number_outside_them(least, most, expected):
    assert len(label_cells(planted_cells(4, 30)[0], least, most, Settings()).unique()) == expected


def test_short_answers_between_a_main_speakers_turns_are_told_apart():
    labels = torch.tensor([0] * 8 + [1]).repeat(14)
    starts = torch.arange(len(labels), dtype=torch.float64) / 2 + 0.3 * (labels + labels.roll(1)).cumsum(0)
    noise = torch.randn(len(labels), 300) * (1 + labels[:, None])  # An answer's window holds a third of the speech.
    given = label_cells(cells_of(starts, 0.5, torch.randn(2, 300)[labels] + noise), 1, 100, Settings())
    assert (given == given[0]).tolist() == (labels == 0).tolist()


def test_turns_bridge_short_pauses_and_stay_inside_the_segments():
    starts = torch.tensor([0.05, 1.0, 3.0, 3.5, 4.1], dtype=torch.float64)
    cells, labels = cells_of(starts, 0.5, torch.randn(5, 2)), torch.tensor([1, 1, 1, 0, 1])
    rest = [(2.9, 3.5, "1"), (3.5, 4.05, "0"), (4.05, 4.65, "1")]
    assert turns_of(cells, labels, [(0, 4.6504)]) == [(0, 1.6, "1"), *rest]
    assert turns_of(cells, labels, [(0, 0.6), (1, 2), (2.5, 4.65)]) == [(0, 0.6, "1"), (1, 1.6, "1"), *rest]


@pytest.mark.parametrize("piece_seconds", [600, 20])
def test_diarize_finds_who_spoke_when(system, talk, piece_seconds, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_SECONDS", piece_seconds)
    samples, reference = talk
    turns = system.diarize(np.stack([0 * samples, samples]), num_speakers=3, sample_rate=RATE, channel=1)
    assert {turn.speaker for turn in turns} == {"speaker1", "speaker2", "speaker3"} and der(reference, turns) < 0.1
    edges = [time for turn in turns for time in turn[:2]]
    assert edges == sorted(edges) and edges[0] >= 0 and edges[-1] <= len(samples) / RATE


def call_of(recordings, crosstalk):
    """Two parties in turn, on a channel each. The second answers before the first has finished."""
    samples, turns = conversation(recordings, (0, 6, 0, 6))
    sides = np.zeros((2, len(samples)), np.float32)
    for number, (start, end, speaker) in enumerate(turns):
        early = number % 2 * RATE
        first, last = round(start * RATE), round(end * RATE)
        sides[number % 2, first - early : last - early] = samples[first:last]
        turns[number] = Turn(start - early / RATE, end - early / RATE, speaker)
    return sides + crosstalk * np.roll(sides[::-1], 20, 1), turns


@pytest.mark.parametrize("crosstalk", [0, 0.2])
def test_the_sides_of_a_call_share_one_timeline(system, recordings, crosstalk):
    sides, reference = call_of(recordings, crosstalk)
    turns = system.diarize(sides, max_speakers=2, sample_rate=RATE)
    assert voices(turns) == {"speaker1", "speaker2"} and der(reference, turns) < 0.06
    assert turns == sorted(turns) and any(later.start < turn.end for turn, later in itertools.pairwise(turns))
    assert len(voices(system.diarize(sides, min_speakers=5, sample_rate=RATE))) == 5


def test_all_channels_are_recordings_for_the_other_commands(trained, recordings, tmp_path):
    soundfile.write(tmp_path / "call.wav", call_of(recordings, 0.2)[0].T, RATE)
    shutil.copy(recordings[0], tmp_path / "mono.wav")
    run_with("extract", f"model={trained}/model", f"data.eval={tmp_path}", "data.channel=all", f"out={tmp_path}/out")
    with np.load(tmp_path / "out/ivectors.npz") as extracted:
        assert extracted["ids"].tolist() == ["call.wav_a", "call.wav_b", "mono.wav"]
        scores = IVectorSystem.load(trained / "model").compare(
            extracted["vectors"][:2], [recordings[3], recordings[27]]
        )
    assert scores.argmax(0).tolist() == [0, 1]


class Opaque(torch.nn.Module):
    """An extractor that shows only waveforms in and vectors out."""

    def __init__(self, extractor):
        super().__init__()
        self.extractor = extractor

    def forward(self, samples):
        return self.extractor(self.extractor.frontend(samples, [torch.ones(samples.shape[1], dtype=torch.bool)]))


@pytest.mark.parametrize("piece_seconds", [600, 20])
def test_a_users_own_network_has_windows_and_turns(system, talk, piece_seconds, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_SECONDS", piece_seconds)
    embedder = ModuleEmbedder(Opaque(system.embedders[0]), RATE, system.subspace.rank)
    network = IVectorSystem([Subsystem(embedder, system.scorer)]).to(system.device)
    assert der(talk[1], network.diarize(talk[0], num_speakers=3, sample_rate=RATE)) < 0.1
    times, vectors = network.windows(talk[0], window=1, hop=1, sample_rate=RATE)
    close(vectors[1:2], network.embed(talk[0][RATE : 2 * RATE], RATE), 0.05)
    assert times[:2].tolist() == [0.5, 1.5]


def test_an_imported_network_diarizes_alone_also_beside_other_views(system, talk, tmp_path):
    path = write_network(tmp_path / "tiny.onnx")
    alone, beside = IVectorSystem.from_onnx(path), IVectorSystem.from_onnx(path, beside=system.cpu())
    turns = alone.diarize(talk[0], num_speakers=3, sample_rate=RATE)
    assert len(voices(turns)) == 3 and beside.diarize(talk[0], num_speakers=3, sample_rate=RATE) == turns
    assert turns != system.diarize(talk[0], num_speakers=3, sample_rate=RATE)
    close(beside.windows(talk[0], window=60, sample_rate=RATE)[1], beside.embed(talk[0], RATE), 1e-3)


@pytest.mark.filterwarnings("ignore:audio at")
def test_voices_get_a_fusions_ratios_without_its_guard(recordings, device):
    default = IVectorSystem.load("bundled", device)
    embeddings, unlimited = default.embeddings(recordings[:12:2]), unguarded(default)
    embeddings.conditions[:, 1] = torch.nan
    _, ratios = compare_voices(default, embeddings.items, embeddings.speech_seconds)
    close(ratios, unlimited.score(unlimited.enroll(embeddings), embeddings), 1e-3)
    assert (ratios > default.score(default.enroll(embeddings), embeddings) + 0.1).any()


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
    turns = system.diarize(talk[0], speakers, 3, RATE)
    assert list(dict.fromkeys(turn.speaker for turn in turns)) == ["unknown2", "Ana María", "unknown3"]
    alone = conversation(recordings, (0,))[0]
    for prior in (0, 0.5):  # With no chance of a stranger, even one gets a name.
        name = speakers.identify(alone, unknown_prior=prior, sample_rate=RATE).speaker
        assert voices(system.diarize(alone, speakers, 1, RATE, unknown_prior=prior)) == {name or "unknown2"}
        assert bool(name) == (prior == 0)


def test_bad_arguments_are_refused(system, recordings):
    path, nobody = recordings[0], Speakers(system)
    uncalibrated = Speakers(marked_calibrated(system, False))
    uncalibrated.enroll("ana", path)
    calls = {
        "window=0.01: must be": lambda: system.windows(path, window=0.01),
        "hop=nan: must be": lambda: system.windows(path, hop=float("nan")),
        "one recording": lambda: system.windows([path, path]),
        "num_speakers=0: must be": lambda: system.diarize(path, num_speakers=0),
        "num_speakers=2.5: must be": lambda: system.diarize(path, num_speakers=2.5),
        "nobody is enrolled": lambda: system.diarize(path, nobody),
        "expected a Speakers": lambda: system.diarize(path, 2),
        "not calibrated": lambda: system.diarize(path, uncalibrated),
        "max_speakers=101: must be": lambda: system.diarize(path, max_speakers=101),
        "contradict": lambda: system.diarize(path, min_speakers=3, max_speakers=2),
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
    shutil.copy(recordings[0], data / "other.wav")
    truth = {"<b>talk": talk[1], "hum": [Turn(0, 1, "x")], "absent": [Turn(0, 1, "x")]}
    (data / "Reference.rttm").write_text("".join(map(rttm_lines, truth, truth.values())))
    system = IVectorSystem.load(model)
    speakers = Speakers(system)
    speakers.enroll("<i>Ana María", recordings[4:8])
    speakers.save(tmp_path / "known")
    keys = f"model={model}", f"data.eval={data}", f"speakers={tmp_path}/known", f"out={out}"
    run_with("diarize", *keys, "num_speakers=3", "export=[srt,textgrid]")

    expected = system.diarize(data / "day 1/<b>talk.wav", tmp_path / "known", 3)
    written = {name: lines.turns for name, lines in read_references(out / "diarization.rttm").items()}
    assert list(written) == ["<b>talk", "other"]
    close([turn[:2] for turn in written["<b>talk"]], [turn[:2] for turn in expected], 1e-9)
    assert {turn.speaker for turn in written["<b>talk"]} == {"<i>Ana%20María", "unknown1", "unknown2"}
    metrics, errors = metrics_of(out), diarization_errors(Reference(talk[1]), expected)
    assert metrics["recordings"]["hum.wav"]["missed"] == 1
    assert metrics["der"] == pytest.approx((sum(errors[1:]) + 0.5) / (errors.speech + 0.5), abs=1e-3)
    skipped, page = (out / "skipped.txt").read_text(), (out / "report.html").read_text("utf-8")
    assert "hum.wav: holds no speech" in skipped
    exported = sorted(path.name for path in (out / "turns").iterdir())
    assert exported == ["%3Cb%3Etalk.TextGrid", "%3Cb%3Etalk.srt", "other.TextGrid", "other.srt"]
    assert page.count("<section") == 2 and "&lt;i&gt;Ana María" in page and "&lt;b&gt;talk" in page
    assert not re.search("<i>|<b>talk|<script|src=|https?:", page)
    assert re.search("no turns for them: other.wav\n.* has them: absent", capsys.readouterr().out)

    with pytest.raises(InputError, match="overwrite=true"):
        run_with("diarize", *keys, "num_speakers=2")
    run_with("diarize", f"model={model}", f"data.eval={data}/other.wav", f"out={out}", "overwrite=true", "export=vtt")
    assert sorted(path.name for path in out.rglob("[!.]*.*")) == ["diarization.rttm", "other.vtt", "report.html"]


@pytest.mark.filterwarnings("ignore:'uem' was approximated")
@pytest.mark.parametrize("has_uem", [False, True])
def test_pyannote_reads_the_rttm_and_gives_our_figure(trained, talk, has_uem, tmp_path):
    from pyannote.database.util import load_rttm, load_uem
    from pyannote.metrics.diarization import DiarizationErrorRate

    soundfile.write(tmp_path / "ES1.Mix-Headset.wav", talk[0], RATE)
    (tmp_path / "ES1.rttm").write_text(rttm_lines("ES1", talk[1][1:]))
    if has_uem:
        (tmp_path / "ES1.uem").write_text("ES1 1 3.5 20\n")
    keys = f"model={trained}/model", f"data.eval={tmp_path}", "collar=0.1", "max_speakers=2"
    run_with("diarize", *keys, f"out={tmp_path}/out")
    truth, ours = (load_rttm(tmp_path / name)["ES1"] for name in ("ES1.rttm", "out/diarization.rttm"))
    uem = load_uem(tmp_path / "ES1.uem")["ES1"] if has_uem else None
    assert 0 < metrics_of(tmp_path / "out")["der"] == pytest.approx(DiarizationErrorRate(0.2)(truth, ours, uem=uem))


@pytest.mark.parametrize("form", ["kaldi", "nemo"])
def test_listed_parts_are_diarized_together_in_the_recordings_times(trained, talk, form, tmp_path):
    soundfile.write(tmp_path / "rec.wav", talk[0], RATE)
    parts = [talk[1][number] for number in (1, 2, 4, 5)]
    (tmp_path / "reference.rttm").write_text(rttm_lines("rec", parts))
    if form == "kaldi":
        (tmp_path / "wav.scp").write_text("rec rec.wav\n"), (tmp_path / "reco2num_spk").write_text("rec 2\n")
        (tmp_path / "segments").write_text("".join(f"s{a} rec {a} {b}\n" for a, b, _ in parts))
    rows = [{"audio_filepath": "rec.wav", "offset": a, "duration": b - a, "num_speakers": 2} for a, b, _ in parts]
    (tmp_path / "nemo").write_text("\n".join(map(json.dumps, rows)))
    data = tmp_path if form == "kaldi" else tmp_path / "nemo"
    run_with("diarize", f"model={trained}/model", f"data.eval={data}", f"out={tmp_path}/out")
    turns = read_references(tmp_path / "out/diarization.rttm")["rec"].turns
    assert len(voices(turns)) == 2 and metrics_of(tmp_path / "out")["der"] < 0.1
    assert all(any(a - 1e-3 <= start < end <= b + 1e-3 for a, b, _ in parts) for start, end, _ in turns)
