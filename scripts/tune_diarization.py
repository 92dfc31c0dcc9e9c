"""Search for the settings of diarization on development conversations, never on evaluation data.

    python scripts/tune_diarization.py MODEL DATA [DATA ...] [--vary least_distance=0.24,0.27,0.3 ...]

Each DATA has a reference.rttm, and the model must not have been trained on its voices. One setting after another takes
the value with the least mean DER over the sets, starting from today's. The printed result belongs in
ivector_torch/diarization/settings.py. Varying the cells, the windows or the emphasis extracts the i-vectors again.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

import numpy as np

from ivector_torch import IVectorSystem
from ivector_torch.diarization.cells import Cells, Settings, speech_cells
from ivector_torch.diarization.turns import find_turns
from ivector_torch.evaluation.der import DiarizationErrors, diarization_errors
from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.io.lists.rttm import read_reference
from ivector_torch.model.recordings import load

GRID = [
    "least_distance=0.21,0.24,0.27",
    "least_ratio=-1.5,-0.5,0.5",
    "ratio_per_distance=15,25,40",
    "noise_seconds=0.8,1.0,1.2",
    "evidence_per_second=30,60,120",
    "stay_over_pause=0.5,0.8,0.95",
    "bridged_seconds=1.0,1.3,1.6",
]
OF_THE_CELLS = "cell_seconds", "window_seconds", "pause_seconds", "emphasis"
LEAST_GAIN = 0.002  # A smaller fall of the DER is chance, with some tens of conversations.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--vary", nargs="+", default=GRID, metavar="SETTING=VALUES")
    arguments = parser.parse_args()

    system, sets = IVectorSystem.load(arguments.model), []
    for data in arguments.data:
        corpus = read_corpus(data, labels=False)
        clips = {utterance.id: utterance.source for utterance in corpus.utterances}
        reference, _ = read_reference(corpus.folder / "reference.rttm", clips)
        sets.append([(load(clips[name]), turns) for name, turns in reference.items()])

    @functools.lru_cache(2)
    def analysed(of_the_cells: Settings) -> list[list[Cells]]:
        return [[speech_cells(system, recording, of_the_cells) for recording, _ in talks] for talks in sets]

    @functools.cache
    def ders(settings: Settings) -> list[float]:
        found = analysed(Settings(**{name: getattr(settings, name) for name in OF_THE_CELLS}))
        errors = (
            [
                diarization_errors(turns, find_turns(system, recording, cells, None, settings))
                for (recording, turns), cells in zip(talks, own, strict=True)
            ]
            for talks, own in zip(sets, found, strict=True)
        )
        return [DiarizationErrors.total(own).rates()["der"] for own in errors]

    best = Settings()
    for name, _, values in (varied.partition("=") for varied in arguments.vary):
        tried = [dataclasses.replace(best, **{name: type(getattr(best, name))(one)}) for one in values.split(",")]
        for settings in dict.fromkeys([best, *tried]):
            cells = " ".join(f"{100 * der:5.1f}" for der in ders(settings))
            print(
                f"{name}={getattr(settings, name):<6} DER % {cells}, mean {100 * np.mean(ders(settings)):.2f}",
                flush=True,
            )
        best = min([best, *tried], key=lambda one, start=best: np.mean(ders(one)) + LEAST_GAIN * (one != start))
    print(best)


if __name__ == "__main__":
    main()
