import math

import numpy as np
import pytest
import reference
import torch
from pytest import approx

from ivector_torch import InputError
from ivector_torch.evaluation import PRESETS, DetectionCurve, eer, min_dcf, summarize
from ivector_torch.io.lists.trials import all_pairs, read_scored_trials


def curve(targets, nontargets, known=()):
    return DetectionCurve(
        [*targets, *nontargets, *known], [1] * len(targets) + [0] * len(nontargets) + [2] * len(known)
    )


def test_eer_with_ties_in_any_order(device):
    scores, labels = torch.tensor([1.0, 1, 2, 3, 0, 0, 1, 1], device=device), torch.arange(8, device=device) < 4
    for _ in range(10):
        order = torch.randperm(8)
        assert eer(scores[order], labels[order]) == 0.25
    assert eer(torch.ones(8), labels) == 0.5
    assert curve([2, 3], [0, 1]).eer() == 0 and curve([0, 1], [2, 3]).eer() == 1


def test_costs_worked_by_hand():
    # Accepting from 5 misses half with no false alarm; from 2 it misses none with 1 false alarm in 100.
    found = curve([2, 2, 5, 6], [3] + [0] * 99)
    expected = {"sre08": 0.099, "sre10": 0.5, "sre12": 0.5, "sre16": 0.5, "voxceleb": 0.5, "voxsrc": 0.19}
    assert {name: found.min_dcf(name) for name in PRESETS} == approx(expected)
    assert found.min_dcf("sre08", normalized=False) == approx(0.0099)
    # Bayes thresholds: log 19 = 2.9 for voxsrc, log 99 = 4.6 and log 199 = 5.3 for sre16.
    assert found.actual_dcf("voxsrc") == approx(0.5 + 0.19)
    assert found.actual_dcf("sre16") == approx((0.5 + 0.75) / 2)
    assert curve([math.log(19)], [0]).actual_dcf("voxsrc") < 1.01  # a score on the threshold is no error twice


def test_sre12_weighs_known_and_unknown_impostors_alike():
    found = curve([2, 2], [0] * 9000, known=[3] + [0] * 999)
    assert found.min_dcf("sre12") == approx((99 + 999) / 2 * 0.0005)
    assert found.min_dcf("voxceleb") == approx(99 * 0.0001)


def test_cllr_worked_by_hand():
    assert curve([0, 0], [0]).cllr() == approx(1) == curve([7, 7], [7]).min_cllr()
    assert curve([math.log(3)], [-math.log(3)]).cllr() == approx(math.log2(4 / 3))
    assert curve([1], [0]).min_cllr() == 0
    assert curve([1, 3], [0, 2]).min_cllr() == approx(0.5)  # the middle two are pooled at even odds
    assert curve([-1000], [1000]).cllr() == approx(1000 / math.log(2))


@pytest.mark.parametrize("seed", range(8))
def test_random_ties_match_a_sweep_of_every_threshold(seed):
    random = np.random.default_rng(seed)
    targets, nontargets = random.normal(2, 1, 40).round(seed % 3), random.normal(0, 1, 700).round(seed % 3)
    miss, false_alarm = reference.error_rates(targets, nontargets)
    for found in (curve(targets, nontargets), curve(np.exp(targets), np.exp(nontargets))):
        assert found.eer() == approx(np.interp(0, miss - false_alarm, miss))
        assert found.min_dcf("voxsrc") == approx((miss + 19 * false_alarm).min())
        assert found.min_cllr() == approx(curve(targets, nontargets).min_cllr())
        assert found.min_cllr() < found.cllr()


def test_true_ratios_have_nearly_the_minimum_costs():
    random = np.random.default_rng(0)
    found = curve(random.normal(4.5, 3, 50_000), random.normal(-4.5, 3, 50_000))
    assert found.cllr() == approx(found.min_cllr(), abs=0.003)
    assert found.actual_dcf("voxsrc") == approx(found.min_dcf("voxsrc"), abs=0.01)


@pytest.mark.parametrize(
    ("scores", "labels", "message"),
    [
        ([1, 2], [1, 1], "0 non-targets"),
        ([1, 2], [0, 0], "0 targets"),
        ([1, math.nan], [1, 0], "score 2 is NaN"),
        ([1], [1, 0], "equally long"),
    ],
)
def test_meaningless_input_is_an_error(scores, labels, message):
    with pytest.raises(InputError, match=message):
        min_dcf(scores, labels)


def test_intervals_reflect_the_spread_over_new_speakers():
    def experiment(seed):
        random, speakers = np.random.default_rng(seed), np.arange(30).repeat(8)
        trials = all_pairs([str(i) for i in range(240)], [str(s) for s in speakers], None)
        ease = random.normal(2, 1, 30)[speakers[trials.enroll.codes]]
        return summarize(random.normal(size=len(trials)) + ease * trials.labels, trials)

    results = [experiment(seed) for seed in range(25)]
    rates, intervals = np.array([r["eer"] for r in results]), np.array([r["confidence"]["eer"] for r in results])
    assert all(result["confidence"]["speakers"] == 30 for result in results)
    assert ((intervals[:, 0] < rates.mean()) & (rates.mean() < intervals[:, 1])).mean() >= 0.8
    assert np.diff(intervals).mean() == approx(2 * 1.96 * rates.std(), rel=0.4)


def summary_of(rows, tmp_path, header=""):
    (tmp_path / "scores").write_text(header + "".join(f"{row}\n" for row in rows))
    trials, scores = read_scored_trials(tmp_path / "scores")
    return summarize(scores, trials)


def test_sre16_gives_each_partition_the_same_weight(tmp_path):
    # One of the two female targets is missed, and none of the eight male ones: a rate of 1/4, and 1/10 if pooled.
    # Of four partitions with non-targets, one has a false alarm among 100, which costs less than avoiding it would.
    rows = ["9 target f y", "-9 target f y", *["9 target m y"] * 8, "10 nontarget f n", *["0 nontarget f n"] * 99]
    rows += ["0 nontarget f y", "0 nontarget m y", "0 nontarget m n"]
    rows = [f"m{i % 10} t{i} {row}" for i, row in enumerate(rows)]
    found = summary_of(rows, tmp_path, "modelid segment llr targettype gender match\n")
    assert found["min_dcf"]["sre16"] == found["actual_dcf"]["sre16"] == approx(1 / 4 + (99 + 199) / 2 / 400)
    assert found["actual_dcf"]["voxceleb"] == approx(1 / 10 + 99 / 103)
    assert found["conditions"]["gender=f"]["actual_dcf"]["sre16"] == approx(1 / 2 + (99 + 199) / 2 / 200)


def test_the_interval_of_sre16_is_equalised_too(tmp_path):
    # Each speaker has nine easy targets and a hard one, so every resample misses a half, or a tenth if pooled.
    kinds = [*["9 target easy"] * 9, "-9 target hard", "0 nontarget easy", "0 nontarget hard"]
    rows = [
        f"m{speaker} {f't{speaker}-{i}' if i < 10 else f't{(speaker + i - 9) % 20}-0'} {kind}"
        for speaker in range(20)
        for i, kind in enumerate(kinds)
    ]
    costs = summary_of(rows, tmp_path)["confidence"]["min_dcf"]
    assert costs["sre16"] == approx([0.5, 0.5]) and costs["voxceleb"] == approx([0.1, 0.1])


def test_spoofs_change_no_metric_but_their_own(tmp_path):
    rows = [f"m{i % 5} t{i} bonafide {'non' * (i > 9)}target {i % 4 + 2 * (i <= 9)}" for i in range(30)]
    spoofs = [f"m{i} s{i} A0{i % 2} spoof {9 * (i % 2)}" for i in range(4)]
    found = summary_of(rows + spoofs, tmp_path)
    attacks = {"A00": {"trials": 2, "eer": 0}, "A01": {"trials": 2, "eer": 1}}
    assert found.pop("spoofs") == {"trials": 4, "eer": 0.5, "conditions": attacks}
    assert found == summary_of(rows, tmp_path)
