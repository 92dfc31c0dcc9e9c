"""Archives: many recordings of one speaker each, grouped or named by a system that first adapts itself to them.

The constants were chosen on the development parts of five tasks, whole and with people recurring less or not at all.
"""

import copy

import torch
from torch import Tensor

from ivector_torch.backend.clustering import Dendrogram, separation
from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import spans
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.scoring import pair_scores
from ivector_torch.model.speakers import Identification, Speakers, shared_channel
from ivector_torch.model.system import IVectorSystem
from ivector_torch.training.adapt.self_training import TOO_FEW, SelfAdapted, self_adapted

_MOST_RECORDINGS = 20_000  # Their pairs take 20 bytes each, which is 4 GB.
_SMALL_ARCHIVE, _NEARLY_ALL = 500, 0.9
_GROUPED_AT_ONCE = 2500  # for identifying, whose time must not grow with the square of the archive
# Ratios at which merging may stop. In a new domain all ratios shift, so no single one serves.
_THRESHOLDS = torch.arange(0.25, 9, 0.25).tolist()
_FEW_GROUPS, _FEW_THRESHOLD = 4, -0.5  # Among so few, two recordings are often one speaker's before any evidence.
_MOST_SHARED = 1.0  # Most pairs also score high where few people speak, so no more is put down to a channel.
SURE_SECONDS = 1.0  # of speech. Shorter recordings are often placed wrongly
_NEAREST_BY_CHANCE = 0.9  # how far a nearest neighbour stands out, in standard deviations of the scores


def require_clusterable(recordings: int, num_speakers: int | None) -> None:
    """It needs no audio, so it can refuse before the work."""
    if not recordings:
        raise InputError("clustering needs at least one recording")
    if recordings > _MOST_RECORDINGS:
        raise InputError(
            f"clustering scores every pair, so it takes at most {_MOST_RECORDINGS:,} recordings, not {recordings:,}. "
            "Cluster a part, enrol its clusters, and identify the rest"
        )
    if num_speakers is not None and num_speakers not in range(1, recordings + 1):
        raise InputError(f"num_speakers={num_speakers}: must be from 1 to the {recordings:,} usable recordings")


@torch.no_grad()
def cluster_archive(
    system: IVectorSystem, archive: Embeddings, num_speakers: int | None, self_adapt: bool
) -> tuple[Tensor, list[str]]:
    """Each recording's speaker [N], from 0 and on the CPU, and notes on the adapting."""
    require_clusterable(len(archive), num_speakers)
    system, note, _ = _adapted(system, archive) if self_adapt else (system, "", False)
    if not (num_speakers or system.calibrated):
        raise InputError(f"{note} The model's scores are not calibrated, so clustering needs num_speakers".lstrip())
    tree = _tree(system, archive)
    return tree.cut(count=num_speakers) if num_speakers else best_cut(tree), [note] * self_adapt


def _adapted(system: IVectorSystem, archive: Embeddings) -> SelfAdapted:
    """In a small archive chance can pass for people who recur, so a guarded model's own groups get a veto."""
    if system.ceiling and system.calibrated and 0 < len(archive) <= _SMALL_ARCHIVE:
        groups = best_cut(_tree(system, archive))
        if len(groups.unique()) > _NEARLY_ALL * len(archive):
            return SelfAdapted(system, TOO_FEW, False)
    result = self_adapted(system, archive)
    # Adapting has removed the channel that these very recordings share. Any others still get the former answers.
    return result._replace(system=result.system.replace(ceiling=None)) if result.is_adapted else result


def _tree(system: IVectorSystem, archive: Embeddings) -> Dendrogram:
    scores = pair_scores(system, archive)
    if system.ceiling and system.calibrated and len(scores):
        scores -= shared_channel(scores.median()).clamp_max(_MOST_SHARED)
    return Dendrogram(scores)


def best_cut(tree: Dendrogram) -> Tensor:
    """The clusters that stand furthest apart, among the cuts of a tree of log-likelihood ratios.

    Everyone has a nearest neighbour. If those clusters stand out no further than that would make them, most people
    occur once, and each cluster has to beat chance.
    """
    thresholds = [_FEW_THRESHOLD, *_THRESHOLDS] if tree.cut(_FEW_THRESHOLD).max() < _FEW_GROUPS else _THRESHOLDS
    cuts, scores = list({int(cut.max()): cut for cut in map(tree.cut, thresholds)}.values()), tree.scores()
    if len(cuts) == 1:
        return cuts[0]
    chance = _NEAREST_BY_CHANCE * float(scores.std())
    clearest = max(cuts, key=lambda cut: separation(scores, cut))
    if separation(scores, clearest, chance) > 0:
        return clearest
    return max(cuts, key=lambda cut: separation(scores, cut, chance))


@torch.no_grad()
def identify_archive(
    speakers: Speakers, archive: Embeddings, unknown_prior: float, self_adapt: bool
) -> tuple[list[Identification], IVectorSystem, list[str]]:
    """Each recording's answer, the system that gave it, and notes on the adapting."""
    adapted = _adapted(speakers.system, archive) if self_adapt else None
    notes = [adapted.note] if adapted else []
    if not (adapted and adapted.is_adapted):
        return speakers.identify_each(archive, 1, unknown_prior), speakers.system, notes
    speakers, answers = copy.copy(speakers), []
    speakers.system = adapted.system
    for part in (archive[block] for block in spans(len(archive), _GROUPED_AT_ONCE)):
        voices = best_cut(_tree(adapted.system, part))
        answers += speakers.identify_each(part, 1, unknown_prior, voices)
    return answers, adapted.system, notes
