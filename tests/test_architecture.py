"""Imports point down, and each outside library stays in the layer that it belongs to."""

import ast

import pytest
from helpers import ROOT

COMMANDS = "train score extract evaluate verify enroll identify calibrate fuse import_kaldi inspect"
LAYERS = [  # a module may import its own package, and the layers before its own
    "errors spans options process distributed trials",
    "memory parallel linalg thin model",
    "frames synthetic",
    "io frontend gmm evaluation",
    "tv backend recordings",
    "adaptation",
    "baselines",
    "subsystem",
    "store_checks migration",
    "store",
    "system",
    "speakers kaldi_import",
    "pipeline cli",
    f"{COMMANDS} __init__",
]
LEVELS = {name: level for level, layer in enumerate(LAYERS) for name in layer.split()}
HOMES = {
    "hydra": {"cli"},
    "omegaconf": {"cli"},
    "soundfile": {"io", "synthetic"},
    "av": {"io"},
    "kaldiio": {"io"},
    "pyarrow": {"io"},
    "safetensors": {"store", "speakers", "pipeline"},
    "pickle": set(),
}
WITHOUT_FILES = {"frontend", "gmm", "tv", "backend", "adaptation", "baselines"}


@pytest.mark.parametrize(
    "path", sorted((ROOT / "ivector_torch").rglob("*.py")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_imports(path):
    own = path.relative_to(ROOT / "ivector_torch").parts[0].removesuffix(".py")
    assert own in LEVELS
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                top, *below = (f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name).split(
                    "."
                )
                assert own in HOMES.get(top, {own}), f"{own} imports {top}"
                if top == "ivector_torch" and below[0] != own:
                    assert LEVELS[below[0]] < LEVELS[own], f"{own} imports {below[0]}"
                    assert own not in WITHOUT_FILES or below[0] != "io", f"{own} reads files"
