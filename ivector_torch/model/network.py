"""A pretrained speaker network in ONNX form as an embedder: Kaldi's filter banks in, a vector out.

ONNX Runtime runs it. That is an optional dependency, which is imported when a network is first used.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from ivector_torch.core.errors import InputError, warn
from ivector_torch.core.frames import Frames, map_groups
from ivector_torch.core.linalg import kernel, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.model import setting, tensor
from ivector_torch.frontend.kaldi import KaldiFrontend
from ivector_torch.model.analyzer import Piece
from ivector_torch.model.embedders import Embedder

_FLOOR = math.log(2**-23 * 2**30)  # of Kaldi's logarithms, if they had been taken with full scale at 1
_LEAST_FRAMES = 25  # fewer are repeated: a network that pools them eightfold needs several left for their variance
_MOST_FRAMES = 3000  # more are embedded in parts, so that memory does not grow with a recording
_BATCH_FRAMES = {"cpu": 1200, "cuda": 48_000}
# The key that names a tensor's file, after the last byte of its length in any of protobuf's spellings.
_EXTERNAL_WEIGHTS = re.compile(rb"[\x00\x08]location")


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
        session = self._derived("session", lambda: open_network(self.onnx, "the model's network", like.device))

        def embed(batch: list[int]) -> Tensor:
            return run_network(session, torch.stack([parts[position] for position in batch]), self.size)

        # The networks take no lengths, so only parts of one length can share a batch.
        sizes = [size for port in (*session.get_inputs(), *session.get_outputs()) for size in port.shape[:1]]
        capacity = 1 if 1 in sizes else _BATCH_FRAMES[like.device.type]
        lengths = torch.tensor([len(part) for part in parts])
        alike = {length: (lengths == length).nonzero()[:, 0] for length in lengths.unique().tolist()}
        batches = [batch.tolist() for length in alike for batch in alike[length].split(max(1, capacity // length))]
        vectors, rows = torch.stack(map_groups(embed, batches, like.device)), torch.tensor(owners)
        return send(sum_by(vectors / rows.bincount()[rows, None], rows, len(frames)), like.device).to(like.dtype)


def open_network(onnx: Tensor, name: str, device: torch.device) -> Any:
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


def run_network(session: Any, features: Tensor, size: int | None = None) -> Tensor:
    """[B, frames, bands] to [B, size], on the CPU."""
    try:
        (output,) = session.run(None, {session.get_inputs()[0].name: features.numpy()})
        vectors = torch.from_numpy(output).float()
    except Exception as error:
        raise InputError(f"the network fails on features of shape {list(features.shape)}: {error}") from None
    if vectors.dim() != 2 or vectors.shape != (len(features), size or vectors.shape[1]) or not vectors.isfinite().all():
        raise InputError(f"the network gives no finite vector for each of the features {list(features.shape)}")
    return vectors
