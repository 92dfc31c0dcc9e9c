"""Scoring embeddings with a whole system: enrolled speakers against tests, and all pairs for clustering."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.calibration import NO_EVIDENCE
from ivector_torch.backend.scorer import Pairs, group_means, sides
from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import spans
from ivector_torch.frontend import band
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.views import FusedScores, Prepared, WeightedSum

if TYPE_CHECKING:
    from ivector_torch.model.system import IVectorSystem

_BLOCK_ROWS = 512


class SpeakerModels(NamedTuple):
    """Enrolled speakers, ready to be scored any number of times."""

    of_subsystems: list[Prepared]
    of_combiner: Any
    of_ceiling: tuple[Tensor, Tensor] | None
    has_unknown_band: Tensor  # [models]
    is_empty: Tensor  # [models]
    groups: Tensor | None  # each row's model, if the rows are single recordings whose scores are pooled
    of_domain: Any = None  # if the system is adapted


def enroll_speakers(system: "IVectorSystem", embeddings: Embeddings, groups: Tensor | None) -> SpeakerModels:
    is_empty = embeddings.is_empty
    if groups is not None and is_empty.any():  # an empty recording counts only for a speaker who has no other
        kept = ~is_empty | (group_means(is_empty[:, None].float(), groups)[0][groups, 0] == 1)
        embeddings, groups, is_empty = embeddings[kept], groups[kept.to(groups.device)], is_empty[kept]
    shares, sizes = group_means(torch.stack([has_unknown_band(system, embeddings), is_empty], 1).float(), groups)
    pooled, merged = (groups, None) if system.pools_enrolments and sizes.max() > 1 else (None, groups)
    prepared = [view.enroll(items, merged) for view, items in zip(system.subsystems, embeddings.items, strict=True)]
    unknown_band, is_empty = (shares > 0).T
    of_combiner, ceiling = system.combiner.prepare(embeddings, merged), system.ceiling
    of_ceiling = ceiling.space.prepare(embeddings.items, embeddings.speech_seconds, merged) if ceiling else None
    return SpeakerModels(prepared, of_combiner, of_ceiling, unknown_band, is_empty, pooled)


def score_trials(system: "IVectorSystem", models: SpeakerModels, tests: Embeddings, pairs: Pairs) -> Tensor:
    """The combiner's scores, which hold any calibration, under the guard: the ceiling, or else that on the band."""

    def score_rows(wanted: Pairs) -> Tensor:
        views = zip(system.subsystems, models.of_subsystems, tests.items, strict=True)
        columns = (column for view, rows, items in views for column in view.scores(rows, view.probe(items), wanted))
        scores = system.combiner(columns, models.of_combiner, system.combiner.prepare(tests, None), wanted)
        if system.ceiling is None or not system.calibrated_for:  # it limits ratios, also while they are fine-tuned
            return scores
        tested = system.ceiling.space.prepare(tests.items, tests.speech_seconds)
        return system.ceiling(scores, models.of_ceiling, tested, wanted)

    groups = models.groups
    scores = score_rows(pairs) if groups is None else _pooled_scores(score_rows, groups.to(system.device), pairs)

    narrow, empty = (models.has_unknown_band, has_unknown_band(system, tests)), (models.is_empty, tests.is_empty)
    if torch.cat(narrow).any() and system.calibrated:
        scores = band.without_confidence(scores, torch.logical_or(*sides(*narrow, pairs)))
    if torch.cat(empty).any():
        scores = scores.masked_fill(torch.logical_or(*sides(*empty, pairs)), NO_EVIDENCE)
    return scores


@torch.no_grad()
def score_one(system: "IVectorSystem", enrolled: Embeddings, test: Embeddings) -> float:
    """One test against the one speaker of all the `enrolled` utterances."""
    score = float(system.score(system.enroll(enrolled, torch.zeros(len(enrolled), dtype=torch.long)), test))
    if not math.isfinite(score):
        raise InputError("the score is not finite: the model's weights are out of range")
    return score


def _pooled_scores(score_recordings: Callable[[Pairs], Tensor], groups: Tensor, pairs: Pairs) -> Tensor:
    """[speakers, tests], or the scores of some `pairs` of them. `groups` gives each recording's speaker.

    A speaker gets the mean of their recordings' scores. PLDA's own rule takes the recordings for independent, and so
    grows ever surer of a channel that they share with a stranger.
    """
    if pairs is None:
        return group_means(score_recordings(None), groups)[0]
    sizes = groups.bincount()
    trials = torch.repeat_interleave(sizes[pairs[0]])  # each trial, once for every recording of its speaker
    ranks = torch.arange(len(trials), device=trials.device) - torch.searchsorted(trials, trials)
    recordings = groups.argsort(stable=True)[(sizes.cumsum(0) - sizes)[pairs[0]][trials] + ranks]
    return group_means(score_recordings((recordings, pairs[1][trials]))[:, None], trials)[0][:, 0]


def is_fused(system: "IVectorSystem") -> bool:
    """Whether its calibration was learned through simulated channels."""
    return any(isinstance(part, FusedScores) for part in system.combiner.modules())


def marked_calibrated(system: "IVectorSystem", calibrated: bool = True) -> "IVectorSystem":
    return system.replace(calibrated_for=system.fingerprint() if calibrated else "")


def recalibrated(system: "IVectorSystem", scale: float, offset: float) -> "IVectorSystem":
    """The system whose scores are scale × this one's + offset, and count as log-likelihood ratios."""
    return marked_calibrated(system.replace(combiner=WeightedSum.of([scale], offset, [system.combiner])))


def with_known_bands(system: "IVectorSystem", bands: Tensor) -> "IVectorSystem":
    """The system that also vouches for `bands` [N], because it was adapted or calibrated on them."""
    if bands.isnan().any():
        return system
    return system.replace(least_known_band=min(band.least_known_band(bands), band_limit(system)))


def has_unknown_band(system: "IVectorSystem", embeddings: Embeddings) -> Tensor:
    """Which recordings [N] are narrower than the audio that the system has seen. An unmeasured band is NaN."""
    return embeddings.bands <= (0 if embeddings.bands.isnan().all() else band_limit(system))


def band_limit(system: "IVectorSystem") -> float:
    if system.least_known_band is not None:
        return system.least_known_band
    edges = [frontend.highest_frequency for embedder in system.embedders for frontend in embedder.frontends]
    return band.least_known_band(torch.tensor([max(edges or [system.sample_rate / 2])]))


def pair_scores(system: "IVectorSystem", embeddings: Embeddings) -> Tensor:
    """The upper triangle of all scores, row by row, on the CPU. The guard on unknown bands is left out."""
    unguarded, rows = system.replace(least_known_band=0.0), []
    for block in spans(len(embeddings), _BLOCK_ROWS):
        scores = unguarded.score(unguarded.enroll(embeddings[block]), embeddings[block.start :])
        rows.append(scores[torch.ones_like(scores, dtype=torch.bool).triu(1)].float().cpu())
    return torch.cat(rows)
