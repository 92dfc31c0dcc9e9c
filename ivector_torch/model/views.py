"""Views, and the combiners that turn their scores into one: by adding them, or by choosing among them.

A view is one chain from audio to scores, and each covers another aspect of the voice.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from ivector_torch.backend import PLDA, SVM, BaseNorm, Cosine, EmbeddingNorm, ScoreNorm, Scorer
from ivector_torch.backend.ceiling import VoiceSpace
from ivector_torch.backend.fusion import FAMILIARITY, IS_NARROW, Fusion
from ivector_torch.backend.scorer import Items, Pairs, group_means, sides
from ivector_torch.core.errors import InputError
from ivector_torch.core.model import Model, Sizes, require, tensor
from ivector_torch.frontend import FrontendOptions
from ivector_torch.model.baselines import GMMUBM, JFA, SupervectorSVM
from ivector_torch.model.embedders import Embedder, Embeddings, FrameExtractor, Role, StatisticsExtractor

GENDERS = ("f", "m")
_SHIFT_COST = 0.75  # for short recordings; chosen on the development trials


class View(NamedTuple):
    """One of the default system's, before it is trained."""

    changes: dict[str, Any]  # to the base front end
    role: Role

    def of(self, base: FrontendOptions) -> FrontendOptions:
        return dataclasses.replace(base, **self.changes)


# Many small views that differ beat a few large ones: each of these earned its time on the development trials.
# Views that cut the same frames share their Fourier transform. Frames every 10 ms gained nothing.
_FRAMES: dict[str, Any] = {"frame_ms": 24, "hop_ms": 24, "deltas": 0, "delta_window": 1}
_PITCH = _FRAMES | {"frame_ms": 50, "hop_ms": 32, "high_hz": 1500, "mel_bands": 40, "cepstra": 30, "deltas": 1}
# Without mean normalisation a view also keeps the long-term spectrum, which is the voice and the microphone together.
# The views that have it keep the system working when the microphone changes.
_PLAIN: dict[str, Any] = {"normalize": (), "denoise": 1.0}
ALL_VIEWS = [
    View(  # fine detail
        _FRAMES | {"normalize": (), "mel_bands": 64, "cepstra": 40},
        Role(is_small=True, has_clean_backend=True, scores_narrow_band=False, is_robust=False),
    ),
    View(  # the upper formants
        _FRAMES | {"scale": "linear", "mel_bands": 48, "cepstra": 40},
        Role(has_clean_backend=True, scores_narrow_band=False),
    ),
    View(_FRAMES | {"deltas": 1, "delta_window": 2}, Role(has_clean_backend=True)),  # classic cepstra
    View(_PITCH | _PLAIN, Role(is_small=True, has_clean_backend=True, is_robust=False)),
    View(_PITCH, Role(is_small=True)),
    View(  # the treble
        _FRAMES | _PLAIN | {"scale": "linear", "low_hz": 2000, "cepstra": 20, "denoise": 2.0},
        Role(is_small=True, has_clean_backend=True, scores_narrow_band=False, is_robust=False),
    ),
    View(
        _FRAMES | _PLAIN | {"scale": "linear", "low_hz": 100, "high_hz": 3800, "mel_bands": 40, "cepstra": 30},
        Role(is_small=True, is_telephone=True, is_robust=False),
    ),
]


def for_bands(roles: Sequence[Role]) -> list[Role]:
    """Without the telephone's views, each of the others scores every band."""
    has_telephone = any(role.is_telephone for role in roles)
    return [role if has_telephone else dataclasses.replace(role, scores_narrow_band=True) for role in roles]


class Prepared(NamedTuple):
    """Models or tests, ready to be scored any number of times."""

    rows: list[Any]  # for each scorer
    moments: Tensor | None  # against the cohort


class Subsystem(Model):
    embedder: Embedder
    scorer: Scorer
    norm: BaseNorm | None = None  # of `scorer`
    clean_scorer: Scorer | None = None  # a second opinion on the same embeddings, trained without simulated channels

    @property
    def scorers(self) -> list[Scorer]:
        return [self.scorer] if self.clean_scorer is None else [self.scorer, self.clean_scorer]

    def enroll(self, items: Items, groups: Tensor | None = None) -> Prepared:
        rows = [scorer.enroll(items, groups) for scorer in self.scorers]
        return Prepared(rows, None if self.norm is None else self.norm.enroll_moments(self.scorer, rows[0]))

    def probe(self, items: Items) -> Prepared:
        rows = [scorer.probe(items) for scorer in self.scorers]
        return Prepared(rows, None if self.norm is None else self.norm.test_moments(self.scorer, rows[0]))

    def scores(self, models: Prepared, probes: Prepared, pairs: Pairs = None) -> Iterator[Tensor]:
        """For each scorer [models, probes], or the scores of some `pairs` of their positions."""
        for is_clean, (scorer, enrolled, tested) in enumerate(zip(self.scorers, models.rows, probes.rows, strict=True)):
            scores = scorer.pairs(enrolled, tested, *pairs) if pairs else scorer.matrix(enrolled, tested)
            if self.norm is None or models.moments is None or probes.moments is None or is_clean:
                yield scores
            else:
                yield self.norm(scores, *sides(models.moments, probes.moments, pairs))

    def _check_stored(self) -> None:
        """The scorers read what the embedder gives, and the cohort is of the first."""
        embedder, scorer, norm = self.embedder, self.scorer, self.norm
        if self.clean_scorer is not None:
            fits = isinstance(self.clean_scorer, PLDA) and embedder.dimension == len(self.clean_scorer.projection.mean)
            require(fits, "its clean back end does not fit")
        if isinstance(scorer, PLDA | Cosine | SVM):
            like, width = scorer.projection.mean, scorer.projection.size
            fits = embedder.dimension == len(like)
        else:
            like = scorer.diagonal if isinstance(scorer, JFA) else cast(GMMUBM, scorer).ubm.means
            width, kind = like.numel(), FrameExtractor if isinstance(scorer, GMMUBM) else StatisticsExtractor
            fits = type(embedder) is kind and (embedder.ubm.means.shape, embedder.ubm.means.dtype) == (
                like.shape,
                like.dtype,
            )
        require(fits, f"its extractor does not give what {type(scorer).__name__} reads")

        if isinstance(norm, EmbeddingNorm):
            size = width if norm.projected else embedder.dimension
            fits = norm.embeddings.shape[1] == size and (isinstance(scorer, PLDA) or not norm.projected)
        elif isinstance(norm, ScoreNorm) and not isinstance(scorer, PLDA):  # version 1's is checked as it is migrated
            has_frames, width = norm.probe_lengths is not None, width + isinstance(scorer, SVM | SupervectorSVM)
            rows = norm.models.shape[1], norm.probes.shape[1], norm.models.dtype, has_frames
            fits = rows == (width, like.shape[-1] if has_frames else width, like.dtype, isinstance(scorer, GMMUBM))
        require(fits, "the cohort is not of this back end")


def scores_among(parts: Sequence[Subsystem], items: Sequence[Items], pairs: Pairs) -> Iterator[Tensor]:
    """Each scorer's scores for `pairs` of the same recordings. `items` holds them as each subsystem reads them."""
    for part, embedded in zip(parts, items, strict=True):
        yield from part.scores(part.enroll(embedded), part.probe(embedded), pairs)


class Combiner(Model):
    @property
    def count(self) -> int:
        """How many subsystems it reads."""
        raise NotImplementedError

    @property
    def score_count(self) -> int:
        """How many scores they give it, since a subsystem may have two scorers."""
        raise NotImplementedError

    def fits(self, dimensions: list[int]) -> bool:
        """Whether it can read subsystems whose vectors have these sizes."""
        return True

    def measures(self, embedders: Sequence[Embedder]) -> list[Embedder]:
        """What it needs measured of each recording, as the columns of `Embeddings.routing`."""
        return []

    def prepare(self, embeddings: Embeddings, groups: Tensor | None) -> Any:
        """What it needs to know of each model, or of each test."""
        return None

    def forward(self, scores: Iterator[Tensor], models: Any, tests: Any, pairs: Pairs) -> Tensor:
        """It takes `score_count` tensors from `scores`, which computes each only when it is asked for."""
        raise NotImplementedError


class _Nesting(Combiner):
    """Its parts are combiners, which read consecutive runs of the subsystems."""

    if TYPE_CHECKING:  # each kind declares it

        @property
        def parts(self) -> Sequence[Combiner]: ...

    @property
    def count(self) -> int:
        return sum(part.count for part in self.parts)

    @property
    def score_count(self) -> int:
        return sum(part.score_count for part in self.parts) or self.count

    @property
    def ranges(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate((part.count for part in self.parts), initial=0))]

    def fits(self, dimensions: list[int]) -> bool:
        return all(part.fits(dimensions[span]) for part, span in zip(self.parts, self.ranges, strict=True))

    def _prepare_parts(self, embeddings: Embeddings, groups: Tensor | None) -> list[Any]:
        parts = zip(self.parts, self.ranges, strict=True)
        return [part.prepare(embeddings.of_subsystems(views), groups) for part, views in parts]

    def _part_scores(self, scores: Iterator[Tensor], models: Any, tests: Any, pairs: Pairs) -> Iterator[Tensor]:
        return (part(scores, *prepared, pairs) for part, *prepared in zip(self.parts, models, tests, strict=True))


class WeightedSum(_Nesting):
    """Of the subsystems' scores, or of those of other combiners. With a single term it is a calibration."""

    weights: Tensor = tensor("N", trainable=True)
    offset: Tensor = tensor("", trainable=True)
    parts: Sequence[Combiner] = ()

    def __post_init__(self) -> None:
        require(len(self.parts) in (0, len(self.weights)), "a weighted sum needs a weight for each term")

    @staticmethod
    def of(weights: Sequence[float], offset: float = 0.0, parts: Sequence[Combiner] = ()) -> "WeightedSum":
        return WeightedSum(torch.tensor(weights, dtype=torch.float64), torch.tensor(offset, dtype=torch.float64), parts)

    @property
    def count(self) -> int:
        return super().count or len(self.weights)

    def measures(self, embedders: Sequence[Embedder]) -> list[Embedder]:
        parts = zip(self.parts, self.ranges, strict=True)
        return [measure for part, views in parts for measure in part.measures(embedders[views])]

    def prepare(self, embeddings: Embeddings, groups: Tensor | None) -> Any:
        return self._prepare_parts(embeddings, groups)

    def forward(self, scores: Iterator[Tensor], models: Any, tests: Any, pairs: Pairs) -> Tensor:
        terms = self._part_scores(scores, models, tests, pairs) if len(self.parts) else scores
        return sum((weight * term for weight, term in zip(self.weights, terms, strict=False)), self.offset)


class FusedScores(Combiner):
    """Weighs the scores of each trial by the durations, bands and channels of its two sides."""

    fusion: Fusion
    subsystems: int
    # In adapted models of format 2: for wide-band and narrow-band trials, weights of the ratio, its scores and 1
    domain_weights: Tensor | None = tensor("2, V+2", default=None)
    # Length normalisation hides from the back ends how near two recordings lie. A log distance in this space below
    # the usual one adds up to 1 to the ratio. A larger one may only be two channels. Format 2 has no such space.
    space: VoiceSpace | None = None
    usual_distance: float = 0.0
    discounts_shift: bool = True  # The back ends count a shift that two recordings share as a likeness of voices.

    @property
    def count(self) -> int:
        return self.subsystems

    @property
    def score_count(self) -> int:
        return self.fusion.routes.shape[1]

    def prepare(self, embeddings: Embeddings, groups: Tensor | None) -> Any:
        traits = group_means(self.fusion.traits(torch.cat(embeddings.items, 1), embeddings.conditions), groups)[0]
        return traits, self.space and self.space.prepare(embeddings.items, embeddings.speech_seconds, groups)

    def forward(self, scores: Iterator[Tensor], models: Any, tests: Any, pairs: Pairs) -> Tensor:
        raw = torch.stack([column.to(self.fusion.output) for column in islice(scores, self.score_count)], -1)
        (models, model_points), (tests, test_points) = models, tests
        ratios = self.fusion(raw, models, tests, pairs)
        if self.space:
            measures = self.space.measure(model_points, test_points, pairs)
            nearness = (self.usual_distance - measures.distance).clamp(0, 1)
            inflation = self.discounts_shift * (_SHIFT_COST + measures.length) * measures.shift
            return ratios + self.fusion.trust * (nearness - inflation).to(ratios)
        if self.domain_weights is None:
            return ratios
        terms = torch.cat([ratios[..., None], raw], -1)
        wide, narrow = (terms @ self.domain_weights[:, :-1].T + self.domain_weights[:, -1]).unbind(-1)
        is_narrow = torch.maximum(*sides(models[:, IS_NARROW], tests[:, IS_NARROW], pairs)) > 0
        familiarity = torch.minimum(*sides(models[:, FAMILIARITY], tests[:, FAMILIARITY], pairs))
        return ratios.lerp(narrow.where(is_narrow, wide), familiarity)

    def _sizes(self) -> Sizes:
        return {"V": self.score_count}

    def fits(self, dimensions: list[int]) -> bool:
        is_of_these = all(dimensions) and sum(dimensions) == len(self.fusion.traits.origin)
        return is_of_these and (self.space is None or self.space.fits(dimensions))


class GenderRouter(_Nesting):
    """A trial is scored by the part for its enrolment's gender: that of the label, or else of the likelier UBM."""

    parts: Sequence[Combiner]

    def __post_init__(self) -> None:
        require(len(self.parts) == len(GENDERS), "routing by gender needs one part for each")

    def measures(self, embedders: Sequence[Embedder]) -> list[Embedder]:
        return list(filter(None, (embedders[views][0].likelihood for views in self.ranges)))

    def prepare(self, embeddings: Embeddings, groups: Tensor | None) -> Any:
        return group_means(embeddings.routing, groups)[0], self._prepare_parts(embeddings, groups)

    def forward(self, scores: Iterator[Tensor], models: Any, tests: Any, pairs: Pairs) -> Tensor:
        if models[0].shape[1] != len(GENDERS) or models[0].isnan().any():
            raise InputError("a gender-dependent model needs audio to enrol from, or spk2gender beside the embeddings")
        is_first = models[0].argmax(1) == 0
        first, second = self._part_scores(scores, models[1], tests[1], pairs)
        return first.where(is_first[pairs[0]] if pairs else is_first[:, None], second)


def within_one_domain(combiner: Combiner) -> Combiner:
    """For recordings that all share a shift, which then says nothing about any two of them."""
    if isinstance(combiner, _Nesting):
        return combiner.replace(parts=[within_one_domain(part) for part in combiner.parts])
    return combiner.replace(discounts_shift=False) if isinstance(combiner, FusedScores) else combiner


def with_genders(embeddings: Embeddings, genders: Sequence[str | None]) -> Embeddings:
    """A label outweighs the UBMs' guess. Bare vectors have no guess, and so need a label for every utterance."""
    labels = torch.tensor([[gender == known for known in GENDERS] for gender in genders]).to(embeddings.conditions)
    if embeddings.routing.shape[1]:
        return Embeddings(embeddings.items, embeddings.conditions, embeddings.routing + 1e6 * labels)
    return Embeddings(embeddings.items, embeddings.conditions, labels) if all(genders) else embeddings
