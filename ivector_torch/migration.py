"""Models of earlier format versions, brought up to the current one as they are loaded."""

from ivector_torch.backend import PLDA, EmbeddingNorm, ScoreNorm
from ivector_torch.subsystem import Subsystem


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
