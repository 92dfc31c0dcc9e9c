"""A pretrained speaker network in ONNX form as an embedder: Kaldi's filter banks in, a vector out.

ONNX Runtime runs it. That is an optional dependency, which is imported when a network is first used.
"""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames, map_groups
from ivector_torch.core.linalg import kernel, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.model import setting, tensor
from ivector_torch.core.options import option_set
from ivector_torch.core.spans import spans
from ivector_torch.frontend import BaseFrontend
from ivector_torch.frontend.frontend import PaddedFrames, speech_at
from ivector_torch.frontend.padded import full_scale, kept_first, real_frames, take_frames
from ivector_torch.model.analyzer import Piece
from ivector_torch.model.embedders import Embedder

_FRAME_SECONDS, _HOP_SECONDS = 0.025, 0.01
_LEAST_FRAMES = 25  # fewer are repeated: a network that pools them eightfold needs several left for their variance
_MOST_FRAMES = 3000  # more are embedded in parts, so that memory does not grow with a recording
_BATCH_FRAMES = {"cpu": 1200, "cuda": 48_000}
# The key that names a tensor's file, after the last byte of its length in any of protobuf's spellings.
_EXTERNAL_WEIGHTS = re.compile(rb"[\x00\x08]location")


@option_set
class FilterBankOptions:
    sample_rate: Annotated[int, Field(ge=4000, le=192000)] = 16000
    bands: Annotated[int, Field(ge=4, le=512)] = 80
    window: Literal["povey", "hamming"] = "povey"
    normalize_samples: bool = True  # full scale is 1, and not 32768. That sets the floor of the logarithms


class FilterBank(BaseFrontend):
    """Kaldi's log mel filter bank without dither, from the function that the networks' makers call."""

    options: FilterBankOptions

    @property
    def sample_rate(self) -> int:
        return self.options.sample_rate

    @property
    def dimension(self) -> int:
        return self.options.bands

    def padded(self, waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None = None) -> PaddedFrames:
        rows = [self._log_powers(waveform) for waveform in waveforms]
        values = pad_sequence([*rows, self.placement.new_zeros(1, self.dimension)], batch_first=True)[:-1]
        keep = real_frames(send(torch.tensor([len(row) for row in rows]), values.device), values.shape[1])
        times = _FRAME_SECONDS / 2 + _HOP_SECONDS * torch.arange(values.shape[1], device=values.device).expand_as(keep)
        order = kept_first(keep := keep if speech is None else keep & speech_at(times, speech))
        return PaddedFrames(take_frames(values, order), keep.sum(1), times.gather(1, order))

    def _log_powers(self, waveform: Tensor) -> Tensor:
        from torchaudio.compliance import kaldi

        options = self.options
        if len(waveform) < _FRAME_SECONDS * options.sample_rate:
            return self.placement.new_zeros(0, options.bands)
        scale = full_scale(waveform) * (1 if options.normalize_samples else 2**15)
        samples = send(waveform, self.placement.device).to(self.placement)[None] * scale
        return kaldi.fbank(
            samples, num_mel_bins=options.bands, sample_frequency=options.sample_rate, window_type=options.window
        )


class Network(Embedder):
    """It reads each utterance's frames less their mean. No gradient passes it."""

    frontend: FilterBank
    onnx: Tensor = tensor("bytes", integers=True)  # the file
    size: int = setting(positive=True)
    is_pretrained = True

    @property
    def sample_rate(self) -> int:
        return self.frontend.sample_rate

    @property
    def dimension(self) -> int:
        return self.size

    @property
    def frontends(self) -> list[BaseFrontend]:
        return [self.frontend]

    def describe(self) -> list[str]:
        options = self.frontend.options
        return [
            f"front end: {options.bands} filter banks at {options.sample_rate} Hz, with a {options.window} window",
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
                centred = (values - values.mean(0)).float().repeat(math.ceil(_LEAST_FRAMES / len(values)), 1)
                parts += centred.tensor_split(math.ceil(len(centred) / _MOST_FRAMES))
                owners += [row] * (len(parts) - len(owners))
        if not parts:
            return like.new_zeros(len(frames), self.size)
        session, rows = self._derived("session", self._open), torch.tensor(owners)

        def embed(batch: list[int]) -> Tensor:
            return run_network(session, torch.stack([parts[position] for position in batch]), self.size)

        # The networks take no lengths, so only parts of one length can share a batch.
        capacity = 1 if isinstance(session.get_inputs()[0].shape[0], int) else _BATCH_FRAMES[like.device.type]
        by_length: dict[int, list[int]] = {}
        for position, part in enumerate(parts):
            by_length.setdefault(len(part), []).append(position)
        batches = [
            alike[span] for length, alike in by_length.items() for span in spans(len(alike), max(1, capacity // length))
        ]
        vectors = torch.stack(map_groups(embed, batches, like.device))
        return send(sum_by(vectors / rows.bincount()[rows, None], rows, len(frames)), like.device).to(like.dtype)

    def _open(self) -> Any:
        return open_network(self.onnx.cpu().numpy().tobytes(), "the model's network", self.frontend.placement.device)


def open_network(content: bytes, name: str, device: torch.device) -> Any:
    """A session of ONNX Runtime. It has no threads of its own: each of ours runs whole batches, which scales better."""
    try:
        import onnxruntime
    except ImportError:
        raise InputError(f"{name} needs ONNX Runtime: pip install onnxruntime, or onnxruntime-gpu for CUDA") from None
    if _EXTERNAL_WEIGHTS.search(content):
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
        warnings.warn(
            f"{name} runs on the CPU. For CUDA, install onnxruntime-gpu in place of onnxruntime", stacklevel=2
        )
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
