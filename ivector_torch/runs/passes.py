"""Passes over a dataset. What a later pass or run can use again is kept in the cache, shard by shard."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.calibration import UNCHANGED
from ivector_torch.backend.scorer import Items, number_speakers
from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.core.linalg import seeded_sample
from ivector_torch.core.memory import send
from ivector_torch.core.parallel import map_blocks, read_ahead
from ivector_torch.frontend import SileroDetector, SpeechDetector
from ivector_torch.frontend.silero import RATE as SILERO_RATE
from ivector_torch.gmm import Statistics
from ivector_torch.io.lists.listings import Embedding, Utterance
from ivector_torch.model.analyzer import NO_SPEECH, Analyzer, Rereadable, in_batches
from ivector_torch.model.combiners import with_genders
from ivector_torch.model.embedders import Embedder, Embeddings, as_tensors, embedder_analyzer, from_tensors, summaries
from ivector_torch.model.extraction import (
    analyzer_of,
    embedder_fingerprint,
    embeddings_from,
    measures_of,
    reads_embeddings,
)
from ivector_torch.model.recordings import LongRecording, Recording
from ivector_torch.model.stream import Stream
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.cache import Entry, digest
from ivector_torch.runs.dataset import Dataset, by_recording, located, require_mostly_usable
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
    per_second = 1.5 * count / max(1.0, sum(one.seconds for one in dataset.entries))  # with a margin for pauses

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
    return {f.identity: seeded_sample(seed, own, count) for f, own in zip(analyzer.frontends, samples, strict=True)}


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
                (found,) = _summaries(self.shards, shard, [extractor], keep=True)
                unusable = shard.outcome()[1] if without else {}
                usable = [entry for entry in shard.entries if entry.utterance.id not in unusable]
                kept = [entry.utterance.id not in without for entry in usable for _ in range(1 + len(entry.copies))]
                yield found if all(kept) else found[torch.tensor(kept)]

        return Rereadable(batches)


def embed_dataset(
    dataset: Dataset,
    embedders: Sequence[Embedder],
    detector: SpeechDetector | None,
    stage: str = "extraction",
    condense: Callable[[int, Any], Items] = lambda index, items: items,
    guard: SpeechDetector | None = None,
) -> EmbeddedCorpus:
    """`condense` may shrink what each embedder gives of a shard, before all shards are joined."""
    if dataset.kind == "embeddings":
        return _embedded(dataset.entries, Embeddings.of_vectors(dataset.vectors(), embedders))
    shards, run = Shards(dataset, dataclasses.replace(embedder_analyzer(embedders, detector), guard=guard)), dataset.run
    identities = [embedder.identity for embedder in embedders]

    def vectors_name(key: str, index: int) -> str:
        return f"vectors/{digest(key, identities[index])}"

    def is_cached(key: str) -> bool:
        names = ((vectors_name(key, index), _statistics_name(key, one)) for index, one in enumerate(embedders))
        return all(any(map(run.cache.has, either)) for either in names)

    def embed(shard: Shard) -> list[Items]:
        entries = [run.cache.get(vectors_name(shard.key, index)) for index in range(len(embedders))]
        found: dict[int, Any] = {
            i: send(entry.tensors["vectors"].clone(), run.device) for i, entry in enumerate(entries) if entry
        }
        missing = [index for index in range(len(embedders)) if index not in found]
        sums = _summaries(shards, shard, [embedders[index] for index in missing], keep=run.shares_cache)
        for index, summary in zip(missing, sums, strict=True):
            found[index] = embedders[index].finish(summary)
            if isinstance(found[index], Tensor):
                run.cache.put(vectors_name(shard.key, index), Entry({"vectors": found[index]}))
        return [shard.outcome()[0], *(condense(index, found[index]) for index in range(len(embedders)))]

    (conditions, *items), problems = shards.collect(stage, embed, is_cached)
    entries, rows = shards.in_corpus_order(problems)
    return _embedded(entries, Embeddings(items, conditions, conditions[:, :0])[rows])


def _embedded(entries: Sequence[DatasetEntry], embeddings: Embeddings) -> EmbeddedCorpus:
    utterances = [entry.utterance for entry in entries for _ in range(1 + len(entry.copies))]
    channels = [number for entry in entries for number in (UNCHANGED, *(copy.channel for copy in entry.copies))]
    return EmbeddedCorpus(utterances, embeddings, torch.tensor(channels, dtype=torch.long))


def embed_for(
    systems: Sequence[IVectorSystem], dataset: Dataset, guard: SpeechDetector | None = None
) -> list[EmbeddedCorpus]:
    """What each system makes of the dataset, from one pass. The systems share their speech detector."""
    if dataset.kind == "embeddings":
        require_one_extractor(systems[-1], dataset.utterances)
        found = [embed_dataset(dataset, system.embedders, None) for system in systems]
    else:
        measures = [measures_of(system) for system in systems]
        distinct = {one.identity: one for own in measures for one in own}
        if dataset.run.world.leads:
            analyzer_of(systems[-1]).warn_if_narrow(dataset.rates)
        joint = embed_dataset(dataset, list(distinct.values()), systems[0].detector, guard=guard)
        items, conditions = dict(zip(distinct, joint.embeddings.items, strict=True)), joint.embeddings.conditions
        found = [
            joint._replace(embeddings=embeddings_from(system, [items[one.identity] for one in own], conditions))
            for system, own in zip(systems, measures, strict=True)
        ]
    if not systems[0].gender_dependent:
        return found
    return [one._replace(embeddings=with_genders(one.embeddings, [u.gender for u in one.utterances])) for one in found]


def vectors_of(system: IVectorSystem, dataset: Dataset) -> tuple[list[Utterance], Tensor]:
    """The usable utterances, and what `system.embed` gives for them."""
    if dataset.run.world.leads:
        analyzer_of(system).warn_if_narrow(dataset.rates)
    scorers = [part.scorer for part in system.subsystems]
    found = embed_dataset(dataset, system.embedders, system.detector, condense=lambda i, items: scorers[i].embed(items))
    return found.utterances, torch.cat(found.embeddings.items, 1)


def check_audio(dataset: Dataset, thorough: bool = False) -> None:
    """Decode everything once, to find bad recordings early.

    If `thorough`, those without speech are found too, and even a fatal fault is only listed.
    """
    world, utterances = dataset.run.world, dataset.utterances if dataset.kind != "embeddings" else []

    order, forgiving = by_recording(utterances), dataclasses.replace(dataset, forgives=dataset.forgives or thorough)
    own = [utterances[order[index]] for index in world.share(len(order))]
    listener = Analyzer([], SileroDetector(), lambda: SILERO_RATE, torch.empty(0), measures_band=False)
    decoded, found = zip(own, read_ahead(forgiving.decode, own, 32), strict=True), dict[str, str]()
    for group in in_batches(decoded, lambda pair: 0 if isinstance(pair[1], str) else pair[1].seconds):
        causes = {row: loaded for row, (_, loaded) in enumerate(group) if isinstance(loaded, str)}
        if thorough and dataset.kind == "audio":
            causes = listener([loaded for _, loaded in group]).problems
        found |= {group[row][0].id: located(group[row][0], cause) for row, cause in causes.items()}
    dataset.problems.update({name: cause for part in world.gather(found) for name, cause in part.items()})


def _summaries(shards: Shards, shard: Shard, embedders: Sequence[Embedder], keep: bool) -> list[Any]:
    """From the cache, or else from the audio. With `keep`, new statistics are fit for training and are cached."""
    cache, found = shards.run.cache, {}
    names = [_statistics_name(shard.key, embedder) for embedder in embedders]
    for name in set(names):
        if entry := cache.get(name):
            tensors = {key: send(tensor, shards.run.device) for key, tensor in entry.tensors.items()}
            cache.hold(name, Entry(tensors))
            found[name] = from_tensors(tensors)
    if missing := {name: embedder for name, embedder in zip(names, embedders, strict=True) if name not in found}:
        for name, summary in zip(missing, summaries(shard.batch, list(missing.values()), keep), strict=True):
            found[name] = summary
            if keep and isinstance(summary, Statistics):
                cache.put(name, Entry(as_tensors(summary)))
    return [found[name] for name in names]


def _statistics_name(shard_key: str, embedder: Embedder) -> str:
    return f"statistics/{digest(shard_key, embedder.summary_identity)}"


_HOP_MS, _FRAME_MS = 10, 25  # of the features that Kaldi's acoustic models read, whatever the system's own are
_BLOCK_SECONDS = 60


def online_vectors(
    system: IVectorSystem, dataset: Dataset, period: int, half_life: float | None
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
