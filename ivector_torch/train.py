"""Train a speaker-verification system, and adapt it to a new domain with unlabelled audio.

python -m ivector_torch.train +adapt=iterative      (on the embedded synthetic corpus)
python -m ivector_torch.train data.train=SRC +adapt=auto data.adapt=NEW data.eval=EVAL out=RUN
python -m ivector_torch.train model=RUN/model +adapt=concat data.train=SRC data.adapt=NEW out=RUN2
"""

from ivector_torch.cli import chosen_keys, run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.config import TrainConfig
        from ivector_torch.pipeline.train import train

    run_command("train", __doc__, TrainConfig, lambda config: train(config, chosen_keys()))
