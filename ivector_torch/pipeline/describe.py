"""The jobs that bring in and describe models and data: import_kaldi and inspect."""

import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from ivector_torch import store
from ivector_torch.errors import InputError
from ivector_torch.frontend import Frontend, FrontendOptions
from ivector_torch.io.corpus import read_corpus
from ivector_torch.io.sources import Embedding
from ivector_torch.kaldi_import import import_kaldi
from ivector_torch.pipeline.build import UNCALIBRATED
from ivector_torch.pipeline.cache import digest
from ivector_torch.pipeline.claim import MODEL, Claim, OutputFolder
from ivector_torch.pipeline.config import ImportConfig, InspectConfig, RunConfig, TrainData
from ivector_torch.pipeline.console import Console
from ivector_torch.pipeline.dataset import Dataset
from ivector_torch.pipeline.outputs import RESULT_FILES, as_tuple
from ivector_torch.pipeline.run import open_run
from ivector_torch.pipeline.survey import Survey
from ivector_torch.system import IVectorSystem


def import_model(config: ImportConfig) -> None:
    if not config.kaldi:
        raise InputError("kaldi is missing: it names the folder with final.ie, final.ubm and mfcc.conf")
    out = OutputFolder(config.out, config.overwrite)
    system = import_kaldi(*(Path(folder).expanduser() for folder in as_tuple(config.kaldi)))
    system.info["fingerprint"] = fingerprint = digest(system.subsystems[0].fingerprint(), system.frontend.options)
    system.info["notes"].append(UNCALIBRATED)
    with out:
        out.claim(Claim("import_kaldi", fingerprint, RESULT_FILES, model=fingerprint, stores_model=True))
        out.commit(system)
    Console().say("\n".join([*_model_lines(system), f"Stored the model in {out.path / MODEL}"]))


def inspect(config: InspectConfig) -> None:
    corpora = {f"data.{key}": path for key in ("train", "adapt", "eval") if (path := getattr(config.data, key))}
    if not (config.model or corpora):
        raise InputError("model or data.eval is missing: it names what to describe")
    if config.model:
        system = IVectorSystem.load(Path(config.model).expanduser())
        version = store.read_description(Path(config.model).expanduser())["format_version"]
        Console().say("\n".join([f"{config.model}: format version {version}", *_model_lines(system)]))
    for name, path in corpora.items():
        Console().say("\n".join(_data_lines(name, Path(path).expanduser(), config.data)))


def _model_lines(system: IVectorSystem) -> list[str]:
    megabytes = sum(tensor.nbytes for tensor in system.buffers()) / 2**20
    lines = [
        f"scores: {'log-likelihood ratios' if system.calibrated else 'not calibrated'}; {megabytes:.1f} MB of tensors"
    ]
    for number, part in enumerate(system.subsystems, 1):
        lines.append(f"subsystem {number}" + f", gender {part.gender}" * bool(part.gender))
        if extractor := part.extractor:
            components, dimension = extractor.ubm.means.shape
            lines.append(f"  front end: {_settings(extractor.frontend.options)}")
            rank = f", rank {extractor.subspace.rank}" if extractor.subspace else ""
            lines.append(f"  {components} Gaussians, {dimension} features{rank}")
        else:
            lines.append(f"  reads embeddings of {len(part.scorer.get_buffer('projection.mean'))} dimensions")
        lines.append(
            f"  back end: {type(part.scorer).__name__}" + (f", {part.norm.options.method}-norm" if part.norm else "")
        )
    for name, found in system.info.get("data", {}).items():
        lines.append(
            f"{name}: "
            + ", ".join(f"{key} {value:.2f}" if key == "hours" else f"{key} {value}" for key, value in found.items())
        )
    return lines + [str(note) for note in system.info.get("notes", [])]


def _settings(options: Any) -> str:
    values = ((key, value) for key, value in vars(options).items() if value is not None)
    return " ".join(
        _settings(v) if hasattr(v, "__dataclass_fields__") else f"{k}={list(v) if isinstance(v, tuple) else v}"
        for k, v in values
    )


def _data_lines(name: str, path: Path, options: TrainData) -> list[str]:
    """Every file is decoded, so that this finds what a training run would."""
    corpus = read_corpus(path, options)
    survey = Survey.of(name, corpus)
    with open_run(RunConfig(device="cpu")) as run:
        dataset = Dataset(survey, [Frontend(FrontendOptions(sample_rate=4000))], run)
        dataset.check_audio(tolerant=True)
    lines = [f"{path}: {len(corpus.utterances):,} utterances of {corpus.kind}"]
    if isinstance(first := corpus.utterances[0].source, Embedding):
        lines.append(f"dimensions: {len(first.values)}")
    elif seconds := [header.seconds for _, header in survey.readable]:
        lengths = f"{min(seconds):.1f} to {max(seconds):.1f} s, median {statistics.median(seconds):.1f}"
        lines.append(f"hours: {survey.seconds / 3600:.2f}; lengths: {lengths}")
    if rates := Counter(header.rate for _, header in survey.readable if header.rate):
        lines.append("sample rates: " + ", ".join(f"{rate} Hz ({count:,})" for rate, count in rates.most_common()))
    sizes = sorted(Counter(u.speaker for u in corpus.utterances if u.speaker is not None).values())
    each = (
        f"{len(sizes):,}, with {sizes[0]} to {sizes[-1]} utterances each ({sizes.count(1):,} with one)"
        if sizes
        else "no labels"
    )
    return [
        *lines,
        f"speakers: {each}",
        f"unusable: {len(dataset.problems):,}",
        *(f"  {p}" for p in dataset.problems.values()),
    ]
