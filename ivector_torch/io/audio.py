"""Decoding recordings, and refusing those that cannot stand for a speaker."""

import functools
import io
import os
import re
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import soundfile
import torch
from torch import Tensor

from ivector_torch.errors import InputError, UnusableAudio

MAX_HOURS = 6
RATES = range(2000, 768_001)
_END_TOLERANCE = 0.5  # seconds by which a segment may overshoot its recording, as in Kaldi
_STREAMED_LENGTH = 0x7FFF0000  # a header written to a pipe claims about this many bytes or more
_SAME_CHANNELS = 0.99  # correlation


class Clip(NamedTuple):
    """A recording, or a part of one."""

    path: str
    start: float = 0.0  # seconds
    end: float | None = None
    channel: int | None = None  # from 0
    is_command: bool = False  # then `path` is a shell command that writes the audio


class Header(NamedTuple):
    rate: int
    seconds: float  # of the clip
    stamp: tuple[int, ...]  # changes with the content


@contextmanager
def _opened(clip: Clip) -> Iterator[tuple[soundfile.SoundFile, int, int]]:
    """The open file, and the clip's first and last sample."""
    if not (clip.is_command or os.path.isfile(clip.path)):
        raise InputError(f"{clip.path}: no such audio file")
    name = os.fsencode(clip.path) if os.name == "posix" else clip.path
    try:
        with soundfile.SoundFile(io.BytesIO(_output_of(clip.path)) if clip.is_command else name) as file:
            if not clip.is_command:  # a pipe's header may give any length
                log = file.extra_info
                _require_whole(file, log, clip.path)
                _require_plain_samples(file, log, clip.path)
            rate, seconds = file.samplerate, file.frames / file.samplerate
            if rate not in RATES:
                raise UnusableAudio(f"{clip.path}: a sample rate of {rate} Hz is outside {RATES[0]} to {RATES[-1]}")
            if max(clip.start, (clip.end or 0) - _END_TOLERANCE) > seconds:
                raise UnusableAudio(f"{clip.path}: the segment runs past the end of the recording at {seconds:.2f} s")
            start = round(clip.start * rate)
            stop = file.frames if clip.end is None else min(file.frames, round(clip.end * rate))
            if stop - start > MAX_HOURS * 3600 * rate:
                raise UnusableAudio(f"{clip.path}: longer than the limit of {MAX_HOURS} hours; cut it with segments")
            yield file, start, stop
    except soundfile.LibsndfileError as error:
        if not clip.is_command and b"embedded-shorten" in _start_of(clip.path):
            raise UnusableAudio(f"{clip.path}: SPHERE with shorten compression; convert it with sph2pipe") from None
        raise UnusableAudio(f"{clip.path}: cannot be decoded: {error.error_string}") from None
    except TypeError:  # soundfile's answer to a name that ends in .raw
        raise UnusableAudio(f"{clip.path}: raw audio has no header to give its sample rate") from None


@functools.lru_cache(maxsize=1)  # the segments of one recording follow each other
def _output_of(command: str) -> bytes:
    done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()[-300:]
        raise UnusableAudio(f"{command}: ended with status {done.returncode}: {cause}")
    return done.stdout


def _start_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(1024)


def _require_whole(file: soundfile.SoundFile, log: str, path: str) -> None:
    """libsndfile reads what is left of a cut file, and mentions the cut only in its log."""
    sizes = re.search(r"(?:data|SSND) *: (\d+) \(should be (\d+)\)", log)
    cut = sizes is not None and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_LENGTH
    if file.format == "NIST" and (promised := re.search(rb"sample_count -i (\d+)", _start_of(path))):
        cut = file.frames < int(promised[1]) != file.frames * file.channels  # some writers count every channel
    if cut or (file.format == "OGG" and (file.frames >= 2**62 or "lacks an end-of-stream" in log)):
        raise UnusableAudio(f"{path}: truncated: it holds less audio than it declares")


def _require_plain_samples(file: soundfile.SoundFile, log: str, path: str) -> None:
    """Some writers put 24 bits into the low end of 4 bytes, which libsndfile reads as noise."""
    found = re.search(r"Block Align *: (\d+).*?Bit Width *: (\d+)(?:.*?Valid Bits *: (\d+))?", log, re.DOTALL)
    if not (found and file.subtype.startswith("PCM") and file.format.startswith("WAV")):
        return
    misplaced = int(found[1]) > file.channels * ((int(found[2]) + 7) // 8)
    if (found[2], found[3]) == ("32", "24"):
        misplaced = bool((file.read(4096, "int32") & 0xFF).any())
        file.seek(0)
    if misplaced:
        raise UnusableAudio(f"{path}: its samples are padded in a non-standard way; convert it to plain PCM")


def read_header(clip: Clip) -> Header:
    with _opened(clip) as (file, start, stop):
        stamp = (file.frames, zlib.crc32(_output_of(clip.path))) if clip.is_command else file_stamp(clip.path)
        return Header(file.samplerate, (stop - start) / file.samplerate, stamp)


def file_stamp(path: str) -> tuple[int, ...]:
    """Changes when the file does, even if its size and modification time are put back."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_audio(clip: Clip) -> tuple[Tensor, int]:
    """Mono samples at any scale, and their rate."""
    with _opened(clip) as (file, start, stop):
        if start:
            file.seek(start)
        # 16-bit audio stays as it is: half the bytes, and the front end converts it as it batches.
        samples = file.read(stop - start, "int16" if file.subtype == "PCM_16" else "float32", always_2d=True)
        if len(samples) < stop - start - 0.1 * file.samplerate and file.format != "MP3":  # MP3 lengths are estimates
            raise UnusableAudio(f"{clip.path}: truncated: it holds less audio than it declares")
        return to_mono(torch.from_numpy(samples).T, clip.channel, clip.path), file.samplerate


def to_mono(samples: Tensor, channel: int | None, name: str) -> Tensor:
    """One channel of [channels, samples]. Unless one is chosen, all that hold sound must be nearly the same."""
    values = (
        samples.detach().cpu().numpy() if samples.dtype != torch.bfloat16 else samples.detach().float().cpu().numpy()
    )
    if not values.size:
        raise UnusableAudio(f"{name}: holds no samples")
    if samples.is_floating_point() and not np.isfinite(values).all():
        raise UnusableAudio(f"{name}: holds NaN or infinite samples")
    if len(samples) == 1:  # whatever channel was chosen: a corpus may mix calls with single sides
        return samples[0]
    if channel is not None:
        if channel >= len(samples):
            raise InputError(f"{name}: has channels 0 to {len(samples) - 1}, so there is no channel {channel}")
        return samples[channel]
    products = sum(np.einsum("at,bt->ab", block, block) for block in _float_blocks(values))
    energies = np.diagonal(products)
    loudest = int(energies.argmax())
    if (np.abs(products[loudest]) < _SAME_CHANNELS * np.sqrt(energies * energies[loudest])).any():  # type: ignore[index]
        raise InputError(
            f"{name}: its {len(samples)} channels differ and may hold different speakers. "
            "Choose one with data.channel=0 or 1 (channel= in Python)"
        )
    return samples[loudest]


def _float_blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, values.shape[1], 2**20):
        block = values[:, start : start + 2**20].astype(np.float64)
        yield block - block.mean(1, keepdims=True)
