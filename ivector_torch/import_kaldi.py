"""Turn a Kaldi i-vector system into a model that can score and be adapted. It writes DIR/model.

python -m ivector_torch.import_kaldi kaldi=FOLDER out=DIR
python -m ivector_torch.import_kaldi "kaldi=[exp/extractor,exp/ivectors_train,conf]" out=DIR
"""

from ivector_torch.cli import run_command
from ivector_torch.process import starting

if __name__ == "__main__":
    with starting():
        from ivector_torch.pipeline.config import ImportConfig
        from ivector_torch.pipeline.describe import import_model

    run_command("import_kaldi", __doc__, ImportConfig, import_model)
