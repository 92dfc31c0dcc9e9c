"""A corpus with its trials: checked before any long work, then scored by one or more systems."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ivector_torch.errors import InputError, first_few
from ivector_torch.evaluation.report import Result
from ivector_torch.evaluation.summary import MetricOptions, require_both_kinds, summarize
from ivector_torch.io.corpus import Corpus, read_corpus, read_enrollment, with_channel
from ivector_torch.io.table import listed
from ivector_torch.io.trials import all_pairs, read_trials
from ivector_torch.pipeline.config import EvalData
from ivector_torch.pipeline.evidence import dataset_for, gather_evidence
from ivector_torch.pipeline.run import Run
from ivector_torch.system import Evidence, IVectorSystem
from ivector_torch.trials import Categories, Trials


@dataclass(frozen=True)
class EvaluationSet:
    corpus: Corpus  # only the utterances that the trials use
    trials: Trials
    models: list[list[int]]  # for each enrolment id, its utterances' positions in the corpus
    tests: list[int]

    @staticmethod
    def read(data: EvalData, genders: bool) -> "EvaluationSet":
        assert data.eval
        corpus = read_corpus(Path(data.eval).expanduser(), data, genders=genders)
        folder = corpus.folder
        enrolled = read_enrollment(folder / "enroll") if (folder / "enroll").is_file() else {}
        if data.trials or (folder / "trials").is_file():
            trials = read_trials(Path(data.trials).expanduser() if data.trials else folder / "trials")
        elif all(u.speaker is not None for u in corpus.utterances):
            trials = all_pairs([u.id for u in corpus.utterances], [u.speaker or "" for u in corpus.utterances], folder)
            enrolled = {}
        else:
            raise InputError(
                f"{folder}: has no file 'trials', and no speaker labels to make pairs from. Set data.trials"
            )
        if trials.labels is not None:
            require_both_kinds(trials)

        known = {listed(utterance.id): utterance for utterance in corpus.utterances}
        if len(known) < len(corpus.utterances):
            twice = next(u.id for u in corpus.utterances if known[listed(u.id)] is not u)
            raise InputError(f"{folder}: {twice!r} and {known[listed(twice)].id!r} are the same id in a list")
        for name in (*trials.test.names, *trials.enroll.names, *(n for names, _ in enrolled.values() for n in names)):
            # a NIST side of a two-channel recording
            if name not in known and name.endswith(("_a", "_b")) and (call := known.get(name[:-2])):
                known[name] = with_channel(call._replace(id=name), "ab".index(name[-1]))
        _require_known(
            trials, corpus.path, [(trials.enroll, known.keys() | enrolled.keys()), (trials.test, set(known))]
        )
        members = [enrolled[name][0] if name in enrolled else [name] for name in trials.enroll.names]
        for model, names in zip(trials.enroll.names, members, strict=True):
            if missing := [name for name in names if name not in known]:
                raise InputError(f"{enrolled[model][1]}: {folder} has no utterance {first_few(missing)}")
        used = {name for names in members for name in names} | set(trials.test.names)
        positions = {name: position for position, name in enumerate(name for name in known if name in used)}
        return EvaluationSet(
            corpus.subset(known[name] for name in positions),
            trials,
            [[positions[name] for name in names] for names in members],
            [positions[name] for name in trials.test.names],
        )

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
            speakers = self._speakers()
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

    def _speakers(self) -> tuple[np.ndarray, np.ndarray] | None:
        speakers = [utterance.speaker for utterance in self.corpus.utterances]
        if None in speakers or len(set(speakers)) in (1, len(speakers)):  # Kaldi's stand-ins for unknown speakers
            return None
        numbers = np.unique(np.array(speakers), return_inverse=True)[1]
        return numbers[[model[0] for model in self.models]], numbers[self.tests]


def _require_known(trials: Trials, folder: Path, sides: list[tuple[Categories, set[str]]]) -> None:
    unknown = [np.array([name not in known for name in side.names]) for side, known in sides]
    if not any(flags.any() for flags in unknown):
        return
    affected = [flags[side.codes] for flags, (side, _) in zip(unknown, sides, strict=True)]
    trial = int((affected[0] | affected[1]).argmax())
    side = sides[0 if affected[0][trial] else 1][0]
    names = {name for side, known in sides for name in side.names if name not in known}
    raise InputError(
        f"{trials.place(trial)}: the id {side.names[side.codes[trial]]!r} is not in {folder}, whose ids look like "
        f"{min(sides[1][1])!r}. Unknown ids: {len(names):,}, in {int((affected[0] | affected[1]).sum()):,} "
        f"of {len(trials):,} trials"
    )
