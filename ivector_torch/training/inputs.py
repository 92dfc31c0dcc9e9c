"""From what a Python caller passes, paths, lists, tensors and options, to datasets in a run of their own."""

import os
import shutil
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivector_torch.core.errors import InputError, UnusableAudio, first_few, warn
from ivector_torch.core.options import option_set, validate
from ivector_torch.io.atomic import locked
from ivector_torch.io.audio.clips import Clip
from ivector_torch.io.lists.corpus import Corpus, Embedding, Utterance, read_corpus
from ivector_torch.io.lists.protocol import Protocol
from ivector_torch.io.lists.trials import all_pairs
from ivector_torch.model.recordings import Recordings, as_clip, as_list, decode, is_single
from ivector_torch.runs.dataset import Dataset, require_mostly_usable
from ivector_torch.runs.run import Run, RunOptions, start_run
from ivector_torch.training.recipe import Keys, Recipe, expand_groups, nested
from ivector_torch.training.trials import TrialOptions, TrialSet

Data = Recordings | Dataset  # a path here is anything that data.train takes
SpeakerLabels = Sequence[Hashable] | Tensor | np.ndarray | None

_TEMPORARY_PREFIX = "ivector_torch-"
_LARGEST_EMBEDDING = 4096  # longer rows are waveforms whose sample rate was forgotten


@option_set
class CallOptions(RunOptions):
    data: TrialOptions = field(default_factory=TrialOptions)


class Call(NamedTuple):
    """One call of `fit`, `adapt` or `calibrate`."""

    run: Run
    reading: TrialOptions
    sample_rate: int | None
    keys: Keys  # the options that are left for the recipe
    datasets: list[Dataset]  # those read so far

    def corpus(
        self, name: str, data: Recordings, speakers: SpeakerLabels, labels: bool = True, genders: bool = False
    ) -> Corpus:
        if isinstance(data, str | os.PathLike) and speakers is None:
            return read_corpus(Path(data).expanduser(), self.reading, labels, genders)
        if isinstance(data, str | os.PathLike):
            raise InputError(f"{data}: a corpus has its own speakers, and `speakers` goes with a list of recordings")
        is_matrix = isinstance(data, Tensor | np.ndarray) and self.sample_rate is None  # of embeddings
        recordings = list(data) if is_matrix else as_list(data)  # type: ignore[arg-type]
        names = [None] * len(recordings) if speakers is None else _as_text(speakers)
        if not recordings or len(names) != len(recordings):
            raise InputError(f"{name} has {len(recordings):,} recordings, and `speakers` names {len(names):,}")
        sources = [self._as_source(f"{name} {position}", audio) for position, audio in enumerate(recordings)]
        if len({len(source.values) if isinstance(source, Embedding) else 0 for source in sources}) > 1:
            raise InputError(f"{name}: samples need sample_rate=, and embeddings must all be of one size")
        return Corpus(Path(name), [Utterance(*row) for row in zip(_ids(sources), sources, names, strict=True)])

    def dataset(
        self, name: str, data: Data, speakers: SpeakerLabels = None, labels: bool = True, genders: bool = False
    ) -> Dataset:
        if isinstance(data, Dataset):
            return data
        self.datasets.append(dataset := Dataset.of(name, self.corpus(name, data, speakers, labels, genders), self.run))
        require_mostly_usable(name, len(dataset.entries), dataset.problems)
        return dataset

    def trials(self, data: Any, speakers: SpeakerLabels, genders: bool) -> TrialSet:
        """Those of a corpus, or all pairs of a list of recordings."""
        if isinstance(data, str | os.PathLike) and speakers is None:
            return TrialSet.read(Path(data), self.reading, self.run, genders)
        corpus = self.corpus("data.eval", data, speakers)
        ids = [utterance.id for utterance in corpus.utterances]
        names = [utterance.speaker or "" for utterance in corpus.utterances]
        if not all(names):
            raise InputError("a list of recordings needs `speakers`, with a name for each")
        models, tests = [[row] for row in range(len(ids) - 1)], list(range(1, len(ids)))
        protocol = Protocol(corpus, all_pairs(ids, names, corpus.path), models, tests)
        return TrialSet(protocol, Dataset.of("data.eval", corpus, self.run))

    def _as_source(self, name: str, audio: Any) -> Any:
        if isinstance(channel := self.reading.channel, str):
            raise InputError(f"data.channel={channel} is for a corpus. In a list, give a Clip for each channel")
        if isinstance(audio, str | os.PathLike | Clip):
            return as_clip(audio, channel)
        if isinstance(audio, Tensor | np.ndarray):
            audio = audio.detach().cpu() if isinstance(audio, Tensor) else audio
            if self.sample_rate is None and audio.ndim == 1 and len(audio) <= _LARGEST_EMBEDDING:
                return Embedding(np.asarray(audio, np.float32))
        try:
            return decode(audio, name, self.sample_rate, channel)
        except UnusableAudio as problem:
            return problem  # training leaves it out, as it does such a file


@contextmanager
def open_call(
    data: Any, options: Mapping[str, Any] | None, sample_rate: int | None, verbose: bool, device: torch.device | None
) -> Iterator[Call]:
    """A dataset brings its run. Any other data gets one with a temporary cache."""
    keys, sections = expand_groups(options or {}), {section.name for section in fields(CallOptions)}
    of_call = {key: keys.pop(key) for key in list(keys) if key.partition(".")[0] in sections}
    of_call |= {key: str(value) for key, value in of_call.items() if isinstance(value, os.PathLike | torch.device)}
    settings = validate(CallOptions, nested({"device": str(device or "auto")} | of_call))
    if isinstance(data, Dataset):
        yield Call(data.run, settings.data, sample_rate, keys, [])
        return
    with _temporary_cache() as cache, start_run(settings, cache, verbose) as run:
        yield (call := Call(run, settings.data, sample_rate, keys, []))
    if problems := [problem for dataset in call.datasets for problem in dataset.problems.values()]:
        causes = first_few(problems, "\n")
        warn(f"left out unusable audio ({len(problems):,} in all):\n{causes}")


@contextmanager
def _temporary_cache() -> Iterator[Path]:
    """It holds people's voice prints. Those that a killed call left are removed first: its lock died with it."""
    for cache in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*/cache"):
        with suppress(InputError, OSError):  # It is in use, or another user's.
            with locked(cache.with_name("lock"), "in use"):
                pass  # Its call has ended, and may be removing it at this very moment.
            shutil.rmtree(cache.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX))
    try:
        with locked(folder / "lock", "in use"):
            (folder / "cache").mkdir()  # only now, so that nobody finds it unlocked
            yield folder / "cache"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def without_adaptation(recipe: Recipe) -> Recipe:
    if recipe.adapt.stages:
        raise InputError(f"adapting is a call of its own: system.adapt(new, {recipe.adapt.stages[0]!r}, source=data)")
    return recipe


def with_speakers(source: Any) -> tuple[Data, SpeakerLabels]:
    """From a corpus, or from a pair of recordings and their speakers."""
    is_pair = isinstance(source, tuple) and len(source) == 2 and not is_single(source[1])
    return source if is_pair else (source, None)


def _as_text(speakers: Sequence[Hashable] | Tensor | np.ndarray) -> list[str | None]:
    if isinstance(speakers, str):
        raise InputError("`speakers` is a list with one name for each recording")
    values = (label.item() if isinstance(label, Tensor | np.generic) else label for label in speakers)
    return [None if value is None else str(value) for value in values]


def _ids(sources: Sequence[Any]) -> list[str]:
    """Files are named as a folder would name them, because ids tell sessions apart. Anything else is numbered."""
    paths = [os.path.abspath(source.path) for source in sources if isinstance(source, Clip)]
    if len(set(paths)) < len(sources):
        return [str(position) for position in range(len(sources))]
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [Path(path).relative_to(root).as_posix() for path in paths]
