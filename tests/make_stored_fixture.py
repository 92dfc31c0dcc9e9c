"""Writes tests/stored/versionN for the format version in development. Once that is released, its files never change.

PYTHONPATH=.:tests python tests/make_stored_fixture.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch

from ivector_torch import IVectorSystem, Speakers
from ivector_torch.backend import PLDA, NormOptions, fit_norm
from ivector_torch.backend.ceiling import Ceiling, VoiceSpace
from ivector_torch.backend.fusion import ChannelTraits, Fusion
from ivector_torch.core.linalg import seeded_normal
from ivector_torch.frontend import EnergyDetector, SileroDetector
from ivector_torch.frontend.frontend import ModuleFrontend
from ivector_torch.model.domain import Reweighted, Voices, confined
from ivector_torch.model.embedders import Embeddings, ModuleEmbedder, PrecomputedEmbedder
from ivector_torch.model.scoring import marked_calibrated
from ivector_torch.model.views import FusedScores, GenderRouter, Subsystem, WeightedSum
from ivector_torch.store import models

STORED = Path(__file__).parent / "stored"
AUDIO = STORED / "a.wav", STORED / "b.wav"


class Framer(torch.nn.Module):
    """Stands for a user's own front end."""

    def __init__(self, features):
        super().__init__()
        self.register_buffer("weights", seeded_normal(0, torch.zeros(1), 80, features))

    def forward(self, waveforms):
        return (waveforms.unfold(1, 80, 80) @ self.weights).abs().sqrt()


class Pooler(Framer):
    """Stands for a user's own embedder."""

    def forward(self, waveforms):
        return super().forward(waveforms).mean(1)


def own_modules():
    first = IVectorSystem.load(STORED / "version1/model")
    return {"frontend": Framer(first.frontend.dimension), "embedder": Pooler(first.subspace.rank)}


def load_fixture(folder, device="cpu"):
    return IVectorSystem.load(folder / "model", device, **({} if "version1" in folder.name else own_modules()))


def scores_of_parts(system):
    """Each part of the outer sum, with its weight and its share of the offset. Kaldi's part had no offset."""
    combiner, parts = system.combiner, list(system.subsystems)
    if len(combiner.parts):
        pairs = zip(combiner.ranges, combiner.parts, strict=True)
        return [IVectorSystem(parts[own], part, system.detector).verify(*AUDIO) for own, part in pairs]
    weights = combiner.weights.tolist()
    offset = float(combiner.offset) / max(1, sum(weight != 1 for weight in weights))
    return [
        w * IVectorSystem([part]).verify(*AUDIO) + offset * (w != 1) for w, part in zip(weights, parts, strict=True)
    ]


def system_of_every_type():
    """The subsystems of version 1, as they are migrated, and one for each type that has been added since."""
    parts = [part for folder in sorted(STORED.glob("version1*")) for part in load_fixture(folder).subsystems]
    first, modules = parts[0], own_modules()
    plda, rank = first.scorer, first.embedder.dimension
    cohort = plda.projection.mean + seeded_normal(0, plda.mean, 8, rank)
    frontend = ModuleFrontend(modules["frontend"], 8000, first.embedder.frontend.dimension)
    parts += [
        first.replace(norm=fit_norm(plda, cohort.float(), torch.arange(8) // 2, NormOptions(method="zt"))),
        first.replace(embedder=first.embedder.replace(frontend=frontend)),
        first.replace(embedder=ModuleEmbedder(modules["embedder"], 8000, rank)),
    ]
    combiners = [WeightedSum.of([1.0]) for _ in parts]
    parts, combiners = [*parts, *parts[:2]], [*combiners, GenderRouter([WeightedSum.of([1.0]), WeightedSum.of([2.0])])]
    parts, combiners = [*parts, first.replace(clean_scorer=plda)], [*combiners, fused(rank)]
    return IVectorSystem(parts, WeightedSum.of([1.0] * len(combiners), parts=combiners), EnergyDetector())


def fused(rank):
    """A fusion of two scores, with random weights."""

    def random(*shape):
        return 0.1 * seeded_normal(0, torch.zeros(1), *shape)

    traits = ChannelTraits(random(rank), random(rank, 2), random(2).abs(), random(3), torch.tensor([5000.0, 3, 9]))
    weights = random(10), random(11, 3), random(14, 4)
    return FusedScores(
        Fusion(traits, torch.ones(2, 2), torch.ones(2), torch.tensor([0.0, 5]), *weights), 1, random(2, 4)
    )


def adapted_network():
    """A tiny network that is guarded, adapted to a domain and reweighted, with random weights."""
    from store.test_onnx import write_network

    with tempfile.TemporaryDirectory() as folder:
        imported = IVectorSystem.from_onnx(write_network(Path(folder, "tiny.onnx")))
    view, vectors = imported.subsystems[0], imported.embed(AUDIO)
    projection, unit = view.scorer.projection, torch.eye(vectors.shape[1]).double()
    ceiling = Ceiling(
        VoiceSpace([projection], torch.linspace(0.9, 0.1, len(unit)).double()), torch.tensor([-1.0, 2.0]).double()
    )
    weights = torch.tensor([0.5, 0.25]).double()
    adapted = IVectorSystem(
        [view.replace(scorer=PLDA(projection, unit[0], unit, unit.clone()))],
        Reweighted(weights, weights[0].clone(), [WeightedSum.of([1.0])]),
        imported.detector,
        ceiling=ceiling,
    )
    new = Embeddings.of_vectors(vectors.repeat(20, 1) + 0.1 * seeded_normal(0, vectors, 40, len(unit)), [view.embedder])
    return confined(marked_calibrated(adapted), imported, new, None, Voices(vectors.double(), 1.0, 0.0, 0.5, 0.1))


def write_fixture(folder):
    system = system_of_every_type()
    shutil.rmtree(folder, ignore_errors=True)
    system.save(folder / "model")
    IVectorSystem(
        system.subsystems[:1], detector=SileroDetector(), least_known_band=2500.0, pools_enrolments=True
    ).save(folder / "neural")
    IVectorSystem([Subsystem(PrecomputedEmbedder(system.subspace.rank), system.scorer)]).save(folder / "embeddings")
    (network := adapted_network()).save(folder / "network")
    (folder / "network.json").write_text(json.dumps(network.verify(*AUDIO)))
    speakers = Speakers(system)
    speakers.enroll("a", AUDIO[0])
    speakers.save(folder / "speakers")
    (folder / "scores.json").write_text(json.dumps(scores_of_parts(system)))


if __name__ == "__main__":
    write_fixture(STORED / f"version{models.FORMAT_VERSION}")
