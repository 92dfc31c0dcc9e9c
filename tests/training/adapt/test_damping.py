"""The published adaptations of T are damped, unless tv.damping is 0."""

import numpy as np
import pytest
import reference
import torch
from helpers import array, close, planted_statistics, random_gmm, speaker_vectors

from ivector_torch import IVectorSystem
from ivector_torch.adaptation import AdaptOptions, adapt_subspace
from ivector_torch.adaptation.subspace import strongest_directions
from ivector_torch.backend import BackendOptions, fit_backend
from ivector_torch.frontend import Frontend, FrontendOptions
from ivector_torch.model.embedders import IVectorExtractor, Role
from ivector_torch.training.backends import directions_to_read
from ivector_torch.training.recipe import expand_groups, inherited_recipe, recipe_of
from ivector_torch.tv import Subspace, SubspaceOptions


@pytest.fixture
def domains(device):
    """A UBM, the source's T of rank 3, and 50 utterances that follow another T."""
    gmm = random_gmm(6, 4)
    source = Subspace(0.3 * torch.randn(6, 4, 3), gmm.variances, counts=torch.linspace(100, 600, 6))
    new = planted_statistics(gmm, 0.3 * torch.randn(6, 4, 3), 50)[0]
    return gmm.to(device), source.to(device), new.to(device)


def posteriors(statistics, matrix, variances):
    """E[w] and E[w wᵀ] of each utterance."""
    pairs = zip(array(statistics.counts), array(statistics.first), strict=True)
    found = [reference.latent_posterior(n, f, matrix, variances) for n, f in pairs]
    return np.array([w for w, _ in found]), np.array([np.linalg.inv(p) + np.outer(w, w) for w, p in found])


def test_damped_iterative_is_a_map_step_and_then_a_cautious_minimum_divergence(domains):
    gmm, source, new = domains
    adapted = adapt_subspace(
        source, gmm, new, AdaptOptions(method="iterative", iterations=1), SubspaceOptions(damping=50)
    )
    old, frames = array(source.matrix), 50 * 3
    means, moments = posteriors(new, old, array(source.variances))
    cross = np.einsum("ucd,ur->cdr", array(new.first), means) + frames * old
    matrix = cross @ np.linalg.inv(np.einsum("uc,urs->crs", array(new.counts), moments) + frames * np.eye(3))
    _, moments = posteriors(new, matrix, array(adapted.variances))
    close(adapted.matrix, matrix @ np.linalg.cholesky((moments.sum(0) + 3 * np.eye(3)) / (50 + 3)))


def test_damped_concat_counts_its_new_half_by_the_share_of_frames(domains):
    gmm, source, new = domains
    published, damped = (
        adapt_subspace(source, gmm, new, AdaptOptions(method="concat"), SubspaceOptions(damping=d)) for d in (0, 200)
    )
    share = float(new.counts.sum() / (new.counts.sum() + 200 * 3 * 6))
    close(damped.matrix[..., 3:], share / 2 * published.matrix[..., 3:])
    close(damped.variances, source.variances + share * (published.variances - source.variances))


def test_the_strongest_directions_of_two_equal_halves_are_their_sum(domains):
    _, source, _ = domains
    directions = strongest_directions(source.replace(matrix=source.matrix.repeat(1, 1, 2)), 3)
    close(directions @ directions.T, np.tile(np.eye(3), (2, 2)) / 2)


@pytest.mark.parametrize("kind", ["plda", "factor_plda", "cosine", "svm", None])
def test_a_back_end_reads_only_the_given_directions(kind):
    (vectors, labels), directions = speaker_vectors(30, 4, 8), torch.linalg.qr(torch.randn(8, 3).double()).Q
    arguments = labels if kind else None, BackendOptions(kind=kind or "plda")
    narrow, tested = fit_backend(vectors @ directions, *arguments), torch.randn(5, 8).double()
    found = fit_backend(vectors, *arguments, directions=directions)
    close(found(tested, tested), narrow(tested @ directions, tested @ directions))


@pytest.mark.parametrize("method", ["iterative", "concat", "combined"])
def test_a_few_utterances_leave_the_scores_nearly_as_they_were(method, trained, corpus, recordings):
    system, few = IVectorSystem.load(trained / "model"), sorted((corpus / "adapt").glob("*.wav"))[:4]
    first, second = torch.triu_indices(len(recordings), len(recordings), 1)

    def scores(one):
        return one.compare(recordings, recordings)[first, second]

    def change(damping):
        options = {"tv.damping": damping, "calibration_folds": 0}
        adapted = system.adapt(few, method, corpus / "source", options=options)
        assert any("is damped" in note for note in adapted.info["notes"]) == bool(damping)
        return 1 - float(torch.corrcoef(torch.stack([scores(system), scores(adapted)]))[0, 1])

    assert change(100) < min(0.02, change(0) / 3)


def test_a_model_of_the_papers_recipe_is_adapted_as_published_later_on():
    info = {"recipe": expand_groups({"recipe": "li2014"})}
    assert inherited_recipe(info, expand_groups({"adapt": "combined"})).tv.damping == 0


@pytest.mark.parametrize(("rank", "read"), [(10, None), (7, None), (20, 10), (14, 7), (12, 10)])
def test_each_view_is_read_along_as_many_directions_as_it_had(rank, read):
    gmm, frontend = random_gmm(6, 4), Frontend(FrontendOptions(sample_rate=8000))
    extractor = IVectorExtractor(
        frontend, gmm, Subspace(torch.randn(6, 4, rank), gmm.variances), Role(is_small=rank in (7, 14))
    )
    found = directions_to_read(extractor, recipe_of({"tv.rank": 10, "augmentation": 3}))  # small views have rank 7
    assert (None if found is None else found.shape[1]) == read
