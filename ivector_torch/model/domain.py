"""What an adapted system knows of its domain: where it ends, who recurs in it, and how to weigh the scores there.

An adapted back end takes any offset from the new domain for a likeness between two voices. So it answers only where
both sides of a trial lie in that domain, and the system as it was answers everywhere else.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softsign

from ivector_torch.adaptation.backend import as_plda
from ivector_torch.backend import PLDA, Projection
from ivector_torch.backend.calibration import speaker_folds
from ivector_torch.backend.scorer import Pairs, group_means, sides
from ivector_torch.core.linalg import fitting, identity, kernel
from ivector_torch.core.memory import spans
from ivector_torch.core.model import Model, Sizes, require, tensor
from ivector_torch.model.embedders import Embeddings, PrecomputedEmbedder
from ivector_torch.model.scoring import SpeakerModels, band_limit, enroll_speakers, marked_calibrated, score_trials
from ivector_torch.model.views import Combiner, FusedScores, Subsystem, WeightedSum

if TYPE_CHECKING:
    from ivector_torch.model.system import IVectorSystem
else:
    IVectorSystem = Model  # a system holds a domain, which holds a system

_BLOCK_ROWS = 4096
_FOLDS = 3
_SHRINKAGE = 0.3  # of the domain's covariance, toward the one that it is compared with
# In standard deviations; chosen on development trials. Where the former system has no ratios, more lies inside.
_EDGE, _WIDE_EDGE = (-2.1, -0.7), (-3.4, -2.6)


class Reweighted(WeightedSum):
    """A weighted sum of its one part's result, and of the scores that the part read."""

    def __post_init__(self) -> None:
        require(len(self.parts) == 1 and len(self.weights) == 1 + self.score_count, "each term needs a weight")

    def forward(self, scores: Iterator[Tensor], models: Any, tests: Any, pairs: Pairs) -> Tensor:
        terms = terms_of(self.parts[0], scores, models[0], tests[0], pairs)
        return sum(map(torch.mul, self.weights, terms), self.offset)


def terms_of(base: Combiner, scores: Iterator[Tensor], models: Any, tests: Any, pairs: Pairs) -> list[Tensor]:
    """What `Reweighted` weighs."""
    columns = list(islice(scores, base.score_count))
    return [base(iter(columns), models, tests, pairs), *columns]


class Region(Model):
    """A Gaussian's log density, or the difference of two: a quadratic in the projection of some views' vectors."""

    first_view: int
    views: int
    projection: Projection
    quadratic: Tensor = tensor("K, K")
    linear: Tensor = tensor("K")

    @staticmethod
    def of(first_view: int, views: int, projection: Projection, mean: Tensor, covariance: Tensor) -> "Region":
        """Twice the log density of one Gaussian, less a constant."""
        precision = covariance.inverse()
        return Region(first_view, views, projection, -precision, 2 * precision @ mean)

    def against(self, embeddings: Embeddings) -> "Region":
        """The density of these recordings, less this one."""
        rows = self._rows(embeddings)
        covariance = torch.atleast_2d(rows.T.cov()).lerp(-self.quadratic.inverse(), _SHRINKAGE)
        fitted = Region.of(self.first_view, self.views, self.projection, rows.mean(0), covariance)
        return fitted.replace(quadratic=fitted.quadratic - self.quadratic, linear=fitted.linear - self.linear)

    @kernel
    def forward(self, embeddings: Embeddings) -> Tensor:
        rows = self._rows(embeddings)
        return ((rows @ self.quadratic + self.linear) * rows).sum(1)

    def _rows(self, embeddings: Embeddings) -> Tensor:
        return self.projection(torch.cat(embeddings.items[self.first_view :][: self.views], 1)).to(self.linear)

    def _sizes(self) -> Sizes:
        return {"K": self.projection.size}


class Voices(Model):
    """The mean vectors of the people who recur in the audio that a system was adapted on.

    A recording that clearly belongs to one of them is scored from a point between its own vector and that mean, which
    holds far less of the words and the room. Anyone else's recording stays as it is.
    """

    means: Tensor = tensor("S, R")  # the views side by side
    slope: float  # with `offset`, from a recording's best score to the log odds that it is of that voice
    offset: float
    pull: float  # how far such a recording moves
    caution: float  # the share of its ratio that a trial of two such recordings gives up

    def scores(self, views: Sequence[Subsystem], embeddings: Embeddings) -> Tensor:
        """[N, S]: the views' log-likelihood ratios, added."""
        sides = zip(views, self._by_view(embeddings), embeddings.items, strict=True)
        return torch.as_tensor(sum(view.scorer(means, vectors) for view, means, vectors in sides)).T

    def forward(self, views: Sequence[Subsystem], embeddings: Embeddings) -> tuple[Embeddings, Tensor]:
        """The moved vectors, and the probability [N] that each is of a known voice."""
        bests = [self.scores(views, embeddings[block]).max(1) for block in spans(len(embeddings), _BLOCK_ROWS)]
        best, nearest = (torch.cat(column) for column in zip(*bests, strict=True))
        is_known = (self.slope * best + self.offset).sigmoid() * ~embeddings.is_empty
        sides = zip(embeddings.items, self._by_view(embeddings), strict=True)
        items = [rows.lerp(means[nearest].to(rows), self.pull * is_known[:, None].to(rows)) for rows, means in sides]
        return dataclasses.replace(embeddings, items=items), is_known

    def _by_view(self, embeddings: Embeddings) -> Sequence[Tensor]:
        return self.means.split([vectors.shape[1] for vectors in embeddings.items], 1)


class _Enrolled(NamedTuple):
    former: SpeakerModels
    likeness: Tensor
    is_known: Tensor


class Domain(Model):
    """The audio that a system was adapted on, and the answers for all other audio."""

    former: IVectorSystem  # the system before it was adapted. It reads vectors, and has no extractors
    regions: Sequence[Region]
    weights: Tensor = tensor("T")  # of the regions. With `offset`, they give the domain's own recordings N(0, 1)
    offset: Tensor = tensor("")
    outside: float  # Below this `likeness` of its two sides (the root mean square), a trial gets the former answer,
    inside: float  # and from this one the adapted answer.
    voices: Voices | None = None

    def likeness(self, embeddings: Embeddings) -> Tensor:
        """[N]: 0 for a recording that is as like the domain as its own usually are, and negative for any other."""
        evidence = torch.stack([region(embeddings).to(self.weights) for region in self.regions], 1)
        return (evidence @ self.weights + self.offset).clamp_max(0)

    def enroll(self, adapted: IVectorSystem, embeddings: Embeddings, groups: Tensor | None) -> SpeakerModels:
        """`IVectorSystem.enroll`, for the `adapted` system that holds this domain."""
        moved, is_known = self._moved(adapted, embeddings)
        traits = group_means(torch.stack([self.likeness(embeddings), is_known.to(self.weights)], 1), groups)[0]
        enrolled = _Enrolled(self.former.enroll(embeddings, groups), *traits.T)
        return enroll_speakers(adapted, moved, groups)._replace(of_domain=enrolled)

    def score(self, adapted: IVectorSystem, models: SpeakerModels, tests: Embeddings, pairs: Pairs) -> Tensor:
        """The adapted scores as far as a trial lies inside, and otherwise the former ones."""
        enrolled, (moved, is_known) = models.of_domain, self._moved(adapted, tests)
        scores = score_trials(adapted, models, moved, pairs)
        if self.voices:  # a voice's mean is rated as surely as a long recording would be, though its cluster may err
            scores = scores * (1 - self.voices.caution * torch.add(*sides(enrolled.is_known, is_known, pairs)) / 2)
        likeness = -torch.hypot(*sides(enrolled.likeness, self.likeness(tests), pairs)) / math.sqrt(2)
        if (likeness >= self.inside).all():
            return scores
        former = self.former.score(enrolled.former, tests, pairs).to(scores)
        if not self.former.calibrated:  # they keep their order, between −1 and 0: sure of nothing
            former = (softsign(former) - 1) / 2
        share = ((likeness.detach() - self.outside) / (self.inside - self.outside)).clamp(0, 1).to(scores)
        mixed = _either(scores, former, share)
        if not (self.former.ceiling and self.former.calibrated):
            # Some of the domain's own trials lie at its edge, and an unguarded system overrates their shared shift.
            mixed = mixed.minimum(scores)
        return mixed.where(share > 0, former)

    def _moved(self, adapted: IVectorSystem, embeddings: Embeddings) -> tuple[Embeddings, Tensor]:
        if self.voices is None:
            return embeddings, self.weights.new_zeros(len(embeddings))
        return self.voices(adapted.subsystems, embeddings)

    def fits(self, views: Sequence[Subsystem]) -> bool:
        """Whether a stored one can stand beside these adapted views."""
        sizes = [view.embedder.dimension for view in views]
        read = [(sum(sizes[part.first_view :][: part.views]), len(part.projection.mean)) for part in self.regions]
        if self.voices:
            read.append((sum(sizes), self.voices.means.shape[1]))
        are_pldas = not self.voices or all(isinstance(view.scorer, PLDA) for view in views)
        former_sizes = [embedder.dimension for embedder in self.former.embedders]
        return are_pldas and former_sizes == sizes and all(given == needed for given, needed in read)

    def _sizes(self) -> Sizes:
        return {"T": len(self.regions)}

    def _check_stored(self) -> None:
        require(hasattr(self.former, "domain"), "a domain's former answers are not a system's")
        require(self.outside < self.inside, "a domain's edge is reversed")


def _either(ratios: Tensor, others: Tensor, share: Tensor) -> Tensor:
    """The log odds if `ratios` hold with probability `share`, and else `others`. Neither alone can make them large."""
    same, different = (
        torch.logaddexp(share.log() + logsigmoid(sign * ratios), (1 - share).log() + logsigmoid(sign * others))
        for sign in (1, -1)
    )
    return same - different


@fitting
def confined(
    adapted: IVectorSystem,
    former: IVectorSystem,
    new: Embeddings,
    speakers: Tensor | None = None,
    voices: Voices | None = None,
) -> IVectorSystem:
    """`adapted` in the domain of the recordings `new`, whose `speakers` [N] count from 0, and `former` outside it.

    The evidence is how much better the new audio's Gaussian explains a recording's views than the former back ends'
    does. A fusion adds the same in its channel coordinates, where voices do not show, and that counts as much again.
    """
    pldas = [as_plda(view.scorer, rows) for view, rows in zip(former.subsystems, new.items, strict=True)]
    source = [Region.of(n, 1, plda.projection, plda.mean, plda.between + plda.within) for n, plda in enumerate(pldas)]
    if fused := next((part for part in former.combiner.modules() if isinstance(part, FusedScores)), None):
        origin, basis = fused.fusion.traits.origin, fused.fusion.traits.basis
        unit = identity(basis.shape[1], basis)
        source.append(Region.of(0, fused.count, Projection(origin, basis), torch.zeros_like(unit[0]), unit))

    # The scale is set by people whom the Gaussians were fitted without, as those of later recordings will be.
    by_turns, folds = [torch.arange(len(new)) % _FOLDS == fold for fold in range(_FOLDS)], []
    for is_held in by_turns if speakers is None else speaker_folds(speakers, _FOLDS, 0):
        folds.append(torch.stack([region.against(new[~is_held])(new[is_held]).double() for region in source], 1))
    kinds = torch.cat(folds).split(len(pldas), 1)
    weights = torch.cat([kind.sum(1).std().clamp_min(1e-9).reciprocal().expand(kind.shape[1]) for kind in kinds])
    deviation, mean = torch.std_mean(torch.cat(folds) @ weights)
    regions, scale = [region.against(new) for region in source], 1 / deviation.clamp_min(1e-9)
    edge = _EDGE if former.calibrated else _WIDE_EDGE
    domain = Domain(_without_extractors(former), regions, scale * weights, -scale * mean, *edge, voices)
    return adapted.replace(domain=domain)


def _without_extractors(system: IVectorSystem) -> IVectorSystem:
    views = [view.replace(embedder=PrecomputedEmbedder(view.embedder.dimension)) for view in system.subsystems]
    limit = band_limit(system) if system.embedders[0].reads_audio else system.least_known_band
    bare = system.replace(subsystems=views, detector=None, info={}, least_known_band=limit)
    return marked_calibrated(bare, system.calibrated)


def suited_to(system: IVectorSystem, embeddings: Embeddings) -> IVectorSystem:
    """The system itself, or the one that it was adapted from if most of these recordings lie outside its domain."""
    domain = system.domain
    if domain is None or domain.likeness(embeddings).median() > domain.outside:
        return system
    pairs = zip(domain.former.subsystems, system.embedders, strict=True)
    views = [view.replace(embedder=embedder) for view, embedder in pairs]
    former = domain.former.replace(subsystems=views, detector=system.detector, info=system.info)
    return suited_to(marked_calibrated(former, domain.former.calibrated), embeddings)
