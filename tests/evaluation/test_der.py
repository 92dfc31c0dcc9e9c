"""The diarization error rate, and the timelines."""

import re

import numpy as np
import pytest

from ivector_torch.core.trials import Reference, Turn
from ivector_torch.evaluation.der import DiarizationErrors, Diarized, diarization_errors, render_timelines


def test_der_of_a_worked_example():
    reference = Reference([Turn(0, 10, "a"), Turn(8, 20, "b"), Turn(12, 14, "b")])  # Nobody can overlap themselves.
    hypothesis = [Turn(1, 12, "x"), Turn(12, 23, "y")]
    assert diarization_errors(reference, hypothesis, collar=0) == (22, 3, 3, 2)
    assert diarization_errors(reference, []).rates()["der"] == 1
    assert [diarization_errors(Reference([]), turns).rates()["der"] for turns in (hypothesis, [])] == [1, 0]
    assert diarization_errors(reference._replace(unscored=[(0, 2), (9, 21)]), hypothesis, collar=0) == (8, 1, 2, 0)
    assert diarization_errors(reference._replace(regions=[[(0, 5), (4, 11)], [(9, np.inf)]]), hypothesis, 0) == (
        3,
        1,
        0,
        0,
    )


@pytest.mark.filterwarnings("ignore:'uem' was approximated")
@pytest.mark.parametrize("uem", [[], [(5, 20), (31.5, 70)]])
def test_der_agrees_with_pyannote(uem):
    from pyannote.core import Annotation, Segment, Timeline
    from pyannote.metrics.diarization import DiarizationErrorRate

    def random_turns(speakers):
        edges = np.sort(random.uniform(0, 60, (speakers, 12))).reshape(speakers, -1, 2)
        return [Turn(start, end, f"s{number}") for number, spans in enumerate(edges) for start, end in spans]

    def annotation(turns):
        return Annotation.from_records((Segment(*turn[:2]), track, turn.speaker) for track, turn in enumerate(turns))

    random, errors = np.random.default_rng(0), []
    theirs = DiarizationErrorRate(collar=0.5, skip_overlap=False)  # Its collar is the width of both sides together.
    for sizes in [(1, 1), (2, 5), (5, 2), (4, 4)]:
        reference, hypothesis = map(random_turns, sizes)
        regions = Timeline([Segment(*span) for span in uem]) if uem else None
        expected = theirs(annotation(reference), annotation(hypothesis), uem=regions, detailed=True)
        errors.append(diarization_errors(Reference(reference, regions=[uem] if uem else []), hypothesis))
        parts = [expected[name] for name in ("total", "missed detection", "false alarm", "confusion")]
        assert errors[-1] == pytest.approx(parts, abs=1e-5)
    assert DiarizationErrors.total(errors).rates()["der"] == pytest.approx(abs(theirs))


def test_a_long_timeline_is_also_shown_in_parts():
    turns = [Turn(540, 660, "ana"), Turn(7200, 7500, "ben")]
    page = render_timelines([Diarized("long", 7500, turns, [], None)], None, [], [])
    places = [(float(x), float(width)) for x, width in re.findall(r'<rect x="([\d.]+)%" width="([\d.]+)%"', page)]
    assert places == [(7.2, 1.6), (96, 4), (90, 10), (0, 10), (0, 50)]
    assert "2:00:00 to 2:05:00" in page
