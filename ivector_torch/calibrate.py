"""Make a model's scores log-likelihood ratios in your domain, from a few labelled trials. It writes DIR/model.

python -m ivector_torch.calibrate model=RUN/model data.eval=DEV out=DIR
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.apply import calibrate
        from ivector_torch.pipeline.config import CalibrateConfig

    run_command("calibrate", __doc__, CalibrateConfig, calibrate)
