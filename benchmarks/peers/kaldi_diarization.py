"""Kaldi's i-vector diarization, as in its CALLHOME recipe: windows, dense PLDA scores and agglomerative clustering.

It runs at its fastest: a diagonal UBM, no dither or diagnostics, and the loading of the extractor not counted.
"""

import itertools
import resource
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.measure import run_kaldi
from ivector_torch.core.trials import Turn
from ivector_torch.evaluation.der import DiarizationErrors, diarization_errors
from ivector_torch.io.lists.rttm import read_references

_WINDOW, _PERIOD = 1.5, 0.75  # in seconds, as in the recipe
_MODEL_FILES = "mfcc.conf", "delta_opts", "final.dubm", "final.ie", "mean.vec", "transform.mat", "plda"
_TARGET_ENERGIES = 0.1, 0.3, 0.5, 0.9
_THRESHOLDS = -16, -12, -10, -8, -7, -6, -5, -4.5, -4, -3.5, -3, -2.5, -2, -1, 0


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class KaldiDiarization:
    """Of a data directory with reference.rttm. `model` holds what `benchmarks.job.KaldiRecipe` trains."""

    def __init__(self, model: Path, data: Path, speech: Mapping[str, Sequence[Turn]], folder: Path) -> None:
        """This extracts the windows' i-vectors."""
        folder.mkdir()
        for name in _MODEL_FILES:
            (folder / name).symlink_to((model / name).absolute())
        self._folder, self._reference = folder, read_references(data / "reference.rttm")
        listed = [(recording, *window) for recording in sorted(speech) for window in _windows(speech[recording])]
        self._windows = {f"w{number:07}": window for number, window in enumerate(listed)}
        segments = [
            f"{name} {recording} {start:.2f} {end:.2f}\n" for name, (recording, start, end) in self._windows.items()
        ]
        (folder / "segments").write_text("".join(segments))
        groups = itertools.groupby(self._windows, lambda name: self._windows[name][0])
        (folder / "reco2utt").write_text("".join(f"{recording} {' '.join(names)}\n" for recording, names in groups))
        extract = "ivector-extract --compute-objf-change=false final.ie scp:{} ark,s,cs:post ark:{}"
        self._seconds = self._run(
            f"compute-mfcc-feats --config=mfcc.conf scp:{data.absolute()}/wav.scp ark,scp:mfcc,mfcc.scp",
            "extract-feature-segments --max-overshoot=0.1 --snip-edges=false scp:mfcc.scp segments ark:windows",
            "add-deltas --config=delta_opts ark:windows ark:deltas",
            "apply-cmvn-sliding --norm-vars=false --center=true --cmn-window=300 ark:deltas ark,scp:feats,feats.scp",
            "gmm-global-get-post --n=20 --min-post=0.025 final.dubm scp:feats.scp ark:post",
            extract.format("feats.scp", "ivectors"),
            "ivector-subtract-global-mean mean.vec ark:ivectors ark:centred",
            "transform-vec transform.mat ark:centred ark:reduced",
            "ivector-normalize-length ark:reduced ark:unit",
        )
        (folder / "first.scp").write_text((folder / "feats.scp").read_text().splitlines(keepends=True)[0])
        self._seconds -= self._run(extract.format("first.scp", "first"))
        for name in ("mfcc", "windows", "deltas", "feats"):
            (folder / name).unlink()
        self._scoring_seconds: dict[float, float] = {}

    @staticmethod
    def best_setting(development: Sequence["KaldiDiarization"]) -> tuple[float, float]:
        """The target energy and the threshold with the least mean DER."""
        settings = itertools.product(_TARGET_ENERGIES, _THRESHOLDS)
        return min(settings, key=lambda setting: sum(talks.result(*setting)[0] for talks in development))

    def result(self, energy: float, threshold: float) -> tuple[float, float]:
        """The DER, and the CPU seconds from the audio to the labels."""
        if energy not in self._scoring_seconds:
            self._scoring_seconds[energy] = self._run(
                f"ivector-plda-scoring-dense --target-energy={energy} plda ark:reco2utt ark:unit ark:scores{energy}"
            )
        seconds = self._run(
            f"agglomerative-cluster --threshold={threshold} ark:scores{energy} ark:reco2utt ark,t:labels"
        )
        given: dict[str, list[Turn]] = {recording: [] for recording in self._reference}
        for name, label in sorted(map(str.split, (self._folder / "labels").read_text().splitlines())):
            recording, start, end = self._windows[name]
            if (turns := given[recording]) and turns[-1].end > start:  # Overlapping windows meet in the middle.
                start = (start + turns[-1].end) / 2
                turns[-1] = turns[-1]._replace(end=start)
            turns.append(Turn(start, end, label))
        errors = DiarizationErrors.total(
            diarization_errors(truth, given[name]) for name, truth in self._reference.items()
        )
        return errors.rates()["der"], self._seconds + self._scoring_seconds[energy] + seconds

    def _run(self, *lines: str) -> float:
        before = cpu_seconds_of_children()
        for line in lines:
            run_kaldi(line, self._folder)
        return cpu_seconds_of_children() - before


def _windows(turns: Sequence[Turn]) -> Iterator[tuple[float, float]]:
    """Of each stretch of speech, whoever speaks in it."""
    stretches: list[list[float]] = []
    for start, end, _ in turns:
        if stretches and start - stretches[-1][1] < 0.01:
            stretches[-1][1] = end
        else:
            stretches.append([start, end])
    for start, end in stretches:
        while start + _WINDOW < end:
            yield start, start + _WINDOW
            start += _PERIOD
        yield start, end
