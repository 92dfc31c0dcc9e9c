"""Say which enrolled speaker a recording is of, if any.

python -m ivector_torch.identify model=RUN/model speakers=FILE test=B.wav
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.config import IdentifyConfig
        from ivector_torch.pipeline.listening import identify

    run_command("identify", __doc__, IdentifyConfig, identify)
