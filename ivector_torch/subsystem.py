"""One chain from audio to scores. A whole system has one, or one per gender."""

from typing import Literal

import torch
from torch import Tensor

from ivector_torch.backend import ScoreNorm, Scorer
from ivector_torch.backend.scorer import Items
from ivector_torch.frames import Frames
from ivector_torch.frontend import Frontend
from ivector_torch.gmm import DiagonalGMM, Statistics, collect_statistics
from ivector_torch.linalg import kernel
from ivector_torch.model import Model
from ivector_torch.tv import Subspace


class Extractor(Model):
    """From features to what the scorer reads: i-vectors, or without a subspace the statistics or the frames."""

    frontend: Frontend
    ubm: DiagonalGMM
    subspace: Subspace | None
    keeps_frames: bool

    def __init__(
        self, frontend: Frontend, ubm: DiagonalGMM, subspace: Subspace | None, keeps_frames: bool = False
    ) -> None:
        super().__init__(frontend=frontend, ubm=ubm, subspace=subspace, keeps_frames=keeps_frames)

    def forward(self, frames: Frames) -> Items:
        return frames if self.keeps_frames else self.from_statistics(collect_statistics(self.ubm, frames, False))

    def from_statistics(self, statistics: Statistics) -> Items:
        return statistics if self.subspace is None else self.subspace(statistics)

    def affinity(self, frames: Frames) -> Tensor:
        """Each utterance's mean log-likelihood [B] under the UBM. It tells the genders' UBMs apart."""
        size = self.ubm.block_frames
        means = [
            torch.cat([self.ubm.log_likelihood(b) for b in one.split(size)]).mean(0, True) for one in frames.unpack()
        ]
        return torch.cat([frames.values.new_empty(0), *means])


class Subsystem(Model):
    extractor: Extractor
    scorer: Scorer
    norm: ScoreNorm | None
    gender: str | None

    def __init__(
        self,
        extractor: Extractor,
        scorer: Scorer,
        norm: ScoreNorm | None = None,
        gender: Literal["m", "f"] | None = None,
    ) -> None:
        super().__init__(extractor=extractor, scorer=scorer, norm=norm, gender=gender)

    @kernel
    def score(self, enrolled: Items, groups: Tensor | None, tests: Items, enroll: Tensor, test: Tensor) -> Tensor:
        """The scores of the trials (enroll[i], test[i]). `groups` gives the model of each item of `enrolled`."""
        models, probes = self.scorer.enroll(enrolled, groups), self.scorer.probe(tests)
        scores = self.scorer.pairs(models, probes, enroll, test)
        if self.norm is None:
            return scores
        moments = self.norm.enroll_moments(self.scorer, models), self.norm.test_moments(self.scorer, probes)
        return self.norm(scores, moments[0].index_select(0, enroll), moments[1].index_select(0, test))
