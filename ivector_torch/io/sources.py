"""What an utterance can be made of: audio, stored features or an embedding."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ivector_torch.io.audio import Clip
from ivector_torch.io.kaldi import Location


class StoredFeatures(NamedTuple):
    features: Location
    speech: Location | None = None  # from vad.scp


@dataclass(frozen=True, repr=False, eq=False)
class Embedding:
    values: np.ndarray
    extractor: str | None = None  # its digest, if `extract` wrote the vector

    def __repr__(self) -> str:
        return f"Embedding({zlib.crc32(self.values.tobytes())})"  # caches are keyed by repr


Source = Clip | StoredFeatures | Embedding
KINDS = {Clip: "audio", StoredFeatures: "features", Embedding: "embeddings"}
GENDERS = {"m": "m", "male": "m", "male_masculine": "m", "f": "f", "female": "f", "female_feminine": "f"}


class Utterance(NamedTuple):
    id: str
    source: Source
    speaker: str | None = None
    gender: str | None = None
    origin: str = ""  # the file and line that list it
