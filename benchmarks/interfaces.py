"""What users wait for: each command, call, adaptation, back end and system, on small and large inputs."""

import itertools
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.measure import Measurement, duration, isolated, on_cores, run_command, run_program, timed
from benchmarks.workload import RATE
from ivector_torch.runs.console import format_table

SMALL, LARGE = 300, 3000  # utterances of 3 s
SIZES = ("ubm.components=256", "tv.rank=100")
Rows = Iterator[tuple[str, Measurement | None, Measurement | None]]

TRAININGS = {
    "train": (),
    "train +recipe=fast": ("+recipe=fast",),
    **{
        f"train {key}": (*SIZES, key)
        for key in ("backend=plda", "backend=factor_plda", "backend=cosine", "backend=svm")
    },
    **{f"train {key}": (*SIZES, key) for key in ("frontend=li2014", "frontend=fang2012")},
    **{f"train system={kind}": (*SIZES, f"system={kind}") for kind in ("gmm_ubm", "gsv_svm", "jfa")},
}
ADAPTATIONS = ("iterative", "concat", "combined", "map", "[coral,cluster]", "channel", "auto")


def run(arguments: Namespace, scratch: Path) -> bool:
    print(f"Audio: {arguments.data or 'synthetic'}, cut into 3 s. Embeddings, scores and speaker labels: synthetic.")
    isolated("interfaces", "write_inputs", arguments.data, scratch)
    device = arguments.device
    for threads in arguments.threads:
        work = scratch / f"threads{threads}"
        with on_cores(threads):
            tables = {
                f"{SMALL} or {LARGE:,} utterances": _training_rows(scratch, work, device),
                "commands, default model": _command_rows(scratch, work, device),
            }
            costs = {title: list(rows) for title, rows in tables.items()}
        costs["Python, default model"] = isolated("interfaces", "python_rows", scratch, work, device, threads=threads)
        for title, rows in costs.items():
            table = [
                [f"{title}; threads: {threads}", "small", "large"],
                *([name, *map(cell, cells)] for name, *cells in rows),
            ]
            print(f"\n{format_table(table)}", flush=True)
    return True


def cell(run: Measurement | None) -> str:
    return "" if run is None else duration(run.seconds) + f", {run.gigabytes:.2f} GB" * bool(run.gigabytes)


def write_audio(data: Path | None, folder: Path) -> None:
    """Neighbouring pieces of the audio count as one speaker's: the labels only have to look real."""
    from benchmarks.inputs import pieces, speech_folder

    for index, samples in enumerate(itertools.islice(pieces(speech_folder(data, folder), 3), LARGE)):
        for count in (count for count in (SMALL, LARGE) if index < count):
            (folder / f"audio{count}/s{index // 10}").mkdir(parents=True, exist_ok=True)
            soundfile.write(folder / f"audio{count}/s{index // 10}/{index}.wav", samples, RATE)


def write_inputs(data: Path | None, folder: Path) -> None:
    write_audio(data, folder)
    random = np.random.default_rng(0)
    for count in (200, 2000):
        (target := folder / f"embeddings{count}").mkdir()
        vectors = random.standard_normal((count // 10, 256)).repeat(10, 0) / 3 + random.standard_normal((count, 256))
        np.savez(target / "embeddings.npz", ids=[f"utterance{i}" for i in range(count)], vectors=vectors)
        (target / "utt2spk").write_text("".join(f"utterance{i} s{i // 10}\n" for i in range(count)))
        with open(target / "trials", "w") as file:
            for a in range(count):
                file.writelines(
                    f"utterance{a} utterance{b} {'non' * (a // 10 != b // 10)}target\n" for b in range(count)
                )


def _training_rows(inputs: Path, work: Path, device: str) -> Rows:
    """Each run scores all pairs of the small corpus."""

    def train(name: str, count: int, *keys: str, **paths: Path) -> Measurement:
        out = work / f"{name}{count}"
        paths |= {"data_train": inputs / f"audio{count}", "data_eval": inputs / f"audio{SMALL}", "out": out}
        measured = run_command("train", f"device={device}", *keys, **paths)
        shutil.rmtree(out / "cache")
        return measured

    for name, keys in TRAININGS.items():
        yield name, *(train(name, count, *keys) for count in (SMALL, LARGE))
    for method in ADAPTATIONS:
        paths = [
            {"model": work / f"train backend=plda{n}/model", "data_adapt": inputs / f"audio{n}"} for n in (SMALL, LARGE)
        ]
        yield (
            f"train model= +adapt={method}",
            *(train(method, n, f"+adapt={method}", **p) for n, p in zip((SMALL, LARGE), paths, strict=True)),
        )


def _command_rows(inputs: Path, work: Path, device: str) -> Rows:
    model, on = work / f"train{LARGE}/model", f"device={device}"
    first, second = sorted((inputs / f"audio{SMALL}/s0").iterdir())[:2]

    def both(run: Callable[[int], Measurement], sizes: tuple[int, int] = (SMALL, LARGE)) -> list[Measurement]:
        return [run(size) for size in sizes]

    yield "import torch, for comparison", run_program(sys.executable, "-c", "import torch"), None
    for name in ("train", "score", "extract", "verify", "evaluate"):
        yield f"{name} --help", run_command(name, "--help"), None
    yield "verify two files", run_command("verify", on, model=model, enroll=first, test=second), None
    corpora = f"{SMALL} or {LARGE:,} files"
    yield f"inspect {corpora}", *both(lambda n: run_command("inspect", data_eval=inputs / f"audio{n}"))
    yield (
        f"extract {corpora}",
        *both(
            lambda n: run_command("extract", on, model=model, data_eval=inputs / f"audio{n}", out=work / f"vectors{n}")
        ),
    )
    yield (
        f"calibrate on all pairs of {corpora}",
        *both(
            lambda n: run_command(
                "calibrate", on, model=model, data_eval=inputs / f"audio{n}", out=work / f"calibrated{n}"
            )
        ),
    )
    yield (
        f"enroll {corpora}",
        *both(
            lambda n: run_command(
                "enroll", on, model=model, data_enroll=inputs / f"audio{n}", speakers=work / f"enrolled{n}"
            )
        ),
    )
    yield (
        "identify among them",
        *both(lambda n: run_command("identify", on, model=model, speakers=work / f"enrolled{n}", test=first)),
    )
    counts, trials = (200, 2000), "40,000 or 4 million trials"
    data = {n: inputs / f"embeddings{n}" for n in counts}
    yield (
        "train on 200 or 2,000 embeddings",
        *both(lambda n: run_command("train", on, "norm=as", data_train=data[n], out=work / f"plda{n}"), counts),
    )
    yield (
        f"score {trials}, AS-norm",
        *both(
            lambda n: run_command(
                "score", on, model=work / f"plda{n}/model", data_eval=data[n], out=work / f"scored{n}"
            ),
            counts,
        ),
    )
    for name in ("evaluate", "fuse"):
        yield (
            f"{name} {trials}",
            *both(
                lambda n, name=name: run_command(
                    name, scores=work / f"scored{n}/scores.txt", data_trials=data[n] / "trials", out=work / f"{name}{n}"
                ),
                counts,
            ),
        )


def python_rows(inputs: Path, work: Path, device: str) -> list[Any]:
    import torch

    from ivector_torch import IVectorSystem, Speakers
    from ivector_torch.core.memory import choose_device

    def time_only(function: Callable[[], object]) -> Measurement:
        return Measurement(timed(function).seconds)

    start = time.perf_counter()
    system = IVectorSystem.load(work / f"train{LARGE}/model", choose_device(device))
    rows: list[Any] = [("load", Measurement(time.perf_counter() - start), None)]
    files = sorted((inputs / f"audio{LARGE}").glob("*/*.wav"))
    many = list(itertools.islice(itertools.cycle(files), 10_000))
    rows.append(
        ("embed 1 or 10,000 files", time_only(lambda: system.embed(files[0])), time_only(lambda: system.embed(many)))
    )
    rows.append(("verify two files", time_only(lambda: system.verify(*files[:2])), None))
    vector, cells = system.embed(files[0]), []
    for count in (1000, 100_000):
        speakers, test = Speakers(system), system.embeddings(vector)
        speakers.add([str(i) for i in range(count)], system.embeddings(torch.randn(count, vector.shape[1])))
        speakers.identify_embedded(test)  # the first call prepares the models
        cells.append(time_only(lambda speakers=speakers, test=test: speakers.identify_embedded(test)))
    return [*rows, ("identify among 1,000 or 100,000, after extraction", *cells)]
