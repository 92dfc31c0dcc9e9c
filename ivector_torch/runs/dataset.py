"""A corpus with what its headers say, before any audio is decoded."""

import dataclasses
import hashlib
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import InputError, UnusableAudio, first_few
from ivector_torch.core.linalg import seeded_permutation
from ivector_torch.core.parallel import map_blocks
from ivector_torch.io.audio.clips import Clip, Header, file_stamp, read_header
from ivector_torch.io.lists.corpus import Corpus, Embedding, StoredFeatures, Utterance
from ivector_torch.model.extraction import analyzer_of
from ivector_torch.model.recordings import Loaded, LongRecording, Recording, load, load_features
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.run import Run, digest
from ivector_torch.simulation.copies import Augmentation, Copy
from ivector_torch.simulation.matching import ChannelMatch

T = TypeVar("T")
_FRAMES_PER_SECOND = 100  # of stored features, for planning only


class Entry(NamedTuple):
    utterance: Utterance
    header: Header
    copies: tuple[Copy, ...] = ()  # through simulated channels

    @property
    def seconds(self) -> float:
        """With the copies."""
        return self.header.seconds + sum(min(copy.seconds, self.header.seconds) for copy in self.copies)

    @property
    def key(self) -> str:
        """Changes with the audio. For samples in memory, the header holds their checksum."""
        source = self.utterance.source
        return ascii((self.utterance.id, None if isinstance(source, Recording) else source, self.header, self.copies))


@dataclass(frozen=True)
class Dataset:
    name: str
    place: str  # the file or folder that gives its speakers, for messages
    kind: str  # audio, features or embeddings
    entries: list[Entry]  # those whose headers could be read
    problems: dict[str, UnusableAudio]  # why an utterance is unusable, by id. Each pass adds to it, and parts share it
    run: Run
    channel: ChannelMatch | None = None  # that all the audio passes through
    augmentation: Augmentation | None = None  # that makes the entries' copies
    measures_bands: bool = True  # of every recording. That is a tenth of the time of a small system
    for_training: bool = False  # its statistics and vectors may be rounded; those of audio that is scored never are

    @staticmethod
    def of(name: str, corpus: Corpus, run: Run) -> "Dataset":
        utterances, order = corpus.utterances, by_recording(corpus.utterances)
        shares = run.world.gather([_or_problem(_header, utterances[order[i]]) for i in run.world.share(len(order))])
        headers = dict(zip(order, chain(*shares), strict=True))
        entries, problems = [], {}
        for position, utterance in enumerate(utterances):
            if isinstance(header := headers[position], UnusableAudio):
                problems[utterance.id] = located(utterance, header)
            else:
                entries.append(Entry(utterance, header))
        kind = "audio" if isinstance(utterances[0].source, Recording | UnusableAudio) else corpus.kind
        labels = corpus.folder / "utt2spk"
        place = f"{corpus.path}{' (its first folder level is the speaker)' * corpus.path.is_dir()}"
        place = str(labels) if labels.exists() else place
        return Dataset(name, place, kind, entries, problems, run, for_training=name in ("data.train", "data.adapt"))

    @property
    def utterances(self) -> list[Utterance]:
        return [entry.utterance for entry in self.entries]

    @property
    def labelled(self) -> bool:
        return any(utterance.speaker is not None for utterance in self.utterances)

    @property
    def seconds(self) -> float:
        return sum(entry.header.seconds for entry in self.entries)

    @property
    def rates(self) -> dict[str, int]:
        """The sample rate of each utterance that is audio, by id."""
        return {utterance.id: header.rate for utterance, header, _ in self.entries if header.rate}

    @property
    def key(self) -> str:
        """Changes with the audio, the lists and the labels."""
        return digest([f"{entry.key} {entry.utterance.speaker} {entry.utterance.gender}" for entry in self.entries])

    @property
    def channel_key(self) -> list[str | None]:
        return [part.fingerprint() if part else None for part in (self.channel, self.augmentation)]

    @property
    def id_digest(self) -> str:
        """The same for a copy of the corpus in another place. Stored models hold it, so it cannot change."""
        ids = sorted(utterance.id for utterance in self.utterances)
        return hashlib.sha256(ascii((1, (ids,))).encode()).hexdigest()[:24]

    def part(self, entries: Iterable[Entry], name: str | None = None) -> "Dataset":
        return dataclasses.replace(self, name=name or self.name, entries=list(entries))

    def excerpts(self, count: int, seconds: float, rate: int, seed: int, shortest: float = 0.0) -> list[Tensor]:
        """The middle `seconds` of about `count` random recordings, shuffled. Unusable ones are passed over."""
        excerpts = []
        for utterance, header, _ in self.sample(0, count, seed).entries:
            source: Any = utterance.source
            start, length = max(0, header.seconds - seconds) / 2, min(header.seconds, seconds)
            if isinstance(source, Clip):
                source = source._replace(start=source.start + start, end=source.start + start + length)
            else:
                first, size = round(start * source.rate), round(length * source.rate)
                source = source._replace(samples=source.samples[first : first + size])
            if header.seconds >= shortest and isinstance(excerpt := load(source), Recording):
                excerpts.append(excerpt.at_rate(rate, torch.empty(0)))
        return [excerpts[row] for row in seeded_permutation(seed, len(excerpts)).tolist()]

    def sample(self, seconds: float, least: int, seed: int) -> "Dataset":
        """Random utterances, at least `least` of them, that hold about `seconds`."""
        total = max(sum(entry.seconds for entry in self.entries), 1e-9)
        count = max(least, math.ceil(len(self.entries) * seconds / total))
        chosen = seeded_permutation(seed, len(self.entries))[:count].sort().values
        return self.part(self.entries[position] for position in chosen.tolist())

    def decode(self, utterance: Utterance) -> Loaded:
        read: Callable[[Any], Loaded] = load_features if isinstance(utterance.source, StoredFeatures) else load
        loaded, channel = _or_problem(read, utterance.source), self.channel
        if channel is None or not isinstance(loaded, Recording | LongRecording):
            return loaded

        def simulated(recording: Recording) -> Recording:
            seed = zlib.crc32(utterance.id.encode(errors="replace"))
            samples = channel.apply(recording.at_rate(channel.rate, torch.empty(0)), seed)
            return Recording(recording.name, samples * (0.5 / samples.abs().max()), channel.rate)

        if isinstance(loaded, Recording):
            return simulated(loaded)
        name, _, rate, blocks = loaded
        return loaded._replace(
            rate=channel.rate, blocks=lambda size: (simulated(Recording(name, b, rate)).samples for b in blocks(size))
        )

    def map_utterances(
        self, stage: str, function: Callable[[Utterance], T | UnusableAudio], device: torch.device | None = None
    ) -> Iterator[tuple[Utterance, T]]:
        """This process's usable utterances as they are finished, each with what `function` makes of it.

        One for which it raises an `InputError`, or returns its problem, joins the problems in all processes.
        """
        utterances, world, problems = self.utterances, self.run.world, {}
        order = by_recording(utterances)
        share = [utterances[order[position]] for position in world.share(len(order))]
        results = map_blocks(lambda utterance: _or_problem(function, utterance), share, device or self.run.device)
        with self.run.console.stage(stage, len(share)):
            for utterance, result in zip(share, results, strict=True):
                self.run.console.advance()
                if isinstance(result, UnusableAudio):
                    problems[utterance.id] = located(utterance, result)
                else:
                    yield utterance, result
        for part in world.gather(problems):
            self.problems.update(part)

    def map_recordings(
        self, stage: str, function: Callable[[Any], T], device: torch.device | None = None
    ) -> Iterator[tuple[Utterance, T]]:
        """`map_utterances` for a function of the decoded recording."""

        def process(utterance: Utterance) -> T | UnusableAudio:
            return loaded if isinstance(loaded := self.decode(utterance), UnusableAudio) else function(loaded)

        return self.map_utterances(stage, process, device)

    def vectors(self) -> Tensor:
        """Of a corpus that is made of embeddings."""
        rows = [source.values for utterance in self.utterances if isinstance(source := utterance.source, Embedding)]
        return torch.from_numpy(np.stack(rows)).to(self.run.device)

    def warn_if_narrow(self, system: IVectorSystem) -> None:
        if self.kind == "audio" and self.run.world.leads:
            analyzer_of(system).warn_if_narrow(self.rates)

    def require_all_usable(self, remedy: str = "") -> None:
        if self.problems:
            causes = first_few(list(self.problems.values()), "\n", 10)
            raise UnusableAudio(f"{self.name} has unusable audio ({len(self.problems):,} in all):\n{causes}{remedy}")


def by_recording(utterances: list[Utterance]) -> list[int]:
    """Positions in an order that keeps each recording's segments together, so that it is decoded once."""
    first_seen: dict[object, int] = {}
    owners = [
        first_seen.setdefault(utterance.source.path if isinstance(utterance.source, Clip) else position, position)
        for position, utterance in enumerate(utterances)
    ]
    return sorted(range(len(owners)), key=owners.__getitem__)


def _header(utterance: Utterance) -> Header:
    source = utterance.source
    if isinstance(source, UnusableAudio):
        raise source
    if isinstance(source, Clip):
        return read_header(source)
    if isinstance(source, Recording):
        return Header(source.rate, source.seconds, (zlib.crc32(source.samples.float().contiguous().numpy().data),))
    if isinstance(source, StoredFeatures):
        stamp = tuple(number for location in source if location for number in file_stamp(location.path))
        return Header(0, len((source.speech or source.features).read()) / _FRAMES_PER_SECOND, stamp)
    return Header(0, 0.0, ())


def _or_problem(function: Callable[[Any], T], argument: Any) -> T | UnusableAudio:
    """A fault of one recording makes that one unusable. The caller decides how many of those it can bear."""
    try:
        return function(argument)
    except InputError as error:
        return (type(error) if isinstance(error, UnusableAudio) else UnusableAudio)(str(error))


def located(utterance: Utterance, problem: UnusableAudio) -> UnusableAudio:
    return type(problem)(f"{utterance.origin}: {utterance.id}: {problem}") if utterance.origin else problem


def require_mostly_usable(name: str, usable: int, problems: dict[str, UnusableAudio]) -> None:
    if len(problems) > usable:
        share, causes = f"{len(problems):,} of {len(problems) + usable:,}", first_few(problems.values(), "\n")
        raise UnusableAudio(f"{name}: {share} recordings are unusable:\n{causes}")
