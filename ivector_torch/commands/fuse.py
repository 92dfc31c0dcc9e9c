"""Fuse several systems' score files into log-likelihood ratios.

ivector-torch fuse "scores=[a/dev.txt,b/dev.txt]" data.trials=dev.key "apply=[a/eval.txt,b/eval.txt]" out=fused
"""

from pathlib import Path

import numpy as np
import torch

from ivector_torch.backend import fit_calibration
from ivector_torch.commands import outputs
from ivector_torch.commands.evaluate import KeyData
from ivector_torch.commands.outputs import Claim, Outcome, OutputFolder, OutputOptions, fingerprint
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import Probability, as_tuple, option_set
from ivector_torch.core.trials import Label, Trials
from ivector_torch.evaluation.metrics import MetricOptions, require_both_kinds, summarize
from ivector_torch.evaluation.report import Result
from ivector_torch.io.lists.trials import read_key_and_scores, read_scored_trials, read_scores


@option_set
class Config(OutputOptions):
    scores: tuple[str, ...] | str = ()  # each system's scores of the keyed trials
    apply: tuple[str, ...] | str = ()  # the same systems' scores of other trials; by default `scores`
    data: KeyData = KeyData()
    prior: Probability = 0.1  # of a target: the operating point at which the fusion is best
    metrics: MetricOptions = MetricOptions()


def run(config: Config) -> Outcome:
    paths, others = ([Path(path).expanduser() for path in as_tuple(key)] for key in (config.scores, config.apply))
    if not paths or len(others) not in (0, len(paths)):
        raise InputError("scores must name one file per system, and apply, if it is given, as many")

    def all_systems(trials: Trials, first: np.ndarray, rest: list[Path]) -> torch.Tensor:
        return torch.from_numpy(np.stack([first, *(read_scores(path, trials) for path in rest)], 1))

    trials, first = read_key_and_scores(config.data.key_path, paths[0])
    is_target = torch.from_numpy(require_both_kinds(trials) == Label.TARGET)
    scores = all_systems(trials, first, paths[1:])
    fusion = fit_calibration(scores[trials.bona_fide], is_target, config.prior)
    terms = " ".join(f"{weight:+.4g} × {path}" for weight, path in zip(fusion.weights.tolist(), paths, strict=True))
    notes = [f"fused = {terms} {float(fusion.offset):+.4g}"]
    learnt_from = fingerprint(scores.numpy(), is_target.numpy(), config.prior)
    if others:
        trials, first = read_scored_trials(others[0])
        scores = all_systems(trials, first, others[1:])
    else:
        notes.append("The weights were fitted on these very trials, so the figures are optimistic.")
    fused = fusion(scores).float().numpy()
    with OutputFolder(config.out, config.overwrite) as out:
        inputs = fingerprint(learnt_from, scores.numpy(), trials, config.metrics)
        out.claim(Claim("fuse", inputs, outputs.RESULT_FILES, [*paths, *others]))
        out.console.say(*notes)
        metrics = {} if others else summarize(fused, trials, config.metrics)
        return out.publish(trials, [Result("fused", fused, metrics)], notes)
