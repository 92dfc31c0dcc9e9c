"""Who spoke when."""

from typing import NamedTuple


class Turn(NamedTuple):
    start: float  # in seconds from the start of the recording
    end: float
    speaker: str
