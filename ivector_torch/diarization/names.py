"""Giving the voices of a recording the names of enrolled speakers."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ivector_torch.core.errors import UnusableAudio
from ivector_torch.core.turns import Turn
from ivector_torch.systems.embeddings import Embeddings
from ivector_torch.systems.recordings import LongRecording, Recording
from ivector_torch.systems.speakers import Speakers

_SAMPLE_SECONDS, _TURN_SECONDS = 30.0, 10.0  # A voice is judged on so much of its speech, and of any one turn.
# A recording has several voices that could each be mistaken, so a name needs more than even odds.
_LEAST_PROBABILITY = 0.9


def with_names(turns: Sequence[Turn], recording: Recording | LongRecording, speakers: Speakers) -> list[Turn]:
    """Each name goes to one voice at most. The other voices become unknown1, unknown2 and so on.

    A voice is embedded anew from its own audio, so that it is normalised as the enrolments were.
    """
    embedded = {}
    for voice, samples in _samples_of_voices(turns, recording).items():
        with suppress(UnusableAudio):  # A voice with too little speech stays unknown.
            embedded[voice] = speakers.system.embeddings([samples], recording.rate)
    answers = speakers.identify_each(Embeddings.concatenate(list(embedded.values())), top=1) if embedded else []
    best = {voice: answer.ranking[0] for voice, answer in zip(embedded, answers, strict=True)}
    names: dict[str, str] = {}
    for voice in sorted(best, key=lambda voice: -best[voice].score):
        if (best[voice].probability or 0) >= _LEAST_PROBABILITY and best[voice].name not in names.values():
            names[voice] = best[voice].name
    enrolled = set(speakers.names)
    strangers = (name for number in itertools.count(1) if (name := f"unknown{number}") not in enrolled)
    for turn in turns:
        names[turn.speaker] = names.get(turn.speaker) or next(strangers)
    return [turn._replace(speaker=names[turn.speaker]) for turn in turns]


def _samples_of_voices(turns: Sequence[Turn], recording: Recording | LongRecording) -> dict[str, Tensor]:
    """From the middle of each voice's longest turns, which are the least likely to hold another voice."""
    taken: dict[str, float] = defaultdict(float)
    excerpts = []
    for start, end, voice in sorted(turns, key=lambda turn: turn.start - turn.end):
        if taken[voice] < _SAMPLE_SECONDS:
            taken[voice] += (seconds := min(end - start, _TURN_SECONDS))
            excerpts.append(Turn((start + end - seconds) / 2, (start + end + seconds) / 2, voice))
    parts, offset = defaultdict(list), 0
    for piece in recording.pieces() if isinstance(recording, LongRecording) else [recording]:
        for start, end, voice in sorted(excerpts):
            first, last = (max(0, round(seconds * recording.rate) - offset) for seconds in (start, end))
            parts[voice].append(piece.samples[first:last].clone())  # A view would keep the whole piece alive.
        offset += len(piece.samples)
    return {voice: torch.cat(own) for voice, own in parts.items()}
