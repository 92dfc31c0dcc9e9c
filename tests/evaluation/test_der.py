"""The diarization error rate, RTTM files as people save them, and the timelines."""

import re

import numpy as np
import pytest

from ivector_torch import InputError
from ivector_torch.core.trials import Turn
from ivector_torch.evaluation.der import DiarizationErrors, Diarized, diarization_errors, render_timelines
from ivector_torch.io.lists.rttm import read_reference, read_rttm, require_distinct_fields, write_rttm

CLEAN = "SPEAKER talk 1 0.5 2.25 <NA> <NA> Zoë <NA> <NA>\nSPEAKER talk 1 3.0 1.5 <NA> <NA> 7 <NA> <NA>\n"
TURNS = [Turn(0.5, 2.75, "Zoë"), Turn(3.0, 4.5, "7")]


def test_der_of_a_worked_example():
    reference = [Turn(0, 10, "a"), Turn(8, 20, "b"), Turn(12, 14, "b")]  # A speaker cannot overlap themselves.
    found = [Turn(1, 12, "x"), Turn(12, 23, "y")]
    assert diarization_errors(reference, found, collar=0) == (22, 3, 3, 2)
    assert diarization_errors(reference, []).rates()["der"] == 1
    assert diarization_errors([], found).rates()["der"] == 1 and diarization_errors([], []).rates()["der"] == 0


@pytest.mark.filterwarnings("ignore:'uem' was approximated")
def test_der_agrees_with_pyannote():
    from pyannote.core import Annotation, Segment
    from pyannote.metrics.diarization import DiarizationErrorRate

    def random_turns(speakers):
        edges = np.sort(random.uniform(0, 60, (speakers, 12))).reshape(speakers, -1, 2)
        return [Turn(start, end, f"s{number}") for number, own in enumerate(edges) for start, end in own]

    def annotation(turns):
        return Annotation.from_records((Segment(*turn[:2]), track, turn.speaker) for track, turn in enumerate(turns))

    random, errors = np.random.default_rng(0), []
    theirs = DiarizationErrorRate(collar=0.5, skip_overlap=False)  # Its collar is the width of both sides together.
    for sizes in [(1, 1), (2, 5), (5, 2), (4, 4)]:
        reference, found = map(random_turns, sizes)
        expected = theirs(annotation(reference), annotation(found), detailed=True)
        errors.append(diarization_errors(reference, found))
        parts = [expected[name] for name in ("total", "missed detection", "false alarm", "confusion")]
        assert errors[-1] == pytest.approx(parts, abs=1e-5)
    assert DiarizationErrors.total(errors).rates()["der"] == pytest.approx(abs(theirs))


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
    assert read_rttm(path) == {"talk": TURNS}


def test_names_with_spaces_stay_apart(tmp_path):
    (path := tmp_path / "reference.rttm").write_text(CLEAN.replace("Zoë", "Speaker 1").replace("7", "Speaker 2"))
    assert [turn.speaker for turn in read_rttm(path)["talk"]] == ["Speaker 1", "Speaker 2"]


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
        read_rttm(path)


def test_odd_ids_and_names_keep_ten_fields_and_find_their_turns(tmp_path):
    path, ids = tmp_path / "out.rttm", ["a b.wav", "x\u202fy\nz.wav", '"q.wav', "50%,;.wav"]
    write_rttm(path, {name: [Turn(0, 1, name)] for name in ids})
    assert [len(line.split()) for line in path.read_text("utf-8").splitlines()] == [10] * 4
    turns, others = read_reference(path, ids)
    assert list(turns) == ids and not others
    with pytest.raises(InputError, match="rename one"):
        require_distinct_fields(["a b", "a%20b"])


def test_a_reference_may_shorten_an_id_unless_that_is_ambiguous(tmp_path):
    (path := tmp_path / "reference.rttm").write_bytes(CLEAN.encode())
    assert read_reference(path, ["wav/talk.flac", "b.wav"]) == ({"wav/talk.flac": TURNS}, [])
    with pytest.raises(InputError, match="write the whole id"):
        read_reference(path, ["a/talk.wav", "b/talk.wav"])


def test_a_long_timeline_is_also_shown_in_parts():
    turns = [Turn(540, 660, "ana"), Turn(7200, 7500, "ben")]
    page = render_timelines([Diarized("long", 7500, turns, [], None)], None, [], [])
    places = [(float(x), float(width)) for x, width in re.findall(r'<rect x="([\d.]+)%" width="([\d.]+)%"', page)]
    assert places == [(7.2, 1.6), (96, 4), (90, 10), (0, 10), (0, 50)]
    assert "2:00:00 to 2:05:00" in page
