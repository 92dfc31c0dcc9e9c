"""One EM iteration over a corpus larger than memory: synthetic statistics, streamed from the on-disk cache."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, clock, duration, isolated
from benchmarks.workload import SIZES
from ivector_torch.runs.console import format_table

_SHARD = 250
_FRAMES = 1000


def run(arguments: Namespace, scratch: Path) -> bool:
    for size in arguments.sizes:
        stored = isolated("scale", "write_statistics", scratch / size, size, max(arguments.utterances))
        rows = [[f"C, D, R = {SIZES[size]}", "on disk", "time", "per utterance", "peak memory"]]
        for threads in arguments.threads:
            for count in arguments.utterances:
                measured = isolated("scale", "iterate", scratch / size, size, count, arguments.device, threads=threads)
                times = duration(measured.seconds), duration(measured.seconds / count)
                rows.append(
                    [
                        f"{count:,} utterances, threads: {threads}",
                        f"{stored * count:.1f} GB",
                        *times,
                        f"{measured.gigabytes:.2f} GB",
                    ]
                )
        print(f"\n{format_table(rows)}", flush=True)
    return True


def random_shard(size: str) -> dict[str, Any]:
    """The tensors of `Statistics`."""
    import torch

    components, dimension, _ = SIZES[size]
    counts = _FRAMES * (2 * torch.randn(_SHARD, components)).softmax(1)
    first = counts.sqrt()[..., None] * torch.randn(_SHARD, components, dimension)
    return {"counts": counts, "first": first, "second": counts.sum(0)[:, None].double().repeat(1, dimension)}


def small_subspace(size: str) -> Any:
    import torch

    from ivector_torch.tv import Subspace

    return Subspace(0.01 * torch.randn(SIZES[size]), torch.ones(SIZES[size][:2]))


def write_statistics(folder: Path, size: str, utterances: int) -> float:
    """Returns the gigabytes per utterance. Every shard is a file of its own, with the same values."""
    from ivector_torch.runs.run import Cache, Entry

    tensors = random_shard(size)
    for shard in range(-(-utterances // _SHARD)):
        Cache(folder).put(str(shard), Entry(tensors))
    return (tensors["counts"].nbytes + tensors["first"].nbytes) / _SHARD / 2**30


def iterate(folder: Path, size: str, utterances: int, device: str) -> Measurement:
    from ivector_torch.core.memory import choose_device
    from ivector_torch.gmm import Statistics
    from ivector_torch.model.analyzer import Rereadable
    from ivector_torch.runs.run import Cache
    from ivector_torch.tv import SubspaceOptions, refine_subspace

    subspace = small_subspace(size).to(choose_device(device))
    shards = range(-(-utterances // _SHARD))
    statistics = Rereadable(lambda: (Statistics(**Cache(folder).get(str(shard)).tensors) for shard in shards))
    start = clock()
    if not refine_subspace(subspace, statistics, SubspaceOptions(iterations=1)).matrix.isfinite().all():
        raise RuntimeError("the update is not finite")
    return Measurement(clock() - start)
