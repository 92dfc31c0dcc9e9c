"""Models of format version 1, brought up to the current version as they are loaded."""

import contextlib
from typing import Any

import torch

from ivector_torch.backend import PLDA, EmbeddingNorm, ScoreNorm
from ivector_torch.model.combiners import GENDERS, Combiner, GenderRouter, WeightedSum
from ivector_torch.model.embedders import PrecomputedEmbedder
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem


def subsystem_node(old: Any) -> dict[str, Any]:
    """Version 1 had one type of extractor for every kind of system, and none for embeddings."""
    if not isinstance(old, dict) or not isinstance(extractor := old["extractor"], dict | None):
        raise ValueError("it describes no system")
    embedder: dict[str, Any] = {"type": "PrecomputedEmbedder", "size": 0}  # `from_version_1` finds the size
    if extractor is not None:
        embedder = {"frontend": extractor["frontend"], "ubm": extractor["ubm"]}
        embedder["type"] = "FrameExtractor" if extractor.get("keeps_frames") else "StatisticsExtractor"
        if extractor["subspace"] is not None:
            embedder |= {"type": "IVectorExtractor", "subspace": extractor["subspace"]}
    return {"embedder": embedder, "scorer": old["scorer"], "norm": old.get("norm")}


def from_version_1(old: list[dict[str, Any]], parts: list[dict[str, Any]], info: dict[str, Any]) -> IVectorSystem:
    """`parts` are the built arguments of each subsystem. Its gender, scale and offset now belong to the combiner."""
    for part in parts:
        if isinstance(part["embedder"], PrecomputedEmbedder):
            with contextlib.suppress(AttributeError):  # the checks then say what is wrong
                part["embedder"] = PrecomputedEmbedder(len(part["scorer"].projection.mean))
    scales, offsets = ([float(node.get(key, usual)) for node in old] for key, usual in (("scale", 1), ("offset", 0)))
    combiner: Combiner = WeightedSum.of(scales, sum(offsets))
    if (genders := tuple(node.get("gender") for node in old)) == GENDERS:
        combiner = GenderRouter(
            [WeightedSum.of([scale], offset) for scale, offset in zip(scales, offsets, strict=True)]
        )
    elif any(genders) or not torch.tensor([*scales, *offsets]).isfinite().all():
        raise ValueError("its genders or its calibration are not those of a trained system")
    kept = {key: value for key, value in info.items() if key != "calibrated"}
    if isinstance(notes := kept.get("notes"), list):  # whether a system is calibrated is now worked out, and not noted
        kept["notes"] = [note for note in notes if "not calibrated" not in str(note)]
    return IVectorSystem([Subsystem(**part) for part in parts], combiner, info=kept)


def with_basis_free_cohort(subsystem: Subsystem) -> Subsystem:
    """Version 1 stored a PLDA cohort as coordinates in an eigenbasis, but not the basis.

    The basis is computed on the CPU, where a model is loaded, and the coordinates become projected embeddings again.
    They are the true ones only if this processor, LAPACK and thread count give the eigenvectors that training got.
    """
    plda, norm = subsystem.scorer, subsystem.norm
    if not (isinstance(plda, PLDA) and isinstance(norm, ScoreNorm)):
        return subsystem
    embeddings = plda.projected_from_probes(norm.probes)
    return subsystem.replace(
        norm=EmbeddingNorm(norm.options, embeddings, model_moments=norm.model_moments, projected=True)
    )
