"""Digests of a run's inputs, by which it recognises its own results in a folder."""

import dataclasses
import hashlib
import zlib

import numpy as np

from ivector_torch.core.trials import Trials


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
