"""The front end of Kaldi's speaker recipes: MFCCs, an energy detector, deltas, a sliding mean, then selection."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool1d, embedding, pad
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import kernel
from ivector_torch.core.memory import block_size, send, send_all, spans
from ivector_torch.core.model import require
from ivector_torch.core.options import Count, NonNegative, option_set, validate
from ivector_torch.frontend import padded
from ivector_torch.frontend.detector import DECISIONS_PER_SECOND, SpeechDetector, decision_count
from ivector_torch.frontend.filters import dct_matrix, filter_bank
from ivector_torch.frontend.frontend import BaseFrontend, FrontendOptions, in_groups, speech_at
from ivector_torch.frontend.padded import PaddedFrames
from ivector_torch.kernels.products import matmul
from ivector_torch.kernels.signals import frame_spectra, logarithms, powers

_EPSILON = torch.finfo(torch.float32).eps
_FULL_SCALE = 32768.0  # Kaldi's levels are those of 16-bit integers


@option_set
class KaldiMfccOptions:
    """The options of compute-mfcc-feats, with its names and defaults. There is no dither, so results repeat."""

    sample_frequency: Annotated[int, Field(ge=4000, le=192000)] = 16000
    frame_length: Annotated[float, Field(ge=5, le=200)] = 25.0
    frame_shift: Annotated[float, Field(ge=1, le=100)] = 10.0
    preemphasis_coefficient: Annotated[float, Field(ge=0, le=1)] = 0.97
    remove_dc_offset: bool = True
    window_type: Literal["povey", "hamming", "hanning", "rectangular"] = "povey"
    round_to_power_of_two: bool = True
    snip_edges: bool = True
    num_mel_bins: Annotated[int, Field(ge=1, le=512)] = 23
    low_freq: NonNegative = 20.0
    high_freq: float = 0.0  # 0 or less counts down from half the sample rate
    num_ceps: Count = 13
    use_energy: bool = True
    energy_floor: Annotated[float, Field(ge=0, le=1e15)] = 0.0
    raw_energy: bool = True
    cepstral_lifter: NonNegative = 22.0


@option_set
class KaldiVadOptions:
    """The options of compute-vad."""

    vad_energy_threshold: float = 5.0
    vad_energy_mean_scale: NonNegative = 0.5
    vad_frames_context: Annotated[int, Field(ge=0, le=1000)] = 0
    vad_proportion_threshold: NonNegative = 0.6


@option_set
class KaldiFrontendOptions:
    statics: Count  # dimensions before the deltas
    mfcc: KaldiMfccOptions | None = None  # None: it reads only stored features
    vad: KaldiVadOptions | None = None  # None: it keeps every frame that no vad.scp rejects
    delta_order: Annotated[int, Field(ge=0, le=3)] = 2
    delta_window: Annotated[int, Field(ge=1, le=100)] = 2
    cmn_window: Annotated[int, Field(ge=0, le=10**9)] = 300  # 0: none

    @staticmethod
    def of(options: FrontendOptions) -> "KaldiFrontendOptions":
        """For `frontend.kind=kaldi`. What those keys do not set is as in Kaldi's VoxCeleb recipe."""
        usual, rate = FrontendOptions(), options.sample_rate or 16000
        for key in ("scale", "denoise", "drop_quietest", "speech_margin_db", "hangover"):
            if getattr(options, key) != getattr(usual, key):
                raise InputError(f"frontend.{key}: Kaldi's front end has no such option")
        if options.normalize not in ((), ("sliding_mean",)):
            raise InputError("frontend.normalize: Kaldi's front end takes [sliding_mean] or []")
        if not options.low_hz < (high_hz := options.high_hz or 0.95 * rate / 2) <= rate / 2:
            raise InputError(f"frontend.low_hz and frontend.high_hz must give a band below {rate / 2:g} Hz")
        mfcc = {
            "sample_frequency": rate,
            "frame_length": options.frame_ms,
            "frame_shift": options.hop_ms,
            "preemphasis_coefficient": options.preemphasis,
            "snip_edges": False,
            "num_mel_bins": options.mel_bands,
            "low_freq": options.low_hz,
            "high_freq": high_hz,
            "num_ceps": options.cepstra,
            "energy_floor": 1.0,  # stands in for the dither, which keeps digital silence from lowering the threshold
        }
        return KaldiFrontendOptions(
            statics=options.cepstra,
            mfcc=validate(KaldiMfccOptions, mfcc),
            vad=KaldiVadOptions(vad_energy_threshold=5.5) if options.detect_speech else None,
            delta_order=options.deltas,
            delta_window=options.delta_window,
            cmn_window=options.window if options.normalize else 0,
        )

    @property
    def dimension(self) -> int:
        return self.statics * (self.delta_order + 1)


class KaldiFrontend(BaseFrontend):
    options: KaldiFrontendOptions

    @property
    def sample_rate(self) -> int:
        return self._mfcc_options.sample_frequency

    @property
    def dimension(self) -> int:
        return self.options.dimension

    @property
    def _mfcc_options(self) -> KaldiMfccOptions:
        if self.options.mfcc is None:
            raise InputError("this model was trained on stored features, so it reads feats.scp and not audio")
        return self.options.mfcc

    @property
    def own_detector(self) -> SpeechDetector | None:
        return _KaldiDetector(self) if self.options.vad else None

    def padded(self, waveforms: Sequence[Tensor], speech: Sequence[Tensor] | None = None) -> PaddedFrames:
        statics, lengths = self._statics(waveforms)
        if speech is None:
            return self._finish(statics, lengths, self._energy_decisions(statics, lengths))
        last = send(torch.tensor([len(mask) - 0.5 for mask in speech]) / DECISIONS_PER_SECOND, statics.device)
        times = self._times(statics.shape[1]).minimum(last[:, None].clamp_min(0))
        return self._finish(statics, lengths, speech_at(times, speech) & padded.real_frames(lengths, statics.shape[1]))

    def _times(self, frames: int) -> Tensor:
        options = self.options.mfcc or KaldiMfccOptions()
        first = (options.frame_length if options.snip_edges else options.frame_shift) / 2
        return (first + options.frame_shift * torch.arange(frames, device=self.placement.device)) / 1000

    @kernel
    def from_statics(self, statics: Sequence[Tensor], speech: Sequence[Tensor | None]) -> Frames:
        if wrong := {matrix.shape[1] for matrix in statics} - {self.options.statics}:
            raise InputError(f"the features have {min(wrong)} dimensions, but the model's have {self.options.statics}")

        def of_group(group: list[int]) -> PaddedFrames:
            values = send(pad_sequence([statics[i] for i in group], batch_first=True), device).to(self.placement)
            values, lengths = pad(values, (0, 0, 0, 1)), send(torch.tensor([sizes[i] for i in group]), device)
            given = torch.full(values.shape[:2], -1, dtype=torch.int8)  # −1 leaves a frame to the energy
            for row, position in enumerate(group):
                if (decisions := speech[position]) is not None:
                    given[row] = pad(decisions, (0, values.shape[1] - len(decisions)))
            given = send(given, device)
            return self._finish(values, lengths, (given > 0).where(given >= 0, self._energy_decisions(values, lengths)))

        sizes, device = [len(matrix) for matrix in statics], self.placement.device
        return in_groups([self], sizes, 16 * self.options.dimension, lambda group: [of_group(group)])[0]

    def _energy_decisions(self, statics: Tensor, lengths: Tensor) -> Tensor:
        vad = self.options.vad
        return _loud_frames(statics[..., :1], lengths, vad) if vad else padded.real_frames(lengths, statics.shape[1])

    def _finish(self, statics: Tensor, lengths: Tensor, keep: Tensor) -> PaddedFrames:
        options = self.options
        values = padded.add_deltas(statics, lengths, options.delta_order, options.delta_window)
        if options.cmn_window:
            values = padded.subtract_sliding_mean(values, lengths, options.cmn_window)
        return PaddedFrames.kept(values, self._times(values.shape[1]), keep)

    @kernel
    def mfcc(self, waveform: Tensor) -> Tensor:
        """What compute-mfcc-feats gives for 16-bit integers, or for floats with full scale at 1: [frames, statics]."""
        return self._statics([waveform])[0][0, :-1]

    def _statics(self, waveforms: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """`mfcc` of each, [B, T, statics] with at least one frame of zeros at the end, and their lengths [B]."""
        options = self._mfcc_options
        window, size, mel, dct = self._derived("tables", self._tables)
        frame, hop = len(window), int(options.sample_frequency * 0.001 * options.frame_shift)
        samples = send_all(waveforms, window.device, window.dtype)
        signal, firsts, counts = _laid_out(samples, frame, hop, options.snip_edges)
        all_frames, blocks = signal.unfold(0, frame, hop), []
        # Floats are brought to Kaldi's level in their powers, which are far fewer than their samples.
        levels = (_FULL_SCALE * padded.full_scales(waveforms, firsts.device)).square()
        owners = torch.searchsorted(firsts[1:], torch.arange(len(all_frames)), right=True)
        gains = send(levels[owners], window.device)
        for block in spans(len(all_frames), block_size(16 * size, window.device)):
            raw = all_frames[block] - all_frames[block].mean(1, keepdim=True) * options.remove_dc_offset
            shaped = pad(raw * window, (0, size - frame))
            shaped[:, 1:frame].addcmul_(raw[:, :-1], window[1:], value=-options.preemphasis_coefficient)
            shaped[:, 0].mul_(1 - options.preemphasis_coefficient)  # the first sample stands for the one before it
            bands = (matmul(powers(frame_spectra(shaped)), mel) * gains[block]).clamp_min(_EPSILON)
            cepstra = matmul(logarithms(bands), dct)
            if options.use_energy:
                energy = (raw if options.raw_energy else shaped).norm(dim=1, keepdim=True).square() * gains[block]
                cepstra = torch.cat([energy.clamp_min(max(_EPSILON, options.energy_floor)).log(), cepstra[:, 1:]], 1)
            blocks.append(cepstra)
        steps = torch.arange(int(counts.max()) + 1)
        rows = (firsts[:, None] + steps).where(steps < counts[:, None], len(all_frames))
        statics = embedding(send(rows, window.device), torch.cat([*blocks, window.new_zeros(1, options.num_ceps)]))
        return statics, send(counts, window.device)

    def _tables(self) -> tuple[Tensor, int, Tensor, Tensor]:
        options = self._mfcc_options
        rate, lifter = options.sample_frequency, options.cepstral_lifter
        frame = int(rate * 0.001 * options.frame_length)
        size = 2 ** math.ceil(math.log2(frame)) if options.round_to_power_of_two else frame
        hann = torch.hann_window(frame, periodic=False, dtype=torch.float64)
        window = {"povey": hann**0.85, "hamming": 0.08 + 0.92 * hann, "hanning": hann, "rectangular": hann**0}
        high = options.high_freq if options.high_freq > 0 else rate / 2 + options.high_freq
        mel = filter_bank(options.num_mel_bins, options.low_freq, high, rate, size)
        dct = dct_matrix(options.num_mel_bins, options.num_ceps)
        if lifter:
            dct = dct * (1 + lifter / 2 * torch.sin(math.pi * torch.arange(options.num_ceps) / lifter))
        like = self.placement
        return window[options.window_type].to(like), size, mel.to(like), dct.to(like)

    def _check_stored(self) -> None:
        mfcc = self.options.mfcc
        require(mfcc is None or mfcc.num_ceps == self.options.statics, "num_ceps differs from statics")


def _laid_out(waveforms: list[Tensor], frame: int, hop: int, snip_edges: bool) -> tuple[Tensor, Tensor, Tensor]:
    """One signal whose frames hold those of all the waveforms, and each one's first frame [B] and count [B] in it.

    Without `snip_edges` the frames are centred on their hops, and each waveform is mirrored at its ends.
    """
    zeros, margin = waveforms[0].new_zeros(max(frame, hop)), 0 if snip_edges else frame
    framed = [samples if len(samples) >= frame else zeros[:frame] for samples in waveforms]
    ends = [end for samples in framed for end in (samples[:margin], samples[len(samples) - margin :])]
    mirrored = torch.stack(ends).flip(1)
    lead = 0 if snip_edges else margin - (frame // 2 - hop // 2)  # samples before the first frame
    pieces, firsts, length = [], [], 0
    for row, samples in enumerate(framed):
        gap = -(length + lead) % hop
        pieces += [zeros[:gap], mirrored[2 * row], samples, mirrored[2 * row + 1]]
        firsts.append((length + gap + lead) // hop)
        length += gap + len(samples) + 2 * margin
    sizes = torch.tensor([len(samples) for samples in waveforms])
    counts = (sizes - frame) // hop + 1 if snip_edges else (sizes + hop // 2) // hop
    return torch.cat(pieces), torch.tensor(firsts), counts * (sizes >= frame)


def _loud_frames(energies: Tensor, lengths: Tensor, options: KaldiVadOptions) -> Tensor:
    """What compute-vad decides from log energies [B, T, 1]."""
    energies, real = energies.detach(), padded.real_frames(lengths, energies.shape[1])
    threshold = options.vad_energy_threshold + options.vad_energy_mean_scale * padded.utterance_mean(energies, lengths)
    counted = torch.stack([(energies > threshold)[..., 0] & real, real]).float()
    width = 2 * options.vad_frames_context + 1
    loud, seen = (width * avg_pool1d(pad(counted, (width // 2,) * 2), width, 1)).round()
    return real & (loud >= options.vad_proportion_threshold * seen)


class _KaldiDetector(SpeechDetector):
    frontend: KaldiFrontend

    def speech_scores(self, waveforms: Sequence[Tensor], rate: int) -> list[Tensor]:
        scores = []
        for waveform in waveforms:
            energies = self.frontend.mfcc(waveform.detach())[:, 0].contiguous()
            steps = torch.arange(decision_count(len(waveform), rate), device=energies.device)
            nearest = torch.searchsorted(self.frontend._times(len(energies)), (steps + 0.1) / DECISIONS_PER_SECOND)
            scores.append(energies[nearest.clamp_max(len(energies) - 1)])
        return scores

    def decide(self, scores: Tensor) -> Tensor:
        assert self.frontend.options.vad
        lengths = torch.tensor([len(scores)], device=scores.device)
        return _loud_frames(scores[None, :, None], lengths, self.frontend.options.vad)[0]
