"""Embedders turn audio, or its timed frames, into what a scorer reads. `Embeddings` holds that for a whole system."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ivector_torch.backend.scorer import Items, Scorer, concatenate
from ivector_torch.core.errors import InputError
from ivector_torch.core.frames import Frames
from ivector_torch.core.linalg import kernel, sum_by
from ivector_torch.core.memory import send
from ivector_torch.core.model import Model, identity_of, placement, require
from ivector_torch.core.options import option_set
from ivector_torch.frontend import BaseFrontend, SpeechDetector
from ivector_torch.frontend.frontend import call_module
from ivector_torch.gmm import Aligner, Statistics
from ivector_torch.model.analyzer import Analyzer, Batch, Piece
from ivector_torch.tv import Subspace


@option_set
class Role:
    """How a view is sized, trained and used in a system that is trained through simulated channels."""

    is_small: bool = False  # it does as well with half the Gaussians and a lower rank
    is_telephone: bool = False  # it hears only the telephone's band
    has_clean_backend: bool = False  # a second PLDA, trained without the simulated channels
    scores_wide_band: bool = True
    scores_narrow_band: bool = True
    is_robust: bool = True  # a fixed filter does not move its scores
    weight: Annotated[float, Field(gt=0, le=1)] = 1.0  # of its scores, in any system: less for a T from little audio


class Embedder(Model):
    """It summarises each piece of audio in a form that adds up over a long recording, and then finishes the sum.

    A new kind gives `summarize`, its `size`, and its `frontend` or else its `sample_rate`. The other members say what
    else it can do.
    """

    reads_audio: ClassVar[bool] = True
    is_pretrained: ClassVar[bool] = False  # its maker has learnt how speakers differ, so its cosine is a good score
    role = Role()

    @property
    def sample_rate(self) -> int:
        return self.frontends[0].sample_rate

    @property
    def dimension(self) -> int:
        """Of its vectors; 0 if it gives statistics or frames instead."""
        return getattr(self, "size", 0)

    @property
    def frontends(self) -> list[BaseFrontend]:
        """Those whose frames it reads."""
        return [part for part in self.children() if isinstance(part, BaseFrontend)]

    @property
    def extractor(self) -> "IVectorExtractor | None":
        """Its UBM and T, if it has them. T can be adapted, and gives the vector of any stretch of the frames."""
        return None

    @property
    def likelihood(self) -> "Embedder | None":
        """What measures how well a recording fits the speech that it was trained on, if anything does."""
        return None

    def describe(self) -> list[str]:
        """Lines for `inspect`."""
        return [f"reads embeddings of {self.dimension} dimensions"]

    @property
    def summary_identity(self) -> str:
        """The same for embedders that can share a summary."""
        return self.identity

    def summarize(self, piece: Piece, for_training: bool = False) -> Any:
        raise NotImplementedError

    def finish(self, summary: Any) -> Items:
        return summary


class PrecomputedEmbedder(Embedder):
    """Stands for whatever made the embeddings that a system was trained on."""

    size: int
    reads_audio, is_pretrained = False, True

    @property
    def frontends(self) -> list[BaseFrontend]:
        raise InputError("this model was trained on embeddings, so it reads embeddings and not audio or features")


class ModuleEmbedder(Embedder):
    """A user's own `module`, which turns a waveform [1, samples] at `rate` into [1, size]."""

    module: nn.Module
    rate: int
    size: int
    placement: Tensor = placement()
    is_pretrained = True

    @property
    def sample_rate(self) -> int:
        return self.rate

    def summarize(self, piece: Piece, for_training: bool = False) -> Tensor:
        wants_gradients = self.requires_grad or any(waveform.requires_grad for waveform in piece.waveforms)
        with torch.set_grad_enabled(torch.is_grad_enabled() and wants_gradients):
            vectors = [call_module(self.module, waveform, self.placement, 1, self.size) for waveform in piece.waveforms]
        return piece.share * torch.stack(vectors) if vectors else self.placement.new_empty(0, self.size)


class StatisticsExtractor(Embedder):
    """Gives Baum-Welch statistics, which GSV-SVM and JFA score."""

    frontend: BaseFrontend
    ubm: Aligner

    @property
    def likelihood(self) -> Embedder:
        return UBMLikelihood(self.frontend, self.ubm)

    def describe(self) -> list[str]:
        components, features = self.ubm.means.shape
        rank = f", rank {self.dimension}" if self.dimension else ""
        options = getattr(self.frontend, "options", None)
        settings = _settings(identity_of(options)) or "the defaults" if options else "a module of your own"
        return [f"front end: {settings}", f"{components} Gaussians, {features} features{rank}"]

    @property
    def summary_identity(self) -> str:
        return f"{self.frontend.identity} {self.ubm.identity}"

    def summarize(self, piece: Piece, for_training: bool = False) -> Any:
        return self.ubm.statistics(piece.frames[self.frontend.identity], second_order=for_training)

    def _check_stored(self) -> None:
        require(self.ubm.means.shape[1] == self.frontend.dimension, "the UBM is of another front end")


class IVectorExtractor(StatisticsExtractor):
    subspace: Subspace
    role: Role = Role()

    def __post_init__(self) -> None:
        self.subspace.partners = [self.ubm]

    @property
    def dimension(self) -> int:
        return self.subspace.rank

    @property
    def extractor(self) -> "IVectorExtractor":
        return self

    def finish(self, summary: Statistics) -> Tensor:
        return self.subspace(summary)

    def forward(self, features: Frames | Tensor) -> Tensor:
        """The i-vectors [B, R] of packed frames, of a batch [B, frames, D], or of one utterance [frames, D]."""
        if isinstance(features, Tensor):
            return self.subspace(self.ubm.statistics_of_batch(features[None] if features.dim() == 2 else features))
        return self.subspace(self.ubm.statistics(features, second_order=False))

    def _check_stored(self) -> None:
        super()._check_stored()
        require(self.subspace.variances.shape == self.ubm.means.shape, "T is of another UBM")


class FrameExtractor(StatisticsExtractor):
    """Gives the frames themselves, which GMM-UBM scores."""

    @property
    def summary_identity(self) -> str:
        return self.identity

    def summarize(self, piece: Piece, for_training: bool = False) -> Frames:
        return piece.frames[self.frontend.identity]


class UBMLikelihood(FrameExtractor):
    """Gives each utterance's mean log-likelihood [B, 1], which tells the genders' UBMs apart."""

    @kernel
    def summarize(self, piece: Piece, for_training: bool = False) -> Any:
        frames, device = piece.frames[self.frontend.identity], self.ubm.means.device
        each = self.ubm.log_likelihood(frames.values).detach()
        totals = sum_by(each.double(), torch.repeat_interleave(frames.lengths), len(frames))
        return piece.share * (totals / send(frames.lengths, device)).to(each.dtype).nan_to_num()[:, None]


class SupervectorEmbedder(StatisticsExtractor):
    """Gives the vectors that the scorer of a compared system makes of the statistics."""

    scorer: Scorer

    def finish(self, summary: Statistics) -> Tensor:
        return self.scorer.embed(summary)


def extractors_among(embedders: Sequence[Embedder]) -> list[IVectorExtractor]:
    return [embedder.extractor for embedder in embedders if embedder.extractor]


def only_ivectors(embedders: Sequence[Embedder], need: str) -> list[IVectorExtractor]:
    """The embedders, if all give i-vectors. `need` opens the error, and says what they are needed for."""
    if len(extractors := extractors_among(embedders)) < len(embedders):
        raise InputError(f"{need}, and this system has another kind of embedder")
    return extractors


def _settings(changed: dict[str, Any]) -> str:
    """As key=value, with those of nested option sets."""
    return " ".join(_settings(value) if isinstance(value, dict) else f"{key}={value}" for key, value in changed.items())


def frontend_analyzer(frontends: Sequence[BaseFrontend], detector: SpeechDetector | None) -> Analyzer:
    distinct = list({frontend.identity: frontend for frontend in frontends}.values())
    return Analyzer(distinct, detector, lambda: distinct[0].sample_rate, distinct[0].placement)


def embedder_analyzer(embedders: Sequence[Embedder], detector: SpeechDetector | None) -> Analyzer:
    if frontends := [frontend for embedder in embedders for frontend in embedder.frontends]:
        return frontend_analyzer(frontends, detector)
    return Analyzer([], detector, lambda: embedders[0].sample_rate, embedders[0].get_buffer("placement"))


def summaries(batch: Batch, embedders: Sequence[Embedder], for_training: bool = False) -> list[Any]:
    """Each embedder's summary of the batch, from one pass over its pieces."""
    keys = [embedder.summary_identity for embedder in embedders]
    distinct = dict(zip(keys, embedders, strict=True))
    totals = batch.total(lambda piece: [embedder.summarize(piece, for_training) for embedder in distinct.values()])
    return [dict(zip(distinct, totals, strict=True))[key] for key in keys]


CONDITIONS = 2


@dataclass(frozen=True)
class Embeddings:
    items: list[Any]  # for each subsystem: vectors [N, R], or for the compared systems statistics or frames
    conditions: Tensor  # [N, CONDITIONS], as `Batch` gives them; NaN where they are not known
    routing: Tensor  # [N, K]: what a combiner that routes trials has measured, such as each gender's likelihood

    @staticmethod
    def of_vectors(vectors: Tensor, embedders: Sequence[Embedder]) -> "Embeddings":
        """From the embedders' vectors side by side, [N, R]."""
        sizes = [embedder.dimension for embedder in embedders]
        if not all(sizes):
            raise InputError("this system scores statistics or frames, so it needs audio and not embeddings")
        if vectors.shape[1:] != (sum(sizes),) or not vectors.isfinite().all():
            raise InputError(f"the model reads finite embeddings [N, {sum(sizes)}], not {list(vectors.shape)}")
        unknown = torch.full((len(vectors), CONDITIONS), torch.nan, device=vectors.device)
        return Embeddings(list(vectors.split(sizes, 1)), unknown, unknown[:, :0])

    @staticmethod
    def concatenate(parts: Sequence["Embeddings"]) -> "Embeddings":
        items = [concatenate(column) for column in zip(*(part.items for part in parts), strict=True)]
        return Embeddings(items, torch.cat([p.conditions for p in parts]), torch.cat([p.routing for p in parts]))

    @property
    def speech_seconds(self) -> Tensor:
        return self.conditions[:, 0]

    @property
    def bands(self) -> Tensor:
        """Where each recording's speech ends, in hertz."""
        return self.conditions[:, 1]

    @property
    def is_empty(self) -> Tensor:
        """Which rows [N] stand for a recording without speech. As bare vectors, those are all zeros."""
        is_silent = self.speech_seconds == 0
        if not all(isinstance(items, Tensor) for items in self.items):
            return is_silent
        return is_silent | ~torch.stack([vectors.any(1) for vectors in self.items]).any(0)

    def of_subsystems(self, which: slice) -> "Embeddings":
        return Embeddings(self.items[which], self.conditions, self.routing)

    def to(self, device: torch.device | str) -> "Embeddings":
        moved = [items.to(device) for items in self.items]
        return Embeddings(moved, self.conditions.to(device), self.routing.to(device))

    def __len__(self) -> int:
        return len(self.conditions)

    def __getitem__(self, index: Tensor | slice) -> "Embeddings":
        return Embeddings([items[index] for items in self.items], self.conditions[index], self.routing[index])


def as_tensors(items: Items) -> dict[str, Tensor]:
    """For a file of tensors."""
    fields = {"vectors": items} if isinstance(items, Tensor) else vars(items)
    return {name: value for name, value in fields.items() if isinstance(value, Tensor)}


def from_tensors(tensors: dict[str, Tensor]) -> Items:
    if "vectors" in tensors:
        return tensors["vectors"]
    if "counts" in tensors:
        return Statistics(tensors["counts"], tensors["first"], tensors.get("second"))
    return Frames(tensors["values"], tensors["lengths"].cpu(), tensors.get("times"))
