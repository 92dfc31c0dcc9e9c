"""Add speakers to a file of enrolments, or remove them from it.

python -m ivector_torch.enroll model=RUN/model data.enroll=DATA speakers=FILE
python -m ivector_torch.enroll model=RUN/model data.enroll=A.wav name=alice speakers=FILE
python -m ivector_torch.enroll model=RUN/model remove=alice speakers=FILE
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.config import EnrollConfig
        from ivector_torch.pipeline.listening import enroll

    run_command("enroll", __doc__, EnrollConfig, enroll)
