"""Passes over a dataset. What a later pass or run can use again is kept in the cache, shard by shard."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.calibration import UNCHANGED
from ivector_torch.backend.scorer import Items, number_speakers
from ivector_torch.core.errors import InputError
from ivector_torch.core.linalg import seeded_sample
from ivector_torch.core.memory import send
from ivector_torch.frontend import SileroDetector, SpeechDetector
from ivector_torch.frontend.silero import RATE as SILERO_RATE
from ivector_torch.gmm import Statistics
from ivector_torch.io.lists.listings import Embedding, Utterance
from ivector_torch.model.analyzer import Analyzer, Rereadable, no_speech
from ivector_torch.model.combiners import with_genders
from ivector_torch.model.embedders import Embedder, Embeddings, as_tensors, embedder_analyzer, from_tensors, summaries
from ivector_torch.model.extraction import (
    embedder_fingerprint,
    measures_of,
    reads_embeddings,
    routed,
    vector_embedders,
)
from ivector_torch.model.recordings import LongRecording, Recording
from ivector_torch.model.stream import Stream
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.cache import Entry, digest
from ivector_torch.runs.dataset import Dataset, require_mostly_usable
from ivector_torch.runs.dataset import Entry as DatasetEntry
from ivector_torch.runs.shards import Shard, Shards


def require_one_extractor(system: IVectorSystem | None, utterances: Iterable[Utterance]) -> str | None:
    """Of the model and of all vectors that `extract` wrote. Its digest is returned, where any of them names it."""
    examples = {u.source.extractor: u for u in utterances if isinstance(u.source, Embedding) and u.source.extractor}
    expected, owner = system and system.info.get("embeddings_extractor"), "the model's"
    if examples and system and not reads_embeddings(system):
        expected = embedder_fingerprint(system)
    for extractor, utterance in examples.items():
        if not expected:
            expected, owner = extractor, f"that of {utterance.origin}"
        if extractor != expected:
            raise InputError(
                f"{utterance.origin}: these vectors come from another extractor than {owner}. "
                "Extract them again with the same model"
            )
    return str(expected) if expected else None


class EmbeddedCorpus(NamedTuple):
    utterances: list[Utterance]  # of each row: the usable ones, each repeated for its copies
    embeddings: Embeddings
    channels: Tensor  # the number of each row's simulated channel

    def at(self, rows: Tensor) -> "EmbeddedCorpus":
        return EmbeddedCorpus(
            [self.utterances[row] for row in rows.tolist()], self.embeddings[rows], self.channels[rows]
        )

    @property
    def speakers(self) -> Tensor | None:
        labels = [utterance.speaker for utterance in self.utterances]
        return None if None in labels else number_speakers(labels)

    def with_labels(self) -> "EmbeddedCorpus":
        """Where only some utterances have a speaker, only those."""
        rows = [row for row, utterance in enumerate(self.utterances) if utterance.speaker is not None]
        return self if len(rows) in (0, len(self.utterances)) else self.at(torch.tensor(rows))


def sample_frames(dataset: Dataset, analyzer: Analyzer, count: int, seed: int) -> dict[str, Tensor]:
    """By front end: `count` random frames of the dataset or all that it has, the same in every process."""
    per_second = 1.5 * count / max(1.0, sum(entry.seconds for entry in dataset.entries))  # with a margin for pauses

    def draw(shard: Shard) -> list[Items]:
        size = per_second * sum(entry.seconds for entry in shard.entries)
        drawn = [
            [seeded_sample(seed + len(f.values), f.values, int(piece.share * size) + 1) for f in piece.frames.values()]
            for piece in shard.batch.pieces
        ]
        return [torch.cat(column) for column in zip(*drawn, strict=True)]

    samples, problems = Shards(dataset, dataclasses.replace(analyzer, measures_band=False)).collect(
        "features for the UBM", draw
    )
    require_mostly_usable(dataset.name, len(dataset.entries) - len(problems), problems)
    return {f.identity: seeded_sample(seed, rows, count) for f, rows in zip(analyzer.frontends, samples, strict=True)}


class CachedStatistics:
    """Of a dataset, under each extractor's UBM. They are computed once, and then stream from the cache."""

    def __init__(self, dataset: Dataset, extractors: Sequence[Embedder], detector: SpeechDetector | None) -> None:
        self.shards, self._extractors = Shards(dataset, embedder_analyzer(extractors, detector)), extractors

    def compute(self) -> "CachedStatistics":
        dataset, cache = self.shards.dataset, self.shards.run.cache

        def missing(key: str) -> list[Embedder]:
            return [extractor for extractor in self._extractors if not cache.has(_statistics_name(key, extractor))]

        def keep(shard: Shard) -> list[Items]:
            _summaries(self.shards, shard, missing(shard.key), keep=True)
            return []

        _, problems = self.shards.collect("statistics", keep, lambda key: not missing(key))
        require_mostly_usable(dataset.name, len(dataset.entries) - len(problems), problems)
        return self

    def of(self, extractor: Embedder, without: Collection[str] = ()) -> Rereadable[Statistics]:
        """This process's part, without the utterances of some ids."""

        def batches() -> Iterator[Statistics]:
            for shard in self.shards.own(lambda key: self.shards.run.cache.has(_statistics_name(key, extractor))):
                (statistics,) = _summaries(self.shards, shard, [extractor], keep=True)
                unusable = shard.outcome()[1] if without else {}
                usable = [entry for entry in shard.entries if entry.utterance.id not in unusable]
                kept = [entry.utterance.id not in without for entry in usable for _ in range(1 + len(entry.copies))]
                yield statistics if all(kept) else statistics[torch.tensor(kept)]

        return Rereadable(batches)


def embed_dataset(
    dataset: Dataset,
    embedders: Sequence[Embedder],
    detector: SpeechDetector | None,
    stage: str = "extraction",
    speech_check: SpeechDetector | None = None,
) -> EmbeddedCorpus:
    """An item of each embedder for each usable utterance and copy."""
    if dataset.kind == "embeddings":
        return _embedded(dataset.entries, Embeddings.of_vectors(dataset.vectors(), embedders))
    analyzer = dataclasses.replace(embedder_analyzer(embedders, detector), speech_check=speech_check)
    shards, run, identities = Shards(dataset, analyzer), dataset.run, [embedder.identity for embedder in embedders]

    def vectors_name(key: str, index: int) -> str:
        return f"vectors/{digest(key, identities[index])}"

    def is_cached(key: str) -> bool:
        names = ((vectors_name(key, index), _statistics_name(key, view)) for index, view in enumerate(embedders))
        return all(any(map(run.cache.has, either)) for either in names)

    def embed(shard: Shard) -> list[Items]:
        entries = [run.cache.get(vectors_name(shard.key, index)) for index in range(len(embedders))]
        items: list[Any] = [entry and send(entry.tensors["vectors"].clone(), run.device) for entry in entries]
        missing = [index for index, entry in enumerate(entries) if entry is None]
        sums = _summaries(shards, shard, [embedders[index] for index in missing], keep=run.shares_cache)
        for index, summary in zip(missing, sums, strict=True):
            items[index] = embedders[index].finish(summary)
            if isinstance(items[index], Tensor):
                run.cache.put(vectors_name(shard.key, index), Entry({"vectors": items[index]}))
        return [shard.outcome()[0], *items]

    (conditions, *items), problems = shards.collect(stage, embed, is_cached)
    entries, rows = shards.in_corpus_order(problems)
    return _embedded(entries, Embeddings(items, conditions, conditions[:, :0])[rows])


def _embedded(entries: Sequence[DatasetEntry], embeddings: Embeddings) -> EmbeddedCorpus:
    utterances = [entry.utterance for entry in entries for _ in range(1 + len(entry.copies))]
    channels = [number for entry in entries for number in (UNCHANGED, *(copy.channel for copy in entry.copies))]
    return EmbeddedCorpus(utterances, embeddings, torch.tensor(channels, dtype=torch.long))


def embed_for(
    systems: Sequence[IVectorSystem],
    dataset: Dataset,
    speech_check: SpeechDetector | None = None,
    checks: Sequence[Embedder] = (),
) -> list[EmbeddedCorpus]:
    """What each system makes of the dataset, from one pass. The systems share their speech detector.

    For audio, each of the `checks` adds an item.
    """
    if dataset.kind == "embeddings":
        require_one_extractor(systems[-1], dataset.utterances)
        corpora = [embed_dataset(dataset, system.embedders, None) for system in systems]
    else:
        wanted = [[*measures_of(system), *checks] for system in systems]
        distinct = {measure.identity: measure for measures in wanted for measure in measures}
        dataset.warn_if_narrow(systems[-1])
        joint = embed_dataset(dataset, list(distinct.values()), systems[0].detector, speech_check=speech_check)
        items, corpora = dict(zip(distinct, joint.embeddings.items, strict=True)), []
        for system, measures in zip(systems, wanted, strict=True):
            measured = dataclasses.replace(joint.embeddings, items=[items[measure.identity] for measure in measures])
            corpora.append(joint._replace(embeddings=routed(system, measured)))
    if not systems[0].gender_dependent:
        return corpora
    genders = [utterance.gender for utterance in corpora[0].utterances]
    return [corpus._replace(embeddings=with_genders(corpus.embeddings, genders)) for corpus in corpora]


def vectors_of(system: IVectorSystem, dataset: Dataset) -> tuple[list[Utterance], Tensor]:
    """The usable utterances, and what `system.embed` gives for them."""
    dataset.warn_if_narrow(system)
    corpus = embed_dataset(dataset, vector_embedders(system), system.detector)
    return corpus.utterances, torch.cat(corpus.embeddings.items, 1)


def check_audio(dataset: Dataset, thorough: bool = False) -> None:
    """Decode everything once, to find bad recordings early. If `thorough`, those without speech are found too."""
    if thorough and dataset.kind == "audio":
        listener = Analyzer([], SileroDetector(), lambda: SILERO_RATE, torch.empty(0), measures_band=False)
        Shards(dataset, listener).collect("listening", lambda shard: [])
    elif dataset.kind != "embeddings":
        list(dataset.map_recordings(f"checking {dataset.name}", lambda recording: None, torch.device("cpu")))


def _summaries(shards: Shards, shard: Shard, embedders: Sequence[Embedder], keep: bool) -> list[Any]:
    """From the cache, or else from the audio. With `keep`, new statistics are fit for training and are cached."""
    cache, sums = shards.run.cache, {}
    names = [_statistics_name(shard.key, embedder) for embedder in embedders]
    for name in set(names):
        if entry := cache.get(name):
            tensors = {key: send(tensor, shards.run.device) for key, tensor in entry.tensors.items()}
            cache.hold(name, Entry(tensors))
            sums[name] = from_tensors(tensors)
    if missing := {name: embedder for name, embedder in zip(names, embedders, strict=True) if name not in sums}:
        for name, summary in zip(missing, summaries(shard.batch, list(missing.values()), keep), strict=True):
            sums[name] = summary
            if keep and isinstance(summary, Statistics):
                cache.put(name, Entry(as_tensors(summary)))
    return [sums[name] for name in names]


def _statistics_name(shard_key: str, embedder: Embedder) -> str:
    return f"statistics/{digest(shard_key, embedder.summary_identity)}"


_HOP_MS, _FRAME_MS = 10, 25  # of the features that Kaldi's acoustic models read, whatever the system's own are
_BLOCK_SECONDS = 60


def online_vectors(
    system: IVectorSystem, dataset: Dataset, period: int, half_life: float | None
) -> Iterator[tuple[Utterance, Tensor]]:
    """Each usable utterance with its matrix, on the CPU, as it is finished."""
    Stream(system, half_life=half_life)  # what it refuses is no fault of one recording
    return dataset.map_recordings(
        f"online extraction, {dataset.name}",
        lambda recording: online_matrix(Stream(system, recording.rate, half_life), recording, period),
    )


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
        raise no_speech(recording.name)
    frames = 1 + (1000 * length - _FRAME_MS * rate) // (_HOP_MS * rate)
    matrix = torch.cat([*rows, stream.vector[None].float().cpu()])
    matrix[(frames - 1) // period] = matrix[-1]
    return matrix[: math.ceil(frames / period)]
