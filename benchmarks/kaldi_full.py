"""Kaldi's VoxCeleb recipe with its full-covariance UBM, from audio to scores, beside `+recipe=voxceleb`.

It needs the programs of Kaldi's src/fgmmbin, which conda-forge's build leaves out.
"""

import json
import shutil
from argparse import Namespace
from pathlib import Path

from benchmarks import job
from benchmarks.measure import clock, duration, on_cores, run_command
from ivector_torch.core.errors import InputError
from ivector_torch.runs.console import format_table


def run(arguments: Namespace, scratch: Path) -> bool:
    if not shutil.which("fgmm-global-acc-stats"):
        raise InputError(
            "fgmm-global-acc-stats is not on PATH. conda-forge's Kaldi lacks it: build Kaldi's src/fgmmbin"
        )
    train, evaluation = arguments.train.absolute(), arguments.eval.absolute()
    keys = "+recipe=voxceleb", f"ubm.components={job.GAUSSIANS}", f"tv.rank={job.RANK}", f"device={arguments.device}"
    for threads in arguments.threads:
        theirs, ours = scratch / f"kaldi{threads}", scratch / f"ours{threads}"
        with on_cores(threads):
            start = clock()
            FullKaldiRecipe(theirs, threads).run(train, evaluation)
            kaldi_seconds = clock() - start
            run_command("evaluate", scores=theirs / "scores", data_trials=evaluation / "trials", out=theirs)
            our_seconds = run_command("train", *keys, data_train=train, data_eval=evaluation, out=ours).seconds
        rows = [[f"threads: {threads}", "time", "Kaldi's over this", "EER %"]]
        for name, seconds, folder in (("Kaldi", kaldi_seconds, theirs), ("+recipe=voxceleb", our_seconds, ours)):
            eer = json.loads((folder / "metrics.json").read_text())["eer"]
            rows.append([name, duration(seconds), f"{kaldi_seconds / seconds:.1f}x", f"{100 * eer:.2f}"])
        print(f"\n{format_table(rows)}", flush=True)
    return True


class FullKaldiRecipe(job.KaldiRecipe):
    """With the steps of sid/train_full_ubm.sh. The posteriors of the training audio are computed only once."""

    def ubm(self) -> None:
        super().ubm()
        self.call("gmm-gselect --n=20 final.dubm ark:fifth{j} ark:best{j}")
        for _ in range(4):
            self.call(
                "fgmm-global-acc-stats --gselect=ark:best{j} final.ubm ark:fifth{j} ubm{j}.acc",
                f"fgmm-global-sum-accs ubm.acc {self.each('ubm{}.acc')}",
                "fgmm-global-est --remove-low-count-gaussians=false --min-gaussian-weight=1e-4 "
                "final.ubm ubm.acc final.ubm",
            )
        self.call("fgmm-global-to-gmm final.ubm final.dubm")

    def posteriors(self, name: str) -> None:
        features, posteriors = f"ark:{name}{{j}}.feats", f"ark:{name}{{j}}.post"
        self.call(
            f"gmm-gselect --n=20 final.dubm {features} ark:best{{j}}",
            f"fgmm-global-gselect-to-post --min-post=0.025 final.ubm {features} ark,s,cs:best{{j}} {posteriors}",
        )
