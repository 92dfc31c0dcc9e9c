"""Scoring the trials of a corpus with one or more systems."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ivector_torch.core.errors import InputError, NoSpeech, first_few
from ivector_torch.core.options import as_tuple, option_set
from ivector_torch.evaluation.summary import require_both_kinds
from ivector_torch.io.lists.corpus import ReadingOptions
from ivector_torch.io.lists.protocol import Protocol, read_protocol
from ivector_torch.model.scoring import NO_EVIDENCE
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset, require_mostly_usable
from ivector_torch.runs.passes import EmbeddedCorpus, embed_for
from ivector_torch.runs.run import Run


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
        lists = [Path(name).expanduser() for name in as_tuple(options.enroll)]
        protocol = read_protocol(Path(path).expanduser(), options, trials, lists, genders)
        if protocol.trials.labels is not None:
            require_both_kinds(protocol.trials)
        return TrialSet(protocol, Dataset.of("data.eval", protocol.corpus, run))

    def embed(self, systems: Sequence[IVectorSystem]) -> list[EmbeddedCorpus]:
        """From one pass over the audio. An unusable recording is an error, unless it only lacks speech.

        No detector finds all faint speech, and one miss should not cost a whole evaluation.
        """
        self._require_readable()
        embedded = embed_for(systems, self.dataset)
        self._require_readable()
        require_mostly_usable(self.dataset.name, len(embedded[0].utterances), self.dataset.problems)
        return embedded

    def _require_readable(self) -> None:
        faults = {name: cause for name, cause in self.dataset.problems.items() if not isinstance(cause, NoSpeech)}
        dataclasses.replace(self.dataset, problems=faults).require_all_usable()

    def score(self, systems: Sequence[IVectorSystem]) -> list[np.ndarray]:
        """Each system's score of every trial."""
        embedded = self.embed(systems)
        with self.dataset.run.console.stage("scoring"):
            return [self.scores_of(system, corpus) for system, corpus in zip(systems, embedded, strict=True)]

    def lacks_speech(self, corpus: EmbeddedCorpus) -> np.ndarray:
        """Which trials have no speech on one side."""
        (listed, trials, models, tests), ids = self.protocol, {utterance.id for utterance in corpus.utterances}
        has_speech = np.array([utterance.id in ids for utterance in listed.utterances])
        can_enrol = np.array([has_speech[model].any() for model in models])
        return ~(can_enrol[trials.enroll.codes] & has_speech[tests][trials.test.codes])

    def scores_of(self, system: IVectorSystem, corpus: EmbeddedCorpus) -> np.ndarray:
        """A trial with no speech on one side gets a weak ratio, or from an uncalibrated system the lowest score."""
        (listed, trials, models, tests), device = self.protocol, system.device
        row_of = {utterance.id: row for row, utterance in enumerate(corpus.utterances)}
        rows = [row_of.get(utterance.id, -1) for utterance in listed.utterances]
        # Any row may stand in for a missing one, since those scores are replaced below.
        members = [[rows[position] for position in model if rows[position] >= 0] or [-1] for model in models]
        groups = torch.repeat_interleave(torch.tensor([len(model) for model in members], device=device))
        enrolled = system.enroll(corpus.embeddings[torch.tensor([row for model in members for row in model])], groups)
        tested = corpus.embeddings[torch.tensor([rows[position] for position in tests])]
        enroll, test = (torch.as_tensor(side.codes, device=device).long() for side in (trials.enroll, trials.test))
        scores = system.score(enrolled, tested, (enroll, test)).float().cpu().numpy()
        if -1 in rows:
            scores[self.lacks_speech(corpus)] = NO_EVIDENCE if system.calibrated else scores.min()
        if len(bad := np.flatnonzero(~np.isfinite(scores))):
            raise InputError(
                f"{len(bad):,} trials have no finite score: {first_few([trials.describe(i) for i in bad[:6]])}"
            )
        return scores
