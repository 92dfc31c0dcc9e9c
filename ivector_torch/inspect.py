"""Describe a stored model, or a data set and its unusable files.

python -m ivector_torch.inspect model=RUN/model
python -m ivector_torch.inspect data.eval=DATA
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.config import InspectConfig
        from ivector_torch.pipeline.describe import inspect

    run_command("inspect", __doc__, InspectConfig, inspect)
