"""wav.scp entries that end in |. A conversion that keeps the sound only names a file that can be read directly."""

import math
import os
import re
import shlex
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.io.audio import Clip, count_channels, read_blocks, read_header

_WIDE_BAND = 16000  # resampling to this rate or above keeps all that a model reads

# The options that are understood: with None an option takes no value, and otherwise one that matches the pattern.
_ANY, _COUNT, _RATE = ".*", r"[1-9]\d*", r"\d+(\.\d+)?k?"
_LOSSLESS = "wav|flac|sph|aiff?"
_WITH_HEADER = f"{_LOSSLESS}|au|ogg|vorbis|opus|mp3|aac|m4a|mp4|mov|webm|matroska"
Options = dict[str, str | None]
_SPH2PIPE: Options = {"-p": None, "-f": "wav|rif|sph|aif|mac|au", "-c": _COUNT, "-t": _ANY}
_FLAC: Options = dict.fromkeys(("-c", "-d", "-s", "-f", "--stdout", "--decode", "--silent", "--totally-silent"))
_SOX: Options = dict.fromkeys(("-G", "-D", "-R", "-q", "-V", "-V0", "-V1", "-V2", "--no-dither"))
_SOX_INPUT = _SOX | {"-t": _WITH_HEADER}
_SOX_OUTPUT = _SOX | {"-t": _LOSSLESS, "-r": _RATE, "-b": "16|24|32", "-e": "signed(-integer)?|float(ing-point)?"}
_SOX_OUTPUT |= {"-c": _COUNT}
_SOX_EFFECTS: Options = {"remix": _COUNT, "channels": _COUNT, "rate": _RATE}
_SOX_LONG_NAMES = {"--type": "-t", "--rate": "-r", "--bits": "-b", "--encoding": "-e", "--channels": "-c"}
_FFMPEG: Options = dict.fromkeys(("-nostdin", "-y", "-vn", "-hide_banner", "-nostats"))
_FFMPEG |= {"-v": _ANY, "-loglevel": _ANY, "-threads": _ANY}
_FFMPEG_INPUT = _FFMPEG | {"-f": _WITH_HEADER}
_FFMPEG_OUTPUT = _FFMPEG | {"-f": _LOSSLESS, "-ar": _RATE, "-ac": _COUNT, "-map_channel": r"0\.0\.\d+"}
_FFMPEG_OUTPUT |= dict.fromkeys(("-acodec", "-c:a", "-codec:a"), "pcm_(s16|s24|s32|f32)[lb]e|flac")
_FFMPEG_OUTPUT |= {"-ab": _ANY, "-b:a": _ANY}  # lossless codecs ignore a bit rate
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1")


class Conversion(NamedTuple):
    clip: Clip
    rate: float = math.inf  # the lowest that it resamples to
    channels: float = math.inf  # the fewest that it mixes down to

    def change_to(self, clip: Clip) -> str | None:
        """What resampling or mixing would do to the sound of this file, if anything."""
        try:
            if self.rate < _WIDE_BAND and self.rate < (rate := read_header(clip).rate):
                return f"narrows {rate} Hz audio to {self.rate:g} Hz"
            if clip.channel is None and self.channels < math.inf and count_channels(clip) > self.channels:
                next(read_blocks(clip, 1))  # channels that are the same are read as one, and others are refused
        except UnusableAudio:  # it is named when the audio is surveyed
            pass
        except InputError:
            return "mixes channels that differ"
        return None


def plain_conversion(command: str) -> Conversion | None:
    """What a command such as `sph2pipe -f wav -c 2 a.sph |` does, or None if only running it can tell."""
    if re.search(r"[$`*?~\\]", command):
        return None
    try:
        lexer = shlex.shlex(command.removesuffix("|"), posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        words_by_stage: list[list[str]] = [[]]
        for word in lexer:
            if word == "|":
                words_by_stage.append([])
            elif re.fullmatch(r"[();<>|&]+", word):
                return None
            else:
                words_by_stage[-1].append(word)
        stages = [_PROGRAMS[os.path.basename(program)](words) for program, *words in words_by_stage]
    except (ValueError, KeyError):  # the parsers' answers to anything that might do more than convert
        return None
    first, *later = (stage.clip for stage in stages)
    if first.path in _STANDARD_STREAMS or any(clip not in map(Clip, _STANDARD_STREAMS) for clip in later):
        return None
    return Conversion(first, min(stage.rate for stage in stages), min(stage.channels for stage in stages))


def _parse(words: list[str], known: Options, until_operand: bool = False) -> tuple[dict[str, str], list[str]]:
    """The options, and the other words. With `until_operand`, options end at the first of those."""
    options, rest, remaining = dict[str, str](), list[str](), iter(words)
    for word in remaining:
        if word not in known and (word == "-" or not word.startswith("-")):
            rest += [word, *remaining] if until_operand else [word]
            continue
        pattern = known[word]
        (value,) = [""] if pattern is None else islice(remaining, 1)
        if word in options or not re.fullmatch(pattern or "", value):
            raise ValueError(word)
        options[word] = value
    return options, rest


def _lowest(options: dict[str, str], names: Collection[str]) -> float:
    """Of rates such as 8000 or 16k, or of counts."""
    return min((float(options[name].replace("k", "e3")) for name in names if name in options), default=math.inf)


def _channel(number_from_one: str | None) -> int | None:
    return None if number_from_one is None else int(number_from_one) - 1


def _cat(words: list[str]) -> Conversion:
    (path,) = words
    return Conversion(Clip(path))


def _sph2pipe(words: list[str]) -> Conversion:
    options, (path,) = _parse(words, _SPH2PIPE)
    start, end = options.get("-t", ":").split(":")
    clip = Clip(path, float(start or 0), float(end) if end else None, _channel(options.get("-c")))
    if not 0 <= clip.start < (1e9 if clip.end is None else clip.end) <= 1e9:
        raise ValueError(words)
    return Conversion(clip)


def _flac(words: list[str]) -> Conversion:
    letters = [[f"-{letter}" for letter in word[1:]] if re.fullmatch(r"-\w+", word) else [word] for word in words]
    _, (path,) = _parse([word for group in letters for word in group], _FLAC)
    return Conversion(Clip(path))


def _sox(words: list[str]) -> Conversion:
    """sox [options] input [options] - [effects]"""
    _, (path, *words) = _parse([_SOX_LONG_NAMES.get(word, word) for word in words], _SOX_INPUT, until_operand=True)
    options, (output, *words) = _parse(words, _SOX_OUTPUT, until_operand=True)
    effects, others = _parse(words, _SOX_EFFECTS)
    mixed_first = {"channels", "remix"} <= effects.keys() and words.index("channels") < words.index("remix")
    # Without a type, sox encodes its output as the input was, which for MP3 loses sound again.
    if output != "-" or others or mixed_first or not ("-t" in options or re.search(rf"\.({_LOSSLESS})$", path)):
        raise ValueError(words)
    settings, clip = options | effects, Clip(path, channel=_channel(effects.get("remix")))
    return Conversion(clip, _lowest(settings, ("-r", "rate")), _lowest(settings, ("-c", "channels")))


def _ffmpeg(words: list[str]) -> Conversion:
    """ffmpeg [options] -i input [options] -"""
    position = words.index("-i")
    _, before = _parse(words[:position], _FFMPEG_INPUT)
    options, (path, output) = _parse(words[position + 1 :], _FFMPEG_OUTPUT)
    if before or output not in _STANDARD_STREAMS or "-f" not in options:
        raise ValueError(words)
    channel = int(options["-map_channel"].removeprefix("0.0.")) if "-map_channel" in options else None
    return Conversion(Clip(path, channel=channel), _lowest(options, ["-ar"]), _lowest(options, ["-ac"]))


_PROGRAMS = {"cat": _cat, "sph2pipe": _sph2pipe, "flac": _flac, "sox": _sox, "ffmpeg": _ffmpeg}
