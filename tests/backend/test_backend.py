import numpy as np
import pytest
import reference
import scipy
import torch
from helpers import array, close, never_falls, speaker_vectors
from sklearn.svm import SVC

from ivector_torch import InputError
from ivector_torch.backend import PLDA, BackendOptions, NormOptions, Projection, fit_backend, fit_norm
from ivector_torch.backend.plda import fit_factors, fit_two_covariance, log_likelihood
from ivector_torch.backend.scorer import Scatter, balanced_order
from ivector_torch.evaluation import eer

KINDS = {
    "plda": BackendOptions(),
    "factor_plda": BackendOptions(kind="factor_plda"),
    "factor cosine": BackendOptions(kind="factor_plda", scoring="cosine", length="radial", shrinkage=0),
    "cosine": BackendOptions(kind="cosine", lda_dim=200, whiten=False, length="none", shrinkage=0),
    "svm": BackendOptions(kind="svm", lda_dim=200, whiten=False, length="none"),
}
every_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


def uneven(device, dimension=6):
    """Speakers with one to five utterances, and correlated dimensions."""
    vectors, labels = speaker_vectors(60, 5, dimension)
    keep = torch.arange(300) % 5 <= labels % 5
    return (vectors[keep] @ torch.randn(dimension, dimension, dtype=torch.float64) + 3).to(device), labels[keep]


def identity_projection(size):
    return Projection(torch.zeros(size).double(), torch.eye(size).double())


def pair_eer(scorer, vectors, labels):
    first, second = torch.triu_indices(len(labels), len(labels), 1)
    return eer(scorer(vectors, vectors).cpu()[first, second], labels[first] == labels[second])


@pytest.mark.parametrize("kind", ["plda", "factor_plda"])
@pytest.mark.parametrize("count", [1, 3])
def test_the_ratio_is_the_brute_force_joint_gaussians(kind, count, device):
    vectors, labels = uneven(device)
    plda = fit_backend(vectors, labels, BackendOptions(kind=kind))
    models = plda.enroll(vectors[: 2 * count], torch.arange(2).repeat(count))
    found = plda.matrix(models, plda.probe(vectors[10:14]))
    projected, model = array(plda.projection(vectors)), [array(part) for part in (plda.mean, plda.between, plda.within)]
    expected = [
        [reference.plda_ratio(projected[m : 2 * count : 2], t, *model) for t in projected[10:14]] for m in (0, 1)
    ]
    close(found, expected, 1e-7)


def test_the_likelihood_is_the_brute_force_one_and_never_falls(device):
    vectors, labels = uneven(device)
    scatter, two, factors = Scatter.of(vectors, labels), [], []
    model = fit_two_covariance(scatter, 15, 0, two.append)
    fit_factors(scatter, 3, 2, 15, 0, factors.append)
    never_falls(two, 1e-9)
    never_falls(factors, 1e-9)
    groups = [array(vectors)[labels == s] for s in labels.unique()]
    expected = sum(reference.same_speaker_log_density(group, *map(array, model)) for group in groups) / len(labels)
    close(log_likelihood(scatter, *model), expected, 1e-9)


def test_two_covariance_training_recovers_the_covariances(device):
    vectors, labels = speaker_vectors(8000, 3, 3, spread=0.7)
    _, between, within = fit_two_covariance(Scatter.of(vectors.to(device), labels), 30, 0)
    close(between, 0.49 * np.eye(3), 0.08)
    close(within, np.eye(3), 0.04)


def test_a_two_covariance_step_matches_the_reference_for_common_and_rare_sizes(device):
    labels = torch.repeat_interleave(torch.tensor([1] * 30 + [3] * 50 + [2, 2, 5, 9]))
    vectors = (torch.randn(84, 4)[labels] + torch.randn(len(labels), 4) + 2).double().to(device)
    (mean, *start), (_, *found) = (fit_two_covariance(Scatter.of(vectors, labels), steps, 0) for steps in (0, 1))
    groups = [array(vectors - mean)[labels == speaker] for speaker in labels.unique()]
    close(torch.stack(found), np.stack(reference.two_covariance_em(groups, *map(array, start))), 1e-7)


def test_the_block_em_step_equals_the_full_joint_one(device):
    vectors, labels = uneven(device)
    start, found = (fit_factors(Scatter.of(vectors, labels), 3, 2, iterations, 0) for iterations in (0, 1))
    groups = [array(vectors - start.mean)[labels == s] for s in labels.unique()]
    voices, channels, residual = reference.factor_em(groups, *map(array, start[1:]))
    close(found.voices @ found.voices.T, voices @ voices.T, 1e-5)  # V is known only up to a rotation
    close(found.channels, channels, 1e-5)
    close(found.residual, residual, 1e-5)


def test_cosine_scoring_compares_the_posterior_speaker_factors(device):
    vectors, labels = uneven(device)
    factors = fit_factors(Scatter.of(vectors, labels), 3, 2, 5, 0)
    plda = PLDA(identity_projection(6), *factors.covariances(), scoring="cosine").to(device)
    voices, centred = array(factors.voices), array(vectors - factors.mean)
    weighted = voices.T @ np.linalg.inv(array(factors.covariances()[2]))

    def direction(rows):
        y = np.linalg.solve(np.eye(3) + len(rows) * weighted @ voices, weighted @ rows.sum(0))
        return y / np.linalg.norm(y)

    found = plda.matrix(plda.enroll(vectors[:3], torch.zeros(3, dtype=torch.long)), plda.probe(vectors[5:9]))
    close(found[0], [direction(centred[:3]) @ direction(centred[t : t + 1]) for t in range(5, 9)], 1e-7)


def test_lda_wccn_cosine_matches_the_equations(device):
    vectors, labels = uneven(device)
    scorer = fit_backend(vectors, labels, BackendOptions(kind="cosine", lda_dim=4, length="none", shrinkage=0))
    centred = array(vectors - vectors.mean(0))
    groups = [centred[labels == s] for s in labels.unique()]
    between = sum(np.outer(g.mean(0), g.mean(0)) for g in groups)
    within = sum((g - g.mean(0)).T @ (g - g.mean(0)) / len(g) for g in groups)
    lda = scipy.linalg.eigh(between, within)[1][:, -4:]
    mapped = centred @ lda @ np.linalg.cholesky(np.linalg.inv(lda.T @ within @ lda / len(groups)))
    mapped /= np.linalg.norm(mapped, axis=1, keepdims=True)
    close(scorer(vectors, vectors), mapped @ mapped.T, 1e-3)


def test_radial_gaussianisation_gives_chi_lengths(device):
    vectors, labels = speaker_vectors(500, 4, 10)
    heavy = (vectors * torch.randn(2000, 1).exp()).to(device)
    lengths = fit_backend(heavy, labels, BackendOptions(length="radial")).projection(heavy).norm(dim=1)
    assert scipy.stats.kstest(array(lengths), scipy.stats.chi(10).cdf).statistic < 0.01


def test_svm_scores_are_those_of_one_machine_per_model(device):
    vectors, labels = uneven(device)
    svm = fit_backend(vectors[20:], labels[20:], BackendOptions(kind="svm", background=50))
    groups = torch.tensor([1, 0, 1, 2])
    found = svm.matrix(svm.enroll(vectors[:4], groups), svm.probe(vectors[4:20]))
    unit = array(torch.nn.functional.normalize(svm.projection(vectors)))
    for model in range(3):
        data = np.vstack([array(svm.background), unit[:4][groups == model]])
        close(
            found[model], SVC(kernel="linear").fit(data, np.arange(len(data)) >= 50).decision_function(unit[4:20]), 5e-3
        )


@pytest.mark.parametrize("method", ["z", "t", "zt", "s", "as"])
@pytest.mark.parametrize("kind", ["plda", "svm"])
def test_score_normalisation_matches_the_definitions(method, kind, device):
    vectors, labels = uneven(device)
    scorer = fit_backend(vectors, labels, KINDS[kind])
    norm = fit_norm(scorer, vectors, labels, NormOptions(method=method, cohort=80, top=10))
    enroll, test, chosen = vectors[:3] + 0.5, vectors[3:8] - 0.5, balanced_order(labels, 0)[:80]
    models, probes, cohort = scorer.enroll(enroll), scorer.probe(test), vectors[chosen]
    moments = norm.enroll_moments(scorer, models)[:, None], norm.test_moments(scorer, probes)
    found = norm(scorer.matrix(models, probes), *moments)

    def standard(score, others):
        others = np.sort(others)[-10:] if method == "as" else others
        return (score - others.mean()) / others.std()

    raw, of_enroll, of_test, among = (
        array(scorer(a, b)) for a, b in [(enroll, test), (enroll, cohort), (cohort, test), (cohort, cohort)]
    )
    strangers = [among[k][labels[chosen] != labels[chosen[k]]] for k in range(80)]
    for (e, t), score in np.ndenumerate(raw):
        by_z, by_t = standard(score, of_enroll[e]), standard(score, of_test[:, t])
        by_zt = standard(by_z, np.array([standard(of_test[k, t], strangers[k]) for k in range(80)]))
        close(found[e, t], {"z": by_z, "t": by_t, "zt": by_zt}.get(method, (by_z + by_t) / 2), 1e-6)


@pytest.mark.parametrize(("size", "trials"), [(40, 900), (300, 50), (3000, 200_000)])  # one matrix, rows, blocks
def test_pairs_are_entries_of_the_matrix(size, trials, device):
    scorer = fit_backend(*uneven(device))
    vectors, (enroll, test) = torch.randn(size, 6, device=device), torch.randint(size, (2, trials), device=device)
    matrix = scorer(vectors, vectors)
    close(scorer.pairs(scorer.enroll(vectors), scorer.probe(vectors), enroll, test), matrix[enroll, test], 1e-10)
    close(matrix, matrix.T, 1e-10)


@every_kind
def test_few_speakers_in_many_dimensions_still_beat_chance(options, device):
    vectors, labels = speaker_vectors(40, 3, 100)
    scorer = fit_backend(vectors[:30].to(device), labels[:30], options)
    assert pair_eer(scorer, vectors[30:].to(device), labels[30:]) < 0.4
    assert not options.lda_dim or scorer.projection.reduction.shape[1] == 9


@every_kind
def test_constant_duplicated_and_badly_scaled_columns_do_no_harm(options, device):
    vectors, labels = speaker_vectors(80, 5, 10)
    vectors = vectors * torch.logspace(-6, 3, 10)
    vectors = torch.cat([vectors, vectors[:, :1], torch.full((400, 1), 0.3), torch.zeros(400, 1)], 1).to(device)
    objectives = []
    scorer = fit_backend(vectors[:300], labels[:300], options, observe=objectives.append)
    assert pair_eer(scorer, vectors[300:], labels[300:]) < 0.3
    if "plda" in options.kind:
        never_falls(objectives)


def test_labels_that_teach_nothing_are_refused():
    with pytest.raises(InputError, match="every one of the 9 speakers has one utterance"):
        fit_backend(torch.randn(9, 3), list("abcdefghi"))
    with pytest.raises(InputError, match="at least two speakers"):
        fit_backend(torch.randn(9, 3), ["a"] * 9)


def test_without_labels_the_score_is_the_centred_cosine(device):
    vectors = torch.randn(20, 4, device=device) + 5
    unit = torch.nn.functional.normalize(vectors - vectors.mean(0))
    close(fit_backend(vectors, None)(vectors, vectors), unit @ unit.T)
