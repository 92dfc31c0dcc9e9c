"""Turn a Kaldi i-vector system into a model that can score and be adapted.

ivector-torch import_kaldi kaldi=exp/extractor out=imported
ivector-torch import_kaldi "kaldi=[exp/extractor,exp/ivectors_train,conf]" out=imported
"""

from pathlib import Path

from ivector_torch.commands.inspect import describe_model
from ivector_torch.commands.outputs import RESULT_FILES, Claim, OutputFolder, OutputOptions
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import as_tuple, option_set
from ivector_torch.model.system import IVectorSystem
from ivector_torch.store.kaldi import import_kaldi


@option_set
class Config(OutputOptions):
    kaldi: tuple[str, ...] | str = ()  # the folder with final.ie, final.ubm and mfcc.conf, or several to search


def run(config: Config) -> None:
    if not config.kaldi:
        raise InputError("kaldi is missing: it names the folder with final.ie, final.ubm and mfcc.conf")
    system = import_kaldi(*(Path(folder).expanduser() for folder in as_tuple(config.kaldi)))
    store_imported("import_kaldi", system, system.subsystems[0].identity, config)


def store_imported(command: str, system: IVectorSystem, identity: str, config: OutputOptions) -> None:
    with OutputFolder(config.out, config.overwrite) as out:
        out.claim(Claim(command, identity, RESULT_FILES, model=identity, stores_model=True))
        out.console.say(*describe_model(system))
        out.commit(system)
