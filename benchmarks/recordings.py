"""`extract` with memory=1 on one long recording of 48 kHz stereo: as WAV and as MP3, whole and in 3 s segments."""

import itertools
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.measure import duration, isolated, on_cores, run_command
from ivector_torch.runs.console import format_table

_RATE = 48000
_SEGMENT_SECONDS = 3
_MP3_FRAMES_PER_MINUTE = 60 * _RATE // 1152


def run(arguments: Namespace, scratch: Path) -> bool:
    print(f"Audio: one minute of {arguments.data or 'synthetic speech'}, repeated, the same in both channels.")
    device = f"device={arguments.device}"
    speech = isolated("recordings", "write_minute", arguments.data, scratch)
    if arguments.model is None:
        run_command("train", device, data_train=speech, out=scratch / "run")
    model = arguments.model or scratch / "run/model"
    rows = [["time, peak memory", "whole", f"in {_SEGMENT_SECONDS} s segments"]]
    for minutes, suffix in itertools.product(arguments.minutes, ("wav", "mp3")):
        (work := scratch / "work").mkdir()
        recording = work / f"recording.{suffix}"
        _repeat(scratch / f"minute.{suffix}", minutes, recording)
        corpora = recording, _write_segments(recording, minutes, work / "segments")
        for threads in arguments.threads:
            rows.append([f"{minutes} minutes of {suffix.upper()}, threads: {threads}"])
            for corpus in corpora:
                with on_cores(threads):
                    keys = device, "memory=1", "skip_unusable=true"  # a segment may fall into a pause
                    found = run_command("extract", *keys, model=model, data_eval=corpus, out=work / "out")
                shutil.rmtree(work / "out")
                rows[-1].append(f"{duration(found.seconds)}, {found.gigabytes:.2f} GB")
        shutil.rmtree(work)
    print(f"\n{format_table(rows)}", flush=True)
    return True


def write_minute(data: Path | None, folder: Path) -> Path:
    """Writes minute.wav and minute.mp3, and returns the corpus that they come from."""
    import av
    import torch

    from benchmarks.inputs import pieces, speech_folder
    from benchmarks.workload import RATE
    from ivector_torch.frontend import resample

    speech = speech_folder(data, folder)
    mono = resample(torch.from_numpy(next(pieces(speech, 60))).float(), RATE, _RATE)
    stereo = mono.round().short().repeat(2, 1).numpy()
    soundfile.write(folder / "minute.wav", stereo.T, _RATE)
    # Without the bit reservoir no frame depends on the bytes of earlier ones, so the frames can be repeated.
    encoder = av.CodecContext.create("libmp3lame", "w")
    encoder.sample_rate, encoder.layout, encoder.format, encoder.bit_rate = _RATE, "stereo", "s16p", 128_000
    encoder.options = {"reservoir": "0"}
    frame = av.AudioFrame.from_ndarray(stereo, "s16p", "stereo")
    frame.sample_rate = _RATE
    packets = [*encoder.encode(frame), *encoder.encode(None)][:_MP3_FRAMES_PER_MINUTE]
    (folder / "minute.mp3").write_bytes(b"".join(map(bytes, packets)))
    return speech


def _repeat(minute: Path, times: int, target: Path) -> None:
    if minute.suffix == ".mp3":
        with open(target, "wb") as file:
            file.writelines(itertools.repeat(minute.read_bytes(), times))
        return
    samples = soundfile.read(minute, dtype=np.int16)[0]
    with soundfile.SoundFile(
        target, "w", _RATE, 2, format="WAV" if times * samples.nbytes < 2**32 else "RF64"
    ) as sound:
        for _ in range(times):
            sound.write(samples)


def _write_segments(recording: Path, minutes: int, folder: Path) -> Path:
    folder.mkdir()
    (folder / "wav.scp").write_text(f"recording {recording}\n")
    starts = range(0, 60 * minutes, _SEGMENT_SECONDS)
    (folder / "segments").write_text("".join(f"s{t:06} recording {t} {t + _SEGMENT_SECONDS}\n" for t in starts))
    return folder
