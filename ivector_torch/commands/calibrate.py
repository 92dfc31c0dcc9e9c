"""Make a model's scores log-likelihood ratios for your audio, from a few labelled speakers.

ivector-torch calibrate model=run/model data.eval=labelled out=calibrated
"""

from ivector_torch.commands.job import JobOptions, open_job
from ivector_torch.commands.outputs import RESULT_FILES, Claim, fingerprint, required
from ivector_torch.commands.score import EvalData, fingerprint_of
from ivector_torch.core.options import Probability, option_set
from ivector_torch.store import models
from ivector_torch.training.trials import TrialSet, calibrate


@option_set
class Config(JobOptions):
    data: EvalData = EvalData()
    prior: Probability = 0.1  # of a target: the operating point at which the calibration is best


def run(config: Config) -> None:
    data = required(config.data.eval, "data.eval", "labelled audio from where the system will run")
    with open_job(config) as job:
        tests = TrialSet.read(data, config.data, job.run, job.system.gender_dependent)
        inputs = fingerprint("calibrate", models.checksum(job.model), fingerprint_of(tests), config.prior)
        job.claim(Claim("calibrate", inputs, RESULT_FILES, [job.model, data], inputs, stores_model=True))
        calibrated = calibrate(job.system, tests, config.prior)
        if job.leads:
            job.out.commit(calibrated)
