"""Describe a model, a file of enrolled speakers, or a data set and its unusable files.

ivector-torch inspect data.eval=archive
ivector-torch inspect model=run/model
ivector-torch inspect speakers=people
"""

import math
import statistics
from collections import Counter, defaultdict
from pathlib import Path

from ivector_torch.commands.job import notes_on
from ivector_torch.commands.train import TrainData
from ivector_torch.core.errors import InputError
from ivector_torch.core.model import tensors_of
from ivector_torch.core.options import option_set
from ivector_torch.io.lists.corpus import Embedding, read_corpus
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import GENDERS
from ivector_torch.runs.console import Console, format_table
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import check_audio
from ivector_torch.runs.run import RunOptions, start_run
from ivector_torch.store import models, speakers_file


@option_set
class Config:
    model: str | None = None  # a stored model to describe, or `bundled`
    speakers: str | None = None  # a file of enrolled speakers to list
    data: TrainData = TrainData()


def run(config: Config) -> None:
    corpora = {f"data.{key}": path for key in ("train", "adapt", "eval") if (path := getattr(config.data, key))}
    if not (config.model or config.speakers or corpora):
        raise InputError("model, speakers or data.eval is missing: it names what to describe")
    if config.model:
        folder = models.model_folder(config.model)
        system, version = IVectorSystem.load(folder), models.read_description(folder)["format_version"]
        Console().say(f"{config.model}: format version {version}", *describe_model(system))
    if config.speakers:
        Console().say(*_speaker_lines(Path(config.speakers).expanduser()))
    for name, path in corpora.items():
        Console().say(*_data_lines(name, Path(path).expanduser(), config.data))


def describe_model(system: IVectorSystem) -> list[str]:
    megabytes = sum(tensor.nbytes for tensor in tensors_of(system)) / 2**20
    scores = "log-likelihood ratios" if system.calibrated else "not calibrated"
    lines = [f"scores: {scores}; {megabytes:.1f} MB of tensors"]
    for number, view in enumerate(system.subsystems, 1):
        lines.append(f"view {number}" + (f", gender {GENDERS[number - 1]}" if system.gender_dependent else ""))
        lines += [f"  {line}" for line in view.embedder.describe()]
        norm = f", {view.norm.options.method}-norm" if view.norm else ""
        lines.append(f"  back end: {type(view.scorer).__name__}{norm}")
    for name, summary in system.info.get("data", {}).items():
        facts = (f"{key} {value:.2f}" if key == "hours" else f"{key} {value}" for key, value in summary.items())
        lines.append(f"{name}: {', '.join(facts)}")
    return lines + notes_on(system)


def _speaker_lines(path: Path) -> list[str]:
    """Enrolments from vectors, and those in files of version 1, do not record their seconds."""
    owners, embeddings, *_ = speakers_file.read(path)
    seconds, rows = defaultdict[str, float](float), [["speaker", "recordings", "seconds of speech"]]
    for name, speech in zip(owners, embeddings.speech_seconds.tolist() if embeddings else [], strict=True):
        seconds[name] += speech
    for name, count in Counter(owners).items():
        rows.append([name, f"{count:,}", "unknown" if math.isnan(seconds[name]) else f"{seconds[name]:.1f}"])
    return [f"{path} holds {len(seconds):,} speakers", format_table(rows)]


def _data_lines(name: str, path: Path, options: TrainData) -> list[str]:
    """Every file is decoded, so that this finds what a training run would."""
    corpus = read_corpus(path, options)
    with start_run(RunOptions(device="cpu"), None, verbose=False) as quiet_run:
        check_audio(dataset := Dataset.of(name, corpus, quiet_run), thorough=True)
    lines = [f"{path}: {len(corpus.utterances):,} utterances of {corpus.kind}"]
    if isinstance(first := corpus.utterances[0].source, Embedding):
        lines.append(f"dimensions: {len(first.values)}")
    elif seconds := [header.seconds for _, header, _ in dataset.entries]:
        lengths = f"{min(seconds):.1f} to {max(seconds):.1f} s, median {statistics.median(seconds):.1f}"
        lines.append(f"hours: {dataset.seconds / 3600:.2f}; lengths: {lengths}")
    if rates := Counter(header.rate for _, header, _ in dataset.entries if header.rate):
        lines.append("sample rates: " + ", ".join(f"{rate} Hz ({count:,})" for rate, count in rates.most_common()))
    sizes = sorted(Counter(u.speaker for u in corpus.utterances if u.speaker is not None).values())
    each = f"{len(sizes):,}, with {sizes[0]} to {sizes[-1]} utterances each" if sizes else "no labels"
    lines.append(f"speakers: {each}" + f" ({sizes.count(1):,} with one)" * (1 in sizes))
    return [*lines, f"unusable: {len(dataset.problems):,}", *(f"  {cause}" for cause in dataset.problems.values())]
