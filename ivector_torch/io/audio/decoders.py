"""The two libraries that decode audio: libsndfile through soundfile, and FFmpeg through PyAV.

Both pass over what they cannot read, and take a cut for the end. So what they give is checked against what the file
declares. PyAV is imported only when a recording needs it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import soundfile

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

# Only formats that hold their own samples are opened, and no protocol is allowed, so nothing else is ever read.
_TIMED_FORMATS = {"mov", "matroska", "ogg", "flac", "mpegts", "mpeg", "flv", "asf", "avi"}  # their packets carry times
_OTHER_FORMATS = {"mp3", "aac", "loas", "ac3", "eac3", "amr", "wav", "caf", "wv", "ape", "voc", "ircam"}
_OPTIONS = {"format_whitelist": ",".join(_TIMED_FORMATS | _OTHER_FORMATS), "protocol_whitelist": "none"}

_BLOCK_SAMPLES = 2**16
_MIN_PAUSE = 0.2  # seconds; less may be the encoder's delay
_MAX_PAUSE = 600  # seconds; more is a jump of the recorder's clock
_STREAMED_SECONDS = 24 * 3600  # a compressed WAV that was written to a pipe declares more than this
_FRAMING_BYTES = 512  # a container puts fewer than this between two packets
_INDEX_SHARE = 0.05  # of a container's bytes may follow its last packet
_AMR_PAUSE_BYTES = 7  # frames this small stand for a pause in a call, and FFmpeg does not decode them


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
        if (
            self.is_compressed
            and stop == self.length
            and self._encoded.extent.size - _byte(self._file) > _MAX_TAG_BYTES
        ):
            raise self._encoded.overlong()
        return samples


@contextmanager
def open_pcm(encoded: Encoded) -> Iterator[PcmFile | None]:
    """None for what is left to FFmpeg: the other formats, and files that give no length at which to stop."""
    encoded.require_last_page()
    is_wav = _PLAIN_WAV.match(encoded.head)
    if not (is_wav or _LIBSNDFILE_FORMATS.match(encoded.head)):
        yield None
        return
    if encoded.head.startswith(b"NIST") and b"embedded-shorten" in encoded.head:
        raise encoded.unusable("SPHERE with shorten compression; convert it with sph2pipe")
    source: int | ExtentReader
    if encoded.is_whole_file and os.name == "posix":
        encoded.extent.file.seek(0)
        source = os.dup(encoded.extent.file.fileno())  # libsndfile closes its copy, also when it fails
    else:
        source = ExtentReader(encoded.extent)
    with encoded.decoding(), soundfile.SoundFile(source) as file:
        sound = PcmFile(file, encoded)
        if sound.format == "OGG" and "libogg reports a hole" in file.extra_info:  # It took the next page for the first.
            raise encoded.unusable("damaged: a page of its audio is missing")
        if sound.is_compressed:
            # A FLAC that was written to a pipe gives no count of samples, or passes on the huge one of a WAV.
            most = max(_STREAMED_BYTES // 8, 20 * encoded.extent.size) if sound.format == "FLAC" else 2**62
            yield sound if 0 < sound.length < most else None
            return
        _require_plain_samples(file, encoded)
        if not encoded.is_piped and _is_cut(file, encoded):
            raise encoded.truncated()
        if (goes_on := _goes_on(file, encoded)) and not is_wav:
            raise encoded.overlong()
        yield None if goes_on else sound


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


def _require_plain_samples(file: soundfile.SoundFile, encoded: Encoded) -> None:
    """Some writers put 24 bits into the low end of 4 bytes, which libsndfile reads as noise."""
    is_misplaced = file.subtype == "PCM_24" and "Ambiguous information" in file.extra_info
    if file.subtype == "PCM_32" and re.search(r"Valid Bits +: 24", file.extra_info):
        is_misplaced = (file.read(2**12, "int32") % 2**8).any()
    if is_misplaced:
        raise encoded.unusable("its samples are padded in a non-standard way; convert it to plain PCM")


def _byte(file: soundfile.SoundFile) -> int:
    """How far libsndfile has read."""
    return os.lseek(file.name, 0, os.SEEK_CUR) if isinstance(file.name, int) else file.name.tell()


class _Packet(NamedTuple):
    packet: Any
    start: float  # seconds from the start of the recording
    seconds: float
    is_timed: bool  # whether the file states `start`, so that a pause before the packet is real


def measure(encoded: Encoded, enough_seconds: float) -> tuple[int, int, float]:
    """The sample rate, the channels and about the seconds, without decoding. Counting stops at `enough_seconds`."""
    rate, channels, end = 0, 0, 0.0
    with encoded.decoding():
        for packet, start, seconds, _ in _packets(encoded):
            if not rate:
                rate, channels = packet.stream.codec_context.sample_rate, packet.stream.codec_context.channels
            if (end := start + seconds) > enough_seconds:
                break
    if not rate:
        raise encoded.unusable("holds no samples")
    return rate, channels, max(end, 0.0)


def decode(encoded: Encoded, rate: int) -> Iterator[np.ndarray]:
    """Blocks of [samples, channels] at `rate`: int16 if the codec gives that, and else float32."""
    import av

    with encoded.decoding():
        resampler = None
        for block in _gathered(_frames(encoded), encoded):
            resampler = resampler or av.AudioResampler("s16" if "s16" in block.format.name else "flt", rate=rate)
            yield from map(_as_array, resampler.resample(block))
        yield from map(_as_array, resampler.resample(None) if resampler else ())


def _as_array(frame: Any) -> np.ndarray:
    return frame.to_ndarray().reshape(frame.samples, -1)


def _gathered(frames: Iterator[Any], encoded: Encoded) -> Iterator[Any]:
    """Few long frames, which convert much faster than many short ones."""
    import av

    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        try:
            queue.write(frame)
        except ValueError:
            raise encoded.unusable("its sample rate or channels change on the way; convert it to one format") from None
        if queue.samples >= _BLOCK_SAMPLES:
            yield queue.read()
    if queue.samples:
        yield queue.read()


def _frames(encoded: Encoded) -> Iterator[Any]:
    """A pause or a little damage becomes silence, so that later times hold. More damage is refused."""
    import av

    clock, decoded_bytes, lost = 0.0, 0, 0.0
    failed: list[float] = []  # the seconds of each packet since the last one that could be decoded
    frame, is_in_tag = None, False
    for packet, start, seconds, is_timed in _packets(encoded):
        # Without times, whatever lies between two frames comes with a packet. Its size tells how long it would last.
        content, seconds_per_byte = (b"", 0.0) if is_timed else (bytes(packet), clock / max(decoded_bytes, 1))
        try:
            frames = packet.decode()
        except av.FFmpegError:
            is_in_tag = is_in_tag or content.lstrip(b"\0").startswith(_TAGS)
            if frame and packet.size <= _AMR_PAUSE_BYTES and packet.stream.codec_context.name.startswith("amr"):
                clock += seconds
                yield from _silence(seconds, frame)
            elif not is_in_tag:
                failed.append(max(seconds, packet.size * seconds_per_byte))
            continue
        if not frames:
            continue
        if content.startswith(b"\0\0") and packet.stream.container.format.name == "mp3":  # Its decoder skips zeros.
            failed.append((len(content) - len(content.lstrip(b"\0"))) * seconds_per_byte)
        pause = start - clock if is_timed else 0.0
        if failed or pause > _MIN_PAUSE:
            lost += sum(failed)
            _require_little_lost(encoded, lost, clock)
            pause, failed = max(pause, sum(failed)), []
            yield from _silence(pause if frame else 0, frames[0])
            clock += pause
        decoded_bytes, is_in_tag = decoded_bytes + packet.size, False
        for frame in frames:
            clock += frame.samples / frame.sample_rate
            yield frame
    if len(failed) > 1:  # One is the frame in which a stream was stopped, or padding.
        _require_little_lost(encoded, lost + sum(failed), clock)


def _silence(seconds: float, like: Any) -> Iterator[Any]:
    import av

    count = round(seconds * like.sample_rate)
    for start in range(0, count, _BLOCK_SAMPLES):
        frame = av.AudioFrame(like.format, like.layout, min(_BLOCK_SAMPLES, count - start))
        frame.sample_rate, frame.time_base = like.sample_rate, like.time_base
        for plane in frame.planes:
            plane.update(bytes(plane.buffer_size))
        yield frame


def _require_little_lost(encoded: Encoded, lost: float, position: float) -> None:
    if lost > _MISSING_SECONDS:
        raise encoded.unusable(f"damaged: {lost:.2f} s cannot be decoded, the last of it at {position:.2f} s")


def _open(extent: Extent, can_seek: bool = True, ignores_length: bool = False) -> Any:
    import av

    # Before version 19, PyAV refuses tags that are not UTF-8 unless it is told otherwise.
    any_tags: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    options = _OPTIONS | {"ignore_length": "1"} if ignores_length else _OPTIONS
    return av.open(ExtentReader(extent, can_seek), "r", container_options=options, **any_tags)


def _packets(encoded: Encoded) -> Iterator[_Packet]:
    """Those of the only audio track. Other tracks are followed too, to tell a pause from bytes that were skipped."""
    import av

    # A WAV of plain samples comes here only if they go on past its declared length.
    is_open_ended = _PLAIN_WAV.match(encoded.head) is not None
    with _open(encoded.extent, ignores_length=is_open_ended) as container:
        track, kind = _only_track(container, encoded), container.format.name.partition(",")[0]
        index, tick, is_timed = track.index, float(track.time_base), kind in _TIMED_FORMATS
        clock = -(track.start_time or 0) * tick if kind == "mp3" else 0.0  # seconds into the recording
        expected: float | None = None  # when the last audio packet ended, by the file's own times
        others_end, last_byte, has_skipped_bytes = 0.0, 0, False
        for packet in container.demux():
            size, position, pts = packet.size, packet.pos, packet.pts
            if not size:
                continue
            if position is not None:
                has_skipped_bytes |= position - last_byte > _FRAMING_BYTES
                last_byte = position + size
            if packet.stream_index != index:
                others_end = max(others_end, float(((pts or 0) + (packet.duration or 0)) * packet.time_base))
                continue
            if kind == "mov" and packet.is_corrupt:
                raise encoded.truncated()
            seconds = (packet.duration or 0) * tick
            seconds = seconds if seconds < _MAX_PAUSE else 0.0
            if is_timed and pts is not None:
                # Packets before the track's start only prime the decoder, which drops their samples.
                gap = min(pts - min(track.start_time or 0, 0), 0) * tick if expected is None else pts * tick - expected
                if gap > _MISSING_SECONDS and seconds and (has_skipped_bytes or kind == "flac"):
                    _require_little_lost(encoded, gap, clock)
                if gap < _MAX_PAUSE and (gap > -_MIN_PAUSE or expected is None):  # or else the times start again
                    clock += gap
                expected = pts * tick
            yield _Packet(packet, clock, seconds, is_timed)
            clock, has_skipped_bytes = clock + seconds, False
            expected = None if expected is None else expected + seconds

        closing = av.Packet()  # An empty packet draws out what the decoder still holds.
        closing.stream = track
        yield _Packet(closing, clock, 0.0, is_timed=False)
        if not is_open_ended:
            _require_whole(encoded, track, kind, clock, max(others_end, expected or clock), last_byte)


def _only_track(container: Any, encoded: Encoded) -> Any:
    tracks = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not tracks:
        raise encoded.unusable("has no audio track that can be decoded")
    if len(tracks) > 1:
        raise encoded.unusable(
            f"has {len(tracks)} audio tracks, which may hold different speakers; save the one to use on its own"
        )
    return tracks[0]


def _require_whole(encoded: Encoded, track: Any, kind: str, seconds: float, end: float, last_byte: int) -> None:
    """The audio's packets lasted `seconds`. Those of all tracks reached the time `end`, and `last_byte`."""
    encoded.require_no_other_file(last_byte)
    declared = 0.0  # FFmpeg guesses a missing length from the file's size, and such a guess does not count.
    if kind in ("mov", "avi", "caf", "wv", "ape"):
        declared, end = float(max(track.duration or 0, track.frames) * track.time_base), seconds
    elif kind in ("matroska", "flv", "asf", "wav"):
        with _open(encoded.extent, can_seek=False) as stream:  # It has no size to guess from.
            declared = _stated_seconds(stream)
    elif kind == "mp3" and _stated_seconds(track.container) > (end := seconds) + _MISSING_SECONDS:
        with _open(encoded.extent.part(0, last_byte - 1)) as shorter:  # A guess would be another.
            declared = _stated_seconds(shorter) if shorter.duration == track.container.duration else 0.0
    # A program that writes to a pipe may guess the length, but never that of an MP3 or MP4.
    is_guessed = (encoded.is_piped and kind not in ("mp3", "mov")) or (kind == "wav" and declared > _STREAMED_SECONDS)
    if declared > end + (_MISSING_SECONDS if kind == "mp3" else _MIN_PAUSE) and not is_guessed:
        raise encoded.truncated()

    # Where no length can show that a demuxer gave up early or skipped something, the bytes that it left do.
    size = encoded.extent.size
    has_no_length = (
        kind in ("wav", "voc") or (kind == "matroska" and not declared) or (kind == "mov" and not track.frames)
    )
    if (kind == "aac" or has_no_length) and size - last_byte > _FRAMING_BYTES + has_no_length * _INDEX_SHARE * size:
        raise encoded.unusable(f"damaged: {size - last_byte:,} of its bytes cannot be read as audio")


def _stated_seconds(container: Any) -> float:
    track = container.streams.audio[0]
    return float(track.duration * track.time_base) if track.duration else (container.duration or 0) / 1e6
