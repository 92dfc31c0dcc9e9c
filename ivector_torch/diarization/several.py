"""A cheap check for a recording that should hold one speaker, and holds more.

A few excerpts of its speech are split into two groups along their principal axis. It is flagged if the groups lie
further apart than one voice's excerpts do, and the system's own score does not say that they are one speaker.

The constants were chosen on the unlabelled parts of four corpora, for a false alarm rate of about 1%.
"""

import os
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ivector_torch.core.errors import warn
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import fitting
from ivector_torch.core.memory import send
from ivector_torch.diarization.cells import centred_directions, embeddings_of_excerpts, voice_coordinates
from ivector_torch.frontend import BaseFrontend
from ivector_torch.model.analyzer import Piece
from ivector_torch.model.embedders import Embedder, Embeddings, extractors_among
from ivector_torch.model.extraction import embed_recordings
from ivector_torch.model.recordings import Audio
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.windows import cell_sums, ivectors_of

_SHORTEST_EXCERPT, _LONGEST_EXCERPT = 1.0, 1.5  # in seconds of speech
_MOST_EXCERPTS, _LEAST_PER_VOICE = 16, 2
_SPLIT_BIAS = 2.0  # Choosing the best split of n excerpts adds about this over n to the squared distance.
_DIMENSION_BIAS = 6.0  # So much over the dimension is added too: in few dimensions, halves of a voice lie far apart.
_EMPHASIS = 0.5
_RATIO_WEIGHT, _LEAST_DISTANCE, _LEAST_DISTANCE_UNCALIBRATED = 0.04, 0.25, 0.32
_CLEAR_RATIO = 2.0  # From this log-likelihood ratio, the groups are one speaker however far apart they lie.
_LEAST_SHARE = 0.25  # A long recording is flagged if the pieces that hold this share of its speech are.


class SeveralSpeakers(Embedder):
    """Gives [B, 1]: 1 for each recording that seems to hold more than one speaker, and 0 for the others."""

    system: IVectorSystem

    @staticmethod
    def of(system: IVectorSystem) -> "list[Embedder]":
        """To add to the system's measures. There is none for a system without i-vectors."""
        return [SeveralSpeakers(system)] if all(embedder.extractor for embedder in system.embedders) else []

    @property
    def sample_rate(self) -> int:
        return self.system.sample_rate

    @property
    def frontends(self) -> list[BaseFrontend]:
        return [frontend for embedder in self.system.embedders for frontend in embedder.frontends]

    @fitting
    def summarize(self, piece: Piece, for_training: bool = False) -> Tensor:
        frames = [piece.frames[frontend.identity] for frontend in self.frontends]
        speech = frames[0].lengths * self.frontends[0].hop_seconds
        flags = torch.zeros(len(speech), 1, device=self.system.device)
        if len(rows := (speech >= 2 * _LEAST_PER_VOICE * _SHORTEST_EXCERPT).nonzero()[:, 0]):
            is_flagged = self._are_two_voices(frames, rows, speech[rows].float())
            flags[send(rows, flags.device), 0] = piece.share * is_flagged
        return flags

    def finish(self, summary: Tensor) -> Tensor:
        return (summary >= _LEAST_SHARE).to(summary)

    def _are_two_voices(self, frames: Sequence[Frames], rows: Tensor, speech: Tensor) -> Tensor:
        """Of some `rows` [B] of the frames, with so many seconds of `speech` [B], spanned by the excerpts."""
        system, extractors, sums, views = self.system, extractors_among(self.system.embedders), [], []
        counts = (speech / _SHORTEST_EXCERPT).long().clamp_max(_MOST_EXCERPTS)
        lengths = (speech / counts).clamp_max(_LONGEST_EXCERPT)
        is_real = torch.arange(int(counts.max())) < counts[:, None]
        owners, places = is_real.nonzero().T
        shares = places / counts[owners] + torch.stack([0 * lengths, lengths / speech])[:, owners]  # of the speech
        for view, extractor, features in zip(system.subsystems, extractors, frames, strict=True):
            offsets = features.lengths.cumsum(0) - features.lengths
            bounds = offsets[rows[owners]] + (shares * features.lengths[rows[owners]]).long()
            of_excerpts = cell_sums(extractor, features, *bounds)
            coordinates = voice_coordinates(view.scorers[-1], ivectors_of(extractor, of_excerpts), _EMPHASIS)
            sums.append(pad_sequence(of_excerpts.split(counts.tolist()), batch_first=True))
            views.append(pad_sequence(coordinates.split(counts.tolist()), batch_first=True))
        is_real = send(is_real, system.device)
        vectors = centred_directions(views, is_real.float()) * is_real[..., None]
        side = torch.linalg.eigh(vectors @ vectors.mT).eigenvectors[..., -1] > 0
        groups = (torch.stack([side, ~side], 1) & is_real[:, None]).float()  # [B, 2, excerpts]
        sizes = groups.sum(2).clamp_min(1)
        first, second = (groups @ vectors / sizes[..., None]).unbind(1)
        distances = (first - second).square().sum(1) - sizes.reciprocal().sum(1) - _SPLIT_BIAS / sizes.sum(1)
        distances -= _DIMENSION_BIAS / vectors.shape[2]
        are_large = sizes.amin(1) >= _LEAST_PER_VOICE
        if not system.calibrated:
            return are_large & (distances > _LEAST_DISTANCE_UNCALIBRATED)

        pooled = [ivectors_of(e, (groups.to(s) @ s).flatten(0, 1)) for e, s in zip(extractors, sums, strict=True)]
        seconds = (sizes * send(lengths, system.device)[:, None]).flatten()
        voices, pairs = embeddings_of_excerpts(system, pooled, seconds), torch.arange(len(sizes), device=system.device)
        ratios = system.score(system.enroll(voices[0::2]), voices[1::2], (pairs, pairs))
        return are_large & (ratios < _CLEAR_RATIO) & (distances - _RATIO_WEIGHT * ratios > _LEAST_DISTANCE)


def without_flags(system: IVectorSystem, checked: Embeddings) -> tuple[Embeddings, list[bool]]:
    """Part the embeddings from what `SeveralSpeakers.of(system)` has added to them."""
    views = len(system.subsystems)
    flags = checked.items[views][:, 0].bool().tolist() if len(checked.items) > views else [False] * len(checked)
    return checked.of_subsystems(slice(views)), flags


@torch.no_grad()
def embed_and_check(
    system: IVectorSystem, recordings: Sequence[Audio], sample_rate: int | None = None, channel: int | None = None
) -> tuple[Embeddings, list[bool]]:
    """What `system.embeddings` gives, and whether each recording seems to hold several speakers, from one pass."""
    return without_flags(system, embed_recordings(system, recordings, sample_rate, channel, SeveralSpeakers.of(system)))


def embed_single_speakers(
    system: IVectorSystem, recordings: Sequence[Audio], sample_rate: int | None = None, channel: int | None = None
) -> Embeddings:
    """For a question that takes each recording for one speaker's. It warns of each that seems to hold several."""
    embeddings, flags = embed_and_check(system, recordings, sample_rate, channel)
    for position, recording in compress(enumerate(recordings), flags):
        name = recording if isinstance(recording, str | os.PathLike) else f"audio {position}"
        warn(f"{name} seems to hold more than one speaker. `diarize` says who speaks when")
    return embeddings
