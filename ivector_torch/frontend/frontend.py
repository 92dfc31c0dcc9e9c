"""The whole front end: waveforms in, normalised speech frames out. A user's own module can stand in for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames, similar_lengths
from ivector_torch.core.linalg import kernel
from ivector_torch.core.memory import block_size, round_up, send, shrinking
from ivector_torch.core.model import Model, placement, setting
from ivector_torch.core.options import Count, Fraction, NonNegative, Positive, option_set
from ivector_torch.core.parallel import map_blocks
from ivector_torch.frontend import detector, padded
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, EnergyDetector, SpeechDetector, on_host
from ivector_torch.frontend.filters import dct_matrix, filter_bank
from ivector_torch.frontend.padded import Normalization, PaddedFrames, real_frames, stacked
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.signals import frame_spectra, logarithms, powers

_SILENCE_POWER = 1e-10  # relative to the squared peak: below what 16 bits can hold
_MEL_FLOOR = 1e-7  # for a waveform with peak 1: about the quantisation noise of 16-bit audio
_FRAME_STEP = 128


@option_set
class FrontendOptions:
    # None: 16000, or 8000 if a quarter or more of the training or adaptation audio is below 16 kHz
    sample_rate: Annotated[int, Field(ge=4000, le=192000)] | None = None
    frame_ms: Annotated[float, Field(ge=5, le=200)] = 25.0  # the length of a frame
    hop_ms: Annotated[float, Field(ge=1, le=100)] = 10.0  # from one frame to the next
    preemphasis: Fraction = 0.97  # the share of the previous sample that is subtracted, which lifts the treble
    mel_bands: Annotated[int, Field(ge=1, le=4096)] = 30  # in the filter bank
    scale: Literal["mel", "linear"] = "mel"  # how the bands are spaced: mel or linear
    low_hz: NonNegative = 20.0  # where the lowest band starts
    high_hz: Positive | None = None  # where the highest band ends. None: 95% of half the sample rate
    denoise: Annotated[float, Field(ge=0, le=1e6)] = 0.0  # this many times each band's noise floor is subtracted
    cepstra: Count = 24  # per frame, with c0
    deltas: Annotated[int, Field(ge=0, le=3)] = 2  # orders of slopes over time to append
    delta_window: Annotated[int, Field(ge=1, le=100)] = 2  # frames on each side of a slope
    detect_speech: bool = True  # leave out the frames without speech
    speech_margin_db: NonNegative = 6.0  # how far speech stands above the noise floor, for detection by energy
    hangover: Annotated[int, Field(ge=0, le=10000)] = 10  # frames kept on each side of speech, when detecting by energy
    drop_quietest: Fraction = 0.0  # the share of the detected frames to leave out
    normalize: tuple[Normalization, ...] = ("mean",)  # steps from mean, sliding_mean, warp, mva and heq, in order
    window: Annotated[int, Field(ge=2, le=10000)] = 301  # frames, for sliding_mean and warp
    kind: Literal["native", "kaldi"] = "native"  # kaldi: Kaldi's own MFCCs, energy detector and sliding mean

    def __post_init__(self) -> None:
        if self.cepstra > self.mel_bands:
            raise ValueError(f"cepstra ({self.cepstra}) cannot exceed mel_bands ({self.mel_bands})")

    @property
    def dimension(self) -> int:
        return self.cepstra * (self.deltas + 1)


class BaseFrontend(Model):
    """Batching by length, around a subclass's `padded`."""

    placement: Tensor = placement()

    @property
    def sample_rate(self) -> int:
        raise NotImplementedError

    @property
    def dimension(self) -> int:
        raise NotImplementedError

    @property
    def hop_seconds(self) -> float:
        return 0.01

    @property
    def highest_frequency(self) -> float:
        """The top of the band that it reads, in hertz."""
        return self.sample_rate / 2

    @property
    def own_detector(self) -> SpeechDetector | None:
        """Decides as this front end does when it is given no decisions. None: it keeps every frame."""
        return None

    def padded(self, waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None = None) -> PaddedFrames:
        raise NotImplementedError

    def from_statics(self, statics: Sequence[Tensor], speech: Sequence[Tensor | None]) -> Frames:
        """From stored features [frames, statics], with a speech decision for each frame where there are any."""
        raise InputError("this model computes its own features from audio, so it cannot read feats.scp")

    def forward(self, waveforms: Sequence[Tensor] | Tensor, speech: Sequence[Tensor] | None = None) -> Frames:
        """Features of mono waveforms at `sample_rate`. One without sound gives no frames.

        `speech` holds a `SpeechDetector`'s decisions for each waveform. Without it the front end decides by itself.
        """
        return frames_of([self], list(waveforms), speech)[0]


@shrinking
@kernel
def frames_of(
    frontends: Sequence[BaseFrontend], waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None = None
) -> list[Frames]:
    """What each front end gives for the waveforms. Those that cut the same frames transform them once."""
    if any(waveform.dim() != 1 for waveform in waveforms):
        raise InputError("the front end takes a list of [samples] waveforms, or one [batch, samples] tensor")
    by_framing = defaultdict(list)
    for frontend in frontends:
        if isinstance(frontend, Frontend):
            by_framing[frontend.framing].append(frontend)

    def of_group(group: list[int]) -> list[PaddedFrames]:
        members = [waveforms[i] for i in group], None if speech is None else [speech[i] for i in group]
        shared: dict[BaseFrontend, PaddedFrames] = {}
        for sharing in by_framing.values():
            shared.update(zip(sharing, _cepstral_frames(sharing, *members), strict=True))
        return [shared.get(frontend) or frontend.padded(*members) for frontend in frontends]

    return in_groups(frontends, [len(waveform) for waveform in waveforms], 2, of_group) if frontends else []


def in_groups(
    frontends: Sequence[BaseFrontend], sizes: list[int], item_bytes: int, of_group: Callable[..., list[PaddedFrames]]
) -> list[Frames]:
    """`of_group` gives each front end's frames for some positions of similar size. They are packed in order again."""
    device = frontends[0].placement.device
    if not sizes:
        empty, no_lengths = frontends[0].placement, torch.zeros(0, dtype=torch.long)
        return [Frames(empty.new_empty(0, frontend.dimension), no_lengths, empty) for frontend in frontends]

    groups = similar_lengths(sizes, block_size(item_bytes, device))
    by_frontend = list(zip(*map_blocks(of_group, groups, device), strict=True))
    places = torch.tensor(list(chain(*groups))).argsort()  # of each position, among the rows of all groups

    def packed(batches: Sequence[PaddedFrames], lengths: Tensor) -> Frames:
        widths = torch.tensor([batch.values.shape[1] for batch in batches for _ in range(len(batch.values))])
        shifts = (widths.cumsum(0) - widths)[places] - (lengths.cumsum(0) - lengths)
        rows = send(shifts.repeat_interleave(lengths).add_(torch.arange(int(lengths.sum()))), device)
        values = torch.cat([batch.values.flatten(0, 1) for batch in batches]).index_select(0, rows)
        return Frames(values, lengths, torch.cat([batch.times.flatten() for batch in batches]).index_select(0, rows))

    # This is the only wait for the device.
    lengths = torch.cat([batch.lengths for batch in chain(*by_frontend)]).cpu().view(len(frontends), -1)
    return list(map(packed, by_frontend, lengths[:, places]))


def speech_at(times: Tensor, speech: Sequence[Tensor]) -> Tensor:
    """A detector's decisions at the frames' times [B, T]."""
    decisions = send(pad_sequence(on_host(speech), batch_first=True), times.device)
    return decisions.gather(1, (times * DECISIONS_PER_SECOND).long().clamp_max(decisions.shape[1] - 1))


class Analysis(NamedTuple):
    frame: int  # samples
    hop: int
    preemphasis: float
    window: Tensor  # [FFT size], zero after the frame
    filters: Tensor  # [bins, bands], up to the highest bin that a band covers
    dct: Tensor  # [bands, cepstra]


def _design_analysis(options: FrontendOptions, rate: int, like: Tensor) -> Analysis:
    frame, hop = round(rate * options.frame_ms / 1000), round(rate * options.hop_ms / 1000)
    size = 2 ** math.ceil(math.log2(frame))
    mel = filter_bank(
        options.mel_bands, options.low_hz, options.high_hz or 0.475 * rate, rate, size, options.scale == "linear"
    )
    window = pad(torch.hamming_window(frame, periodic=False, dtype=torch.float64), (0, size - frame))
    dct = dct_matrix(options.mel_bands, options.cepstra)
    used = mel[: int(mel.any(1).nonzero()[-1]) + 1].contiguous()
    return Analysis(frame, hop, options.preemphasis, window.to(like), used.to(like), dct.to(like))


def _band_powers(waveforms: Sequence[Tensor], analyses: Sequence[Analysis]) -> tuple[Tensor, Tensor, Tensor]:
    """The power in the bands of all analyses [B, over T, bands], the whole power [B, T], and the real frames [B].

    Each waveform is scaled to a peak of 1. The analyses differ only in their filters, so one transform serves them
    all. The batch is read as one signal, in blocks of the same few shapes whatever the lengths.
    """
    frame, hop, preemphasis, window, *_ = analyses[0]
    lengths, size = [max(0, (len(waveform) - frame) // hop + 1) for waveform in waveforms], len(window)
    bins = max(len(analysis.filters) for analysis in analyses)
    filters = torch.cat([pad(analysis.filters, (0, 0, 0, bins - len(analysis.filters))) for analysis in analyses], 1)
    # Each row starts with a zero and goes on to the end of its last FFT: the window does the zero-padding.
    frames, overhang = max(1, *lengths), math.ceil(size / hop)
    rows, used = stacked(waveforms, window, 1, (frames + overhang) * hop), len(waveforms) * (frames + overhang)
    peaks = torch.maximum(rows.amax(1).to(window), -rows.amin(1).to(window)).clamp_min(1e-20)
    samples, scales = rows.view(used, hop), peaks.reciprocal().repeat_interleave(frames + overhang)[:, None]
    blocks, step = [], round_up(block_size(10 * size, window.device), _FRAME_STEP)
    for start in range(0, used, step):
        count = min(step, round_up(used - start, _FRAME_STEP))
        hops = slice(start, start + count + overhang)
        scaled = samples[hops].to(window.dtype, copy=True).mul_(scales[hops]).flatten()
        scaled = pad(scaled, (0, (hops.stop - used) * hop)) if hops.stop > used else scaled
        raw = scaled.detach()[1:].unfold(0, frame, hop)[:count]
        power = torch.linalg.vector_norm(raw - raw.mean(1, keepdim=True), dim=1).square() / frame
        emphasised = torch.sub(scaled[1:], scaled[:-1], alpha=preemphasis)
        blocks.append([_filtered(emphasised.unfold(0, size, hop)[:count] * window, filters), power])
    bands, power = (torch.cat(column)[:used].unflatten(0, (len(rows), -1)) for column in zip(*blocks, strict=True))
    return bands, power[:, :frames], send(torch.tensor(lengths), window.device)


def _filtered(windowed: Tensor, filters: Tensor) -> Tensor:
    """One block's band powers. Its large temporaries end here, so the next block reuses memory that is in cache."""
    return matmul(powers(frame_spectra(windowed)[:, : len(filters)]), filters).add_(_MEL_FLOOR)


class Frontend(BaseFrontend):
    """Cepstra with their deltas. The level of a waveform does not matter to it."""

    options: FrontendOptions = setting(default=None)

    def __post_init__(self) -> None:
        self.options = self.options or FrontendOptions()
        _design_analysis(self.options, self.sample_rate, self.placement)  # refuses bands that do not fit the rate

    @property
    def sample_rate(self) -> int:
        return self.options.sample_rate or 16000

    @property
    def dimension(self) -> int:
        return self.options.dimension

    @property
    def hop_seconds(self) -> float:
        return self.options.hop_ms / 1000

    @property
    def highest_frequency(self) -> float:
        return self.options.high_hz or 0.475 * self.sample_rate

    @property
    def analysis(self) -> Analysis:
        return self._derived("analysis", lambda: _design_analysis(self.options, self.sample_rate, self.placement))

    @property
    def own_detector(self) -> SpeechDetector | None:
        options = self.options
        detector = EnergyDetector(options.speech_margin_db, round(options.hangover * options.hop_ms / 10))
        return detector.to(self.placement.device) if options.detect_speech else None

    @property
    def framing(self) -> Hashable:
        """Front ends that have it in common share their Fourier transform."""
        return self.sample_rate, self.options.frame_ms, self.options.hop_ms, self.options.preemphasis

    def padded(self, waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None = None) -> PaddedFrames:
        return _cepstral_frames([self], waveforms, speech)[0]

    def _features(self, powers: PaddedFrames, levels: Tensor, spoken: Tensor | None) -> PaddedFrames:
        """From the audible frames' band powers, their levels [B, T] in decibels, and a detector's decisions."""
        options, (bands, lengths, times) = self.options, powers
        if spoken is not None:
            keep = spoken
        elif options.detect_speech:
            keep = detector.detect_speech(levels, lengths, options.speech_margin_db, options.hangover)
        else:
            keep = real_frames(lengths, levels.shape[1])
        if options.drop_quietest:
            keep = detector.drop_quietest(levels, keep, options.drop_quietest)
        if options.denoise:
            bands = detector.subtract_noise(bands, lengths, options.denoise)
        cepstra = matmul(logarithms(bands).flatten(0, 1), self.analysis.dct).unflatten(0, bands.shape[:2])
        values = padded.add_deltas(cepstra, lengths, options.deltas, options.delta_window)
        values, lengths, times = PaddedFrames.kept(values, times, keep)

        # c0 is relative to its mean whatever the normalisation: the recording level says nothing of the speaker.
        values[..., :1] -= padded.utterance_mean(values[..., :1], lengths)
        for step in options.normalize:
            values = padded.normalized(values, lengths, step, options.window)
        return PaddedFrames(values, lengths, times)


def _cepstral_frames(
    frontends: Sequence[Frontend], waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None
) -> list[PaddedFrames]:
    """Of each of some front ends with the same framing."""
    all_bands, power, lengths = _band_powers(waveforms, [frontend.analysis for frontend in frontends])
    frame, hop, *_ = frontends[0].analysis
    # Digital silence, and frames that reach into it, go first: they would move the noise floor and the deltas.
    real = real_frames(lengths, power.shape[1])
    audible = real & ~padded.widen(real & (power <= _SILENCE_POWER), math.ceil(frame / hop))
    order, lengths = padded.kept_first(audible), audible.sum(1)
    levels = power.gather(1, order).log() * (10 / math.log(10))
    times = (order * hop + frame / 2) / frontends[0].sample_rate
    spoken = None if speech is None else real_frames(lengths, power.shape[1]) & speech_at(times, speech)
    of_each = padded.take_frames(all_bands, order).split([frontend.options.mel_bands for frontend in frontends], 2)
    return [
        frontend._features(PaddedFrames(bands, lengths, times), levels, spoken)
        for frontend, bands in zip(frontends, of_each, strict=True)
    ]


def call_module(module: nn.Module, waveform: Tensor, like: Tensor, dimensions: int, width: int | None = None) -> Tensor:
    """Pass one recording as [1, samples] with full scale at 1. Returns the result without its batch dimension.

    Recordings go one at a time, since padding would change what most modules compute.
    """
    samples = send(waveform, like.device).to(like.dtype) * padded.full_scale(waveform)
    with like.device if like.is_cuda else nullcontext():  # The module may rely on its host's default device.
        result = module(samples[None])
    if not (isinstance(result, Tensor) and result.dim() == dimensions + 1 and len(result) == 1):
        expected = "[1, frames, features]" if dimensions == 2 else "[1, dimension]"
        given = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"{type(module).__name__} must turn a waveform [1, samples] into {expected}, not {given}")
    if width not in (None, result.shape[-1]):
        what = "features" if dimensions == 2 else "dimensions"
        raise InputError(f"{type(module).__name__} gave {result.shape[-1]} {what}, and the model reads {width}")
    return result[0].to(like.dtype)


class ModuleFrontend(BaseFrontend):
    """`module` turns a waveform [1, samples] into evenly spaced frames [1, frames, features]."""

    module: nn.Module
    rate: int
    features: int

    @property
    def sample_rate(self) -> int:
        return self.rate

    @property
    def dimension(self) -> int:
        return self.features

    def padded(self, waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None = None) -> PaddedFrames:
        device = self.placement.device
        utterances = [call_module(self.module, waveform, self.placement, 2, self.features) for waveform in waveforms]
        values, lengths = pad_sequence(utterances, batch_first=True), torch.tensor(list(map(len, utterances)))
        hops = torch.tensor([len(waveform) / self.rate for waveform in waveforms]) / lengths.clamp_min(1)
        times = send((torch.arange(values.shape[1]) + 0.5) * hops[:, None], device)
        keep = real_frames(send(lengths, device), values.shape[1])
        return PaddedFrames.kept(values, times, keep if speech is None else keep & speech_at(times, speech))
