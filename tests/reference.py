"""The equations, written as plain float64 loops. Nothing here shares code with the package."""

import numpy as np
from scipy import fft, special, stats


def mfcc(samples, rate, bands, cepstra, preemphasis=0.97):
    samples = samples / np.abs(samples).max()
    emphasised = samples - preemphasis * np.concatenate([[0], samples[:-1]])
    length, hop = rate // 40, rate // 100
    size = 2 ** int(np.ceil(np.log2(length)))

    def mel(hertz):
        return 1127 * np.log(1 + hertz / 700)

    corners = np.linspace(mel(20), mel(0.475 * rate), bands + 2)
    filters = [np.interp(mel(np.fft.rfftfreq(size, 1 / rate)), corners[b : b + 3], [0, 1, 0]) for b in range(bands)]
    rows = []
    for start in range(0, len(samples) - length + 1, hop):
        power = np.abs(np.fft.rfft(emphasised[start : start + length] * np.hamming(length), size)) ** 2
        rows.append(fft.dct(np.log(np.dot(filters, power) + 1e-7), norm="ortho")[:cepstra])
    return np.array(rows)


def with_deltas(frames, window):
    slope = np.arange(-window, window + 1) / (2 * sum(k * k for k in range(window + 1)))
    parts = [frames]
    for taps in (slope, np.convolve(slope, slope)):
        lags = np.arange(len(taps)) - len(taps) // 2
        parts.append(np.array([taps @ frames[np.clip(t + lags, 0, len(frames) - 1)] for t in range(len(frames))]))
    return np.hstack(parts)


def window_at(t, frames, window):
    start = max(0, min(t - window // 2, len(frames) - window))
    return start, frames[start : start + window]


def sliding_mean(frames, window):
    return np.array([frame - window_at(t, frames, window)[1].mean(0) for t, frame in enumerate(frames)])


def warp(frames, window):
    rows = []
    for t in range(len(frames)):
        start, around = window_at(t, frames, window)
        rows.append(stats.norm.ppf((stats.rankdata(around, axis=0)[t - start] - 0.5) / len(around)))
    return np.array(rows)


def mva(frames):
    x = np.pad((frames - frames.mean(0)) / frames.std(0), ((2, 2), (0, 0)))
    y = np.zeros_like(x)
    for t in range(2, len(x) - 2):
        y[t] = (y[t - 2] + y[t - 1] + x[t] + x[t + 1] + x[t + 2]) / 5
    return y[2:-2]


def log_joint(frames, weights, means, variances):
    return np.log(weights) + stats.norm.logpdf(frames[:, None], means, np.sqrt(variances)).sum(2)


def statistics(frames, weights, means, variances):
    posteriors = special.softmax(log_joint(frames, weights, means, variances), 1)
    weighted = posteriors[..., None] * (frames[:, None] - means)
    return posteriors.sum(0), weighted.sum(0), (weighted * (frames[:, None] - means)).sum(0)


def latent_posterior(counts, first, matrix, variances):
    """E[w] and L of one utterance."""
    precision, linear = np.eye(matrix.shape[2]), 0
    for n, f, t, v in zip(counts, first, matrix, variances, strict=True):
        precision = precision + n * t.T @ np.diag(1 / v) @ t
        linear = linear + t.T @ (f / v)
    return np.linalg.solve(precision, linear), precision


def subspace_em(counts, first, second, matrix, variances, minimum_divergence):
    """The new T and Σ, and the objective of the old ones."""
    posteriors = [latent_posterior(n, f, matrix, variances) for n, f in zip(counts, first, strict=True)]
    means = np.array([w for w, _ in posteriors])
    moments = np.array([np.linalg.inv(precision) + np.outer(w, w) for w, precision in posteriors])
    total = counts.sum(0)[:, None]
    objective = sum(w @ precision @ w - np.linalg.slogdet(precision)[1] for w, precision in posteriors) / 2
    objective -= (total * np.log(variances) + second / variances).sum() / 2
    new_matrix, new_variances = np.empty_like(matrix), np.empty_like(variances)
    for c in range(len(matrix)):
        cross = first[:, c].T @ means
        new_matrix[c] = cross @ np.linalg.inv(np.tensordot(counts[:, c], moments, 1))
        new_variances[c] = (second[c] - np.diag(cross @ new_matrix[c].T)) / total[c]
    if minimum_divergence:
        new_matrix = new_matrix @ np.linalg.cholesky(moments.mean(0))
    return new_matrix, new_variances, objective


def same_speaker_log_density(vectors, mean, between, within):
    n = len(vectors)
    covariance = np.kron(np.ones((n, n)), between) + np.kron(np.eye(n), within)
    return stats.multivariate_normal.logpdf(vectors.ravel(), np.tile(mean, n), covariance)


def plda_ratio(enrolled, test, *model):
    joint = same_speaker_log_density(np.vstack([enrolled, test]), *model)
    return joint - same_speaker_log_density(enrolled, *model) - same_speaker_log_density(test[None], *model)


def two_covariance_em(groups, between, within):
    """One step, for groups of centred vectors."""
    new_between, new_within = 0, 0
    for group in groups:
        covariance = np.linalg.inv(np.linalg.inv(between) + len(group) * np.linalg.inv(within))
        voice = covariance @ np.linalg.solve(within, group.sum(0))
        new_between = new_between + covariance + np.outer(voice, voice)
        new_within = new_within + len(group) * covariance + (group - voice).T @ (group - voice)
    return new_between / len(groups), new_within / sum(map(len, groups))


def factor_em(groups, voices, channels, residual):
    """One EM step on centred vectors, with one big posterior over [y, x_1 … x_n] per speaker."""
    p, q = voices.shape[1], channels.shape[1]
    cross = moments = squares = 0
    for vectors in groups:
        n = len(vectors)
        loadings = np.hstack([np.tile(voices, (n, 1)), np.kron(np.eye(n), channels)])
        weighted = loadings.T / np.tile(residual, n)
        covariance = np.linalg.inv(np.eye(p + n * q) + weighted @ loadings)
        mean = covariance @ weighted @ vectors.ravel()
        for j, vector in enumerate(vectors):
            own = np.r_[:p, p + j * q : p + (j + 1) * q]
            cross = cross + np.outer(vector, mean[own])
            moments = moments + (covariance + np.outer(mean, mean))[np.ix_(own, own)]
            squares = squares + vector**2
    new = cross @ np.linalg.inv(moments)
    return new[:, :p], new[:, p:], (squares - np.diag(new @ cross.T)) / sum(map(len, groups))


def error_rates(targets, nontargets):
    thresholds = [*np.unique(np.r_[targets, nontargets]), np.inf]
    return np.array([[(targets < t).mean(), (nontargets >= t).mean()] for t in thresholds]).T
