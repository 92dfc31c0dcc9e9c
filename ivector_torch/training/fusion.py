"""Training the fusion of a system's scores, on held-out speakers of the source and of its copies."""

from collections.abc import Callable
from itertools import chain, islice

import torch
from torch import Tensor

from ivector_torch.adaptation.augmentation import is_close
from ivector_torch.backend.fusion import fit_fusion
from ivector_torch.backend.fusion_trials import Recordings, Trials, held_out_trials
from ivector_torch.backend.held_out import sessions_of
from ivector_torch.backend.labels import number_speakers
from ivector_torch.core.parallel import map_blocks
from ivector_torch.frontend.views import View
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import EmbeddedCorpus
from ivector_torch.systems.combiners import FusedScores
from ivector_torch.systems.subsystem import Subsystem, scores_among
from ivector_torch.training.recipe import Recipe


def train_fusion(
    source: Dataset,
    corpus: EmbeddedCorpus,
    roles: list[View],
    fit_subsystems: Callable[[EmbeddedCorpus], list[Subsystem]],
    recipe: Recipe,
) -> FusedScores | None:
    """None if the speakers are too few to hold any out."""
    recordings, vectors = _labels(source, corpus), torch.cat(corpus.embeddings.items, 1)
    scores, folds, console = [], [], source.run.console
    with console.stage(f"calibration, {source.name}", recipe.calibration_folds):
        for is_training, trials in islice(held_out_trials(recordings, vectors, recipe.seed), recipe.calibration_folds):
            parts = fit_subsystems(corpus.at(is_training.nonzero()[:, 0]))
            scores.append(_raw_scores(parts, corpus, trials))
            folds.append(trials)
            console.advance()
        if not folds or not (trials := Trials(*map(torch.cat, zip(*folds, strict=True)))).are_of_both_answers:
            return None
        # A row for each score. A clean back end knows neither the telephone nor filters.
        uses = [
            (role.scores_wide_band, role.scores_narrow_band and not is_clean, role.is_robust and not is_clean)
            for role, part in zip(roles, parts, strict=True)
            for is_clean in range(len(part.scorers))
        ]
        routes, robust = torch.tensor(uses).T[:2], torch.tensor(uses)[:, 2]
        conditions = corpus.embeddings.conditions
        fusion = fit_fusion(vectors, conditions, recordings, trials, torch.cat(scores), routes, robust, recipe.seed)
    return FusedScores(fusion, len(roles))


def _labels(source: Dataset, corpus: EmbeddedCorpus) -> Recordings:
    assert source.augmentation and corpus.speakers is not None
    ids, (numbers, channels) = [one.id for one in corpus.utterances], corpus.channels.unique(return_inverse=True)
    close = torch.tensor([is_close(n, source.augmentation.rate, source.augmentation.seed) for n in numbers.tolist()])
    seconds = corpus.embeddings.speech_seconds.cpu()
    return Recordings(
        corpus.speakers, sessions_of(ids), number_speakers(ids), corpus.channels, close[channels], seconds
    )


def _raw_scores(parts: list[Subsystem], corpus: EmbeddedCorpus, trials: Trials) -> Tensor:
    """[trials, scorers]."""
    rows, positions = torch.stack([trials.enroll, trials.test]).unique(return_inverse=True)
    tested = corpus.embeddings[rows]
    enroll, test = positions.to(tested.conditions.device)

    def of_part(index: int) -> list[Tensor]:
        return [column.float() for column in scores_among([parts[index]], [tested.items[index]], (enroll, test))]

    return torch.stack(list(chain(*map_blocks(of_part, range(len(parts)), enroll.device))), 1)
