"""A whole speaker-verification system, from audio to scores."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ivector_torch import store
from ivector_torch.backend import Scorer
from ivector_torch.backend.scorer import Items, concatenate, group_means
from ivector_torch.errors import InputError, UnusableAudio, first_few
from ivector_torch.frames import Frames
from ivector_torch.frontend import Frontend, FrontendOptions
from ivector_torch.gmm import DiagonalGMM
from ivector_torch.io.audio import Clip
from ivector_torch.parallel import read_ahead
from ivector_torch.recordings import Audio, Recording, compute_features, in_batches, load, warn_if_narrow
from ivector_torch.subsystem import Subsystem
from ivector_torch.tv import Subspace

Recordings = Audio | Sequence[Audio]


class IVectorSystem(nn.Module):
    """Audio is a path, a `Clip`, or samples with `sample_rate=`; several are a list, or one [batch, samples] tensor."""

    def __init__(self, subsystems: Sequence[Subsystem], info: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.parts = nn.ModuleList(subsystems)
        self.info = info or {}  # how it was trained

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: torch.device | str = "cpu") -> "IVectorSystem":
        parts, info = store.load_parts(Path(folder))
        subsystems = parts.get("subsystems")
        if not (isinstance(subsystems, list) and subsystems and all(isinstance(s, Subsystem) for s in subsystems)):
            raise InputError(f"{folder}: does not hold a whole system")
        return cls(subsystems, info).to(device)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        if not overwrite and (Path(folder) / store.DESCRIPTION).exists():
            raise InputError(f"{folder}: already holds a model; pass overwrite=True to replace it")
        store.save_parts(Path(folder), {"subsystems": self.subsystems}, self.info)

    @property
    def subsystems(self) -> list[Subsystem]:
        return cast(list[Subsystem], list(self.parts))

    @property
    def frontends(self) -> list[Frontend]:
        return [part.extractor.frontend for part in self.subsystems]

    @property
    def frontend(self) -> Frontend:
        """Of the first subsystem, as are `ubm`, `subspace` and `scorer`."""
        return self.frontends[0]

    @property
    def ubm(self) -> DiagonalGMM:
        return self.subsystems[0].extractor.ubm

    @property
    def subspace(self) -> Subspace | None:
        return self.subsystems[0].extractor.subspace

    @property
    def scorer(self) -> Scorer:
        return self.subsystems[0].scorer

    @property
    def sample_rate(self) -> int:
        return self.frontend.sample_rate

    @property
    def gender_dependent(self) -> bool:
        return self.subsystems[0].gender is not None

    def embed(self, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> Tensor:
        """One vector per recording, [N, R], on the system's device. A single recording gives [1, R]."""

        def vectors(frames: dict[FrontendOptions, Frames]) -> list[Items]:
            return [self.vectors(self._items(frames))]

        return cast(Tensor, self._process(_several(audio), sample_rate, channel, vectors)[0])

    def forward(self, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> Tensor:
        return self.embed(audio, sample_rate, channel)

    @torch.no_grad()
    def verify(
        self, enroll: Recordings, test: Audio, sample_rate: int | None = None, channel: int | None = None
    ) -> float:
        """The score of `test` against the speaker of `enroll`, which may be a list. Higher means more alike."""

        def evidence(frames: dict[FrontendOptions, Frames]) -> list[Items]:
            return [self.affinities(frames), *self._items(frames)]

        enrolled = list(enroll) if isinstance(enroll, Sequence) and not isinstance(enroll, str | Clip) else [enroll]
        if not enrolled:
            raise InputError("verify needs at least one enrolment recording")
        affinities, *items = self._process([*enrolled, test], sample_rate, channel, evidence)
        first = torch.zeros(1, dtype=torch.long, device=self.ubm.means.device)
        sides = [found[:-1] for found in items], first.expand(len(enrolled)), [found[-1:] for found in items]
        return float(self.score(*sides, first, first, cast(Tensor, affinities)[:-1]))

    def vectors(self, items: Sequence[Items]) -> Tensor:
        """The embeddings of what each subsystem's extractor gave, side by side."""
        return torch.cat([part.scorer.embed(found) for part, found in zip(self.subsystems, items, strict=True)], 1)

    def affinities(self, frames: dict[FrontendOptions, Frames]) -> Tensor:
        """[N, subsystems]: how well each gender's UBM fits each utterance. Zeros if there is no choice to make."""
        if not self.gender_dependent:
            return self.ubm.means.new_zeros(len(frames[self.frontend.options]), len(self.parts))
        extractors = [part.extractor for part in self.subsystems]
        return torch.stack([extractor.affinity(frames[extractor.frontend.options]) for extractor in extractors], 1)

    def score(
        self,
        enrolled: Sequence[Items],
        groups: Tensor | None,
        tests: Sequence[Items],
        enroll: Tensor,
        test: Tensor,
        affinities: Tensor,
    ) -> Tensor:
        """`Subsystem.score` over all the subsystems. A model's mean `affinities` choose its gender."""
        sides = zip(self.subsystems, enrolled, tests, strict=True)
        scores = torch.stack([part.score(models, groups, probes, enroll, test) for part, models, probes in sides])
        if self.gender_dependent:
            return scores.gather(0, group_means(affinities, groups)[0].argmax(1)[enroll][None])[0]
        return scores.mean(0)

    def _items(self, frames: dict[FrontendOptions, Frames]) -> list[Items]:
        return [part.extractor(frames[part.extractor.frontend.options]) for part in self.subsystems]

    def _process(
        self,
        audio: Sequence[Audio],
        sample_rate: int | None,
        channel: int | None,
        function: Callable[[dict[FrontendOptions, Frames]], list[Items]],
    ) -> list[Items]:
        """Join what `function` makes of each batch's features, decoding files while the last batch computes."""

        def read(position: int) -> Recording | str:
            return load(audio[position], f"audio {position}", sample_rate, channel)

        positions = range(len(audio))
        has_tensors = any(isinstance(one, Tensor) for one in audio)  # they need this thread's gradient mode
        recordings = map(read, positions) if has_tensors or len(audio) < 8 else read_ahead(read, positions, 64)
        results = []
        for batch in in_batches(recordings) if audio else [[]]:
            frames, problems = compute_features(batch, self.frontends)
            if problems:
                raise UnusableAudio(first_few(list(problems.values()), "\n"))
            warn_if_narrow((r.rate for r in batch if isinstance(r, Recording)), self.sample_rate)
            results.append(function(frames))
        return [concatenate(column) for column in zip(*results, strict=True)]


def _several(audio: Recordings) -> list[Audio]:
    if isinstance(audio, Tensor | np.ndarray):
        return [audio] if audio.ndim == 1 else list(audio)
    return [audio] if isinstance(audio, str | os.PathLike | Clip) else list(audio)
