"""Silero's voice activity detector as plain torch operations, with the weights of the silero-vad package."""

from importlib.metadata import distribution

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, pad

from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size
from ivector_torch.frontend.padded import real_frames
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.spectra import magnitudes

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
    def forward(self, batch: Tensor, lengths: Tensor) -> Tensor:
        """The probability of speech in each chunk of samples [B, chunks × CHUNK] at `RATE` with peaks of about 1.

        Each row is zero after its `lengths` [B] samples.
        """
        return self.probabilities(pad(_at_standard_level(batch, lengths), (_LEAD_CHUNKS * CHUNK, 0)))[:, _LEAD_CHUNKS:]

    def probabilities(self, batch: Tensor) -> Tensor:
        """The network itself, from samples [B, chunks × CHUNK] to probabilities [B, chunks]."""
        chunks = pad(batch, (_CONTEXT, 0)).unfold(1, _CONTEXT + CHUNK, CHUNK)
        blocks = chunks.split(max(1, self._block_chunks // len(batch)), 1)
        hidden, _ = self.lstm(torch.cat([self._encode(block) for block in blocks], 1))
        return (hidden.relu_() @ self.final_conv.weight.flatten() + self.final_conv.bias).sigmoid()

    @property
    def _block_chunks(self) -> int:
        return block_size(16 * CHUNK, self.window.device)

    def _encode(self, chunks: Tensor) -> Tensor:
        """Chunks with their context [B, N, samples] to the LSTM's inputs [B, N, 128]."""
        reflected = torch.cat([chunks, chunks[..., -_CONTEXT - 1 : -1].flip(2)], 2).flatten(0, 1)
        values = magnitudes(torch.fft.rfft(reflected.unfold(1, _FFT_SIZE, _FFT_HOP) * self.window))
        for convolution in (self.conv1, self.conv2, self.conv3, self.conv4):
            values = _convolve(convolution, values).relu_()
        return values[:, 0].unflatten(0, chunks.shape[:2])


def _convolve(convolution: nn.Conv1d, values: Tensor) -> Tensor:
    """The convolution of [N, frames, channels], as a product for each of the few frames, without its padding."""
    frames, taps, outputs = values.shape[1], convolution.weight.permute(2, 1, 0).contiguous(), []
    for centre in range(0, frames, convolution.stride[0]):
        first, end = max(0, centre - 1), min(frames, centre + 2)
        outputs.append(
            matmul(values[:, first:end].flatten(1), taps[first + 1 - centre : end + 1 - centre].flatten(0, 1))
        )
    return torch.stack(outputs, 1).add_(convolution.get_parameter("bias"))


def _at_standard_level(batch: Tensor, lengths: Tensor) -> Tensor:
    """The rows [B, chunks × CHUNK] without their offsets, and scaled to the standard level."""
    counts, chunks = (lengths + CHUNK - 1) // CHUNK, batch.unflatten(1, (-1, CHUNK))
    means = batch.sum(1, keepdim=True) / lengths.clamp_min(1)[:, None]
    centred = chunks - means[..., None]
    centred *= real_frames(lengths // CHUNK, chunks.shape[1])[..., None].to(centred)
    # Only the last chunk of a row is partly real.
    rows, last = torch.arange(len(batch), device=batch.device), (counts - 1).clamp_min(0)
    centred[rows, last] = (chunks[rows, last] - means) * real_frames(lengths - last * CHUNK, CHUNK)
    sums = avg_pool1d(pad(centred.norm(dim=2).square(), (0, _LEVEL_CHUNKS - 1)), _LEVEL_CHUNKS, 1) * _LEVEL_CHUNKS
    loudest = sums.amax(1) / (CHUNK * counts.clamp(1, _LEVEL_CHUNKS))
    return centred.mul_((_LOUDEST_RMS / loudest.sqrt().clamp_min(1e-10))[:, None, None]).flatten(1)
