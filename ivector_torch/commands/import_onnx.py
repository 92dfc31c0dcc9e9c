"""Turn a pretrained speaker network into a model that can score and be adapted. It writes DIR/model.

ivector-torch import_onnx onnx=FILE out=DIR
ivector-torch import_onnx onnx=FILE model=bundled out=DIR
"""

from pathlib import Path

from ivector_torch.commands.claim import MODEL, Claim, OutputFolder
from ivector_torch.commands.inspect import describe_model
from ivector_torch.commands.job import chosen_model
from ivector_torch.commands.outputs import RESULT_FILES, required
from ivector_torch.core.options import Count, option_set
from ivector_torch.runs.console import Console
from ivector_torch.store.models import load_model
from ivector_torch.store.onnx import import_onnx


@option_set
class Config:
    onnx: str | None = None  # a network from WeSpeaker, 3D-Speaker or sherpa-onnx
    model: str | None = None  # a model whose views the network joins, such as bundled. None: it stands alone
    family: str | None = None  # wespeaker or 3d-speaker, for a file that does not show whose features it takes
    sample_rate: Count | None = None  # of the audio that it was trained on, if the file does not say. None: 16000
    out: str | None = None  # the folder for the model. None: runs/DATE_TIME
    overwrite: bool = False  # replace another model in `out`


def run(config: Config) -> None:
    path = Path(required(config.onnx, "onnx", "the network's file")).expanduser()
    out = OutputFolder(config.out, config.overwrite)
    beside = None if config.model is None else chosen_model(config.model)
    system = import_onnx(path, beside and load_model(beside), config.family, config.sample_rate)
    system.info["fingerprint"] = identity = system.replace(info=None).identity
    with out:
        out.claim(Claim("import_onnx", identity, RESULT_FILES, [path, beside], model=identity, stores_model=True))
        out.commit(system)
    Console().say(*describe_model(system), f"Stored the model in {out.path / MODEL}")
