"""Deciding once, for a whole recording, where it holds speech: by energy, or by Silero's network.

The functions on the running noise floor take padded batches, with levels [B, T] in decibels. Silero's network runs as
plain torch operations. Its thresholds were chosen on the development sets, recorded sounds, and synthetic tones and
music.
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
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.frames import map_groups, similar_lengths
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import block_size, round_up, send, send_all
from ivector_torch.core.model import Model, placement, require
from ivector_torch.frontend import padded
from ivector_torch.frontend.filters import resample_all
from ivector_torch.frontend.padded import real_frames, stacked
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.signals import frame_spectra, magnitudes

_FLOOR_STEP = 25  # frames between updates of the noise floor
_FLOOR_REACH = 10  # steps on each side: the floor is the minimum over about 5 s
_DYNAMIC_RANGE_DB = 60.0  # anything further below the loudest frame is not speech
_SMOOTHING = 5  # frames, in noise subtraction
_LEAST_GAIN = 0.1  # of noise subtraction
DECISIONS_PER_SECOND = 100
_LEVEL_STEPS = 3  # a level is taken over 30 ms, about the length of a frame
SILERO_RATE = 16000
CHUNK = 512  # Silero's network gives one probability for every 512 samples, which is 32 ms.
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


def noise_floor(values: Tensor, lengths: Tensor) -> Tensor:
    """The running minimum of [B, T, bands]."""
    frames = values.shape[1]
    positions = torch.arange(round_up(frames, _FLOOR_STEP), device=values.device)
    filled = padded.take_frames(values, positions.minimum(lengths[:, None] - 1).clamp_min(0))  # the last frame repeats
    steps = filled.unflatten(1, (-1, _FLOOR_STEP)).amin(2)
    floor = -max_pool1d(-steps.mT, 2 * _FLOOR_REACH + 1, 1, _FLOOR_REACH).mT
    return padded.take_frames(floor, (positions[:frames] // _FLOOR_STEP).expand(len(values), -1))


def subtract_noise(bands: Tensor, lengths: Tensor, strength: float) -> Tensor:
    """Spectral subtraction on powers [B, T, bands], as a gain that follows their moving average."""
    frames, extended = bands.shape[1], padded.repeat_edges(bands, lengths, _SMOOTHING // 2)
    smooth = extended[:, :frames] + extended[:, 1 : 1 + frames]
    for lag in range(2, _SMOOTHING):
        smooth += extended[:, lag : lag + frames]
    share = (noise_floor(smooth, lengths) / smooth).clamp_max(1)
    return bands * torch.rsub(share, 1, alpha=strength).clamp_min(_LEAST_GAIN)


def detect_speech(levels: Tensor, lengths: Tensor, margin_db: float, hangover: int) -> Tensor:
    """Frames that stand `margin_db` above a running noise floor, and `hangover` frames around them.

    A recording with less contrast than twice the margin keeps the frames within the margin of its loudest.
    """
    real = padded.real_frames(lengths, levels.shape[1])
    levels = levels.masked_fill(~real, -math.inf)
    loudest = levels.amax(1, keepdim=True)
    floor = noise_floor(levels[..., None], lengths)[..., 0]
    threshold = (floor + margin_db).minimum(loudest - margin_db).maximum(loudest - _DYNAMIC_RANGE_DB)
    return padded.widen(levels >= threshold, hangover) & real


def drop_quietest(levels: Tensor, keep: Tensor, share: float) -> Tensor:
    """Take the quietest `share` of each row's kept frames out of `keep`."""
    order = levels.masked_fill(~keep, math.inf).argsort(dim=1, stable=True)
    dropped = padded.real_frames((keep.sum(1) * share).long(), levels.shape[1])
    return keep & ~torch.empty_like(keep).scatter_(1, order, dropped)


def decision_count(samples: int, rate: int) -> int:
    return math.ceil(samples * DECISIONS_PER_SECOND / rate)


def on_host(decisions: Sequence[Tensor]) -> list[Tensor]:
    """The recordings' decisions on the CPU, after one wait for the device."""
    return send_all(decisions, torch.device("cpu"))


class SpeechDetector(Model):
    """It works in two steps, so that a long recording can be scored piece by piece and still be decided as a whole."""

    def speech_scores(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        """For each waveform, a row for every 10 ms that has begun."""
        raise NotImplementedError

    def decide(self, scores: Tensor) -> Tensor:
        """Which rows of one recording's scores are speech."""
        raise NotImplementedError

    def forward(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        return [self.decide(scores) for scores in self.speech_scores(waveforms, rate)]


class EnergyDetector(SpeechDetector):
    """Speech is what stands `margin_db` above a running noise floor, and `hangover` steps of 10 ms around that."""

    margin_db: float = 6.0
    hangover: int = 10
    placement: Tensor = placement()

    def speech_scores(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        """Levels in decibels."""
        return self._in_groups(waveforms, rate, lambda levels: levels)

    def decide(self, scores: Tensor) -> Tensor:
        return self._decide_rows(scores[None])[0] if len(scores) else scores.bool()

    def forward(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        return self._in_groups(waveforms, rate, self._decide_rows)

    @fitting
    def _in_groups(self, waveforms: Sequence[Tensor], rate: int, finish: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Each waveform's part of what `finish` makes of the levels of a group of them."""
        sizes, device = [len(waveform) for waveform in waveforms], self.placement.device
        groups = similar_lengths(sizes, block_size(16, device))
        rows = map_groups(lambda group: finish(self._levels([waveforms[i] for i in group], rate)), groups, device)
        return [row[: decision_count(size, rate)] for row, size in zip(rows, sizes, strict=True)]

    def _levels(self, waveforms: Sequence[Tensor], rate: int) -> Tensor:
        """[B, T], with −∞ for padding."""
        like, step = self.placement.float(), rate // DECISIONS_PER_SECOND
        steps = [math.ceil(len(waveform) / step) for waveform in waveforms]
        counts = [decision_count(len(waveform), rate) for waveform in waveforms]
        samples = padded.stacked(waveforms, like, 0, max(1, *steps) * step).float()
        energies = torch.linalg.vector_norm(samples.unflatten(1, (-1, step)), dim=2).square()
        powers = pad(energies, (1, 1)).unfold(1, _LEVEL_STEPS, 1).mean(2)
        powers *= padded.full_scales(waveforms, like.device).square() / step
        if rate % DECISIONS_PER_SECOND:  # 10 ms are no whole number of samples, so there are more steps than decisions.
            nearest = [torch.linspace(0, max(0, last - 1), count) for last, count in zip(steps, counts, strict=True)]
            powers = powers.gather(1, send(pad_sequence(nearest, batch_first=True).round().long(), like.device))
        is_real = padded.real_frames(send(torch.tensor(counts), like.device), powers.shape[1])
        return (10 * powers.log10()).where(is_real, -math.inf)

    def _decide_rows(self, levels: Tensor) -> Tensor:
        audible = levels.isfinite()  # digital silence would set the noise floor
        order = padded.kept_first(audible)
        speech = detect_speech(levels.gather(1, order), audible.sum(1), self.margin_db, self.hangover)
        return torch.empty_like(speech).scatter_(1, order, speech)

    def _check_stored(self) -> None:
        require(0 <= self.hangover <= 10_000 and self.margin_db >= 0, "the detector is out of range")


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
        """The probability of speech [B, N] in samples [B, N, CHUNK] at 16 kHz. A row's first chunk is only context."""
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
        waveforms_at_rate = waveforms if rate == SILERO_RATE else resample_all(waveforms, rate, SILERO_RATE, like)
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
            step = SILERO_RATE // DECISIONS_PER_SECOND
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
