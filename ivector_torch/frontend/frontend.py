"""The whole front end: waveforms in, normalised speech frames out."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ivector_torch.errors import InputError
from ivector_torch.frames import Frames, similar_lengths
from ivector_torch.frontend import normalize
from ivector_torch.frontend.mfcc import Analysis, Layout, band_powers, design_analysis, to_cepstra
from ivector_torch.frontend.options import FrontendOptions
from ivector_torch.frontend.padded import add_deltas, kept_first, real_frames, take_frames, widen
from ivector_torch.frontend.speech import detect_speech, drop_quietest, subtract_noise
from ivector_torch.linalg import kernel
from ivector_torch.memory import block_size, send, shrinking
from ivector_torch.model import Model
from ivector_torch.parallel import map_blocks

SILENCE_POWER = 1e-10  # relative to the squared peak: below what 16 bits can hold


class BaseFrontend(Model):
    """Batching by length, around a subclass's `padded`."""

    options: Any
    placement: Tensor

    def __init__(self, options: Any) -> None:
        super().__init__(options=options)
        self.register_buffer("placement", torch.empty(0), persistent=False)  # follows .to()

    @property
    def sample_rate(self) -> int:
        raise NotImplementedError

    def padded(self, waveforms: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Features [B, T, D] of one batch, and how many frames [B] of each row are real."""
        raise NotImplementedError

    @shrinking
    @kernel
    def forward(self, waveforms: Sequence[Tensor] | Tensor) -> Frames:
        """Features of mono waveforms at `sample_rate`. One without sound gives no frames."""
        waveforms = list(waveforms)
        if any(waveform.dim() != 1 for waveform in waveforms):
            raise InputError("the front end takes a list of [samples] waveforms, or one [batch, samples] tensor")
        return self._in_groups([len(w) for w in waveforms], 2, lambda group: self.padded([waveforms[i] for i in group]))

    def _in_groups(
        self, sizes: list[int], item_bytes: int, padded: Callable[[list[int]], tuple[Tensor, Tensor]]
    ) -> Frames:
        device = self.placement.device
        if not sizes:
            return Frames(self.placement.new_empty(0, self.options.dimension), torch.zeros(0, dtype=torch.long))
        groups = similar_lengths(sizes, block_size(item_bytes, device))
        batches = list(map_blocks(padded, groups, device))
        lengths = torch.cat([kept for _, kept in batches]).tolist()  # the only wait for the device
        rows = (row for values, _ in batches for row in values)
        found = {i: row[:n] for i, row, n in zip((i for group in groups for i in group), rows, lengths, strict=True)}
        return Frames.pack([found[i] for i in range(len(sizes))])


class Frontend(BaseFrontend):
    """The level of a waveform does not matter to it."""

    options: FrontendOptions

    def __init__(self, options: FrontendOptions | None = None) -> None:
        super().__init__(options or FrontendOptions())
        design_analysis(self.options, self.sample_rate, self.placement)  # refuses bands that do not fit the rate

    @property
    def sample_rate(self) -> int:
        return self.options.sample_rate or 16000

    @property
    def analysis(self) -> Analysis:
        return self.derived("analysis", lambda: design_analysis(self.options, self.sample_rate, self.placement))

    def padded(self, waveforms: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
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
        if options.detect_speech:
            keep = detect_speech(levels, lengths, options.speech_margin_db, options.hangover)
        if options.drop_quietest:
            keep = drop_quietest(levels, keep, options.drop_quietest)
        values = add_deltas(cepstra, lengths, options.deltas, options.delta_window)
        values, lengths = take_frames(values, kept_first(keep)), keep.sum(1)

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
        return values, lengths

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
