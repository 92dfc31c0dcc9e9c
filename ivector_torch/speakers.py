"""Enrolled speakers: adding and removing them, verifying against one, and identifying among all."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from safetensors.torch import save
from torch import Tensor

from ivector_torch.errors import InputError, UnknownToThisRelease, first_few, needs_newer_release
from ivector_torch.frames import Frames
from ivector_torch.gmm import Statistics
from ivector_torch.io.atomic import replacing, write_durably
from ivector_torch.io.audio import Clip
from ivector_torch.io.folders import require_outside_models
from ivector_torch.recordings import Audio, Recordings, as_list
from ivector_torch.system import Evidence, IVectorSystem, Models

FORMAT, FORMAT_VERSION = "ivector_torch speakers", 1


class Candidate(NamedTuple):
    name: str
    score: float
    probability: float | None  # None if the system is not calibrated


class Identification(NamedTuple):
    speaker: str | None  # None: unknown
    ranking: list[Candidate]
    unknown_probability: float | None


class Speakers:
    """It keeps each enrolment utterance's embedding, so it also serves the system after that is recalibrated."""

    def __init__(self, system: IVectorSystem) -> None:
        self.system = system
        self._owners: list[str] = []  # the speaker of each utterance
        self._sources: list[str] = []  # where each came from, so that a repeat replaces it
        self._evidence: Evidence | None = None
        self._prepared: tuple[list[object], list[str], Models] | None = None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self._owners))

    def __len__(self) -> int:
        return len(set(self._owners))

    @torch.no_grad()
    def enroll(self, name: str, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> None:
        """Add recordings to a speaker, new or not."""
        listed = as_list(audio)
        if not listed:
            raise InputError(f"enrolling {name!r} needs at least one recording")
        sources = [
            source_name(Clip(os.fspath(one), channel=channel)) if isinstance(one, str | os.PathLike) else ""
            for one in listed
        ]
        self.add([name] * len(listed), self.system.evidence(listed, sample_rate, channel), sources)

    def add(self, names: Sequence[str], evidence: Evidence, sources: Sequence[str] | None = None) -> None:
        """Add many utterances at once, each to the speaker of that name."""
        if len(names) != len(evidence.affinities) or not all(isinstance(name, str) and name for name in names):
            raise InputError(f"each of the {len(evidence.affinities)} utterances needs a speaker's name, as text")
        self._evidence = evidence if self._evidence is None else Evidence.join([self._on_device(), evidence])
        self._owners, self._sources = [*self._owners, *names], [*self._sources, *(sources or [""] * len(names))]
        latest = {
            pair if pair[1] else row: row for row, pair in enumerate(zip(self._owners, self._sources, strict=True))
        }
        self._keep(sorted(latest.values()))

    def remove(self, *names: str) -> None:
        self._require_known(names)
        gone = set(names)
        self._keep([row for row, owner in enumerate(self._owners) if owner not in gone])

    @torch.no_grad()
    def verify(self, name: str, test: Audio, sample_rate: int | None = None, channel: int | None = None) -> float:
        self._require_known([name])
        own = torch.tensor([row for row, owner in enumerate(self._owners) if owner == name])
        models = self.system.enroll(self._on_device().at(own), torch.zeros_like(own))
        return float(self.system.score(models, self.system.evidence([test], sample_rate, channel)))

    def identify(
        self,
        test: Audio,
        top: int = 5,
        unknown_prior: float = 0.5,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> Identification:
        """The likeliest speaker. `unknown_prior` is the probability, before listening, that it is none of them."""
        return self.identify_evidence(self.system.evidence([test], sample_rate, channel), top, unknown_prior)

    @torch.no_grad()
    def identify_evidence(self, test: Evidence, top: int = 5, unknown_prior: float = 0.5) -> Identification:
        """The enrolled speakers share the rest of the prior. An uncalibrated system only ranks them."""
        if not (self._owners and top >= 1 and 0 <= unknown_prior < 1):
            raise InputError(
                "identifying needs an enrolled speaker, top of 1 or more, and unknown_prior from 0 to below 1"
            )
        names, models = self._models()
        scores = self.system.score(models, test)[:, 0].double()
        best, positions = (found.tolist() for found in scores.topk(min(top, len(names))))
        if not self.system.calibrated:
            return Identification(
                names[positions[0]], [Candidate(names[p], s, None) for p, s in zip(positions, best, strict=True)], None
            )
        unknown = math.log(len(names) * unknown_prior / (1 - unknown_prior)) if unknown_prior else -math.inf
        total = float(torch.logaddexp(scores.logsumexp(0), scores.new_tensor(unknown)))
        ranking = [Candidate(names[p], s, math.exp(s - total)) for p, s in zip(positions, best, strict=True)]
        return Identification(ranking[0].name if best[0] >= unknown else None, ranking, math.exp(unknown - total))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        if not overwrite and os.path.exists(path):
            raise InputError(f"{path}: already exists; pass overwrite=True to replace it")
        require_outside_models(Path(path), str(path))
        lists = json.dumps({"owners": self._owners, "sources": self._sources}).encode()
        tensors = {"lists": torch.frombuffer(bytearray(lists), dtype=torch.uint8)}
        for index, items in enumerate([self._evidence.affinities, *self._evidence.items] if self._evidence else []):
            fields = {"vectors": items} if isinstance(items, Tensor) else vars(items)
            tensors |= {
                f"{index}.{k}": v.to("cpu", memory_format=torch.contiguous_format, copy=True)
                for k, v in fields.items()
                if isinstance(v, Tensor)
            }
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "extractor": extractor_digest(self.system),
        }
        with replacing(Path(path)) as partial:
            write_durably(partial, save(tensors, metadata))

    @classmethod
    def load(cls, path: str | os.PathLike[str], system: IVectorSystem) -> "Speakers":
        if not os.path.isfile(path):
            raise InputError(f"{path}: no such file of enrolled speakers")
        speakers = cls(system)
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata, keys = file.metadata(), file.keys()
                tensors = {key: file.get_tensor(key).clone() for key in keys}
            if metadata["format"] == FORMAT and int(metadata["format_version"]) > FORMAT_VERSION:
                raise UnknownToThisRelease(f"format version {metadata['format_version']}")
            if (metadata["format"], metadata["format_version"]) != (FORMAT, str(FORMAT_VERSION)):
                raise ValueError(f"it is {metadata['format']}, version {metadata['format_version']}")
            if metadata["extractor"] == extractor_digest(system):
                lists = json.loads(tensors["lists"].numpy().tobytes())
                speakers._owners, speakers._sources = lists["owners"], lists["sources"]
                if speakers._owners:
                    affinities, *items = (_items(tensors, index, system) for index in range(len(system.parts) + 1))
                    speakers._evidence = Evidence(affinities, items)
                return speakers
        except UnknownToThisRelease as error:
            raise needs_newer_release(path, str(error)) from None
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path}: damaged, or not a file of enrolled speakers that this release reads: {error}"
            ) from None
        raise InputError(
            f"{path}: these speakers were enrolled with another extractor; enrol them again with this model"
        )

    def _on_device(self) -> Evidence:
        assert self._evidence
        device = self.system.device
        return Evidence(self._evidence.affinities.to(device), [items.to(device) for items in self._evidence.items])

    def _keep(self, rows: list[int]) -> None:
        if len(rows) < len(self._owners):
            self._evidence = self._on_device().at(torch.tensor(rows)) if rows else None
            self._owners, self._sources = ([values[row] for row in rows] for values in (self._owners, self._sources))
        self._prepared = None

    def _require_known(self, names: Iterable[str]) -> None:
        known = set(self._owners)
        if missing := [repr(name) for name in names if name not in known]:
            raise InputError(f"no speaker is enrolled as {first_few(missing)}")

    def _models(self) -> tuple[list[str], Models]:
        """In single precision: one pass over them is all that identifying costs."""
        # The rows are in each scorer's eigenbasis, so they last only as long as its derived tensors do.
        lifetimes = [part.scorer.derived("lifetime", object) for part in self.system.subsystems]
        if self._prepared is None or self._prepared[0] != lifetimes:
            numbers = {name: number for number, name in enumerate(self.names)}
            sides, choices = self.system.enroll(self._on_device(), torch.tensor([numbers[o] for o in self._owners]))
            sides = [side._replace(rows=side.rows.float()) for side in sides]
            self._prepared = lifetimes, list(numbers), Models(sides, choices)
        return self._prepared[1:]


def source_name(source: object) -> str:
    """The same for the same audio, however its path was spelled."""
    if isinstance(source, Clip) and not source.is_command:
        source = source._replace(path=os.path.realpath(source.path))
    return hashlib.sha256(ascii(source).encode()).hexdigest()[:16]


def _items(tensors: dict[str, Tensor], index: int, system: IVectorSystem) -> Any:
    fields = {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{index}.")}
    if "counts" in fields:
        return Statistics(fields["counts"], fields["first"], None, system.extractors[index - 1].ubm.fingerprint())
    return fields["vectors"] if "vectors" in fields else Frames(fields["values"], fields["lengths"])


def extractor_digest(system: IVectorSystem) -> str:
    """Of the tensors alone, so that it stays the same in later releases."""
    prints = ["embeddings"] if system.reads_embeddings else [extractor.fingerprint() for extractor in system.extractors]
    return hashlib.sha256(" ".join(prints).encode()).hexdigest()[:16]
