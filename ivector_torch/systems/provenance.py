"""Vectors of one extractor mean nothing to another's back end, even where the two have the same rank."""

from collections.abc import Iterable

from ivector_torch.core.errors import InputError
from ivector_torch.io.sources import Embedding, Utterance
from ivector_torch.systems.verifier import Verifier


def require_one_extractor(system: Verifier | None, utterances: Iterable[Utterance]) -> str | None:
    """Of the model and of all vectors that `extract` wrote. Its digest is returned, where any of them names it."""
    examples = {u.source.extractor: u for u in utterances if isinstance(u.source, Embedding) and u.source.extractor}
    expected, owner = system and system.info.get("embeddings_extractor"), "the model's"
    if examples and system and not system.reads_embeddings:
        expected = system.embedder_fingerprint()
    for extractor, utterance in examples.items():
        if not expected:
            expected, owner = extractor, f"that of {utterance.origin}"
        if extractor != expected:
            raise InputError(
                f"{utterance.origin}: these vectors come from another extractor than {owner}. "
                "Extract them again with the same model"
            )
    return str(expected) if expected else None
