"""Every stage alone, beside the peers."""

import importlib.util
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks.measure import Measurement, duration, isolated
from benchmarks.workload import SIZES, STAGES, Workload
from ivector_torch.runs.console import format_table


def installed(peers: list[str]) -> list[str]:
    paths = {"kaldi": shutil.which("ivector-extract"), "sidekit": importlib.util.find_spec("sidekit"), "textbook": True}
    for peer in peers:
        if not paths[peer]:
            print(f"{peer} is not installed, and is left out.")
    return [peer for peer in peers if paths[peer]]


def run(arguments: Namespace, scratch: Path) -> bool:
    peers, agreed = installed(arguments.peers), True
    print(f"Audio: {arguments.data or 'synthetic'}. Embeddings and scores: synthetic.")
    rates = {n: isolated("peers.ours", "multiply_rate", arguments.device, threads=n) for n in arguments.threads}
    plans = [
        (size, seconds, ("length", "size") if seconds == arguments.seconds[0] else ("length",))
        for size in arguments.sizes
        for seconds in arguments.seconds
    ]
    for size, seconds, kinds in [*plans, (arguments.sizes[0], 1, ("nothing",))]:
        stages = [stage for stage in arguments.stages if STAGES[stage].depends_on in kinds]
        if not stages:
            continue
        work = Workload(scratch / "inputs", *SIZES[size], seconds, arguments.device)
        work.folder.mkdir()
        if "nothing" in kinds:
            title = "Back end"
            isolated("inputs", "write_backend_inputs", work)
        else:
            title = (
                f"C={work.components}, D={work.dimension}, R={work.rank}, {work.utterances} utterances of {seconds} s"
            )
            isolated("inputs", "write_speech_inputs", work, arguments.data, scratch, "kaldi" in peers)
        for threads in arguments.threads:
            rows = [["stage", "ours", "of peak", *peers, "difference"]]
            for stage in stages:
                row, agrees = _compare(stage, work._replace(threads=threads), peers, rates[threads])
                rows.append(row)
                agreed &= agrees
            print(
                f"\n{title}; threads: {threads}; peak {rates[threads] / 1e9:,.0f} GFLOP/s\n\n{format_table(rows)}",
                flush=True,
            )
        shutil.rmtree(work.folder)
    return agreed


def _compare(stage: str, work: Workload, peers: list[str], rate: float) -> tuple[list[str], bool]:
    ours = isolated("peers.ours", stage, work, threads=work.threads)
    operations, cells, differences = work.operations(stage), [], []
    for peer in peers:
        theirs = isolated("stages", "measure_peer", peer, stage, work, threads=work.threads)
        if theirs is None:
            cells.append("")
            continue
        ratio = theirs.seconds / ours.seconds
        cells.append(f"{_cell(theirs)}: {ratio:.1f}x" if ratio > 0 else "lost in its start-up time")
        if theirs.output is not None:
            differences.append(np.linalg.norm(theirs.output - ours.output) / np.linalg.norm(ours.output))
    agrees = all(difference <= STAGES[stage].tolerance for difference in differences)
    share = f"{operations / ours.seconds / rate:.0%}" if operations else ""
    verdict = f"{np.max(differences):.0e}{'' if agrees else ' DISAGREES'}" if differences else ""
    return [f"{stage}, per {STAGES[stage].unit}", _cell(ours), share, *cells, verdict], agrees


def _cell(measured: Measurement) -> str:
    return f"{duration(measured.seconds)}, {measured.gigabytes:.2f} GB"


def measure_peer(peer: str, stage: str, work: Workload) -> Measurement | None:
    function = getattr(importlib.import_module(f"benchmarks.peers.{peer}"), STAGES[stage].beside or stage, None)
    return function and function(work)
