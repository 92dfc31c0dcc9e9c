"""A corpus cut into shards, whose features are computed only when something needs them."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.adaptation import ChannelMatch
from ivector_torch.errors import InputError
from ivector_torch.frames import Frames
from ivector_torch.frontend import BaseFrontend
from ivector_torch.io.audio import Clip
from ivector_torch.io.sources import StoredFeatures, Utterance
from ivector_torch.parallel import read_ahead
from ivector_torch.pipeline.cache import Cache, Entry, digest
from ivector_torch.pipeline.survey import Listed, located
from ivector_torch.recordings import (
    FramesByOptions,
    Loaded,
    Recording,
    compute_features,
    in_batches,
    load,
    load_statics,
)

_DECODED_AHEAD_SECONDS = 600


class Simulation(NamedTuple):
    match: ChannelMatch
    key: str  # stands for it in the cache


@dataclass(frozen=True)
class Featurizer:
    frontends: Sequence[BaseFrontend]  # all different
    cache: Cache
    keeps_features: bool
    simulation: Simulation | None = None

    def plan(self, readable: Sequence[Listed]) -> list[tuple[str, list[Listed]]]:
        """Shards and their keys. They depend on the corpus alone, not on the number of processes."""
        shards = in_batches(readable, lambda listed: listed[1].seconds)
        how = [frontend.options for frontend in self.frontends], self.simulation and self.simulation.key
        return [(digest(how, [(u.id, u.source, header) for u, header in shard]), shard) for shard in shards]

    def shards(
        self, plan: Sequence[tuple[str, list[Listed]]], products: Callable[[str], list[str]]
    ) -> Iterator["Shard"]:
        """Audio is decoded ahead on other threads, except for shards whose `products` or features are cached."""

        def is_cached(key: str) -> bool:
            names = products(key)
            return self.cache.has(f"features/{key}") or (
                bool(names) and all(map(self.cache.has, [f"shards/{key}", *names]))
            )

        needed = {key: listed for key, listed in plan if not is_cached(key)}
        pending = [pair for listed in needed.values() for pair in listed]
        longest = max((header.seconds for _, header in pending), default=0)
        ahead = max(1, min(128, max(8 * (longest < 600), int(_DECODED_AHEAD_SECONDS / max(longest, 1)))))
        decoded = read_ahead(self.decode, (utterance for utterance, _ in pending), ahead)
        for key, listed in plan:
            loaded = list(islice(decoded, len(listed))) if key in needed else None
            yield Shard(self, key, [utterance for utterance, _ in listed], loaded)

    def unread(self, key: str, listed: list[Listed]) -> "Shard":
        """A shard that decodes its own audio, when and where it is needed."""
        return Shard(self, key, [utterance for utterance, _ in listed], None)

    def decode(self, utterance: Utterance) -> Loaded:
        source = utterance.source
        try:
            assert isinstance(source, Clip | StoredFeatures)
            loaded = load(source) if isinstance(source, Clip) else load_statics(source)
        except InputError as error:
            raise InputError(located(utterance, str(error))) from None
        if not (self.simulation and isinstance(loaded, Recording)):
            return loaded
        match = self.simulation.match
        heard = match.apply(
            loaded.at_rate(match.rate, torch.empty(0)), zlib.crc32(utterance.id.encode(errors="replace"))
        )
        return Recording(loaded.name, heard * (0.5 / heard.abs().max()), match.rate)


class Shard:
    def __init__(self, featurizer: Featurizer, key: str, listed: list[Utterance], loaded: list[Loaded] | None) -> None:
        self.key, self.listed = key, listed
        self._featurizer, self._loaded = featurizer, loaded
        # Not functools.cached_property: in Python 3.11 its one lock would let only one shard compute at a time.
        self._entry: Entry | None = None
        self._problems: dict[str, str] | None = None

    @property
    def _features(self) -> Entry:
        self._entry = self._entry or self._find_features()
        return self._entry

    def _find_features(self) -> Entry:
        featurizer, name = self._featurizer, f"features/{self.key}"
        if self._loaded is None and (entry := featurizer.cache.get(name)):
            return entry
        loaded, self._loaded = self._loaded or list(map(featurizer.decode, self.listed)), None
        frames, problems = compute_features(loaded, featurizer.frontends)
        tensors: dict[str, Tensor] = {}
        for index, found in enumerate(frames.values()):
            tensors |= {f"values{index}": found.values, f"lengths{index}": found.lengths}
        entry = Entry(tensors, list(problems.items()))
        featurizer.cache.put(f"shards/{self.key}", Entry({}, entry.notes))
        if featurizer.keeps_features:
            featurizer.cache.put(name, entry)
        return entry

    @property
    def frames(self) -> FramesByOptions:
        """Of the usable utterances; maybe still on the host."""
        tensors, frontends = self._features.tensors, self._featurizer.frontends
        return {f.options: Frames(tensors[f"values{i}"], tensors[f"lengths{i}"]) for i, f in enumerate(frontends)}

    @property
    def problems(self) -> dict[str, str]:
        """By utterance id."""
        if self._problems is None:
            notes = (self._entry or self._featurizer.cache.get(f"shards/{self.key}") or self._features).notes
            self._problems = {
                self.listed[position].id: located(self.listed[position], cause) for position, cause in notes
            }
        return self._problems
