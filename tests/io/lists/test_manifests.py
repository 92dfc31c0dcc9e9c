"""Manifests and Kaldi directories as other toolkits write them."""

import json

import kaldiio
import numpy as np
import pytest
import soundfile

from ivector_torch import Clip, InputError
from ivector_torch.io.audio.clips import read_audio
from ivector_torch.io.kaldi import Location
from ivector_torch.io.lists import table
from ivector_torch.io.lists.corpus import ReadingOptions, read_corpus

SAMPLES = np.random.default_rng(0).integers(-9000, 9000, (48000, 2), np.int16)


@pytest.fixture
def read(tmp_path):
    """Reads a list that lies beside a few recordings of 48,000 samples."""
    for name, samples, rate in (("a", SAMPLES[:, 0], 16000), ("b", SAMPLES[:, 1], 16000), ("stereo", SAMPLES, 16000)):
        soundfile.write(tmp_path / f"{name}.wav", samples, rate)
    soundfile.write(tmp_path / "twice.wav", SAMPLES[:, [0, 0]], 16000)
    soundfile.write(tmp_path / "narrow.wav", SAMPLES[:, 0], 8000)

    def utterances(text, name="list.csv", **options):
        (tmp_path / name).write_text(text)
        path = tmp_path if name in ("wav.scp", "segments") else tmp_path / name
        return read_corpus(path, ReadingOptions(**options)).utterances

    return utterances


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ("start,stop", "1,2.5"),
        ("start_time,end_time", "1,2.5"),
        ("Begin,End", "1,2.5"),
        ("offset,duration", "1,1.5"),
        ("onset,offset", "1,2.5"),
        ("Start (s),Duration (ms)", "1,1500"),
        ("startMs,endMs", "1000,2500"),
        ("start_sample,end_sample", "16000,40000"),
        ("start,end,duration,recording_time,weekend,age_range", "1,2.5,3,2026-01-02 10:00,1,20-29"),
    ],
)
def test_spans_by_any_of_their_names(columns, values, read):
    (utterance,) = read(f"path,{columns}\na.wav,{values}\n")
    assert utterance.source[1:3] == (1, 2.5)


@pytest.mark.parametrize(
    ("columns", "values", "named"),
    [
        ("start_frame,end_frame", "100,250", "start_frame"),
        ("from,to", "1,2", "from"),
        ("t0,t1", "1,2", "t0"),
        ("timestamp", "0:01", "timestamp"),
        ("span", "1.0-2.5", "span"),
        ("start,length", "1,2", "length"),
        ("start,offset", "1,2", "offset"),
        ("end,stop", "1,2", "stop"),
    ],
)
def test_a_column_that_may_be_a_time_is_refused_by_name(columns, values, named, read):
    with pytest.raises(InputError, match=f"list.csv: the column '{named}'"):
        read(f"path,{columns}\na.wav,{values}\n")


def test_speechbrain_counts_in_samples_of_each_file(read):
    header = "ID,duration,wav,start,stop,spk_id\n"
    found = read(header + "u,3.0,a.wav,16000,40000,s\nv,6.0,narrow.wav,16000,40000,t\nw,3.0,b.wav,0,0,t\n")
    assert [(*u.source[1:3], u.speaker) for u in found] == [(1, 2.5, "s"), (2, 5, "t"), (0, None, "t")]
    assert read(header + "u,3,a.wav,1,3,s\n")[0].source[1:3] == (1, 3)  # others fill the same columns with seconds


def test_nemo_json_lines(read):
    records = [
        {"audio_filepath": "a.wav", "offset": 0, "duration": 1.5, "label": 7},
        {"audio_filepath": "a.wav", "offset": 1.5, "duration": None, "label": "007", "text": 'a "b"\n'},
        {"audio_filepath": "b.wav", "duration": 2},
    ]
    found = [(u.id, *u.source[1:3], u.speaker) for u in read("\n".join(map(json.dumps, records)), "list.json")]
    assert found == [("a.wav@0", 0, 1.5, "7"), ("a.wav@1.5", 1.5, None, "007"), ("b.wav", 0, 2, None)]
    with pytest.raises(InputError, match="line 2: expected one JSON object"):
        read('{"audio_filepath": "a.wav"}\n[1]\n', "list.json")


@pytest.mark.parametrize("sentences", [('"Open', "plain", 'closed"'), ('"Well," he said', '"Open', 'a "b" c')])
def test_common_voice(sentences, read, tmp_path):
    (tmp_path / "clips").mkdir()
    text = "client_id\tpath\tsentence\tup_votes\tgender\taccents\tlocale\tsegment\n"
    for number, sentence in enumerate(sentences):
        (tmp_path / f"clips/{number}.mp3").touch()
        text += f"c{number // 2}\t{number}.mp3\t{sentence}\t2\tfemale_feminine\t\ten\t\n"
    expected = [(f"{n}.mp3", Clip(f"{tmp_path}/clips/{n}.mp3"), f"c{n // 2}", "f") for n in range(3)]
    assert [u[:4] for u in read(text, "validated.tsv")] == expected


@pytest.mark.parametrize("chunk_bytes", [30, 2**22])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_quoted_cell_may_hold_line_breaks(separator, chunk_bytes, read, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_BYTES", chunk_bytes)
    text = 'path,notes,speaker\nstereo.wav,,r\na.wav,"one, ""two""\n\n# three\nfour",s\nb.wav,"x" ,t\n'
    found = [(u.id, u.speaker, u.origin[-6:]) for u in read(text.replace(",", separator))]
    assert found == [("stereo.wav", "r", "line 2"), ("a.wav", "s", "line 3"), ("b.wav", "t", "line 7")]


@pytest.mark.parametrize("last", ["b.wav,plain", 'b.wav,closed"'])
def test_a_stray_quote_never_hides_rows(last, read):
    with pytest.raises(InputError, match=r"list.csv, line 2: .*quote"):
        read(f'path,notes\na.wav,"open\n{last}\n')


def test_speakers_that_are_spelled_nearly_alike_are_named(read):
    with pytest.warns(UserWarning, match="line 3: 'BOB.' and 'bob' are taken as two speakers"):
        assert [u.speaker for u in read("path,speaker\na.wav,bob\nb.wav,BOB.\n")] == ["bob", "BOB."]


def test_a_fifth_field_of_segments_is_the_channel(read):
    read("r stereo.wav\n", "wav.scp")
    found = read("u r 0 1 1\nv r 1 2 0\nw r 2 3\n", "segments", channel=1)
    assert [u.source[1:4] for u in found] == [(0, 1, 1), (1, 2, 0), (2, 3, 1)]
    with pytest.raises(InputError, match="'duration' stands where the end"):
        read("utterance recording start duration\nu r 1 2\n", "segments")


def test_audio_in_an_archive(read, tmp_path):
    waves = {name: (16000, SAMPLES[:, side].copy()) for side, name in enumerate("ab")}
    kaldiio.save_ark(str(tmp_path / "audio.ark"), waves, scp=str(tmp_path / "written.scp"))
    for side, utterance in enumerate(read((tmp_path / "written.scp").read_text(), "wav.scp")):
        assert np.array_equal(read_audio(utterance.source)[0], SAMPLES[:, side])


def test_ranges_of_rows_and_columns_are_kaldis(tmp_path):
    matrix = np.arange(120, dtype=np.float32).reshape(12, 10)
    kaldiio.save_ark(str(tmp_path / "f.ark"), {"u": matrix})
    ranges = {"0:9,0:5": matrix[:10, :6], ":,2:3": matrix[:, 2:4], "1:2,:": matrix[1:3], "10:14": matrix[10:]}
    for text, expected in ranges.items():
        assert np.array_equal(Location.parse(f"{tmp_path}/f.ark:2[{text}]").read(), expected)
    for text in ("10:15", "0:1,0:10", "5:4", "12:13"):
        with pytest.raises(InputError, match="does not fit"):
            Location.parse(f"{tmp_path}/f.ark:2[{text}]").read()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("/opt/sph2pipe -f wav -p -c 2 a.wav |", Clip("a.wav", channel=1)),
        ("sph2pipe -f wav -t 1.5:3 a.wav | sox -t wav - -r 16k -t wav - |", Clip("a.wav", 1.5, 3)),
        ("flac -c -d -s 'a.wav' |", Clip("a.wav")),
        ("sox twice.wav -t wav -c 1 - |", Clip("twice.wav")),
        ("flac -cds a.wav|", Clip("a.wav")),
        ("sox narrow.wav -t wav -r 8000 -b 16 - remix 1 |", Clip("narrow.wav", channel=0)),
        ("sox -t flac a.wav -t wav -r 16k -b 16 - channels 1 |", Clip("a.wav")),
        ("ffmpeg -v 8 -i a.wav -f wav -acodec pcm_s16le -|", Clip("a.wav")),
        ("ffmpeg -i a.wav -f wav -ar 16000 -ab 16 -ac 1 - |", Clip("a.wav")),
        (
            "ffmpeg -threads 1 -i stereo.wav -ar 16000 -map_channel 0.0.0 -f wav -threads 1 pipe:1 |",
            Clip("stereo.wav", channel=0),
        ),
    ],
)
def test_plain_conversions_are_read_directly_unless_commands_are_allowed(line, expected, read, tmp_path):
    assert read(f"u {line}\n", "wav.scp")[0].source == expected._replace(path=f"{tmp_path}/{expected.path}")
    assert read(f"u {line}\n", "wav.scp", allow_commands=True)[0].source == Clip(line[:-1].strip(), is_command=True)


@pytest.mark.parametrize(
    "line",
    [
        "sox a.wav -t wav -r 8k -e u-law - |",
        "sox a.wav -t wav -r 8k - | sox -t wav - -t wav -r 16k - |",
        "sox a.wav -t wav - rate 4000 |",
        "sox a.wav -t wav -b 8 - |",
        "sox a.wav -t gsm - | sox -t gsm - -t wav - |",
        "sox stereo.wav -t wav - channels 1 |",
        "sox stereo.wav -t wav - channels 1 remix 1 |",
        "sox a.wav -t wav - speed 0.9 |",
        "sox a.wav -t wav - remix 1,2 |",
        "sox -r 8000 a.wav -t wav - |",
        "sph2pipe -f wav -u a.wav |",
        "ffmpeg -i a.wav -f mp3 -ab 8k - | ffmpeg -i - -f wav - |",
        "ffmpeg -i a.wav -acodec pcm_mulaw -f wav - |",
        "ffmpeg -i a.wav -ar 8000 -f wav - |",
        "ffmpeg -i stereo.wav -ac 1 -f wav - |",
        "ffmpeg -ss 5 -i a.wav -f wav - |",
        "flac -cd a.wav; echo x |",
        "flac -cd $(echo x) |",
        "flac -cd a.wav | python filter.py |",
        "flac -cd 'a |",
        "|",
    ],
)
def test_a_pipe_that_may_change_the_sound_is_never_skipped(line, read):
    with pytest.raises(InputError, match=r"wav.scp, line 1: .*data.allow_commands=true"):
        read(f"u {line}\n", "wav.scp")


def test_no_audio_in_a_folder_is_passed_over_silently(read, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for name in ("a.m4a", "b.MP4", "c.webm", "d.raw", "notes.txt", "._a.m4a", ".hidden.wav", "voice.xyz"):
        (folder / name).touch()
    (tmp_path / "a.wav").rename(folder / "take 1")
    with pytest.warns(UserWarning, match=r"left out 2 files .*: .hidden.wav, voice.xyz"):
        assert [u.id for u in read_corpus(folder).utterances] == ["a.m4a", "b.MP4", "c.webm", "d.raw", "take 1"]
    for name in ("a.m4a", "take 1"):
        assert read_corpus(folder / name).utterances[0].source == Clip(str(folder / name))
