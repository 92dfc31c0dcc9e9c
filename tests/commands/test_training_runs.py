"""The training job, composed by Hydra as on the command line but run in this process."""

import os
import shutil

import filelock
import numpy as np
import pytest
import soundfile
import torch
from helpers import SMALL, close, compose, metrics_of, run_with, scores_of, train_with

from ivector_torch import InputError, IVectorSystem


@pytest.fixture
def run(corpus, tmp_path):
    """Trains on the small corpus; later keys override the earlier ones."""

    def train(*keys, out="run", sizes=SMALL):
        train_with(*sizes, f"data.train={corpus}/source", f"data.eval={corpus}/eval", f"out={tmp_path / out}", *keys)
        return tmp_path / out

    return train


def same_scores(first, second, tolerance=1e-3):
    first, second = scores_of(first), scores_of(second)
    assert list(first) == list(second)
    close(list(first.values()), list(second.values()), tolerance)


@pytest.mark.parametrize(
    "keys",
    [
        "backend=cosine norm=zt",
        "backend=factor_plda norm=as norm.top=30",
        "backend=svm norm=s",
        "system=gmm_ubm norm=zt norm.cohort=40",
        "system=gsv_svm norm=t system.nap_rank=5",
        "system=jfa norm=z system.channel_rank=5",
        "+recipe=li2014",
        "+recipe=fang2012",
        "ubm.shortlist=6",
    ],
)
def test_every_system_trains_and_its_stored_model_scores_alike(keys, run, corpus, tmp_path, device):
    out = run(*keys.split(), f"device={device}")
    assert metrics_of(out)["eer"] < 0.33
    run_with("score", f"model={out}/model", f"data.eval={corpus}/eval", f"out={tmp_path}/again")
    same_scores(out, tmp_path / "again")
    (enroll, test), expected = next(iter(scores_of(out).items()))
    system, paths = IVectorSystem.load(out / "model", device), [corpus / "eval" / name for name in (enroll, test)]
    assert system.verify(*paths) == pytest.approx(expected, abs=0.02)
    assert system.embed(paths).isfinite().all()


@pytest.mark.parametrize(("method", "size"), [("iterative", 20), ("concat", 22), ("combined", 22)])
def test_adapting_a_stored_model_equals_adapting_while_training(method, size, run, trained, corpus, capsys):
    keys = f"+adapt={method}", f"data.adapt={corpus}/adapt"
    direct = run(*keys)
    capsys.readouterr()
    later = run(*keys, f"model={trained}/model", out="later", sizes=())
    printed = capsys.readouterr().out
    assert "UBM" not in printed and f"unadapted | {method}" in " ".join(printed.split())
    same_scores(direct, later)
    assert metrics_of(later)["unadapted"]["eer"] == pytest.approx(metrics_of(trained)["eer"], abs=0.005)
    adapted, source = IVectorSystem.load(later / "model"), IVectorSystem.load(trained / "model")
    assert sum(view.dimension for view in adapted.embedders) == size
    assert torch.equal(adapted.ubm.means, source.ubm.means)


def test_a_stored_model_keeps_its_recipe_unless_told_otherwise(run, corpus):
    stored = f"model={run('backend=cosine', 'norm=zt')}/model"
    recipe = IVectorSystem.load(run(stored, "norm=s", out="b", sizes=()) / "model").info["recipe"]
    assert (recipe["backend"]["kind"], recipe["norm"]["method"], recipe["tv"]["rank"]) == ("cosine", "s", 20)
    with pytest.raises(InputError, match=r"tv.rank=30: .* was trained with 20"):
        run(stored, "tv.rank=30", out="c", sizes=())


def test_adapting_on_the_test_data_never_reads_its_labels(run, corpus, tmp_path):
    shutil.copytree(corpus / "eval", tmp_path / "new")
    (tmp_path / "new/utt2spk").write_bytes(b"\xff")
    same_scores(
        run("+adapt=iterative", f"data.adapt={tmp_path}/new"),
        run("+adapt=iterative", f"data.adapt={corpus}/eval", out="b"),
    )


def test_the_default_fuses_views_of_two_sizes(trained_default, recordings):
    system = IVectorSystem.load(trained_default / "model")
    assert [one.dimension for one in system.embedders] == [13, 15, 15, 13, 13, 13]
    assert system.embed(recordings[:2]).shape == (2, 82)


def test_recipes_are_the_papers_and_keys_override_them():
    li, fang = (compose("train", f"+recipe={name}") for name in ("li2014", "fang2012"))
    assert (li.ubm.components, li.tv.rank, li.tv.iterations, li.backend.lda_dim, li.norm.method) == (
        1024,
        400,
        6,
        200,
        "zt",
    )
    assert (li.frontend.dimension, li.frontend.drop_quietest, li.frontend.normalize) == (39, 0.25, ("mean", "warp"))
    assert (fang.frontend.dimension, fang.frontend.normalize, fang.backend.scoring) == (39, ("mva", "heq"), "cosine")
    changed = compose("train", "+recipe=li2014", "tv.rank=7", "norm=s", "backend=plda")
    assert (changed.tv.rank, changed.norm.method, changed.backend.kind, changed.backend.lda_dim) == (
        7,
        "s",
        "plda",
        None,
    )


def test_a_gender_dependent_system_scores_each_trial_with_its_enrolments_half(run, corpus, tmp_path):
    for part in ("source", "eval"):
        speakers = sorted(p.name for p in shutil.copytree(corpus / part, tmp_path / part).iterdir())
        (tmp_path / part / "spk2gender").write_text("".join(f"{s} {'fm'[i % 2]}\n" for i, s in enumerate(speakers)))
    for speaker in sorted((corpus / "source").iterdir())[1::2]:
        shutil.copytree(speaker, tmp_path / "men" / speaker.name)
    keys = "gender_dependent=true", f"data.train={tmp_path}/source", f"data.eval={tmp_path}/eval", "norm=zt"
    both, men = scores_of(run(*keys)), scores_of(run(f"data.train={tmp_path}/men", "norm=zt", out="men-run"))
    agrees = {trial: abs(both[trial] - men[trial]) < 1e-3 for trial in both}
    assert all(same for (enroll, _), same in agrees.items() if int(enroll[4:7]) % 2)
    assert np.mean([same for (enroll, _), same in agrees.items() if int(enroll[4:7]) % 2 == 0]) < 0.05
    adapted = IVectorSystem.load(run(*keys, "+adapt=iterative", f"data.adapt={corpus}/adapt", out="b") / "model")
    assert adapted.gender_dependent and len(adapted.subsystems) == 2
    assert np.isfinite(adapted.verify(*sorted((corpus / "adapt").iterdir())[:2]))


def test_unlabelled_training_scores_by_cosine_and_says_so(run, corpus, capsys):
    assert max(map(abs, scores_of(run(f"data.train={corpus}/adapt")).values())) <= 1
    assert "not calibrated" in capsys.readouterr().out


def test_training_lists_bad_audio_and_scoring_stops_at_it(run, corpus, trained, tmp_path):
    source = shutil.copytree(corpus / "source", tmp_path / "source")
    soundfile.write(source / "source003/silent.wav", np.zeros(24000), 8000)
    (source / "source004/broken.wav").write_text("not audio")
    out = run(f"data.train={source}")
    skipped = (out / "skipped.txt").read_text()
    assert "silent.wav: silent" in skipped and "broken.wav: cannot be decoded" in skipped
    close(metrics_of(out)["eer"], metrics_of(trained)["eer"], 0.5)

    (source / "source004/broken.wav").unlink()
    keys = f"model={out}/model", f"data.eval={source}", f"out={tmp_path}/bad"
    for name in ("score", "extract"):
        with pytest.raises(InputError, match=r"silent.wav: silent"):
            run_with(name, *keys)
    assert not (tmp_path / "bad").exists()
    run_with("extract", *keys, "skip_unusable=true")
    assert len(np.load(tmp_path / "bad/ivectors.npz")["ids"]) == 150


def test_enrolment_lists_keyless_trials_and_unknown_ids(trained, corpus, recordings, tmp_path):
    ids = [str(path.relative_to(corpus / "eval")) for path in recordings]
    data = shutil.copytree(corpus / "eval", tmp_path / "data")
    (data / "enroll").write_text(f"alice {ids[0]} {ids[1]} {ids[2]}\n")
    (data / "trials").write_text(f"alice {ids[3]}\n{ids[0]} {ids[5]}\n")
    keys = f"model={trained}/model", f"data.eval={data}", f"out={tmp_path}", "overwrite=true"
    (tmp_path / "metrics.json").write_text("of an earlier run")
    run_with("score", *keys)
    expected = (
        IVectorSystem.load(trained / "model").verify(recordings[:3], recordings[3]),
        scores_of(trained)[ids[0], ids[5]],
    )
    close(list(scores_of(tmp_path).values()), expected)
    assert not (tmp_path / "metrics.json").exists()
    (data / "trials").write_text(f"alice {ids[3]}\n\nalice nobody\n{ids[0]} nobody\n")
    with pytest.raises(InputError, match=r"trials, line 3: the id 'nobody' is not in .* in 2 of 3 trials"):
        run_with("score", *keys)


def test_adding_a_trial_changes_no_other_score(trained, corpus, tmp_path):
    pairs = list(scores_of(trained))
    for count in (3, 4):
        (tmp_path / "trials").write_text("".join(f"{a} {b}\n" for a, b in [*pairs[:3], pairs[-1]][:count]))
        keys = f"model={trained}/model", f"data.eval={corpus}/eval", f"data.trials={tmp_path}/trials"
        run_with("score", *keys, f"out={tmp_path}/{count}")
    close(list(scores_of(tmp_path / "4").values())[:3], list(scores_of(tmp_path / "3").values()), 1e-5)


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("method", ["iterative", "concat", "[map,coral,whiten,kaldi,coral_plus,cluster]", "auto"])
def test_a_handful_of_adaptation_utterances_gives_a_usable_model(method, count, run, trained, corpus, tmp_path):
    paths = sorted((corpus / "eval").glob("*/*.wav"))[:count]
    (tmp_path / "few.csv").write_text("".join(f"{line}\n" for line in ["path", *paths]))
    metrics = metrics_of(run(f"model={trained}/model", f"+adapt={method}", f"data.adapt={tmp_path}/few.csv"))
    assert metrics["eer"] == metrics["unadapted"]["eer"] if method == "auto" else metrics["eer"] < 0.5


@pytest.mark.parametrize(
    "keys", ["backend=plda", "+recipe=fang2012", "+recipe=li2014", "system=jfa", "system=gsv_svm", "system=gmm_ubm"]
)
@pytest.mark.parametrize("copies", [False, True])
def test_a_tiny_or_repetitive_corpus_gives_finite_scores(keys, copies, run, recordings, tmp_path):
    """Three speakers, one of them with a single utterance. With `copies`, nobody varies at all."""
    rows = [f"u{i},{recordings[i // 4 * 4 if copies else i]},s{i // 4}" for i in (0, 1, 4, 5, 8)]
    (tmp_path / "tiny.csv").write_text("\n".join(["id,path,speaker", *rows]))
    out = run(keys, f"data.train={tmp_path}/tiny.csv", sizes=("ubm.components=8", "tv.rank=30"))
    assert np.isfinite(list(scores_of(out).values())).all() and not IVectorSystem.load(out / "model").calibrated


def test_one_utterance_per_speaker_is_refused_before_training(run, recordings, tmp_path):
    (tmp_path / "list.csv").write_text("path,speaker\n" + "".join(f"{path},{path.stem}\n" for path in recordings))
    with pytest.raises(InputError, match=r"list.csv: every one of the 40 speakers has one utterance"):
        run(f"data.train={tmp_path}/list.csv")


def test_the_cache_is_reused_only_while_inputs_and_options_match(run, corpus, tmp_path, capsys):
    source = shutil.copytree(corpus / "source", tmp_path / "source")

    def cached(*keys, out):
        capsys.readouterr()
        run(f"data.train={source}", f"cache={tmp_path}/cache", *keys, out=out)
        return [line.split()[1].rstrip(",") for line in capsys.readouterr().out.splitlines() if " cached " in line]

    assert cached(out="a") == [] and cached(out="a") == ["UBM", "subspace"]
    statistics = sorted((tmp_path / "cache/statistics").iterdir())
    assert cached("tv.rank=10", out="b") == ["UBM"] and sorted((tmp_path / "cache/statistics").iterdir()) == statistics
    assert cached("frontend.hangover=3", out="c") == []
    os.utime(next(source.glob("*/*.wav")), (1, 1))
    assert cached(out="d") == []
    assert scores_of(tmp_path / "a") == scores_of(tmp_path / "d")  # the same seed, data and threads repeat exactly


def test_a_model_is_never_replaced_silently(run, tmp_path):
    before = (run() / "model/model.safetensors").read_bytes()
    with pytest.raises(InputError, match="overwrite=true"):
        run("seed=1")
    with filelock.FileLock(tmp_path / "run/.lock"), pytest.raises(InputError, match="another run"):
        run()
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == before
    (after,) = run("seed=1", "overwrite=true").glob("model/*.safetensors")
    assert after.read_bytes() != before and IVectorSystem.load(after.parent).info["recipe"]["seed"] == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("+adapt=iterative", "data.adapt is missing"),
        ("data.adapt=x", r"add \+adapt="),
        ("data.train=null", "data.train is missing"),
        ("data.train=nowhere", "nowhere: no such data directory"),
        ("+adapt.typo=1", "adapt.typo: there is no such key"),
        ("tv.rank=0", "tv.rank=0: .*greater than or equal to 1"),
        ("tv.rank=5000", "tv.rank=5000 exceeds"),
        ("ubm.components=9000", "ubm.components=9000 needs at least 90,000 frames"),
        ("ubm.components=2048 tv.rank=9000", r"tv.rank=9000 need about \d+.\d GB"),
        ("device=gpu", "device=gpu"),
        ("device=cuda:99", "device=cuda:99"),
        ("gender_dependent=true", "spk2gender"),
        ("system=jfa +adapt=concat data.adapt=${data.eval}", "system=jfa has none"),
        ("system=gmm_ubm ubm.shortlist=4", "ubm.shortlist is for statistics"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(keys, message, run, corpus, tmp_path):
    with pytest.raises(InputError, match=message):
        run(*keys.replace("${data.eval}", f"{corpus}/eval").split())
    assert not (tmp_path / "run").exists()
