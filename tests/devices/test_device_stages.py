"""Each stage on a pretended GPU: it gives the CPU's result, takes its input from any device, and is batched."""

import pytest
import torch
from helpers import close, planted_statistics, random_gmm, speaker_vectors
from pretended import assert_no_growth

from ivector_torch import Frames
from ivector_torch.backend import BackendOptions, fit_backend, fit_calibration
from ivector_torch.backend.svm import train_svms
from ivector_torch.frontend import Frontend, FrontendOptions, SileroDetector
from ivector_torch.frontend.band import measure_bands
from ivector_torch.frontend.detector import EnergyDetector, on_host
from ivector_torch.frontend.filters import resample_all
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions, KaldiVadOptions
from ivector_torch.gmm import UBMOptions, collect_statistics, refine_ubm, statistics_from_posteriors, with_shortlists
from ivector_torch.gmm.pruned import PrunedGMM
from ivector_torch.gmm.training import GMMAccumulator, _split
from ivector_torch.model.analyzer import Piece
from ivector_torch.model.baselines import GMMUBM, JFA, SupervectorSVM
from ivector_torch.model.embedders import UBMLikelihood
from ivector_torch.simulation.channel import Passage, simulate
from ivector_torch.simulation.copies import random_channel
from ivector_torch.tv import Subspace, SubspaceOptions, refine_subspace, train_subspace

DIMENSION = 3


class Inputs:
    """The same random models, on `device`, and data, on `source`."""

    def __init__(self, gaussians, utterances, device, source):
        torch.manual_seed(0)
        self.device, self.source, self.utterances = device, source, utterances
        gmm, matrix = random_gmm(gaussians, DIMENSION), 0.3 * torch.randn(gaussians, DIMENSION, 5)
        self.statistics = planted_statistics(gmm, matrix, utterances)[0].to(source)
        self.subspace, self.gmm = Subspace(matrix, gmm.variances).to(device), gmm.to(device)
        self.frames = Frames.pack([torch.randn(100 + n, DIMENSION) for n in range(utterances)]).to(source)
        self.roots = (torch.eye(DIMENSION) + 0.1 * torch.randn(gaussians, DIMENSION, DIMENSION).tril()).to(device)
        sounds = [torch.randn(8000 + 7 * n) * torch.arange(8000 + 7 * n).div(600).sin() ** 4 for n in range(utterances)]
        self.waveforms = [(one / 9 if n % 2 else (3000 * one).short()).to(source) for n, one in enumerate(sounds)]
        self.vectors, self.speakers = speaker_vectors(utterances, 3, 4)
        self.vectors = self.vectors.to(source)


def kaldi_frontend(given):
    options = KaldiFrontendOptions(statics=13, mfcc=KaldiMfccOptions(snip_edges=False), vad=KaldiVadOptions())
    return KaldiFrontend(options).to(given.device)


def stored_features(given):
    statics = [torch.randn(50 + n, 13) + 11 for n in range(given.utterances)]
    speech = [torch.arange(len(one)) % 3 > 0 if n % 2 else None for n, one in enumerate(statics)]
    return kaldi_frontend(given).from_statics(statics, speech).values


def simulation(given):
    channels = [random_channel(1 + n % 4, 8000, 0) for n in range(given.utterances)]
    passages = [Passage(one[:7000], channel, 0) for one, channel in zip(given.waveforms, channels, strict=True)]
    return torch.cat([one / one.std() for one in on_host(simulate(passages, 8000, torch.randn(9000).to(given.device)))])


def ubm_pass(given):
    accumulator = GMMAccumulator(given.gmm)
    accumulator.add(given.frames.values)
    return accumulator.sums


def likelihoods(given):
    measure = UBMLikelihood(Frontend(), given.gmm)
    return measure.summarize(Piece({measure.frontend.identity: given.frames}, [], 0))


def supervector_svm(given):
    size = given.gmm.means.numel()
    scorer = SupervectorSVM(given.gmm, 16, torch.eye(size, 2), torch.randn(9, size), 1).to(given.device)
    return scorer(given.statistics, given.statistics)


def shortlists(given):
    return with_shortlists(given.gmm, given.frames.values, 4).lists


def back_end(given, **options):
    scorer = fit_backend(given.vectors.to(given.device), given.speakers, BackendOptions(**options))
    return scorer.matrix(scorer.enroll(given.vectors, given.speakers), scorer.probe(given.vectors))


STAGES = {
    "front end": lambda given: Frontend(FrontendOptions()).to(given.device)(given.waveforms).values,
    "speech detector": lambda given: torch.cat(SileroDetector().to(given.device).speech_scores(given.waveforms, 8000)),
    "energy detector": lambda given: torch.cat(EnergyDetector().to(given.device)(given.waveforms, 11025)),
    "resampling": lambda given: torch.cat(resample_all(given.waveforms, 44100, 16000, given.gmm.means)),
    "band": lambda given: measure_bands(given.waveforms, 8000, None, given.gmm.means),
    "simulation": simulation,
    "Kaldi's front end": lambda given: kaldi_frontend(given)(given.waveforms).values,
    "stored features": stored_features,
    "UBM pass": ubm_pass,
    "UBM's EM": lambda given: refine_ubm(given.gmm, given.frames.values, UBMOptions(iterations=2)).means,
    "UBM's split": lambda given: _split(given.gmm, 2 * len(given.gmm.means), 0).means,
    "shortlists": shortlists,
    "posteriors": lambda given: given.gmm(given.frames.values),
    "likelihoods": likelihoods,
    "statistics": lambda given: collect_statistics(given.gmm, given.frames).first,
    "given posteriors": lambda given: (
        statistics_from_posteriors(
            given.gmm, given.frames, torch.rand(len(given.frames.values), len(given.gmm.means)).to(given.source)
        ).first
    ),
    "Kaldi's UBM": lambda given: (
        collect_statistics(PrunedGMM(given.gmm, given.roots, given.gmm.means, given.roots, top=6), given.frames).first
    ),
    "T's start": lambda given: (
        train_subspace(given.gmm, given.statistics, SubspaceOptions(rank=2, iterations=0)).matrix
    ),
    "T's EM": lambda given: refine_subspace(given.subspace, given.statistics).matrix,
    "extraction": lambda given: given.subspace(given.statistics),
    "covariances": lambda given: given.subspace.covariances(given.statistics),
    "gmm_ubm": lambda given: GMMUBM(given.gmm)(given.frames, given.frames),
    "gsv_svm": supervector_svm,
    "jfa": lambda given: JFA(given.subspace, given.subspace, given.gmm.variances)(given.statistics, given.statistics),
    "plda": back_end,
    "factor_plda": lambda given: back_end(given, kind="factor_plda"),
    "svm": lambda given: train_svms(
        given.vectors.to(given.device), given.speakers, torch.eye(4).double().to(given.device), 1
    ),
    "calibration": lambda given: fit_calibration(given.vectors.to(given.device), given.speakers < 2)(given.vectors),
}


@pytest.mark.parametrize("stage", STAGES)
def test_operations_and_waits_grow_with_neither_the_gaussians_nor_the_utterances(stage, gpus):
    def counted(gaussians, utterances):
        given = Inputs(gaussians, utterances, "cuda:1", "cpu")
        with gpus.counting() as counts:
            STAGES[stage](given)
        return counts

    counted(16, 4)  # this builds what a process keeps
    assert_no_growth(counted(16, 4), counted(48, 12))


@pytest.mark.parametrize("stage", STAGES)
def test_data_from_any_device_gives_the_cpus_result(stage, gpu):
    expected = STAGES[stage](Inputs(16, 4, "cpu", "cpu"))
    for source in ("cpu", "cuda:0"):
        close(STAGES[stage](Inputs(16, 4, gpu, source)), expected, 1e-3)
