import numpy as np
import pytest
import torch
from helpers import close, metrics_of, run_with, scores_of

from ivector_torch import InputError, IVectorSystem
from ivector_torch.backend import Cosine, Projection, fit_calibration
from ivector_torch.backend.calibration import folds, sessions_of
from ivector_torch.model.scoring import marked_calibrated, recalibrated
from ivector_torch.model.views import WeightedSum


def true_ratios(is_target):
    return 2 * torch.randn(len(is_target)) + 4 * is_target - 2


@pytest.mark.parametrize("prior", [0.05, 0.5])
def test_an_affine_distortion_is_undone(prior, device):
    is_target = torch.rand(200_000) < 0.2
    ratios = true_ratios(is_target).to(device)
    close(fit_calibration(3 * ratios + 5, is_target, prior)(3 * ratios[:, None] + 5), ratios, 0.02)


def test_independent_evidence_adds_and_useless_scores_get_no_weight():
    is_target = torch.rand(100_000) < 0.3
    columns = [true_ratios(is_target), 10 * true_ratios(is_target), torch.randn(100_000), torch.ones(100_000)]
    close(fit_calibration(torch.stack(columns, 1), is_target).weights, [1, 0.1, 0, 0], 0.05)


def test_a_few_separated_trials_give_modest_ratios():
    scores = torch.tensor([[-50.0], [-40], [-45], [60], [70]])
    ratios = fit_calibration(scores, scores[:, 0] > 0)(scores)
    assert (ratios.sign() == scores[:, 0].sign()).all() and ratios.abs().max() < 3
    with pytest.raises(InputError, match="0 targets"):
        fit_calibration(scores, torch.zeros(5))


def test_folds_hold_whole_speakers_out_and_pair_different_sessions():
    ids = [f"{speaker}-{session}-{n}" for speaker in range(12) for session in range(2) for n in range(3)]
    speakers, sessions, tested = torch.arange(12).repeat_interleave(6), sessions_of(ids), []
    assert sessions_of(["a/v/1.wav", "a/v/2.wav", "a/w/1.wav", "b_1_1", "b_1_2"]).tolist() == [0, 0, 1, 2, 2]
    for fold in folds(speakers, sessions, 0):
        first, second = fold.tested[fold.enroll], fold.tested[fold.test]
        assert not torch.isin(speakers[fold.tested], speakers[fold.training]).any()
        assert (
            torch.equal(fold.is_target, speakers[first] == speakers[second])
            and (sessions[first] != sessions[second]).all()
        )
        tested += fold.tested.tolist()
    assert sorted(tested) == list(range(72)) and not list(folds(speakers[:30], sessions[:30], 0))


def test_a_trained_model_is_calibrated_for_new_speakers(trained, recordings):
    metrics, system = metrics_of(trained), IVectorSystem.load(trained / "model")
    assert system.calibrated and metrics["cllr"] < metrics["min_cllr"] + 0.2  # 60 targets flatter minCllr
    odds = np.exp(system.verify(*recordings[:2]))
    assert system.decide(*recordings[:2], prior=1.1 / (1.1 + odds)) is True
    assert system.decide(*recordings[:2], prior=0.9 / (0.9 + odds)) is False


def test_labelled_trials_recalibrate_a_model(trained, corpus, recordings, tmp_path):
    system = IVectorSystem.load(trained / "model")
    skewed = marked_calibrated(recalibrated(system, 3, 9), False)
    skewed.save(tmp_path / "skewed")
    with pytest.raises(InputError, match="not calibrated"):
        skewed.decide(*recordings[:2])
    data = f"data.eval={corpus}/eval"
    run_with("calibrate", f"model={tmp_path}/skewed", data, f"out={tmp_path}")
    run_with("score", f"model={tmp_path}/model", data, f"out={tmp_path}")
    metrics = metrics_of(tmp_path)
    assert metrics["eer"] == pytest.approx(metrics_of(trained)["eer"], abs=0.005)
    assert metrics["cllr"] < metrics["min_cllr"] + 0.1 and IVectorSystem.load(tmp_path / "model").calibrated


def test_score_files_are_fused_and_applied_to_other_trials(tmp_path):
    is_target = torch.rand(20_000) < 0.3
    (tmp_path / "key").write_text(
        "".join(f"m{i} t {'non' * (not t)}target\n" for i, t in enumerate(is_target.tolist()))
    )
    for name, scale in (("a", 1), ("b", 10)):
        (tmp_path / name).write_text(
            "".join(f"m{i} t {s}\n" for i, s in enumerate((scale * true_ratios(is_target)).tolist()))
        )
        (tmp_path / f"{name}.new").write_text("x y 2\nz y 0\n" if name == "a" else "z y -10\nx y 10\n")
    keys = (
        f"scores=[{tmp_path}/a,{tmp_path}/b]",
        f"data.trials={tmp_path}/key",
        f"out={tmp_path}/out",
        "metrics.resamples=0",
    )
    run_with("fuse", *keys)
    assert metrics_of(tmp_path / "out")["eer"] == pytest.approx(0.079, abs=0.01)  # Φ(−√2); each alone has Φ(−1)
    run_with("fuse", *keys, "overwrite=true", f"apply=[{tmp_path}/a.new,{tmp_path}/b.new]")
    assert scores_of(tmp_path / "out") == pytest.approx({("x", "y"): 3, ("z", "y"): -1}, abs=0.2)


def test_a_penalty_shrinks_the_weights_and_not_the_offset():
    is_target = torch.rand(5000) < 0.5
    scores = true_ratios(is_target) + 7
    free, held = (fit_calibration(scores, is_target, 0.5, penalty) for penalty in (0, 0.5))
    assert 0 < held.weights < 0.5 * free.weights and abs(held(scores[:, None]).mean()) < 0.1


def test_calibrating_weighs_systems_that_stand_side_by_side(trained, corpus):
    good = IVectorSystem.load(trained / "model")
    view = good.subsystems[0]
    blind = view.replace(
        scorer=Cosine(Projection(torch.zeros(size := view.embedder.dimension), torch.eye(size)[:, :2])), norm=None
    )
    combiner = WeightedSum.of([0.01, 1], parts=[good.combiner, WeightedSum.of([1.0])])
    both = good.replace(subsystems=[*good.subsystems, blind], combiner=combiner).calibrate(corpus / "eval")
    weights = both.combiner.parts[0].weights
    assert both.calibrated and weights[0] > 0.3
