"""Compute EER, detection costs and a report from a score file and its key.

python -m ivector_torch.evaluate scores=FILE data.trials=FILE out=DIR
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.evaluate import EvaluateConfig, evaluate

    run_command("evaluate", __doc__, EvaluateConfig, evaluate)
