"""Each parser gives a value or our own error for any bytes. The mutations are seeded."""

import contextlib
import io
import os
import random
import shutil
import subprocess
import sys

import kaldiio
import numpy as np
import pytest
import soundfile
from helpers import ROOT, sphere_fields
from store.test_kaldi_import import handmade  # noqa: F401

from ivector_torch import InputError, IVectorSystem, Speakers
from ivector_torch.io.kaldi import read_archive
from ivector_torch.io.lists.corpus import plain_conversion, read_corpus
from ivector_torch.io.lists.protocol import read_enrollment
from ivector_torch.io.lists.trials import read_scored_trials, read_scores, read_trials
from ivector_torch.model.recordings import load
from ivector_torch.store.kaldi import import_kaldi

CASES = int(os.environ.get("IVECTOR_TORCH_TEST_FUZZ", "150"))  # per sample; raise it for a longer soak
TOKENS = [
    *(bytes([c]) for c in b'\0\n\r\t ,;|"#[]:-'),
    b"\xff\xff\xff\x7f",
    b"\xff\xff\xff\xff",
    b"nan",
    b"1e999",
    b"\0B",
    b"9" * 30,
    "\ufeff²".encode(),
]


def mutations(content):
    generator = random.Random(len(content))
    for _ in range(CASES):
        data = bytearray(content)
        for _ in range(generator.choice([1, 1, 2, 6])):
            at = generator.randrange(min(len(data), generator.choice([64, 1024, len(data)])) + 1)
            token = generator.choice([generator.choice(TOKENS), generator.randbytes(generator.randint(1, 4)), b""])
            data[at : at + generator.choice([0, 1, len(token), len(token), 7, len(data)])] = token
        yield bytes(data)


def fuzz(path, content, read):
    path.write_bytes(content)
    read(path)  # the sample itself is good
    for data in mutations(content):
        path.write_bytes(data)
        with contextlib.suppress(InputError):
            read(path)


def directory(path):
    return read_corpus(path.parent, genders=True)


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("trials", "a b target x\na c nontarget y\nb c known x\n", read_trials),
        ("trials", "1 a b\n0 a c\n", read_trials),
        ("trials", "modelid\tsegment\tside\ttargettype\tx\nm\ts\ta\ttarget\t1\nm\ts\tb\tnontarget\t2\n", read_trials),
        ("scores", '"a";"b";0,5\na;c;-1e3\n', lambda path: read_scores(path, read_scored_trials(path)[0])),
        ("scores", "m s a A01 spoof 0.5\nm s b bonafide target -1\n", read_scored_trials),
        ("enroll", "m a b\nn c\n", lambda path: read_enrollment([path])),
        ("enroll", "modelid,segment,side\nm,s,a\nm,t,b\n", lambda path: read_enrollment([path])),
        ("list.csv", 'wav,start,stop,notes\na.wav,0,16000,"a\nb"\n', read_corpus),
        ("list.json", '{"audio_filepath": "a.wav", "offset": 1, "duration": 2, "label": "s"}\n', read_corpus),
        ("list.csv", "id,path,speaker,start,end,channel\nu,a.wav,s,0.5,2,1\nv,a.wav,s,,,\n", read_corpus),
        ("wav.scp", "r a.wav\nq sph2pipe -f wav -t 1:2 -c 1 a.wav |\n", directory),
        ("segments", "u r 0.5 2 0\nv r 1 -1\n", directory),
        ("utt2spk", "r s\nq t\n", directory),
        ("spk2gender", "s m\nt f\n", directory),
        ("x.scp", "u v.ark:2\nw v.ark:2[0:2]\n", read_corpus),
        (
            "line",
            "ffmpeg -i a.wav -map_channel 0.0.1 -f wav - | sox - -t wav - remix 1 |",
            lambda path: plain_conversion(path.read_text("latin1")),
        ),
    ],
)
def test_lists(name, text, read, tmp_path):
    (tmp_path / "a.wav").touch(), (tmp_path / "wav.scp").write_text("r a.wav\n")
    kaldiio.save_ark(str(tmp_path / "v.ark"), {"u": np.ones(3, np.float32)})
    fuzz(tmp_path / name, text.encode(), read)


@pytest.mark.parametrize("options", [{}, {"text": True}, {"compression_method": 2}, {"compression_method": 3}])
def test_archives(options, tmp_path):
    kaldiio.save_ark(buffer := io.BytesIO(), {name: np.arange(36.0).reshape(9, 4) for name in "ab"}, **options)
    fuzz(tmp_path / "x.ark", buffer.getvalue(), lambda path: list(read_archive(path)))


def test_npz(tmp_path):
    np.savez(buffer := io.BytesIO(), ids=["a", "b"], vectors=np.ones((2, 3)))
    fuzz(tmp_path / "x.npz", buffer.getvalue(), read_corpus)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "NIST", "OGG"])
def test_audio(kind, tmp_path):
    soundfile.write(buffer := io.BytesIO(), np.sin(np.arange(2000) ** 1.5) / 2, 8000, format=kind)
    fuzz(tmp_path / "audio", buffer.getvalue(), load)


@pytest.mark.parametrize("name", ["final.ie", "final.ubm", "plda", "transform.mat", "mfcc.conf", "delta_opts"])
def test_kaldi_models(name, handmade, tmp_path):  # noqa: F811
    fuzz(tmp_path / name, (tmp_path / name).read_bytes(), lambda path: import_kaldi(tmp_path))


def test_stored_models_and_enrolments(trained, recordings, tmp_path):
    path = shutil.copytree(trained / "model", tmp_path / "model") / "model.json"
    speakers = Speakers(system := IVectorSystem.load(path.parent))
    speakers.enroll("a", recordings[:2])
    speakers.save(tmp_path / "speakers")
    test = system.embeddings(recordings[2])
    fuzz(path, path.read_bytes(), lambda path: IVectorSystem.load(path.parent))
    fuzz(
        tmp_path / "speakers",
        (tmp_path / "speakers").read_bytes(),
        lambda path: Speakers.load(path, system).identify_embedded(test),
    )


LIMITS = """
import resource, sys, psutil
from pathlib import Path
from ivector_torch import InputError, IVectorSystem
from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.io.lists.trials import all_pairs, read_trials

folder, system = Path(sys.argv[1]), IVectorSystem.load(sys.argv[2])
system.embed(sys.argv[3]), read_trials(folder / "small")
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
print(system.embed(folder / "hour.wav").isfinite().all().item())
for attempt in (
    lambda: system.embed(folder / "days.wav"),
    lambda: system.embed(folder / "claims.sph"),
    lambda: read_trials(folder / "one_line"),
    lambda: read_corpus(folder / "claims.ark"),
    lambda: all_pairs(["u"] * 10**6, ["s"] * 10**6, folder),
):
    try:
        attempt()
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and RLIMIT_DATA")
def test_limits_hold_under_a_memory_cap_of_one_more_gigabyte(trained, recordings, tmp_path):
    samples = soundfile.read(recordings[0], dtype="int16")[0]
    soundfile.write(tmp_path / "hour.wav", np.resize(samples, 3600 * 8000), 8000)
    header, size = recordings[0].read_bytes()[:40], 2**31 - 2**20
    for name, start, length in (
        ("days.wav", header + size.to_bytes(4, "little"), size + 44),
        ("one_line", b"a", 2**32),
    ):
        with open(tmp_path / name, "wb") as file:
            file.write(start)
            file.truncate(length)
    fields = sphere_fields(10**15)
    (tmp_path / "claims.sph").write_bytes(
        f"NIST_1A\n   1024\n{fields}end_head\n".ljust(1024).encode() + samples.tobytes()
    )
    (tmp_path / "claims.ark").write_bytes(b"u \0BFM " + 2 * b"\x04\x00\x00\x10\x00")
    (tmp_path / "small").write_text("a b\n")
    line = [sys.executable, "-c", LIMITS, tmp_path, trained / "model", recordings[0]]
    done = subprocess.run(
        line, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=120
    )
    causes = [
        "True",
        "limit of 6 hours",
        "truncated",
        "limit of 16,777,216 bytes",
        "header claims",
        "499,999,500,000 trials",
    ]
    assert len(done.stdout.splitlines()) == 6, done.stderr
    assert all(cause in printed for cause, printed in zip(causes, done.stdout.splitlines(), strict=True)), done.stdout
