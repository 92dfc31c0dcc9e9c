"""The E-step and extraction of training, in float32 and with rounded products, on synthetic statistics."""

from argparse import Namespace
from pathlib import Path

from benchmarks.measure import duration, isolated, timed
from ivector_torch.runs.console import format_table

_SIZES = (64, 40, 70), (128, 40, 100), (256, 60, 140), (512, 60, 200), (1024, 39, 400)  # C, D and R
_UTTERANCES, _FRAMES, _ROUNDS = 256, 500, 4


def run(arguments: Namespace, scratch: Path) -> bool:
    for threads in arguments.threads:
        rows = [[f"per utterance; threads: {threads}", "E-step", "rounded", "extraction", "rounded", "error"]]
        rows += [isolated("rounding", "compare", *sizes, arguments.device, threads=threads) for sizes in _SIZES]
        print(f"\n{format_table(rows)}", flush=True)
    return True


def compare(components: int, dimension: int, rank: int, device_name: str) -> list[str]:
    """The two precisions take turns, so that a change in the machine's load meets both. The best turn counts."""
    import torch

    from ivector_torch import precision
    from ivector_torch.core.memory import choose_device
    from ivector_torch.core.precision import fastest_rounding
    from ivector_torch.gmm import Statistics
    from ivector_torch.tv.em import SubspaceAccumulator
    from ivector_torch.tv.subspace import Subspace

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    device, shape = choose_device(device_name), (components, dimension)
    subspace = Subspace(torch.randn(*shape, rank) * torch.linspace(0.8, 0.2, rank) / rank**0.5, torch.ones(shape))
    counts = _FRAMES * torch.randn(_UTTERANCES, components, 1).softmax(1)
    first = counts * subspace.offsets(torch.randn(_UTTERANCES, rank)) + counts.sqrt() * torch.randn(_UTTERANCES, *shape)
    subspace, exact = subspace.to(device), Statistics(counts[..., 0], first).to(device)
    cached = Statistics(exact.counts, exact.first.bfloat16())  # as training keeps them

    def measure(is_rounded: bool) -> tuple[float, float, torch.Tensor]:
        with precision(fastest_rounding(device) if is_rounded else "exact"):
            axes = None if subspace.rounding == "float32" else subspace.principal_axes()
            accumulator, batch = SubspaceAccumulator(subspace, axes), cached if is_rounded else exact
            accumulator.add(batch[:1]), subspace(batch[:1])  # these build TᵀΣ⁻¹T, which all batches then share
            extraction = timed(lambda: subspace(batch), _UTTERANCES, 0.2)
            return timed(lambda: accumulator.add(batch), _UTTERANCES, 0.2).seconds, *extraction[:2]

    plain, rounded = zip(*((measure(False), measure(True)) for _ in range(_ROUNDS)), strict=True)
    cells = [f"C={components}, D={dimension}, R={rank}"]
    for stage in range(2):
        slow, fast = (min(run[stage] for run in runs) for runs in (plain, rounded))
        cells += [duration(slow), f"{duration(fast)}, {slow / fast:.2f}x"]
    return [*cells, f"{(rounded[0][2] - plain[0][2]).norm() / plain[0][2].norm():.4f}"]
