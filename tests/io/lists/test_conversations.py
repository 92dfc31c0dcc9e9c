"""RTTM and UEM files as people save them, how they find their recordings, and the exports of turns."""

import csv
import html
import json
import re

import av
import pytest

from ivector_torch import InputError
from ivector_torch.core.trials import Reference, Turn
from ivector_torch.io.lists.conversations import read_conversations
from ivector_torch.io.lists.corpus import ReadingOptions
from ivector_torch.io.lists.rttm import export_turns, read_references, read_uem, rttm_lines

CLEAN = "SPEAKER talk 1 0.5 2.25 <NA> <NA> Zoë <NA> <NA>\nSPEAKER talk 1 3.0 1.5 <NA> <NA> 7 <NA> <NA>\n"
TURNS = [Turn(0.5, 2.75, "Zoë"), Turn(3.0, 4.5, "7")]


@pytest.mark.filterwarnings("ignore:.*taken as a title")
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("SPEAKER", "speaker").replace("<NA>", "<na>"),
        *(CLEAN.replace(" ", separator) for separator in ("\t", ",", ";", "   ")),
        CLEAN.replace(" ", ";").replace(".", ","),
        CLEAN.replace(" ", ",").replace("<NA>", ""),
        CLEAN.replace(" <NA>\n", "\n"),
        CLEAN.replace(" <NA> <NA>\n", " 0.9 <NA>\n"),
        f";; Written on 1.5.2020\n# by hand\nSPKR-INFO talk 1 <NA> <NA> <NA> unknown Zoë <NA>\n{CLEAN};; the end",
        f"Speaker turns of the talk\n\n{CLEAN}",
        f"type file channel onset duration ortho stype name conf slat\n{CLEAN}",
    ],
)
def test_a_reference_as_people_save_it(text, tmp_path):
    (path := tmp_path / "reference.rttm").write_bytes(text.encode())
    assert read_references(path) == {"talk": Reference(TURNS, [])}


def test_names_with_spaces_stay_apart(tmp_path):
    (path := tmp_path / "reference.rttm").write_text(CLEAN.replace("Zoë", "Speaker 1").replace("7", "Speaker 2"))
    assert [turn.speaker for turn in read_references(path)["talk"].turns] == ["Speaker 1", "Speaker 2"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SPEAKER talk 1 0.5", "SPEKER talk 1 0.5", "line 1: expected 'SPEAKER"),
        ("talk 1 3.0", "my talk 1 3.0", "line 2: .*%20"),
        ("1.5", "-1.5", "line 2: .*duration of 0 or more"),
        ("3.0", "0:03", "line 2: .*number"),
        (" 7 <NA> <NA>", "", "line 2: expected 'SPEAKER"),
        (" 7 ", " <NA> ", "line 2: expected a speaker"),
        ("SPEAKER", "LEXEME", "no SPEAKER lines"),
    ],
)
def test_a_broken_reference_is_refused_with_its_line(old, new, message, tmp_path):
    (path := tmp_path / "reference.rttm").write_bytes(CLEAN.replace(old, new).encode())
    with pytest.raises(InputError, match=message):
        read_references(path)


@pytest.mark.parametrize(
    "text",
    [
        "talk 1 0 2.5\ntalk 1 3 4\n",
        ";; regions of 1 talk\r\ntalk\t1\t0.000\t2.500\r\n\r\ntalk\t1\t3.000\t4.000",
        "\ufefffile;channel;start;end\ntalk;1;0;2,5\ntalk;1;3;4\n",
    ],
)
def test_a_uem_as_people_save_it(text, tmp_path):
    (path := tmp_path / "all.uem").write_bytes(text.encode())
    assert read_uem(path) == {"talk": [(0, 2.5), (3, 4)]}
    for line, message in [("talk 1 4 3", "line 2: .*not before"), ("talk 4 5", "line 2: expected 'recording channel")]:
        path.write_text(f"talk 1 0 1\n{line}\n")
        with pytest.raises(InputError, match=message):
            read_uem(path)


def read(folder, files, data=".", reference=None, uem=None):
    """`files` maps names to their text. Audio is not opened, so it may be empty."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return read_conversations(folder / data, ReadingOptions(), reference and folder / reference, uem and folder / uem)


def test_odd_ids_and_names_keep_ten_fields_and_find_their_turns(tmp_path):
    ids = ["a b.wav", "x\u202fy\nz.wav", '"q.wav', "50%,;.wav"]
    text = "".join(rttm_lines(name, [Turn(0, 1, name)]) for name in ids)
    assert [len(line.split()) for line in text.splitlines()] == [10] * 4
    talks, notes = read(tmp_path, dict.fromkeys(ids, "") | {"reference.rttm": text})
    assert all(talks[name].reference for name in ids) and not notes
    with pytest.raises(InputError, match="rename one"):
        read(tmp_path, {"a%20b.wav": ""})


@pytest.mark.parametrize(
    ("audio", "reference", "keys"),
    [
        ("talk.wav", "Reference.rttm", {}),
        ("wav/talk.flac", "ref.rttm", {}),
        ("talk.wav", "talk.rttm", {"data": "talk.wav"}),
        ("audio/talk.wav", "rttm/talk.rttm", {}),
        ("talk.Mix-Headset.wav", "only_words/talk.rttm", {}),
        ("other name.wav", "other name.rttm", {}),
        ("flac/talk.flac", "rttm/any.rttm", {"data": "flac", "reference": "rttm"}),
        ("flac/talk.flac", "truth.txt", {"data": "flac", "reference": "truth.txt"}),
    ],
)
def test_references_are_found_as_corpora_publish_them(audio, reference, keys, tmp_path):
    text = CLEAN.replace("talk 1", "talk 0") + "NOSCORE talk 0 1.0 0.5 <NA> <NA> <NA> <NA> <NA>\n"
    uem = {"uem": "x/regions"} if "reference" in keys else {}
    files = {audio: "", reference: text, uem.get("uem", reference.replace("rttm", "uem")): "talk 0 0 4\n"}
    talks, notes = read(tmp_path, files, **keys, **uem)
    (talk,) = talks.values()
    assert (talk.reference, talk.file_id, notes) == (Reference(TURNS, [(1, 1.5)], [[(0, 4)]], "0"), "talk", [])


def test_file_ids_lose_their_suffix_and_stay_apart(tmp_path):
    names = ["a.mp3", "a.wav", "b.v2.wav", "day 1/c.wav", "talk.far.wav", "talk.near.wav"]
    talks, _ = read(tmp_path, dict.fromkeys(names, "") | {"reference.rttm": CLEAN})
    assert [talk.file_id for talk in talks.values()] == ["a.mp3", "a.wav", "b.v2", "day%201/c", "talk.far", "talk.near"]
    assert [bool(talk.reference) for talk in talks.values()] == [False] * 4 + [True] * 2
    with pytest.raises(InputError, match="write the whole id"):
        read(tmp_path, {"x/talk.wav": "", "y/talk.wav": ""})


def test_what_looks_like_a_reference_or_a_count_and_is_not_used_is_named(tmp_path):
    strays = ["labels.rttm", "talk.TextGrid", "talk.uem", "utt2num_spk"]
    row = {"audio_filepath": "talk.wav", "max_speakers": 3, "ref_rttm": "labels.rttm", "text": "-"}
    files = dict.fromkeys(["talk.wav", "diarization.rttm", *strays], "") | {"list.json": json.dumps(row)}
    notes = "\n".join(read(tmp_path, files, "list.json")[1])
    assert all(name in notes for name in [*strays, "'max_speakers'", "'ref_rttm'"])
    assert "diarization.rttm" not in notes and "'text'" not in notes


def test_kaldi_segments_are_one_conversation_for_each_recording(tmp_path):
    segments = "s2 talk 5 7\ns1 talk 2 3\nt1 other 1 -1\ns3 talk 6.5 9\n"
    files = {"a.wav": "", "b.wav": "", "wav.scp": "talk a.wav\nother b.wav\n", "segments": segments, "rttm": CLEAN}
    talks, _ = read(tmp_path, files | {"reco2num_spk": "talk 2\nother 3\n"})
    talk, other = talks["talk"], talks["other"]
    assert (talk.clip[1:3], talk.segments, talk.counts) == ((2, 9), [(0, 1), (3, 7)], [2])
    assert (other.clip[1:3], other.counts, other.reference, talk.reference.turns) == ((1, None), [3], None, TURNS)
    with pytest.raises(InputError, match="reco2num_spk, line 2: expected a whole number of speakers"):
        read(tmp_path, {"reco2num_spk": "talk 2\nother 2.5\n"})


def test_a_nemo_manifest_is_obeyed(tmp_path):
    files = {"a.wav": "", "b.wav": "", "x/1.rttm": CLEAN, "x/1.uem": "talk 1 0 30\n"}
    first = {"offset": 10, "duration": 5, "num_speakers": 2, "rttm_filepath": "x/1.rttm", "uem_filepath": "x/1.uem"}
    second = {"offset": 0, "duration": None, "num_speakers": None, "rttm_filepath": None, "label": "infer"}
    rows = [{"audio_filepath": "a.wav"} | first, {"audio_filepath": "b.wav"} | second]
    rows.append(rows[0] | {"offset": 20, "num_speakers": 3})
    talks, notes = read(tmp_path, files | {"list.json": "\n".join(map(json.dumps, rows))}, "list.json")
    talk = talks["a.wav"]
    assert (talk.clip.start, talk.segments, talk.counts, talks["b.wav"].counts) == (10, [(0, 5), (10, 15)], [2, 3], [0])
    assert talk.reference == Reference(TURNS, [], [[(0, 30)], [(10, 15), (20, 25)]])
    assert notes == ["Not scored, since the reference has no turns for them: b.wav"]


ODD_NAME = '=<i>"Zoë" --> {\\an8}\n\n&lt;'
EXPORTED = [Turn(0.5, 2.75, ODD_NAME), Turn(2.0, 3661.007, "ben")]


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles_and_finds_no_markup(form, tmp_path):
    export_turns(path := tmp_path / f"a.{form}", form, EXPORTED, 4000)
    with av.open(str(path)) as file:
        cues = [(packet.pts, packet.duration, bytes(packet).decode()) for packet in file.demux() if packet.size]
    assert [cue[:2] for cue in cues] == [(500, 2250), (2000, 3659007)] and cues[1][2] == "ben"
    assert not re.search("<i|-->|\n" + r"|\{\\" * (form == "srt"), cues[0][2])
    shown = cues[0][2].replace("\u2060", "") if form == "srt" else html.unescape(cues[0][2])
    assert shown == ODD_NAME.replace("\n", " ")


def test_labels_for_editors_and_spreadsheets(tmp_path):
    for form in ("audacity", "csv", "textgrid"):
        export_turns(tmp_path / form, form, EXPORTED, 4000)
    name = ODD_NAME.replace("\n", " ")
    assert (tmp_path / "audacity").read_text("utf-8") == f"0.500\t2.750\t{name}\n2.000\t3661.007\tben\n"
    with open(tmp_path / "csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[:2] == [["start", "end", "speaker"], ["0.5", "2.75", f"'{ODD_NAME}"]]
    grid, quoted = (tmp_path / "textgrid").read_text("utf-8"), name.replace('"', '""')
    intervals = re.findall(r'xmin = (\S+)\nxmax = (\S+)\ntext = "(.*)"', grid)
    assert intervals[:3] == [("0", "0.5", ""), ("0.5", "2.75", quoted), ("2.75", "4000", "")]
    assert intervals[4] == ("2.0", "3661.007", "ben") and grid.count("intervals: size = 3") == 2
