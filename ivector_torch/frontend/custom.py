"""A user's own `nn.Module` as the front end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import send
from ivector_torch.frontend.frontend import BaseFrontend, PaddedFrames, speech_at
from ivector_torch.frontend.padded import full_scale, kept_first, real_frames, take_frames


def call_module(module: nn.Module, waveform: Tensor, like: Tensor, dimensions: int) -> Tensor:
    """Pass one recording as [1, samples] with full scale at 1. Returns the result without its batch dimension.

    Recordings go one at a time, since padding would change what most modules compute.
    """
    samples = send(waveform, like.device).to(like.dtype) * full_scale(waveform)
    result = module(samples[None])
    if not (isinstance(result, Tensor) and result.dim() == dimensions + 1 and len(result) == 1):
        expected = "[1, frames, features]" if dimensions == 2 else "[1, dimension]"
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"{type(module).__name__} must turn a waveform [1, samples] into {expected}, not {found}")
    return result[0].to(like.dtype)


class ModuleFrontend(BaseFrontend):
    """`module` turns a waveform [1, samples] into evenly spaced frames [1, frames, features]."""

    module: nn.Module
    rate: int
    features: int

    def __init__(self, module: nn.Module, rate: int, features: int) -> None:
        super().__init__(module=module, rate=rate, features=features)

    @property
    def sample_rate(self) -> int:
        return self.rate

    @property
    def dimension(self) -> int:
        return self.features

    def padded(self, waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None = None) -> PaddedFrames:
        utterances, device = (
            [call_module(self.module, one, self.placement, 2) for one in waveforms],
            self.placement.device,
        )
        if wrong := [one.shape[1] for one in utterances if one.shape[1] != self.features]:
            raise InputError(
                f"{type(self.module).__name__} gave {wrong[0]} features, and the model reads {self.features}"
            )
        values, lengths = pad_sequence(utterances, batch_first=True), torch.tensor([len(one) for one in utterances])
        hops = torch.tensor([len(one) / self.rate for one in waveforms]) / lengths.clamp_min(1)
        times = send((torch.arange(values.shape[1]) + 0.5) * hops[:, None], device)
        keep = real_frames(send(lengths, device), values.shape[1])
        if speech is not None:
            keep &= speech_at(times, speech)
        order = kept_first(keep)
        return PaddedFrames(take_frames(values, order), keep.sum(1), times.gather(1, order))
