import math

import pytest
import torch

from ivector_torch.backend.calibration import FusionTrials, RecordingLabels, TrialKind, held_out_trials
from ivector_torch.backend.fusion import fit_fusion, fit_traits

SPEAKERS, UTTERANCES, COPIES, CHANNELS = 30, 5, 4, 13
ROUTES = torch.tensor([[1.0, 1, 0], [0, 0, 1]])


def corpus(speakers=SPEAKERS, channels=CHANNELS):
    """Recordings whose i-vectors are a voice, a channel and noise. Every fourth channel is narrow-band."""
    generator = torch.Generator().manual_seed(0)
    utterances = torch.arange(speakers * UTTERANCES).repeat_interleave(COPIES)
    channel = torch.randint(channels, utterances.shape, generator=generator) * (torch.arange(len(utterances)) % 4 > 0)
    speaker, is_narrow = utterances // UTTERANCES, (channel > 0) & (channel % 4 == 0)
    voices, effects, noise = (torch.randn(n, 40, generator=generator) for n in (speakers, channels, len(speaker)))
    vectors = voices[speaker] + 2 * effects[channel] + noise
    vectors[:, 0] += 30 * is_narrow
    seconds = 0.6 + 5 * torch.rand(len(speaker), generator=generator)
    conditions = torch.stack([seconds, torch.where(is_narrow, 4000.0, 8000.0)], 1)
    return RecordingLabels(speaker, utterances, utterances, channel, channel % 2 == 0, seconds), vectors, conditions


def raw_scores(recordings, trials, seed):
    """Three noisy scores, which a shared channel raises by as much as a shared speaker does."""
    channels = recordings.channels
    shared = (channels[trials.enroll] == channels[trials.test]) & (channels[trials.test] > 0)
    noise = torch.randn(len(shared), 3, generator=torch.Generator().manual_seed(seed))
    return 3.0 * (trials.is_target.float() + shared)[:, None] + 1.5 * noise


def all_trials(recordings, vectors):
    return FusionTrials.joined(list(held_out_trials(recordings, vectors, 0)))


@pytest.fixture(scope="module")
def fitted():
    recordings, vectors, conditions = corpus()
    trials = all_trials(recordings, vectors)
    with torch.inference_mode():
        fusion = fit_fusion(vectors, conditions, recordings, trials, raw_scores(recordings, trials, 0), ROUTES)
    return fusion, fusion.traits(vectors, conditions), trials


def test_trials_hold_speakers_out_and_never_pair_an_utterance_with_its_copy():
    recordings, vectors, _ = corpus()
    folds = list(held_out_trials(recordings, vectors, 0))
    assert len(folds) == 4
    for training, trials in folds:
        sides = torch.stack([trials.enroll, trials.test])
        assert not torch.isin(recordings.speakers[sides], recordings.speakers[training]).any()
        assert (recordings.utterances[sides].diff(dim=0) != 0).all()
        assert torch.equal(recordings.speakers[sides].diff(dim=0)[0] == 0, trials.is_target)


def test_too_few_speakers_give_no_trials():
    recordings, vectors, _ = corpus(speakers=5)
    assert list(held_out_trials(recordings, vectors, 0)) == []


def test_impostors_who_share_a_channel_are_not_accepted(fitted):
    fusion, traits, trials = fitted
    ratios = fusion(raw_scores(corpus()[0], trials, 1), traits, traits, (trials.enroll, trials.test))
    for kind in (TrialKind.CLEAN, TrialKind.SHARED_CHANNEL, TrialKind.DIFFERENT_CHANNELS):
        accepted = [
            (ratios[(trials.kinds == kind) & (trials.is_target == answer)] > 0).float().mean() for answer in (0, 1)
        ]
        assert accepted[0] < 0.35 and accepted[1] > 0.65


def test_the_same_scores_count_less_from_short_recordings():
    recordings, vectors, conditions = corpus()
    trials = all_trials(recordings, vectors)
    shortest = recordings.seconds[trials.enroll].minimum(recordings.seconds[trials.test])
    scores = (2.0 * trials.is_target - 1)[:, None] + torch.randn(len(shortest), 3) * 4 / shortest[:, None]
    fusion = fit_fusion(vectors, conditions, recordings, trials, scores, ROUTES)
    sides = (fusion.traits(vectors[:1], torch.tensor([[seconds, 8000.0]])) for seconds in (1, 5))
    short, long = (fusion(torch.tensor([[[1.0] * 3], [[-1.0] * 3]]), own.repeat(2, 1), own)[:, 0] for own in sides)
    assert 0 < 2 * (short[0] - short[1]) < long[0] - long[1]


def test_a_matrix_is_symmetric_and_agrees_with_its_pairs(fitted):
    fusion, traits, _ = fitted
    scores = torch.randn(100, 100, 3, generator=torch.Generator().manual_seed(0))
    scores = scores + scores.transpose(0, 1)
    matrix, pairs = fusion(scores, traits[:100], traits[:100]), (torch.tensor([3, 99]), torch.tensor([7, 0]))
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(fusion(scores[pairs], traits, traits, pairs), matrix[pairs])


def test_a_trial_with_a_narrow_side_ignores_the_wide_band_scores(fitted):
    fusion, traits, _ = fitted
    wide, narrow = traits[traits[:, 2] == 0][:1], traits[traits[:, 2] == 1][:1]
    low, high = torch.tensor([[[0.0, 0, 1]]]), torch.tensor([[[9.0, 9, 1]]])
    assert fusion(low, wide, narrow) == fusion(high, wide, narrow)
    assert fusion(low, wide, wide) < fusion(high, wide, wide)


def of_format_2(fusion):
    traits = fusion.traits.replace(limits=torch.cat([fusion.traits.limits, torch.tensor([8.0])]))
    return fusion.replace(traits=traits, robust=torch.tensor([0.0, 1, 1]))


def test_in_a_stored_fusion_one_inflated_score_cannot_make_a_trial_certain(fitted):
    fusion, traits = of_format_2(fitted[0]), fitted[1]
    high, higher = (fusion(torch.tensor([[[score, 0.0, 0]]]), traits[:1], traits[:1]) for score in (10, 1000))
    assert high == higher


def test_in_a_stored_fusion_a_channel_far_from_all_known_ones_gives_no_evidence(fitted):
    fusion = of_format_2(fitted[0])
    _, vectors, conditions = corpus()
    far = torch.linalg.pinv(fusion.traits.basis).T @ torch.linalg.svd(fusion.traits.narrowness[None, :-1]).Vh[-1]
    strange = fusion.traits(vectors[:1] + 100 * far, conditions[:1])
    assert -0.6 < fusion(torch.full((1, 1, 3), 50.0), strange, strange) < 0


def test_bare_vectors_get_their_band_from_their_coordinates(fitted):
    fusion, traits, _ = fitted
    bare = fusion.traits(corpus()[1])
    assert bare.isfinite().all() and torch.equal(bare[:, 2], traits[:, 2])


def test_audio_of_one_band_is_not_routed():
    recordings, vectors, conditions = corpus()
    conditions[:, 1] = 4000
    assert not fit_traits(vectors, conditions, recordings.channels)(vectors, conditions)[:, 2].any()


def test_it_fits_without_augmentation():
    recordings, vectors, conditions = corpus(speakers=8, channels=1)
    trials = all_trials(recordings, vectors)
    scores = raw_scores(recordings, trials, 0)
    fusion = fit_fusion(vectors, conditions, recordings, trials, scores, ROUTES)
    traits = fusion.traits(vectors, torch.full((len(vectors), 2), math.nan))
    ratios = fusion(scores, traits, traits, (trials.enroll, trials.test))
    assert ratios[trials.is_target].mean() > 0.5 and ratios[~trials.is_target].mean() < -1
    assert fusion.trust == 8 / 20
