"""Writes tests/stored/versionN for the format version in development. Once that is released, its files never change.

PYTHONPATH=. python tests/make_stored_fixture.py
"""

import json
import shutil
from pathlib import Path

import torch

from ivector_torch import IVectorSystem, Speakers, store
from ivector_torch.backend import NormOptions, fit_norm
from ivector_torch.linalg import seeded_normal

STORED = Path(__file__).parent / "stored"
AUDIO = STORED / "a.wav", STORED / "b.wav"


def subsystems_of_every_type():
    """Those of version 1, as they are migrated, and one for each type that has been added since."""
    parts = [part for folder in sorted(STORED.glob("version1*")) for part in IVectorSystem.load(folder / "model").parts]
    plda = parts[0].scorer
    cohort = plda.projection.mean + seeded_normal(0, plda.mean, 8, len(plda.projection.mean))
    parts.append(parts[0].replace(norm=fit_norm(plda, cohort.float(), torch.arange(8) // 2, NormOptions(method="zt"))))
    return parts


def write_fixture(folder):
    system = IVectorSystem(subsystems_of_every_type(), {"calibrated": False})
    shutil.rmtree(folder, ignore_errors=True)
    system.save(folder / "model")
    speakers = Speakers(system)
    speakers.enroll("a", AUDIO[0])
    speakers.save(folder / "speakers")
    (folder / "scores.json").write_text(json.dumps([IVectorSystem([part]).verify(*AUDIO) for part in system.parts]))


if __name__ == "__main__":
    write_fixture(STORED / f"version{store.FORMAT_VERSION}")
