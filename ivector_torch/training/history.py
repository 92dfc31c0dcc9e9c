"""What a system's `info` records of how it was made."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ivector_torch.runs.dataset import Dataset
from ivector_torch.systems.provenance import require_one_extractor
from ivector_torch.systems.verifier import Verifier
from ivector_torch.training.recipe import Recipe


def with_history(
    system: Verifier,
    earlier: Mapping[str, Any],
    recipe: Recipe,
    datasets: Sequence[Dataset],
    subspace_data: Sequence[str],
    notes: Sequence[str] = (),
    shifts: Mapping[str, Any] | None = None,
) -> Verifier:
    """`subspace_data` holds the id digests of the datasets that T was trained on, unless it has seen others since."""
    info: dict[str, Any] = {
        "recipe": json.loads(json.dumps(dataclasses.asdict(recipe))),  # as it will be after saving and loading
        "data": earlier.get("data", {}) | {dataset.name: _summary(dataset) for dataset in datasets},
        "subspace_data": list(subspace_data),
        "notes": list(notes),
        "shifts": {moment: dataclasses.asdict(shift) for moment, shift in (shifts or {}).items()},
    }
    if "credit" in earlier:  # for the speech that trained it, whose licence may ask for that
        info["credit"] = earlier["credit"]
    utterances = (utterance for dataset in datasets for utterance in dataset.utterances)
    if system.reads_embeddings:
        info["embeddings_extractor"] = earlier.get("embeddings_extractor") or require_one_extractor(None, utterances)
    return system.replace(info=info)


def _summary(dataset: Dataset) -> dict[str, object]:
    speakers = {utterance.speaker for utterance in dataset.utterances} - {None}
    hours = dataset.seconds / 3600
    return {"kind": dataset.kind, "utterances": len(dataset.entries), "speakers": len(speakers), "hours": hours}
