"""From cells to speakers: too many agglomerative clusters, which VBx and merges then refine in turn.

VBx alone keeps more speakers the longer a recording is, since any small difference becomes certain. So the number of
speakers comes from the distance between voices, which does not grow with the length.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ivector_torch.backend.clustering import agglomerate
from ivector_torch.core.linalg import fitting, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.spans import spans
from ivector_torch.diarization.cells import Cells
from ivector_torch.diarization.settings import Settings
from ivector_torch.diarization.vbx import resegment


class SpeakerRange(NamedTuple):
    """How many speakers there may be."""

    least: int = 1
    most: float = math.inf


@fitting
def find_speakers(cells: Cells, count: int | None, settings: Settings) -> Tensor:
    """Each cell's speaker [T], from 0. With `count` there are that many, unless there are fewer cells."""
    wanted = SpeakerRange() if count is None else SpeakerRange(count, count)
    block_count = math.ceil(float(cells.seconds.sum()) / settings.block_seconds)
    initial = settings.initial_clusters + math.ceil(wanted.least / block_count)
    if block_count == 1:
        return _refined(cells, _agglomerated(cells, initial, settings), wanted, settings)

    # Agglomerative clustering compares all pairs. Blocks keep its cost in proportion to the recording's length.
    in_blocks = SpeakerRange(min(wanted.least, initial))
    local_labels, owners = [], torch.zeros(0, dtype=torch.long, device=cells.vectors.device)
    voices = _Voices(cells.vectors[:0], cells.seconds[:0])
    for span in spans(len(cells), math.ceil(len(cells) / block_count)):
        labels = _refined(cells[span], _agglomerated(cells[span], initial, settings), in_blocks, settings)
        local_labels.append(labels + len(owners))
        new = _Voices.of(cells[span], labels)
        owners = torch.cat([owners, len(voices.seconds) + torch.arange(len(new.seconds), device=owners.device)])
        voices = _Voices(*map(torch.cat, zip(voices, new, strict=True)))
        while (merged := voices.next_merge(SpeakerRange(wanted.least), settings)) is not None:
            voices, owners = voices.pooled(merged), merged[owners]
    return _refined(cells, owners[torch.cat(local_labels)], wanted, settings)


def _agglomerated(cells: Cells, count: int, settings: Settings) -> Tensor:
    """Neighbouring windows overlap, so about three to a window's length are enough to start from."""
    step = max(1, min(round(settings.window_seconds / settings.cell_seconds / 3), len(cells) // count))
    vectors = cells.vectors[::step]
    labels = agglomerate(vectors @ vectors.T, count=min(count, len(vectors)))
    return send(labels.repeat_interleave(step)[: len(cells)], vectors.device)


def _refined(cells: Cells, labels: Tensor, wanted: SpeakerRange, settings: Settings) -> Tensor:
    while True:
        left, improved = resegment(cells, labels, settings).unique(return_inverse=True)
        if len(left) >= wanted.least:
            labels = improved
        if (merged := _Voices.of(cells, labels).next_merge(wanted, settings)) is None:
            return labels
        labels = merged[labels]


class _Voices(NamedTuple):
    sums: Tensor  # [S, K], of the vectors times their seconds
    seconds: Tensor  # [S]

    @staticmethod
    def of(cells: Cells, labels: Tensor) -> "_Voices":
        weights = torch.nn.functional.one_hot(labels).to(cells.vectors) * cells.seconds[:, None]
        return _Voices(weights.T @ cells.vectors, weights.sum(0))

    def pooled(self, groups: Tensor) -> "_Voices":
        """After one merge."""
        return _Voices(*(sum_by(values, groups, len(groups) - 1) for values in self))

    def next_merge(self, wanted: SpeakerRange, settings: Settings) -> Tensor | None:
        """Each voice's new number [S] after the closest two have merged, or None if no more should merge."""
        if (count := len(self.seconds)) <= wanted.least:
            return None
        means, noise = self.sums / self.seconds[:, None], settings.noise_seconds / self.seconds
        products = means @ means.T
        own = products.diagonal() - noise
        distances = (own[:, None] + own - 2 * products).fill_diagonal_(math.inf)
        if distances.min() > settings.least_distance:
            if count <= wanted.most:
                return None
            # A merge that only the given number forces should cost the least speech, as in Ward's method.
            distances = distances / (noise[:, None] + noise)
        kept, gone = sorted(divmod(int(distances.argmin()), count))
        numbers = torch.arange(count, device=means.device)
        return (numbers - (numbers > gone).long()).where(numbers != gone, kept)
