"""Pretrained speaker networks in ONNX form, as embedders: Kaldi's filter banks in, a vector out.

WeSpeaker and 3D-Speaker publish them, and their exports are known by the names of the input and output. sherpa-onnx
publishes the same networks with metadata that names the family and its features.
ONNX Runtime runs them. That is an optional dependency, which is imported when a network is first used.
"""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ivector_torch.backend import Cosine, Projection
from ivector_torch.core.errors import InputError, warn
from ivector_torch.core.frames import Frames, map_groups
from ivector_torch.core.linalg import kernel, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.model import setting, tensor
from ivector_torch.core.options import validate
from ivector_torch.frontend import SileroDetector
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions
from ivector_torch.model.analyzer import Piece
from ivector_torch.model.embedders import Embedder
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem, WeightedSum

_FLOOR = math.log(2**-23 * 2**30)  # of Kaldi's logarithms, if they had been taken with full scale at 1
_LEAST_FRAMES = 25  # fewer are repeated: a network that pools them eightfold needs several left for their variance
_MOST_FRAMES = 3000  # more are embedded in parts, so that memory does not grow with a recording
_BATCH_FRAMES = {"cpu": 1200, "cuda": 48_000}
# The key that names a tensor's file, after the last byte of its length in any of protobuf's spellings.
_EXTERNAL_WEIGHTS = re.compile(rb"[\x00\x08]location")
_FAMILY_OF_NAMES = {("feats", "embs"): "wespeaker", ("feature", "embedding"): "3d-speaker"}
_FEATURES = {"wespeaker": ("hamming", 0), "3d-speaker": ("povey", 1)}  # the window, and `normalize_samples`
_SCORE_WEIGHT = 0.01  # of a calibrated model's scores beside the network's cosine, until better weights are found


class FilterBank(KaldiFrontend):
    """The log mel energies from which Kaldi would make its cepstra."""

    def _tables(self) -> tuple[Tensor, int, Tensor, Tensor]:
        window, size, mel, dct = super()._tables()
        return window, size, mel, torch.eye(len(dct)).to(dct)


class Network(Embedder):
    """It reads each utterance's frames less their mean. No gradient passes it."""

    frontend: FilterBank
    onnx: Tensor = tensor("bytes", integers=True)  # the file
    size: int = setting(positive=True)
    normalize_samples: bool = True  # it was trained with full scale at 1, and not at 32768
    is_pretrained = True

    def describe(self) -> list[str]:
        return [
            f"front end: {self.frontend.dimension} filter banks at {self.sample_rate} Hz",
            f"ONNX network of {len(self.onnx) / 1e6:.1f} MB, {self.size} dimensions",
        ]

    def summarize(self, piece: Piece, for_training: bool = False) -> Tensor:
        return piece.share * self(piece.frames[self.frontend.identity])

    @kernel
    @torch.no_grad()
    def forward(self, frames: Frames) -> Tensor:
        """The vectors [B, size] of packed frames. An utterance without frames gets zeros."""
        like, parts, owners = self.frontend.placement, list[Tensor](), list[int]()
        for row, values in enumerate(frames.to("cpu").unpack()):
            if len(values):
                values = values.clamp_min(_FLOOR) if self.normalize_samples else values
                centred = (values - values.mean(0)).float().repeat(math.ceil(_LEAST_FRAMES / len(values)), 1)
                parts += centred.tensor_split(math.ceil(len(centred) / _MOST_FRAMES))
                owners += [row] * (len(parts) - len(owners))
        if not parts:
            return like.new_zeros(len(frames), self.size)
        session = self._derived("session", lambda: _open_network(self.onnx, "the model's network", like.device))

        def embed(batch: list[int]) -> Tensor:
            return _run_network(session, torch.stack([parts[position] for position in batch]), self.size)

        # The networks take no lengths, so only parts of one length can share a batch.
        sizes = [size for port in (*session.get_inputs(), *session.get_outputs()) for size in port.shape[:1]]
        capacity = 1 if 1 in sizes else _BATCH_FRAMES[like.device.type]
        lengths = torch.tensor([len(part) for part in parts])
        alike = {length: (lengths == length).nonzero()[:, 0] for length in lengths.unique().tolist()}
        batches = [batch.tolist() for length in alike for batch in alike[length].split(max(1, capacity // length))]
        vectors, rows = torch.stack(map_groups(embed, batches, like.device)), torch.tensor(owners)
        return send(sum_by(vectors / rows.bincount()[rows, None], rows, len(frames)), like.device).to(like.dtype)


def _open_network(onnx: Tensor, name: str, device: torch.device) -> Any:
    """A session of ONNX Runtime. It has no threads of its own: each of ours runs whole batches, which scales better."""
    try:
        import onnxruntime
    except ImportError:
        raise InputError(f"{name} needs ONNX Runtime: pip install onnxruntime, or onnxruntime-gpu for CUDA") from None
    if _EXTERNAL_WEIGHTS.search(content := onnx.cpu().numpy().tobytes()):
        raise InputError(f"{name}: keeps its weights in other files, which are never read. Export it as one file")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        # By default it would time every way to convolve, anew for each length.
        cuda = {"device_id": device.index or 0, "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, ("CUDAExecutionProvider", cuda))
    elif device.type == "cuda":
        warn(f"{name} runs on the CPU. For CUDA, install onnxruntime-gpu in place of onnxruntime")
    try:
        return onnxruntime.InferenceSession(content, options, providers)
    except Exception as error:  # Its errors share no other base class.
        raise InputError(f"{name}: not a network that ONNX Runtime can load: {error}") from None


def _run_network(session: Any, features: Tensor, size: int | None = None) -> Tensor:
    """[B, frames, bands] to [B, size], on the CPU."""
    try:
        (output,) = session.run(None, {session.get_inputs()[0].name: features.numpy()})
        vectors = torch.from_numpy(output).float()
    except Exception as error:
        raise InputError(f"the network fails on features of shape {list(features.shape)}: {error}") from None
    if vectors.dim() != 2 or vectors.shape != (len(features), size or vectors.shape[1]) or not vectors.isfinite().all():
        raise InputError(f"the network gives no finite vector for each of the features {list(features.shape)}")
    return vectors


def import_onnx(
    path: Path, beside: IVectorSystem | None = None, family: str | None = None, sample_rate: int | None = None
) -> IVectorSystem:
    """A system that scores by the network's cosine, alone or as one more view of `beside`. It is not calibrated."""
    network = _read_network(path, family, sample_rate)
    plain = Projection(torch.zeros(network.size).double(), torch.eye(network.size).double())
    view, note = Subsystem(network, Cosine(plain)), f"Imported the network {path.name}."
    if beside is None:
        return IVectorSystem([view], detector=SileroDetector(), info={"notes": [note]})
    if beside.sample_rate != network.sample_rate:
        raise InputError(f"{path}: reads audio at {network.sample_rate} Hz, and the model at {beside.sample_rate} Hz")
    combiner = WeightedSum.of([_SCORE_WEIGHT, 1], parts=[beside.combiner, WeightedSum.of([1])])
    info = beside.info | {"notes": [*beside.info.get("notes", []), note]}
    views = [*beside.subsystems, view.to(beside.device)]
    return beside.replace(subsystems=views, combiner=combiner, calibrated_for="", info=info)


def _read_network(path: Path, family: str | None, sample_rate: int | None) -> Network:
    if not path.is_file():
        raise InputError(f"{path}: no such ONNX file")
    content = torch.from_numpy(np.fromfile(path, np.uint8))
    session = _open_network(content, str(path), torch.device("cpu"))
    frontend, normalize_samples = _features_of(session, path, {"framework": family, "sample_rate": sample_rate})
    try:  # Two lengths show that it takes any, and give the size of its vectors.
        trials = (torch.randn(1, frames, frontend.dimension, generator=torch.Generator()) for frames in (50, 75))
        size = min(_run_network(session, features).shape[1] for features in trials)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Network(frontend, content, size, normalize_samples)


def _features_of(session: Any, path: Path, keys: dict[str, Any]) -> tuple[FilterBank, bool]:
    """From the file's metadata, then from the user's keys, and then from the family."""
    stated, inputs, outputs = session.get_modelmeta().custom_metadata_map, session.get_inputs(), session.get_outputs()
    for name, value in keys.items():
        if value is not None and stated.setdefault(name, str(value)) != str(value):
            raise InputError(f"{path}: says that its {name} is {stated[name]!r:.60}, and not {value!r}")
    names = tuple(port.name for port in (*inputs, *outputs))
    family, known = stated.get("framework") or _FAMILY_OF_NAMES.get(names), " or ".join(_FEATURES)
    if family is not None and family not in _FEATURES:
        raise InputError(f"{path}: the features of the family {family!r:.60} are unknown; those of {known} are known")
    if (len(inputs), len(outputs)) != (1, 1) or len(inputs[0].shape) != 3 or isinstance(inputs[0].shape[1], int):
        ports = ", ".join(f"{port.name} {port.shape}" for port in (*inputs, *outputs))
        raise InputError(f"{path}: must turn [batch, any number of frames, bands] into [batch, size], and has {ports}")
    if family is None:
        raise InputError(f"{path}: does not say which features {names[0]!r:.60} takes. Give family={known}")
    if (normalization := stated.get("feature_normalize_type") or "global-mean") != "global-mean":
        raise InputError(f"{path}: its feature_normalize_type {normalization!r:.60} is unknown; global-mean is known")
    (window, normalizes), bands = _FEATURES[family], inputs[0].shape[2] if isinstance(inputs[0].shape[2], int) else 80
    try:
        rate, normalizes = int(stated.get("sample_rate", 16000)), int(stated.get("normalize_samples", normalizes))
        keys = {"sample_frequency": rate, "window_type": window, "num_mel_bins": bands, "num_ceps": bands}
        spectra = validate(KaldiMfccOptions, keys | {"use_energy": False})
    except ValueError as error:
        raise InputError(f"{path}: its sample_rate, normalize_samples or bands cannot be used: {error}") from None
    return FilterBank(KaldiFrontendOptions(statics=bands, mfcc=spectra, delta_order=0, cmn_window=0)), bool(normalizes)
