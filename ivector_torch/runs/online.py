"""Kaldi's online i-vectors: what a stream holds at regular times, for each recording of a dataset."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ivector_torch.core.errors import UnusableAudio
from ivector_torch.core.parallel import map_blocks
from ivector_torch.io.sources import Utterance
from ivector_torch.runs.dataset import Dataset, by_recording, located
from ivector_torch.systems.analysis import NO_SPEECH
from ivector_torch.systems.recordings import LongRecording, Recording
from ivector_torch.systems.stream import Stream
from ivector_torch.systems.verifier import Verifier

_HOP_MS, _FRAME_MS = 10, 25  # of the features that Kaldi's acoustic models read, whatever the system's own are
_BLOCK_SECONDS = 60


def online_vectors(
    system: Verifier, dataset: Dataset, period: int, half_life: float | None
) -> Iterator[tuple[Utterance, Tensor]]:
    """Each usable utterance with its matrix, on the CPU, as it is finished. The others join the dataset's problems."""

    def extract(utterance: Utterance) -> Tensor | str:
        try:
            if isinstance(loaded := dataset.decode(utterance), str):
                return loaded
            assert isinstance(loaded, Recording | LongRecording)
            return online_matrix(Stream(system, loaded.rate, half_life), loaded, period)
        except UnusableAudio as problem:
            return str(problem)

    listed, console = dataset.utterances, dataset.run.console
    utterances = [listed[position] for position in by_recording(listed)]
    with console.stage(f"online extraction, {dataset.name}", len(utterances)):
        for utterance, found in zip(utterances, map_blocks(extract, utterances, system.device), strict=True):
            console.advance()
            if isinstance(found, str):
                dataset.problems[utterance.id] = located(utterance, found)
            else:
                yield utterance, found


def online_matrix(stream: Stream, recording: Recording | LongRecording, period: int) -> Tensor:
    """[rows, R]: row i is the vector after (i + 1) × `period` frames, and the last row is that at the end.

    As from ivector-extract-online2, there is a row for every `period` frames that have begun.
    """
    rate, rows, length = recording.rate, [], 0
    blocks = recording.blocks(_BLOCK_SECONDS) if isinstance(recording, LongRecording) else [recording.samples]
    step = period * _HOP_MS * rate  # in thousandths of a sample
    for block in blocks:
        numbers = range(1000 * length // step + 1, 1000 * (length + len(block)) // step + 1)
        rows.append(stream.trace(block, [number * step // 1000 for number in numbers]).float().cpu())
        length += len(block)
    if not stream.speech_seconds:
        raise UnusableAudio(f"{recording.name}: {NO_SPEECH}")
    frames = 1 + (1000 * length - _FRAME_MS * rate) // (_HOP_MS * rate)
    matrix = torch.cat([*rows, stream.vector[None].float().cpu()])
    matrix[(frames - 1) // period] = matrix[-1]
    return matrix[: math.ceil(frames / period)]
