"""The formats that libsndfile reads, and the framing that tells whether a decoder would stop early."""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import soundfile

from ivector_torch.io.audio.encoded import MISSING_SECONDS, STREAMED_LENGTH, Encoded, Extent, ExtentReader

MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
_EXTENSIBLE = 0xFFFE
_MAX_CHUNKS = 1000
_ID3V1_BYTES = 128
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_MP3_RATES = (44100, 48000, 32000)  # of MPEG-1; version 2 has half of each, and version 2.5 a quarter
_MP3_FIRST_FRAME = re.compile(rb"\xff([\xe2\xe3\xf2\xf3\xfa\xfb])(.).{10,35}?(Xing|Info|VBRI)", re.DOTALL)
_OGG_PAGE = struct.Struct("<4sxB8xIIIB")  # signature, flags, stream, page number, checksum, count of segments
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_OGG_FIRST_PAGE, _OGG_LAST_PAGE = 2, 4


class Wav(NamedTuple):
    codec: int  # the format tag
    channels: int
    frame_bytes: int
    bits: int
    valid_bits: int
    start: int  # of the samples, in bytes
    size: int
    is_open_ended: bool  # the samples go on to the end of the file, past the length that the header gives
    next_wav: int | None  # where another WAV file was appended


class Mp3Length(NamedTuple):
    rate: int
    seconds: float
    is_whole_file: bool  # the count of bytes that comes with it is the file's, so nothing was cut or added


def is_wav(head: bytes) -> bool:
    return head.startswith((b"RIFF", b"RIFX", b"RF64", b"BW64")) and head[8:12] == b"WAVE"


def read_wav(encoded: Encoded, head: bytes) -> Wav:
    """Raises if the file ends before its samples do. `head` is the start of the file."""
    extent, order = encoded.extent, ">" if head.startswith(b"RIFX") else "<"
    position, format_chunk, long_size = 12, b"", None
    for _ in range(_MAX_CHUNKS):
        chunk = head[position : position + 48] if position + 48 <= len(head) else extent.read(position, 48)
        if len(chunk) < 8:
            break
        name, size = struct.unpack_from(f"{order}4sI", chunk)
        position += 8
        if name == b"fmt ":
            format_chunk = chunk[8 : 8 + size].ljust(26, b"\0")
        elif name == b"ds64":  # RF64 keeps its sizes here
            long_size = int.from_bytes(chunk[16:24], "little")
        elif name == b"data" and format_chunk:
            fields = struct.unpack_from(f"{order}HH4xIHH2xH4xH", format_chunk)
            codec, channels, second_bytes, frame_bytes, bits, valid_bits, inner = fields
            if codec != _EXTENSIBLE:
                inner, valid_bits = codec, bits
            size = size if long_size is None else long_size
            if position + size > extent.size + 1 and not (encoded.is_piped or _is_placeholder(size)):
                raise encoded.truncated()
            rest = _skip_chunks(extent, position + size, order)
            next_wav = rest if rest < extent.size and is_wav(extent.read(rest, 12)) else None
            # A few stray bytes after a finished recording are not taken for samples.
            is_open_ended = not next_wav and extent.size - rest > (MISSING_SECONDS * second_bytes if size else 0)
            return Wav(inner, channels, frame_bytes, bits, valid_bits, position, size, is_open_ended, next_wav)
        position += size + size % 2
    raise encoded.unusable("cannot be decoded: a WAV file without a format and samples")


def _is_placeholder(size: int) -> bool:
    """Whether a length is one that writers give when they cannot know it: huge, and close to a round number."""
    return size >= 2**62 or (STREAMED_LENGTH <= size < 2**32 and (size + 2**16) % 2**24 <= 2**16 + 2**8)


def _skip_chunks(extent: Extent, position: int, order: str) -> int:
    """The first byte from `position` on that belongs to no chunk of metadata and no tag."""
    for _ in range(_MAX_CHUNKS):
        chunk = extent.read(position, 33)
        if position % 2 and chunk.startswith(b"\0"):  # padding to an even length, which some writers omit
            position, chunk = position + 1, chunk[1:]
        if len(chunk) < 8 or is_wav(chunk):
            break
        name, size = struct.unpack_from(f"{order}4sI", chunk)
        if length := tag_length(chunk):
            position += length
        elif name != b"data" and _CHUNK_NAME.fullmatch(name) and position + 8 + size <= extent.size + 1:
            position += 8 + size
        else:
            break
    return position


def flac_declares_length(head: bytes, size: int) -> bool:
    """A FLAC written to a pipe gives no count of samples, or passes on the huge one of a streamed WAV."""
    samples = int.from_bytes(head[21:26], "big") % 2**36
    return 0 < samples < max(STREAMED_LENGTH // 8, 20 * size)


def require_whole_caf(encoded: Encoded) -> None:
    position = 8
    for _ in range(_MAX_CHUNKS):
        chunk = encoded.extent.read(position, 12)
        size = int.from_bytes(chunk[4:], "big", signed=True)
        if len(chunk) < 12 or size < 0:  # a negative size stands for the rest of the file
            return
        position += 12 + size
        if chunk.startswith(b"data") and position > encoded.extent.size:
            raise encoded.truncated()


def first_mp4_length(extent: Extent) -> int:
    """The bytes of the first of the MP4 files that may be joined here. Each starts with the box `ftyp`."""
    position = 0
    while len(box := extent.read(position, 16)) == 16:
        if position and box[4:8] == b"ftyp":
            return position
        size = int.from_bytes(box[:4], "big")
        size = int.from_bytes(box[8:], "big") if size == 1 else size
        if size < 8:  # The box takes the rest of the file.
            break
        position += size
    return extent.size


def first_matroska_length(extent: Extent) -> int:
    """The bytes of the first of the Matroska or WebM files that may be joined here: a header and one segment."""
    position = 0
    for _ in range(2):
        size_field = extent.read(position + 4, 8).ljust(8, b"\0")  # after the element's name
        width = 9 - size_field[0].bit_length()  # The first set bit marks how many bytes the size takes.
        position += 4 + width + int.from_bytes(size_field[:width], "big") % 2 ** (7 * width)
    return position if extent.read(position, 4) == MATROSKA_SIGNATURE else extent.size


def first_ogg_length(encoded: Encoded) -> int:
    """The bytes of the first of the Ogg files that may be chained here. Raises if a page is missing or damaged."""
    extent, position = encoded.extent, 0
    next_page: dict[int, int] = {}  # of each stream that has begun and not ended
    while position + _OGG_PAGE.size <= extent.size:
        page = extent.read(position, _OGG_PAGE.size + 255)
        signature, flags, stream, number, checksum, segments = _OGG_PAGE.unpack_from(page)
        size = _OGG_PAGE.size + segments + sum(page[_OGG_PAGE.size : _OGG_PAGE.size + segments])
        if signature == b"OggS" and position + size > extent.size:
            break
        is_in_order = flags & _OGG_FIRST_PAGE or next_page.get(stream) == number
        if not is_in_order or _ogg_checksum(extent.read(position, size)) != checksum:  # decoders skip such a page
            raise encoded.unusable("damaged: a page of its audio is missing or has the wrong checksum")
        position, next_page[stream] = position + size, number + 1
        if flags & _OGG_LAST_PAGE:
            del next_page[stream]
        if not next_page:
            return position
    raise encoded.truncated()


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order and none inverted. Its own field counts as zeros."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_BITS_REVERSED)
    checksum = zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(checksum.to_bytes(4, "little").translate(_BITS_REVERSED), "big")


def read_mp3_length(extent: Extent) -> Mp3Length | None:
    """What a Xing, Info or VBRI header in the first frame declares, if there is one."""
    while length := tag_length(head := extent.read(0, 1024)) or padding_length(head):
        extent = extent.part(length)
    found = _MP3_FIRST_FRAME.match(head)
    if not found or found[2][0] >> 2 & 3 == 3:
        return None
    divisor = {3: 1, 2: 2, 0: 4}[found[1][0] >> 3 & 3]
    rate, frame_samples = _MP3_RATES[found[2][0] >> 2 & 3] // divisor, 1152 if divisor == 1 else 576
    fields = head[found.end() :].ljust(140, b"\0")
    if found[3] == b"VBRI":
        (size, frames), padding = struct.unpack_from(">II", fields, 6), 0
    else:
        flags, frames, size = struct.unpack_from(">III", fields)
        frames, size = frames if flags & 1 else 0, size if flags & 3 == 3 else 0
        # LAME's extension follows all four optional fields, and gives the samples added before and after.
        has_extension = flags == 15 and fields[116:120] in (b"LAME", b"Lavf", b"Lavc")
        padding = sum(divmod(int.from_bytes(fields[137:140], "big"), 2**12)) if has_extension else 0
    is_whole_file = frames > 0 and extent.size - size in (0, _ID3V1_BYTES)
    return Mp3Length(rate, max(0, frames * frame_samples - padding) / rate, is_whole_file)


def padding_length(head: bytes) -> int:
    """The zeros that start here. MP4 and MPEG files start with up to three of their own, so fewer than 4 are none."""
    length = len(head) - len(head.lstrip(b"\0"))
    return length if length >= 4 else 0


def tag_length(head: bytes) -> int:
    """The bytes taken by the ID3 or APE tag that starts here, or 0 if none does."""
    if head.startswith(b"TAG"):
        return _ID3V1_BYTES
    if head.startswith((b"ID3\2", b"ID3\3", b"ID3\4")) and len(head) >= 10:
        footer = 10 if head[5] & 0x10 else 0
        return 10 + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(reversed(head[6:10]))) + footer
    if head.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(head[12:16], "little")
    return 0


def is_plain_ogg(encoded: Encoded) -> bool:
    """Whether the file is a single Vorbis or Opus stream and nothing else."""
    head = encoded.extent.read(0, 1024)
    if not (head.startswith(b"OggS") and head[28:].startswith((b"\1vorbis", b"OpusHead"))):
        return False
    second_page = head[28 + head[27] :]
    has_other_streams = len(second_page) > 5 and second_page[5] & _OGG_FIRST_PAGE
    return not has_other_streams and first_ogg_length(encoded) == encoded.extent.size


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
    if is_wav(head):
        wav = read_wav(encoded, head)
        _require_plain_samples(wav, encoded)
        return wav.codec in _WAV_CODECS and not (wav.is_open_ended or wav.next_wav or head.startswith(b"BW64"))
    if head.startswith(b"fLaC"):
        return flac_declares_length(head, encoded.extent.size)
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


def _require_plain_samples(wav: Wav, encoded: Encoded) -> None:
    """Some writers put 24 bits into the low end of 4 bytes, which libsndfile reads as noise."""
    if wav.codec != _INTEGER_CODEC:
        return
    misplaced = wav.frame_bytes > wav.channels * ((wav.bits + 7) // 8)
    if (wav.bits, wav.valid_bits) == (32, 24):
        misplaced = any(encoded.extent.read(wav.start, min(wav.size, 2**14))[::4])  # the low bytes
    if misplaced:
        raise encoded.unusable("its samples are padded in a non-standard way; convert it to plain PCM")
