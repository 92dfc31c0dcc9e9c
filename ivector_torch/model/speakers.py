"""Enrolled speakers: adding and removing them, verifying against one, and identifying among all."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.scorer import group_means, number_speakers
from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.linalg import entry_points
from ivector_torch.core.memory import spans
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.extraction import as_recordings, embedder_fingerprint, joined_vectors
from ivector_torch.model.recordings import Audio, Recordings
from ivector_torch.model.scoring import SpeakerModels, score_one
from ivector_torch.model.system import IVectorSystem

_SAME_CONTENT = 0.02  # the distance between two vectors over their length. Separate takes lie ten times further apart
_USUAL_STRANGER = -2.0  # Different people's median ratio is lower in ordinary audio. Chosen on the development trials
_RIVAL_ODDS = 3.0  # the log odds against one person being two groups of an archive, as on two microphones
_BLOCK_SCORES = 2**21  # of enrolment utterances against tests, at a time


class Candidate(NamedTuple):
    name: str
    score: float
    probability: float | None  # None if the system is not calibrated


class Identification(NamedTuple):
    speaker: str | None  # None: unknown, or the system is not calibrated
    ranking: list[Candidate]
    unknown_probability: float | None

    @property
    def probability(self) -> float | None:
        """That `speaker` is the right answer, also where that is unknown."""
        return self.unknown_probability if self.speaker is None else self.ranking[0].probability


def shared_channel(strangers: Tensor) -> Tensor:
    """How much of a ratio to put down to the channel, given the median ratio of `strangers` in the same audio.

    The ceiling keeps single trials from being sure, but the best of many candidates is a stranger far more often.
    """
    return (strangers - _USUAL_STRANGER).clamp_min(0)


class Enrolments(NamedTuple):
    """All that is enrolled at one moment. It is replaced and never changed, so a reader needs no lock."""

    owners: list[str]  # the speaker of each recording
    embeddings: Embeddings | None
    embedder: str  # the fingerprint of what made them
    vectors_from: str | None  # for a system that reads others' vectors, their extractor's, if it is known

    def at(self, rows: list[int]) -> "Enrolments":
        embeddings = self.embeddings[torch.tensor(rows)] if rows and self.embeddings else None
        return self._replace(owners=[self.owners[row] for row in rows], embeddings=embeddings)

    def require_known(self, names: Iterable[str]) -> None:
        known = set(self.owners)
        if missing := [repr(name) for name in names if name not in known]:
            raise InputError(f"no speaker is enrolled as {first_few(missing)}")


@entry_points
class Speakers:
    """People who are enrolled with a system. Any number of threads may change, ask and save them at once.

    Each recording's embedding is kept, so they also serve the system after it is recalibrated or adapted by `auto`.
    """

    def __init__(self, system: IVectorSystem) -> None:
        self.system = system
        self._enrolments = Enrolments([], None, embedder_fingerprint(system), system.info.get("embeddings_extractor"))
        self._changing = threading.Lock()
        self._prepared: tuple[Enrolments, object, list[str], SpeakerModels] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.system,), {"_enrolments": self._enrolments}  # A lock cannot be copied.

    @property
    def names(self) -> list[str]:
        """In the order of their first enrolment."""
        return list(dict.fromkeys(self._enrolments.owners))

    def __len__(self) -> int:
        return len(self.names)

    @torch.no_grad()
    def enroll(self, name: str, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> None:
        """Add recordings to a speaker, new or not. It warns of each that seems to hold several people.

        As for `verify`, one array is [samples] or [channels, samples].
        """
        if not (recordings := as_recordings(self.system, audio, rows_are_channels=True)):
            raise InputError(f"enrolling {name!r} needs at least one recording")
        self.add([name] * len(recordings), self.system._embed_single_speakers(recordings, sample_rate, channel))

    @torch.no_grad()
    def add(self, names: Sequence[str], embeddings: Embeddings) -> None:
        """Add many recordings' embeddings, each to the speaker of that name. A repeat replaces what it repeats."""
        if len(names) != len(embeddings) or not all(isinstance(name, str) and name for name in names):
            raise InputError(f"each of the {len(embeddings)} utterances needs a speaker's name, as text")
        if silent := [repr(name) for name in compress(names, embeddings.is_empty.tolist())]:
            raise InputError(f"there is no speech to enrol for {first_few(silent)}")
        with self._changing:
            if (before := self._enrolments).owners:
                embeddings = Embeddings.concatenate([self._embeddings(before), embeddings])
            owners, embedder = [*before.owners, *names], embedder_fingerprint(self.system)
            after = Enrolments(owners, embeddings, embedder, before.vectors_from)
            self._enrolments = self._without_repeats(after, set(names))

    def remove(self, *names: str) -> None:
        """Take speakers out. If one of them is not enrolled, nothing changes."""
        with self._changing:
            (before := self._enrolments).require_known(gone := dict.fromkeys(names))
            self._enrolments = before.at([row for row, owner in enumerate(before.owners) if owner not in gone])

    def embeddings_of(self, name: str) -> Embeddings:
        """Of each recording that the speaker is enrolled with."""
        (enrolments := self._enrolments).require_known([name])
        return self._embeddings(enrolments.at([row for row, owner in enumerate(enrolments.owners) if owner == name]))

    @torch.no_grad()
    def verify(self, name: str, test: Audio, sample_rate: int | None = None, channel: int | None = None) -> float:
        """The score of `test` against one enrolled speaker."""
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
        """The same for the embeddings of one recording, such as a stream's."""
        return self.identify_each(test, top, unknown_prior)[0]

    @torch.no_grad()
    def identify_each(
        self, tests: Embeddings, top: int = 5, unknown_prior: float = 0.5, voices: Tensor | None = None
    ) -> list[Identification]:
        """For many tests at once. The enrolled speakers share the rest of the prior.

        Among three or more, the others stand for strangers, and all scores fall if theirs are unusually high.

        `voices` [N] groups the tests by speaker, as `cluster` does. An enrolled person is most likely only one of the
        groups, so the scores of the others fall by as much as theirs trail the best one's, up to a limit.
        A system that is not calibrated ranks them, and names nobody.
        """
        if not ((enrolments := self._enrolments).owners and top >= 1 and 0 <= unknown_prior < 1):
            raise InputError(
                "identifying needs an enrolled speaker, top of 1 or more, and unknown_prior from 0 to below 1"
            )
        names, models = self._models(enrolments, fingerprint := self.system.fingerprint())
        is_calibrated = self.system.calibrated_for == fingerprint
        unknown = math.log(len(names) * unknown_prior / (1 - unknown_prior)) if unknown_prior else -math.inf

        def scores_of(block: slice) -> Tensor:
            scores = self.system.score(models, tests[block]).T  # [tests, speakers]
            if not (self.system.ceiling and is_calibrated and len(names) > 2):
                return scores
            others = scores.scatter(1, scores.argmax(1, keepdim=True), math.nan)
            return scores - shared_channel(others.nanquantile(0.5, 1, keepdim=True))

        def answer(best: list[float], positions: list[int], total: float) -> Identification:
            ranking = [
                Candidate(names[position], score, math.exp(score - total) if is_calibrated else None)
                for position, score in zip(positions, best, strict=True)
            ]
            if not is_calibrated:
                return Identification(None, ranking, None)
            return Identification(ranking[0].name if best[0] >= unknown else None, ranking, math.exp(unknown - total))

        blocks: Iterable[Tensor] = map(scores_of, spans(len(tests), max(1, _BLOCK_SCORES // len(enrolments.owners))))
        if voices is not None:
            means = group_means(scores := torch.cat(list(blocks)), voices := voices.to(self.system.device))[0]
            blocks = [scores - (means.amax(0) - means).clamp_max(_RIVAL_ODDS)[voices]]
        answers: list[Identification] = []
        for scores in (block.double() for block in blocks):
            best, positions = scores.topk(min(top, len(names)))
            totals = torch.logaddexp(scores.logsumexp(1), scores.new_tensor(unknown))
            answers += map(answer, best.tolist(), positions.tolist(), totals.tolist())
        return answers

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the file, whole or not at all. Replacing another one takes `overwrite=True`."""
        from ivector_torch.store import speakers_file

        with self._changing:  # so that an earlier state cannot be written over a later one
            if not overwrite and os.path.exists(path):
                raise InputError(f"{path}: already exists; pass overwrite=True to replace it")
            speakers_file.write(Path(path), self._enrolments)

    @classmethod
    def load(cls, path: str | os.PathLike[str], system: IVectorSystem) -> "Speakers":
        """Open a file of speakers. It is refused if they were enrolled with another extractor."""
        from ivector_torch.store import speakers_file

        speakers = cls(system)
        speakers._enrolments = speakers_file.read_for(Path(path), system)
        return speakers

    def _embeddings(self, enrolments: Enrolments) -> Embeddings:
        assert enrolments.embeddings is not None
        if enrolments.embedder != embedder_fingerprint(self.system):
            raise InputError("these speakers were enrolled with another extractor, or before its weights changed")
        return enrolments.embeddings.to(self.system.device)

    def _without_repeats(self, enrolments: Enrolments, names: set[str]) -> Enrolments:
        """Without the rows of those speakers that a later row repeats. One audio gives one vector in any file."""
        rows_of, repeated, embeddings = defaultdict(list), set(), self._embeddings(enrolments)
        for row, owner in enumerate(enrolments.owners):
            if owner in names:
                rows_of[owner].append(row)
        for rows in (torch.tensor(rows) for rows in rows_of.values() if len(rows) > 1):
            vectors = joined_vectors(self.system, embeddings[rows]).double()
            is_same = torch.cdist(vectors, vectors) <= _SAME_CONTENT * vectors.norm(dim=1)
            repeated.update(rows[is_same.triu(1).any(1).cpu()].tolist())
        return enrolments.at(sorted(set(range(len(embeddings))) - repeated)) if repeated else enrolments

    def _models(self, enrolments: Enrolments, fingerprint: str) -> tuple[list[str], SpeakerModels]:
        """In single precision: one pass over them is all that identifying costs."""
        # The rows are in each scorer's eigenbasis, so they last only as long as the scorers' derived tensors.
        scorers = [scorer for view in self.system.subsystems for scorer in view.scorers]
        state, prepared = (fingerprint, [scorer._derived("lifetime", object) for scorer in scorers]), self._prepared
        if prepared is None or prepared[0] is not enrolments or prepared[1] != state:
            speakers = number_speakers(enrolments.owners)
            models = self.system.enroll(self._embeddings(enrolments), speakers)
            narrow = [view._replace(rows=[rows.float() for rows in view.rows]) for view in models.of_subsystems]
            names = list(dict.fromkeys(enrolments.owners))
            self._prepared = prepared = enrolments, state, names, models._replace(of_subsystems=narrow)
        return prepared[2:]
