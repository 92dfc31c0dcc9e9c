"""Every recording is read whole and once, or refused by name."""

import errno
import io
import multiprocessing
import os
import struct
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import av
import kaldiio
import numpy as np
import pytest
import scipy.signal
import soundfile
import torch

from ivector_torch.core.errors import ChannelsDiffer, InputError, UnusableAudio
from ivector_torch.io.audio import clips as audio
from ivector_torch.io.audio import decoders
from ivector_torch.io.audio import encoded as spool
from ivector_torch.io.audio.channels import to_mono
from ivector_torch.io.audio.clips import Clip, own_channels, read_audio, read_blocks, read_header
from ivector_torch.io.audio.encoded import is_audio
from ivector_torch.model.recordings import decode, speech_channels

RATE = 16000
SECONDS = 4


def voice(seconds=SECONDS, rate=RATE, pitch=170.0):
    """Syllables of a gliding harmonic sound, with pauses between them."""
    time = np.arange(round(seconds * rate)) / rate
    phase = 2 * np.pi * pitch * time + 30 * np.sin(2.3 * time)
    loudness = np.sin(pitch / 20 * time).clip(0) ** 2
    return (6000 * loudness * sum(np.sin(k * phase) / k for k in range(1, 7))).astype(np.int16)


VOICE = voice()


class Pipe(io.BytesIO):
    """A writer cannot go back to fill in its header, and a reader cannot look ahead."""

    def seekable(self):
        return False


def read_encoded(data, name="audio", channel=None):
    recording = decode(data, name, None, channel)
    return recording.samples, recording.rate


def encode(container, codec, samples=VOICE, rate=RATE, streamed=False, tracks=1, skipped=(0, 0), title=None, **options):
    """The packets that start between the two times in `skipped` are left out."""
    samples, target = np.atleast_2d(samples), Pipe() if streamed else io.BytesIO()
    layout = ("mono", "stereo")[len(samples) - 1]
    with av.open(target, "w", container, options) as output:
        output.metadata.update({"title": title} if title else {})
        for stream in [output.add_stream(codec, rate, layout=layout) for _ in range(tracks)]:
            frame = av.AudioFrame.from_ndarray(samples, "s16p", layout)
            frame.sample_rate, frame.pts = rate, 0
            for packet in [*stream.encode(frame), *stream.encode(None)]:
                if not (packet.pts and skipped[0] <= packet.pts * packet.time_base < skipped[1]):
                    output.mux(packet)
    return target.getvalue()


def by_libsndfile(kind, subtype=None, samples=VOICE, rate=RATE):
    soundfile.write(buffer := io.BytesIO(), samples, rate, subtype, format=kind)
    return buffer.getvalue()


def variable_mp3():
    """No Xing header, and a first frame whose bit rate is far above the others'."""
    halves = np.split(VOICE, [RATE // 2])
    frames = []
    for half, bit_rate in zip(halves, (160_000, 24_000), strict=True):
        encoder = av.CodecContext.create("libmp3lame", "w")
        encoder.sample_rate, encoder.layout, encoder.format, encoder.bit_rate = RATE, "mono", "s16p", bit_rate
        frame = av.AudioFrame.from_ndarray(half[None], "s16p", "mono")
        frame.sample_rate = RATE
        frames += [*encoder.encode(frame), *encoder.encode(None)]
    return b"".join(map(bytes, frames))


def wav_claiming(size):
    data = by_libsndfile("WAV")
    return data[:4] + struct.pack("<I", (size + 36) % 2**32) + data[8:40] + struct.pack("<I", size) + data[44:]


def flac_claiming(samples):
    data = by_libsndfile("FLAC")
    return data[:21] + (data[21] >> 4 << 36 | samples).to_bytes(5, "big") + data[26:]


FRAGMENTS = {"movflags": "empty_moov", "frag_duration": "500000"}
FILES = {
    "wav": lambda: by_libsndfile("WAV"),
    "rf64": lambda: by_libsndfile("RF64"),
    "w64": lambda: by_libsndfile("W64"),
    "aiff": lambda: by_libsndfile("AIFF"),
    "au": lambda: by_libsndfile("AU"),
    "caf": lambda: by_libsndfile("CAF"),
    "sphere": lambda: by_libsndfile("NIST"),
    "flac": lambda: by_libsndfile("FLAC"),
    "vorbis": lambda: by_libsndfile("OGG"),
    "opus": lambda: by_libsndfile("OGG", "OPUS"),
    "gsm": lambda: by_libsndfile("WAV", "GSM610"),
    "lame": lambda: by_libsndfile("MP3"),
    "mp3": lambda: encode("mp3", "libmp3lame"),
    "m4a": lambda: encode("ipod", "aac"),
    "webm": lambda: encode("webm", "libopus"),
    "aac": lambda: encode("adts", "aac"),
    "fragmented mp4": lambda: encode("mp4", "aac", streamed=True, **FRAGMENTS),
    "streamed webm": lambda: encode("webm", "libopus", streamed=True, cluster_time_limit="500"),
    "streamed flac": lambda: encode("flac", "flac", streamed=True),
    "streamed mp3": lambda: encode("mp3", "libmp3lame", streamed=True),
}
WITHOUT_LENGTH = {"aac", "streamed webm", "streamed flac", "streamed mp3"}


@pytest.fixture
def saved(tmp_path):
    """Saves bytes under a name that says nothing of their format."""

    def save(data, name="take"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


@pytest.fixture
def decodings(monkeypatch):
    """The names of the recordings that PyAV has decoded, once for each time."""
    names, original = [], decoders.decode

    def counted(encoded, rate):
        names.append(os.path.basename(encoded.name))
        yield from original(encoded, rate)

    monkeypatch.setattr(decoders, "decode", counted)
    return names


def likeness(samples, rate, expected=VOICE):
    """The correlation with `expected`, at the delay where it is highest."""
    samples = samples.numpy()[:: rate // RATE].astype(float)
    size = len(samples) + len(expected)
    products = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(expected, size).conj())
    return products.max() / np.linalg.norm(samples) / np.linalg.norm(expected.astype(float))


@pytest.mark.parametrize("kind", FILES)
def test_every_format_gives_the_same_samples_by_every_route(kind, saved):
    path = saved(data := FILES[kind]())
    samples, rate = read_audio(Clip(path))
    header = read_header(Clip(path))
    assert is_audio(path) and header.rate == rate and samples.dtype in (torch.int16, torch.float32)
    assert SECONDS <= len(samples) / rate < SECONDS + 0.15 and SECONDS - 0.01 < header.seconds < SECONDS + 0.15
    assert likeness(samples, rate) > 0.95 and 0.25 < samples.max() / (1 if samples.is_floating_point() else 2**15) < 0.4
    blocks = list(read_blocks(Clip(path, 0.5, 3.0), 1.1))
    assert [len(block) for block in blocks] == [round(seconds * rate) for seconds in (1.1, 1.1, 0.3)]
    assert torch.equal(torch.cat(blocks), samples[rate // 2 : 3 * rate])
    assert torch.equal(read_audio(Clip(path, 1, 2))[0], samples[rate : 2 * rate])
    with open(path, "rb") as file:
        for source in (data, file, file, Pipe(data)):
            assert torch.equal(read_encoded(source, "upload", None)[0], samples)
    assert torch.equal(read_audio(Clip(f"cat '{path}'", is_command=True))[0], samples)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda size=size: wav_claiming(size) for size in (0, 2000, 0x7FFFF000, 0x7FFFFFFF, 2**31, 2**32 - 1)),
        *(lambda count=count: flac_claiming(count) for count in (0, 2**30 - 1, 2**36 - 1)),
        lambda: encode("wav", "pcm_s16le", streamed=True, rf64="always"),
        lambda: by_libsndfile("WAV") + b"LIST" + struct.pack("<I", 9000) + bytes(9000) + b"TAG" + bytes(125),
        lambda: by_libsndfile("WAV") + b"a few stray bytes",
    ],
)
def test_a_wrong_length_in_a_lossless_header_changes_nothing(make, saved):
    clip = Clip(saved(make()))
    assert np.array_equal(read_audio(clip)[0], VOICE) and read_header(clip).seconds == pytest.approx(SECONDS)


def test_a_variable_rate_mp3_without_a_header_is_read_to_its_end(saved):
    clip = Clip(saved(variable_mp3()))
    samples, rate = read_audio(clip)
    assert SECONDS <= len(samples) / rate == pytest.approx(read_header(clip).seconds)
    assert likeness(samples[-2 * RATE :], rate, VOICE[-2 * RATE :]) > 0.95


@pytest.mark.parametrize("kind", FILES)
def test_files_joined_end_to_end_are_read_whole_or_refused(kind, saved):
    clip = Clip(saved(3 * FILES[kind]()))
    try:
        samples, rate = read_audio(clip)
    except UnusableAudio as problem:
        assert kind not in ("mp3", "lame", "streamed mp3", "aac") and "take: " in str(problem)
    else:
        assert 3 * SECONDS <= len(samples) / rate < 3 * SECONDS + 0.4
        assert read_header(clip).seconds == pytest.approx(3 * SECONDS, abs=0.4)


def test_a_flac_with_more_than_it_declares_is_refused(saved):
    for data in (2 * FILES["flac"](), flac_claiming(RATE)):
        with pytest.raises(UnusableAudio, match="take: holds more audio than its header declares"):
            read_audio(Clip(saved(data)))


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "flac")])
def test_a_change_of_rate_and_channels_is_refused(container, codec, saved):
    other = voice(rate=48000, pitch=240)
    second = encode(container, codec, np.stack([0 * other, other]), 48000)
    with pytest.raises(UnusableAudio, match=r"take: (cannot be decoded|damaged)"):
        read_audio(Clip(saved(encode(container, codec) + second), channel=1))


@pytest.mark.parametrize("kind", ["mp3", "streamed mp3"])
@pytest.mark.parametrize(
    "tail", [bytes(5000), b"TAG" + bytes(125), b"APETAGEX" + bytes(24) + b"\x55" * 2**14], ids=["zeros", "ID3", "APE"]
)
def test_tags_and_padding_after_an_mp3_are_not_audio(kind, tail):
    plain, tagged = (read_encoded(FILES[kind]() + end)[0] for end in (b"", tail))
    assert torch.equal(tagged[: len(plain)], plain) and len(tagged) < len(plain) + RATE / 10


@pytest.mark.parametrize(("container", "codec"), [("matroska", "flac"), ("ipod", "aac"), ("flac", "flac")])
def test_tags_need_not_be_utf8(container, codec):
    data = encode(container, codec, streamed=container == "flac", title="cafe creme")
    assert b"cafe creme" in data
    assert likeness(*read_encoded(data.replace(b"cafe creme", "café crème".encode("latin1")))) > 0.95


def test_a_cut_wav_is_refused_though_its_tags_fill_the_log():
    data = FILES["wav"]()
    tags = b"INFO" + b"".join(name + struct.pack("<I", 900) + b"x" * 900 for name in (b"ICMT", b"INAM", b"IART"))
    body = data[8:36] + b"LIST" + struct.pack("<I", len(tags)) + tags + data[36:]
    whole = b"RIFF" + struct.pack("<I", len(body)) + body
    assert np.array_equal(read_encoded(whole)[0], VOICE)
    with pytest.raises(UnusableAudio, match="truncated"):
        read_encoded(whole[:-RATE])


@pytest.mark.parametrize(("kind", "library", "name"), [("mp3", av, "open"), ("flac", soundfile, "SoundFile")])
def test_an_unforeseen_failure_of_a_decoder_makes_that_file_unusable(kind, library, name, saved, monkeypatch):
    def fail(*_, **__):
        raise TypeError("a surprise")

    clip = Clip(saved(FILES[kind]()))
    monkeypatch.setattr(library, name, fail)
    for read in (read_header, read_audio):
        with pytest.raises(UnusableAudio, match=r"take: cannot be decoded.*TypeError.*a surprise"):
            read(clip)


def test_a_pause_in_a_browsers_recording_keeps_later_times(saved):
    whole, paused = (read_encoded(encode("webm", "libopus", skipped=gap))[0] for gap in ((0, 0), (1, 2)))
    assert len(paused) == pytest.approx(len(whole), abs=500) and not paused[50_000:94_000].any()
    assert likeness(paused[-48000:], 48000, VOICE[-RATE:]) > 0.95


def video(container, codec, delay, picture_codec="mpeg4"):
    with av.open(target := io.BytesIO(), "w", container) as output:
        picture, sound = output.add_stream(picture_codec, 5), output.add_stream(codec, RATE, layout="mono")
        picture.codec_context.width = picture.codec_context.height = 16
        frame = av.AudioFrame.from_ndarray(VOICE[None], "s16p", "mono")
        frame.sample_rate, frame.pts = RATE, delay * RATE
        packets = [*sound.encode(frame), *sound.encode(None)]
        for _ in range(30):
            packets += picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8)))
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return target.getvalue()


@pytest.mark.parametrize(("container", "codec"), [("matroska", "flac"), ("mp4", "aac"), ("mpegts", "aac")])
def test_a_video_whose_sound_starts_late_keeps_its_times(container, codec, saved):
    clip = Clip(saved(video(container, codec, 2)))
    samples = read_audio(clip)[0].numpy().astype(float)
    delay = scipy.signal.correlate(samples, VOICE.astype(float)).argmax() - len(VOICE) + 1
    assert delay / RATE == pytest.approx(2, abs=0.01) and read_header(clip).seconds == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind not in WITHOUT_LENGTH])
def test_a_file_cut_short_of_its_declared_length_is_unusable(kind, saved):
    data = FILES[kind]()
    with pytest.raises(UnusableAudio, match=r"take: .*(truncated|cannot be decoded)"):
        read_audio(Clip(saved(data[: len(data) * 5 // 6])))


def test_a_command_may_guess_the_length_of_a_wav_but_not_of_an_mp3(saved):
    wav, mp3 = (saved(FILES[kind]()[:-4000], kind) for kind in ("wav", "mp3"))
    assert np.array_equal(read_audio(Clip(f"cat '{wav}'", is_command=True))[0], VOICE[:-2000])
    with pytest.raises(UnusableAudio, match="truncated"):
        read_audio(Clip(f"cat '{mp3}'", is_command=True))


@pytest.mark.parametrize("filling", [b"\0", b"\x55"])
@pytest.mark.parametrize(
    "kind", ["flac", "vorbis", "opus", "mp3", "m4a", "webm", "fragmented mp4", *sorted(WITHOUT_LENGTH)]
)
def test_damage_in_the_middle_is_not_passed_over(kind, filling, saved):
    data = FILES[kind]()
    start, size = len(data) // 2, len(data) // 5
    with pytest.raises(UnusableAudio, match=r"take: .*(truncated|damaged|cannot be decoded)"):
        read_audio(Clip(saved(data[:start] + size * filling + data[start + size :])))


@pytest.mark.parametrize("kind", ["mp3", "lame", "streamed mp3", "aac", "ac3"])
def test_an_overwritten_start_is_not_taken_for_a_stream_that_was_joined_late(kind):
    data = encode("ac3", "ac3", voice(rate=48000), 48000) if kind == "ac3" else FILES[kind]()
    size, whole = len(data) // 3, len(read_encoded(data)[0])
    for start in (bytes(size), b"\x55" * size, b"ID3\4\0\0\0\0\0\x14" + bytes(20) + b"\x55" * size):
        with pytest.raises(UnusableAudio, match="damaged"):
            read_encoded(start + data[size:])
    assert whole / 2 < len(read_encoded(data[size:])[0]) < whole


def test_a_large_or_padded_tag_before_an_mp3_is_no_damage():
    data, tag = encode("mp3", "libmp3lame", streamed=True, id3v2_version="0"), b"ID3\4\0\0\0\1\0\0" + bytes(2**14)
    for start in (tag, 2 * tag, tag + bytes(5000)):
        assert torch.equal(read_encoded(start + data)[0], read_encoded(data)[0])


def test_damage_at_the_start_is_not_taken_for_a_pause():
    data = FILES["m4a"]()
    with pytest.raises(UnusableAudio, match="damaged"):
        read_encoded(data[:100] + b"\x55" * (len(data) // 3) + data[100 + len(data) // 3 :])


@pytest.mark.parametrize("kind", ["mp3", "aac", "m4a", "streamed webm", "streamed flac", "caf", "gsm"])
def test_mutated_files_are_read_or_refused(kind):
    data, random, outcomes = FILES[kind](), np.random.default_rng(0), []
    for _ in range(15):
        mutated = np.frombuffer(data, np.uint8).copy()
        mutated[random.integers(-600, 100, 3)] = random.integers(256, size=3)
        try:
            outcomes.append(read_encoded(mutated.tobytes(), "upload")[0].isfinite().all())
        except InputError as error:
            outcomes.append(str(error).startswith("upload: "))
    assert all(outcomes)


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp3"])
@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:4,\n{path}\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nfile://{path}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.aac\n",
    ],
)
def test_playlists_and_urls_are_never_followed(text, name, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = saved(FILES["aac"](), "a.aac")
    playlist = text.format(path=target).encode()
    assert not is_audio(saved(playlist, "list.m3u8"))
    for read in (lambda: read_audio(Clip(saved(playlist, name))), lambda: read_encoded(playlist, name)):
        with pytest.raises(UnusableAudio, match=f"{name}: cannot be decoded"):
            read()
    for url in (f"file://{target}", "concat:a.aac|a.aac"):
        with pytest.raises(InputError, match="no such audio file"):
            read_audio(Clip(url))


def test_what_is_audio(saved, tmp_path):
    assert is_audio("Call.M4A") and is_audio(saved(FILES["webm"](), "blob.txt"))
    texts = [
        "a b target\n".encode("utf-16"),
        b"",
        b"ID3 spk\n",
        b"G a\n" * 300,
        b"\0\0\0\x18ftypheic",
        b"\xff\xd8\xff\xe0",
    ]
    assert not any(is_audio(saved(text)) for text in texts) and not is_audio(tmp_path) and not is_audio("gone")
    raw = saved(VOICE.tobytes(), "a.raw")
    assert is_audio(raw)
    with pytest.raises(UnusableAudio, match=r"a.raw: raw audio has no header"):
        read_audio(Clip(raw))


@pytest.mark.parametrize(("container", "picture", "codec"), [("avi", "mpeg4", "pcm_s16le"), ("ogg", "libvpx", "flac")])
def test_a_video_that_would_be_read_short_is_refused(container, picture, codec):
    data = video(container, codec, 0, picture)
    if container == "avi":
        assert np.array_equal(read_encoded(data)[0], VOICE)
    with pytest.raises(UnusableAudio, match=r"joined end to end|Ogg video"):
        read_encoded(2 * data if container == "avi" else data)


def test_several_tracks_are_refused_by_name():
    with pytest.raises(UnusableAudio, match="meeting: has 2 audio tracks"):
        read_encoded(encode("matroska", "flac", tracks=2), "meeting")


def test_file_objects(saved):
    soundfile.write(just_written := io.BytesIO(), VOICE, RATE, format="WAV")
    (inside := io.BytesIO(b"prefix" + FILES["flac"]())).seek(6)
    assert all(np.array_equal(read_encoded(file)[0], VOICE) for file in (just_written, inside))
    with open(saved(b"text")) as text, pytest.raises(InputError, match="open for reading bytes"):
        read_encoded(text)


def test_a_wav_in_a_kaldi_archive(tmp_path):
    takes = {"a": VOICE, "b": voice(1, pitch=240), "c": VOICE[::-1]}
    path = tmp_path / "audio.ark"
    kaldiio.save_ark(str(path), {key: (RATE, one) for key, one in takes.items()}, scp=str(tmp_path / "wav.scp"))
    for line, expected in zip((tmp_path / "wav.scp").read_text().splitlines(), takes.values(), strict=True):
        clip = Clip(path, offset=int(line.rpartition(":")[2]))
        assert np.array_equal(read_audio(clip)[0], expected) and read_header(clip).seconds == len(expected) / RATE
    with pytest.raises(InputError, match=r"audio.ark:3: no WAV"):
        read_audio(Clip(path, offset=3))
    os.truncate(path, path.stat().st_size - RATE)
    with pytest.raises(UnusableAudio, match="truncated"):
        read_audio(clip)


@pytest.mark.parametrize(
    "fields",
    [{"start": 3, "end": 1}, {"start": -1}, {"end": -1}, {"start": np.nan}, {"end": np.inf}, {"channel": -1}],
    ids=str,
)
def test_impossible_clips_are_errors(fields, saved):
    clip = Clip(saved(FILES["wav"]()), **fields)
    for read in (read_header, read_audio, lambda clip: next(read_blocks(clip, 1))):
        with pytest.raises(InputError, match=r"take: (a clip cannot run|channels are counted)") as raised:
            read(clip)
        assert not isinstance(raised.value, UnusableAudio)


@pytest.mark.parametrize("kind", ["wav", "mp3", "streamed webm"])
def test_the_limit_on_an_utterance_is_met_before_decoding(kind, saved, decodings, monkeypatch):
    monkeypatch.setattr(audio, "MAX_HOURS", 1 / 3600)
    path = saved(FILES[kind]())
    with pytest.raises(UnusableAudio, match="longer than the limit"):
        read_audio(Clip(path))
    with pytest.raises(UnusableAudio, match="runs past the end"):
        read_audio(Clip(path, 4, 5))
    assert not decodings and read_header(Clip(path, 2.5, 3.5)).seconds == 1


def others_in_a_stereo_file():
    random, count = np.random.default_rng(0), len(VOICE)
    hiss, talker = random.normal(size=count), voice(pitch=240)
    return {
        "silence": (np.zeros(count), True),
        "dither": (random.integers(-1, 2, count), True),
        "sparse dither": (random.integers(-1, 2, count) * (talker > 5000), True),
        "hiss with an offset": (50 + 20 * hiss, True),
        "hiss and a click": (5 * hiss + 900 * (np.arange(count) == 1000), True),
        "hum": (30 * np.sin(np.arange(count) / RATE * 2 * np.pi * 50) + hiss, True),
        "an inverted copy": (-0.5 * VOICE, True),
        "a second microphone": (0.5 * np.roll(VOICE, 9) + 0.2 * np.roll(VOICE, 130), True),
        "a talker with crosstalk": (0.7 * np.roll(talker, 2000) + 0.3 * VOICE, False),
        "loud noise": (1000 * hiss, False),
        "a talker": (0.9 * talker, False),
        "a talker 55 dB down": (talker / 560 + hiss / 2, False),
        "one quiet word in hiss": (talker / 100 * (np.arange(count) < RATE / 3) + 2 * hiss, False),
    }


@pytest.mark.parametrize("kind", others_in_a_stereo_file())
def test_a_channel_without_a_talker_is_left_out(kind, saved):
    other, is_unused = others_in_a_stereo_file()[kind]
    stereo = np.stack([other.round().astype(np.int16), VOICE])
    clip = Clip(saved(by_libsndfile("WAV", samples=stereo.T)))
    for read in (
        lambda: read_audio(clip)[0],
        lambda: torch.cat(list(read_blocks(clip, 0.3))),
        lambda: to_mono(torch.from_numpy(stereo) / 2**15, RATE, None, "take") * 2**15,
    ):
        if is_unused:
            assert np.array_equal(read(), VOICE)
        else:
            with pytest.raises(ChannelsDiffer, match=r"take: its 2 channels differ.*data.channel=0.* channel=0"):
                read()
    assert np.array_equal(read_audio(clip._replace(channel=0))[0], stereo[0])


@pytest.mark.parametrize(("container", "codec"), [("webm", "libopus"), ("mp3", "libmp3lame"), ("ipod", "aac")])
def test_a_silent_channel_stays_unused_through_a_codec(container, codec):
    assert likeness(*read_encoded(encode(container, codec, np.stack([VOICE, 0 * VOICE])))) > 0.95


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "streamed"])
def test_memory_does_not_hold_a_long_recording(kind, saved):
    long = np.tile(VOICE, 80)
    stereo = np.stack([0 * long, long])
    data = encode("wav", "pcm_s16le", stereo, streamed=True) if kind == "streamed" else b""
    clip = Clip(saved(data[:74] + bytes(4) + data[78:] if data else by_libsndfile(kind, samples=stereo.T)))
    tracemalloc.start()
    try:
        count = sum(len(block) for block in read_blocks(clip, 10))
        in_blocks = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        samples = read_audio(clip._replace(channel=1))[0]
        at_once = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == len(long) and np.array_equal(samples, long)
    assert in_blocks < 0.6 * stereo.nbytes and at_once < 0.75 * stereo.nbytes


def alternating_segments(clips):
    return [clip._replace(start=start / 4, end=start / 4 + 1) for start in range(12) for clip in clips]


def test_each_recording_is_decoded_once(saved, decodings):
    clips = [Clip(saved(FILES[kind](), kind)) for kind in ("mp3", "m4a")]
    with ThreadPoolExecutor(6) as pool:
        segments = [samples for samples, _ in pool.map(read_audio, 2 * alternating_segments(clips))]
    for first, clip in enumerate(2 * clips):
        whole = torch.cat(list(read_blocks(clip, 1)))
        assert torch.equal(torch.cat(segments[first % 2 : 24 : 8]), whole[: 3 * RATE])
    assert sorted(decodings) == ["m4a", "mp3"]
    saved(encode("mp3", "libmp3lame", voice(pitch=240)), "mp3")
    assert likeness(*read_audio(clips[0]._replace(end=SECONDS)), voice(pitch=240)) > 0.95


def test_each_command_is_run_once(saved, tmp_path):
    paths = [saved(FILES[kind](), f"a.{kind}") for kind in ("wav", "mp3")]
    clips = [Clip(f"echo >> '{tmp_path}/runs'; cat '{path}'", is_command=True) for path in paths]
    with ThreadPoolExecutor(6) as pool:
        assert {header.seconds for header in pool.map(read_header, alternating_segments(clips))} == {1}
        assert {len(samples) for samples, _ in pool.map(read_audio, alternating_segments(clips))} == {RATE}
    for clip in alternating_segments([Clip(f"echo >> '{tmp_path}/runs'; echo why >&2; exit 3", is_command=True)]):
        with pytest.raises(UnusableAudio, match="status 3: why"):
            read_audio(clip)
    assert (tmp_path / "runs").read_text() == 3 * "\n"
    saved(by_libsndfile("WAV", samples=VOICE[:RATE]), "a.wav")
    assert read_header(clips[0]).seconds == 1


def test_the_recordings_used_longest_ago_give_way(saved, decodings, monkeypatch):
    spool.SPOOL.clear()
    monkeypatch.setattr(spool, "SHARED_BYTES", 1)
    monkeypatch.setattr(spool, "MAX_BYTES", 1)
    data = FILES["mp3"]()
    clips = {name: Clip(saved(data, name), 1, 2) for name in "abcd"}
    found = [read_audio(clips[name])[0] for name in "ababcadab"]
    assert "".join(decodings) == "abcdb" and all(torch.equal(samples, found[0]) for samples in found)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_and_its_parent_keep_their_own_audio(saved):
    clips = [Clip(saved(encode("mp3", "libmp3lame", voice(pitch=pitch)), str(pitch)), 1, 2) for pitch in (170, 240)]
    expected = read_audio(clips[0])[0].numpy()

    def child():
        read_audio(clips[1])
        os._exit(0 if np.array_equal(read_audio(clips[0])[0], expected) else 1)

    with spool.SPOOL._lock:  # as if another thread were reading at that moment
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(60)
    assert process.exitcode == 0 and np.array_equal(read_audio(clips[0])[0], expected)


def test_a_full_temporary_disk_is_named(saved, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    clip = Clip(saved(FILES["mp3"]()), 1, 2)
    spool.SPOOL.clear()
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*TMPDIR"):
        patch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
        read_audio(clip)
    spool.SPOOL.clear()
    assert len(read_audio(clip)[0]) == RATE


def two_parties():
    """Each talks for 3 s of 8, with a second between them."""
    first, second = np.zeros((2, 8 * RATE))
    first[: 3 * RATE], second[4 * RATE : 7 * RATE] = voice(3), voice(3, pitch=240)
    return first, second


MIXES = {
    "a call": lambda a, b: [a, b],
    "an echo": lambda a, b: [a + 0.2 * np.roll(b, 2000), b],
    "lapels with other gains": lambda a, b: [a + 0.3 * np.roll(b, 40), 0.1 * (b + 0.3 * np.roll(a, 40))],
    "a panned mix": lambda a, b: [0.8 * a + 0.2 * b, 0.2 * a + 0.8 * b],
    "an unused channel between": lambda a, b: [a, 0 * a, b],
}


@pytest.mark.parametrize("mix", MIXES)
def test_each_party_is_alone_in_its_channel(mix, saved):
    channels = np.stack(MIXES[mix](*two_parties())).round().astype(np.int16)
    clip, halves = Clip(saved(data := by_libsndfile("FLAC", samples=channels.T))), np.arange(8 * RATE) // (4 * RATE)
    assert own_channels(clip) == [0, len(channels) - 1]
    routes = [speech_channels(audio, sample_rate=RATE) for audio in (clip, data, channels)]
    for party, channel in enumerate(own_channels(clip)):
        side = clip._replace(channel=channel, without_crosstalk=True)
        samples, energy = read_audio(side)[0], np.square(channels[channel].astype(float))
        kept = energy * (samples.numpy() != 0)
        assert kept[halves == party].sum() > 0.99 * energy[halves == party].sum() and not kept[halves != party].any()
        assert all(torch.equal(route[party].samples, samples) for route in routes)
        assert torch.equal(torch.cat(list(read_blocks(side, 0.7))), samples)
    assert np.array_equal(speech_channels(clip, channel=0)[0].samples, channels[0])


def test_both_sides_of_a_call_may_talk_at_once():
    first, second = two_parties()
    second[RATE : 2 * RATE] = 0.5 * voice(1, pitch=240)
    for side, expected in zip(
        speech_channels(np.stack([first, second]), sample_rate=RATE), (first, second), strict=True
    ):
        assert side.samples.square().sum() > 0.999 * np.square(expected).sum()


@pytest.mark.parametrize("other", [lambda a: 0.3 * np.roll(a, 2000), lambda a: 50 * np.sin(np.arange(len(a)) ** 2)])
def test_an_echo_or_noise_alone_is_no_party(other):
    both = sum(two_parties())
    (side,) = speech_channels(np.stack([other(both), both]), sample_rate=RATE)
    assert np.array_equal(side.samples, both)
