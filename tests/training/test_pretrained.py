"""Embeddings that others made: a back end that stays near the cosine, and that cosine beside the results."""

import numpy as np
import pytest
import torch
from helpers import close, metrics_of, run_with, speaker_vectors, train_with
from torch.nn.functional import normalize

from ivector_torch import InputError, IVectorSystem
from ivector_torch.backend import BackendOptions, fit_backend
from ivector_torch.backend.fit import is_near_cosine
from ivector_torch.evaluation import eer


def like_a_network(speakers, shifted=False):
    """Voices fill 12 of 40 dimensions, off centre. The rest are nearly silent, until a new channel wakes them."""
    voices, labels = speaker_vectors(speakers, 8, 12, spread=1.3)
    rest = (0.3 if shifted else 0.01) * torch.randn(len(labels), 28).double()
    rest[:, 0] *= 25  # the channel's strongest effect
    return torch.cat([voices + 1 + 3 * shifted * (-1) ** torch.arange(12), rest], 1).float(), labels


def error_of(scores, labels):
    first, second = torch.triu_indices(len(labels), len(labels), 1)
    return eer(scores[first, second], labels[first] == labels[second])


def cosines(vectors):
    return normalize(vectors) @ normalize(vectors).T


def test_no_reliance_scores_as_the_centred_cosine(device):
    vectors, labels = like_a_network(40)
    plda = fit_backend(vectors.to(device), labels, BackendOptions(reliance=0))
    tested = like_a_network(5)[0].double().to(device)
    both = torch.stack([plda(tested, tested).flatten(), cosines(tested - plda.projection.mean).flatten()])
    assert float(both.corrcoef()[0, 1]) == pytest.approx(1, abs=1e-9)
    close(plda.projection.mean, vectors.mean(0), 0.1)


def test_an_offset_that_a_few_voices_show_by_chance_is_mostly_left_in():
    vectors, labels = speaker_vectors(4, 10, 200)
    assert (
        fit_backend(vectors, labels, BackendOptions(reliance=0)).projection.mean.norm() < 0.3 * vectors.mean(0).norm()
    )


def test_a_good_embedder_keeps_its_accuracy_on_a_new_channel_and_auto_adds_to_it():
    source, (new, _), (tested, labels) = like_a_network(60), like_a_network(40, True), like_a_network(30, True)
    system, full = (IVectorSystem.fit(*source, options={"backend.reliance": value}) for value in (None, 1))
    plain = error_of(cosines(tested), labels)
    default, whitened, adapted = (
        error_of(s.compare(tested, tested), labels) for s in (system, full, system.adapt(new))
    )
    assert system.calibrated and is_near_cosine(system.scorer) and not is_near_cosine(full.scorer)
    assert default < 1.1 * plain and whitened > 1.15 * plain and adapted < 0.75 * plain
    (clean, labels), unshifted = like_a_network(30), system.adapt(like_a_network(40)[0])
    assert error_of(unshifted.compare(clean, clean), labels) < 1.1 * error_of(system.compare(clean, clean), labels)


def test_embeddings_that_need_a_back_end_get_one():
    vectors, labels = speaker_vectors(130, 6, 20, spread=1.5)
    vectors[:, :4] = 30 * torch.randn(len(vectors), 4)  # a loud channel
    system, tested = IVectorSystem.fit(vectors[:600], labels[:600]), vectors[600:]
    assert error_of(system.compare(tested, tested), labels[600:]) < 0.3 * error_of(cosines(tested), labels[600:])


def test_too_few_speakers_or_another_form_of_back_end_skip_the_choice(trained):
    vectors, labels = like_a_network(4)
    assert is_near_cosine(IVectorSystem.fit(vectors, labels).scorer)
    assert IVectorSystem.fit(vectors, labels, options={"backend.lda_dim": 2}).scorer.projection.reduction is not None
    with pytest.raises(InputError, match=r"backend.reliance needs backend=plda"):
        IVectorSystem.fit(vectors, labels, options={"backend": "cosine", "backend.reliance": 0.5})
    assert not is_near_cosine(IVectorSystem.load(trained / "model").scorer) and "cosine" not in metrics_of(trained)


def test_the_plain_cosine_stands_beside_every_result(tmp_path, capsys):
    for name in ("train", "adapt", "eval"):
        vectors, labels = like_a_network(12, name != "train")
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "embeddings.npz", ids=[f"u{i}" for i in range(len(labels))], vectors=vectors)
        (tmp_path / name / "utt2spk").write_text("".join(f"u{i} {one}\n" for i, one in enumerate(labels.tolist())))
    *data, tests = (f"data.{name}={tmp_path / name}" for name in ("train", "adapt", "eval"))
    train_with(*data, tests, "+adapt=center", f"out={tmp_path}/run")
    assert "| cosine | unadapted | center |" in " ".join(capsys.readouterr().out.split())
    run_with("score", f"model={tmp_path}/run/model", tests, f"out={tmp_path}/scored")
    assert "| cosine | result |" in " ".join(capsys.readouterr().out.split())
    for out, others, files in (("run", {"unadapted"}, 2), ("scored", set(), 1)):
        metrics = metrics_of(tmp_path / out)
        assert metrics["cosine"]["eer"] == pytest.approx(error_of(cosines(vectors), labels), abs=1e-3)
        assert metrics.keys() & {"unadapted"} == others and len(list((tmp_path / out).glob("scores*"))) == files
        assert "<th>cosine</th>" in (tmp_path / out / "report.html").read_text()
