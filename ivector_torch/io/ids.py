"""The ways in which published lists spell the id of one recording."""

import os
import re
from collections.abc import Collection
from functools import cached_property

from ivector_torch.io.audio_formats import AUDIO_SUFFIXES


def with_side(call: str, side: int) -> str:
    return f"{call}_{'ab'[side]}"


def split_side(name: str) -> tuple[str, int] | None:
    """The call and the side of `call_a`, or of NIST's `call.sph:A`."""
    match = re.fullmatch(r"(.+)[_:]([abAB])", name)
    return (match[1], "ab".index(match[2].lower())) if match else None


def without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in AUDIO_SUFFIXES else name


class IdIndex:
    """Finds an id as it is, or else with another audio suffix or none, or else below further folders."""

    def __init__(self, ids: Collection[str]) -> None:
        self.ids = ids

    def matches(self, name: str) -> list[str]:
        if name in self.ids:
            return [name]
        stem = without_suffix(name)
        return self._by_stem.get(stem) or self._by_tail.get(stem, [])

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.ids:
            found.setdefault(without_suffix(name), []).append(name)
        return found

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.ids:
            tail = without_suffix(name)
            while tail := tail.partition("/")[2]:
                found.setdefault(tail, []).append(name)
        return found
