"""Making the inputs of the stage benchmarks, as arrays and as Kaldi's files."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path

import kaldiio
import numpy as np
import soundfile
import torch

from benchmarks import workload as sizes
from benchmarks.peers.kaldi import PRIOR_OFFSET
from benchmarks.peers.ours import frontend_for
from benchmarks.workload import RATE, Workload
from ivector_torch.backend.plda import fit_two_covariance
from ivector_torch.backend.scorer import Scatter
from ivector_torch.core.linalg import diagonalize
from ivector_torch.core.memory import choose_device
from ivector_torch.frontend import resample
from ivector_torch.gmm import DiagonalGMM, UBMOptions, train_ubm
from ivector_torch.io.audio.clips import read_audio
from ivector_torch.io.lists.corpus import ReadingOptions, read_corpus
from ivector_torch.simulation import synthetic
from ivector_torch.tv.em import random_subspace


def speech_folder(data: Path | None, scratch: Path) -> Path:
    """The user's data, or else synthetic audio."""
    if data is None and not (scratch / "synthetic").exists():
        synthetic.write_corpus(scratch / "synthetic", parts={"source": synthetic.Part(100, 9, False, True)})
    return data or scratch / "synthetic/source"


def pieces(folder: Path, seconds: int) -> Iterator[np.ndarray]:
    """The corpus joined end to end, repeated as needed, and cut into equal utterances."""
    waiting = np.empty(0, np.int16)
    for utterance in itertools.cycle(read_corpus(folder, ReadingOptions(channel=0), labels=False).utterances):
        samples, rate = read_audio(utterance.source)
        samples = resample(samples.float(), rate, RATE)
        samples = 16000 * samples / samples.abs().max().clamp_min(1e-9) + torch.randn(len(samples))  # dithered
        waiting = np.concatenate([waiting, samples.round().short().numpy()])
        while len(waiting) >= seconds * RATE:
            piece, waiting = np.split(waiting, [seconds * RATE])
            yield piece


def write_speech_inputs(work: Workload, data: Path | None, scratch: Path, for_kaldi: bool) -> None:
    torch.manual_seed(0)
    names = [f"u{index:04}" for index in range(work.utterances)]
    audio = list(itertools.islice(pieces(speech_folder(data, scratch), work.seconds), work.utterances))
    for name, samples in zip(names, audio, strict=True):
        soundfile.write(work.folder / f"{name}.wav", samples, RATE)
    frontend = frontend_for(work).to(choose_device(work.device))
    features = frontend([torch.from_numpy(samples) for samples in audio]).values
    ubm = train_ubm(features, UBMOptions(components=work.components, iterations=2, frames_per_gaussian=200)).cpu()
    features = features.cpu().unflatten(0, (work.utterances, -1))
    matrix = 5 * random_subspace(ubm, work.rank).matrix
    matrix[..., 0] = ubm.means / PRIOR_OFFSET  # Kaldi keeps the means in T's first column

    # Every tool's subspace stages start from the same posteriors, pruned as in Kaldi's recipes.
    counts, first, second, pruned = [], [], torch.zeros_like(ubm.means), []
    for frames in features:
        best, gaussians = ubm(frames).topk(20)
        best = best * (best >= best[:, :1].clamp_max(0.025))
        pruned.append((gaussians.int().numpy(), (best / best.sum(1, keepdim=True)).numpy()))
        weights = torch.zeros(len(frames), work.components).scatter_(1, gaussians, torch.from_numpy(pruned[-1][1])).T
        counts.append(weights.sum(1))
        first.append(weights @ frames - counts[-1][:, None] * ubm.means)
        second += weights @ frames.square() - ubm.means * (2 * first[-1] + counts[-1][:, None] * ubm.means)
    arrays = {
        "features": features,
        "matrix": matrix,
        "counts": torch.stack(counts),
        "first": torch.stack(first),
        "second": second,
    }
    for name, tensor in (arrays | ubm.state_dict()).items():
        np.save(work.folder / name, tensor.numpy())
    if not for_kaldi:
        return
    (work.folder / "wav.scp").write_text("".join(f"{name} {name}.wav\n" for name in names))
    with open(work.folder / "feats.ark", "wb") as archive, open(work.folder / "feats.scp", "w") as index:
        for name, frames in zip(names, features.numpy(), strict=True):
            index.write(f"{name} feats.ark:{archive.tell() + len(name) + 1}\n")
            kaldiio.save_ark(archive, {name: frames})
    with open(work.folder / "post.ark", "wb") as file:
        for name, (gaussians, weights) in zip(names, pruned, strict=True):
            file.write(f"{name} \0B".encode() + _integer(len(weights)))
            for row, values in zip(gaussians.tolist(), weights.tolist(), strict=True):
                kept = [struct.pack("<bibf", 4, c, 4, value) for c, value in zip(row, values, strict=True) if value]
                file.write(_integer(len(kept)) + b"".join(kept))
    _write_kaldi_models(work.folder, ubm, matrix)


def _integer(value: int) -> bytes:
    return struct.pack("<bi", 4, value)


def _tensor(values: torch.Tensor) -> bytes:
    """A vector or a matrix in Kaldi's binary form."""
    kind = ("D" if values.dtype == torch.float64 else "F") + "VM"[values.dim() - 1]
    return f"{kind} ".encode() + b"".join(map(_integer, values.shape)) + values.contiguous().numpy().tobytes()


def _write_kaldi_models(folder: Path, ubm: DiagonalGMM, matrix: torch.Tensor) -> None:
    fields = {
        b"<WEIGHTS> ": ubm.weights,
        b"<MEANS_INVVARS> ": ubm.means / ubm.variances,
        b"<INV_VARS> ": 1 / ubm.variances,
    }
    body = b"".join(token + _tensor(values) for token, values in fields.items())
    (folder / "final.dubm").write_bytes(b"\0B<DiagGMM> " + body + b"</DiagGMM> ")
    rows, columns = torch.tril_indices(*[ubm.means.shape[1]] * 2)
    with open(folder / "final.ie", "wb") as file:
        file.write(b"\0B<IvectorExtractor> <w> " + _tensor(torch.zeros(0, 0).double()))
        file.write(b"<w_vec> " + _tensor(ubm.weights.double()) + b"<M> " + _integer(len(matrix)))
        file.writelines(_tensor(block.double()) for block in matrix)
        file.write(b"<SigmaInv> ")
        for variances in ubm.variances.double():
            file.write(b"DP " + _integer(len(variances)) + (1 / variances).diag()[rows, columns].numpy().tobytes())
        file.write(b"<IvectorOffset> " + struct.pack("<bd", 8, PRIOR_OFFSET) + b"</IvectorExtractor> ")


def write_backend_inputs(work: Workload) -> None:
    """Synthetic embeddings, a PLDA model of them, a million trials and a million scores."""
    torch.manual_seed(0)
    folder, speakers = work.folder, torch.arange(sizes.PLDA_VECTORS) % sizes.PLDA_SPEAKERS
    voices = torch.randn(sizes.PLDA_SPEAKERS, sizes.PLDA_DIMENSION) * torch.linspace(2, 0.5, sizes.PLDA_DIMENSION)
    vectors = voices[speakers] + torch.randn(sizes.PLDA_VECTORS, sizes.PLDA_DIMENSION)
    mean, between, within = fit_two_covariance(Scatter.of(vectors.double(), speakers), sizes.PLDA_ITERATIONS, 0)
    for name, tensor in {
        "vectors": vectors,
        "speakers": speakers,
        "mean": mean,
        "between": between,
        "within": within,
    }.items():
        np.save(folder / name, tensor.numpy())
    psi, basis = diagonalize(between, within)
    (folder / "plda").write_bytes(b"\0B<Plda> " + _tensor(mean) + _tensor(basis.T) + _tensor(psi) + b"</Plda> ")
    names = [f"utterance{index:05}" for index in range(len(vectors))]
    for archive, count in (("vectors.ark", len(names)), ("scored.ark", sizes.SCORED_VECTORS)):
        kaldiio.save_ark(str(folder / archive), dict(zip(names[:count], vectors.numpy(), strict=False)))
    lines = (f"s{s} {' '.join(names[s :: sizes.PLDA_SPEAKERS])}\n" for s in range(sizes.PLDA_SPEAKERS))
    (folder / "spk2utt").write_text("".join(lines))
    (folder / "trials").write_text(
        "".join(f"{a} {b}\n" for a, b in itertools.product(names[: sizes.SCORED_VECTORS], repeat=2))
    )
    is_target = torch.rand(sizes.SCORED_VECTORS**2) < 0.1
    rows = zip((torch.randn(len(is_target)) + 3 * is_target).tolist(), is_target.tolist(), strict=True)
    (folder / "labelled_scores").write_text("".join(f"{s:.7f} {'target' if t else 'nontarget'}\n" for s, t in rows))
