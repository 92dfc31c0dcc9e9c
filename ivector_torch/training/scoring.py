"""Scoring the trials of a corpus with one or more systems."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.options import as_tuple, option_set
from ivector_torch.evaluation.summary import require_both_kinds
from ivector_torch.io.corpus import ReadingOptions
from ivector_torch.io.protocol import Protocol, read_protocol
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import embed_for
from ivector_torch.runs.run import Run
from ivector_torch.systems.embeddings import Embeddings
from ivector_torch.systems.verifier import Verifier


@option_set
class TrialOptions(ReadingOptions):
    trials: str | None = None  # the list of trials. None: the file `trials` beside the data, or else all pairs
    enroll: tuple[str, ...] | str = ()  # one or more lists of each model's utterances; by default the file `enroll`


class TrialSet(NamedTuple):
    protocol: Protocol
    dataset: Dataset  # of the utterances that the trials use

    @staticmethod
    def read(path: str | Path, options: TrialOptions, run: Run, genders: bool) -> "TrialSet":
        trials = Path(options.trials).expanduser() if options.trials else None
        lists = [Path(one).expanduser() for one in as_tuple(options.enroll)]
        protocol = read_protocol(Path(path).expanduser(), options, trials, lists, genders)
        if protocol.trials.labels is not None:
            require_both_kinds(protocol.trials)
        return TrialSet(protocol, Dataset.of("data.eval", protocol.corpus, run))

    def score(self, systems: Sequence[Verifier]) -> list[np.ndarray]:
        """Each system's score of every trial, from one pass over the audio. An unusable recording is an error."""
        self.dataset.require_all_usable()
        embedded = embed_for(systems, self.dataset)
        self.dataset.require_all_usable()
        with self.dataset.run.console.stage("scoring"):
            return [self._scores(system, own.embeddings) for system, own in zip(systems, embedded, strict=True)]

    def _scores(self, system: Verifier, embeddings: Embeddings) -> np.ndarray:
        (_, trials, models, tests), device = self.protocol, system.device
        members = torch.tensor([position for model in models for position in model], device=device)
        groups = torch.repeat_interleave(torch.tensor([len(model) for model in models], device=device))
        enroll, test = (torch.as_tensor(side.codes, device=device).long() for side in (trials.enroll, trials.test))
        enrolled, tested = system.enroll(embeddings[members], groups), embeddings[torch.tensor(tests, device=device)]
        scores = system.score(enrolled, tested, (enroll, test)).float().cpu().numpy()
        if len(bad := np.flatnonzero(~np.isfinite(scores))):
            raise InputError(
                f"{len(bad):,} trials have no finite score: {first_few([trials.describe(i) for i in bad[:6]])}"
            )
        return scores
