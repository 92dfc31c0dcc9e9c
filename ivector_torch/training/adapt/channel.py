"""Estimating the new domain's channel, and training the extractors further on the source as it sounds through it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ivector_torch.core.errors import InputError
from ivector_torch.frontend import BaseFrontend, Frontend
from ivector_torch.model.embedders import IVectorExtractor, StatisticsExtractor
from ivector_torch.model.scoring import is_fused
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset
from ivector_torch.simulation import matching
from ivector_torch.simulation.matching import MIN_SECONDS, ChannelMatch, match_channel
from ivector_torch.training.extractors import train_subspaces, train_ubms
from ivector_torch.training.recipe import Recipe

MIXED_SHARE = 0.25  # with so many recordings like the source, training on the new channel alone would cost them
_MIN_RECORDINGS = 15  # to estimate a channel from
_DENOISE = 2.0  # times the noise floor; chosen on development trials in simulated rooms


class ChannelEstimate(NamedTuple):
    match: ChannelMatch | None
    note: str  # for the user


def estimate_channel(source: Dataset | None, new: Dataset, system: IVectorSystem, recipe: Recipe) -> ChannelEstimate:
    if source is None or {source.kind, new.kind} != {"audio"}:
        return ChannelEstimate(None, "The channel is not matched: that needs audio in data.train and data.adapt.")
    rate, seed, is_asked, run = system.sample_rate, recipe.seed, recipe.adapt.channel, new.run
    with run.console.stage(f"estimating the channel, {new.name}"):
        samples = [
            dataset.excerpts(matching.SAMPLE, matching.SECONDS, rate, seed, MIN_SECONDS) for dataset in (source, new)
        ]
        if min(map(len, samples)) < _MIN_RECORDINGS:
            if is_asked:
                raise InputError(
                    f"+adapt=channel needs {_MIN_RECORDINGS} recordings of {MIN_SECONDS} s or more in each domain"
                )
            return ChannelEstimate(None, "The channel is not matched: there are too few recordings.")
        # One process decides for all: the choice among simulations is sensitive to rounding.
        match = run.world.gather(
            match_channel(samples[0], samples[1], rate, seed, is_asked) if run.world.leads else None
        )[0]
    if match is None:
        return ChannelEstimate(None, "The channel is not matched: it is like the source.")
    if (
        is_fused(system) and match.unchanged >= MIXED_SHARE and not is_asked
    ):  # a matched system cannot compare across them
        return ChannelEstimate(None, "The channel is not matched: the audio is a mix, which the model is trained for.")
    return ChannelEstimate(match, f"The new channel has {match.describe()}. It is simulated on the source.")


def train_further(
    matched: Dataset, extractors: Sequence[IVectorExtractor], system: IVectorSystem, match: ChannelMatch, recipe: Recipe
) -> list[IVectorExtractor]:
    frontends = [_suited(extractor.frontend, match) for extractor in extractors]
    ubms = train_ubms(matched, frontends, system.detector, recipe, [extractor.ubm for extractor in extractors])
    views = [StatisticsExtractor(*pair) for pair in zip(frontends, ubms, strict=True)]
    return train_subspaces(matched, views, system.detector, recipe, [extractor.subspace for extractor in extractors])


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
