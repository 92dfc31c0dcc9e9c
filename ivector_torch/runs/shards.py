"""A dataset cut into shards, which are divided among the processes and decoded only when something needs them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ivector_torch.backend.scorer import Items, concatenate
from ivector_torch.core.errors import UnusableAudio
from ivector_torch.core.memory import budget_bytes, send
from ivector_torch.core.parallel import map_blocks, read_ahead, worker_count
from ivector_torch.model.analyzer import BATCH_SECONDS, Analyzer, Batch, Spoken, in_batches
from ivector_torch.model.recordings import PIECE_SECONDS, Loaded
from ivector_torch.runs.cache import Entry as CacheEntry
from ivector_torch.runs.cache import digest
from ivector_torch.runs.dataset import Dataset, Entry, by_recording, located

_DECODED_AHEAD_SECONDS = 600
_BYTES_PER_SECOND = 500_000  # of audio in a shard, with its features and statistics
_CAUSES = {kind.__name__: kind for kind in UnusableAudio.__subclasses__()}  # by the names that the cache holds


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
            self._batch = batch = self._shards.analyzer(
                loaded, self._copies if any(entry.copies for entry in self.entries) else None
            )
            notes = CacheEntry(
                {"conditions": batch.conditions},
                [(row, type(cause).__name__, str(cause)) for row, cause in batch.problems.items()],
            )
            self._shards.run.cache.put(f"shards/{self.key}", notes)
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
        return conditions, {
            self.utterances[row].id: located(self.utterances[row], cause) for row, cause in problems.items()
        }


class Shards:
    """They depend on the corpus alone, not on the number of processes."""

    def __init__(self, dataset: Dataset, analyzer: Analyzer) -> None:
        analyzer = dataclasses.replace(analyzer, measures_band=analyzer.measures_band and dataset.measures_bands)
        self.dataset, self.analyzer, self.run = dataset, analyzer, dataset.run
        self._order = by_recording(dataset.utterances)
        groups = in_batches((dataset.entries[row] for row in self._order), lambda entry: entry.seconds)
        how = analyzer.identity, dataset.channel_key
        plan = [(digest(how, [entry.key for entry in group]), group) for group in groups]
        self.key = digest([key for key, _ in plan])
        self._plan = [plan[index] for index in self.run.world.share(len(plan))]
        self._longest = min(PIECE_SECONDS, max((entry.header.seconds for entry in dataset.entries), default=0))

    def own(self, is_cached: Callable[[str], bool]) -> Iterator[Shard]:
        """This process's shards. Their audio is decoded ahead on other threads, unless `is_cached` spares it."""
        needed = {
            key: group for key, group in self._plan if not (self.run.cache.has(f"shards/{key}") and is_cached(key))
        }
        # A GPU finishes a shard at once, so the decoders must be whole shards ahead to stay busy.
        depth = 1 if self.run.device.type == "cpu" else 4
        ahead = max(1, min(128 * depth, int(_DECODED_AHEAD_SECONDS * depth / max(self._longest, 1))))
        decoded = read_ahead(
            self.dataset.decode, (entry.utterance for group in needed.values() for entry in group), ahead
        )
        for key, group in self._plan:
            yield Shard(self, key, group, list(islice(decoded, len(group))) if key in needed else None)

    def collect(
        self,
        stage: str,
        function: Callable[[Shard], Sequence[Items]],
        is_cached: Callable[[str], bool] = lambda key: False,
    ) -> tuple[list[Any], dict[str, UnusableAudio]]:
        """One pass: what `function` makes of each shard, joined over all shards and processes, and the problems."""
        world, device, console = self.run.world, self.run.device, self.run.console
        results: list[Sequence[Items]] = []
        problems: dict[str, UnusableAudio] = {}

        def process(shard: Shard) -> tuple[Sequence[Items], dict[str, UnusableAudio], int]:
            return function(shard), shard.outcome()[1], len(shard.utterances)

        # Given enough shards and memory, each core takes whole shards, from decoding to writing.
        workers = worker_count(device)
        fits = workers * _BYTES_PER_SECOND * (BATCH_SECONDS + self._longest) < budget_bytes(device) / 2
        with console.stage(f"{stage}, {self.dataset.name}", sum(len(group) for _, group in self._plan)):
            if workers > 1 and fits and len(self._plan) >= 2 * workers:
                done = map_blocks(lambda planned: process(Shard(self, *planned)), self._plan, device)
            else:
                done = map(process, self.own(is_cached))
            for result, causes, count in done:
                results.append(result)
                problems |= causes
                console.advance(count)
            if world.size > 1:
                parts = world.gather([[items.to("cpu") for items in result] for result in results])
                results = [[items.to(device) for items in result] for part in parts for result in part]
        problems = {name: cause for part in world.gather(problems) for name, cause in part.items()}
        self.dataset.problems.update(problems)
        return [concatenate(column) for column in zip(*results, strict=True)], problems

    def in_corpus_order(self, problems: dict[str, UnusableAudio]) -> tuple[list[Entry], Tensor | slice]:
        """The usable entries as the corpus lists them, and the rows of them and their copies in what `collect` gave."""
        entries = self.dataset.entries
        usable = [position for position in self._order if entries[position].utterance.id not in problems]
        ordered = sorted(usable)
        owners = torch.tensor([position for position in usable for _ in range(1 + len(entries[position].copies))])
        return [entries[position] for position in ordered], slice(None) if ordered == usable else owners.argsort(
            stable=True
        )
