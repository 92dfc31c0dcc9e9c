"""What phones, browsers and meeting tools write, decoded by FFmpeg's libraries through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import av
import numpy as np

from ivector_torch.io.audio import pcm
from ivector_torch.io.audio.encoded import (
    HEADERLESS_SUFFIXES,
    MISSING_SECONDS,
    Encoded,
    Extent,
    ExtentReader,
    starts_like_audio,
)

# Only formats that hold their own samples are opened, and no protocol is allowed, so nothing else is ever read.
_BARE_FORMATS = {"mp3", "aac", "loas", "ac3", "eac3", "amr"}  # frames in a row, with tags between joined files
_TIMED_FORMATS = {"mov", "matroska", "ogg", "flac", "mpegts", "mpeg", "flv", "asf"}  # their packets carry times
_FORMATS = _BARE_FORMATS | _TIMED_FORMATS | {"wav", "aiff", "caf", "avi", "wv", "ape", "voc", "ircam"}
_OPTIONS = {"format_whitelist": ",".join(sorted(_FORMATS)), "protocol_whitelist": "none"}
# Before version 19, PyAV refuses tags that are not UTF-8 unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}

_BLOCK_SAMPLES = 2**16
_MIN_PAUSE = 0.2  # seconds; less may be the encoder's delay
_MAX_PAUSE = 600  # seconds; more is a jump of the recorder's clock
_FRAMING_BYTES = 512  # a container puts fewer than this between two packets
_MAX_TRAILING_BYTES = 4096  # that are neither audio nor a known tag
_MAX_SKIPPED_BYTES = 2**20
_AMR_PAUSE_BYTES = 7  # frames this small stand for a pause in a call, and FFmpeg does not decode them
_MAX_INDEX_SHARE = 0.05  # of a file's bytes, for the index after its last packet


class _Packet(NamedTuple):
    packet: Any
    start: float  # seconds from the start of the recording
    seconds: float
    is_timed: bool  # whether the file states `start`, so that a pause before the packet is real


def measure(encoded: Encoded, enough_seconds: float) -> tuple[int, float]:
    """The sample rate and about the length in seconds, without decoding. Counting stops at `enough_seconds`."""
    if (declared := pcm.read_mp3_length(encoded.extent)) and declared.is_whole_file:
        return declared.rate, declared.seconds
    rate, seconds = 0, 0.0
    with _refusing(encoded):
        for found in _packets(encoded):
            rate = rate or found.packet.stream.codec_context.sample_rate
            seconds = found.start + found.seconds
            if seconds > enough_seconds:
                break
    if not rate:
        raise encoded.unusable("holds no samples")
    return rate, max(seconds, 0.0)


def decode(encoded: Encoded, rate: int) -> Iterator[np.ndarray]:
    """Blocks of [samples, channels] at `rate`. A pause or a damaged packet becomes silence, so later times hold."""
    converter = _Converter(rate)
    decoded_bytes, lost, newly_lost, failures = 0, 0.0, 0.0, 0
    with _refusing(encoded):
        for packet, start, seconds, is_timed in _packets(encoded):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                if packet.size <= _AMR_PAUSE_BYTES and packet.stream.codec_context.name.startswith("amr"):
                    yield from converter.add_silence(seconds)
                    continue
                # Where the frames cannot be told apart, all that is damaged comes as one large packet.
                by_size = 0 if is_timed or not decoded_bytes else packet.size * converter.seconds / decoded_bytes
                newly_lost, failures = newly_lost + max(seconds, by_size), failures + 1
                continue
            if not frames:
                continue
            pause = start - converter.seconds if is_timed else 0.0
            if failures or pause > _MIN_PAUSE:
                lost += newly_lost
                _require_little_lost(encoded, lost, converter.seconds)
                yield from converter.add_silence(max(pause, newly_lost))
                newly_lost, failures = 0.0, 0
            decoded_bytes += packet.size
            for frame in frames:
                yield from converter.add(frame)
        if failures > 1:  # One is the frame in which a stream was stopped, or padding.
            _require_little_lost(encoded, lost + newly_lost, converter.seconds)
        yield from converter.finish()


def _require_little_lost(encoded: Encoded, lost: float, position: float) -> None:
    if lost > MISSING_SECONDS:
        raise encoded.unusable(f"damaged: {lost:.2f} s cannot be decoded, the last of it at {position:.2f} s")


@contextmanager
def _refusing(encoded: Encoded) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError:
        if encoded.name.lower().endswith(HEADERLESS_SUFFIXES):
            raise encoded.unusable("raw audio has no header to give its sample rate") from None
        raise encoded.unusable("cannot be decoded: it is truncated, damaged or not audio") from None


def _open(reader: ExtentReader, ignores_length: bool = False) -> Any:
    options = _OPTIONS | {"ignore_length": "1"} if ignores_length else _OPTIONS
    return av.open(reader, "r", container_options=options, **_ANY_TAGS)


def _packets(encoded: Encoded) -> Iterator[_Packet]:
    """The audio packets of a file, or of several that were joined end to end. Raises if some are missing."""
    clock, rest = 0.0, encoded.extent
    while rest.size:
        head = rest.read(0, 1024)
        if length := pcm.tag_length(head) or pcm.padding_length(head):
            rest = rest.part(length)
            continue
        if clock and rest.size < _MAX_TRAILING_BYTES and not starts_like_audio(head):
            return
        part, length = _first_file(encoded._replace(extent=rest), head)
        is_streamed = head.startswith(b"fLaC") and not pcm.flac_declares_length(head, rest.size)
        with _open(ExtentReader(part), ignores_length=pcm.is_wav(head)) as container:
            track = _Track(container, encoded._replace(extent=part), clock)
            yield from track.bare_packets() if track.kind in _BARE_FORMATS else track.contained_packets()
            yield track.closing_packet()
            # A program that writes to a pipe may guess the length, but never that of an MP3 or MP4.
            is_guessed = is_streamed or (encoded.is_piped and track.kind not in ("mp3", "mov"))
            if not is_guessed and track.is_cut():
                raise encoded.truncated()
        clock, rest = track.clock, rest.part(track.end_byte or length)


def _first_file(encoded: Encoded, head: bytes) -> tuple[Extent, int]:
    """The bytes to decode of the file that starts with `head`, and the byte at which the next file starts."""
    extent, length = encoded.extent, encoded.extent.size
    if pcm.is_wav(head):
        wav = pcm.read_wav(encoded, head)
        return extent if wav.is_open_ended else extent.part(0, wav.start + wav.size), wav.next_wav or length
    if head.startswith(b"OggS"):
        length = pcm.first_ogg_length(encoded)
    elif head.startswith(pcm.MATROSKA_SIGNATURE):
        length = pcm.first_matroska_length(extent)
    elif head[4:8] == b"ftyp":
        length = pcm.first_mp4_length(extent)
    elif head.startswith(b"caff"):
        pcm.require_whole_caf(encoded)
    return extent.part(0, length), length


class _Track:
    """The only audio track of one file."""

    def __init__(self, container: Any, encoded: Encoded, clock: float) -> None:
        tracks = [stream for stream in container.streams.audio if stream.codec_context is not None]
        if not tracks:
            raise encoded.unusable("has no audio track that can be decoded")
        if len(tracks) > 1:
            raise encoded.unusable(
                f"has {len(tracks)} audio tracks, which may hold different speakers; save the one to use on its own"
            )
        self.kind: str = container.format.name.partition(",")[0]
        self.clock = clock  # seconds into the recording at which the last packet ended
        self.end_byte: int | None = None  # where the packets showed that another file begins
        self._container, self._stream, self._encoded = container, tracks[0], encoded
        self._tick = float(self._stream.time_base)  # seconds
        self._first_clock = clock
        self._last_time = 0.0  # by the file's own times, when the last packet of any track ended

    def bare_packets(self) -> Iterator[_Packet]:
        """Frames in a row, up to where another file begins. Bytes that FFmpeg skips as no frame count as lost."""
        extent, is_mp3, tick = self._encoded.extent, self.kind == "mp3", self._tick
        position, frame_bytes, skipped_bytes, first_frame = 0, 0, 0, b""
        for packet in self._container.demux(self._stream):
            data = bytes(packet)
            frame = data.lstrip(b"\0") if is_mp3 else data
            if not first_frame:
                position, first_frame = packet.pos or 0, frame
            if is_mp3:  # Its packets hold every byte of the file, in order.
                skipped, following = len(data) - len(frame), frame
            else:
                following = extent.read(position, len(frame))
                skipped = 0 if following == frame else extent.read(position, _MAX_SKIPPED_BYTES).find(frame)
            if not frame:
                position += skipped
                continue
            if frame_bytes and (pcm.tag_length(following) or self._changes_setup(first_frame, frame)):
                self.end_byte = position + (skipped if is_mp3 else 0)
                return
            if frame_bytes and skipped:
                skipped_bytes += skipped if skipped > 0 else _MAX_SKIPPED_BYTES
                lost = skipped_bytes / frame_bytes * (self.clock - self._first_clock)
                _require_little_lost(self._encoded, lost, self.clock)
            position, frame_bytes = position + max(skipped, 0) + len(frame), frame_bytes + len(frame)
            seconds = (packet.duration or 0) * tick
            yield _Packet(packet, self.clock, seconds, is_timed=False)
            self.clock += seconds

    def _changes_setup(self, first_frame: bytes, frame: bytes) -> bool:
        """FFmpeg times every AAC frame by the rate of the first. The third byte of a frame holds its own."""
        return self.kind == "aac" and frame[2:3] != first_frame[2:3]

    def contained_packets(self) -> Iterator[_Packet]:
        """The packets of all tracks are followed, to tell a pause in the audio from bytes that could not be read."""
        kind, track, tick, is_timed = self.kind, self._stream.index, self._tick, self.kind in _TIMED_FORMATS
        expected: float | None = None  # by the file's own times, when the last audio packet ended
        first_pts = min(self._stream.start_time or 0, 0)
        last_byte, has_skipped_bytes = 0, False
        for packet in self._container.demux():
            size, position, pts = packet.size, packet.pos, packet.pts
            if not size:
                continue
            if position is not None:
                has_skipped_bytes |= position - last_byte > _FRAMING_BYTES
                last_byte = position + size
            if packet.stream_index != track:
                if pts is not None:
                    self._last_time = max(self._last_time, float((pts + (packet.duration or 0)) * packet.time_base))
                continue
            if kind == "mov" and packet.is_corrupt:
                raise self._encoded.truncated()
            seconds = (packet.duration or 0) * tick
            seconds = seconds if seconds < _MAX_PAUSE else 0.0
            if is_timed and pts is not None:
                # Packets before the track's start only prime the decoder, which drops their samples.
                gap = min(pts - first_pts, 0) * tick if expected is None else pts * tick - expected
                if gap > MISSING_SECONDS and seconds and (has_skipped_bytes or kind == "flac"):
                    _require_little_lost(self._encoded, gap, self.clock)
                if gap < _MAX_PAUSE and (gap > -_MIN_PAUSE or expected is None):  # or else the times start again
                    self.clock += gap
                expected = pts * tick
            yield _Packet(packet, self.clock, seconds, is_timed)
            self.clock += seconds
            expected, has_skipped_bytes = None if expected is None else expected + seconds, False
        self._last_time = max(self._last_time, expected or 0)
        # These have no length to compare with, and their demuxers take damage for the end.
        if (kind == "mov" and not self._stream.frames) or (kind == "matroska" and not self._container.duration):
            size = self._encoded.extent.size
            if size - last_byte > _FRAMING_BYTES + _MAX_INDEX_SHARE * size:
                raise self._encoded.unusable(f"damaged: nothing can be read after {self.clock:.2f} s")

    def closing_packet(self) -> _Packet:
        """An empty packet draws out what the decoder still holds."""
        packet = av.Packet()
        packet.stream = self._stream
        return _Packet(packet, self.clock, 0.0, is_timed=False)

    def is_cut(self) -> bool:
        """Whether the file declares more than its packets held. A length that FFmpeg only guessed does not count."""
        held, extent = self.clock - self._first_clock, self._encoded.extent
        if self.kind == "mp3":
            mp3 = pcm.read_mp3_length(extent)
            return mp3 is not None and mp3.seconds > held + MISSING_SECONDS
        if self.kind in ("mov", "flac", "aiff", "wv", "ape"):
            return (self._stream.duration or 0) * self._tick > held + _MIN_PAUSE
        if self.kind == "avi":  # It counts its length in ticks.
            return self._stream.frames * self._tick > held + _MIN_PAUSE
        if self.kind == "asf":  # FFmpeg drops the declared length if it can see that the file is too small for it.
            with _open(ExtentReader(extent, can_seek=False)) as unsized:
                return (unsized.duration or 0) / av.time_base > self._last_time + _MIN_PAUSE
        declared = (self._container.duration or 0) / av.time_base
        return self.kind in ("matroska", "flv") and declared > self._last_time + _MIN_PAUSE


class _Converter:
    """Gathers decoded frames, whose rate and layout may change, into interleaved blocks at one rate."""

    def __init__(self, rate: int) -> None:
        self.seconds = 0.0  # taken so far
        self._rate = rate
        self._format = ""  # of the blocks, from the first frame
        self._setup: tuple[str, str, int] | None = None  # of the frames that are being gathered
        self._fifo = av.AudioFifo()
        self._resampler = av.AudioResampler()

    def add(self, frame: Any) -> list[np.ndarray]:
        blocks, setup = [], (frame.format.name, frame.layout.name, frame.sample_rate)
        if setup != self._setup:
            blocks = self.finish()
            self._format = self._format or ("s16" if setup[0].startswith("s16") else "flt")
            self._setup, self._fifo = setup, av.AudioFifo()
            self._resampler = av.AudioResampler(self._format, rate=self._rate)
        frame.pts = None
        self._fifo.write(frame)
        self.seconds += frame.samples / setup[2]
        return blocks + self._convert(self._fifo.read()) if self._fifo.samples >= _BLOCK_SAMPLES else blocks

    def add_silence(self, seconds: float) -> Iterator[np.ndarray]:
        if not self._format:  # Nothing has been decoded yet.
            self.seconds += seconds
            return
        yield from self.finish()
        count, dtype = round(seconds * self._rate), np.int16 if self._format == "s16" else np.float32
        for start in range(0, count, _BLOCK_SAMPLES):
            yield np.zeros((min(_BLOCK_SAMPLES, count - start), 1), dtype)
        self.seconds += seconds

    def finish(self) -> list[np.ndarray]:
        if self._setup is None:
            return []
        self._setup = None
        return (self._convert(self._fifo.read()) if self._fifo.samples else []) + self._convert(None)

    def _convert(self, frame: Any) -> list[np.ndarray]:
        converted = self._resampler.resample(frame)
        return [one.to_ndarray().reshape(one.samples, -1) for one in converted if one is not None and one.samples]
