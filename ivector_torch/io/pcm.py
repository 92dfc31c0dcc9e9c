"""The formats that libsndfile reads, with the checks that it leaves out."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile

from ivector_torch.io import containers
from ivector_torch.io.encoded import MISSING_SECONDS, Encoded, ExtentReader

_OTHER_SIGNATURES = (b"NIST", b"FORM", b".snd", b"dns.", b"riff")  # SPHERE, AIFF, AU in both byte orders, Wave64
_INTEGER_CODEC = 1
_WAV_CODECS = {_INTEGER_CODEC, 2, 3, 6, 7, 0x11}  # also Microsoft's ADPCM, floats, A-law, µ-law and IMA's ADPCM
_LOGGED_SIZES = re.compile(r"(?:SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)")
_STREAMED_AIFF_LENGTH = 0x7F000000  # what SoX claims when it writes to a pipe
_MAX_TRAILING_BYTES = 4096  # of tags, after the last frame of a FLAC


class PcmFile:
    """An open file in which any range of samples can be read."""

    def __init__(self, file: soundfile.SoundFile, encoded: Encoded) -> None:
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        self.length: int = file.frames
        self.is_flac = file.format == "FLAC"
        # 16-bit audio stays as it is: half the bytes, and the front end converts it as it batches.
        self.dtype = np.dtype(np.int16 if file.subtype == "PCM_16" else np.float32)
        self._file, self._encoded, self._position = file, encoded, 0

    def read(self, start: int, stop: int) -> np.ndarray:
        """[samples, channels]"""
        if start != self._position:
            self._file.seek(start)
        samples = np.empty((stop - start, self.channels), self.dtype)
        count = self._file.buffer_read_into(samples, self.dtype.name) if len(samples) else 0
        self._position = start + count
        if count < len(samples):
            if self.length - self._position > MISSING_SECONDS * self.rate:
                raise self._encoded.truncated()
            samples[count:] = 0
        if self.is_flac and stop == self.length and self._unread_bytes() > _MAX_TRAILING_BYTES:
            raise self._encoded.unusable("holds more audio than its header declares; encode it again")
        return samples

    def _unread_bytes(self) -> int:
        source = self._file.name
        return self._encoded.extent.size - (
            os.lseek(source, 0, os.SEEK_CUR) if isinstance(source, int) else source.tell()
        )


def is_pcm(encoded: Encoded) -> bool:
    """Whether libsndfile can read all of it and seek in it. Raises for what libsndfile would misread."""
    head = encoded.extent.read(0, 1024)
    if containers.is_wav(head):
        wav = containers.read_wav(encoded, head)
        _require_plain_samples(wav, encoded)
        return wav.codec in _WAV_CODECS and not (wav.is_open_ended or wav.next_wav or head.startswith(b"BW64"))
    if head.startswith(b"fLaC"):
        return containers.flac_declares_length(head, encoded.extent.size)
    if head.startswith(b"NIST") and b"embedded-shorten" in head:
        raise encoded.unusable("SPHERE with shorten compression; convert it with sph2pipe")
    return head.startswith(_OTHER_SIGNATURES)


@contextmanager
def open_pcm(encoded: Encoded) -> Iterator[PcmFile]:
    source: int | ExtentReader
    if encoded.is_whole_file and os.name == "posix":
        encoded.extent.file.seek(0)
        source = os.dup(encoded.extent.file.fileno())  # libsndfile closes its copy, also when it fails
    else:
        source = ExtentReader(encoded.extent)
    try:
        with soundfile.SoundFile(source) as file:
            if not encoded.is_piped and _is_cut(file, encoded):
                raise encoded.truncated()
            yield PcmFile(file, encoded)
    except soundfile.LibsndfileError as error:
        raise encoded.unusable(f"cannot be decoded: {error.error_string}") from None


def _is_cut(file: soundfile.SoundFile, encoded: Encoded) -> bool:
    """libsndfile reads what is left of a cut file, and mentions the cut at most in its log."""
    kind = file.format
    if kind == "NIST":
        promised = re.search(rb"sample_count -i (\d+)", _peek(encoded, 0, 1024))
        # Some writers count the samples of every channel.
        return promised is not None and file.frames < int(promised[1]) != file.frames * file.channels
    if kind in ("AIFF", "AU", "W64") and (sizes := _LOGGED_SIZES.search(file.extra_info)):
        return int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_AIFF_LENGTH
    return False


def _peek(encoded: Encoded, start: int, count: int) -> bytes:
    """Reads without moving the file's position, which libsndfile shares."""
    position = encoded.extent.file.tell()
    found = encoded.extent.read(start, count)
    encoded.extent.file.seek(position)
    return found


def _require_plain_samples(wav: containers.Wav, encoded: Encoded) -> None:
    """Some writers put 24 bits into the low end of 4 bytes, which libsndfile reads as noise."""
    if wav.codec != _INTEGER_CODEC:
        return
    misplaced = wav.frame_bytes > wav.channels * ((wav.bits + 7) // 8)
    if (wav.bits, wav.valid_bits) == (32, 24):
        misplaced = any(encoded.extent.read(wav.start, min(wav.size, 2**14))[::4])  # the low bytes
    if misplaced:
        raise encoded.unusable("its samples are padded in a non-standard way; convert it to plain PCM")
