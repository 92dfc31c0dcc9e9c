"""Write one i-vector per utterance, as a Kaldi archive and as NumPy arrays.

python -m ivector_torch.extract model=RUN/model data.eval=EVAL out=DIR
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.apply import extract
        from ivector_torch.pipeline.config import ExtractConfig

    run_command("extract", __doc__, ExtractConfig, extract)
