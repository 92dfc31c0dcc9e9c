"""Every way to give the same data gives the same result."""

import html
import pickle
import shutil
import sys

import kaldiio
import numpy as np
import pytest
import soundfile
import torch
from helpers import SMALL, close, metrics_of, run_with, scores_of, speaker_vectors, sphere_fields, train_with

from ivector_torch import Clip, InputError, IVectorSystem
from ivector_torch.frontend import Frontend, FrontendOptions
from ivector_torch.io.kaldi import Location
from ivector_torch.io.lists.corpus import read_corpus


@pytest.fixture
def extracted(trained, tmp_path):
    def run(data, *keys):
        run_with(
            "extract",
            f"model={trained}/model",
            f"data.eval={data}",
            f"out={tmp_path}/out",
            "overwrite=true",
            *keys,
        )
        return np.load(tmp_path / "out/ivectors.npz")["vectors"]

    return run


@pytest.fixture
def call(recordings, tmp_path):
    """A two-channel µ-law SPHERE file, and its sides as they decode."""
    sides = np.stack([soundfile.read(recordings[i], frames=12000)[0] for i in (0, 9)], 1)
    soundfile.write(tmp_path / "call.sph", sides, 8000, "ULAW", format="NIST")
    return soundfile.read(tmp_path / "call.sph")[0].T


@pytest.mark.parametrize(
    "text",
    [
        "path,id,speaker,start,end,channel\na b.wav,007,NA,,,\nc.wav,x,s,0.5,2,B\n",
        "\ufeffExported 2026\r\n\r\nSpeaker;Utterance ID;File;Start;End;Channel;Notes\r\n"
        'NA;007;"a b.wav";0;;;"x;y"\r\n;;;;;;\r\ns;x;c.wav;0,5;2;1;\r\n',
        "ID\tPATH\tspeaker\tchannel\tstart\tend\n007\ta b.wav\tNA\nx\tc.wav\ts\t1.0\t.5\t2.0\n",
    ],
)
def test_manifests_as_people_save_them(text, tmp_path):
    (tmp_path / "a b.wav").touch(), (tmp_path / "c.wav").touch(), (tmp_path / "list.csv").write_bytes(text.encode())
    found = [u[:3] for u in read_corpus(tmp_path / "list.csv").utterances]
    assert found == [("007", Clip(f"{tmp_path}/a b.wav"), "NA"), ("x", Clip(f"{tmp_path}/c.wav", 0.5, 2, 1), "s")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.wav,alice\n", "needs a header with the column 'path'"),
        ("path\na.wav\ngone.wav\n", "line 3: no such file: gone.wav"),
        ("path,start\na.wav,0\na.wav,1\n", "line 3: 'a.wav' is already listed.*column 'id'"),
        ("path,start\na.wav,0:30\n", "line 2: expected a finite number"),
        ("path,channel\na.wav,left\n", "line 2: expected a channel"),
        ("path,speaker\na.wav,Smith, John\n", "line 2: expected 'path speaker'"),
    ],
)
def test_bad_manifests(text, message, tmp_path):
    (tmp_path / "a.wav").touch(), (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=f"list.csv.*{message}"):
        read_corpus(tmp_path / "list.csv")


def test_sides_of_a_call_by_every_route(call, extracted, trained, tmp_path):
    expected = IVectorSystem.load(trained / "model").embed(call, 8000)
    (tmp_path / "list.csv").write_text("id,path,channel\na,call.sph,0\nb,call.sph,1\n")
    close(extracted(tmp_path / "list.csv"), expected, 1e-3)
    (tmp_path / "wav.scp").write_text("".join(f"s{c} sph2pipe -f wav -p -c {c} call.sph |\n" for c in (1, 2)))
    close(extracted(tmp_path), expected, 1e-3)
    (tmp_path / "wav.scp").write_text("call call.sph\n")
    close(extracted(tmp_path, "data.channel=1"), expected[1:], 1e-3)
    with pytest.raises(InputError, match=r"wav.scp, line 1: .*data.channel"):
        extracted(tmp_path)
    (tmp_path / "trials").write_text("modelid\tsegment\tside\ncall_a\tcall\tb\ncall_a\tcall\ta\n")
    run_with("score", f"model={trained}/model", f"data.eval={tmp_path}", f"out={tmp_path}/out")
    assert scores_of(tmp_path / "out")["call_a", "call_b"] == pytest.approx(
        IVectorSystem.load(trained / "model").verify(*call, 8000), abs=0.01
    )


def test_shorten_is_refused_by_name(extracted, tmp_path):
    fields = sphere_fields(4000)
    header = f"NIST_1A\n   1024\n{fields}sample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n".ljust(1024)
    (tmp_path / "a.sph").write_bytes(header.encode() + b"ajkg" + np.random.default_rng(0).bytes(8000))
    with pytest.raises(InputError, match=r"a.sph: .*shorten"):
        extracted(tmp_path)


def test_other_commands_run_only_when_allowed(extracted, recordings, tmp_path):
    (tmp_path / "wav.scp").write_text(f"u touch {tmp_path}/ran; cat {recordings[0]} |\n")
    with pytest.raises(InputError, match="allow_commands"):
        extracted(tmp_path)
    assert not (tmp_path / "ran").exists()
    close(extracted(tmp_path, "data.allow_commands=true"), extracted(recordings[0]))
    (tmp_path / "wav.scp").write_text(f"u {sys.executable} -c 'exit(3)' |\n")
    with pytest.raises(InputError, match="status 3"):
        extracted(tmp_path, "data.allow_commands=true")


@pytest.mark.parametrize("options", [{}, {"text": True}, *({"compression_method": method} for method in (2, 3, 5))])
def test_archives_are_read_as_kaldiio_reads_them(options, tmp_path):
    matrices = {
        name: np.random.default_rng(0).normal(size=(rows, 4)).astype(np.float32) for name, rows in (("a", 30), ("b", 1))
    }
    kaldiio.save_ark(str(tmp_path / "feats.ark"), matrices, scp=str(tmp_path / "feats.scp"), **options)
    expected = kaldiio.load_scp(str(tmp_path / "feats.scp"))
    for utterance in read_corpus(tmp_path).utterances:
        close(utterance.source.features.read(), np.atleast_2d(expected[utterance.id]), 1e-6)
    close(Location.parse(f"{tmp_path}/feats.ark:2[3:5]").read(), expected["a"][3:6], 1e-6)


def test_archives_never_run_code_or_trust_a_header(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    huge = b"\x04\xff\xff\xff\x7f"
    for content in (b"PKL" + pickle.dumps(Trap()), b"\0BFM " + 2 * huge, b"\0BCM " + bytes(8) + 2 * huge[1:]):
        (tmp_path / "x.ark").write_bytes(b"u " + content)
        with pytest.raises(InputError, match=r"x.ark, byte"):
            read_corpus(tmp_path / "x.ark")
    (tmp_path / "x.scp").write_text(f"u touch {tmp_path}/ran |\n")
    np.savez(tmp_path / "x.npz", ids=np.array([Trap()]), vectors=np.ones((1, 2)))
    for name in ("x.scp", "x.npz"):
        with pytest.raises(InputError, match=name):
            read_corpus(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_training_and_scoring_from_stored_features(corpus, trained, recordings, tmp_path):
    frontend = Frontend(FrontendOptions(sample_rate=8000, deltas=0, detect_speech=False, normalize=()))

    def write(part, dimension=24):
        (folder := tmp_path / part).mkdir(exist_ok=True)
        paths = {f"{path.parent.name}-{path.stem}": path for path in sorted((corpus / part).glob("*/*.wav"))}
        frames = frontend([torch.tensor(soundfile.read(path)[0]) for path in paths.values()]).unpack()
        # Junk at the end, which only vad.scp keeps out.
        matrices = {
            name: np.pad(one.numpy()[:, :dimension], ((0, 60), (0, 0)), "edge")
            for name, one in zip(paths, frames, strict=True)
        }
        speech = {name: (np.arange(len(one)) < len(one) - 60).astype(np.float32) for name, one in matrices.items()}
        kaldiio.save_ark(str(folder / "feats.ark"), matrices, scp=str(folder / "feats.scp"), compression_method=2)
        kaldiio.save_ark(str(folder / "vad.ark"), speech, scp=str(folder / "vad.scp"))
        (folder / "utt2spk").write_text("".join(f"{name} {path.parent.name}\n" for name, path in paths.items()))
        return folder

    train_with(*SMALL, f"data.train={write('source')}", f"data.eval={write('eval')}", f"out={tmp_path}/run")
    assert metrics_of(tmp_path / "run")["eer"] < 0.25
    with pytest.raises(InputError, match="trained on stored features"):
        IVectorSystem.load(tmp_path / "run/model").embed(recordings[0])
    for model, message in (
        (tmp_path / "run", "have 13 dimensions, but the model's have 24"),
        (trained, "cannot read feats.scp"),
    ):
        with pytest.raises(InputError, match=message):
            run_with(
                "score",
                f"model={model}/model",
                f"data.eval={write('eval', 13)}",
                f"out={tmp_path}/bad",
            )


@pytest.fixture
def embeddings(tmp_path):
    """Keys for x-vector-like data with a shifted new domain, in three formats."""
    shift, paths = 3 * torch.randn(32), {}
    for key, name, count in (("train", "xvector.scp", 150), ("adapt", "new.ark", 60), ("eval", "test.npz", 25)):
        vectors, labels = speaker_vectors(count, 6, 32, spread=0.8)
        rows = {f"{key}{i}": row for i, row in enumerate((vectors + shift * (key != "train")).numpy())}
        (folder := tmp_path / key).mkdir()
        (folder / "utt2spk").write_text(
            "".join(f"{name} {label}\n" for name, label in zip(rows, labels.tolist(), strict=True))
        )
        kaldiio.save_ark(str(folder / "new.ark"), rows, scp=str(folder / "xvector.scp") if key == "train" else None)
        np.savez(folder / "test.npz", ids=list(rows), vectors=list(rows.values()))
        paths[key] = f"data.{key}={folder if key == 'train' else folder / name}"
    return paths


@pytest.mark.parametrize("method", ["auto", "center", "whiten", "coral", "kaldi", "coral_plus", "[coral,cluster]"])
def test_embeddings_are_adapted_scored_and_verified(method, embeddings, tmp_path):
    train_with(*embeddings.values(), f"+adapt={method}", f"out={tmp_path}/run")
    metrics, system = metrics_of(tmp_path / "run"), IVectorSystem.load(tmp_path / "run/model")
    assert metrics["eer"] < 0.9 * metrics["unadapted"]["eer"]
    vectors = np.load(tmp_path / "eval/test.npz")["vectors"]
    assert system.verify(vectors[0], vectors[1]) == pytest.approx(
        scores_of(tmp_path / "run")["eval0", "eval1"], abs=1e-3
    )


def test_a_stored_back_end_adapts_without_its_source(embeddings, recordings, tmp_path):
    train_with(embeddings["train"], "norm=s", f"out={tmp_path}/run")
    stored = f"model={tmp_path}/run/model", embeddings["adapt"], embeddings["eval"], f"out={tmp_path}/new"
    train_with(*stored, "+adapt=auto")
    assert metrics_of(tmp_path / "new")["eer"] < 0.9 * metrics_of(tmp_path / "new")["unadapted"]["eer"]
    assert IVectorSystem.load(tmp_path / "new/model").info["notes"][0] in html.unescape(
        (tmp_path / "new/report.html").read_text()
    )
    for keys, message in ((["+adapt=coral"], "data.train is missing"), (["+adapt=map"], "embeddings cannot")):
        with pytest.raises(InputError, match=message):
            train_with(*stored, *keys)
    with pytest.raises(InputError, match="trained on embeddings"):
        IVectorSystem.load(tmp_path / "run/model").verify(*recordings[:2])


def test_extracted_ivectors_score_like_their_audio(extracted, trained, corpus, tmp_path):
    extracted(corpus / "eval")
    (tmp_path / "out/trials").write_text("".join(f"{a} {b}\n" for a, b in scores_of(trained)))
    run_with("score", f"model={trained}/model", f"data.eval={tmp_path}/out/ivectors.scp", f"out={tmp_path}")
    close(list(scores_of(tmp_path).values()), list(scores_of(trained).values()))


def test_inspect_describes_a_model_and_lists_what_is_wrong_with_data(call, trained, corpus, tmp_path, capsys):
    shutil.copytree(corpus / "eval", tmp_path, dirs_exist_ok=True)
    (tmp_path / "eval000/broken.wav").write_text("not audio")
    run_with("inspect", f"model={trained}/model", f"data.eval={tmp_path}")
    printed = capsys.readouterr().out
    for fact in (
        "format version 3",
        "16 Gaussians, 72 features, rank 20",
        "sample_rate=8000",
        "utterances 150, speakers 30",
    ):
        assert fact in printed
    for fact in (
        "42 utterances of audio",
        "8000 Hz (41)",
        "speakers: 10,",
        "unusable: 2",
        "broken.wav",
        "channels differ",
    ):
        assert fact in printed
