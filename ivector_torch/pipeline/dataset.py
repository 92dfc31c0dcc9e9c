"""A corpus as a stream of shards: decoded once, cached, and divided among the processes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from ivector_torch.backend.scorer import Items, concatenate
from ivector_torch.errors import InputError, UnusableAudio, first_few
from ivector_torch.frames import Frames
from ivector_torch.frontend import Frontend, FrontendOptions
from ivector_torch.gmm import DiagonalGMM, Statistics, collect_statistics
from ivector_torch.io.audio import Header, read_header
from ivector_torch.io.corpus import Corpus, Utterance
from ivector_torch.linalg import seeded_permutation
from ivector_torch.memory import send
from ivector_torch.parallel import read_ahead
from ivector_torch.pipeline.cache import Entry, digest
from ivector_torch.pipeline.run import Run
from ivector_torch.recordings import Recording, batch_is_full, compute_features, load, warn_if_narrow
from ivector_torch.subsystem import Extractor

T = TypeVar("T")


@dataclass(frozen=True)
class Stream(Generic[T]):
    """A generator that can be read again."""

    start: Callable[[], Iterator[T]]

    def __iter__(self) -> Iterator[T]:
        return self.start()


@dataclass(frozen=True)
class Survey:
    """What a corpus's headers say, before any audio is decoded."""

    name: str
    readable: list[tuple[Utterance, Header]]
    problems: dict[str, str]  # by utterance id

    @staticmethod
    def of(name: str, corpus: Corpus, run: Run) -> "Survey":
        def inspect(utterance: Utterance) -> Header | str:
            try:
                return read_header(utterance.clip)
            except UnusableAudio as problem:
                return str(problem)

        mine = [inspect(corpus.utterances[i]) for i in run.world.share(len(corpus.utterances))]
        found = list(zip(corpus.utterances, (h for part in run.world.gather(mine) for h in part), strict=True))
        problems = {utterance.id: _located(utterance, h) for utterance, h in found if isinstance(h, str)}
        return Survey(name, [(utterance, h) for utterance, h in found if not isinstance(h, str)], problems)

    @property
    def seconds(self) -> float:
        return sum(header.seconds for _, header in self.readable)

    @property
    def rates(self) -> set[int]:
        return {header.rate for _, header in self.readable}

    @property
    def key(self) -> str:
        """Changes with the audio, the lists and the labels."""
        return digest([(u.id, u.clip, u.speaker, u.gender, header) for u, header in self.readable])


def _located(utterance: Utterance, problem: str) -> str:
    return f"{utterance.origin}: {utterance.id}: {problem}" if utterance.origin else problem


class Shard(NamedTuple):
    key: str
    utterances: list[Utterance]  # the usable ones
    frames: dict[FrontendOptions, Frames]  # maybe still on the host
    problems: dict[str, str]


class Dataset:
    """Shards depend on the corpus alone, not on the number of processes, so neither do the cache and the results.

    `usable`, `problems` and `frame_counts` are known after the first whole pass.
    """

    def __init__(self, survey: Survey, frontends: Sequence[Frontend], run: Run) -> None:
        self.name, self.run = survey.name, run
        self.frontends = {frontend.options: frontend for frontend in frontends}
        self.usable: list[Utterance] = []
        self.problems = dict(survey.problems)
        self.frame_counts: dict[FrontendOptions, int] = {}
        if run.world.leads:
            warn_if_narrow(survey.rates, frontends[0].sample_rate)
        plan: list[list[tuple[Utterance, Header]]] = [[]]
        seconds = 0.0
        for utterance, header in survey.readable:
            if batch_is_full(len(plan[-1]), seconds):
                plan.append([])
                seconds = 0.0
            plan[-1].append((utterance, header))
            seconds += header.seconds
        keys = [digest(list(self.frontends), [(u.clip, header) for u, header in shard]) for shard in plan]
        self.key = digest(keys)
        self._plan = [(i, keys[i], [u for u, _ in plan[i]]) for i in run.world.share(len(plan))]

    @property
    def steps(self) -> int:
        """The progress of one pass."""
        return sum(len(utterances) for *_, utterances in self._plan)

    def prepare(self) -> "Dataset":
        """Compute and cache the features."""
        with self.run.console.stage(f"features, {self.name}", self.steps):
            self.collect(lambda shard: [])
        return self

    def require_all_usable(self, remedy: str = "") -> None:
        if self.problems:
            raise UnusableAudio(
                f"{self.name} has unusable audio ({len(self.problems):,} in all):\n"
                + first_few(list(self.problems.values()), "\n", 10)
                + remedy
            )

    def shards(self) -> Iterator[Shard]:
        """This process's shards. The next one is decoded on other threads while this one is in use."""
        cache = self.run.cache
        cached = {key for _, key, _ in self._plan if cache.get(f"features/{key}") is not None}
        pending = (u for _, key, utterances in self._plan if key not in cached for u in utterances)
        decoded = read_ahead(_decode, pending, ahead=128)
        for _, key, utterances in self._plan:
            entry = cache.get(f"features/{key}") if key in cached else None
            if entry is None:
                recordings = map(_decode, utterances) if key in cached else islice(decoded, len(utterances))
                entry = self._featurize(list(recordings))
                cache.put(f"features/{key}", entry)
            tensors, problems = entry.tensors, dict(entry.notes)
            yield Shard(
                key,
                [utterance for position, utterance in enumerate(utterances) if position not in problems],
                {o: Frames(tensors[f"values{i}"], tensors[f"lengths{i}"]) for i, o in enumerate(self.frontends)},
                {utterances[i].id: _located(utterances[i], problem) for i, problem in problems.items()},
            )

    def _featurize(self, recordings: list[Recording | str]) -> Entry:
        frames, problems = compute_features(recordings, list(self.frontends.values()))
        tensors: dict[str, Tensor] = {}
        for index, found in enumerate(frames.values()):
            tensors |= {f"values{index}": found.values, f"lengths{index}": found.lengths}
        return Entry(tensors, list(problems.items()))

    def collect(self, function: Callable[[Shard], list[Items]]) -> list[Any]:
        """One pass: what `function` makes of each shard, joined in order over all shards and processes."""
        results, notes = [], []
        for shard in self.shards():
            results.append(function(shard))
            notes.append((shard.utterances, shard.problems, [len(f.values) for f in shard.frames.values()]))
            self.run.console.advance(len(shard.utterances) + len(shard.problems))
        world, device = self.run.world, self.run.device
        if world.size > 1:
            parts = world.gather([[items.to("cpu") for items in result] for result in results])
            results = [[items.to(device) for items in result] for part in parts for result in part]
        notes = [note for part in world.gather(notes) for note in part]
        self.usable = [utterance for utterances, _, _ in notes for utterance in utterances]
        self.problems |= {name: problem for _, problems, _ in notes for name, problem in problems.items()}
        self.frame_counts = {options: sum(note[2][i] for note in notes) for i, options in enumerate(self.frontends)}
        return [concatenate(column) for column in zip(*results, strict=True)]

    def frames(self, shard: Shard, frontend: Frontend) -> Frames:
        return shard.frames[frontend.options].to(self.run.device)

    def sample_frames(self, frontend: Frontend, count: int, seed: int) -> Tensor:
        """About `count` frames drawn evenly from the whole corpus, the same in every process."""
        share = min(1.0, count / self.frame_counts[frontend.options])
        numbers = iter(number for number, *_ in self._plan)

        def draw(shard: Shard) -> list[Items]:
            values, number = shard.frames[frontend.options].values, next(numbers)
            chosen = seeded_permutation(seed + number, len(values))[: int(share * len(values)) + 1]
            return [send(values.index_select(0, chosen.to(values.device)), self.run.device)]

        return self.collect(draw)[0]

    def _statistics(self, shard: Shard, frontend: Frontend, ubm: DiagonalGMM, keep: bool) -> Statistics:
        name, cache = f"statistics/{digest(shard.key, frontend.options, ubm.fingerprint())}", self.run.cache
        if (entry := cache.get(name)) is not None:
            tensors = {key: send(tensor, self.run.device) for key, tensor in entry.tensors.items()}
            cache.hold(name, Entry(tensors))
            return Statistics(**tensors, ubm=ubm.fingerprint())
        found = collect_statistics(ubm, self.frames(shard, frontend), second_order=keep)
        if found.second is not None:
            cache.put(name, Entry({"counts": found.counts, "first": found.first, "second": found.second}))
        return found

    def statistics(self, frontend: Frontend, ubm: DiagonalGMM) -> Stream[Statistics]:
        """Compute and cache the statistics. The stream gives this process's part of them."""

        def keep(shard: Shard) -> list[Items]:
            self._statistics(shard, frontend, ubm, keep=True)
            return []

        with self.run.console.stage(f"statistics, {self.name}", self.steps):
            self.collect(keep)
        return Stream(lambda: (self._statistics(shard, frontend, ubm, keep=True) for shard in self.shards()))

    def items(self, shard: Shard, extractors: Sequence[Extractor]) -> list[Items]:
        """What each extractor makes of a shard. Those with one UBM share the statistics."""
        cache, keep = self.run.cache, self.run.shares_cache
        statistics: dict[tuple[FrontendOptions, str], Statistics] = {}

        def extract(extractor: Extractor) -> Items:
            frontend, ubm, subspace = extractor.frontend, extractor.ubm, extractor.subspace
            if extractor.keeps_frames:
                return self.frames(shard, frontend)
            key, name = (frontend.options, ubm.fingerprint()), None
            if keep and subspace is not None:
                name = f"ivectors/{digest(shard.key, key, subspace.fingerprint())}"
                if entry := cache.get(name):
                    return send(entry.tensors["vectors"].clone(), self.run.device)
            if key not in statistics:
                statistics[key] = self._statistics(shard, frontend, ubm, keep)
            found = extractor.from_statistics(statistics[key])
            if name and isinstance(found, Tensor):
                cache.put(name, Entry({"vectors": found}))
            return found

        return [extract(extractor) for extractor in extractors]


def _decode(utterance: Utterance) -> Recording | str:
    try:
        return load(utterance.clip)
    except InputError as error:
        raise InputError(_located(utterance, str(error))) from None
