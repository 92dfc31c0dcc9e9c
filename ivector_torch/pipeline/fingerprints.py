"""Digests of a run's inputs, by which it recognises its own results in a folder."""

import dataclasses
import hashlib
import os
import zlib
from collections.abc import Iterable

import numpy as np

from ivector_torch.io.audio import Clip
from ivector_torch.io.sources import StoredFeatures, Utterance
from ivector_torch.trials import Trials


def fingerprint(*inputs: object) -> str:
    """Of plain values, arrays and dataclasses of them."""

    def plain(value: object) -> object:
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(np.ascontiguousarray(value).data)
        if isinstance(value, Trials):  # the same list may be read from another path
            value = vars(dataclasses.replace(value, path=None, lines=None))
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return tuple(map(plain, value)) if isinstance(value, tuple) else value

    return hashlib.sha256(ascii(plain(inputs)).encode()).hexdigest()[:24]


def utterances_fingerprint(utterances: Iterable[Utterance]) -> str:
    """Files count by their paths, sizes and change times, as in the cache."""
    state, paths = hashlib.sha256(), set()
    for utterance in utterances:
        source = utterance.source
        state.update(ascii((utterance.id, source, utterance.speaker, utterance.gender)).encode())
        if isinstance(source, Clip):
            paths.add(source.path)
        elif isinstance(source, StoredFeatures):
            paths.update(location.path for location in source if location)
    files = [os.stat(path) for path in sorted(paths) if os.path.exists(path)]
    return fingerprint(state.hexdigest(), [(file.st_size, file.st_mtime_ns) for file in files])
