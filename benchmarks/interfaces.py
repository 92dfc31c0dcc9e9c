"""What users wait for: each command, call, adaptation, back end and system, on small and large inputs."""

import functools
import itertools
import re
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.measure import Measurement, clock, duration, isolated, on_cores, run_command, run_program, timed
from benchmarks.workload import RATE
from ivector_torch.runs.console import format_table

SMALL, LARGE = 300, 3000  # utterances of 3 s
FILES, VECTORS, MINUTES = (SMALL, LARGE), (200, 2000), (2, 20)
TALKS = "{} or {} minutes".format(*MINUTES)
SIZES = ("ubm.components=256", "tv.rank=100")
Row = tuple[str, tuple[int, ...], Callable[[int], Measurement]]  # its name, its sizes, and what measures one

TRAININGS = {
    "train": (),
    "train +recipe=fast": ("+recipe=fast",),
    "train -m +recipe=fast backend=plda,cosine,svm": ("-m", "+recipe=fast", "backend=plda,cosine,svm"),
    **{f"train backend={kind}": (*SIZES, f"backend={kind}") for kind in ("plda", "factor_plda", "cosine", "svm")},
    **{f"train frontend={kind}": (*SIZES, f"frontend={kind}") for kind in ("li2014", "fang2012")},
    **{f"train system={kind}": (*SIZES, f"system={kind}") for kind in ("gmm_ubm", "gsv_svm", "jfa")},
}
ADAPTATIONS = ("iterative", "concat", "combined", "map", "[coral,cluster]", "channel", "auto")


def run(arguments: Namespace, scratch: Path) -> bool:
    print(f"Audio: {arguments.data or 'synthetic'}, cut into 3 s. Embeddings, scores and speaker labels: synthetic.")
    isolated("interfaces", "write_inputs", arguments.data, scratch)
    model, device = arguments.model or "bundled", arguments.device
    for threads in arguments.threads:
        commands = _Commands(scratch, scratch / f"threads{threads}", model, device)
        tables = {
            f"{SMALL} or {LARGE:,} utterances": commands.trainings(),
            f"commands, model={model}": itertools.chain(commands.on_audio(), commands.on_a_network(arguments.onnx)),
            "commands on vectors and scores": commands.on_vectors(),
        }
        for title, rows in tables.items():
            with on_cores(threads):
                _print(f"{title}; threads: {threads}", _measured(rows, arguments.only))
        calls = isolated("interfaces", "time_calls", scratch, model, device, arguments.only, threads=threads)
        _print(f"Python, model={model}; threads: {threads}", calls)
    return True


def _measured(rows: Iterator[Row], only: str) -> list[list[str]]:
    table = []
    for name, sizes, measure in (row for row in rows if re.search(only, row[0])):
        table.append([name, *(cell(measure(size)) for size in sizes), *[""] * (2 - len(sizes))])
        print(*table[-1], sep="  ", file=sys.stderr)
    return table


def _print(title: str, rows: list[list[str]]) -> None:
    if rows:
        print(f"\n{format_table([[title, 'small', 'large'], *rows])}", flush=True)


def cell(run: Measurement | None) -> str:
    return "" if run is None else duration(run.seconds) + f", {run.gigabytes:.2f} GB" * bool(run.gigabytes)


def write_audio(data: Path | None, folder: Path) -> None:
    """Neighbouring pieces of the audio count as one speaker's: the labels only have to look real."""
    import torch

    from benchmarks.inputs import pieces, speech_folder
    from ivector_torch.frontend import SileroDetector

    def spoken(detector: SileroDetector) -> Iterator[np.ndarray]:
        """Commands refuse a piece that falls into a pause."""
        waiting = pieces(speech_folder(data, folder), 3)
        for _ in range(LARGE // 10):
            some = list(itertools.islice(waiting, 100))
            decisions = detector([torch.tensor(samples) for samples in some], RATE)
            yield from itertools.compress(some, (is_speech.sum() > 50 for is_speech in decisions))

    for index, samples in enumerate(itertools.islice(spoken(SileroDetector()), LARGE)):
        for count in (count for count in (SMALL, LARGE) if index < count):
            (folder / f"audio{count}/s{index // 10}").mkdir(parents=True, exist_ok=True)
            soundfile.write(folder / f"audio{count}/s{index // 10}/{index}.wav", samples, RATE)


def write_inputs(data: Path | None, folder: Path) -> None:
    write_audio(data, folder)
    for minutes in MINUTES:
        pieces = [next(folder.glob(f"audio{LARGE}/*/{index}.wav")) for index in range(20 * minutes)]
        soundfile.write(folder / f"talk{minutes}.wav", np.concatenate([soundfile.read(p)[0] for p in pieces]), RATE)
    random = np.random.default_rng(0)
    for count in VECTORS:
        (target := folder / f"embeddings{count}").mkdir()
        vectors = random.standard_normal((count // 10, 256)).repeat(10, 0) / 3 + random.standard_normal((count, 256))
        np.savez(target / "embeddings.npz", ids=[f"utterance{i}" for i in range(count)], vectors=vectors)
        (target / "utt2spk").write_text("".join(f"utterance{i} s{i // 10}\n" for i in range(count)))
        with open(target / "trials", "w") as file:
            for a in range(count):
                file.writelines(
                    f"utterance{a} utterance{b} {'non' * (a // 10 != b // 10)}target\n" for b in range(count)
                )


class _Commands:
    """The rows of the tables. What a row needs from an earlier one is made when it is first asked for."""

    def __init__(self, inputs: Path, work: Path, model: Path | str, device: str) -> None:
        self.inputs, self.work, self.model, self.on = inputs, work, model, f"device={device}"
        self.first, self.second = sorted((inputs / f"audio{SMALL}/s0").iterdir())[:2]
        self.done = functools.cache(self._run)

    def _run(self, name: str, *keys: str, **paths: Path | str) -> tuple[Measurement, Path]:
        """A command's time, and the new folder or file that it writes."""
        out = self.work / f"out{self.done.cache_info().misses}"
        measured = run_command(name, *keys, **paths, **{"speakers" if name == "enroll" else "out": out})
        shutil.rmtree(out / "cache", ignore_errors=True)
        return measured, out

    def audio(self, count: int) -> Path:
        return self.inputs / f"audio{count}"

    def with_model(self, model: Path | str, name: str, *keys: str, **paths: Path) -> Measurement:
        return self.done(name, self.on, *keys, model=model, **paths)[0]

    def trainings(self) -> Iterator[Row]:
        """Each run also scores all pairs of the small corpus."""

        def train(keys: tuple[str, ...], count: int, **paths: Path) -> tuple[Measurement, Path]:
            return self.done(
                "train", *keys, self.on, data_train=self.audio(count), data_eval=self.audio(SMALL), **paths
            )

        def adapt(method: str, count: int) -> Measurement:
            model = train(TRAININGS["train backend=plda"], count)[1] / "model"
            return train((f"+adapt={method}",), count, model=model, data_adapt=self.audio(count))[0]

        for name, keys in TRAININGS.items():
            yield name, FILES, lambda count, keys=keys: train(keys, count)[0]
        for method in ADAPTATIONS:
            yield f"train model= +adapt={method}", FILES, functools.partial(adapt, method)

    def on_audio(self) -> Iterator[Row]:
        with_model = functools.partial(self.with_model, self.model)

        def enrolled(count: int) -> tuple[Measurement, Path]:
            return self.done("enroll", self.on, model=self.model, data_enroll=self.audio(count))

        def answer(name: str, **paths: Path) -> Measurement:
            return run_command(name, self.on, model=self.model, test=self.first, **paths)

        files = f"{SMALL} or {LARGE:,} files"
        yield "import torch, for comparison", (1,), lambda _: run_program(sys.executable, "-c", "import torch")
        for name in ("train", "verify", "evaluate"):
            yield f"{name} --help", (1,), lambda _, name=name: run_command(name, "--help")
        yield "verify two files", (1,), lambda _: answer("verify", enroll=self.second)
        yield f"inspect {files}", FILES, lambda n: run_command("inspect", data_eval=self.audio(n))
        yield f"enroll {files}", FILES, lambda n: enrolled(n)[0]
        yield "identify one file among those", FILES, lambda n: answer("identify", speakers=enrolled(n)[1])
        yield (
            f"identify {files}",
            FILES,
            lambda n: with_model("identify", speakers=enrolled(SMALL)[1], test=self.audio(n)),
        )
        for words in ("extract", "extract online=true", "score", "calibrate", "cluster"):
            yield f"{words} {files}", FILES, lambda n, words=words: with_model(*words.split(), data_eval=self.audio(n))
        for words in ("diarize", "diarize export=[srt,vtt,textgrid,audacity,csv]"):
            yield (
                f"{words} {TALKS}",
                MINUTES,
                lambda n, words=words: with_model(*words.split(), data_eval=self.inputs / f"talk{n}.wav"),
            )

    def on_a_network(self, onnx: Path | None) -> Iterator[Row]:
        if onnx is None:
            return
        imported = functools.partial(self.done, "import_onnx", onnx=onnx)
        yield "import_onnx", (1,), lambda _: imported()[0]
        yield (
            "verify two files with that network",
            (1,),
            lambda _: run_command(
                "verify", self.on, model=imported()[1] / "model", enroll=self.first, test=self.second
            ),
        )
        # The network is not calibrated, and the files may hold too few people for it to calibrate itself.
        speakers = f"num_speakers={SMALL // 10}"
        yield (
            f"cluster {SMALL} files with that network",
            (SMALL,),
            lambda n: self.with_model(imported()[1] / "model", "cluster", speakers, data_eval=self.audio(n)),
        )
        yield (
            f"diarize {TALKS} with that network",
            MINUTES,
            lambda n: self.with_model(imported()[1] / "model", "diarize", data_eval=self.inputs / f"talk{n}.wav"),
        )

    def on_vectors(self) -> Iterator[Row]:
        def data(count: int) -> Path:
            return self.inputs / f"embeddings{count}"

        def trained(count: int) -> tuple[Measurement, Path]:
            return self.done("train", self.on, "norm=as", data_train=data(count))

        def scored(count: int) -> tuple[Measurement, Path]:
            return self.done("score", self.on, model=trained(count)[1] / "model", data_eval=data(count))

        def of_scores(name: str, count: int) -> Measurement:
            return self.done(name, scores=scored(count)[1] / "scores.txt", data_trials=data(count) / "trials")[0]

        trials = "40,000 or 4 million trials"
        yield "train on 200 or 2,000 embeddings", VECTORS, lambda n: trained(n)[0]
        yield f"score {trials}, AS-norm", VECTORS, lambda n: scored(n)[0]
        for name in ("evaluate", "fuse"):
            yield f"{name} {trials}", VECTORS, functools.partial(of_scores, name)


def time_calls(inputs: Path, model: Path | str, device: str, only: str) -> list[list[str]]:
    return _measured(_calls(inputs, model, device), only)


def _calls(inputs: Path, model: Path | str, device: str) -> Iterator[Row]:
    import torch

    from ivector_torch import IVectorSystem, Speakers
    from ivector_torch.core.memory import choose_device

    def time_of(function: Callable[..., object], *arguments: object, units: float = 1) -> Measurement:
        return Measurement(timed(lambda: function(*arguments), units).seconds)

    def vectors(count: int) -> torch.Tensor:
        """Those of a few files, with noise."""
        some = system.embed(files[:100])
        return some[torch.arange(count) % len(some)] + some.std(0) * torch.randn(count, some.shape[1]).to(some) / 2

    def identify(count: int) -> Measurement:
        speakers = Speakers(system)
        speakers.add([str(number) for number in range(count)], system.embeddings(vectors(count)))
        speakers.identify(files[0])  # the first call prepares the models
        return time_of(speakers.identify, files[0])

    def stream(reads: bool, seconds: int) -> Measurement:
        samples = soundfile.read(inputs / f"talk{MINUTES[1]}.wav", seconds * RATE, dtype="int16")[0]

        def push_all() -> None:
            live = system.stream(RATE)
            for index, chunk in enumerate(np.split(samples, 10 * seconds)):
                live.push(chunk)
                if reads and index >= 20:
                    live.vector.cpu()

        return time_of(push_all, units=10 * seconds)

    start = clock()
    system = IVectorSystem.load(model, choose_device(device))
    loading, files = Measurement(clock() - start), sorted((inputs / f"audio{LARGE}").glob("*/*.wav"))
    yield "load", (1,), lambda _: loading
    yield f"embed 1 or {LARGE:,} files", (1, LARGE), lambda n: time_of(system.embed, files[:n])
    yield f"posterior of 1 or {SMALL} files", (1, SMALL), lambda n: time_of(system.posterior, files[:n])
    yield "system.verify two files", (1,), lambda _: time_of(system.verify, *files[:2])
    yield "compare all pairs of 100 or 2,000 vectors", (100, 2000), lambda n: time_of(system.compare, *[vectors(n)] * 2)
    yield "speakers.identify among 1,000 or 30,000", (1000, 30_000), identify
    yield f"system.cluster 30 or {SMALL} files", (30, SMALL), lambda n: time_of(system.cluster, files[:n])
    for call in (system.windows, system.diarize):
        yield f"system.{call.__name__} {TALKS}", MINUTES, lambda n, call=call: time_of(call, inputs / f"talk{n}.wav")
    for reads, name in enumerate(["stream.push", "stream.push and .vector"]):
        yield f"{name}, per 100 ms of 10 or 100 s", (10, 100), functools.partial(stream, reads)
