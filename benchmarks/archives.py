"""The commands that read a whole archive, and the stream, on small and large inputs."""

import time
from argparse import Namespace
from itertools import count, cycle, islice
from pathlib import Path

import soundfile

from benchmarks.interfaces import LARGE, SMALL, cell
from benchmarks.measure import Measurement, isolated, on_cores, run_command
from benchmarks.workload import RATE
from ivector_torch.runs.console import format_table

STREAM_SECONDS = 30, 300


def run(arguments: Namespace, scratch: Path) -> bool:
    print(f"Audio: {arguments.data or 'synthetic'}, cut into 3 s. Model: {arguments.model or 'bundled'}.")
    isolated("interfaces", "write_audio", arguments.data, scratch)
    model, device, first = arguments.model or "bundled", arguments.device, next(scratch.glob(f"audio{SMALL}/*/*"))
    small, large, known = scratch / f"audio{SMALL}", scratch / f"audio{LARGE}", scratch / "known"

    def command(name: str, *keys: str, **paths: Path) -> Measurement:
        return run_command(name, f"device={device}", f"model='{model}'", *keys, **paths)

    command("enroll", data_enroll=small, speakers=known)
    for threads in arguments.threads:
        folders = (scratch / f"out{threads}-{number}" for number in count())
        with on_cores(threads):
            rows = {
                "verify format=json": [command("verify", "format=json", enroll=first, test=first), None],
                f"identify {SMALL} or {LARGE:,} files": [
                    command("identify", speakers=known, test=data, out=next(folders)) for data in (small, large)
                ],
                f"cluster {SMALL} or {LARGE:,} files": [
                    command("cluster", data_eval=data, out=next(folders)) for data in (small, large)
                ],
                f"extract online=true, 10 or {SMALL} files": [
                    command("extract", "online=true", "skip_unusable=true", data_eval=data, out=next(folders))
                    for data in (first.parent, small)
                ],
            }
        for reads, name in enumerate(["stream.push", "stream.push and .vector"]):
            rows[f"{name}, per 100 ms of 30 or 300 s"] = [
                isolated("archives", "stream", small, model, device, seconds, reads, threads=threads)
                for seconds in STREAM_SECONDS
            ]
        table = [[name, *map(cell, cells)] for name, cells in rows.items()]
        print(f"\n{format_table([[f'threads: {threads}', 'small', 'large'], *table])}", flush=True)
    return True


def stream(audio: Path, model: Path | str, device: str, seconds: int, reads: bool) -> Measurement:
    """The mean time for a chunk of 100 ms."""
    from ivector_torch import IVectorSystem
    from ivector_torch.core.memory import choose_device

    system, files = IVectorSystem.load(model, choose_device(device)), sorted(audio.glob("*/*.wav"))[:20]
    chunks = [chunk for path in files for chunk in soundfile.blocks(path, RATE // 10, dtype="int16")]
    system.embed(files[0])  # The first call builds the derived tensors.
    live, start = system.stream(RATE), time.perf_counter()
    for chunk in islice(cycle(chunks), 10 * seconds):
        live.push(chunk)
        if reads:
            live.vector.cpu()
    live.vector.cpu()
    return Measurement((time.perf_counter() - start) / (10 * seconds))
