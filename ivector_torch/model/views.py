"""Views: each is one chain from audio to scores, and covers another aspect of the voice. A system combines them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from ivector_torch.backend import PLDA, SVM, BaseNorm, Cosine, EmbeddingNorm, ScoreNorm, Scorer
from ivector_torch.backend.scorer import Items, Pairs, sides
from ivector_torch.core.model import Model, require
from ivector_torch.frontend import FrontendOptions
from ivector_torch.model.baselines import GMMUBM, JFA, SupervectorSVM
from ivector_torch.model.embedders import Embedder, FrameExtractor, Role, StatisticsExtractor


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
