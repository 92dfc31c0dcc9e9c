"""A run caches only what T needs, in 16 bits, says beforehand if that cannot fit, and resumes in its own precision."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import SMALL, close, metrics_of, run_with, scores_of, train_with
from safetensors.torch import load_file

from ivector_torch import InputError
from ivector_torch.runs import passes, run

ROUNDED = *SMALL, "ubm.components=64", "tv.rank=30", "calibration_folds=0", "device=cpu"  # large enough for that


def cached_statistics(out):
    return [load_file(path)["first"] for path in (out / "cache/statistics").iterdir()]


def weights(out):
    return (out / "model/model.safetensors").read_bytes()


def test_a_run_resumes_in_its_own_precision_on_another_processor(corpus, tmp_path, monkeypatch):
    def train(name, fastest, *keys):
        monkeypatch.setattr(run, "fastest_rounding", lambda device: fastest)
        train_with(*ROUNDED, f"data.train={corpus}/source", f"data.eval={corpus}/eval", *keys, f"out={tmp_path / name}")
        return tmp_path / name

    expected = weights(rounded := train("rounded", "bfloat16"))
    for kind in "checkpoints", "vectors":
        shutil.rmtree(rounded / "cache" / kind)
    assert weights(train("rounded", "float32")) == expected
    exact = train("exact", "bfloat16", "precision=exact")
    assert weights(exact) != expected
    assert [cached_statistics(out)[0].dtype for out in (rounded, exact)] == [torch.bfloat16, torch.float32]

    scores, exact_scores = (torch.tensor(list(scores_of(out).values())) for out in (rounded, exact))
    assert (scores - exact_scores).std() < 0.01 * exact_scores.std()
    run_with("score", f"model={rounded}/model", f"data.eval={corpus}/eval", "precision=exact", f"out={tmp_path}/again")
    close(list(scores_of(tmp_path / "again").values()), scores, 1e-6)


def test_only_a_sample_of_a_large_corpus_is_cached(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("ivector_torch.model.analyzer.BATCH_UTTERANCES", 10)
    monkeypatch.setattr(passes, "_ROUND_ROWS", 30)
    speakers, in_turn = set(), passes.Shards.in_turn

    def noting_speakers(self, is_cached):
        for shard in in_turn(self, is_cached):
            speakers.update(utterance.speaker for utterance in shard.utterances if self.utterance_count == 60)
            yield shard

    monkeypatch.setattr(passes.Shards, "in_turn", noting_speakers)
    data = f"data.train={corpus}/source", f"data.eval={corpus}/eval"
    train_with(*SMALL, *data, "tv.utterances_per_dimension=3", "calibration_folds=0", f"out={tmp_path}")
    assert sum(map(len, cached_statistics(tmp_path))) == 60
    assert len(speakers) > 22  # of 30. The first 60 utterances hold 12
    assert metrics_of(tmp_path)["eer"] < 0.2


@pytest.mark.parametrize("adapts", [False, True])
def test_a_cache_that_cannot_fit_is_refused_before_the_work(adapts, corpus, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    keys = (f"model={trained}/model", "+adapt=map", f"data.adapt={corpus}/adapt") if adapts else SMALL
    with pytest.raises(InputError, match=r"statistics .* need 0.000\d+ GB of disk, and .* cache="):
        train_with(*keys, f"data.train={corpus}/source", f"out={tmp_path}")
    assert not (tmp_path / "cache/shards").exists()


def test_what_is_cached_already_needs_no_room(corpus, tmp_path, monkeypatch):
    train_with(*(keys := (*SMALL, f"data.train={corpus}/source", "calibration_folds=0", f"out={tmp_path}")))
    expected = weights(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    train_with(*keys)
    assert weights(tmp_path) == expected
