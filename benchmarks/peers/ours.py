"""ivector_torch's stages."""

from unittest import mock

import kaldiio
import numpy as np
import torch

from benchmarks import workload as sizes
from benchmarks.measure import Measurement, timed
from benchmarks.peers import COMPARED
from benchmarks.workload import Workload
from ivector_torch import Frames, evaluation
from ivector_torch.backend import PLDA, Projection
from ivector_torch.backend.plda import fit_two_covariance
from ivector_torch.backend.scorer import Scatter
from ivector_torch.core.linalg import diagonalize
from ivector_torch.core.memory import choose_device
from ivector_torch.frontend import Frontend, FrontendOptions
from ivector_torch.gmm import DiagonalGMM, Statistics, collect_statistics, with_shortlists
from ivector_torch.gmm.training import GMMAccumulator
from ivector_torch.io.audio.clips import Clip, read_audio
from ivector_torch.io.lists.table import read_table
from ivector_torch.io.lists.trials import read_trials, write_scores
from ivector_torch.kernels.products import matmul
from ivector_torch.tv import Subspace
from ivector_torch.tv.em import SubspaceAccumulator


def describe(device: str) -> str:
    chosen = choose_device(device)
    return f"torch {torch.__version__} on {torch.cuda.get_device_name(chosen) if chosen.type == 'cuda' else 'the CPU'}"


def multiply_rate(device: str) -> float:
    """Floating-point operations per second of the best large float32 product."""
    chosen = choose_device(device)
    size = 8192 if chosen.type == "cuda" else 2048
    square = torch.randn(size, size, device=chosen)
    return 1 / min(timed(lambda f=f: f(square, square), 2 * size**3, 1).seconds for f in (torch.mm, matmul))


def tensors(work: Workload, *names: str) -> list[torch.Tensor]:
    return [torch.from_numpy(work.array(name)).to(choose_device(work.device)) for name in names]


def frontend_for(work: Workload) -> Frontend:
    return Frontend(FrontendOptions(cepstra=work.dimension // 3, deltas=2, detect_speech=False))


def mfcc(work: Workload) -> Measurement:
    """From WAV files, as Kaldi reads them."""
    frontend = Frontend(FrontendOptions(cepstra=work.dimension // 3, deltas=0, detect_speech=False, normalize=()))
    frontend, paths = frontend.to(choose_device(work.device)), sorted(work.folder.glob("*.wav"))

    def cepstra() -> torch.Tensor:
        return frontend([read_audio(Clip(str(path)))[0] for path in paths]).unpack()[0][:, 1:]

    seconds = timed(cepstra, work.frames).seconds
    # Our floor under the bands hides silence, which Kaldi's does not. The compared run, which is not timed, has none.
    with mock.patch("ivector_torch.frontend.frontend._MEL_FLOOR", 1e-20):
        return Measurement(seconds, cepstra())


def ubm_pass(work: Workload) -> Measurement:
    *parameters, features = tensors(work, "weights", "means", "variances", "features")

    def accumulate() -> torch.Tensor:
        accumulator = GMMAccumulator(DiagonalGMM(*parameters))
        accumulator.add(features.flatten(0, 1))
        return accumulator.moments[:, 0]

    return timed(accumulate, work.frames)


def _statistics(work: Workload, shortlist: int) -> Measurement:
    *parameters, features = tensors(work, "weights", "means", "variances", "features")
    frames = Frames.pack(features.unbind())
    ubm = with_shortlists(DiagonalGMM(*parameters), frames.values, shortlist)
    return timed(lambda: collect_statistics(ubm, frames, second_order=False).counts.sum(0), work.frames)


def posteriors(work: Workload) -> Measurement:
    """With each utterance's statistics."""
    return _statistics(work, work.components)


def shortlists(work: Workload) -> Measurement:
    """The same from a quarter of the Gaussians."""
    return _statistics(work, work.components // 4)


def _subspace(work: Workload) -> tuple[Subspace, Statistics]:
    return Subspace(*tensors(work, "matrix", "variances")), Statistics(*tensors(work, "counts", "first", "second"))


def e_step(work: Workload) -> Measurement:
    subspace, statistics = _subspace(work)
    accumulator = SubspaceAccumulator(subspace)
    accumulator.add(statistics)
    output = accumulator.moments[:1].dense()[0, 1:, 1:]
    return timed(lambda: accumulator.add(statistics), work.utterances)._replace(output=output)


def m_step(work: Workload) -> Measurement:
    """With the Σ update and minimum divergence."""
    subspace, statistics = _subspace(work)
    accumulator = SubspaceAccumulator(subspace)
    accumulator.add(statistics)
    subspace.forget_derived()
    return timed(lambda: accumulator.maximize().matrix[statistics.counts.sum(0).argmax()].clone())


def extraction(work: Workload) -> Measurement:
    subspace, statistics = _subspace(work)
    return timed(lambda: subspace(statistics)[:COMPARED], work.utterances)


def plda_training(work: Workload) -> Measurement:
    vectors, speakers = tensors(work, "vectors", "speakers")
    measured = timed(lambda: fit_two_covariance(Scatter.of(vectors, speakers), sizes.PLDA_ITERATIONS, 0))
    return measured._replace(output=diagonalize(*measured.output[1:])[0])


def plda_scoring(work: Workload) -> Measurement:
    """From the files of vectors and trials to the file of scores."""
    mean, between, within = tensors(work, "mean", "between", "within")

    def score() -> np.ndarray:
        plda = PLDA(Projection(torch.zeros_like(mean), torch.eye(len(mean)).to(mean)), mean, between, within)
        vectors, trials = dict(kaldiio.load_ark(str(work.folder / "scored.ark"))), read_trials(work.folder / "trials")
        sides = trials.enroll, trials.test
        enrolled, tests = (torch.from_numpy(np.stack([vectors[name] for name in side.names])) for side in sides)
        pairs = (torch.from_numpy(side.codes).to(mean.device) for side in sides)
        scores = plda.pairs(plda.enroll(enrolled), plda.probe(tests), *pairs).float().cpu().numpy()
        write_scores(work.folder / "our_scores", trials, scores)
        return scores[:2000]

    return timed(score, sizes.SCORED_VECTORS**2)


def eer(work: Workload) -> Measurement:
    """From a file."""

    def compute() -> float:
        table = read_table(work.folder / "labelled_scores")
        words, codes = table.categories(1)
        return evaluation.eer(table.numbers(0, "score"), codes == words.index("target"))

    return timed(compute, sizes.SCORED_VECTORS**2)
