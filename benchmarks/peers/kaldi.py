"""Kaldi's programs, at their best: no dither or diagnostics, Gaussian selection, and model loading not counted."""

import math
import re
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import kaldiio
import numpy as np

from benchmarks import workload as sizes
from benchmarks.measure import Measurement, run_kaldi, timed
from benchmarks.peers import COMPARED
from benchmarks.workload import Workload

PRIOR_OFFSET = 100.0
_PASSES_PER_SELECTION = 4  # Kaldi's recipes select Gaussians once for this many UBM passes


def _run(work: Workload, line: str) -> str:
    return run_kaldi(line, work.folder).output


def _seconds(work: Workload, line: str) -> float:
    return timed(lambda: _run(work, line), enough=1).seconds


def _in_jobs(work: Workload, listing: str, line: Callable[[str], str]) -> float:
    """Seconds per frame with one job per thread, as the recipes run programs that have no threads."""
    rows = (work.folder / listing).read_text().splitlines(keepends=True)
    jobs = [f"job{index}" for index in range(min(work.threads, len(rows)))]
    for index, job in enumerate(jobs):
        (work.folder / f"{job}.scp").write_text("".join(rows[index :: len(jobs)]))
    with ThreadPoolExecutor(len(jobs)) as pool:
        return timed(lambda: list(pool.map(lambda job: _run(work, line(job)), jobs)), work.frames, 1).seconds


def _per_utterance(work: Workload, line: str) -> float:
    """A run on every utterance less a run on the first. Both spend erratic seconds on memory, so the best count."""
    (work.folder / "first.scp").write_text((work.folder / "feats.scp").read_text().splitlines()[0] + "\n")
    alone, whole = (
        sorted(run_kaldi(line.replace("feats.scp", listing), work.folder).seconds for _ in range(runs))
        for listing, runs in (("first.scp", 4), ("feats.scp", 2))
    )
    is_clear = whole[0] - alone[0] > 2 * (alone[1] - alone[0])
    return (whole[0] - alone[0]) / (work.utterances - 1) if is_clear else math.nan


def _array_after(content: bytes, token: bytes, rows: int | None = None) -> np.ndarray:
    """The binary vector, or the first rows of the matrix, that follows a token."""
    start = re.search(token + rb"[FD][MV] \x04", content).start() + len(token)  # a short token also occurs by chance
    dtype, shape = (
        "<f8" if content[start : start + 1] == b"D" else "<f4",
        struct.unpack_from("<xixi", content, start + 3),
    )
    if rows is None:
        return np.frombuffer(content, dtype, shape[0], start + 8)
    return np.frombuffer(content, dtype, rows * shape[1], start + 13).reshape(rows, -1)


def _total_counts(work: Workload) -> np.ndarray:
    jobs = range(min(work.threads, work.utterances))
    return sum(_array_after((work.folder / f"job{job}.acc").read_bytes(), b"<OCCUPANCY> ") for job in jobs)


def mfcc(work: Workload) -> Measurement:
    options = (
        f"--num-ceps={work.dimension // 3} --num-mel-bins=30 --high-freq=7600 --dither=0 --window-type=hamming "
        "--cepstral-lifter=0 --use-energy=false --remove-dc-offset=false"
    )
    seconds = _in_jobs(work, "wav.scp", lambda job: f"compute-mfcc-feats {options} scp:{job}.scp ark:{job}.mfcc")
    return Measurement(seconds, next(kaldiio.load_ark(str(work.folder / "job0.mfcc")))[1][:, 1:])


def ubm_pass(work: Workload) -> Measurement:
    """With Gaussian selection or without, whichever is faster."""
    select = _in_jobs(work, "feats.scp", lambda job: f"gmm-gselect --n=30 final.dubm scp:{job}.scp ark:{job}.best")
    accumulate = _in_jobs(
        work,
        "feats.scp",
        lambda job: f"gmm-global-acc-stats --gselect=ark,s,cs:{job}.best final.dubm scp:{job}.scp {job}.acc",
    )
    unselected = _in_jobs(work, "feats.scp", "gmm-global-acc-stats final.dubm scp:{0}.scp {0}.acc".format)
    return Measurement(min(unselected, accumulate + select / _PASSES_PER_SELECTION), _total_counts(work))


def posteriors(work: Workload) -> Measurement:
    """Without statistics: Kaldi computes those inside the later stages."""
    line = "gmm-global-get-post --n=20 --min-post=0.025 final.dubm scp:{0}.scp ark:{0}.post"
    seconds, counts = _in_jobs(work, "feats.scp", line.format), np.zeros(work.components)
    for job in range(min(work.threads, work.utterances)):
        pairs = re.findall(r" (\d+) ([\d.e-]+)", _run(work, f"copy-post ark:job{job}.post ark,t:-"))
        gaussians, weights = np.array(pairs, float).T
        counts += np.bincount(gaussians.astype(int), weights, work.components)
    return Measurement(seconds, counts)


def _accumulate(work: Workload) -> str:
    options = f"--num-threads={work.threads} --compute-auxf=false"
    return f"ivector-extractor-acc-stats {options} final.ie scp:feats.scp ark,s,cs:post.ark ie.acc"


def e_step(work: Workload) -> Measurement:
    seconds, lower = _per_utterance(work, _accumulate(work)), np.zeros((work.rank, work.rank))
    lower[np.tril_indices(work.rank)] = _array_after((work.folder / "ie.acc").read_bytes(), b"<R> ", rows=1)[0]
    return Measurement(seconds, (lower + np.tril(lower, -1).T)[1:, 1:])


def m_step(work: Workload) -> Measurement:
    """Its update moves the means and keeps full covariances too, so the outputs cannot be compared."""
    if not (work.folder / "ie.acc").exists():
        _run(work, _accumulate(work))
    line = f"ivector-extractor-est --num-threads={work.threads} --gaussian-min-count=10 final.ie ie.acc new.ie"
    files = ("ivector-extractor-copy final.ie new.ie", "ivector-extractor-sum-accs ie.acc /dev/null")
    return Measurement(_seconds(work, line) - sum(_seconds(work, reading) for reading in files))


def extraction(work: Workload) -> Measurement:
    options = f"--num-threads={work.threads} --compute-objf-change=false"
    seconds = _per_utterance(
        work, f"ivector-extract {options} final.ie scp:feats.scp ark,s,cs:post.ark ark:ivectors.ark"
    )
    return Measurement(
        seconds, np.stack([v for _, v in kaldiio.load_ark(str(work.folder / "ivectors.ark"))][:COMPARED])
    )


def plda_training(work: Workload) -> Measurement:
    line = f"ivector-compute-plda --num-em-iters={sizes.PLDA_ITERATIONS} ark:spk2utt ark:vectors.ark trained.plda"
    seconds = _seconds(work, line) - _seconds(work, "ivector-mean ark:vectors.ark mean.vec")
    psi = (work.folder / "trained.plda").read_bytes()[: -len(b"</Plda> ")][-8 * sizes.PLDA_DIMENSION :]
    return Measurement(seconds, np.frombuffer(psi))


def plda_scoring(work: Workload) -> Measurement:
    line = "ivector-plda-scoring --normalize-length=false plda ark:scored.ark ark:scored.ark trials kaldi_scores"
    seconds = _seconds(work, line) / sizes.SCORED_VECTORS**2
    return Measurement(seconds, np.loadtxt(work.folder / "kaldi_scores", usecols=2, max_rows=2000))


def eer(work: Workload) -> Measurement:
    measured = timed(lambda: _run(work, "compute-eer labelled_scores"), sizes.SCORED_VECTORS**2)
    return measured._replace(output=float(measured.output) / 100)
