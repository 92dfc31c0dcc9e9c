"""Passes over a dataset, shard by shard. What a later pass or run can use again is kept in the cache.

Shards are divided among the processes, and decoded only when something needs them.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.calibration import UNCHANGED
from ivector_torch.backend.scorer import Items, concatenate, number_speakers
from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.core.linalg import seeded_permutation, seeded_sample
from ivector_torch.core.memory import budget_bytes, send, spans
from ivector_torch.core.parallel import map_blocks, read_ahead, worker_count
from ivector_torch.core.precision import precision, scoring_precision
from ivector_torch.frontend import SileroDetector, SpeechDetector
from ivector_torch.frontend.detector import SILERO_RATE
from ivector_torch.gmm import Statistics
from ivector_torch.io.audio.clips import Clip
from ivector_torch.io.lists.corpus import Embedding, Utterance
from ivector_torch.model import extraction
from ivector_torch.model.analyzer import BATCH_SECONDS, Analyzer, Batch, Rereadable, Spoken, in_batches
from ivector_torch.model.embedders import Embedder, Embeddings, as_tensors, embedder_analyzer, from_tensors, summaries
from ivector_torch.model.recordings import PIECE_SECONDS, Loaded
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import with_genders
from ivector_torch.runs.dataset import Dataset, Entry, by_recording, located, require_mostly_usable
from ivector_torch.runs.run import Entry as CacheEntry
from ivector_torch.runs.run import Run, digest
from ivector_torch.tv import SubspaceOptions

_DECODED_AHEAD_SECONDS = 600
_BYTES_PER_SECOND = 500_000  # of audio in a shard, with its features and statistics
_ROUND_ROWS = 2500  # utterances and copies: the sample that trains a T of rank 10
_SHARDS_IN_A_ROW = 4  # for one process, since neighbours may share a long recording that is slow to decode
_CAUSES = {kind.__name__: kind for kind in UnusableAudio.__subclasses__()}  # by the names that the cache holds
_MOST_SHARED_ROWS = 100_000  # of a dataset that is only embedded, whose statistics a shared cache keeps for other runs


class Shard:
    def __init__(self, shards: "Shards", key: str, entries: list[Entry], loaded: list[Loaded] | None = None) -> None:
        self.key, self.utterances = key, [entry.utterance for entry in entries]
        self.entries, self._shards, self._loaded = entries, shards, loaded
        # Not functools.cached_property: in Python 3.11 its one lock would let only one shard compute at a time.
        self._batch: Batch | None = None

    @property
    def batch(self) -> Batch:
        if self._batch is None:
            loaded, self._loaded = self._loaded or list(map(self._shards.dataset.decode, self.utterances)), None
            has_copies = any(entry.copies for entry in self.entries)
            self._batch = batch = self._shards.analyzer(loaded, self._copies if has_copies else None)
            causes = [(row, type(cause).__name__, str(cause)) for row, cause in batch.problems.items()]
            self._shards.run.cache.put(f"shards/{self.key}", CacheEntry({"conditions": batch.conditions}, causes))
        return self._batch

    def _copies(self, originals: dict[int, Spoken]) -> dict[int, list[Spoken]]:
        augmentation, planned = self._shards.dataset.augmentation, {row: self.entries[row].copies for row in originals}
        assert augmentation
        made = iter(augmentation.make([(copy, *originals[row]) for row, copies in planned.items() for copy in copies]))
        return {row: list(islice(made, len(copies))) for row, copies in planned.items()}

    def outcome(self) -> tuple[Tensor, dict[str, UnusableAudio]]:
        """The usable utterances' conditions, and the others' problems by id. The cache may spare the audio."""
        run = self._shards.run
        if self._batch is None and (notes := run.cache.get(f"shards/{self.key}")):
            conditions = send(notes.tensors["conditions"].clone(), run.device)
            problems = {row: _CAUSES.get(kind, UnusableAudio)(text) for row, kind, text in notes.notes}
        else:
            conditions, problems = self.batch.conditions, self.batch.problems
        unusable = [(self.utterances[row], cause) for row, cause in problems.items()]
        return conditions, {utterance.id: located(utterance, cause) for utterance, cause in unusable}


class Shards:
    """They depend on the corpus alone, not on the number of processes.

    With `rows`, they are only the first that hold so many utterances and copies: a random sample of a training corpus.
    """

    def __init__(self, dataset: Dataset, analyzer: Analyzer, rows: float = math.inf) -> None:
        analyzer = dataclasses.replace(analyzer, measures_band=analyzer.measures_band and dataset.measures_bands)
        self.dataset, self.analyzer, self.run = dataset, analyzer, dataset.run
        self._order = _in_rounds(dataset) if dataset.for_training else by_recording(dataset.utterances)
        how, plan = (analyzer.identity, dataset.channel_key), []
        for group in in_batches((dataset.entries[row] for row in self._order), lambda entry: entry.seconds):
            plan.append((digest(how, [entry.key for entry in group]), group))
            if (rows := rows - row_count(group)) <= 0:
                break
        self.utterance_count = sum(len(group) for _, group in plan)
        self._keys, world = [key for key, _ in plan], self.run.world
        self.key = digest(self._keys)
        # The processes take turns, or the first would get all of T's sample, which is cached, and wait for the others.
        turns = [plan[turn] for turn in spans(len(plan), _SHARDS_IN_A_ROW * world.size)]
        self.plan = [turn[index] for turn in turns for index in world.share(len(turn))]
        self._longest = min(PIECE_SECONDS, max((entry.header.seconds for entry in dataset.entries), default=0))

    def in_turn(self, is_cached: Callable[[str], bool]) -> Iterator[Shard]:
        """This process's shards. Their audio is decoded ahead on other threads, unless `is_cached` spares it."""
        needed = {
            key: group for key, group in self.plan if not (self.run.cache.has(f"shards/{key}") and is_cached(key))
        }
        # A GPU finishes a shard at once, so the decoders must be whole shards ahead to stay busy.
        depth = 1 if self.run.device.type == "cpu" else 4
        ahead = max(1, min(128 * depth, int(_DECODED_AHEAD_SECONDS * depth / max(self._longest, 1))))
        utterances = (entry.utterance for group in needed.values() for entry in group)
        decoded = read_ahead(self.dataset.decode, utterances, ahead)
        for key, group in self.plan:
            yield Shard(self, key, group, list(islice(decoded, len(group))) if key in needed else None)

    def collect(
        self,
        stage: str,
        function: Callable[[Shard], Sequence[Items]],
        is_cached: Callable[[str], bool] = lambda key: False,
    ) -> tuple[list[Any], dict[str, UnusableAudio]]:
        """One pass: what `function` makes of each shard, joined over all shards and processes, and the problems."""
        world, device, console = self.run.world, self.run.device, self.run.console
        if self.dataset.for_training:
            self.run.record_precision()
        results: dict[str, Sequence[Items]] = {}
        problems: dict[str, UnusableAudio] = {}

        def process(shard: Shard) -> tuple[Sequence[Items], dict[str, UnusableAudio]]:
            return function(shard), shard.outcome()[1]

        # Given enough shards and memory, each core takes whole shards, from decoding to writing.
        workers = worker_count(device)
        fits = workers * _BYTES_PER_SECOND * (BATCH_SECONDS + self._longest) < budget_bytes(device) / 2
        with console.stage(f"{stage}, {self.dataset.name}", sum(len(group) for _, group in self.plan)):
            if fits and 1 < workers <= len(self.plan):
                done = map_blocks(lambda planned: process(Shard(self, *planned)), self.plan, device)
            else:
                done = map(process, self.in_turn(is_cached))
            for (key, group), (result, causes) in zip(self.plan, done, strict=True):
                results[key] = result
                problems |= causes
                console.advance(len(group))
            if world.size > 1:
                parts = world.gather({key: [items.to("cpu") for items in result] for key, result in results.items()})
                results = {key: [items.to(device) for items in part[key]] for part in parts for key in part}
        problems = {name: cause for part in world.gather(problems) for name, cause in part.items()}
        self.dataset.problems.update(problems)
        return [concatenate(column) for column in zip(*(results[key] for key in self._keys), strict=True)], problems

    def in_corpus_order(self, problems: dict[str, UnusableAudio]) -> tuple[list[Entry], Tensor | slice]:
        """The usable entries as the corpus lists them, and the rows of them and their copies in what `collect` gave."""
        entries = self.dataset.entries
        usable = [position for position in self._order if entries[position].utterance.id not in problems]
        ordered = sorted(usable)
        owners = torch.tensor([position for position in usable for _ in range(1 + len(entries[position].copies))])
        rows = slice(None) if ordered == usable else owners.argsort(stable=True)
        return [entries[position] for position in ordered], rows


def row_count(entries: Sequence[Entry]) -> int:
    """Of utterances and their copies."""
    return sum(1 + len(entry.copies) for entry in entries)


def _in_rounds(dataset: Dataset) -> list[int]:
    """Positions, in rounds that are each a random sample of the recordings. A recording's segments stay together."""
    sources, rounds = [utterance.source for utterance in dataset.utterances], row_count(dataset.entries) // _ROUND_ROWS
    draws = iter((seeded_permutation(0, len(sources)) % max(1, rounds)).tolist())
    round_of = defaultdict[object, int](draws.__next__)
    return sorted(
        by_recording(dataset.utterances),
        key=lambda position: round_of[source.path if isinstance(source := sources[position], Clip) else position],
    )


def require_one_extractor(system: IVectorSystem | None, utterances: Iterable[Utterance]) -> str | None:
    """Of the model and of all vectors that `extract` wrote. Its digest is returned, where any of them names it."""
    examples = {u.source.extractor: u for u in utterances if isinstance(u.source, Embedding) and u.source.extractor}
    expected, owner = system and system.info.get("embeddings_extractor"), "the model's"
    if examples and system and not extraction.reads_embeddings(system):
        expected = extraction.embedder_fingerprint(system)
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

    shards = Shards(dataset, dataclasses.replace(analyzer, measures_band=False))
    samples, problems = shards.collect("features for the UBM", draw)
    require_mostly_usable(dataset.name, len(dataset.entries) - len(problems), problems)
    return {f.identity: seeded_sample(seed, rows, count) for f, rows in zip(analyzer.frontends, samples, strict=True)}


class _Summaries:
    """What embedders make of each shard, from the cache or else from the audio.

    For training, first-order statistics are rounded to 16 bits. So are fresh ones, since a resumed run reads those.
    """

    def __init__(self, run: Run, for_training: bool) -> None:
        self.run, self.is_compact = run, for_training and run.precision != "exact"
        self.precision = run.precision if for_training else scoring_precision(run.device)

    def name(self, kind: str, shard_key: str, identity: str) -> str:
        return f"{kind}/{digest(shard_key, identity, self.precision, self.is_compact)}"

    def has(self, shard_key: str, embedder: Embedder) -> bool:
        return self.run.cache.has(self.name("statistics", shard_key, embedder.summary_identity))

    def row_bytes(self, shapes: Iterable[Sequence[int]]) -> int:
        """Of one utterance's statistics under UBMs of these shapes [C, D]."""
        return sum(components * (4 + dimension * (2 if self.is_compact else 4)) for components, dimension in shapes)

    def of(self, shard: Shard, embedders: Sequence[Embedder], keep: bool) -> list[Any]:
        """With `keep`, new statistics are fit for training and are cached."""
        cache, sums = self.run.cache, dict[str, Any]()
        names = [self.name("statistics", shard.key, embedder.summary_identity) for embedder in embedders]
        for name in set(names):
            if entry := cache.get(name):
                tensors = {key: send(tensor, self.run.device) for key, tensor in entry.tensors.items()}
                cache.hold(name, CacheEntry(tensors))
                sums[name] = from_tensors(tensors)
        if missing := {name: embedder for name, embedder in zip(names, embedders, strict=True) if name not in sums}:
            with precision(self.precision):
                sums |= zip(missing, summaries(shard.batch, list(missing.values()), keep), strict=True)
        for name in (name for name in missing if isinstance(sums[name], Statistics)):
            if self.is_compact:
                sums[name] = dataclasses.replace(sums[name], first=sums[name].first.bfloat16())
            if keep:
                cache.put(name, CacheEntry(as_tensors(sums[name])))
        return [sums[name] for name in names]


def require_cache_room(dataset: Dataset, shapes: Sequence[tuple[int, int]], options: SubspaceOptions) -> None:
    """Refuse, before the UBMs [C, D] are trained, a cache that cannot fit. What is in it may be this run's own."""
    cache, rows, rank = dataset.run.cache, row_count(dataset.entries), options.rank or 1
    sampled = min(rows, options.utterances_per_dimension * rank)
    needed = sampled * _Summaries(dataset.run, True).row_bytes(shapes) + 4 * rows * rank * len(shapes)
    needed -= cache.size_of("statistics") + cache.size_of("vectors")
    cache.require_room(needed, f"the statistics and vectors of {dataset.name}")


class CachedStatistics:
    """What T is trained on: of a sample of a dataset, under each extractor's UBM. They stream from the cache."""

    def __init__(
        self,
        dataset: Dataset,
        extractors: Sequence[Embedder],
        detector: SpeechDetector | None,
        options: SubspaceOptions | None = None,
    ) -> None:
        """The sample's size follows the rank of the extractors, or that of the `options` if they have none yet."""
        options = options or SubspaceOptions()
        rank = max(extractor.dimension for extractor in extractors) or options.rank or math.inf
        self.shards = Shards(dataset, embedder_analyzer(extractors, detector), options.utterances_per_dimension * rank)
        self._extractors, self._summaries = extractors, _Summaries(dataset.run, for_training=True)

    def compute(self) -> "CachedStatistics":
        dataset, run = self.shards.dataset, self.shards.run

        def missing(key: str) -> list[Any]:
            return [extractor for extractor in self._extractors if not self._summaries.has(key, extractor)]

        def keep(shard: Shard) -> list[Items]:
            self._summaries.of(shard, missing(shard.key), keep=True)
            return []

        needed = sum(
            row_count(entries) * self._summaries.row_bytes(view.ubm.means.shape for view in missing(key))
            for key, entries in self.shards.plan
        )
        run.cache.require_room(sum(run.world.gather(needed)), f"the statistics of {dataset.name}")
        _, problems = self.shards.collect("statistics", keep, lambda key: not missing(key))
        require_mostly_usable(dataset.name, self.shards.utterance_count - len(problems), problems)
        return self

    def of(self, extractor: Embedder, without: Collection[str] = ()) -> Rereadable[Statistics]:
        """This process's part, without the utterances of some ids."""

        def batches() -> Iterator[Statistics]:
            for shard in self.shards.in_turn(lambda key: self._summaries.has(key, extractor)):
                (statistics,) = self._summaries.of(shard, [extractor], keep=True)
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
    # The compared systems store the statistics of their training audio, so those are not rounded.
    summarizer = _Summaries(run, dataset.for_training and all(embedder.dimension for embedder in embedders))
    keep = run.shares_cache and row_count(dataset.entries) <= _MOST_SHARED_ROWS

    def vectors_name(key: str, index: int) -> str:
        return summarizer.name("vectors", key, identities[index])

    def is_cached(key: str) -> bool:
        return all(run.cache.has(vectors_name(key, i)) or summarizer.has(key, view) for i, view in enumerate(embedders))

    def embed(shard: Shard) -> list[Items]:
        entries = [run.cache.get(vectors_name(shard.key, index)) for index in range(len(embedders))]
        items: list[Any] = [entry and send(entry.tensors["vectors"].clone(), run.device) for entry in entries]
        missing = [index for index, entry in enumerate(entries) if entry is None]
        sums = summarizer.of(shard, [embedders[index] for index in missing], keep)
        for index, summary in zip(missing, sums, strict=True):
            with precision(summarizer.precision):
                items[index] = embedders[index].finish(summary)
            if isinstance(items[index], Tensor):
                run.cache.put(vectors_name(shard.key, index), CacheEntry({"vectors": items[index]}))
        return [shard.outcome()[0], *items]

    (conditions, *items), problems = shards.collect(stage, embed, is_cached)
    entries, rows = shards.in_corpus_order(problems)
    return _embedded(entries, Embeddings(items, conditions, conditions[:, :0])[rows])


def _embedded(entries: Sequence[Entry], embeddings: Embeddings) -> EmbeddedCorpus:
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
        wanted = [[*extraction.measures_of(system), *checks] for system in systems]
        distinct = {measure.identity: measure for measures in wanted for measure in measures}
        dataset.warn_if_narrow(systems[-1])
        joint = embed_dataset(dataset, list(distinct.values()), systems[0].detector, speech_check=speech_check)
        items, corpora = dict(zip(distinct, joint.embeddings.items, strict=True)), []
        for system, measures in zip(systems, wanted, strict=True):
            measured = dataclasses.replace(joint.embeddings, items=[items[measure.identity] for measure in measures])
            corpora.append(joint._replace(embeddings=extraction.routed(system, measured)))
    if not systems[0].gender_dependent:
        return corpora
    genders = [utterance.gender for utterance in corpora[0].utterances]
    return [corpus._replace(embeddings=with_genders(corpus.embeddings, genders)) for corpus in corpora]


def vectors_of(system: IVectorSystem, dataset: Dataset) -> tuple[list[Utterance], Tensor]:
    """The usable utterances, and what `system.embed` gives for them."""
    dataset.warn_if_narrow(system)
    corpus = embed_dataset(dataset, extraction.vector_embedders(system), system.detector)
    return corpus.utterances, torch.cat(corpus.embeddings.items, 1)


def check_audio(dataset: Dataset, thorough: bool = False) -> None:
    """Decode everything once, to find bad recordings early. If `thorough`, those without speech are found too."""
    if thorough and dataset.kind == "audio":
        listener = Analyzer([], SileroDetector(), lambda: SILERO_RATE, torch.empty(0), measures_band=False)
        Shards(dataset, listener).collect("listening", lambda shard: [])
    elif dataset.kind != "embeddings":
        list(dataset.map_recordings(f"checking {dataset.name}", lambda recording: None, torch.device("cpu")))
