"""Search for the settings of diarization on development conversations, never on evaluation data.

    python scripts/tune_diarization.py MODEL DATA [DATA ...] [--also MODEL ...] [--vary evidence_per_second=30,60 ...]

Each DATA has a reference, and the models must not have been trained on its voices. They are all of i-vectors, or all
networks. First the criterion for merging is fitted by logistic regression, on the pairs of voices that arise on the way
to the true number. Then one setting after another takes the value with the least mean DER over the sets. The result
belongs in `diarization/clustering.py`.
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from ivector_torch import IVectorSystem
from ivector_torch.core.linalg import sum_by
from ivector_torch.core.trials import Reference
from ivector_torch.diarization.cells import Cells, networks_of, speech_cells
from ivector_torch.diarization.clustering import Criterion, Settings, label_cells, merge_evidence
from ivector_torch.diarization.turns import turns_of
from ivector_torch.evaluation.der import DiarizationErrors, diarization_errors
from ivector_torch.io.lists.conversations import read_conversations
from ivector_torch.io.lists.corpus import ReadingOptions
from ivector_torch.model.recordings import speech_channels

GRID = ["evidence_per_second=30,60,120", "stay_over_pause=0.5,0.8,0.95", "initial_seconds=3,4,5"]
OFFSETS = 0.0, -0.25, -0.5  # A wrong merge costs more than a missed one, so the fitted offset may be lowered.
SPARE_VOICES = 5
LEAST_GAIN = 0.002  # A smaller fall of the DER is chance, with some tens of conversations.

Talk = tuple[Cells, Reference]


def fitted_criterion(talks: Sequence[Talk]) -> Criterion:
    """Each pair weighs as much as the share of its recording that a wrong decision would cost."""
    evidence, is_same, weights = [], [], []
    for cells, reference in talks:
        names, middles = sorted({turn.speaker for turn in reference.turns}), (cells.starts + cells.ends) / 2
        spoken = torch.zeros(len(cells), len(names))
        for start, end, name in reference.turns:
            spoken[(middles > start) & (middles < end), names.index(name)] = 1
        for count in range(max(2, len(names)), min(len(cells), len(names) + SPARE_VOICES)):
            labels = label_cells(cells, count, count, Settings())
            speakers, seconds = sum_by(spoken, labels, count).argmax(1), sum_by(cells.seconds, labels, count)
            first, second = torch.triu_indices(count, count, 1)
            evidence.append(merge_evidence(cells, labels)[first, second, 1:])
            is_same.append(speakers[first] == speakers[second])
            weights.append(seconds[first].minimum(seconds[second]) / seconds.sum())
    terms, shares = torch.cat(evidence).double(), torch.cat(weights)
    scales = terms.std(0).clamp_min(1e-9)
    model = LogisticRegression(C=30, max_iter=1000).fit(terms / scales, torch.cat(is_same), shares / shares.mean())
    return Criterion(*np.round([*model.intercept_, *(model.coef_[0] / scales.numpy())], 1).tolist())


def without_common_part(talks: Sequence[Talk]) -> list[Talk]:
    """As from a network whose vectors have a mean of zero, so that the criterion does not lean on one's mean."""
    means = [torch.cat(view).mean(0) for view in zip(*(cells.embeddings for cells, _ in talks), strict=True)]
    return [
        (dataclasses.replace(cells, embeddings=list(map(torch.sub, cells.embeddings, means))), reference)
        for cells, reference in talks
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--also", nargs="+", default=[], metavar="MODEL", help="to fit on together with the first")
    parser.add_argument("--vary", nargs="*", default=GRID, metavar="SETTING=VALUES")
    arguments = parser.parse_args()

    systems, sets = list(map(IVectorSystem.load, [arguments.model, *arguments.also])), []
    for system, data in itertools.product(systems, arguments.data):
        talks = read_conversations(data, ReadingOptions(), None, None)[0].values()
        sets.append([(speech_cells(system, speech_channels(t.clip)), t.reference) for t in talks if t.reference])

    @functools.cache
    def mean_der(settings: Settings) -> float:
        ders = []
        for talks in sets:
            given = (turns_of(cells, label_cells(cells, 1, len(cells), settings), [(0, 1e6)]) for cells, _ in talks)
            errors = map(diarization_errors, (reference for _, reference in talks), given)
            ders.append(DiarizationErrors.total(errors).rates()["der"])
        print(f"DER % {' '.join(f'{100 * der:5.1f}' for der in ders)}, mean {100 * np.mean(ders):.2f}: {settings}")
        return float(np.mean(ders))

    every = [talk for talks in sets for talk in talks]
    kind = "for_networks" if networks_of(systems[0]) else "for_ivectors"
    fitted = fitted_criterion(every + without_common_part(every) if kind == "for_networks" else every)
    best, grid = Settings(), {kind: [fitted._replace(offset=fitted.offset + change) for change in OFFSETS]}
    for name, _, values in (varied.partition("=") for varied in arguments.vary):
        grid[name] = list(map(type(getattr(best, name)), values.split(",")))
    for name, values in grid.items():
        tried = min((best._replace(**{name: value}) for value in values), key=mean_der)
        best = tried if mean_der(tried) < mean_der(best) - LEAST_GAIN else best
    print(best)


if __name__ == "__main__":
    main()
