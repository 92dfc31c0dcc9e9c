"""The ceiling's mathematics, on vectors that are a voice and noise."""

import copy
import math

import pytest
import torch

from ivector_torch.backend.calibration import FusionTrials, TrialKind
from ivector_torch.backend.ceiling import VoiceSpace, fit_ceiling

SPEAKERS = torch.arange(60).repeat_interleave(6)
IS_SAME, SURE = SPEAKERS[:, None] == SPEAKERS, math.log(10)


def views(seed, sizes=(40, 8)):
    """Voices differ more in some directions than in others."""
    generator = torch.Generator().manual_seed(seed)
    voices, noise = (torch.randn(count, sum(sizes), generator=generator) for count in (60, len(SPEAKERS)))
    spreads = torch.cat([torch.linspace(2, 0, size) for size in sizes])
    return list((voices[SPEAKERS] * spreads + noise).split(sizes, 1))


@pytest.fixture(scope="module")
def ceiling():
    space, pairs = VoiceSpace.of(views(0), SPEAKERS), tuple(torch.triu_indices(*IS_SAME.shape, 1))
    trials = FusionTrials(*pairs, IS_SAME[pairs], torch.full_like(pairs[0], TrialKind.SHARED_CHANNEL))
    points = space.prepare(views(2), torch.ones(len(SPEAKERS)))
    return fit_ceiling(space, trials, space.measure(points, points, pairs))


def guarded(ceiling, ratio, items, seconds=4.0, pairs=None):
    seconds = torch.full((len(items[0]),), seconds, device=items[0].device)
    ratios = torch.full(pairs[0].shape if pairs else (len(seconds),) * 2, ratio, device=seconds.device)
    return ceiling(ratios, side := ceiling.space.prepare(items, seconds), side, pairs)


def test_it_follows_its_formula(ceiling, device):
    items, space = [vectors[:20] for vectors in views(1)], ceiling.space
    parts = zip(space.projections, items, strict=True)
    points = torch.cat([(vectors.double() - part.mean) @ part.matrix.double() for part, vectors in parts], 1)

    def mean_square(rows, weights):
        return (rows.square() / 2 * weights).sum(2) / weights.sum()

    voice, differences = space.voice_shares.double(), points[:, None] - points
    proportion = mean_square(differences, voice).clamp_min(1e-3) / mean_square(differences, 1 - voice).clamp_min(0.45)
    shared = mean_square(points[:, None] + points, 1 - voice).clamp_min(0.45)
    limit = ceiling.line[0] * proportion.log() + ceiling.line[1] - 1.5 * shared.log() - math.log(30 / 6)
    limit = limit.clamp_min(-2.5)
    excess = (5 - limit).relu()
    moved, items = copy.deepcopy(ceiling).to(device), [rows.to(device) for rows in items]
    matrix, pairs = guarded(moved, 5.0, items, 30.0), tuple(torch.tensor([[3, 19], [7, 18]], device=device))
    expected = limit.clamp_max(5) + 4 * excess / (4 + excess)
    torch.testing.assert_close(matrix.cpu().double(), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(guarded(moved, 5.0, items, 30.0, pairs), matrix[pairs])


def test_one_high_ratio_stays_sure_twice_as_often_for_true_speakers_as_for_strangers(ceiling):
    is_sure = guarded(ceiling, 3.5, views(1)) > SURE
    assert is_sure[~IS_SAME].float().mean() < 0.4 < 0.8 < is_sure[IS_SAME].float().mean()


@pytest.mark.parametrize("scale", [0.7, 1.0])
def test_under_a_shared_shift_no_ratio_however_large_makes_it_sure_of_a_tenth_of_strangers(ceiling, scale):
    shifted = [scale * vectors + 3 for vectors in views(1)]
    assert (guarded(ceiling, 1e6, shifted)[~IS_SAME] > SURE).float().mean() < 0.1
    assert (guarded(ceiling, 9.0, shifted) <= guarded(ceiling, 9.0, [scale * vectors for vectors in views(1)])).all()


def test_it_keeps_the_order_of_ratios_raises_none_and_leaves_low_ones(ceiling):
    ratios = torch.tensor([-8.0, -0.1, 0.5, 3, 9, 40])
    limited = torch.stack([guarded(ceiling, float(ratio), views(1)) for ratio in ratios], 2)
    assert (limited.diff() > 0).all() and (limited <= ratios + 1e-6).all() and (limited[..., 0] == ratios[0]).all()


def test_bare_vectors_are_guarded_more_than_short_recordings_and_less_than_long_ones(ceiling):
    short, bare, long = (guarded(ceiling, 9.0, views(1), seconds)[~IS_SAME] for seconds in (4.0, math.nan, 60.0))
    assert (short >= bare).all() and (bare >= long).all() and short.mean() > bare.mean() > long.mean()
