"""The ceiling's mathematics, on vectors that are a voice and noise."""

import math

import pytest
import torch

from ivector_torch.backend.calibration import RecordingLabels, held_out_trials
from ivector_torch.backend.ceiling import fit_ceiling

SPEAKERS = torch.arange(60).repeat_interleave(6)


def views(seed, sizes=(12, 2)):
    generator = torch.Generator().manual_seed(seed)
    voices, noise = (torch.randn(count, sum(sizes), generator=generator) for count in (60, len(SPEAKERS)))
    return list((voices[SPEAKERS] + 0.7 * noise).split(sizes, 1))


@pytest.fixture(scope="module")
def ceiling():
    items, each = views(0), torch.arange(len(SPEAKERS))
    labels = RecordingLabels(SPEAKERS, each, each, 0 * each, each >= 0, torch.full((len(each),), 4.0))
    return fit_ceiling(items, labels, list(held_out_trials(labels, torch.cat(items, 1), 0)))


def guarded(ceiling, ratio, items, seconds=4.0, pairs=None):
    seconds = torch.full((len(items[0]),), seconds, device=items[0].device)
    ratios = torch.full(pairs[0].shape if pairs else (len(seconds),) * 2, ratio, device=seconds.device)
    return ceiling(ratios, ceiling.enroll(items, seconds), items, seconds, pairs)


def test_it_follows_its_formula(ceiling, device):
    items = [vectors[:20] for vectors in views(1)]
    squares = [
        ((vectors[:, None] - vectors).double() @ distance.projection.matrix).square().sum(2).clamp_min(1e-3)
        for distance, vectors in zip(ceiling.distances, items, strict=True)
    ]
    supported = ceiling.line[0] * (12 * squares[0].log() + 2 * squares[1].log()) / 14 + ceiling.line[1]
    limit = (supported - 1.5 * math.log(30 / 12) - 1).clamp_min(0)
    excess = 0.3 * (4 - limit).relu()
    moved, items = ceiling.replace(distances=list(ceiling.distances)).to(device), [rows.to(device) for rows in items]
    matrix, pairs = guarded(moved, 4.0, items, 30.0), tuple(torch.tensor([[3, 19], [7, 18]], device=device))
    torch.testing.assert_close(matrix.cpu().double(), limit.clamp_max(4) + excess / (1 + excess), atol=1e-4, rtol=0)
    torch.testing.assert_close(guarded(moved, 4.0, items, 30.0, pairs), matrix[pairs])
    ceiling.to("cpu")


def test_no_ratio_however_large_makes_strangers_sure_and_true_speakers_can_be(ceiling):
    is_sure, is_same = guarded(ceiling, 1e6, views(1)) > math.log(10), SPEAKERS[:, None] == SPEAKERS
    assert is_sure[~is_same].float().mean() < 0.05 and is_sure[is_same].float().mean() > 0.4


def test_a_shift_that_both_sides_share_does_not_move_it(ceiling):
    shifted = [vectors + 30 for vectors in views(1)]
    torch.testing.assert_close(guarded(ceiling, 9.0, shifted), guarded(ceiling, 9.0, views(1)), atol=1e-3, rtol=0)


def test_it_keeps_the_order_of_ratios_raises_none_and_leaves_negative_ones(ceiling):
    ratios = torch.tensor([-8.0, -0.1, 0.5, 3, 9, 40])
    limited = torch.stack([guarded(ceiling, float(ratio), views(1)) for ratio in ratios], 2)
    assert (limited.diff() > 0).all() and (limited <= ratios).all() and (limited[..., :2] == ratios[:2]).all()


def test_bare_vectors_are_guarded_as_short_recordings_are_and_long_ones_more(ceiling):
    bare, short, long = (guarded(ceiling, 9.0, views(1), seconds) for seconds in (math.nan, 4.0, 60.0))
    assert bare.equal(short) and (long <= short).all() and long.mean() < short.mean()
