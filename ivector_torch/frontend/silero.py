"""Telling speech from other sound: Silero's probabilities, without held notes, as one decision per 10 ms.

The thresholds were chosen on the development sets, recorded sounds, and synthetic tones and music.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d, normalize, pad

from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size, send
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, SpeechDetector, decision_count
from ivector_torch.frontend.filters import resample
from ivector_torch.frontend.padded import widen
from ivector_torch.frontend.silero_network import CHUNK, RATE, Silero

_RUN_PROBABILITY, _PEAK_PROBABILITY = 0.1, 0.35  # Speech is a run above the first that reaches the second.
# A recording has speech if the mean probability over so many decisions reaches so much: a word, or a faint phrase.
_LEAST_EVIDENCE = {12: 0.85, 198: 0.18}
_MARGIN = 3  # Decisions added on each side of speech.

_NOTE_BINS = slice(6, 256)  # 94 to 4000 Hz in a transform of two chunks.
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
        device = self.placement.device
        resampled = [resample(send(waveform, device).float(), rate, RATE) for waveform in waveforms]
        notes = [held_notes(samples) for samples in resampled]
        # Notes are muted first, because after music the network would miss the first seconds of speech.
        muted = [s * ~held.repeat_interleave(CHUNK)[: len(s)] for s, held in zip(resampled, notes, strict=True)]
        step, scores = RATE // DECISIONS_PER_SECOND, []
        for waveform, held, probabilities in zip(waveforms, notes, _network(device)(muted), strict=True):
            chunks = (torch.arange(decision_count(len(waveform), rate)) * step + step // 2) // CHUNK
            scores.append((probabilities * ~held.cpu())[chunks.clamp_max(len(held) - 1)])
        return scores

    def decide(self, scores: Tensor) -> Tensor:
        if not len(scores) or all(_moving_mean(scores, size).max() < least for size, least in _LEAST_EVIDENCE.items()):
            return torch.zeros(len(scores), dtype=torch.bool)
        possible = scores > _RUN_PROBABILITY
        runs = (~possible).cumsum(0)
        return widen((possible & torch.isin(runs, runs[scores > _PEAK_PROBABILITY]))[None], _MARGIN)[0]


@functools.cache
def _network(device: torch.device) -> Silero:
    with torch.inference_mode(False):
        return Silero().to(device)


def held_notes(samples: Tensor) -> Tensor:
    """Which chunks of the samples are tones, hum or music. Silero takes some of those for a voice."""
    if not len(samples):
        return samples.new_zeros(0, dtype=torch.bool)
    frames = pad(samples, (CHUNK // 2, CHUNK // 2 + -len(samples) % CHUNK)).unfold(0, 2 * CHUNK, CHUNK)
    window = torch.hann_window(2 * CHUNK, device=samples.device) / samples.abs().max().clamp_min(1e-30)
    step, similarities = block_size(8 * CHUNK, samples.device), []
    for start in range(0, len(frames), step):
        spectra = torch.fft.rfft(frames[start : start + step + _NOTE_LAG] * window)[:, _NOTE_BINS]
        roots = (spectra.real.square() + spectra.imag.square()).sqrt().sqrt()
        harmonics = normalize(roots - avg_pool1d(roots, 9, 1, 4, count_include_pad=False))
        similarities.append((harmonics[_NOTE_LAG:] * harmonics[:-_NOTE_LAG]).sum(1))
    similarity = pad(torch.cat(similarities), (_NOTE_LAG, _NOTE_LAG))
    held = max_pool1d(similarity[None], _NOTE_LAG + 1, 1)[0, : len(frames)] > _NOTE_SIMILARITY
    return held | (_moving_mean(held.float(), _MELODY_CHUNKS)[: len(held)] > _MELODY_SHARE)


def _moving_mean(values: Tensor, size: int) -> Tensor:
    """The centred means of [N], which count everything beyond the ends as 0."""
    return avg_pool1d(pad(values, (size // 2, size // 2))[None], size, 1)[0]
