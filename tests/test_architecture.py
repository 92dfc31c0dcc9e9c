"""Imports point down, and each outside library stays in the layer that it belongs to."""

import ast

import pytest
from helpers import ROOT

COMMANDS = "train score extract evaluate verify enroll identify cluster diarize calibrate fuse import_kaldi inspect"
LAYERS = [  # a module may import its own package, and the layers before its own
    "core distributed",
    "kernels",
    "io frontend gmm evaluation",
    "tv backend",
    "adaptation simulation",
    "model",
    "store",
    "diarization",
    "runs",
    "training",
    "commands",
    f"{COMMANDS} import_onnx __init__ __main__",
]
LEVELS = {name: level for level, layer in enumerate(LAYERS) for name in layer.split()}
HOMES = {
    "hydra": {"commands"},
    "omegaconf": {"commands"},
    "soundfile": {"io", "simulation"},
    "av": {"io"},
    "kaldiio": {"io"},
    "pyarrow": {"io"},
    "safetensors": {"store", "runs", "frontend"},
    "matplotlib": {"evaluation"},
    "torchaudio": {"frontend", "model"},
    "pickle": set(),
}
WITHOUT_FILES = {"frontend", "gmm", "tv", "backend", "adaptation", "kernels"}
PUBLIC_CLASSES = {"model/system.py", "model/speakers.py"}  # their methods call the layers above


@pytest.mark.parametrize(
    "path", sorted((ROOT / "ivector_torch").rglob("*.py")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_imports(path):
    own = path.relative_to(ROOT / "ivector_torch").parts[0].removesuffix(".py")
    assert own in LEVELS
    tree = ast.parse(path.read_text())
    is_public = path.relative_to(ROOT / "ivector_torch").as_posix() in PUBLIC_CLASSES
    for node in tree.body if is_public else ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                top, *below = (f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name).split(
                    "."
                )
                assert own in HOMES.get(top, {own}), f"{own} imports {top}"
                if top == "ivector_torch" and below[0] != own:
                    assert LEVELS[below[0]] < LEVELS[own], f"{own} imports {below[0]}"
                    assert own not in WITHOUT_FILES or below[0] != "io", f"{own} reads files"
