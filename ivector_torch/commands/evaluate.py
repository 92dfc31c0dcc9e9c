"""Compute the EER, detection costs and a report from a score file and its key.

ivector-torch evaluate scores=scores.txt data.trials=trials out=evaluated
"""

from pathlib import Path

from ivector_torch.commands import outputs
from ivector_torch.commands.outputs import Claim, Outcome, OutputFolder, OutputOptions, fingerprint, required
from ivector_torch.core.options import option_set
from ivector_torch.evaluation.metrics import MetricOptions, summarize
from ivector_torch.evaluation.report import Result
from ivector_torch.io.atomic import followed
from ivector_torch.io.lists.trials import read_key_and_scores


@option_set
class KeyData:
    trials: str | None = None  # the key; None: the labels in the score file

    @property
    def key_path(self) -> Path | None:
        return Path(self.trials).expanduser() if self.trials else None


@option_set
class Config(OutputOptions):
    scores: str | None = None  # a file of lines 'enroll test score'
    data: KeyData = KeyData()
    metrics: MetricOptions = MetricOptions()


def run(config: Config) -> Outcome:
    scores_path = required(config.scores, "scores", "a file of lines 'enroll test score'")
    with OutputFolder(config.out, config.overwrite) as out:
        with out.console.stage("reading"):
            trials, scores = read_key_and_scores(config.data.key_path, scores_path)
        # Other scores in the folder would pass for the ones that these metrics describe.
        are_its_own = followed(scores_path) == followed(out.path / "scores.txt")
        files = outputs.METRIC_FILES if are_its_own else outputs.RESULT_FILES
        out.claim(Claim("evaluate", fingerprint(scores, trials, config.metrics), files, [scores_path]))
        with out.console.stage("metrics"):
            result = Result("result", scores, summarize(scores, trials, config.metrics))
        return out.publish(trials, [result], [])
