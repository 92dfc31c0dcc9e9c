import importlib
import json
from pathlib import Path

import hydra
import numpy as np
import torch
from omegaconf import OmegaConf

from ivector_torch.commands import cli
from ivector_torch.gmm import DiagonalGMM, Statistics
from ivector_torch.model.views import within_one_domain

ROOT = Path(__file__).parents[1]
SMALL = ("ubm.components=16", "tv.rank=20", "metrics.resamples=50", "augmentation=0", "speech_detector=energy")


def command_module(name):
    return importlib.import_module(f"ivector_torch.commands.{name}")


def compose(name, *keys):
    """A command's options, as Hydra composes them."""
    schema = command_module(name).Config
    cli.register_defaults(name, schema)
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        return cli.validate(schema, OmegaConf.to_container(hydra.compose(name, list(keys))))


def run_with(name, *keys):
    """Run a command in this process."""
    command_module(name).run(compose(name, *keys))


def train_with(*keys):
    command_module("train").run(compose("train", *keys), {key.partition("=")[0].lstrip("+") for key in keys})


def unguarded(system):
    """Without its ceiling, and without its fusion's discount for a shared shift."""
    return system.replace(ceiling=None, combiner=within_one_domain(system.combiner))


def metrics_of(out):
    return json.loads((Path(out) / "metrics.json").read_text())


def scores_of(out):
    rows = [line.split() for line in (Path(out) / "scores.txt").read_text().splitlines()]
    return {(enroll, test): float(score) for enroll, test, score in rows}


def sphere_fields(samples):
    coding = "sample_n_bytes -i 2\nsample_byte_format -s2 01\n"
    return f"channel_count -i 1\nsample_rate -i 8000\n{coding}sample_count -i {samples}\n"


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def close(actual, expected, tolerance=1e-4):
    """Equal to `tolerance`, relative to the largest expected value."""
    actual, expected = (array(v) if isinstance(v, torch.Tensor) else np.asarray(v) for v in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def has_right_gradients(function, tensor, **options):
    """CUDA adds in no fixed order, so two backward passes need agree only to rounding."""
    return torch.autograd.gradcheck(function, tensor, nondet_tol=1e-8, **options)


def never_falls(values, slack=1e-6):
    assert len(values) > 2 and np.diff(values).min() > -slack and values[-1] > values[0], values


def random_gmm(components, dimension):
    weights = torch.rand(components) + 0.2
    return DiagonalGMM(
        weights / weights.sum(), torch.randn(components, dimension), torch.rand(components, dimension) + 0.5
    )


def planted_statistics(gmm, matrix, utterances, frames=8.0):
    """Statistics of frames drawn from M = m + T w, and the w of each utterance."""
    latent = torch.randn(utterances, matrix.shape[2])
    counts = torch.poisson(torch.full((utterances, len(matrix)), frames))
    n = counts[..., None]
    first = n * torch.einsum("cdr,ur->ucd", matrix, latent) + (n * gmm.variances).sqrt() * torch.randn(
        *counts.shape, matrix.shape[1]
    )
    second = (first.square() / n.clamp_min(1) + (n - 1).clamp_min(0) * gmm.variances).sum(0)
    return Statistics(counts, first, second.double()), latent


def speaker_vectors(speakers, each, dimension, spread=1.0):
    labels = torch.arange(speakers).repeat_interleave(each)
    voices = spread * torch.randn(speakers, dimension, dtype=torch.float64)
    return voices[labels] + torch.randn(len(labels), dimension, dtype=torch.float64), labels
