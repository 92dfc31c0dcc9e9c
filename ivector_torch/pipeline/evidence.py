"""What systems make of a whole corpus."""

from collections.abc import Sequence

import torch

from ivector_torch.backend.scorer import Items
from ivector_torch.errors import InputError
from ivector_torch.io.corpus import Corpus
from ivector_torch.pipeline.dataset import Dataset
from ivector_torch.pipeline.provenance import require_one_extractor
from ivector_torch.pipeline.run import Run
from ivector_torch.pipeline.shards import Shard
from ivector_torch.pipeline.survey import Survey
from ivector_torch.system import Evidence, IVectorSystem


def dataset_for(name: str, corpus: Corpus, systems: Sequence[IVectorSystem], run: Run) -> Dataset:
    frontends = [] if corpus.kind == "embeddings" else [f for system in systems for f in system.frontends]
    return Dataset(Survey.of(name, corpus, run.world), frontends, run)


def gather_evidence(dataset: Dataset, systems: Sequence[IVectorSystem]) -> list[Evidence]:
    """Each system's evidence of every utterance, from one pass. An unusable recording is an error."""
    dataset.require_all_usable()
    if dataset.survey.kind == "embeddings":
        if systems[0].gender_dependent and not all(utterance.gender for utterance in dataset.usable):
            raise InputError(f"{dataset.name}: a gender-dependent model needs spk2gender beside the embeddings")
        require_one_extractor(systems[-1], dataset.usable)
        found = [system.evidence_of_vectors(dataset.embeddings()) for system in systems]
    else:
        first = systems[0]

        def with_affinities(shard: Shard, items: list[Items]) -> list[Items]:
            blank = torch.zeros(len(items[0]), len(first.parts), device=first.device)
            return [first.affinities(shard.frames) if first.gender_dependent else blank, *items]

        extractors = list(dict.fromkeys(extractor for system in systems for extractor in system.extractors))
        affinities, *items = dataset.extract(extractors, finish=with_affinities)
        dataset.require_all_usable()
        found = [Evidence(affinities, [items[extractors.index(e)] for e in system.extractors]) for system in systems]
    if not systems[0].gender_dependent:
        return found
    # A gender label, where there is one, outweighs the UBMs' guess.
    known = [[utterance.gender == part.gender for part in systems[0].subsystems] for utterance in dataset.usable]
    return [
        one._replace(affinities=one.affinities + 1e6 * torch.tensor(known, device=one.affinities.device))
        for one in found
    ]
