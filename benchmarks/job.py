"""The whole job, from audio to scores: Kaldi's VoxCeleb recipe at 512 Gaussians and rank 200, and our commands."""

import json
import re
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import clock, duration, on_cores, run_command, run_kaldi
from benchmarks.stages import installed
from ivector_torch.runs.console import format_table

GAUSSIANS, RANK = 512, 200
OURS = {
    "+recipe=fast": ["+recipe=fast"],
    "the same at Kaldi's sizes": ["+recipe=fast", f"ubm.components={GAUSSIANS}", f"tv.rank={RANK}"],
    "+recipe=voxceleb at Kaldi's sizes": ["+recipe=voxceleb", f"ubm.components={GAUSSIANS}", f"tv.rank={RANK}"],
    "the default": [],
}


def run(arguments: Namespace, scratch: Path) -> bool:
    train, evaluation = arguments.train.absolute(), arguments.eval.absolute()
    with_kaldi = "kaldi" in installed([peer for peer in arguments.peers if peer == "kaldi"])

    def warm_up() -> None:
        """Untimed, so that neither tool waits for the disk. Kaldi runs long enough for the page cache to turn over."""
        paths = {"data_train": train, "data_eval": evaluation, "out": scratch / "warm-up"}
        run_command("train", "+recipe=fast", "overwrite=true", **paths)

    for threads in arguments.threads:
        jobs = {}
        with on_cores(threads):
            if with_kaldi:
                warm_up()
                start, folder = clock(), scratch / f"kaldi{threads}"
                KaldiRecipe(folder, threads).run(train, evaluation)
                seconds = clock() - start
                run_command("evaluate", scores=folder / "scores", data_trials=evaluation / "trials", out=folder)
                jobs["Kaldi"] = seconds, folder
            warm_up()
            for index, (name, keys) in enumerate(row for row in OURS.items() if re.search(arguments.only, row[0])):
                out = scratch / f"ours{threads}-{index}"
                job = run_command(
                    "train", *keys, f"device={arguments.device}", data_train=train, data_eval=evaluation, out=out
                )
                jobs[name] = job.seconds, out
        rows = [[f"threads: {threads}", "time", "Kaldi's over this", "EER %"]]
        for name, (seconds, folder) in jobs.items():
            ratio = f"{jobs['Kaldi'][0] / seconds:.1f}x" if with_kaldi else ""
            eer = json.loads((folder / "metrics.json").read_text())["eer"]
            rows.append([name, duration(seconds), ratio, f"{100 * eer:.2f}"])
        print(f"\n{format_table(rows)}", flush=True)
        if arguments.adapt and "the default" in jobs:
            with on_cores(threads):
                _adapt(arguments, *jobs["the default"])
    return True


def _adapt(arguments: Namespace, training_seconds: float, run: Path) -> None:
    rows = [["+adapt=auto", "time", "over the default's job"]]
    for name, source in {
        "from the model alone": {},
        "with the source": {"data_train": arguments.train.absolute()},
    }.items():
        paths = {"model": run / "model", "data_adapt": arguments.adapt.absolute(), "out": f"{run}-adapted{len(rows)}"}
        job = run_command("train", "+adapt=auto", f"device={arguments.device}", **paths, **source)
        rows.append([name, duration(job.seconds), f"{job.seconds / training_seconds:.2f}"])
    print(f"\n{format_table(rows)}", flush=True)


class KaldiRecipe:
    """With a diagonal UBM, LDA that keeps every dimension, no dither and no diagnostics."""

    def __init__(self, folder: Path, threads: int) -> None:
        folder.mkdir()
        self.folder, self.threads = folder, threads

    def call(self, *lines: str) -> None:
        """In order. `{j}` makes a line one job per thread."""
        for line in lines:
            jobs = [line.replace("{j}", str(j)) for j in range(self.threads)] if "{j}" in line else [line]
            with ThreadPoolExecutor(len(jobs)) as pool:
                list(pool.map(lambda job: run_kaldi(job, self.folder), jobs))

    def each(self, pattern: str) -> str:
        return " ".join(pattern.format(j) for j in range(self.threads))

    def run(self, train: Path, evaluation: Path) -> None:
        (self.folder / "mfcc.conf").write_text(
            "--num-ceps=24\n--num-mel-bins=30\n--high-freq=7600\n--snip-edges=false\n--dither=0\n--energy-floor=1\n"
        )
        (self.folder / "vad.conf").write_text("--vad-energy-threshold=5.5\n--vad-energy-mean-scale=0.5\n")
        (self.folder / "delta_opts").write_text("--delta-window=3\n")
        self.features(train, "train")
        self.ubm()
        self.posteriors("train")
        self.subspace()
        self.ivectors("train")
        self.backend(train)
        self.features(evaluation, "eval")
        self.posteriors("eval")
        self.ivectors("eval")
        self.projected("eval")
        with open(evaluation / "trials") as trials:
            (self.folder / "pairs").write_text("".join(" ".join(line.split()[:2]) + "\n" for line in trials))
        self.call("ivector-plda-scoring --normalize-length=true plda ark:eval.unit ark:eval.unit pairs scores")

    def features(self, data: Path, name: str) -> None:
        rows = [line.split(None, 1) for line in sorted((data / "wav.scp").read_text().splitlines())]
        rows = [f"{key} {Path(path).absolute() if Path(path).exists() else data / path}\n" for key, path in rows]
        for j in range(self.threads):
            (self.folder / f"wav{j}.scp").write_text("".join(rows[j :: self.threads]))
        self.call(
            "compute-mfcc-feats --config=mfcc.conf scp:wav{j}.scp ark:mfcc{j}",
            "compute-vad --config=vad.conf ark:mfcc{j} ark:vad{j}",
            "add-deltas --config=delta_opts ark:mfcc{j} ark:deltas{j}",
            "apply-cmvn-sliding --norm-vars=false --center=true --cmn-window=300 ark:deltas{j} ark:centred{j}",
            f"select-voiced-frames ark:centred{{j}} ark,s,cs:vad{{j}} ark,scp:{name}{{j}}.feats,{name}{{j}}.scp",
        )

    def joined(self, name: str, pattern: str) -> None:
        (self.folder / name).write_bytes(
            b"".join((self.folder / part).read_bytes() for part in self.each(pattern).split())
        )

    def ubm(self) -> None:
        self.joined("train.scp", "train{}.scp")
        sizes = f"--num-frames=500000 --num-gauss={GAUSSIANS} --num-gauss-init={GAUSSIANS // 2} --num-iters=20"
        self.call(
            f"gmm-global-init-from-feats --num-threads={self.threads} {sizes} scp:train.scp final.dubm",
            "subsample-feats --n=5 ark:train{j}.feats ark:fifth{j}",
            "gmm-gselect --n=30 final.dubm ark:fifth{j} ark:best{j}",
        )
        for _ in range(4):
            self.call(
                "gmm-global-acc-stats --gselect=ark:best{j} final.dubm ark:fifth{j} ubm{j}.acc",
                f"gmm-global-sum-accs ubm.acc {self.each('ubm{}.acc')}",
                "gmm-global-est --remove-low-count-gaussians=false final.dubm ubm.acc final.dubm",
            )
        self.call("gmm-global-to-fgmm final.dubm final.ubm")

    def posteriors(self, name: str) -> None:
        self.call(f"gmm-global-get-post --n=20 --min-post=0.025 final.dubm ark:{name}{{j}}.feats ark:{name}{{j}}.post")

    def subspace(self) -> None:
        self.call(f"ivector-extractor-init --ivector-dim={RANK} --use-weights=false final.ubm final.ie")
        for _ in range(5):
            inputs = "ark:train{j}.feats ark,s,cs:train{j}.post"
            self.call(f"ivector-extractor-acc-stats --compute-auxf=false final.ie {inputs} ie{{j}}.acc")
            if self.threads > 1:
                self.call(f"ivector-extractor-sum-accs {self.each('ie{}.acc')} ie0.acc")
            self.call(f"ivector-extractor-est --num-threads={self.threads} final.ie ie0.acc final.ie")

    def ivectors(self, name: str) -> None:
        inputs = f"ark:{name}{{j}}.feats ark,s,cs:{name}{{j}}.post"
        self.call(f"ivector-extract --compute-objf-change=false final.ie {inputs} ark:{name}{{j}}.ivec")
        self.joined(f"{name}.ivec", name + "{}.ivec")

    def projected(self, name: str) -> None:
        self.call(
            f"ivector-subtract-global-mean mean.vec ark:{name}.ivec ark:centred",
            "transform-vec transform.mat ark:centred ark:reduced",
            f"ivector-normalize-length ark:reduced ark:{name}.unit",
        )

    def backend(self, train: Path) -> None:
        (self.folder / "utt2spk").write_bytes((train / "utt2spk").read_bytes())
        members = defaultdict(list)
        for utterance, speaker in map(str.split, (train / "utt2spk").read_text().splitlines()):
            members[speaker].append(utterance)
        (self.folder / "spk2utt").write_text("".join(f"{s} {' '.join(u)}\n" for s, u in sorted(members.items())))
        self.call(
            "ivector-mean ark:train.ivec mean.vec",
            "ivector-subtract-global-mean ark:train.ivec ark:centred",
            f"ivector-compute-lda --total-covariance-factor=0.0 --dim={RANK} ark:centred ark:utt2spk transform.mat",
        )
        self.projected("train")
        self.call("ivector-compute-plda ark:spk2utt ark:train.unit plda")
