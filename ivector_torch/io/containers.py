"""The framing of WAV, FLAC, CAF, Ogg and MP3 files, as far as it tells whether a decoder would stop early."""

import re
import struct
from typing import NamedTuple

from ivector_torch.io.encoded import STREAMED_LENGTH, Encoded, Extent

_EXTENSIBLE = 0xFFFE
_MAX_CHUNKS = 1000
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
# An odd value of the flags says that the count is there.
_MP3_FRAME_COUNT = re.compile(
    rb".{13,38}?(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(....)", re.DOTALL
)
_OGG_PAGE = struct.Struct("<4sxB8xII4xB")  # signature, flags, stream, page number, count of segments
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
            codec, channels, frame_bytes, bits, valid_bits, inner = struct.unpack_from(
                f"{order}HH8xHH2xH4xH", format_chunk
            )
            if codec != _EXTENSIBLE:
                inner, valid_bits = codec, bits
            size = size if long_size is None else long_size
            if position + size > extent.size + 1 and not (encoded.is_piped or _is_placeholder(size)):
                raise encoded.truncated()
            following = _after_samples(extent, position + size, order)
            return Wav(inner, channels, frame_bytes, bits, valid_bits, position, size, *following)
        position += size + size % 2
    raise encoded.unusable("cannot be decoded: a WAV file without a format and samples")


def _is_placeholder(size: int) -> bool:
    """Whether a length is one that writers give when they cannot know it: about the largest of 31, 32 or 64 bits."""
    return STREAMED_LENGTH <= size <= 2**31 + 2**16 or 2**32 - 2**16 <= size < 2**32 or size >= 2**62


def _after_samples(extent: Extent, position: int, order: str) -> tuple[bool, int | None]:
    """Whether more samples follow the declared ones, and where another WAV starts. Chunks and tags are neither."""
    for _ in range(_MAX_CHUNKS):
        if extent.size - position < 16:
            break
        chunk = extent.read(position, 33)
        if position % 2 and chunk[0] == 0:  # padding to an even length, which some writers omit
            position, chunk = position + 1, chunk[1:]
        name, size = struct.unpack_from(f"{order}4sI", chunk)
        if is_wav(chunk):
            return False, position
        if length := tag_length(chunk):
            position += length
        elif _CHUNK_NAME.fullmatch(name) and (position + 8 + size <= extent.size + 1 or name == b"LIST"):
            position += 8 + size
        else:  # Some writers fill the last disk block with zeros.
            return extent.size - position > 4096 or any(extent.read(position, 4096)), None
    return False, None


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


def first_ogg_length(encoded: Encoded) -> int:
    """The bytes of the first of the Ogg files that may be chained here. Raises if one of its pages is missing."""
    extent, position = encoded.extent, 0
    next_page: dict[int, int] = {}  # of each stream that has begun and not ended
    while position + _OGG_PAGE.size <= extent.size:
        page = extent.read(position, _OGG_PAGE.size + 255)
        signature, flags, stream, number, segments = _OGG_PAGE.unpack_from(page)
        if signature != b"OggS" or not (flags & _OGG_FIRST_PAGE or next_page.get(stream) == number):
            raise encoded.unusable("damaged: a page is missing")
        position += _OGG_PAGE.size + segments + sum(page[_OGG_PAGE.size : _OGG_PAGE.size + segments])
        next_page[stream] = number + 1
        if flags & _OGG_LAST_PAGE:
            del next_page[stream]
        if not next_page and position <= extent.size:
            return position
    raise encoded.truncated()


def declared_mp3_frames(head: bytes) -> int:
    """The count of frames that a Xing, Info or VBRI header gives in the first frame, or else 0."""
    found = _MP3_FRAME_COUNT.match(head, max(0, head.find(b"\xff")))
    return int.from_bytes(found[1], "big") if found else 0


def padding_length(head: bytes) -> int:
    """The zeros that start here. MP4 and MPEG files start with up to three of their own, so fewer than 4 are none."""
    length = len(head) - len(head.lstrip(b"\0"))
    return length if length >= 4 else 0


def tag_length(head: bytes) -> int:
    """The bytes taken by the ID3 or APE tag that starts here, or 0 if none does."""
    if head.startswith(b"TAG"):
        return 128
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
