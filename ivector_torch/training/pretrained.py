"""Systems whose embeddings others made: the plain cosine is their baseline, and their back end stays near it."""

import dataclasses
from collections.abc import Sequence

import torch

from ivector_torch.backend import Cosine, Projection
from ivector_torch.backend.held_out import folds, sessions_of
from ivector_torch.backend.reliance import choose_reliance
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import EmbeddedCorpus
from ivector_torch.systems.combiners import WeightedSum
from ivector_torch.systems.embedders import Embedder, ModuleEmbedder, PrecomputedEmbedder
from ivector_torch.systems.subsystem import Subsystem
from ivector_torch.systems.verifier import Verifier
from ivector_torch.training.recipe import Recipe

_FOLDS = 4


def are_pretrained(embedders: Sequence[Embedder]) -> bool:
    return all(isinstance(embedder, PrecomputedEmbedder | ModuleEmbedder) for embedder in embedders)


def plain_cosine(system: Verifier) -> Verifier:
    """The same embedders with no back end. The cosines of several are averaged."""
    parts = [
        Subsystem(one, Cosine(Projection(torch.zeros(one.dimension), torch.eye(one.dimension)).to(system.device)))
        for one in system.embedders
    ]
    return Verifier(parts, WeightedSum.mean_of(len(parts)), system.detector)


def with_reliance(recipe: Recipe, source: Dataset, embedders: Sequence[Embedder], corpus: EmbeddedCorpus) -> Recipe:
    """Fill in `backend.reliance`, unless the user has set it or has asked for a back end of another form."""
    options, speakers, console = recipe.backend, corpus.speakers, source.run.console
    if speakers is None or options.reliance is not None or not (options.is_plain_plda and are_pretrained(embedders)):
        return recipe
    sessions = sessions_of([utterance.id for utterance in corpus.utterances])
    with console.stage(f"comparing back ends, {source.name}"):
        held_out = list(folds(speakers, sessions, _FOLDS, recipe.seed))
        chosen = (
            choose_reliance(corpus.embeddings.items, speakers, held_out, options) if source.run.world.leads else None
        )
    chosen = source.run.world.gather(chosen)[0]  # one process decides for all
    assert chosen
    if chosen.errors:
        here, cosine, full = (f"{100 * chosen.errors[one]:.2f}%" for one in (chosen.value, 0, 1))
        reason = f"held-out speakers have an EER of {here}, beside {cosine} by centred cosine and {full} by full PLDA"
    else:
        reason = "the speakers are too few to show that anything beats the cosine"
    console.say(f"backend.reliance={chosen.value:g}: {reason}.")
    return dataclasses.replace(recipe, backend=dataclasses.replace(options, reliance=chosen.value))
