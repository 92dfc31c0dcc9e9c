"""`windows` and `diarize` on a short and a long recording, and the DER of conversations beside Kaldi's recipe.

Times are CPU seconds on one thread.
"""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import soundfile

from benchmarks.interfaces import cell
from benchmarks.measure import Measurement, duration, isolated, on_cores, run_command
from benchmarks.peers.kaldi_diarization import KaldiDiarization, cpu_seconds_of_children
from benchmarks.workload import RATE
from ivector_torch.core.trials import Reference, Turn
from ivector_torch.evaluation.der import DiarizationErrors, diarization_errors
from ivector_torch.runs.console import format_table

_CALLS = "windows", "diarize"
_ACCURACY = "DER %", "missed", "false speech", "confusion", "right number of speakers", "to within one"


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
    """The time of a method on each recording of `data` in turn, without loading the model. `diarize` has an output."""
    from ivector_torch import IVectorSystem
    from ivector_torch.core.memory import choose_device
    from ivector_torch.io.lists.conversations import read_conversations
    from ivector_torch.io.lists.corpus import ReadingOptions
    from ivector_torch.model.recordings import load

    method = getattr(IVectorSystem.load(model, choose_device(device)), name)
    talks = list(read_conversations(data, ReadingOptions(), None, None)[0].values())
    first = talks[0].clip
    method(first._replace(end=first.start + min(25, load(first).seconds)))  # This builds the derived tensors.
    start = time.process_time()
    results = {talk.file_id: (talk.reference, method(talk.clip)) for talk in talks}
    return Measurement(time.process_time() - start, results if name == "diarize" else None)


def _accuracy(results: Iterable[tuple[Reference | None, list[Turn]]]) -> list[str]:
    """The cells under `_ACCURACY`, of the recordings that have a reference."""
    scored = [(reference, turns) for reference, turns in results if reference]
    rates = DiarizationErrors.total(itertools.starmap(diarization_errors, scored)).rates()
    errors = [abs(len({t.speaker for t in truth.turns}) - len({t.speaker for t in turns})) for truth, turns in scored]
    percents = (f"{100 * rates[part]:.1f}" for part in ("der", "missed", "false_alarm", "confusion"))
    return [*percents, *(f"{sum(error <= most for error in errors)} of {len(errors)}" for most in (0, 1))]


def _conversations(arguments: Namespace, model: Path | str, scratch: Path) -> list[list[str]]:
    """Kaldi is given the speech that our detector finds, at no cost in time."""
    ours, kaldi = {}, {}
    for number, data in enumerate(dict.fromkeys([*arguments.dev, *arguments.talks])):
        ours[data] = isolated("diarization", "call", model, arguments.device, "diarize", data, threads=1)
        if arguments.kaldi:
            speech = {recording: turns for recording, (_, turns) in ours[data].output.items()}
            with on_cores(1):
                kaldi[data] = KaldiDiarization(arguments.kaldi, data, speech, scratch / f"kaldi{number}")
    head = ["", *_ACCURACY, "time"]
    rows = [
        [str(data), *_accuracy(ours[data].output.values()), duration(ours[data].seconds)] for data in arguments.talks
    ]
    if arguments.kaldi:
        with on_cores(1):
            setting = KaldiDiarization.best_setting([kaldi[data] for data in arguments.dev])
            print(f"Kaldi's best on --dev: --target-energy={setting[0]} --threshold={setting[1]}")
            head += ["Kaldi's DER %", "Kaldi's time", "Kaldi's over ours"]
            for row, data in zip(rows, arguments.talks, strict=True):
                der, seconds = kaldi[data].result(*setting)
                row += [f"{100 * der:.1f}", duration(seconds), f"{seconds / ours[data].seconds:.1f}x"]
    return [head, *rows]
