"""A whole speaker-verification system, from audio to scores."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ivector_torch import store
from ivector_torch.backend import Calibration, Scorer
from ivector_torch.backend.scorer import Items, concatenate, group_means
from ivector_torch.errors import InputError
from ivector_torch.frontend import BaseFrontend
from ivector_torch.gmm import UBM
from ivector_torch.recordings import Audio, FramesByOptions, Recordings, as_list, features_in_batches
from ivector_torch.subsystem import Extractor, Side, Subsystem
from ivector_torch.tv import Subspace


class Evidence(NamedTuple):
    """All that a system needs of some utterances to enrol or to test them."""

    affinities: Tensor  # [N, subsystems]: how well each gender's UBM fits; zeros if there is no choice to make
    items: list[Items]  # for each subsystem

    def at(self, index: Tensor | slice) -> "Evidence":
        return Evidence(self.affinities[index], [found[index] for found in self.items])

    @staticmethod
    def join(parts: Sequence["Evidence"]) -> "Evidence":
        items = [concatenate(column) for column in zip(*(part.items for part in parts), strict=True)]
        return Evidence(torch.cat([part.affinities for part in parts]), items)


class Models(NamedTuple):
    sides: list[Side]  # for each subsystem
    choices: Tensor  # [models]: in a gender-dependent system, the subsystem that scores each


class IVectorSystem(nn.Module):
    """Audio is a path, a `Clip`, or samples with `sample_rate=`; several are a list, or one [batch, samples] tensor.

    A system that was trained on embeddings takes embeddings in their place.
    """

    def __init__(self, subsystems: Sequence[Subsystem], info: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.parts = nn.ModuleList(subsystems)
        self.info = info or {}  # how it was trained

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: torch.device | str = "cpu") -> "IVectorSystem":
        subsystems, info = store.load_model(Path(folder))
        return cls(subsystems, info).to(device)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        if not overwrite and (Path(folder) / store.DESCRIPTION).exists():
            raise InputError(f"{folder}: already holds a model; pass overwrite=True to replace it")
        store.save_model(Path(folder), self.subsystems, self.info)

    @property
    def subsystems(self) -> list[Subsystem]:
        return cast(list[Subsystem], list(self.parts))

    @property
    def reads_embeddings(self) -> bool:
        return self.subsystems[0].extractor is None

    @property
    def extractors(self) -> list[Extractor]:
        if self.reads_embeddings:
            raise InputError("this model was trained on embeddings, so it reads embeddings and not audio or features")
        return [cast(Extractor, part.extractor) for part in self.subsystems]

    @property
    def frontends(self) -> list[BaseFrontend]:
        return [extractor.frontend for extractor in self.extractors]

    @property
    def frontend(self) -> BaseFrontend:
        """Of the first subsystem, as are `ubm`, `subspace` and `scorer`."""
        return self.frontends[0]

    @property
    def ubm(self) -> UBM:
        return self.extractors[0].ubm

    @property
    def subspace(self) -> Subspace | None:
        return self.extractors[0].subspace

    @property
    def scorer(self) -> Scorer:
        return self.subsystems[0].scorer

    @property
    def sample_rate(self) -> int:
        return self.frontend.sample_rate

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def gender_dependent(self) -> bool:
        return self.subsystems[0].gender is not None

    @property
    def calibrated(self) -> bool:
        """Whether the scores are natural log-likelihood ratios."""
        return bool(self.info.get("calibrated"))

    def embed(self, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> Tensor:
        """One vector per recording, [N, R], on the system's device. A single recording gives [1, R]."""
        batches = features_in_batches(audio, self.frontends, sample_rate, channel)
        return torch.cat([self.vectors(self._items(frames)) for frames in batches])

    def forward(self, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> Tensor:
        return self.embed(audio, sample_rate, channel)

    @torch.no_grad()
    def verify(
        self, enroll: Recordings, test: Audio, sample_rate: int | None = None, channel: int | None = None
    ) -> float:
        """The score of `test` against the speaker of `enroll`, which may be a list. Higher means more alike."""
        # A [channels, samples] tensor is one recording here, as it is for `test`.
        enrolled = as_list(enroll) if self.reads_embeddings or not hasattr(enroll, "ndim") else [cast(Audio, enroll)]
        if not enrolled:
            raise InputError("verify needs at least one enrolment recording")
        evidence = self.evidence([*enrolled, test], sample_rate, channel)
        models = self.enroll(evidence.at(slice(-1)), torch.zeros(len(enrolled), dtype=torch.long))
        return float(self.score(models, evidence.at(slice(-1, None))))

    def decide(
        self,
        enroll: Recordings,
        test: Audio,
        prior: float = 0.5,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> bool:
        """Whether the speaker is more likely the same than not, given the `prior` probability that it is."""
        return self.threshold(prior) <= self.verify(enroll, test, sample_rate, channel)

    def threshold(self, prior: float) -> float:
        """The score from which a target is the likelier answer."""
        if not 0 < prior < 1:
            raise InputError(f"prior={prior}: must lie between 0 and 1")
        if not self.calibrated:
            raise InputError("this model's scores are not calibrated, so it cannot decide: run ivector_torch.calibrate")
        return math.log((1 - prior) / prior)

    def recalibrated(self, calibration: Calibration) -> "IVectorSystem":
        """The system whose scores are this one's, passed through `calibration`."""
        scale, offset = float(calibration.weights), float(calibration.offset)
        if scale <= 0:
            raise InputError("the targets score no higher than the non-targets, so there is nothing to calibrate")
        offset /= 1 if self.gender_dependent else len(self.parts)
        parts = [
            part.replace(scale=scale * part.scale, offset=scale * part.offset + offset) for part in self.subsystems
        ]
        return IVectorSystem(parts, self.info | {"calibrated": True})

    def evidence(self, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> Evidence:
        if self.reads_embeddings:
            rows = as_list(audio)
            if (
                not all(hasattr(row, "ndim") for row in rows)
                or len({torch.as_tensor(row).numel() for row in rows}) != 1
            ):
                raise InputError("this model was trained on embeddings: pass it vectors of one size, not audio")
            return self.evidence_of_vectors(torch.stack([torch.as_tensor(row).flatten() for row in rows]))
        batches = features_in_batches(audio, self.frontends, sample_rate, channel)
        return Evidence.join([Evidence(self.affinities(frames), self._items(frames)) for frames in batches])

    def evidence_of_vectors(self, vectors: Tensor) -> Evidence:
        """Of embeddings [N, R], such as `embed` gives."""
        if not all(hasattr(part.scorer, "projection") for part in self.subsystems):
            raise InputError("this system scores statistics or frames, so it needs audio and not embeddings")
        sizes = [len(cast(Any, part.scorer).projection.mean) for part in self.subsystems]
        if vectors.shape[1:] != (sum(sizes),) or not vectors.isfinite().all():
            raise InputError(
                f"the model reads finite embeddings [N, {sum(sizes)}], and these are {list(vectors.shape)}"
            )
        vectors = vectors.to(self.device)
        return Evidence(vectors.new_zeros(len(vectors), len(sizes)), list(vectors.split(sizes, 1)))

    def vectors(self, items: Sequence[Items]) -> Tensor:
        """The embeddings of what each subsystem's extractor gave, side by side."""
        return torch.cat([part.scorer.embed(found) for part, found in zip(self.subsystems, items, strict=True)], 1)

    def affinities(self, frames: FramesByOptions) -> Tensor:
        if not self.gender_dependent:
            return self.ubm.means.new_zeros(len(frames[self.frontend.options]), len(self.parts))
        return torch.stack([extractor.affinity(frames[extractor.frontend.options]) for extractor in self.extractors], 1)

    def enroll(self, evidence: Evidence, groups: Tensor | None = None) -> Models:
        """`groups` [N] gives each utterance's model, from 0; by default each is its own."""
        sides = [part.enroll(items, groups) for part, items in zip(self.subsystems, evidence.items, strict=True)]
        return Models(sides, group_means(evidence.affinities, groups)[0].argmax(1))

    def score(self, models: Models, tests: Evidence, pairs: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """[models, tests], or the scores of some `pairs` of their positions."""
        choices = models.choices[pairs[0]] if pairs and self.gender_dependent else models.choices[:, None]
        total: Any = 0
        for index, (part, side, items) in enumerate(zip(self.subsystems, models.sides, tests.items, strict=True)):
            scores = part.score(side, part.probe(items), pairs)
            total = total + (scores * (choices == index) if self.gender_dependent else scores)
        return total

    def _items(self, frames: FramesByOptions) -> list[Items]:
        return [extractor(frames[extractor.frontend.options]) for extractor in self.extractors]
