"""wav.scp entries that end in |. The common conversions only name a file that can be read directly."""

import os
import re
import shlex
from itertools import islice

from ivector_torch.io.audio import Clip

# Options that change the container, the encoding or the rate, and how many values each takes.
_SPH2PIPE = {"-p": 0, "-u": 0, "-a": 0, "-f": 1, "-c": 1, "-t": 1}
_FLAC = dict.fromkeys(("-c", "-d", "-s", "-f", "--stdout", "--decode", "--silent", "--totally-silent"), 0)
_SOX = {"-G": 0, "-D": 0, "-R": 0, "-q": 0, "-V0": 0, "-V1": 0, "-t": 1, "-r": 1, "-b": 1, "-e": 1, "-c": 1}
_FFMPEG = dict.fromkeys(("-nostdin", "-y", "-vn", "-hide_banner", "-nostats"), 0) | dict.fromkeys(
    ("-i", "-v", "-loglevel", "-f", "-ar", "-ac", "-ab", "-acodec", "-c:a", "-map_channel"), 1
)


def plain_conversion(command: str) -> Clip | None:
    """The audio that a command such as `sph2pipe -f wav -c 2 a.sph |` gives, or None if only a shell can tell."""
    if re.search(r"[$`*?~\\]", command):
        return None
    try:
        lexer = shlex.shlex(command.removesuffix("|"), posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        words = list(lexer)
        stages: list[list[str]] = [[]]
        for word in words:
            if word == "|":
                stages.append([])
            elif re.fullmatch(r"[();<>|&]+", word):
                return None
            else:
                stages[-1].append(word)
        first, *later = (_stage(os.path.basename(program), rest) for program, *rest in stages)
    except (ValueError, KeyError):
        return None
    return first if first.path != "-" and all(clip == Clip("-") for clip in later) else None


def _options(words: list[str], known: dict[str, int]) -> tuple[dict[str, str], list[str]]:
    options, rest, remaining = {}, [], iter(words)
    for word in remaining:
        if word.startswith("-") and word != "-":
            (options[word],) = islice(remaining, 1) if known[word] else [""]
        else:
            rest.append(word)
    return options, rest


def _channel(number: str | None) -> int | None:
    """From a count that starts at 1."""
    if number is not None and int(number) < 1:
        raise ValueError(number)
    return None if number is None else int(number) - 1


def _stage(program: str, words: list[str]) -> Clip:
    """Raises ValueError or KeyError for anything that might do more than convert."""
    if program == "cat":
        (path,) = words
        return Clip(path)
    if program == "sph2pipe":
        options, (path,) = _options(words, _SPH2PIPE)
        start, end = options.get("-t", ":").split(":")
        clip = Clip(path, float(start or 0), float(end) if end else None, _channel(options.get("-c")))
        if not 0 <= clip.start < (1e9 if clip.end is None else clip.end) <= 1e9:
            raise ValueError(words)
        return clip
    if program == "flac":
        letters = [[f"-{c}" for c in word[1:]] if re.fullmatch(r"-\w+", word) else [word] for word in words]
        _, (path,) = _options([word for group in letters for word in group], _FLAC)
        return Clip(path)
    if program == "sox" and "raw" not in words:
        _, (path, output, *effects) = _options(words, _SOX)
        settings = dict(zip(effects[::2], effects[1::2], strict=True))
        overridden = {"-r", "-c"} & set(words[: words.index(path)])  # before the input, these contradict its header
        if output == "-" and not overridden and settings.keys() <= {"remix", "rate"}:
            return Clip(path, channel=_channel(settings.get("remix")))
    if program == "ffmpeg":
        options, (output,) = _options(words, _FFMPEG)
        if output in ("-", "pipe:", "pipe:1") and words.count("-i") == 1 and "-f" not in words[: words.index("-i")]:
            chosen = options.get("-map_channel")
            return Clip(
                options["-i"], channel=None if chosen is None else _channel(str(int(chosen.removeprefix("0.0.")) + 1))
            )
    raise ValueError(program)
