"""A folder of audio as a corpus."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from ivector_torch.core.errors import first_few
from ivector_torch.io.audio_formats import AUDIO_SUFFIXES, is_audio
from ivector_torch.io.clips import Clip
from ivector_torch.io.sources import Utterance

# Files that corpora hold beside their audio. Any other file may be audio of a kind that is not recognised.
_NOT_AUDIO = (
    *("", ".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".xml", ".html", ".pdf", ".log", ".lst", ".map"),
    *(".scp", ".ark", ".npz", ".rttm", ".uem", ".lab", ".textgrid", ".phn", ".wrd", ".jpg", ".png", ".db", ".ini"),
)


def from_folder(folder: Path, labels: bool) -> list[Utterance]:
    """The first folder level is the speaker, and an utterance's id is its relative path."""
    utterances, left_out = [], []
    for name, entry in _files(os.path.abspath(folder), "", frozenset()):
        suffix = os.path.splitext(name)[1].lower()
        if name.startswith(".") or "/." in name:
            if suffix in AUDIO_SUFFIXES and not entry.name.startswith("._"):  # macOS keeps metadata in ._ files
                left_out.append(name)
        elif is_audio(entry.path):
            speaker = name.split("/")[0] if labels and "/" in name else None
            utterances.append(Utterance(name, Clip(entry.path), speaker))
        elif suffix not in _NOT_AUDIO:
            left_out.append(name)
    if utterances and left_out:
        warnings.warn(
            f"{folder}: left out {len(left_out):,} files that are hidden or not known as audio: {first_few(left_out)}",
            stacklevel=2,
        )
    return utterances


def _files(path: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file below `path`, with its relative name."""
    if (real := os.path.realpath(path)) in above:  # a link back up the tree
        return
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        name = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
        if not entry.is_dir():
            yield name, entry
        elif "/." not in f"/{name}" or os.access(entry.path, os.R_OK):  # a system's hidden folders may be closed
            yield from _files(entry.path, f"{name}/", above | {real})
