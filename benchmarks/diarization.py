"""`windows` and `diarize` on a short and a long recording, and the DER of conversations beside Kaldi's recipe.

Times are CPU seconds on one thread.
"""

import itertools
import json
import time
from argparse import Namespace
from pathlib import Path

import soundfile

from benchmarks.interfaces import cell
from benchmarks.measure import Measurement, duration, isolated, on_cores, run_command
from benchmarks.peers.kaldi_diarization import KaldiDiarization, cpu_seconds_of_children
from benchmarks.workload import RATE
from ivector_torch.io.lists.rttm import read_references
from ivector_torch.runs.console import format_table

_CALLS = "windows", "diarize"


def run(arguments: Namespace, scratch: Path) -> bool:
    model = arguments.model or "bundled"
    print(f"Model: {model}.")
    table = _conversations(arguments, model, scratch) if arguments.talks else _lengths(arguments, model, scratch)
    print(f"\n{format_table(table)}", flush=True)
    return True


def _command(model: Path | str, device: str, data: Path, out: Path) -> Measurement:
    before = cpu_seconds_of_children()
    with on_cores(1):
        measured = run_command("diarize", f"device={device}", f"model='{model}'", data_eval=data, out=out)
    return measured._replace(seconds=cpu_seconds_of_children() - before)


def _lengths(arguments: Namespace, model: Path | str, scratch: Path) -> list[list[str]]:
    print(f"Audio: {arguments.data or 'synthetic'}, joined end to end.")
    rows = [["minutes", "system.windows", "system.diarize", "ivector-torch diarize"]]
    for minutes in arguments.minutes:
        path = isolated("diarization", "write_recording", arguments.data, minutes, scratch)
        measured = [
            *(isolated("diarization", "call", model, arguments.device, name, path, threads=1) for name in _CALLS),
            _command(model, arguments.device, path, scratch / f"out{minutes}"),
        ]
        rows.append([str(minutes), *map(cell, measured)])
        path.unlink()
    return rows


def write_recording(data: Path | None, minutes: int, folder: Path) -> Path:
    from benchmarks.inputs import pieces, speech_folder

    with soundfile.SoundFile(folder / "recording.wav", "w", RATE, 1) as sound:
        for samples in itertools.islice(pieces(speech_folder(data, folder), 60), minutes):
            sound.write(samples)
    return folder / "recording.wav"


def call(model: Path | str, device: str, name: str, data: Path) -> Measurement:
    """The time of a method on each recording of `data` in turn, without loading the model."""
    from ivector_torch import IVectorSystem
    from ivector_torch.core.memory import choose_device
    from ivector_torch.io.lists.corpus import read_corpus

    method = getattr(IVectorSystem.load(model, choose_device(device)), name)
    clips = [utterance.source for utterance in read_corpus(data, labels=False).utterances]
    method(clips[0]._replace(end=clips[0].start + 25))  # The first call builds the derived tensors.
    start = time.process_time()
    for clip in clips:
        method(clip)
    return Measurement(time.process_time() - start)


def _conversations(arguments: Namespace, model: Path | str, scratch: Path) -> list[list[str]]:
    """Kaldi is given the speech that our detector finds, at no cost in time."""
    outs = {}
    for number, data in enumerate([*arguments.talks, *arguments.dev]):
        outs[data] = scratch / f"ours{number}"
        _command(model, arguments.device, data, outs[data])
    rows = [["", "DER %", "time"]]
    for data in arguments.talks:
        seconds = isolated("diarization", "call", model, arguments.device, "diarize", data, threads=1).seconds
        rows.append([str(data), f"{100 * json.loads((outs[data] / 'metrics.json').read_text())['der']:.1f}", seconds])
    if arguments.kaldi:
        with on_cores(1):
            kaldi = {
                data: KaldiDiarization(arguments.kaldi, data, read_references(out / "diarization.rttm"), out / "kaldi")
                for data, out in outs.items()
            }
            setting = KaldiDiarization.best_setting([kaldi[data] for data in arguments.dev])
            print(f"Kaldi's best on --dev: --target-energy={setting[0]} --threshold={setting[1]}")
            rows[0] += ["Kaldi's DER %", "Kaldi's time", "Kaldi's over ours"]
            for row, data in zip(rows[1:], arguments.talks, strict=True):
                der, seconds = kaldi[data].result(*setting)
                row += [f"{100 * der:.1f}", duration(seconds), f"{seconds / row[2]:.1f}x"]
    return [rows[0], *([*row[:2], duration(row[2]), *row[3:]] for row in rows[1:])]
