"""From a caller's recordings, or vectors, to the embeddings that a system scores."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ivector_torch.backend import Scorer
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import sum_by
from ivector_torch.core.memory import send_all
from ivector_torch.core.model import joint_fingerprint
from ivector_torch.frontend import SileroDetector, SpeechDetector
from ivector_torch.model.analyzer import Analyzer, Batch
from ivector_torch.model.embedders import Embedder, Embeddings, SupervectorEmbedder, embedder_analyzer, summaries
from ivector_torch.model.recordings import Audio, Recordings, as_list

if TYPE_CHECKING:
    from ivector_torch.model.system import IVectorSystem


def measures_of(system: "IVectorSystem") -> list[Embedder]:
    """The embedders, and then what the combiner needs measured."""
    return system.embedders + system.combiner.measures(system.embedders)


def analyzer_of(system: "IVectorSystem", **changes: Any) -> Analyzer:
    analyzer, band = embedder_analyzer(system.embedders, system.detector), system.least_known_band
    return dataclasses.replace(analyzer, knows_narrow_band=band is not None and band < 4000, **changes)


def speech_check_of(system: "IVectorSystem") -> SpeechDetector | None:
    """What refuses sound without speech in questions about single recordings, unless the detector does."""
    return None if isinstance(system.detector, SileroDetector) else SileroDetector().to(system.device)


def reads_embeddings(system: "IVectorSystem") -> bool:
    return not system.embedders[0].reads_audio


def embedder_fingerprint(system: "IVectorSystem") -> str:
    """Systems that share it give the same embeddings. Files of enrolled speakers hold it, so it cannot change."""
    embedders = system.embedders
    return joint_fingerprint(["embeddings"] if reads_embeddings(system) else (part.fingerprint() for part in embedders))


def vector_embedders(system: "IVectorSystem") -> list[Embedder]:
    """Those that give the vectors of `embed`."""
    views: list[tuple[Any, Scorer]] = [(view.embedder, view.scorer) for view in system.subsystems]
    return [part if part.dimension else SupervectorEmbedder(part.frontend, part.ubm, scorer) for part, scorer in views]


def embed_batches(batches: Iterable[Batch], embedders: Sequence[Embedder], with_zeros: bool = False) -> Embeddings:
    """An item of each embedder for each usable recording. `with_zeros` gives the others vectors of zeros."""
    parts = []
    for batch in batches:
        conditions, sums = batch.conditions, summaries(batch, embedders)
        items: list[Any] = [embedder.finish(summary) for embedder, summary in zip(embedders, sums, strict=True)]
        if with_zeros and batch.problems:
            count = len(conditions) + len(batch.problems)
            rows = torch.tensor([row for row in range(count) if row not in batch.problems], dtype=torch.long)
            conditions, *items = (sum_by(values, rows, count) for values in (conditions, *items))
        parts.append(Embeddings(items, conditions, conditions[:, :0]))
    return Embeddings.concatenate(parts)


def routed(system: "IVectorSystem", measured: Embeddings) -> Embeddings:
    """From an item for each of the system's measures. Any further items stay, after those of the views."""
    items, views, measures = measured.items, len(system.subsystems), len(measures_of(system))
    routing = torch.cat([measured.routing, *items[views:measures]], 1)
    return Embeddings([*items[:views], *items[measures:]], measured.conditions, routing)


def joined_vectors(system: "IVectorSystem", embeddings: Embeddings) -> Tensor:
    """The views' vectors side by side."""
    views = zip(system.subsystems, embeddings.items, strict=True)
    return torch.cat([view.scorer.embed(items) for view, items in views], 1)


def embed_recordings(
    system: "IVectorSystem",
    recordings: Sequence[Audio],
    sample_rate: int | None,
    channel: int | None,
    checks: Sequence[Embedder] = (),
) -> Embeddings:
    """Of audio, vectors or both. Each of the `checks` adds an item [N, 1], which is zero for a vector."""
    are_vectors = [is_vectors(system, entry) for entry in recordings]
    audio = [entry for entry, is_vector in zip(recordings, are_vectors, strict=True) if not is_vector]
    parts = []
    if audio or not recordings:
        analyzer = analyzer_of(system, speech_check=speech_check_of(system))
        batches = map(Batch.require_usable, analyzer.batches(audio, sample_rate, channel))
        parts.append(routed(system, embed_batches(batches, [*measures_of(system), *checks])))
    if any(are_vectors):
        rows = send_all([torch.as_tensor(row).flatten() for row in compress(recordings, are_vectors)], system.device)
        if len({len(row) for row in rows}) > 1:
            raise InputError("the model reads vectors of one size")
        given = Embeddings.of_vectors(torch.stack(rows), system.embedders)
        unchecked = [given.conditions.new_zeros(len(given), 1)] * len(checks)
        unknown = given.conditions.new_full((len(given), parts[0].routing.shape[1] if parts else 0), math.nan)
        parts.append(Embeddings([*given.items, *unchecked], given.conditions, unknown))
    if len(parts) == 1:
        return parts[0]
    return Embeddings.concatenate(parts)[torch.tensor(are_vectors).argsort(stable=True).argsort()]


def is_vectors(system: "IVectorSystem", audio: object) -> bool:
    """Whatever the sample rate, which the other side may need. A waveform of a vector's size is too short to judge."""
    if not isinstance(audio, Tensor | np.ndarray) or not audio.ndim:
        return False
    return reads_embeddings(system) or audio.shape[-1] == sum(embedder.dimension for embedder in system.embedders) > 0


def as_recordings(system: "IVectorSystem", audio: Recordings, rows_are_channels: bool) -> list[Any]:
    """A matrix of vectors is a list of its rows."""
    if is_vectors(system, audio):
        return list(torch.atleast_2d(torch.as_tensor(audio)))
    return as_list(audio, rows_are_channels)
