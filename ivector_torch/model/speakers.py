"""Enrolled speakers: adding and removing them, verifying against one, and identifying among all."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.spans import spans
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.extraction import embedder_fingerprint, joined_vectors
from ivector_torch.model.recordings import Audio, Recordings
from ivector_torch.model.scoring import SpeakerModels, score_one
from ivector_torch.model.system import IVectorSystem

_SAME_CONTENT = 0.02  # the distance between two vectors over their length. Separate takes lie ten times further apart
_BLOCK_SCORES = 2**21  # of enrolment utterances against tests, at a time


class Candidate(NamedTuple):
    name: str
    score: float
    probability: float | None  # None if the system is not calibrated


class Identification(NamedTuple):
    speaker: str | None  # None: unknown
    ranking: list[Candidate]
    unknown_probability: float | None

    @property
    def probability(self) -> float | None:
        """That `speaker` is the right answer, also where that is unknown."""
        return self.unknown_probability if self.speaker is None else self.ranking[0].probability


class Speakers:
    """It keeps each enrolment utterance's embedding, so it also serves the system after that is recalibrated."""

    def __init__(self, system: IVectorSystem) -> None:
        self.system = system
        self._owners: list[str] = []  # the speaker of each utterance
        self._embeddings: Embeddings | None = None
        self._embedder = ""  # the fingerprint of what made them
        self._prepared: tuple[object, list[str], SpeakerModels] | None = None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self._owners))

    def __len__(self) -> int:
        return len(set(self._owners))

    @torch.no_grad()
    def enroll(self, name: str, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> None:
        """Add recordings to a speaker, new or not. As for `verify`, one array is [samples] or [channels, samples]."""
        if not len(embeddings := self.system.embeddings(audio, sample_rate, channel)):
            raise InputError(f"enrolling {name!r} needs at least one recording")
        self.add([name] * len(embeddings), embeddings)

    @torch.no_grad()
    def add(self, names: Sequence[str], embeddings: Embeddings) -> None:
        """Add many utterances at once, each to the speaker of that name. A repeat replaces what it repeats."""
        if len(names) != len(embeddings) or not all(isinstance(name, str) and name for name in names):
            raise InputError(f"each of the {len(embeddings)} utterances needs a speaker's name, as text")
        self._embeddings = Embeddings.concatenate([self._enrolled(), embeddings]) if self._owners else embeddings
        self._owners, self._embedder = [*self._owners, *names], embedder_fingerprint(self.system)
        repeated = self._repeated(set(names))
        self._keep([row for row in range(len(self._owners)) if row not in repeated])

    def remove(self, *names: str) -> None:
        self._require_known(names)
        gone = set(names)
        self._keep([row for row, owner in enumerate(self._owners) if owner not in gone])

    def embeddings_of(self, name: str) -> Embeddings:
        self._require_known([name])
        return self._enrolled()[torch.tensor([row for row, owner in enumerate(self._owners) if owner == name])]

    @torch.no_grad()
    def verify(self, name: str, test: Audio, sample_rate: int | None = None, channel: int | None = None) -> float:
        enrolled = self.embeddings_of(name)
        return score_one(self.system, enrolled, self.system._embed_single_speakers([test], sample_rate, channel))

    @torch.no_grad()
    def identify(
        self,
        test: Audio,
        top: int = 5,
        unknown_prior: float = 0.5,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> Identification:
        """The likeliest speaker. `unknown_prior` is the probability, before listening, that it is none of them."""
        tested = self.system._embed_single_speakers([test], sample_rate, channel)
        return self.identify_embedded(tested, top, unknown_prior)

    def identify_embedded(self, test: Embeddings, top: int = 5, unknown_prior: float = 0.5) -> Identification:
        return self.identify_each(test, top, unknown_prior)[0]

    @torch.no_grad()
    def identify_each(self, tests: Embeddings, top: int = 5, unknown_prior: float = 0.5) -> list[Identification]:
        """For many tests at once. The enrolled speakers share the rest of the prior.

        An uncalibrated system only ranks them.
        """
        if not (self._owners and top >= 1 and 0 <= unknown_prior < 1):
            raise InputError(
                "identifying needs an enrolled speaker, top of 1 or more, and unknown_prior from 0 to below 1"
            )
        names, models = self._models(fingerprint := self.system.fingerprint())
        is_calibrated = self.system.calibrated_for == fingerprint
        unknown = math.log(len(names) * unknown_prior / (1 - unknown_prior)) if unknown_prior else -math.inf

        def answer(best: list[float], positions: list[int], total: float) -> Identification:
            ranking = [
                Candidate(names[position], score, math.exp(score - total) if is_calibrated else None)
                for position, score in zip(positions, best, strict=True)
            ]
            if not is_calibrated:
                return Identification(ranking[0].name, ranking, None)
            return Identification(ranking[0].name if best[0] >= unknown else None, ranking, math.exp(unknown - total))

        answers: list[Identification] = []
        for block in spans(len(tests), max(1, _BLOCK_SCORES // len(self._owners))):
            scores = self.system.score(models, tests[block]).T.double()  # [tests, speakers]
            best, positions = scores.topk(min(top, len(names)))
            totals = torch.logaddexp(scores.logsumexp(1), scores.new_tensor(unknown))
            answers += map(answer, best.tolist(), positions.tolist(), totals.tolist())
        return answers

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        from ivector_torch.store import speakers_file

        if not overwrite and os.path.exists(path):
            raise InputError(f"{path}: already exists; pass overwrite=True to replace it")
        embedder = self._embedder if self._owners else embedder_fingerprint(self.system)
        speakers_file.write(Path(path), self._owners, self._embeddings, embedder)

    @classmethod
    def load(cls, path: str | os.PathLike[str], system: IVectorSystem) -> "Speakers":
        from ivector_torch.store import speakers_file

        speakers = cls(system)
        speakers._owners, speakers._embeddings = speakers_file.read(Path(path), system)
        speakers._embedder = embedder_fingerprint(system)
        return speakers

    def _enrolled(self) -> Embeddings:
        assert self._embeddings is not None
        if self._embedder != embedder_fingerprint(self.system):
            raise InputError("these speakers were enrolled with another extractor, or before its weights changed")
        return self._embeddings.to(self.system.device)

    def _repeated(self, names: set[str]) -> set[int]:
        """The rows of those speakers that a later row repeats. The same audio gives the same vector in any file."""
        rows_of, repeated, embeddings = defaultdict(list), set(), self._enrolled()
        for row, owner in enumerate(self._owners):
            if owner in names:
                rows_of[owner].append(row)
        for rows in (torch.tensor(own) for own in rows_of.values() if len(own) > 1):
            vectors = joined_vectors(self.system, embeddings[rows]).double()
            is_same = torch.cdist(vectors, vectors) <= _SAME_CONTENT * vectors.norm(dim=1)
            repeated.update(rows[is_same.triu(1).any(1).cpu()].tolist())
        return repeated

    def _keep(self, rows: list[int]) -> None:
        if len(rows) < len(self._owners) and self._embeddings is not None:
            self._embeddings = self._embeddings[torch.tensor(rows)] if rows else None
            self._owners = [self._owners[row] for row in rows]
        self._prepared = None

    def _require_known(self, names: Iterable[str]) -> None:
        known = set(self._owners)
        if missing := [repr(name) for name in names if name not in known]:
            raise InputError(f"no speaker is enrolled as {first_few(missing)}")

    def _models(self, fingerprint: str) -> tuple[list[str], SpeakerModels]:
        """In single precision: one pass over them is all that identifying costs."""
        # The rows are in each scorer's eigenbasis, so they last only as long as the scorers' derived tensors.
        state = (
            fingerprint,
            [one._derived("lifetime", object) for part in self.system.subsystems for one in part.scorers],
        )
        if self._prepared is None or self._prepared[0] != state:
            numbers = {name: number for number, name in enumerate(self.names)}
            models = self.system.enroll(self._enrolled(), torch.tensor([numbers[owner] for owner in self._owners]))
            narrow = [
                prepared._replace(rows=[own.float() for own in prepared.rows]) for prepared in models.of_subsystems
            ]
            self._prepared = state, list(numbers), models._replace(of_subsystems=narrow)
        return self._prepared[1:]
