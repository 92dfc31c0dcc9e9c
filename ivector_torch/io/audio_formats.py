"""Knowing audio by a file's name or first bytes."""

import os
import re

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".rf64", ".w64", ".flac", ".sph", ".nist", ".aif", ".aiff", ".aifc", ".au", ".caf"),
    *(".mp3", ".mp2", ".mpga", ".aac", ".m4a", ".m4b", ".m4r", ".ogg", ".oga", ".opus", ".spx", ".weba", ".mka"),
    *(".amr", ".awb", ".3ga", ".wma", ".ac3", ".eac3", ".wv", ".ape"),
    *(".mp4", ".m4v", ".mov", ".3gp", ".3gpp", ".3g2", ".webm", ".mkv", ".ogv", ".avi", ".wmv", ".asf", ".flv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts"),
)
# These cannot be read, but they are audio: they are refused by name, and not passed over.
HEADERLESS_SUFFIXES = (".raw", ".pcm", ".ul", ".ulaw", ".alaw", ".gsm", ".vox", ".sln")

_SIGNATURES = re.compile(
    rb"""(RIFF|RIFX|RF64|BW64)....(WAVE|AVI) | riff\x2e\x91 | FORM....AIF[FC] | \.snd | dns\. | caff\x00 | NIST_1A
    | fLaC | OggS | wvpk | MAC\x20.[\x0f\x10] | \#!AMR | FLV\x01 | Creative\x20Voice
    | ID3[\x02-\x04] | \xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]  # MPEG audio and AAC, but not UTF-16's byte-order mark
    | ....ftyp(?!hei|hev|mif1|msf1|avi[fs]|crx) | \x00...(moov|mdat|wide)  # MP4 and QuickTime, but not photographs
    | \x1a\x45\xdf\xa3 | \x30\x26\xb2\x75 | \x0b\x77 | \x00\x00\x01\xba  # Matroska, ASF, AC-3, MPEG programs
    | (\x47[\x00-\x1f\x40-\x5f].{186}){4}  # MPEG transport streams
    """,
    re.VERBOSE | re.DOTALL,
)


def is_audio(path: str | os.PathLike[str]) -> bool:
    """Whether the suffix or else the first bytes are those of audio, or of video that may have a sound track."""
    if os.fspath(path).lower().endswith(AUDIO_SUFFIXES + HEADERLESS_SUFFIXES):
        return True
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return starts_like_audio(file.read(1024))
    except OSError:
        return False


def starts_like_audio(head: bytes) -> bool:
    return _SIGNATURES.match(head) is not None
