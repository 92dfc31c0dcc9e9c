"""Turn a pretrained speaker network into a model that can score and be adapted.

ivector-torch import_onnx onnx=campplus.onnx out=network
ivector-torch import_onnx onnx=campplus.onnx model=bundled out=both
"""

from ivector_torch.commands.import_kaldi import store_imported
from ivector_torch.commands.job import chosen_model
from ivector_torch.commands.outputs import OutputOptions, required
from ivector_torch.core.options import Count, option_set
from ivector_torch.model.network import import_onnx
from ivector_torch.store.models import load_model


@option_set
class Config(OutputOptions):
    onnx: str | None = None  # a network from WeSpeaker, 3D-Speaker or sherpa-onnx
    model: str | None = None  # a model whose views the network joins, such as bundled. None: it stands alone
    family: str | None = None  # wespeaker or 3d-speaker, for a file that does not show whose features it takes
    sample_rate: Count | None = None  # of the audio that it was trained on, if the file does not say. None: 16000


def run(config: Config) -> None:
    path = required(config.onnx, "onnx", "the network's file")
    beside = None if config.model is None else load_model(chosen_model(config.model))
    system = import_onnx(path, beside, config.family, config.sample_rate)
    store_imported("import_onnx", system, system.replace(info=None).identity, config)
