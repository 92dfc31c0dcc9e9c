"""The stage that estimates the new domain's channel, and trains further on the source as it sounds through it."""

import dataclasses
from collections.abc import Sequence
from typing import cast

from ivector_torch.core.errors import InputError
from ivector_torch.frontend import BaseFrontend, Frontend
from ivector_torch.model.embedders import IVectorExtractor, StatisticsExtractor, extractors_among
from ivector_torch.model.scoring import is_fused
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import for_bands
from ivector_torch.runs.dataset import Dataset
from ivector_torch.simulation import matching
from ivector_torch.simulation.matching import MIN_SECONDS, ChannelMatch, match_channel
from ivector_torch.training.adapt.stages import Adaptation, Need, Stage
from ivector_torch.training.extractors import train_subspaces, train_ubms

_MIN_RECORDINGS = 15  # to estimate a channel from
_DENOISE = 2.0  # times the noise floor; chosen on development trials in simulated rooms


class MatchChannel(Stage):
    name, order, needs = "channel", 10, Need.SOURCE | Need.AUDIO

    def apply(self, system: IVectorSystem, job: Adaptation) -> IVectorSystem:
        assert job.source
        match = self._estimate(system, job.source, job.new)
        job.notes.append(f"The new channel has {match.describe()}. It is simulated on the source.")
        job.unmatched = job.source
        job.source = dataclasses.replace(
            job.source.without_copies(), name=f"{job.source.name} (matched)", channel=match, measures_bands=True
        )
        job.subspace_data = [job.source.id_digest]
        extractors = extractors_among(system.embedders)
        others = [embedder for embedder in system.embedders if not embedder.extractor]
        if is_fused(system):
            extractors = [view for view in extractors if not view.role.is_telephone]  # each gets the new band
            # The calibration for the new domain follows, so a rough one serves here.
            job.recipe = dataclasses.replace(job.recipe, calibration_folds=min(job.recipe.calibration_folds, 1))
        trained = self._trained_further(extractors, system, job.source, match) if extractors else []
        return job.with_embedders(system, [*trained, *others])

    def _estimate(self, system: IVectorSystem, source: Dataset, new: Dataset) -> ChannelMatch:
        rate, seed, run = system.sample_rate, self.recipe.seed, new.run
        with run.console.stage(f"estimating the channel, {new.name}"):
            sample = matching.SAMPLE, matching.SECONDS, rate, seed, MIN_SECONDS
            old_audio, new_audio = source.excerpts(*sample), new.excerpts(*sample)
            if min(len(old_audio), len(new_audio)) < _MIN_RECORDINGS:
                raise InputError(
                    f"+adapt=channel needs {_MIN_RECORDINGS} recordings of {MIN_SECONDS} s or more in each domain"
                )
            # One process decides for all: the choice among simulations is sensitive to rounding.
            match = match_channel(old_audio, new_audio, rate, seed) if run.world.leads else None
            return cast(ChannelMatch, run.world.gather(match)[0])

    def _trained_further(
        self, extractors: Sequence[IVectorExtractor], system: IVectorSystem, matched: Dataset, match: ChannelMatch
    ) -> list[IVectorExtractor]:
        frontends = [_suited(extractor.frontend, match) for extractor in extractors]
        roles = for_bands([extractor.role for extractor in extractors])
        ubms = train_ubms(matched, frontends, roles, system.detector, self.recipe, [view.ubm for view in extractors])
        views = [StatisticsExtractor(*pair) for pair in zip(frontends, ubms, strict=True)]
        starts = [extractor.subspace for extractor in extractors]
        return train_subspaces(matched, views, roles, system.detector, self.recipe, starts)


def _suited(frontend: BaseFrontend, match: ChannelMatch) -> BaseFrontend:
    """The front end with noise subtraction if there is noise, and without the bands that the channel leaves empty."""
    if not isinstance(frontend, Frontend):
        return frontend
    options, (low, high) = frontend.options, match.band
    if "noise" in match.effects:
        options = dataclasses.replace(options, denoise=max(options.denoise, _DENOISE))
    low, high = max(low, options.low_hz), min(high, frontend.highest_frequency)
    try:
        narrow = Frontend(dataclasses.replace(options, low_hz=low, high_hz=high))
    except InputError:  # its bands do not fit into what is left
        narrow = Frontend(options)
    return narrow.to(frontend.placement.device)
