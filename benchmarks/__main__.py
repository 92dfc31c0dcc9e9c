"""Time ivector_torch, beside the peers that are installed, on the same inputs and cores.

    python -m benchmarks stages [--data DIR] [--sizes small medium large] [--seconds 3 10 300] [--threads 1 0]
    python -m benchmarks job --train SRC --eval EVAL [--adapt NEW] [--only PATTERN]
    python -m benchmarks kaldi_full --train SRC --eval EVAL
    python -m benchmarks interfaces [--data DIR] [--onnx FILE] [--only PATTERN]
    python -m benchmarks rounding
    python -m benchmarks scale [--utterances 20000 200000]
    python -m benchmarks recordings [--minutes 10 100 360] [--model DIR]
    python -m benchmarks embedding [--data DIR] [--model DIR]
    python -m benchmarks diarization [--data DIR] [--minutes 2 180] [--model DIR]
    python -m benchmarks diarization --talks DIR ... [--kaldi DIR --dev DIR ...] [--model DIR]

Without a suite, it runs `stages`. Kaldi is used if its programs are on PATH, and SIDEKIT if it can be imported.
The tables are Markdown. The exit status is 1 if a peer's output disagrees with ours.
"""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import CORES, CPU_TIME, describe_machine
from benchmarks.workload import PEERS, SIZES, STAGES
from ivector_torch.core.errors import InputError

SUITES = ("stages", "job", "kaldi_full", "interfaces", "rounding", "scale", "recordings", "embedding", "diarization")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("suite", nargs="?", default="stages", choices=SUITES)
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--threads", nargs="+", type=int, default=[1], help="cores to use; 0 means all")
    add("--cpu-time", action="store_true", help="count the processor's seconds, for one thread on a busy machine")
    add("--data", type=Path, help="a data directory or folder of speech (default: synthetic audio)")
    add("--scratch", type=Path, help="where to put temporary files")
    add("--sizes", nargs="+", choices=SIZES, default=["medium"], help=f"C, D and R: {SIZES}")
    add("--seconds", nargs="+", type=int, default=[10], help="utterance lengths")
    add("--stages", nargs="+", choices=STAGES, default=list(STAGES), metavar="STAGE", help=", ".join(STAGES))
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--train", type=Path, help="job: a Kaldi directory of labelled 16 kHz WAV files")
    add("--eval", type=Path, help="job: the same, with a file `trials`")
    add("--adapt", type=Path, help="job: unlabelled audio of another domain, to time +adapt=auto on")
    add("--onnx", type=Path, help="interfaces: a speaker network to import")
    add("--only", default="", help="job and interfaces: a regular expression for the rows to measure")
    add("--utterances", nargs="+", type=int, default=[20_000, 200_000], help="scale: corpus sizes")
    add("--minutes", nargs="+", type=int, default=[10, 100, 360], help="the lengths of long recordings")
    add("--talks", nargs="+", type=Path, help="diarization: data directories with a reference.rttm")
    add("--kaldi", type=Path, help="diarization: a Kaldi system, with the files that benchmarks/job.py trains")
    add("--dev", nargs="+", type=Path, default=[], help="diarization: other talks, to choose Kaldi's threshold on")
    add("--model", type=Path, help="a model (default: the bundled one; recordings trains one on --data)")
    arguments = parser.parse_args()
    arguments.threads = sorted({min(count, len(CORES)) or len(CORES) for count in arguments.threads})
    if arguments.cpu_time:
        if arguments.threads != [1]:
            parser.error("--cpu-time is for one thread")
        os.environ[CPU_TIME] = "1"
    if arguments.suite in ("job", "kaldi_full") and not (arguments.train and arguments.eval):
        parser.error(f"{arguments.suite} needs --train and --eval")
    if arguments.kaldi and not (arguments.talks and arguments.dev):
        parser.error("--kaldi needs --talks and --dev")
    return arguments


if __name__ == "__main__":
    arguments = parse()
    try:
        print(describe_machine(arguments.device) + "; CPU time" * arguments.cpu_time, flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            agreed = importlib.import_module(f"benchmarks.{arguments.suite}").run(arguments, Path(scratch).absolute())
    except InputError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if agreed else 1)
