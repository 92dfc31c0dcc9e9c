"""Fuse the score files of several systems into log-likelihood ratios, with weights learned on keyed trials.

python -m ivector_torch.fuse "scores=[DEV_A,DEV_B]" data.trials=DEV_KEY "apply=[EVAL_A,EVAL_B]" out=DIR
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.fuse import FuseConfig, fuse

    run_command("fuse", __doc__, FuseConfig, fuse)
