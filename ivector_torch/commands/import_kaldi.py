"""Turn a Kaldi i-vector system into a model that can score and be adapted. It writes DIR/model.

ivector-torch import_kaldi kaldi=FOLDER out=DIR
ivector-torch import_kaldi "kaldi=[exp/extractor,exp/ivectors_train,conf]" out=DIR
"""

from pathlib import Path

from ivector_torch.commands.claim import MODEL, Claim, OutputFolder
from ivector_torch.commands.inspect import describe_model
from ivector_torch.commands.outputs import RESULT_FILES
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import as_tuple, option_set
from ivector_torch.runs.console import Console
from ivector_torch.store.kaldi import import_kaldi


@option_set
class Config:
    kaldi: tuple[str, ...] | str = ()  # the folder with final.ie, final.ubm and mfcc.conf, or several to search
    out: str | None = None  # the folder for the model. None: runs/DATE_TIME
    overwrite: bool = False  # replace another model in `out`


def run(config: Config) -> None:
    if not config.kaldi:
        raise InputError("kaldi is missing: it names the folder with final.ie, final.ubm and mfcc.conf")
    out = OutputFolder(config.out, config.overwrite)
    system = import_kaldi(*(Path(folder).expanduser() for folder in as_tuple(config.kaldi)))
    system.info["fingerprint"] = identity = system.subsystems[0].identity
    with out:
        out.claim(Claim("import_kaldi", identity, RESULT_FILES, model=identity, stores_model=True))
        out.commit(system)
    Console().say(*describe_model(system), f"Stored the model in {out.path / MODEL}")
