"""The trials of a corpus: scoring them with one or more systems, and calibrating a system on labelled ones."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ivector_torch.backend import fit_calibration
from ivector_torch.backend.calibration import NO_EVIDENCE, speaker_folds
from ivector_torch.core.errors import InputError, NoSpeech, first_few
from ivector_torch.core.options import as_tuple, option_set
from ivector_torch.core.trials import Label
from ivector_torch.evaluation import DetectionCurve
from ivector_torch.evaluation.metrics import linked_speakers, require_both_kinds
from ivector_torch.io.lists.corpus import ReadingOptions
from ivector_torch.io.lists.protocol import Protocol, read_protocol
from ivector_torch.model.domain import suited_to
from ivector_torch.model.scoring import has_unknown_band, recalibrated, with_known_bands
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Combiner, WeightedSum
from ivector_torch.runs.dataset import Dataset, require_mostly_usable
from ivector_torch.runs.passes import EmbeddedCorpus, embed_for
from ivector_torch.runs.run import Run

_SPLITS = 10  # of the speakers into two halves, each of which is held out once
_TRIALS_PER_KIND = 20_000  # a sample that is enough to judge a calibration by
_MANY_SPEAKERS = 20  # with fewer, the trials cannot show that a calibrated system should be more confident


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
            examples = first_few([trials.describe(trial) for trial in bad[:6]])
            raise InputError(f"{len(bad):,} trials have no finite score: {examples}")
        return scores


class LabelledScores(NamedTuple):
    scores: np.ndarray
    is_target: np.ndarray
    speakers: np.ndarray  # [trials, 2]

    def at(self, rows: np.ndarray) -> "LabelledScores":
        return LabelledScores(*(column[rows] for column in self))

    def cllr(self, scale: float = 1.0, offset: float = 0.0) -> float:
        return DetectionCurve(scale * self.scores + offset, self.is_target).cllr()


class Recalibration(NamedTuple):
    scale: float
    offset: float
    speakers: int
    held_out_cllr: list[float] | None  # before and after; None if the speakers are too few to hold any out


def calibrate(system: IVectorSystem, tests: TrialSet, prior: float) -> IVectorSystem:
    trials, console = tests.protocol.trials, tests.dataset.run.console
    is_target = require_both_kinds(trials) == Label.TARGET
    (corpus,) = tests.embed([system])
    system = suited_to(system, corpus.embeddings)  # outside an adapted system's domain, its calibration does not apply
    known = with_known_bands(system.replace(pools_enrolments=True), corpus.embeddings.bands)
    # On a band that the system had not seen, its own calibration is nothing to hold on to.
    was_unknown, is_unknown = has_unknown_band(system, corpus.embeddings), has_unknown_band(known, corpus.embeddings)
    is_trusted = system.calibrated and was_unknown.equal(is_unknown)
    if tests.dataset.problems:
        console.say(f"{len(tests.dataset.problems):,} recordings hold no speech, and their trials are left out.")
    enroll, test = tests.protocol.speaker_numbers() or linked_speakers(trials)
    speakers = np.stack([enroll[trials.enroll.codes], test[trials.test.codes]], 1)[trials.bona_fide]
    has_speech = ~tests.lacks_speech(corpus)[trials.bona_fide]

    def scored_by(combiner: Combiner) -> LabelledScores:
        unguarded = known.replace(combiner=combiner, ceiling=None)  # the ceiling comes after any calibration
        return LabelledScores(tests.scores_of(unguarded, corpus)[trials.bona_fide], is_target, speakers).at(has_speech)

    if not system.calibrated and isinstance(total := system.combiner, WeightedSum) and len(total.parts) > 1:
        # Systems that were put side by side, as a network is beside i-vectors, first get their weights.
        alone = [scored_by(total.replace(weights=row)) for row in torch.eye(len(total.parts)).to(total.weights)]
        columns = torch.from_numpy(np.stack([part.scores for part in alone], 1))
        fused = fit_calibration(columns, torch.from_numpy(alone[0].is_target), prior)
        known = known.replace(combiner=total.replace(weights=fused.weights.clamp_min(0).to(total.weights)))
    change = recalibrate(scored_by(known.combiner), prior, is_trusted)
    if (change.scale, change.offset) == (1, 0):
        console.say(f"These {change.speakers} speakers do not show that another calibration is better, so it stays.")
    else:
        console.say(f"Scores become {change.scale:.4g} × score {change.offset:+.4g}.")
    if change.held_out_cllr:
        console.say("Cllr on held-out speakers: {:.3f} before, {:.3f} after.".format(*change.held_out_cllr))
    else:
        console.say("There are too few speakers to hold any out, so the calibration is untested. It takes four.")
    result = recalibrated(known, change.scale, change.offset)
    result.info["calibration"] = change._asdict()
    result.info.pop("threshold", None)  # it was of the old scale
    return result


def recalibrate(trials: LabelledScores, prior: float, is_calibrated: bool) -> Recalibration:
    """A calibrated system changes only by as much of the fitted map as gains clearly on held-out speakers."""
    if not 0 < prior < 1:
        raise InputError(f"prior={prior}: must lie between 0 and 1")
    speakers = np.unique(trials.speakers[trials.is_target])
    is_cautious = is_calibrated and len(speakers) < _MANY_SPEAKERS
    scale, offset = _fit(trials, prior, is_cautious)
    if scale <= 0:
        raise InputError("the targets score no higher than the non-targets, so there is nothing to calibrate")
    shares = np.array([0, 0.25, 0.5, 0.75, 1] if is_calibrated else [0, 1])
    costs = []  # [folds, shares]
    for training, held in _folds(trials, speakers):
        fold_scale, fold_offset = _fit(training, prior, is_cautious)
        costs.append([held.cllr(1 + share * (fold_scale - 1), share * fold_offset) for share in shares])
    if not costs:  # only a calibration that is worse than saying nothing is replaced on so little evidence
        share = float(not is_calibrated or trials.cllr() > 1)
        return Recalibration(1 + share * (scale - 1), share * offset, len(speakers), None)
    gains = np.array(costs)[:, :1] - costs
    doubt = gains.std(0) * min(1.0, _MANY_SPEAKERS / 2 / len(speakers))
    best = int((gains.mean(0) - doubt).argmax()) if is_calibrated else 1
    share, before_and_after = float(shares[best]), np.mean(costs, 0)[[0, best]].tolist()
    return Recalibration(1 + share * (scale - 1), share * offset, len(speakers), before_and_after)


def _fit(trials: LabelledScores, prior: float, is_cautious: bool) -> tuple[float, float]:
    fitted = fit_calibration(torch.from_numpy(trials.scores), torch.from_numpy(trials.is_target), prior)
    scale, offset = float(fitted.weights), float(fitted.offset)
    excess = max(1.0, scale) if is_cautious else 1.0  # the threshold stays where it was fitted
    return scale / excess, offset / excess


def _folds(trials: LabelledScores, speakers: np.ndarray) -> list[tuple[LabelledScores, ...]]:
    """Training and held-out trials that share no speaker."""
    random = np.random.default_rng(0)
    folds: list[tuple[LabelledScores, ...]] = []
    kinds = (np.flatnonzero(trials.is_target == kind) for kind in (True, False))
    trials = trials.at(np.concatenate([random.choice(rows, min(len(rows), _TRIALS_PER_KIND), False) for rows in kinds]))
    # Those with target trials are listed twice, so that each half gets its share of them.
    listed = torch.from_numpy(np.concatenate([np.arange(trials.speakers.max() + 1), speakers]))
    for seed in range(_SPLITS):
        halves = [trials.at(held.numpy()[trials.speakers].all(1)) for held in speaker_folds(listed, 2, seed)]
        if all(0 < half.is_target.sum() < len(half.scores) for half in halves):
            folds += itertools.permutations(halves, 2)
    return folds
