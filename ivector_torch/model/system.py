"""A trained system, from audio to scores and decisions."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ivector_torch.backend import Scorer
from ivector_torch.backend.scorer import group_means
from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import send_all
from ivector_torch.core.model import Model
from ivector_torch.frontend import BaseFrontend, SileroDetector, SpeechDetector, band
from ivector_torch.gmm import Aligner
from ivector_torch.model.analyzer import Analyzer, Batch
from ivector_torch.model.combiners import Combiner, FusedScores, GenderRouter, Pairs, WeightedSum
from ivector_torch.model.embedders import (
    Embedder,
    Embeddings,
    PrecomputedEmbedder,
    analyzer_for,
    only_ivectors,
    summaries,
)
from ivector_torch.model.recordings import Audio, Recordings, as_list
from ivector_torch.model.scoring import pooled_scores
from ivector_torch.model.views import Prepared, Subsystem
from ivector_torch.tv import Subspace


class SpeakerModels(NamedTuple):
    """Enrolled speakers, ready to be scored any number of times."""

    of_subsystems: list[Prepared]
    of_combiner: Any
    has_unknown_band: Tensor  # [models]
    groups: Tensor | None  # each row's model, if the rows are single recordings whose scores are pooled


class Verifier(Model):
    """Audio is a path, a `Clip`, a file's bytes, a file object, or samples with `sample_rate=`.

    Several recordings are a list. A system that was trained on embeddings takes embeddings in their place.
    """

    subsystems: Any
    combiner: Combiner
    detector: SpeechDetector | None
    least_known_band: float | None  # in hertz: audio this narrow gets no confident answer. None: not recorded
    pools_enrolments: bool  # whether several enrolments are scored one by one; if not, each scorer has its own rule
    info: dict[str, Any]  # how it was trained
    calibration_digest: Tensor  # `calibrated_for` as bytes, so that it travels in the state dict

    def __init__(
        self,
        subsystems: Sequence[Subsystem],
        combiner: Combiner | None = None,
        detector: SpeechDetector | None = None,
        calibrated_for: str = "",
        info: dict[str, Any] | None = None,
        least_known_band: float | None = None,
        pools_enrolments: bool = False,
    ) -> None:
        """By default the scores add. `calibrated_for` is the fingerprint at which they are log-likelihood ratios."""
        if not subsystems:
            raise InputError("a system needs at least one subsystem")
        device = subsystems[0].scorer.tensors()[0].device
        combiner = combiner or WeightedSum.of([1.0] * len(subsystems))
        if (combiner.count, combiner.score_count) != (len(subsystems), sum(len(part.scorers) for part in subsystems)):
            raise InputError(
                f"the combiner reads {combiner.score_count} scores of {combiner.count} subsystems, which these "
                f"{len(subsystems)} do not give"
            )
        super().__init__(
            subsystems=nn.ModuleList(subsystems),
            combiner=combiner.to(device),
            detector=detector,
            least_known_band=least_known_band,
            pools_enrolments=pools_enrolments,
            info=dict(info or {}),
            calibration_digest=torch.tensor(list(calibrated_for.encode().ljust(16)), dtype=torch.uint8, device=device),
        )
        self.eval()  # a user's module may have dropout

    @property
    def embedders(self) -> list[Embedder]:
        return [part.embedder for part in self.subsystems]

    @property
    def measures(self) -> list[Embedder]:
        """The embedders, and then what the combiner needs measured."""
        return self.embedders + self.combiner.measures(self.embedders)

    @property
    def analyzer(self) -> Analyzer:
        knows_narrow_band = (self.least_known_band or math.inf) < 4000
        return dataclasses.replace(analyzer_for(self.embedders, self.detector), knows_narrow_band=knows_narrow_band)

    @property
    def guard(self) -> SpeechDetector | None:
        """What refuses sound without speech in questions about single recordings, unless the detector does."""
        return None if isinstance(self.detector, SileroDetector) else SileroDetector().to(self.device)

    @property
    def frontend(self) -> BaseFrontend:
        """Of the first subsystem, as are `ubm`, `subspace` and `scorer`."""
        return self.subsystems[0].embedder.frontend

    @property
    def ubm(self) -> Aligner:
        return self.subsystems[0].embedder.ubm

    @property
    def subspace(self) -> Subspace | None:
        return getattr(self.subsystems[0].embedder, "subspace", None)

    @property
    def scorer(self) -> Scorer:
        return self.subsystems[0].scorer

    @property
    def sample_rate(self) -> int:
        return self.embedders[0].sample_rate

    @property
    def device(self) -> torch.device:
        return self.calibration_digest.device

    @property
    def gender_dependent(self) -> bool:
        return any(isinstance(part, GenderRouter) for part in self.combiner.modules())

    @property
    def is_fused(self) -> bool:
        """Whether its calibration was learned through simulated channels."""
        return any(isinstance(part, FusedScores) for part in self.combiner.modules())

    @property
    def reads_embeddings(self) -> bool:
        return isinstance(self.embedders[0], PrecomputedEmbedder)

    def embedder_fingerprint(self) -> str:
        """Systems that share it give the same embeddings. Files of enrolled speakers hold it, so it cannot change."""
        return _digest(
            ["embeddings"] if self.reads_embeddings else [embedder.fingerprint() for embedder in self.embedders]
        )

    def fingerprint(self) -> str:
        """Of all the weights."""
        parts = (part for subsystem in self.subsystems for part in subsystem.children())
        return self.derived("fingerprint", lambda: _digest([part.fingerprint() for part in (*parts, self.combiner)]))

    @property
    def calibrated_for(self) -> str:
        return bytes(self.calibration_digest.tolist()).decode().strip()

    @property
    def calibrated(self) -> bool:
        """Whether the scores are natural log-likelihood ratios. That ends as soon as any weight changes."""
        return bool(self.calibrated_for) and self.calibrated_for == self.fingerprint()

    def marked_calibrated(self, calibrated: bool = True) -> Self:
        return self.replace(calibrated_for=self.fingerprint() if calibrated else "")

    def recalibrated(self, scale: float, offset: float) -> Self:
        """The system whose scores are scale × this one's + offset, and count as log-likelihood ratios."""
        return self.replace(combiner=WeightedSum.of([scale], offset, [self.combiner])).marked_calibrated()

    def knowing(self, bands: Tensor) -> Self:
        """The system that also vouches for `bands` [N], because it was adapted or calibrated on them."""
        if bands.isnan().any():
            return self
        return self.replace(least_known_band=min(band.least_known_band(bands), self._band_limit()))

    def has_unknown_band(self, embeddings: Embeddings) -> Tensor:
        """Which recordings [N] are narrower than the audio that the system has seen."""
        return band.is_unknown_band(embeddings.bands, 0 if embeddings.bands.isnan().all() else self._band_limit())

    def _band_limit(self) -> float:
        if self.least_known_band is not None:
            return self.least_known_band
        edges = [frontend.highest_frequency for frontend in self.analyzer.frontends] or [self.sample_rate / 2]
        return band.least_known_band(torch.tensor([max(edges)]))

    def embed(
        self,
        audio: Recordings,
        sample_rate: int | None = None,
        channel: int | None = None,
        lengths: Sequence[int] | Tensor | None = None,
    ) -> Tensor:
        """One vector per recording, [N, R], on the system's device. A single recording gives [1, R].

        One tensor is [batch, samples], of which `lengths` are real; with `channel`, it is [channels, samples].
        """
        listed, analyzer = as_list(audio, channel is not None, lengths), self.analyzer
        batches = dataclasses.replace(analyzer, measures_band=False).batches(listed, sample_rate, channel)
        return torch.cat([self.vectors(self.embedded(batch)) for batch in batches])

    forward = embed

    def posterior(
        self,
        audio: Recordings,
        sample_rate: int | None = None,
        channel: int | None = None,
        lengths: Sequence[int] | Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The i-vectors [N, R] that `embed` gives, and their covariances [N, R, R], with a block for each view."""
        extractors = only_ivectors(self.embedders, "only i-vectors have a posterior")
        means, covariances = [], []
        for batch in self.analyzer.batches(as_list(audio, channel is not None, lengths), sample_rate, channel):
            pairs = list(zip(extractors, summaries(batch, extractors), strict=True))
            means.append(torch.cat([extractor.subspace(statistics) for extractor, statistics in pairs], 1))
            blocks = [extractor.subspace.covariances(statistics) for extractor, statistics in pairs]
            size, ends = means[0].shape[1], itertools.accumulate(block.shape[1] for block in blocks)
            rows = [pad(block, (end - block.shape[1], size - end)) for block, end in zip(blocks, ends, strict=True)]
            covariances.append(torch.cat(rows, 1))
        return torch.cat(means), torch.cat(covariances)

    def compare(
        self,
        enrolments: Recordings | Sequence[Recordings],
        tests: Recordings,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> Tensor:
        """Every enrolment against every test, [E, T]. Either side may be recordings, or vectors from `embed`.

        An enrolment that is itself a list is one speaker's model of several recordings.
        """
        listed = self._listed(enrolments, sample_rate, channel is not None)  # type: ignore[arg-type]
        members = [one if isinstance(one, list) else [one] for one in listed]
        if not (members and all(members) and (probes := self._listed(tests, sample_rate, channel is not None))):
            raise InputError("comparing needs at least one recording for each enrolment, and at least one test")
        groups = torch.repeat_interleave(torch.tensor([len(own) for own in members]))
        enrolled = self.embeddings([one for own in members for one in own], sample_rate, channel)
        return self.score(self.enroll(enrolled, groups), self.embeddings(probes, sample_rate, channel))

    @torch.no_grad()
    def verify(
        self, enroll: Recordings, test: Audio, sample_rate: int | None = None, channel: int | None = None
    ) -> float:
        """The score of `test` against the speaker of `enroll`, which may be a list. Higher means more alike."""
        enrolled = self._listed(enroll, sample_rate, rows_are_channels=True)
        if not enrolled:
            raise InputError("verify needs at least one enrolment recording")
        embeddings = self.embeddings_of_single_speakers([*enrolled, test], sample_rate, channel)
        return self.score_one(embeddings[:-1], embeddings[-1:])

    @torch.no_grad()
    def score_one(self, enrolled: Embeddings, test: Embeddings) -> float:
        """One test against the one speaker of all the `enrolled` utterances."""
        score = float(self.score(self.enroll(enrolled, torch.zeros(len(enrolled), dtype=torch.long)), test))
        if not math.isfinite(score):
            raise InputError("the score is not finite: the model's weights are out of range")
        return score

    def decide(
        self,
        enroll: Recordings,
        test: Audio,
        prior: float = 0.5,
        sample_rate: int | None = None,
        channel: int | None = None,
    ) -> bool:
        """Whether the speaker is more likely the same than not, given the `prior` probability that it is."""
        return self.threshold(prior) <= self.verify(enroll, test, sample_rate, channel)

    def threshold(self, prior: float) -> float:
        """The score from which a target is the likelier answer."""
        if not 0 < prior < 1:
            raise InputError(f"prior={prior}: must lie between 0 and 1")
        if not self.calibrated:
            raise InputError("this model's scores are not calibrated, so it cannot decide: calibrate it first")
        return math.log((1 - prior) / prior)

    def embeddings(self, audio: Recordings, sample_rate: int | None = None, channel: int | None = None) -> Embeddings:
        """What `enroll` and `score` read. Arrays without a sample rate are vectors, such as `embed` gives."""
        listed = self._listed(audio, sample_rate, rows_are_channels=True)
        if not (listed and all(self._is_vectors(one, sample_rate) for one in listed)):
            batches = dataclasses.replace(self.analyzer, guard=self.guard).batches(listed, sample_rate, channel)
            return Embeddings.concatenate([self.embedded(batch) for batch in batches])
        rows = send_all([torch.as_tensor(one).flatten() for one in listed], self.device)
        if len({len(row) for row in rows}) > 1:
            raise InputError("the model reads vectors of one size")
        return Embeddings.of_vectors(torch.stack(rows), self.embedders)

    def embeddings_of_single_speakers(
        self, recordings: Sequence[Audio], sample_rate: int | None = None, channel: int | None = None
    ) -> Embeddings:
        """`embeddings` for a question that takes each recording for one speaker's. `IVectorSystem` checks that."""
        return self.embeddings(recordings, sample_rate, channel)

    def _is_vectors(self, audio: object, sample_rate: int | None) -> bool:
        if not isinstance(audio, Tensor | np.ndarray) or not audio.ndim:
            return False
        if self.reads_embeddings:
            return True
        # With a sample rate, the other side may be audio. No usable waveform is as short as a vector.
        size = sum(embedder.dimension for embedder in self.embedders)
        return audio.shape[-1] == size and (sample_rate is None or size < sample_rate / 10)

    def _listed(self, audio: Recordings, sample_rate: int | None, rows_are_channels: bool) -> list[Any]:
        if self._is_vectors(audio, sample_rate):
            return list(torch.atleast_2d(torch.as_tensor(audio)))
        return as_list(audio, rows_are_channels)

    def embedded(self, batch: Batch) -> Embeddings:
        """Of the usable recordings in a batch that `analyzer` made."""
        measures = self.measures
        items = [one.finish(summary) for one, summary in zip(measures, summaries(batch, measures), strict=True)]
        return self.gathered(items, batch.conditions)

    def gathered(self, items: Sequence[Any], conditions: Tensor) -> Embeddings:
        """From what each of `measures` gave."""
        count = len(self.subsystems)
        return Embeddings(list(items[:count]), conditions, torch.cat([conditions[:, :0], *items[count:]], 1))

    def vectors(self, embeddings: Embeddings) -> Tensor:
        """The subsystems' vectors side by side."""
        return torch.cat(
            [part.scorer.embed(own) for part, own in zip(self.subsystems, embeddings.items, strict=True)], 1
        )

    def enroll(self, embeddings: Embeddings, groups: Tensor | None = None) -> SpeakerModels:
        """`groups` [N] gives each utterance's model, from 0; by default each is its own."""
        unknown_share, sizes = group_means(self.has_unknown_band(embeddings)[:, None].float(), groups)
        pooled, merged = (groups, None) if self.pools_enrolments and sizes.max() > 1 else (None, groups)
        prepared = [part.enroll(own, merged) for part, own in zip(self.subsystems, embeddings.items, strict=True)]
        return SpeakerModels(prepared, self.combiner.prepare(embeddings, merged), unknown_share[:, 0] > 0, pooled)

    def score(self, models: SpeakerModels, tests: Embeddings, pairs: Pairs = None) -> Tensor:
        """[models, tests], or the scores of some `pairs` of their positions."""

        def score_rows(wanted: Pairs) -> Tensor:
            sides = zip(self.subsystems, models.of_subsystems, tests.items, strict=True)
            columns = (one for part, enrolled, own in sides for one in part.scores(enrolled, part.probe(own), wanted))
            return self.combiner(columns, models.of_combiner, self.combiner.prepare(tests, None), wanted)

        scores = (
            score_rows(pairs)
            if models.groups is None
            else pooled_scores(score_rows, models.groups.to(self.device), pairs)
        )
        enrolled, tested = models.has_unknown_band, self.has_unknown_band(tests)
        if not ((enrolled.any() or tested.any()) and self.calibrated):
            return scores
        return band.without_confidence(
            scores, enrolled[pairs[0]] | tested[pairs[1]] if pairs else enrolled[:, None] | tested
        )


def _digest(fingerprints: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16]
