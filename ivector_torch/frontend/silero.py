"""Telling speech from other sound: Silero's network as plain torch operations, and its decision for every 10 ms.

The thresholds were chosen on the development sets, recorded sounds, and synthetic tones and music.
"""

import functools
import math
from collections.abc import Callable, Sequence
from importlib.metadata import distribution

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, max_pool1d, normalize, pad

from ivector_torch.core.frames import map_groups, similar_lengths
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size, send
from ivector_torch.core.model import placement
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, SpeechDetector, decision_count, on_host
from ivector_torch.frontend.filters import resample_all
from ivector_torch.frontend.padded import real_frames, stacked
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.signals import frame_spectra, magnitudes

RATE = 16000
CHUNK = 512  # The network gives one probability for every 512 samples, which is 32 ms.
_CONTEXT = 64  # It also sees this many samples before each chunk.
_FFT_SIZE, _FFT_HOP = 256, 128
_WEIGHTS = "silero_vad/data/silero_vad_16k.safetensors"
# Every recording is scaled so that its loudest quarter of a second has this level. Of 0.03, 0.1 and 0.3, this one
# missed the least reverberant speech in the development sets.
_LOUDEST_RMS = 0.3
_LEVEL_CHUNKS = 8
# Silence is put first, because the network can miss speech that has begun before it listens. One chunk is only context.
_LEAD_CHUNKS = 3
_LSTM_STEPS = 2**15  # at a time. cuDNN fails on 2**16, which is 35 minutes.

_RUN_PROBABILITY, _PEAK_PROBABILITY = 0.1, 0.35  # Speech is a run above the first that reaches the second.
# A recording has speech if the mean probability over so many decisions reaches so much: a word, or a faint phrase.
_LEAST_EVIDENCE = {12: 0.85, 198: 0.18}
_MARGIN = 3  # Decisions added on each side of speech.

_NOTE_BINS = slice(6, 256)  # 94 to 4000 Hz in a transform of two chunks.
_NOTE_SMOOTHING = 4  # Harmonics are what stands above the mean of so many bins on each side.
_NOTE_LAG, _NOTE_SIMILARITY = 3, 0.9  # A note keeps its harmonics in place for 96 ms, and a voice hardly ever does.
# Where this share of so many chunks are notes, the changes between the notes are left out too.
_MELODY_SHARE, _MELODY_CHUNKS = 0.35, 17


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
        for name in (f"conv{layer}.weight" for layer in range(1, 5)):  # in memory as `_convolve` reads them
            weights[name] = weights[name].permute(2, 1, 0).contiguous().permute(2, 1, 0)
        self.load_state_dict(weights, assign=True)
        self.register_buffer("window", torch.hann_window(_FFT_SIZE, dtype=torch.float32), persistent=False)
        self.requires_grad_(False)

    @fitting
    def forward(self, chunks: Tensor) -> Tensor:
        """The probability of speech [B, N] in samples [B, N, CHUNK] at `RATE`. A row's first chunk is only context."""
        state, logits = None, []
        for inputs in _map_chunks(self._encode, chunks, _CONTEXT, 0)[:, 1:].split(_LSTM_STEPS, 1):
            hidden, state = self.lstm(inputs, state)
            logits.append(hidden.relu() @ self.final_conv.weight.flatten() + self.final_conv.bias)
        return pad(torch.cat(logits, 1).sigmoid(), (1, 0))

    def _encode(self, chunks: Tensor) -> Tensor:
        """Chunks with their context [N, samples] to the LSTM's inputs [N, 128]."""
        reflected = torch.cat([chunks, chunks[:, -_CONTEXT - 1 : -1].flip(1)], 1)
        values = magnitudes(frame_spectra(reflected.unfold(1, _FFT_SIZE, _FFT_HOP) * self.window))
        for convolution in (self.conv1, self.conv2, self.conv3, self.conv4):
            values = _convolve(convolution, values).relu_()
        return values[:, 0]


def _map_chunks(function: Callable[[Tensor], Tensor], chunks: Tensor, before: int, after: int) -> Tensor:
    """What `function` makes of each chunk of [B, N, CHUNK] with some samples before and after it, as [B, N, K].

    The rows are read as one signal, so that all blocks but one have the same shape. Its two end chunks get zeros.
    """
    windows = chunks.flatten()[CHUNK - before : after - CHUNK].unfold(0, before + CHUNK + after, CHUNK)
    blocks = [function(block) for block in windows.split(block_size(8 * windows.shape[1], chunks.device))]
    end = torch.zeros_like(blocks[0][:1])
    return torch.cat([end, *blocks, end]).unflatten(0, chunks.shape[:2])


def _convolve(convolution: nn.Conv1d, values: Tensor) -> Tensor:
    """The convolution of [N, frames, channels], as a product for each of the few frames, without its padding."""
    frames, taps, outputs = values.shape[1], convolution.weight.permute(2, 1, 0), []
    for centre in range(0, frames, convolution.stride[0]):
        first, end = max(0, centre - 1), min(frames, centre + 2)
        weights = taps[first + 1 - centre : end + 1 - centre].flatten(0, 1)
        outputs.append(matmul(values[:, first:end].flatten(1), weights))
    return torch.stack(outputs, 1).add_(convolution.get_parameter("bias"))


def _set_standard_level(chunks: Tensor, lengths: Tensor) -> None:
    """Remove the offset from the first `lengths` [B] samples of each row of [B, N, CHUNK], and scale them."""
    means, whole = chunks.sum((1, 2))[:, None] / lengths.clamp_min(1)[:, None], lengths // CHUNK
    chunks -= (means * real_frames(whole, chunks.shape[1]))[..., None]
    chunks[torch.arange(len(chunks), device=chunks.device), whole] -= means * real_frames(lengths % CHUNK, CHUNK)
    sums = avg_pool1d(pad(chunks.norm(dim=2).square(), (0, _LEVEL_CHUNKS - 1)), _LEVEL_CHUNKS, 1) * _LEVEL_CHUNKS
    loudest = sums.amax(1) / (CHUNK * ((lengths + CHUNK - 1) // CHUNK).clamp(1, _LEVEL_CHUNKS))
    chunks *= (_LOUDEST_RMS / loudest.sqrt().clamp_min(1e-10))[:, None, None]


class SileroDetector(SpeechDetector):
    """The result for a recording depends neither on its level nor on the other recordings in the batch.

    The network's weights come with the silero-vad package, so a stored model does not hold them.
    """

    placement: Tensor = placement()

    @fitting
    def speech_scores(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        """Probabilities, on the CPU."""
        like = self.placement.float()
        waveforms_at_rate = waveforms if rate == RATE else resample_all(waveforms, rate, RATE, like)
        counts = [math.ceil(len(waveform) / CHUNK) for waveform in waveforms_at_rate]

        def of_group(group: list[int]) -> Tensor:
            members, width = [waveforms_at_rate[i] for i in group], (_LEAD_CHUNKS + counts[group[0]] + 1) * CHUNK
            rows = stacked(members, like, _LEAD_CHUNKS * CHUNK, width).float()
            rows /= torch.maximum(rows.amax(1), -rows.amin(1)).clamp_min(1e-30)[:, None]
            chunks, lengths = rows.unflatten(1, (-1, CHUNK)), send(torch.tensor(list(map(len, members))), like.device)
            harmonics = _map_chunks(_harmonics, chunks, CHUNK // 2, CHUNK // 2)
            is_free = ~_held_notes(harmonics[:, _LEAD_CHUNKS:], lengths)
            # Notes are muted first, because after music the network would miss the first seconds of speech.
            _set_standard_level(chunks[:, _LEAD_CHUNKS:].mul_(is_free[..., None].to(chunks)), lengths)
            return _network(like.device)(chunks)[:, _LEAD_CHUNKS:] * is_free

        def per_decision(probabilities: Tensor, waveform: Tensor, count: int) -> Tensor:
            step = RATE // DECISIONS_PER_SECOND
            chunks = (np.arange(decision_count(len(waveform), rate)) * step + step // 2) // CHUNK
            return torch.from_numpy(probabilities.numpy()[np.minimum(chunks, count - 1)])

        rows = map_groups(of_group, similar_lengths(counts, block_size(CHUNK, like.device)), like.device)
        return list(map(per_decision, on_host(rows), waveforms, counts))

    def decide(self, scores: Tensor) -> Tensor:
        """On a few hundred values NumPy is ten times as fast as torch."""
        values = scores.numpy()
        sums = ((np.convolve(values, np.ones(size)), size * mean) for size, mean in _LEAST_EVIDENCE.items())
        if not (len(values) and any(running.max() >= least for running, least in sums)):
            return torch.zeros(len(scores), dtype=torch.bool)
        possible = values > _RUN_PROBABILITY
        runs = np.cumsum(~possible)
        speech = possible & (np.bincount(runs, values > _PEAK_PROBABILITY) > 0)[runs]
        return torch.from_numpy(np.convolve(speech, np.ones(2 * _MARGIN + 1))[_MARGIN:-_MARGIN] > 0)


@functools.cache
def _network(device: torch.device) -> Silero:
    with torch.inference_mode(False):
        return Silero().to(device).eval()  # while training, cuDNN would keep every step of the LSTM


def _harmonics(windows: Tensor) -> Tensor:
    """The fine structure of the spectra of [N, samples], as unit vectors."""
    window = torch.hann_window(windows.shape[1], device=windows.device)
    roots = magnitudes(frame_spectra(windows * window)[:, _NOTE_BINS]).sqrt_()
    bins, reach = roots.shape[1], _NOTE_SMOOTHING
    sums, positions = pad(roots, (reach + 1, reach)).cumsum_(1), torch.arange(bins, device=roots.device)
    neighbours = positions.clamp_max(reach) + positions.flip(0).clamp_max(reach) + 1  # fewer at the ends
    return normalize(roots.addcdiv_(sums[:, :bins] - sums[:, -bins:], neighbours))


def _held_notes(harmonics: Tensor, lengths: Tensor) -> Tensor:
    """Which chunks [B, N] are tones, hum or music, by their `harmonics`. Silero takes some of those for a voice."""
    is_real = real_frames((lengths + CHUNK - 1) // CHUNK, harmonics.shape[1])
    similarity = torch.linalg.vecdot(harmonics[:, _NOTE_LAG:], harmonics[:, :-_NOTE_LAG]) * is_real[:, _NOTE_LAG:]
    nearby = max_pool1d(pad(similarity, (_NOTE_LAG, 2 * _NOTE_LAG)), _NOTE_LAG + 1, 1)[:, : harmonics.shape[1]]
    held = nearby > _NOTE_SIMILARITY
    notes = avg_pool1d(pad(held.float(), (_MELODY_CHUNKS // 2, _MELODY_CHUNKS // 2)), _MELODY_CHUNKS, 1)
    return held | (notes > _MELODY_SHARE)
