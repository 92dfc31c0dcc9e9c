"""The errors that describe a user's mistake, and that the commands print without a traceback."""

import sys
import warnings
from collections.abc import Collection
from itertools import islice


class InputError(ValueError):
    """Bad data or options. The message names the file, line or key, and the cause."""


class UnusableAudio(InputError):
    """One recording cannot stand for a speaker. Training goes on without it; scoring stops."""


class NoSpeech(UnusableAudio):
    """It holds only other sound. No detector finds all faint speech, so an evaluation goes on without it."""


class ChannelsDiffer(UnusableAudio):
    """The channels of a recording may hold different speakers, and none was chosen."""


def printable(text: str) -> str:
    """With control characters spelled out, so that an id cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def first_few(items: Collection[object], separator: str = ", ", limit: int = 5) -> str:
    """The start of a list that may be too long for a message."""
    rest = f"{separator}and {len(items) - limit} more" if len(items) > limit else ""
    return separator.join(map(str, islice(items, limit))) + rest


def warn(message: str) -> None:
    """A warning that names the caller's line, however deep in the package it arises."""
    frame, level, ours = sys._getframe(), 1, ("ivector_torch", "torch", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ours:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
