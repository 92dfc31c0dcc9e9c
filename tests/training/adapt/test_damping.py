"""Adapting T: the damping, and the two halves of `concat` and `combined`."""

import numpy as np
import pytest
import reference
import torch
from helpers import array, close, planted_statistics, random_gmm, train_with

from ivector_torch import InputError, IVectorSystem
from ivector_torch.adaptation import AdaptOptions, adapt_subspace
from ivector_torch.gmm import DiagonalGMM
from ivector_torch.training.recipe import expand_groups, inherited_recipe
from ivector_torch.tv import Subspace, SubspaceOptions

QUICK = {"adapt.iterations": 2, "calibration_folds": 0}


@pytest.fixture
def domains(device):
    """A UBM, the source's T of rank 3, and 50 utterances that follow another T."""
    gmm = random_gmm(6, 4)
    source = Subspace(0.3 * torch.randn(6, 4, 3), gmm.variances, counts=torch.linspace(100, 600, 6))
    new = planted_statistics(gmm, 0.3 * torch.randn(6, 4, 3), 50)[0]
    return gmm.to(device), source.to(device), new.to(device)


def posteriors(statistics, matrix, variances):
    """E[w] and E[w wᵀ] of each utterance."""
    rows = zip(array(statistics.counts), array(statistics.first), strict=True)
    pairs = [reference.latent_posterior(n, f, matrix, variances) for n, f in rows]
    return np.array([w for w, _ in pairs]), np.array([np.linalg.inv(p) + np.outer(w, w) for w, p in pairs])


def test_damped_iterative_is_a_map_step_and_then_a_new_prior_on_the_old_axes(domains):
    gmm, source, new = domains
    options, training = AdaptOptions(method="iterative", iterations=1), SubspaceOptions(damping=200)
    adapted, old, frames = adapt_subspace(source, gmm, new, options, training), array(source.matrix), 200 * 3
    means, moments = posteriors(new, old, array(source.variances))
    cross = np.einsum("ucd,ur->cdr", array(new.first), means) + frames * old
    matrix = cross @ np.linalg.inv(np.einsum("uc,urs->crs", array(new.counts), moments) + frames * np.eye(3))
    _, moments = posteriors(new, matrix, array(adapted.variances))
    prior = (moments.sum(0) + 6 * np.eye(3)) / (50 + 6)
    weighted = matrix / array(adapted.variances)[..., None]
    covariances = np.linalg.inv(
        np.linalg.inv(prior) + np.einsum("uc,cdr,cds->urs", array(new.counts), weighted, matrix)
    )
    close(adapted(new), np.einsum("urs,cds,ucd->ur", covariances, weighted, array(new.first)))
    close(adapted.covariances(new), covariances)


def test_map_and_damped_iterative_differ_only_in_the_sources_weight(domains):
    gmm, source, new = domains
    source = source.replace(counts=torch.full_like(source.counts, 600))
    damped = adapt_subspace(source, gmm, new, AdaptOptions(method="iterative"), SubspaceOptions(damping=100))
    close(adapt_subspace(source, gmm, new, AdaptOptions(method="map", source_weight=0.5))(new), damped(new))


def test_adapting_again_keeps_the_first_axes(domains):
    gmm, source, new = domains
    once = adapt_subspace(source, gmm, new, AdaptOptions(method="iterative"))
    twice = adapt_subspace(once, gmm, new, AdaptOptions(method="iterative"), SubspaceOptions(damping=1e7))
    close(twice(new), once(new), 1e-3)


def test_one_subspace_cannot_hold_separate_halves(domains):
    gmm, source, new = domains
    with pytest.raises(InputError, match="two subspaces"):
        adapt_subspace(source, gmm, new, AdaptOptions(method="concat", posterior="separate"))


@pytest.fixture(scope="module")
def unadapted(trained):
    return IVectorSystem.load(trained / "model")


@pytest.fixture(scope="module")
def concatenated(unadapted, corpus):
    return unadapted.adapt(corpus / "adapt", "concat", corpus / "source", options=QUICK)


def test_each_half_has_its_own_posterior(concatenated, unadapted, corpus, recordings):
    iterated = unadapted.adapt(corpus / "adapt", "iterative", options=QUICK)
    combined = unadapted.adapt(corpus / "adapt", "combined", corpus / "source", options=QUICK)
    old, damped, both, all_new = (s.embed(recordings[:4]) for s in (unadapted, iterated, concatenated, combined))
    assert both.shape[1] == 20 + 60 // 25
    close(both[:, :20], old)
    close(all_new, torch.cat([damped, both[:, 20:]], 1), 0.02)
    assert (damped - old).abs().max() > 0.01


def test_the_halves_share_one_pass_of_statistics_also_after_loading(concatenated, recordings, tmp_path, monkeypatch):
    concatenated.save(tmp_path)
    loaded, passes, statistics = IVectorSystem.load(tmp_path), [], DiagonalGMM.statistics
    monkeypatch.setattr(DiagonalGMM, "statistics", lambda *args, **keys: passes.append(1) or statistics(*args, **keys))
    scores = loaded.compare(vectors := loaded.embed(recordings[:4]), vectors)
    assert len(passes) == 1
    close(scores, concatenated.compare(vectors, vectors))


def test_the_new_halfs_weight_follows_the_audio_and_survives_refitting(concatenated, corpus, recordings):
    refitted = concatenated.refit(corpus / "source")
    vectors = refitted.embed(recordings[:8])
    old, new = (view.scorer(half, half) for view, half in zip(refitted.subsystems, vectors.split(20, 1), strict=True))
    close(refitted.compare(vectors, vectors), (old + 60 / 500 * new) / (1 + 60 / 500))


def test_a_joint_posterior_is_one_view_of_twice_the_rank(unadapted, corpus):
    joint = unadapted.adapt(corpus / "adapt", "concat", corpus / "source", options=QUICK | {"adapt.posterior": "joint"})
    assert [embedder.dimension for embedder in joint.embedders] == [40]


@pytest.mark.parametrize("method", ["iterative", "concat", "combined"])
def test_a_few_utterances_leave_the_scores_nearly_as_they_were(method, unadapted, corpus, recordings):
    few = sorted((corpus / "adapt").glob("*.wav"))[:4]
    first, second = torch.triu_indices(len(recordings), len(recordings), 1)

    def scores(system):
        return system.compare(recordings, recordings)[first, second]

    def change(damping):
        adapted = unadapted.adapt(few, method, corpus / "source", options=QUICK | {"tv.damping": damping})
        return 1 - float(torch.corrcoef(torch.stack([scores(unadapted), scores(adapted)]))[0, 1])

    assert change(100) < min(0.02, change(0) / 3)


def test_iterative_needs_no_source_unless_it_is_undamped(unadapted, trained, corpus, tmp_path):
    keys = f"model={trained}/model", "+adapt=iterative", f"data.adapt={corpus}/adapt"
    train_with(*keys, f"out={tmp_path}/damped")
    adapted = IVectorSystem.load(tmp_path / "damped/model")
    assert not adapted.subspace.matrix.equal(unadapted.subspace.matrix)
    assert adapted.scorer.within.equal(unadapted.scorer.within)
    with pytest.raises(InputError, match=r"data\.train is missing"):
        train_with(*keys, "tv.damping=0", f"out={tmp_path}/undamped")


def test_the_windows_of_an_adapted_model_are_on_the_old_axes_too(unadapted, corpus, recordings):
    adapted = unadapted.adapt(corpus / "adapt", "iterative", options=QUICK)
    _, windows = adapted.windows(recordings[0], window=10, hop=10)
    close(windows[:1], adapted.embed(recordings[0]), 0.01)


@pytest.mark.parametrize("has_the_key", [True, False])
def test_a_model_of_the_papers_recipe_is_adapted_as_published_later_on(has_the_key):
    keys = {
        key: value for key, value in expand_groups({"recipe": "li2014"}).items() if has_the_key or "post" not in key
    }
    recipe = inherited_recipe({"recipe": keys}, expand_groups({"adapt": "combined"}))
    assert (recipe.tv.damping, recipe.adapt.posterior) == (0, "joint")
