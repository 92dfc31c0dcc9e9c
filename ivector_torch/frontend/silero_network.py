"""Silero's voice activity detector as plain torch operations, with the weights of the silero-vad package."""

import math
from collections.abc import Sequence
from importlib.metadata import distribution

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, pad

from ivector_torch.core.frames import similar_lengths
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size, send

RATE = 16000
CHUNK = 512  # The network gives one probability for every 512 samples, which is 32 ms.
_CONTEXT = 64  # It also sees this many samples before each chunk.
_FFT_SIZE, _FFT_HOP = 256, 128
_WEIGHTS = "silero_vad/data/silero_vad_16k.safetensors"
# Every recording is scaled so that its loudest quarter of a second has this level. Of 0.03, 0.1 and 0.3, this one
# missed the least reverberant speech in the development sets.
_LOUDEST_RMS = 0.3
_LEVEL_CHUNKS = 8
_LEAD_CHUNKS = 2  # Silence is put first, because the network can miss speech that has begun before it listens.


class Silero(nn.Module):
    """Four convolutions over the spectrum of each chunk, and an LSTM over the chunks."""

    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        with torch.device("meta"):  # Random initial weights would advance the global random generator.
            self.conv1 = nn.Conv1d(_FFT_SIZE // 2 + 1, 128, 3, padding=1)
            self.conv2 = nn.Conv1d(128, 64, 3, stride=2, padding=1)
            self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
            self.conv4 = nn.Conv1d(64, 128, 3, padding=1)
            self.lstm = nn.LSTM(128, 128, batch_first=True)
            self.final_conv = nn.Conv1d(128, 1, 1)
        # The package is located and not imported, because importing it sets torch's number of threads.
        weights = load_file(str(distribution("silero-vad").locate_file(_WEIGHTS)))
        del weights["stft_conv.weight"]  # This is a Fourier transform with a Hann window, and an FFT is faster.
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
            weights[f"lstm.{name}_l0"] = weights.pop(f"lstm_cell.{name}")
        self.load_state_dict(weights, assign=True)
        self.register_buffer("window", torch.hann_window(_FFT_SIZE, dtype=torch.float32), persistent=False)
        self.requires_grad_(False)

    @fitting
    def forward(self, waveforms: Sequence[Tensor]) -> list[Tensor]:
        """The probability of speech in each chunk, on the CPU, for waveforms [samples] at `RATE` and of any level."""
        device = self.window.device
        counts = [math.ceil(len(waveform) / CHUNK) for waveform in waveforms]
        found = [torch.zeros(0)] * len(waveforms)
        for group in similar_lengths(counts, 8 * self._block_chunks):
            if longest := counts[group[0]]:
                batch = self.window.new_zeros(len(group), (_LEAD_CHUNKS + longest) * CHUNK)
                for row, index in zip(batch[:, _LEAD_CHUNKS * CHUNK :], group, strict=True):
                    row[: len(waveforms[index])] = send(waveforms[index], device)
                    _standardize_level(row[: len(waveforms[index])])
                for row, index in zip(self.probabilities(batch)[:, _LEAD_CHUNKS:].cpu(), group, strict=True):
                    found[index] = row[: counts[index]]
        return found

    def probabilities(self, batch: Tensor) -> Tensor:
        """The network itself, from samples [B, chunks × CHUNK] to probabilities [B, chunks]."""
        chunks = pad(batch, (_CONTEXT, 0)).unfold(1, _CONTEXT + CHUNK, CHUNK)
        state, logits = None, []
        for block in chunks.split(max(1, self._block_chunks // len(batch)), 1):
            hidden, state = self.lstm(self._encode(block.flatten(0, 1)).unflatten(0, block.shape[:2]), state)
            logits.append(hidden.relu() @ self.final_conv.weight.flatten() + self.final_conv.bias)
        return torch.cat(logits, 1).sigmoid()

    @property
    def _block_chunks(self) -> int:
        return block_size(8 * CHUNK, self.window.device)

    def _encode(self, chunks: Tensor) -> Tensor:
        """Chunks with their context [N, samples] to the LSTM's inputs [N, 128]."""
        frames = pad(chunks, (0, _CONTEXT), "reflect").unfold(1, _FFT_SIZE, _FFT_HOP)
        spectra = torch.fft.rfft(frames * self.window)
        values = (spectra.real.square() + spectra.imag.square()).sqrt()
        for convolution in (self.conv1, self.conv2, self.conv3, self.conv4):
            values = _convolve(convolution, values).relu_()
        return values[:, 0]


def _convolve(convolution: nn.Conv1d, values: Tensor) -> Tensor:
    """The convolution of [N, frames, channels] as one matrix product, which is much faster for so few frames."""
    taps = pad(values, (0, 0, 1, 1)).flatten(1).unfold(1, 3 * values.shape[2], convolution.stride[0] * values.shape[2])
    return nn.functional.linear(taps.contiguous(), convolution.weight.mT.flatten(1), convolution.bias)


def _standardize_level(samples: Tensor) -> None:
    """Remove the offset of [samples] and scale them to the standard level, in place."""
    if len(samples):
        samples -= samples.mean()
        samples /= samples.abs().max().clamp_min(1e-30)  # The squares below then neither overflow nor vanish.
        powers = pad(samples, (0, -len(samples) % CHUNK)).view(-1, CHUNK).square().mean(1)
        loudest = avg_pool1d(powers[None], min(_LEVEL_CHUNKS, len(powers)), 1).max()
        samples *= _LOUDEST_RMS / loudest.sqrt().clamp_min(1e-10)
