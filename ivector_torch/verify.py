"""Say whether two recordings are of the same speaker.

python -m ivector_torch.verify model=RUN/model enroll=A.wav test=B.wav prior=0.5
python -m ivector_torch.verify model=RUN/model speakers=FILE enroll=NAME test=B.wav
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.config import VerifyConfig
        from ivector_torch.pipeline.listening import verify

    run_command("verify", __doc__, VerifyConfig, verify)
