"""The measurements of the GPU report. Each part prints its Markdown row by row, and a failed row stops no other."""

import functools
import itertools
import json
import platform
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from benchmarks import inputs
from benchmarks.gpu_report import ROOT, nvidia_smi
from benchmarks.measure import CORES, duration, processor_name, run_command, timed
from benchmarks.peers import ours
from benchmarks.scale import random_shard, small_subspace
from benchmarks.workload import RATE, SIZES, STAGES, Workload
from ivector_torch import InputError, IVectorSystem
from ivector_torch.backend import fit_backend
from ivector_torch.core.memory import GB, choose_device
from ivector_torch.core.precision import precision
from ivector_torch.evaluation import eer
from ivector_torch.gmm import DiagonalGMM, Statistics
from ivector_torch.io.atomic import appearing
from ivector_torch.model.embedders import IVectorExtractor
from ivector_torch.model.views import Subsystem
from ivector_torch.simulation import synthetic
from ivector_torch.tv import SubspaceOptions, refine_subspace

_PACKAGES = "ivector-torch", "torch", "torchaudio", "numpy", "safetensors"
_EM_TARGET_SECONDS, _EXTRACTION_TARGET = 0.5, 100_000  # on one H100
# Relative to the largest value. Rounding stays far below these, but may tip a frame that the speech detector doubts.
_TYPICAL_DIFFERENCE, _LARGEST_DIFFERENCE = 1e-3, 0.05
_LEAST_CORRELATION = 0.9  # of two trainings' scores, since EM amplifies rounding
_PRECISIONS = "exact", "tf32", "bfloat16"
_MOST_SHIFT = 0.01  # of the scores by rounding, as a share of their spread


class Sizes(NamedTuple):
    model: str  # a key of SIZES
    stages: Sequence[str]
    speakers: int  # of the synthetic source. A quarter as many others are tested
    each: int  # utterances per speaker
    seconds: int  # per utterance, in the timed stages. Those of the corpus last about half as long
    compared_speakers: int  # on whom the CPU trains too
    em_utterances: int
    embedded_utterances: int
    options: dict[str, Any]  # for every training
    timing_seconds: float


FULL = Sizes("medium", [stage for stage in STAGES if stage != "eer"], 120, 8, 10, 15, 20_000, 1024, {}, 2.0)
TINY = Sizes("tiny", ["ubm_pass", "m_step"], 8, 3, 3, 8, 500, 4, {"augmentation": 0, "tv.rank": 5}, 0.0)


@dataclass
class Bench:
    device: torch.device
    scratch: Path
    sizes: Sizes
    passed: bool = True

    def corpus(self) -> Path:
        """The folders source and eval. The first part that needs them writes them."""
        sizes, folder = self.sizes, self.scratch / "corpus"
        if not folder.exists():
            counts = {"source": sizes.speakers, "eval": sizes.speakers // 4}
            parts = {name: synthetic.Part(count, sizes.each, False, True) for name, count in counts.items()}
            with appearing(folder) as partial:
                synthetic.write_corpus(partial, parts=parts, seconds=sizes.seconds / 2)
        return folder

    def workload(self) -> Workload:
        return Workload(self.scratch / "inputs", *SIZES[self.sizes.model], self.sizes.seconds, str(self.device))

    def row(self, name: str, measure: Callable[[], Sequence[str]]) -> None:
        try:
            cells = measure()
        except Exception:
            traceback.print_exc(limit=-4)
            cells, self.passed = ["**failed**"], False
        _print_row(name, *cells)

    def verdict(self, holds: bool) -> str:
        self.passed &= holds
        return "yes" if holds else "**no**"


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_header(text: str, *cells: str) -> None:
    print(f"\n{text}\n")
    _print_row(*cells)
    _print_row(*["---"] * len(cells))


def run(part: str, device: str, scratch: Path, tiny: bool) -> bool:
    if part == "machine":
        _describe_host()  # which says most when there is no usable GPU
    try:
        bench = Bench(choose_device(device), scratch, TINY if tiny else FULL)
    except InputError as error:
        sys.exit(f"error: {error}")
    with torch.no_grad(), torch.cuda.device(bench.device if bench.device.type == "cuda" else -1):
        globals()[part](bench)
    return bench.passed


def _describe_host() -> None:
    _print_header("All speech and statistics in this report are synthetic.", "part", "version or size")
    _print_row("processor", f"{processor_name()}, {len(CORES)} cores, {psutil.virtual_memory().total / GB:.0f} GB")
    _print_row("Python", f"{platform.python_version()} on {platform.system()}")
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            _print_row(package, metadata.version(package))
    with suppress(OSError, subprocess.SubprocessError):
        _print_row(
            "commit", subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()
        )
    _print_row("CUDA, driver", f"{torch.version.cuda}, {nvidia_smi('driver_version') or 'none found'}")


def machine(bench: Bench) -> None:
    def describe() -> list[str]:
        memory = torch.cuda.get_device_properties(bench.device).total_memory / GB
        return [f"{torch.cuda.get_device_name(bench.device)}, {memory:.0f} GB; {torch.cuda.device_count()} in the node"]

    if bench.device.type == "cuda":
        bench.row("GPU", describe)
    if bench.sizes is FULL:
        bench.row("float32 products", lambda: [f"{ours.multiply_rate(str(bench.device)) / 1e9:,.0f} GFLOP/s"])


@precision("exact")
def agreement(bench: Bench) -> None:
    """A model that the CPU trained is used on both, and then the device trains its own."""
    sizes, corpus = bench.sizes, bench.corpus()
    source = sorted(corpus.glob("source/*/*.wav"))[: sizes.compared_speakers * sizes.each]
    tests = sorted(corpus.glob("eval/*/*.wav"))[: sizes.compared_speakers * sizes.each]
    pairs = tuple(torch.triu_indices(len(tests), len(tests), 1))
    is_target = torch.tensor([[path.parent == other.parent for other in tests] for path in tests])[pairs]

    def train(device: object) -> IVectorSystem:
        return IVectorSystem.fit(
            source, [path.parent.name for path in source], options=sizes.options | {"device": device}
        )

    def scores(system: IVectorSystem) -> Tensor:
        embeddings = system.embeddings(tests)
        return system.score(system.enroll(embeddings), embeddings).cpu()[pairs]

    system = train("cpu")
    vectors, expected = system.embed(tests), scores(system)

    def compare(on_device: Tensor, reference: Tensor, more: str = "") -> list[str]:
        differences = (on_device.cpu() - reference).abs() / reference.abs().max()
        typical, largest = float(differences.median()), float(differences.max())
        agrees = bench.verdict(typical < _TYPICAL_DIFFERENCE and largest < _LARGEST_DIFFERENCE)
        return [f"differ by {typical:.0e} typically and {largest:.0e} at most, of the largest{more}", agrees]

    def compare_scores() -> list[str]:
        on_device = scores(system.to(bench.device))
        return compare(on_device, expected, f"; {int(((on_device > 0) != (expected > 0)).sum())} decisions change")

    def compare_trainings() -> list[str]:
        on_device = scores(train(bench.device))
        correlation = float(torch.stack([on_device, expected]).corrcoef()[0, 1])
        rates = " against ".join(f"{100 * eer(side, is_target):.2f}%" for side in (on_device, expected))
        return [f"correlation {correlation:.4f}; EER {rates}", bench.verdict(correlation > _LEAST_CORRELATION)]

    text = f"The default recipe, trained on {len(source)} utterances, and {len(is_target):,} trials."
    _print_header(text, f"on {bench.device.type}", "beside the CPU's", "agrees")
    bench.row("i-vectors of the CPU's model", lambda: compare(system.to(bench.device).embed(tests), vectors))
    bench.row("scores of the CPU's model", compare_scores)
    bench.row("scores of its own model", compare_trainings)


def targets(bench: Bench) -> None:
    """In each precision. The models are random, which changes no GPU's time."""
    sizes, work, device = bench.sizes, bench.workload(), bench.device
    exact_scores: dict[object, Tensor] = {}

    def em_iteration() -> tuple[str, Tensor]:
        subspace, shard = small_subspace(sizes.model).to(device), Statistics(**random_shard(sizes.model)).to(device)
        statistics = [shard] * (sizes.em_utterances // len(shard))
        timing = timed(
            lambda: refine_subspace(subspace, statistics, SubspaceOptions(iterations=1)), 1, sizes.timing_seconds
        )
        with precision("exact"):
            return duration(timing.seconds), timing.output(shard)

    def extraction() -> tuple[str, Tensor]:
        subspace = small_subspace(sizes.model)
        weights = torch.full((work.components,), 1 / work.components)
        ubm = DiagonalGMM(weights, torch.randn_like(subspace.variances), subspace.variances)
        part = Subsystem(
            IVectorExtractor(ours.frontend_for(work), ubm, subspace), fit_backend(torch.eye(work.rank), None)
        )
        system = IVectorSystem([part]).to(device)
        pieces = itertools.islice(inputs.pieces(bench.corpus() / "source", sizes.seconds), sizes.embedded_utterances)
        audio = [torch.from_numpy(piece) for piece in pieces]
        timing = timed(lambda: system.embed(audio, RATE), len(audio) * sizes.seconds, sizes.timing_seconds)
        return f"{1 / timing.seconds:,.0f} times real time", timing.output

    def compare(name: Any, measure: Callable[[], tuple[str, Tensor]], target: str) -> list[str]:
        torch.manual_seed(0)
        with precision(name):
            speed, vectors = measure()
        directions = torch.nn.functional.normalize((vectors - vectors.mean(0)).cpu().double())
        scores = (directions @ directions.T)[tuple(torch.triu_indices(len(vectors), len(vectors), 1))]
        expected = exact_scores.setdefault(measure, scores)
        shift = float((scores - expected).std() / expected.std())
        return [speed, target, f"{shift:.4f}", bench.verdict(shift < _MOST_SHIFT)]

    text = f"One view of C={work.components}, D={work.dimension} and R={work.rank}. The targets come from arithmetic."
    _print_header(text, "work", "measured", "target for one H100", "scores move by, of their spread", "agrees")
    for name in _PRECISIONS:
        title = f"{name}: an EM iteration over {sizes.em_utterances:,} utterances on the device"
        bench.row(title, functools.partial(compare, name, em_iteration, duration(_EM_TARGET_SECONDS)))
    for name in _PRECISIONS[:2]:  # nothing is scored in bfloat16
        title = f"{name}: {sizes.embedded_utterances:,} decoded utterances of {sizes.seconds} s to i-vectors"
        bench.row(title, functools.partial(compare, name, extraction, f"{_EXTRACTION_TARGET:,}"))


def stages(bench: Bench) -> None:
    work = bench.workload()
    work.folder.mkdir()
    speech_inputs = functools.cache(
        lambda: inputs.write_speech_inputs(work, bench.corpus() / "source", bench.scratch, False)
    )
    backend_inputs = functools.cache(lambda: inputs.write_backend_inputs(work))

    def measure(stage: str) -> list[str]:
        (backend_inputs if STAGES[stage].depends_on == "nothing" else speech_inputs)()
        seconds, operations = getattr(ours, stage)(work).seconds, work.operations(stage)
        return [duration(seconds), f"{operations / seconds / 1e9:,.0f}" if operations else ""]

    text = f"C={work.components}, D={work.dimension}, R={work.rank}, {work.utterances} utterances of {work.seconds} s."
    _print_header(text, "stage", "time", "useful GFLOP/s")
    for stage in bench.sizes.stages:
        bench.row(f"{stage}, per {STAGES[stage].unit}", functools.partial(measure, stage))


def job(bench: Bench) -> None:
    sizes, corpus = bench.sizes, bench.corpus()
    keys = [f"device={bench.device}", *(f"{key}={value}" for key, value in sizes.options.items())]

    def measure(recipe: Sequence[str], out: Path) -> list[str]:
        timing = run_command("train", *recipe, *keys, data_train=corpus / "source", data_eval=corpus / "eval", out=out)
        seconds: dict[str, float] = {}
        for time, stage in re.findall(r"^ *([\d.]+) s  ([^,\n]+)", timing.output, re.MULTILINE):
            seconds[stage] = seconds.get(stage, 0) + float(time)
        rate = json.loads((out / "metrics.json").read_text())["eer"]
        return [duration(timing.seconds), f"{100 * rate:.2f}", "; ".join(f"{k} {v:.1f}" for k, v in seconds.items())]

    text = (
        f"`train` from {sizes.speakers * sizes.each} files of about {sizes.seconds / 2:g} s to scores, with start-up."
    )
    _print_header(text, "recipe", "time", "EER %", "seconds by stage")
    for name, recipe in {"fast": ["+recipe=fast"], "default": []}.items():
        bench.row(name, functools.partial(measure, recipe, bench.scratch / name))
