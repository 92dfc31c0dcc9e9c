"""Giving the voices of a recording the names of enrolled speakers."""

import itertools
from collections.abc import Sequence

from ivector_torch.core.turns import Turn
from ivector_torch.diarization.voices import embed_voices
from ivector_torch.systems.recordings import LongRecording, Recording
from ivector_torch.systems.speakers import Speakers

_SAMPLE_SECONDS = 30.0  # A voice is judged on so much of its speech.
# A recording has several voices that could each be mistaken, so a name needs more than even odds.
_LEAST_PROBABILITY = 0.9


def with_names(turns: Sequence[Turn], recording: Recording | LongRecording, speakers: Speakers) -> list[Turn]:
    """Each name goes to one voice at most. The other voices become unknown1, unknown2 and so on."""
    voices, embeddings = embed_voices(speakers.system, recording, turns, _SAMPLE_SECONDS)
    best = {voice: one.ranking[0] for voice, one in zip(voices, speakers.identify_each(embeddings, top=1), strict=True)}
    names: dict[str, str] = {}
    for voice in sorted(best, key=lambda voice: -best[voice].score):
        if (best[voice].probability or 0) >= _LEAST_PROBABILITY and best[voice].name not in names.values():
            names[voice] = best[voice].name
    enrolled = set(speakers.names)
    strangers = (name for number in itertools.count(1) if (name := f"unknown{number}") not in enrolled)
    for turn in turns:
        names[turn.speaker] = names.get(turn.speaker) or next(strangers)
    return [turn._replace(speaker=names[turn.speaker]) for turn in turns]
