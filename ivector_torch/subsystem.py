"""One chain from audio to scores. A whole system fuses several, or has one per gender."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend import BaseNorm, Scorer
from ivector_torch.backend.scorer import Items
from ivector_torch.frames import Frames
from ivector_torch.frontend import BaseFrontend
from ivector_torch.gmm import UBM, DiagonalGMM, Statistics, collect_statistics
from ivector_torch.linalg import kernel
from ivector_torch.model import Model
from ivector_torch.tv import Subspace


class Extractor(Model):
    """From features to what the scorer reads: i-vectors, or without a subspace the statistics or the frames."""

    frontend: BaseFrontend
    ubm: UBM
    subspace: Subspace | None
    keeps_frames: bool

    def __init__(self, frontend: BaseFrontend, ubm: UBM, subspace: Subspace | None, keeps_frames: bool = False) -> None:
        super().__init__(frontend=frontend, ubm=ubm, subspace=subspace, keeps_frames=keeps_frames)

    def forward(self, frames: Frames) -> Items:
        return frames if self.keeps_frames else self.from_statistics(collect_statistics(self.ubm, frames, False))

    def from_statistics(self, statistics: Statistics) -> Items:
        return statistics if self.subspace is None else self.subspace(statistics)

    def affinity(self, frames: Frames) -> Tensor:
        """Each utterance's mean log-likelihood [B] under the UBM. It tells the genders' UBMs apart."""
        ubm = self.ubm if isinstance(self.ubm, DiagonalGMM) else self.ubm.selector
        utterances = frames.to(ubm.means.device).unpack()
        means = [
            torch.cat([ubm.log_likelihood(b) for b in one.split(ubm.block_frames)]).mean(0, True) for one in utterances
        ]
        return torch.cat([ubm.means.new_empty(0), *means])


class Side(NamedTuple):
    """Models or probes, ready to be scored any number of times."""

    rows: Any
    moments: Tensor | None  # against the cohort


class Subsystem(Model):
    extractor: Extractor | None  # None: it reads embeddings that were made elsewhere
    scorer: Scorer
    norm: BaseNorm | None
    gender: str | None
    calibration: Tensor  # the scale, which also weighs the subsystem among others, and the offset

    def __init__(
        self,
        extractor: Extractor | None,
        scorer: Scorer,
        norm: BaseNorm | None = None,
        gender: Literal["m", "f"] | None = None,
        scale: float = 1.0,
        offset: float = 0.0,
    ) -> None:
        super().__init__(extractor=extractor, scorer=scorer, norm=norm, gender=gender)
        self.register_buffer("calibration", next(scorer.buffers()).new_tensor([scale, offset], dtype=torch.float64))

    @property
    def scale(self) -> float:
        return float(self.calibration[0])

    @property
    def offset(self) -> float:
        return float(self.calibration[1])

    @kernel
    def enroll(self, items: Items, groups: Tensor | None = None) -> Side:
        models = self.scorer.enroll(items, groups)
        return Side(models, None if self.norm is None else self.norm.enroll_moments(self.scorer, models))

    @kernel
    def probe(self, items: Items) -> Side:
        probes = self.scorer.probe(items)
        return Side(probes, None if self.norm is None else self.norm.test_moments(self.scorer, probes))

    @kernel
    def score(self, models: Side, probes: Side, pairs: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """[models, probes], or the scores of some `pairs` of their positions."""
        scores = (
            self.scorer.pairs(models.rows, probes.rows, *pairs)
            if pairs
            else self.scorer.matrix(models.rows, probes.rows)
        )
        if self.norm is not None and models.moments is not None and probes.moments is not None:
            if pairs:
                scores = self.norm(
                    scores, models.moments.index_select(0, pairs[0]), probes.moments.index_select(0, pairs[1])
                )
            else:
                scores = self.norm(scores, models.moments[:, None], probes.moments)
        return self.calibration[0] * scores + self.calibration[1]
