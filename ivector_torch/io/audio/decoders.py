"""The two libraries that decode audio: libsndfile through soundfile, and FFmpeg through PyAV.

Both pass over what they cannot read, and take a cut for the end. So what they give is checked against what the file
declares. PyAV is imported only when a recording needs it.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import soundfile

from ivector_torch.core.memory import spans
from ivector_torch.io.audio.encoded import Encoded, Extent, ExtentReader

_MISSING_SECONDS = 0.1  # a recording may lack this much of what it declares
_TAGS = (b"ID3", b"TAG", b"APETAGEX")

# A WAV whose head names no codec but integers, floats, A-law, µ-law or ADPCM.
_PLAIN_WAV = re.compile(rb"(?s)(RIFF|RIFX|RF64)....WAVE(?!.*fmt [\x10-\x40]\0\0\0(?![\1\2\3\6\7\x11]\0|\xfe\xff))")
_LIBSNDFILE_FORMATS = re.compile(
    rb"""NIST | FORM | \.snd | dns\. | riff | fLaC  # SPHERE, AIFF, AU in both byte orders, Wave64 and FLAC
    | OggS.{24}(\x01vorbis|OpusHead)(?!.*OggS\x00\x02)  # with no second stream
    """,
    re.VERBOSE | re.DOTALL,
)
_LOGGED_CUT = re.compile(r"(RIFF|data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_METADATA_CHUNK = re.compile(rb"[A-Za-z_][\w ]{3}(...\x00|\x00...)", re.DOTALL)  # a name, and a size in either order
_STREAMED_BYTES = 0x7F000000  # a header that was written to a pipe claims this many or more
_MAX_TAG_BYTES = 4096  # after the last frame of a FLAC or Ogg
_OGG_PAGE_BYTES = 2**16

# Only formats that hold their own samples are opened, and no protocol is allowed, so nothing else is ever read.
_FFMPEG_FORMATS = "mov,matroska,ogg,flac,mpegts,mpeg,flv,asf,avi,mp3,aac,loas,ac3,eac3,amr,wav,caf,wv,ape,voc,ircam"
_BLOCK_SAMPLES = 2**16
_MIN_PAUSE = 0.2  # seconds; less may be the encoder's delay
_MAX_PAUSE = 600  # seconds; more is a jump of the recorder's clock
_STREAMED_SECONDS = 24 * 3600  # a compressed WAV that was written to a pipe declares more than this
_FRAMING_BYTES = 512  # a container puts fewer than this between two packets
_LEAD_IN_BYTES = 2**11  # an MP3's length header, or the rest of a frame where a stream was joined late, is shorter
_MAX_FRAME_BYTES = 2**12
_INDEX_SHARE = 0.05  # of a container's bytes may follow its last packet


class PcmFile:
    """An open file in which any range of samples can be read."""

    def __init__(self, file: soundfile.SoundFile, encoded: Encoded) -> None:
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        self.length: int = file.frames
        self.format: str = file.format
        self.is_compressed = self.format in ("FLAC", "OGG")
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
            if self.length - self._position > _MISSING_SECONDS * self.rate:
                raise self._encoded.unusable("truncated or damaged: it gives less audio than it declares")
            samples[count:] = 0
        is_at_end = self.is_compressed and stop == self.length
        if is_at_end and self._encoded.extent.size - _byte(self._file) > _MAX_TAG_BYTES:
            raise self._encoded.overlong()
        return samples


class Measured(NamedTuple):
    """What is known of a recording before FFmpeg decodes it."""

    rate: int
    channels: int
    length: int  # samples, perhaps with the encoder's padding


@contextmanager
def open_sound(encoded: Encoded) -> Iterator[PcmFile | Measured]:
    """What libsndfile cannot read whole is left to FFmpeg: other formats, and files with no length at which to stop."""
    if encoded.head.startswith(b"OggS"):  # It declares no length, but it marks its last page, which lists its sizes.
        page = encoded.extent.read(max(0, encoded.extent.size - _OGG_PAGE_BYTES), _OGG_PAGE_BYTES).split(b"OggS\0")[-1]
        if len(page) < 22 or not page[0] & 4 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]):
            raise encoded.truncated()
    if encoded.head.startswith(b"NIST") and b"embedded-shorten" in encoded.head:
        raise encoded.unusable("SPHERE with shorten compression; convert it with sph2pipe")
    if _PLAIN_WAV.match(encoded.head) or _LIBSNDFILE_FORMATS.match(encoded.head):
        source: int | ExtentReader = ExtentReader(encoded.extent)
        if encoded.is_whole_file and os.name == "posix":
            encoded.extent.file.seek(0)
            source = os.dup(encoded.extent.file.fileno())  # libsndfile closes its copy, also when it fails
        with encoded.decoding(), soundfile.SoundFile(source) as file:
            if _knows_length(file, encoded):
                yield PcmFile(file, encoded)
                return
    yield encoded.remembered("length", lambda: _measure(encoded))


def _knows_length(file: soundfile.SoundFile, encoded: Encoded) -> bool:
    """Whether libsndfile has the right length. What no decoder would read rightly is refused."""
    if file.format == "OGG":
        if "libogg reports a hole" in file.extra_info:  # It took the next page for the first.
            raise encoded.unusable("damaged: a page of its audio is missing")
        return 0 < file.frames < 2**62
    if file.format == "FLAC":  # Written to a pipe, it gives no count of samples, or passes on the huge one of a WAV.
        return 0 < file.frames < max(_STREAMED_BYTES // 8, 20 * encoded.extent.size)
    # Some writers put 24 bits into the low end of 4 bytes, which libsndfile reads as noise.
    is_padded = file.subtype == "PCM_32" and re.search(r"Valid Bits +: 24", file.extra_info)
    if (file.read(2**12, "int32") % 2**8).any() if is_padded else "Ambiguous information" in file.extra_info:
        raise encoded.unusable("its samples are padded in a non-standard way; convert it to plain PCM")
    if not encoded.is_piped and _is_cut(file, encoded):
        raise encoded.truncated()
    if (goes_on := _goes_on(file, encoded)) and not _PLAIN_WAV.match(encoded.head):
        raise encoded.overlong()
    return not goes_on


def _is_cut(file: soundfile.SoundFile, encoded: Encoded) -> bool:
    """libsndfile reads what is left of a cut file, and mentions the cut at most in its log."""
    if file.format == "NIST":
        promised = re.search(rb"sample_count -i (\d+)", encoded.head)
        # Some writers count the samples of every channel.
        return promised is not None and file.frames < int(promised[1]) != file.frames * file.channels
    log = file.extra_info
    # The size of a whole WAV is often wrong. It counts only if long tags have kept that of the samples out of the log.
    cuts = [cut for cut in _LOGGED_CUT.findall(log) if cut[0] != "RIFF" or "\ndata :" not in log]
    return any(int(claimed) > int(held) + 1 and not _is_placeholder(int(claimed)) for _, claimed, held in cuts)


def _is_placeholder(size: int) -> bool:
    """Whether a size is one that writers give when they cannot know it: huge, and close to a round number."""
    return size >= 2**62 or (_STREAMED_BYTES <= size < 2**32 and (size + 2**16) % 2**24 <= 2**16 + 2**8)


def _goes_on(file: soundfile.SoundFile, encoded: Encoded) -> bool:
    """Whether more samples follow the declared ones. Metadata and a few stray bytes are none."""
    if not file.seekable():
        return False
    file.seek(file.frames)
    end = _byte(file)
    goes_on = (encoded.extent.size - end) * file.frames > _MISSING_SECONDS * file.samplerate * end or not file.frames
    if goes_on:
        encoded.require_no_other_file(end)
        rest = encoded.extent.read(end, 16).removeprefix(b"\0")  # which pads a chunk to an even length
        goes_on = not (rest.startswith(_TAGS) or _METADATA_CHUNK.match(rest))
    file.seek(0)
    return goes_on


def _byte(file: soundfile.SoundFile) -> int:
    """How far libsndfile has read."""
    return os.lseek(file.name, 0, os.SEEK_CUR) if isinstance(file.name, int) else file.name.tell()


def _measure(encoded: Encoded) -> Measured:
    with encoded.decoding():
        first, start = next(packets := _packets(encoded))
        track, codec = first.stream, first.stream.codec_context
        rate, channels = codec.sample_rate, codec.channels
        if track.container.format.name == "mp3":  # Its frames lie in a row, so the checks can wait for the decoding.
            ticks = sum(packet.duration or 0 for packet in chain([first], track.container.demux()))
            return Measured(rate, channels, round(rate * max(0, start + float(ticks * track.time_base))))
        return Measured(rate, channels, round(rate * max(chain([0], (start for _, start in packets)))))


def decode(encoded: Encoded, rate: int) -> Iterator[np.ndarray]:
    """Blocks of [samples, channels] at `rate`: int16 if the codec gives that, and else float32."""
    import av

    with encoded.decoding():
        queue, resampler = av.AudioFifo(), None  # Few long frames convert much faster than many short ones.
        for frame in chain(_frames(encoded), [None]):
            if frame is not None:
                if resampler is None:  # Mono needs no interleaving, and a resampler with nothing to do costs nothing.
                    planar = "p" * (frame.format.is_planar and len(frame.layout.channels) == 1)
                    resampler = av.AudioResampler(("s16" if "s16" in frame.format.name else "flt") + planar, rate=rate)
                frame.pts = None
                queue.write(frame)  # It refuses a change of rate or channels.
            if resampler and queue.samples >= (_BLOCK_SAMPLES if frame else 1):
                yield from (part.to_ndarray().reshape(part.samples, -1) for part in resampler.resample(queue.read()))


def _frames(encoded: Encoded) -> Iterator[Any]:
    """A pause becomes silence, so that later times hold."""
    import av

    clock, decoded_bytes, lost_bytes, failed = 0.0, 0, 0, list[bytes]()  # `failed` came after the last good packet
    for packet, start in _packets(encoded):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            failed.append(bytes(packet))
            continue
        if not frames:
            continue
        is_amr = bool(failed) and "amr" in packet.stream.codec_context.name  # FFmpeg decodes no pause in a call.
        if start - clock > (0 if is_amr else _MIN_PAUSE):
            yield from _silence(start - clock, frames[0])
            clock = start
        if failed and start > _MIN_PAUSE and not (is_amr or _is_tag(failed[0])):  # A stream may start within a frame.
            lost_bytes += sum(map(len, failed))
        if (content := bytes(packet)).startswith(b"\0\0") and "mp3" in packet.stream.codec_context.name:
            lost_bytes += len(content) - len(content.lstrip(b"\0"))  # Its decoder skips zeros.
        decoded_bytes, failed = decoded_bytes + len(content), []
        for frame in frames:
            clock += frame.samples / frame.sample_rate
            yield frame
    if failed and not _is_tag(failed[0]):
        lost_bytes += sum(map(len, failed[1:]))  # It may stop within one too.
    if lost_bytes * clock > _MISSING_SECONDS * decoded_bytes:
        raise encoded.unusable(f"damaged: {lost_bytes:,} of its bytes cannot be decoded")


def _is_tag(content: bytes) -> bool:
    return content.lstrip(b"\0").startswith(_TAGS)


def _silence(seconds: float, like: Any) -> Iterator[Any]:
    for span in spans(round(seconds * like.sample_rate), _BLOCK_SAMPLES):
        frame = type(like)(like.format, like.layout, span.stop - span.start)
        frame.sample_rate, frame.time_base = like.sample_rate, like.time_base
        for plane in frame.planes:
            plane.update(bytes(plane.buffer_size))
        yield frame


def _open(extent: Extent, can_seek: bool = True, ignores_length: bool = False) -> Any:
    import av

    # Before version 19, PyAV refuses tags that are not UTF-8 unless it is told otherwise.
    any_tags: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    options = {"format_whitelist": _FFMPEG_FORMATS, "protocol_whitelist": "none"}
    options |= {"ignore_length": "1"} if ignores_length else {}
    return av.open(ExtentReader(extent, can_seek), "r", container_options=options, **any_tags)


def _packets(encoded: Encoded) -> Iterator[tuple[Any, float]]:
    """Those of the only audio track, each with the second at which it starts. An empty one marks the end."""
    is_open_ended = _PLAIN_WAV.match(encoded.head)  # It comes here only if its samples go past the declared length.
    with _open(encoded.extent, ignores_length=bool(is_open_ended)) as container:
        if len(tracks := [stream for stream in container.streams.audio if stream.codec_context]) != 1:
            raise encoded.unusable(f"has {len(tracks)} audio tracks that can be decoded; save one on its own")
        track, tick, kind = tracks[0], float(tracks[0].time_base), container.format.name.partition(",")[0]
        index = track.index
        origin = (container.start_time or 0) / 1e6  # the file's own time at which the recording starts
        if kind == "matroska" and origin < _MISSING_SECONDS:  # That is only the delay of its codec.
            origin = 0
        clock, end, last_byte, has_skipped = -math.inf, 0.0, 0, False  # `end` is the latest time of any track
        for packet in container.demux():
            if not (size := packet.size):
                continue
            if (position := packet.pos) is not None:
                if not last_byte and kind in ("mp3", "aac", "ac3", "eac3"):  # Junk may also be a packet's start.
                    _require_no_lost_start(encoded, position + max(0, size - _MAX_FRAME_BYTES))
                has_skipped, last_byte = has_skipped or position - last_byte > _FRAMING_BYTES, position + size
            if packet.stream_index != index:
                end = max(end, float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base))
            else:
                so_far, pts, seconds = max(clock, 0), packet.pts, (packet.duration or 0) * tick
                start = so_far if pts is None else pts * tick - origin
                if _MISSING_SECONDS < start - clock < math.inf and seconds and (has_skipped or kind == "flac"):
                    raise encoded.unusable(f"damaged: {start - clock:.2f} s are missing at {clock:.2f} s")
                if start - so_far > _MAX_PAUSE or start - clock < -_MIN_PAUSE:  # The times start anew.
                    origin, start = origin + start - so_far, so_far
                if kind == "mov" and packet.is_corrupt:
                    raise encoded.truncated()
                yield packet, start
                clock, has_skipped = start + (seconds if seconds < _MAX_PAUSE else 0), False
        closing = type(packet)()  # An empty packet draws out what the decoder still holds.
        closing.stream = track
        yield closing, clock
        if not is_open_ended:
            _require_whole(encoded, track, kind, origin + clock, max(end, origin + clock), last_byte)


def _require_no_lost_start(encoded: Encoded, first_byte: int) -> None:
    """Of a format that is only frames in a row, all before the first is skipped. Zeros after a tag only pad it."""
    size = sum(byte << 7 * place for place, byte in enumerate(encoded.head[9:5:-1]))  # ID3 has seven bits a byte
    tag_bytes = 10 + size if encoded.head.startswith(b"ID3") else 0
    skipped = encoded.extent.part(tag_bytes, first_byte).read(0, first_byte)
    if len(skipped.lstrip(b"\0") if tag_bytes else skipped) > _LEAD_IN_BYTES and not _is_tag(skipped):
        raise encoded.unusable(f"damaged: {len(skipped):,} bytes at its start cannot be read as audio")


def _require_whole(encoded: Encoded, track: Any, kind: str, audio_end: float, end: float, last_byte: int) -> None:
    """The packets reached these times, and `last_byte`. A length that FFmpeg guessed from the size does not count."""
    # The demuxer of AVI runs on into a joined file, and drops its sound.
    encoded.require_no_other_file(8 + int.from_bytes(encoded.head[4:8], "little") if kind == "avi" else last_byte)
    if kind == "ogg" and {video.codec_context.name for video in track.container.streams.video} & {"theora", "vp8"}:
        raise encoded.unusable("Ogg video cannot show that its sound is whole; save the sound on its own")
    declared = float(((track.start_time or 0) + max(track.duration or 0, track.frames)) * track.time_base)
    if kind in ("matroska", "flv", "asf", "wav"):
        with _open(encoded.extent, can_seek=False) as unsized:
            ticks, audio_end = unsized.streams.audio[0].duration, end
            declared = float(ticks * track.time_base) if ticks else (unsized.duration or 0) / 1e6
    elif kind == "mp3" and declared > audio_end + _MIN_PAUSE:
        with _open(encoded.extent.part(0, last_byte - 1)) as shorter:
            declared = declared if shorter.duration == track.container.duration else 0  # A guess has changed.
    elif kind not in ("mov", "avi", "caf", "wv", "ape"):
        declared = 0
    # A program that writes to a pipe may guess the length, but never that of an MP3 or MP4.
    is_guessed = (encoded.is_piped and kind not in ("mp3", "mov")) or (kind == "wav" and declared > _STREAMED_SECONDS)
    if declared > audio_end + _MIN_PAUSE and not is_guessed:
        raise encoded.truncated()
    # Where no length can show that a demuxer gave up early or skipped something, the bytes that it left do.
    has_no_length = {"matroska": not declared, "mov": not track.frames}.get(kind, kind in ("aac", "wav", "voc"))
    index_bytes = 0 if kind == "aac" else _INDEX_SHARE * encoded.extent.size
    if has_no_length and encoded.extent.size - last_byte > _FRAMING_BYTES + index_bytes:
        raise encoded.unusable(f"damaged: {encoded.extent.size - last_byte:,} of its bytes cannot be read as audio")
