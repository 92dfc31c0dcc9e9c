"""What a corpus's headers say, before any audio is decoded."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ivector_torch.distributed import ALONE, World
from ivector_torch.errors import InputError, UnusableAudio, first_few
from ivector_torch.io.audio import Clip, Header, file_stamp, read_header
from ivector_torch.io.corpus import Corpus
from ivector_torch.io.sources import Embedding, Utterance
from ivector_torch.linalg import seeded_permutation
from ivector_torch.pipeline.cache import digest

Listed = tuple[Utterance, Header]
_FRAMES_PER_SECOND = 100  # of stored features, for planning only


@dataclass(frozen=True)
class Survey:
    name: str
    kind: str  # audio, features or embeddings
    readable: list[Listed]
    problems: dict[str, str]  # by utterance id

    @staticmethod
    def of(name: str, corpus: Corpus, world: World = ALONE) -> "Survey":
        mine = [_header(corpus.utterances[i]) for i in world.share(len(corpus.utterances))]
        found = list(zip(corpus.utterances, (header for part in world.gather(mine) for header in part), strict=True))
        problems = {utterance.id: located(utterance, h) for utterance, h in found if isinstance(h, str)}
        return Survey(name, corpus.kind, [(utterance, h) for utterance, h in found if not isinstance(h, str)], problems)

    @property
    def seconds(self) -> float:
        return sum(header.seconds for _, header in self.readable)

    @property
    def rates(self) -> set[int]:
        return {header.rate for _, header in self.readable if header.rate}

    @property
    def key(self) -> str:
        """Changes with the audio, the lists and the labels."""
        return digest([digest(u.id, u.source, u.speaker, u.gender, header) for u, header in self.readable])

    @property
    def id_digest(self) -> str:
        """The same for a copy of the corpus in another place."""
        return digest(sorted(utterance.id for utterance, _ in self.readable))

    def part(self, readable: Iterable[Listed], name: str | None = None) -> "Survey":
        return Survey(name or self.name, self.kind, list(readable), {})

    def sample(self, seconds: float, least: int, seed: int) -> "Survey":
        """Random utterances, at least `least` of them, that hold about `seconds`."""
        count = max(least, math.ceil(len(self.readable) * seconds / max(self.seconds, 1e-9)))
        chosen = seeded_permutation(seed, len(self.readable))[:count].sort().values
        return self.part(self.readable[i] for i in chosen.tolist())


def _header(utterance: Utterance) -> Header | str:
    source = utterance.source
    try:
        if isinstance(source, Clip):
            return read_header(source)
        if isinstance(source, Embedding):
            return Header(0, 0.0, ())
        stamp = tuple(number for location in source if location for number in file_stamp(location.path))
        return Header(0, len((source.speech or source.features).read()) / _FRAMES_PER_SECOND, stamp)
    except UnusableAudio as problem:
        return str(problem)
    except InputError as error:
        raise InputError(located(utterance, str(error))) from None


def located(utterance: Utterance, problem: str) -> str:
    return f"{utterance.origin}: {utterance.id}: {problem}" if utterance.origin else problem


def require_mostly_usable(name: str, usable: int, problems: dict[str, str]) -> None:
    if len(problems) > usable:
        causes = first_few(list(problems.values()), "\n")
        raise UnusableAudio(
            f"{name}: {len(problems):,} of {len(problems) + usable:,} recordings are unusable:\n{causes}"
        )
