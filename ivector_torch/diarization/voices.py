"""The whole system's embedding of each voice that diarization found.

A voice is embedded anew from its own audio, so that it is normalised as any recording of one speaker is, and its
scores are calibrated.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ivector_torch.core.turns import Turn
from ivector_torch.systems.analysis import in_batches
from ivector_torch.systems.embeddings import Embeddings
from ivector_torch.systems.recordings import LongRecording, Recording, load
from ivector_torch.systems.verifier import Verifier

_TURN_SECONDS = 10.0  # At most so much is taken of one turn.


def embed_voices(
    system: Verifier, recording: Recording | LongRecording, turns: Sequence[Turn], seconds: float
) -> tuple[list[str], Embeddings]:
    """From about `seconds` of each voice. Returns the voices that have enough speech, and a row for each of them."""
    analyzer, voices, embedded = dataclasses.replace(system.analyzer, guard=system.guard), [], []
    samples = [Recording(voice, own, recording.rate) for voice, own in _samples(recording, turns, seconds).items()]
    for group in in_batches(samples, lambda one: one.seconds):
        batch = analyzer(list(map(load, group)))
        voices += [one.name for position, one in enumerate(group) if position not in batch.problems]
        embedded.append(system.embedded(batch))
    return voices, Embeddings.concatenate(embedded)


def _samples(recording: Recording | LongRecording, turns: Sequence[Turn], seconds: float) -> dict[str, Tensor]:
    """From the middle of each voice's longest turns, which are the least likely to hold another voice."""
    taken: dict[str, float] = defaultdict(float)
    excerpts = []
    for start, end, voice in sorted(turns, key=lambda turn: turn.start - turn.end):
        if taken[voice] < seconds:
            taken[voice] += (length := min(end - start, _TURN_SECONDS))
            excerpts.append(Turn((start + end - length) / 2, (start + end + length) / 2, voice))
    parts, offset = defaultdict(list), 0
    for piece in recording.pieces() if isinstance(recording, LongRecording) else [recording]:
        for start, end, voice in sorted(excerpts):
            first, last = (max(0, round(time * recording.rate) - offset) for time in (start, end))
            parts[voice].append(piece.samples[first:last].clone())  # A view would keep the whole piece alive.
        offset += len(piece.samples)
    return {voice: torch.cat(own) for voice, own in parts.items()}
