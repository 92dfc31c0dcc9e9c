"""Passes over a corpus: divided among the processes, and cached shard by shard."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ivector_torch.backend.scorer import Items, concatenate
from ivector_torch.errors import InputError, UnusableAudio, first_few
from ivector_torch.frontend import BaseFrontend
from ivector_torch.gmm import Statistics, collect_statistics
from ivector_torch.io.sources import Embedding, Utterance
from ivector_torch.linalg import seeded_sample
from ivector_torch.memory import budget_bytes, send
from ivector_torch.parallel import map_blocks, read_ahead, worker_count
from ivector_torch.pipeline.cache import Entry, digest
from ivector_torch.pipeline.run import Run
from ivector_torch.pipeline.shards import Featurizer, Shard, Simulation
from ivector_torch.pipeline.survey import Survey, located, require_mostly_usable
from ivector_torch.recordings import BATCH_SECONDS, warn_if_narrow
from ivector_torch.subsystem import Extractor

T = TypeVar("T")
_BYTES_PER_SECOND = 500_000  # of audio in a shard, with its features and statistics


@dataclass(frozen=True)
class Stream(Generic[T]):
    """A generator that can be read again."""

    start: Callable[[], Iterator[T]]

    def __iter__(self) -> Iterator[T]:
        return self.start()


class Dataset:
    """`usable` and `problems` are complete after the first pass.

    A run reads most features once, so they are cached only if the cache is shared with other runs.
    """

    def __init__(
        self,
        survey: Survey,
        frontends: Sequence[BaseFrontend],
        run: Run,
        simulation: Simulation | None = None,
    ) -> None:
        self.survey, self.name, self.run = survey, survey.name, run
        self.usable: list[Utterance] = [utterance for utterance, _ in survey.readable]
        self.problems = dict(survey.problems)
        self.frontends = [] if survey.kind == "embeddings" else list({f.options: f for f in frontends}.values())
        self._featurizer = Featurizer(self.frontends, run.cache, run.shares_cache, simulation)
        if run.world.leads and survey.kind == "audio":
            warn_if_narrow(survey.rates, self.frontends[0].sample_rate)
        plan = self._featurizer.plan(survey.readable)
        self.key = digest([key for key, _ in plan])
        self._plan = [plan[index] for index in run.world.share(len(plan))]

    def part(self, survey: Survey) -> "Dataset":
        """Some of the utterances, heard in the same way."""
        return Dataset(survey, self.frontends, self.run, self._featurizer.simulation)

    def require_all_usable(self, remedy: str = "") -> None:
        if self.problems:
            causes = first_few(list(self.problems.values()), "\n", 10)
            raise UnusableAudio(f"{self.name} has unusable audio ({len(self.problems):,} in all):\n{causes}{remedy}")

    def check_audio(self, tolerant: bool = False) -> None:
        """Decode everything once, to find bad recordings early. If `tolerant`, even a fatal fault is only listed."""

        def problem(utterance: Utterance) -> str | None:
            try:
                loaded = self._featurizer.decode(utterance)
            except InputError as error:
                if tolerant:
                    return str(error)
                raise
            return located(utterance, loaded) if isinstance(loaded, str) else None

        if self.survey.kind != "embeddings":
            utterances = [utterance for _, listed in self._plan for utterance, _ in listed]
            found = {
                u.id: cause for u, cause in zip(utterances, read_ahead(problem, utterances, 32), strict=True) if cause
            }
            self.problems |= {name: cause for part in self.run.world.gather(found) for name, cause in part.items()}

    def collect(
        self,
        stage: str,
        function: Callable[[Shard], Sequence[Items]],
        products: Callable[[str], list[str]] = lambda key: [],
    ) -> list[Any]:
        """One pass: what `function` makes of each shard, joined in order over all shards and processes.

        `products` names, for a shard's key, the cache entries that spare `function` the features.
        """
        world, device, console = self.run.world, self.run.device, self.run.console
        results: list[Sequence[Items]] = []
        problems: dict[str, str] = {}

        def process(shard: Shard) -> tuple[Sequence[Items], dict[str, str], int]:
            return function(shard), shard.problems, len(shard.listed)

        # Given enough shards and memory, each core takes whole shards, from decoding to writing.
        workers = worker_count(device)
        longest = max((header.seconds for _, header in self.survey.readable), default=0)
        fits = workers * _BYTES_PER_SECOND * (BATCH_SECONDS + longest) < budget_bytes(device) / 2
        with console.stage(f"{stage}, {self.name}", sum(len(listed) for _, listed in self._plan)):
            if workers > 1 and fits and len(self._plan) >= 2 * workers:
                done = map_blocks(lambda planned: process(self._featurizer.unread(*planned)), self._plan, device)
            else:
                done = map(process, self._featurizer.shards(self._plan, products))
            for result, causes, count in done:
                results.append(result)
                problems |= causes
                console.advance(count)
            if world.size > 1:
                parts = world.gather([[items.to("cpu") for items in result] for result in results])
                results = [[items.to(device) for items in result] for part in parts for result in part]
        self.problems |= {name: cause for part in world.gather(problems) for name, cause in part.items()}
        self.usable = [utterance for utterance in self.usable if utterance.id not in self.problems]
        return [concatenate(column) for column in zip(*results, strict=True)]

    def sample_frames(self, count: int, seed: int) -> dict[Any, Tensor]:
        """For each front end, `count` random frames of the corpus or all that it has, the same in every process."""
        share = 1.5 * count / max(1.0, 100 * self.survey.seconds)

        def draw(shard: Shard) -> list[Items]:
            drawn: list[Items] = []
            for frames in shard.frames.values():
                size = int(share * 100 * sum(seconds[utterance.id] for utterance in shard.listed)) + 1
                drawn.append(send(seeded_sample(seed + len(frames.values), frames.values, size), self.run.device))
            return drawn

        seconds = {utterance.id: header.seconds for utterance, header in self.survey.readable}
        samples = self.collect("features for the UBM", draw)
        require_mostly_usable(self.name, len(self.usable), self.problems)
        return {frontend.options: sample for frontend, sample in zip(self.frontends, samples, strict=True)}

    def statistics(self, extractors: Sequence[Extractor]) -> list[Stream[Statistics]]:
        """Compute and cache the statistics for each extractor's UBM. The streams give this process's part of them."""

        def products(key: str) -> list[str]:
            return [_statistics_name(key, extractor) for extractor in extractors]

        def keep(shard: Shard) -> list[Items]:
            for extractor, name in zip(extractors, products(shard.key), strict=True):
                if not self.run.cache.has(name):
                    self._statistics(shard, extractor, keep=True)
            return []

        self.collect("statistics", keep, products)
        require_mostly_usable(self.name, len(self.usable), self.problems)
        return [self.cached_statistics(extractor) for extractor in extractors]

    def cached_statistics(self, extractor: Extractor, without: Collection[str] = ()) -> Stream[Statistics]:
        """This process's part, without the utterances of some ids."""

        def batches() -> Iterator[Statistics]:
            for shard in self._featurizer.shards(self._plan, lambda key: [_statistics_name(key, extractor)]):
                found = self._statistics(shard, extractor, keep=True)
                kept = [u.id not in without for u in shard.listed if u.id not in shard.problems] if without else []
                yield found if all(kept) else found[torch.tensor(kept)]

        return Stream(batches)

    def extract(
        self,
        extractors: Sequence[Extractor],
        stage: str = "extraction",
        finish: Callable[[Shard, list[Items]], Sequence[Items]] = lambda shard, items: items,
    ) -> list[Any]:
        """What each extractor makes of the usable utterances, or what `finish` makes of that, shard by shard."""

        def products(key: str) -> list[str]:
            return [] if extractors[0].keeps_frames else [_statistics_name(key, extractor) for extractor in extractors]

        return self.collect(stage, lambda shard: finish(shard, self._items(shard, extractors)), products)

    def embeddings(self) -> Tensor:
        """Of a corpus that is made of them."""
        rows = [u.source.values for u in self.usable if isinstance(u.source, Embedding)]
        return torch.from_numpy(np.stack(rows)).to(self.run.device)

    def _statistics(self, shard: Shard, extractor: Extractor, keep: bool) -> Statistics:
        name, cache, ubm = _statistics_name(shard.key, extractor), self.run.cache, extractor.ubm
        if (entry := cache.get(name)) is not None:
            tensors = {key: send(tensor, self.run.device) for key, tensor in entry.tensors.items()}
            cache.hold(name, Entry(tensors))
            return Statistics(**tensors, ubm=ubm.fingerprint())
        found = collect_statistics(ubm, shard.frames[extractor.frontend.options], second_order=keep)
        if keep and found.second is not None:
            cache.put(name, Entry({"counts": found.counts, "first": found.first, "second": found.second}))
        return found

    def _items(self, shard: Shard, extractors: Sequence[Extractor]) -> list[Items]:
        """Extractors with one UBM share the statistics."""
        cache, keep = self.run.cache, self.run.shares_cache
        statistics: dict[str, Statistics] = {}

        def extract(extractor: Extractor) -> Items:
            if extractor.keeps_frames:
                return shard.frames[extractor.frontend.options].to(self.run.device)
            key, name = _statistics_name(shard.key, extractor), None
            if keep and extractor.subspace is not None:
                name = f"ivectors/{digest(key, extractor.subspace.fingerprint())}"
                if entry := cache.get(name):
                    return send(entry.tensors["vectors"].clone(), self.run.device)
            if key not in statistics:
                statistics[key] = self._statistics(shard, extractor, keep)
            found = extractor.from_statistics(statistics[key])
            if name and isinstance(found, Tensor):
                cache.put(name, Entry({"vectors": found}))
            return found

        return [extract(extractor) for extractor in extractors]


def _statistics_name(shard_key: str, extractor: Extractor) -> str:
    return f"statistics/{digest(shard_key, extractor.frontend.options, extractor.ubm.fingerprint())}"
