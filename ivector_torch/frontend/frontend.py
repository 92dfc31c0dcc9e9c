"""The whole front end: waveforms in, normalised speech frames out."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames, similar_lengths
from ivector_torch.core.linalg import kernel
from ivector_torch.core.memory import block_size, send, shrinking
from ivector_torch.core.model import Model
from ivector_torch.core.parallel import map_blocks
from ivector_torch.frontend import normalize
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, EnergyDetector, SpeechDetector
from ivector_torch.frontend.mfcc import Analysis, Layout, band_powers, design_analysis, to_cepstra
from ivector_torch.frontend.options import FrontendOptions
from ivector_torch.frontend.padded import add_deltas, kept_first, real_frames, take_frames, widen
from ivector_torch.frontend.speech import detect_speech, drop_quietest, subtract_noise

SILENCE_POWER = 1e-10  # relative to the squared peak: below what 16 bits can hold


class PaddedFrames(NamedTuple):
    values: Tensor  # [B, T, D]
    lengths: Tensor  # [B]: how many frames of each row are real
    times: Tensor  # [B, T], in seconds


class BaseFrontend(Model):
    """Batching by length, around a subclass's `padded`."""

    placement: Tensor

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        self.register_buffer("placement", torch.empty(0), persistent=False)  # follows .to()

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

    @shrinking
    @kernel
    def forward(self, waveforms: Sequence[Tensor] | Tensor, speech: Sequence[Tensor] | None = None) -> Frames:
        """Features of mono waveforms at `sample_rate`. One without sound gives no frames.

        `speech` holds a `SpeechDetector`'s decisions for each waveform. Without it the front end decides by itself.
        """
        waveforms = list(waveforms)
        if any(waveform.dim() != 1 for waveform in waveforms):
            raise InputError("the front end takes a list of [samples] waveforms, or one [batch, samples] tensor")

        def padded(group: list[int]) -> PaddedFrames:
            return self.padded([waveforms[i] for i in group], None if speech is None else [speech[i] for i in group])

        return self._in_groups([len(waveform) for waveform in waveforms], 2, padded)

    def _in_groups(self, sizes: list[int], item_bytes: int, padded: Callable[[list[int]], PaddedFrames]) -> Frames:
        device = self.placement.device
        if not sizes:
            return Frames(self.placement.new_empty(0, self.dimension), torch.zeros(0, dtype=torch.long), self.placement)
        groups = similar_lengths(sizes, block_size(item_bytes, device))
        batches = list(map_blocks(padded, groups, device))
        lengths = torch.cat([batch.lengths for batch in batches]).tolist()  # the only wait for the device
        rows = (row for batch in batches for row in zip(batch.values, batch.times, strict=True))
        found = dict(zip((i for group in groups for i in group), zip(rows, lengths, strict=True), strict=True))
        in_order = [found[i] for i in range(len(sizes))]
        values, times = (torch.cat([row[part][:length] for row, length in in_order]) for part in (0, 1))
        return Frames(values, torch.tensor([length for _, length in in_order]), times)


def speech_at(times: Tensor, speech: Sequence[Tensor]) -> Tensor:
    """A detector's decisions at the frames' times [B, T]."""
    decisions = send(pad_sequence(list(speech), batch_first=True), times.device)
    return decisions.gather(1, (times * DECISIONS_PER_SECOND).long().clamp_max(decisions.shape[1] - 1))


class Frontend(BaseFrontend):
    """Cepstra with their deltas. The level of a waveform does not matter to it."""

    options: FrontendOptions

    def __init__(self, options: FrontendOptions | None = None) -> None:
        super().__init__(options=options or FrontendOptions())
        design_analysis(self.options, self.sample_rate, self.placement)  # refuses bands that do not fit the rate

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
        return self.derived("analysis", lambda: design_analysis(self.options, self.sample_rate, self.placement))

    @property
    def own_detector(self) -> SpeechDetector | None:
        options = self.options
        detector = EnergyDetector(options.speech_margin_db, round(options.hangover * options.hop_ms / 10))
        return detector.to(self.placement.device) if options.detect_speech else None

    def padded(self, waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None = None) -> PaddedFrames:
        options, analysis = self.options, self.analysis
        sizes = [len(waveform) for waveform in waveforms]
        layout = Layout.of(sizes, analysis)
        bands, power = band_powers(self._laid_out(waveforms, layout), layout, analysis)
        lengths = send(torch.tensor([analysis.frames_in(size) for size in sizes]), bands.device)

        # Digital silence, and frames that reach into it, go first: they would move the noise floor and the deltas.
        real = real_frames(lengths, power.shape[1])
        audible = real & ~widen(real & (power <= SILENCE_POWER), math.ceil(analysis.frame / analysis.hop))
        order, lengths = kept_first(audible), audible.sum(1)
        bands, levels = take_frames(bands, order), power.gather(1, order).log() * (10 / math.log(10))
        if options.denoise:
            bands = subtract_noise(bands, lengths, options.denoise)
        cepstra = to_cepstra(bands, analysis)

        keep = real_frames(lengths, power.shape[1])
        times = (order * analysis.hop + analysis.frame / 2) / self.sample_rate
        if speech is not None:
            keep &= speech_at(times, speech)
        elif options.detect_speech:
            keep = detect_speech(levels, lengths, options.speech_margin_db, options.hangover)
        if options.drop_quietest:
            keep = drop_quietest(levels, keep, options.drop_quietest)
        values = add_deltas(cepstra, lengths, options.deltas, options.delta_window)
        order, lengths = kept_first(keep), keep.sum(1)
        values, times = take_frames(values, order), times.gather(1, order)

        # c0 is relative to its mean whatever the normalisation: the recording level says nothing of the speaker.
        values[..., :1] -= normalize.utterance_mean(values[..., :1], lengths)
        steps = {
            "mean": normalize.subtract_mean,
            "sliding_mean": partial(normalize.subtract_sliding_mean, window=options.window),
            "warp": partial(normalize.warp, window=options.window),
            "mva": normalize.mva,
            "heq": normalize.equalize_histogram,
        }
        for step in options.normalize:
            values = steps[step](values, lengths)  # type: ignore[operator]
        return PaddedFrames(values, lengths, times)

    def _laid_out(self, waveforms: Sequence[Tensor], layout: Layout) -> Tensor:
        """The samples [hops, hop] on the device. 16-bit audio travels as it is, at half the bytes."""
        device = self.placement.device
        dtype = torch.int16 if all(waveform.dtype == torch.int16 for waveform in waveforms) else self.placement.dtype
        home = device if any(waveform.device == device for waveform in waveforms) else waveforms[0].device
        shape, pinned = (layout.starts + layout.overhang, self.analysis.hop), home != device and device.type == "cuda"
        samples = torch.zeros(shape, dtype=dtype, device=home, pin_memory=pinned)
        rows = layout.by_row(samples).flatten(1)
        for row, waveform in enumerate(waveforms):
            rows[row, 1 : 1 + len(waveform)] = send(waveform, home)
        return send(samples, device)
