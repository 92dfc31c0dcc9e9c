"""Telling speech from other sound: Silero's probabilities, without held notes, as one decision per 10 ms.

The thresholds were chosen on the development sets, recorded sounds, and synthetic tones and music.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d, normalize, pad

from ivector_torch.core.frames import similar_lengths
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size, send
from ivector_torch.core.parallel import map_blocks
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, SpeechDetector, decision_count
from ivector_torch.frontend.filters import resample_all
from ivector_torch.frontend.padded import real_frames, stacked
from ivector_torch.frontend.silero_network import CHUNK, RATE, Silero
from ivector_torch.kernels.spectra import magnitudes

_RUN_PROBABILITY, _PEAK_PROBABILITY = 0.1, 0.35  # Speech is a run above the first that reaches the second.
# A recording has speech if the mean probability over so many decisions reaches so much: a word, or a faint phrase.
_LEAST_EVIDENCE = {12: 0.85, 198: 0.18}
_MARGIN = 3  # Decisions added on each side of speech.

_NOTE_BINS = slice(6, 256)  # 94 to 4000 Hz in a transform of two chunks.
_NOTE_SMOOTHING = 4  # Harmonics are what stands above the mean of so many bins on each side.
_NOTE_LAG, _NOTE_SIMILARITY = 3, 0.9  # A note keeps its harmonics in place for 96 ms, and a voice hardly ever does.
# Where this share of so many chunks are notes, the changes between the notes are left out too.
_MELODY_SHARE, _MELODY_CHUNKS = 0.35, 17


class SileroDetector(SpeechDetector):
    """The result for a recording depends neither on its level nor on the other recordings in the batch.

    The network's weights come with the silero-vad package, so a stored model does not hold them.
    """

    placement: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("placement", torch.empty(0), persistent=False)  # follows .to()

    @fitting
    def speech_scores(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        """Probabilities, on the CPU."""
        like = self.placement.float()
        waveforms_at_rate = waveforms if rate == RATE else resample_all(waveforms, rate, RATE, like)
        counts = [math.ceil(len(waveform) / CHUNK) for waveform in waveforms_at_rate]

        def of_group(group: list[int]) -> Tensor:
            batch = stacked([waveforms_at_rate[i] for i in group], like, 0, max(1, counts[group[0]]) * CHUNK).float()
            lengths = send(torch.tensor([len(waveforms_at_rate[i]) for i in group]), like.device)
            batch /= torch.maximum(batch.amax(1), -batch.amin(1)).clamp_min(1e-30)[:, None]
            is_free = ~held_notes(batch, lengths)
            # Notes are muted first, because after music the network would miss the first seconds of speech.
            batch.unflatten(1, (-1, CHUNK)).mul_(is_free[..., None].to(batch))
            return _network(like.device)(batch, lengths) * is_free

        groups, found = similar_lengths(counts, block_size(CHUNK, like.device)), dict[int, Tensor]()
        for group, probabilities in zip(groups, list(map_blocks(of_group, groups, like.device)), strict=True):
            found.update(zip(group, probabilities.cpu(), strict=True))
        step, scores = RATE // DECISIONS_PER_SECOND, []
        for position, (waveform, count) in enumerate(zip(waveforms, counts, strict=True)):
            chunks = (np.arange(decision_count(len(waveform), rate)) * step + step // 2) // CHUNK
            scores.append(torch.from_numpy(found[position].numpy()[np.minimum(chunks, count - 1)]))
        return scores

    def decide(self, scores: Tensor) -> Tensor:
        """On a few hundred values NumPy is ten times as fast as torch."""
        values = scores.numpy()
        sums = {size: _moving_sums(values, size) for size in _LEAST_EVIDENCE}
        if not any((sums[size] >= size * least).any() for size, least in _LEAST_EVIDENCE.items()):
            return torch.zeros(len(scores), dtype=torch.bool)
        possible = values > _RUN_PROBABILITY
        runs = np.cumsum(~possible)
        speech = possible & (np.bincount(runs, values > _PEAK_PROBABILITY) > 0)[runs]
        return torch.from_numpy(_moving_sums(speech, 2 * _MARGIN + 1) > 0)


@functools.cache
def _network(device: torch.device) -> Silero:
    with torch.inference_mode(False):
        return Silero().to(device).eval()  # while training, cuDNN would keep every step of the LSTM


def held_notes(batch: Tensor, lengths: Tensor) -> Tensor:
    """Which chunks of samples [B, chunks × CHUNK] are tones, hum or music. Silero takes some of those for a voice."""
    frames = pad(batch, (CHUNK // 2, CHUNK // 2)).unfold(1, 2 * CHUNK, CHUNK)
    window, blocks = torch.hann_window(2 * CHUNK, device=batch.device), []
    for block in frames.split(max(1, block_size(16 * CHUNK, batch.device) // len(batch)), 1):
        roots = magnitudes(torch.fft.rfft(block * window)[..., _NOTE_BINS]).sqrt_()
        blocks.append(normalize(roots - _local_means(roots, _NOTE_SMOOTHING), dim=2))
    harmonics, is_real = torch.cat(blocks, 1), real_frames((lengths + CHUNK - 1) // CHUNK, frames.shape[1])
    similarity = torch.linalg.vecdot(harmonics[:, _NOTE_LAG:], harmonics[:, :-_NOTE_LAG]) * is_real[:, _NOTE_LAG:]
    nearby = max_pool1d(pad(similarity, (_NOTE_LAG, 2 * _NOTE_LAG)), _NOTE_LAG + 1, 1)[:, : frames.shape[1]]
    held = nearby > _NOTE_SIMILARITY
    notes = avg_pool1d(pad(held.float(), (_MELODY_CHUNKS // 2, _MELODY_CHUNKS // 2)), _MELODY_CHUNKS, 1)
    return held | (notes > _MELODY_SHARE)


def _local_means(values: Tensor, reach: int) -> Tensor:
    """Over the neighbours within `reach` along the last dimension, of which the ends have fewer."""
    size = values.shape[-1]
    sums, positions = pad(values, (reach + 1, reach)).cumsum_(-1), torch.arange(size, device=values.device)
    return (sums[..., -size:] - sums[..., :size]).div_(
        positions.clamp_max(reach) + positions.flip(0).clamp_max(reach) + 1
    )


def _moving_sums(values: np.ndarray, size: int) -> np.ndarray:
    """The centred sums of [N], which count everything beyond the ends as 0."""
    margin = np.zeros(size // 2)
    sums = np.cumsum(np.concatenate([[0], margin, values, margin]))
    return sums[size:] - sums[:-size]
