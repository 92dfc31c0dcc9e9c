"""From a caller's recordings, or vectors, to the embeddings that a system scores."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import send_all
from ivector_torch.core.model import joint_fingerprint
from ivector_torch.frontend import SileroDetector, SpeechDetector
from ivector_torch.model.analyzer import Analyzer, Batch
from ivector_torch.model.embedders import Embedder, Embeddings, embedder_analyzer, summaries
from ivector_torch.model.recordings import Recordings, as_list

if TYPE_CHECKING:
    from ivector_torch.model.system import IVectorSystem


def measures_of(system: "IVectorSystem") -> list[Embedder]:
    """The embedders, and then what the combiner needs measured."""
    return system.embedders + system.combiner.measures(system.embedders)


def analyzer_of(system: "IVectorSystem") -> Analyzer:
    knows_narrow_band = (system.least_known_band or math.inf) < 4000
    return dataclasses.replace(
        embedder_analyzer(system.embedders, system.detector), knows_narrow_band=knows_narrow_band
    )


def speech_check_of(system: "IVectorSystem") -> SpeechDetector | None:
    """What refuses sound without speech in questions about single recordings, unless the detector does."""
    return None if isinstance(system.detector, SileroDetector) else SileroDetector().to(system.device)


def reads_embeddings(system: "IVectorSystem") -> bool:
    return not system.embedders[0].reads_audio


def embedder_fingerprint(system: "IVectorSystem") -> str:
    """Systems that share it give the same embeddings. Files of enrolled speakers hold it, so it cannot change."""
    embedders = system.embedders
    return joint_fingerprint(["embeddings"] if reads_embeddings(system) else [one.fingerprint() for one in embedders])


def embed_batch(system: "IVectorSystem", batch: Batch) -> Embeddings:
    """Of the usable recordings in a batch that the system's analyzer made."""
    measures = measures_of(system)
    items = [measure.finish(summary) for measure, summary in zip(measures, summaries(batch, measures), strict=True)]
    return embeddings_from(system, items, batch.conditions)


def embeddings_from(system: "IVectorSystem", items: Sequence[Any], conditions: Tensor) -> Embeddings:
    """From what each of the system's measures gave."""
    count = len(system.subsystems)
    return Embeddings(list(items[:count]), conditions, torch.cat([conditions[:, :0], *items[count:]], 1))


def joined_vectors(system: "IVectorSystem", embeddings: Embeddings) -> Tensor:
    """The views' vectors side by side."""
    views = zip(system.subsystems, embeddings.items, strict=True)
    return torch.cat([view.scorer.embed(items) for view, items in views], 1)


def embed_any(system: "IVectorSystem", audio: Recordings, sample_rate: int | None, channel: int | None) -> Embeddings:
    listed = as_recordings(system, audio, sample_rate, rows_are_channels=True)
    if not (listed and all(is_vectors(system, one, sample_rate) for one in listed)):
        analyzer = dataclasses.replace(analyzer_of(system), guard=speech_check_of(system))
        return Embeddings.concatenate([embed_batch(system, b) for b in analyzer.batches(listed, sample_rate, channel)])
    rows = send_all([torch.as_tensor(one).flatten() for one in listed], system.device)
    if len({len(row) for row in rows}) > 1:
        raise InputError("the model reads vectors of one size")
    return Embeddings.of_vectors(torch.stack(rows), system.embedders)


def is_vectors(system: "IVectorSystem", audio: object, sample_rate: int | None) -> bool:
    if not isinstance(audio, Tensor | np.ndarray) or not audio.ndim:
        return False
    if reads_embeddings(system):
        return True
    # With a sample rate, the other side may be audio. No usable waveform is as short as a vector.
    size = sum(embedder.dimension for embedder in system.embedders)
    return audio.shape[-1] == size and (sample_rate is None or size < sample_rate / 10)


def as_recordings(
    system: "IVectorSystem", audio: Recordings, sample_rate: int | None, rows_are_channels: bool
) -> list[Any]:
    if is_vectors(system, audio, sample_rate):
        return list(torch.atleast_2d(torch.as_tensor(audio)))
    return as_list(audio, rows_are_channels)
