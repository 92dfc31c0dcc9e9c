"""Score a list of trials with a stored model.

python -m ivector_torch.score model=RUN/model data.eval=EVAL data.trials=FILE out=DIR
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.apply import score
        from ivector_torch.pipeline.config import ScoreConfig

    run_command("score", __doc__, ScoreConfig, score)
