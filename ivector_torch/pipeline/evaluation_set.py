"""A corpus with its trials, scored by one or more systems."""

from pathlib import Path

import numpy as np
import torch

from ivector_torch.errors import InputError, first_few
from ivector_torch.evaluation.report import Result
from ivector_torch.evaluation.summary import MetricOptions, require_both_kinds, summarize
from ivector_torch.io.protocol import Protocol, read_protocol
from ivector_torch.pipeline.config import EvalData
from ivector_torch.pipeline.evidence import dataset_for, gather_evidence
from ivector_torch.pipeline.fingerprints import fingerprint, utterances_fingerprint
from ivector_torch.pipeline.outputs import as_tuple
from ivector_torch.pipeline.run import Run
from ivector_torch.system import Evidence, IVectorSystem


class EvaluationSet(Protocol):
    @staticmethod
    def read(data: EvalData, genders: bool) -> "EvaluationSet":
        assert data.eval
        trials = Path(data.trials).expanduser() if data.trials else None
        lists = [Path(path).expanduser() for path in as_tuple(data.enroll)]
        protocol = read_protocol(Path(data.eval).expanduser(), data, trials, lists, genders)
        if protocol.trials.labels is not None:
            require_both_kinds(protocol.trials)
        return EvaluationSet(*protocol)

    def fingerprint(self) -> str:
        return fingerprint(utterances_fingerprint(self.corpus.utterances), self.trials, self.models, self.tests)

    def score(self, systems: dict[str, IVectorSystem], options: MetricOptions, run: Run) -> list[Result]:
        """Each named system's scores, with metrics if the trials have a key. Only the leading process gets them."""
        console, listed_systems = run.console, list(systems.values())
        evidence = gather_evidence(dataset_for("data.eval", self.corpus, listed_systems, run), listed_systems)
        if not run.world.leads:
            return []
        with console.stage("scoring"):
            scores = {name: self._scores(systems[name], own) for name, own in zip(systems, evidence, strict=True)}
        if self.trials.labels is None:
            console.say("The trials have no key, so there are no metrics.")
            return [Result(name, values, {}) for name, values in scores.items()]
        with console.stage("metrics"):
            speakers = self.speaker_numbers()
            return [
                Result(name, values, summarize(values, self.trials, options, speakers))
                for name, values in scores.items()
            ]

    def _scores(self, system: IVectorSystem, evidence: Evidence) -> np.ndarray:
        device = system.device
        members = torch.tensor([position for model in self.models for position in model], device=device)
        groups = torch.repeat_interleave(torch.tensor([len(model) for model in self.models], device=device))
        tests = torch.tensor(self.tests, device=device)
        enroll, test = (
            torch.as_tensor(side.codes, device=device).long() for side in (self.trials.enroll, self.trials.test)
        )
        models = system.enroll(evidence.at(members), groups)
        scores = system.score(models, evidence.at(tests), (enroll, test)).float().cpu().numpy()
        if len(bad := np.flatnonzero(~np.isfinite(scores))):
            raise InputError(
                f"{len(bad):,} trials have no finite score: {first_few([self.trials.describe(i) for i in bad[:6]])}"
            )
        return scores
