"""Score a list of trials, and measure the errors if the list has a key.

ivector-torch score model=run/model data.eval=eval data.trials=trials out=scored
"""

from collections.abc import Mapping

from ivector_torch.commands import outputs
from ivector_torch.commands.job import JobOptions, notes_on, open_job
from ivector_torch.commands.outputs import Outcome, fingerprint, required
from ivector_torch.core.options import option_set
from ivector_torch.evaluation.metrics import MetricOptions, summarize
from ivector_torch.evaluation.report import Result
from ivector_torch.model.system import IVectorSystem
from ivector_torch.training.backends import are_pretrained, plain_cosine
from ivector_torch.training.trials import TrialOptions, TrialSet


@option_set
class EvalData(TrialOptions):
    eval: str | None = None  # the audio to run on: a folder, a Kaldi directory, a manifest or embeddings


@option_set
class Config(JobOptions):
    data: EvalData = EvalData()
    metrics: MetricOptions = MetricOptions()


def run(config: Config) -> Outcome:
    data = required(config.data.eval, "data.eval", "the audio to score")
    with open_job(config) as job:
        tests, notes = TrialSet.read(data, config.data, job.run, job.system.gender_dependent), notes_on(job.system)
        inputs = fingerprint_of(tests), config.metrics
        job.claim_results("score", (*outputs.RESULT_FILES, outputs.SKIPPED), *inputs, reads=[data, config.data.trials])
        job.console.say(*notes)
        results = evaluate_systems(tests, {"result": job.system}, config.metrics)
        if not job.leads:
            return None
        job.out.list_skipped(tests.dataset.problems.values())
        return job.out.publish(tests.protocol.trials, results, notes)


def fingerprint_of(tests: TrialSet) -> str:
    return fingerprint(tests.dataset.key, *tests.protocol[1:])


def evaluate_systems(tests: TrialSet, systems: Mapping[str, IVectorSystem], options: MetricOptions) -> list[Result]:
    """Each named system's scores, with metrics if the trials have a key. Others' embeddings also get their cosine."""
    final = list(systems.values())[-1]
    if tests.protocol.trials.labels is not None and are_pretrained(final.embedders):
        systems = {outputs.COSINE: plain_cosine(final), **systems}
    scores, trials = dict(zip(systems, tests.score(list(systems.values())), strict=True)), tests.protocol.trials
    console = tests.dataset.run.console
    if trials.labels is None or not tests.dataset.run.world.leads:
        console.say("The trials have no key, so there are no metrics.")
        return [Result(name, values, {}) for name, values in scores.items()]
    with console.stage("metrics"):
        speakers = tests.protocol.speaker_numbers()
        return [Result(name, values, summarize(values, trials, options, speakers)) for name, values in scores.items()]
