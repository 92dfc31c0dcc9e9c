"""Importing the speaker networks that WeSpeaker, 3D-Speaker and sherpa-onnx publish as ONNX files.

sherpa-onnx publishes the other two's networks, with metadata that names the family and its features. The makers' own
exports have none, and are known by the names of their input and output.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ivector_torch.backend import Cosine, Projection
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import validate
from ivector_torch.frontend import SileroDetector
from ivector_torch.frontend.kaldi import KaldiFrontendOptions, KaldiMfccOptions
from ivector_torch.model.combiners import WeightedSum
from ivector_torch.model.network import FilterBank, Network, open_network, run_network
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem

_FAMILY_OF_NAMES = {("feats", "embs"): "wespeaker", ("feature", "embedding"): "3d-speaker"}
_FEATURES = {"wespeaker": ("hamming", 0), "3d-speaker": ("povey", 1)}  # the window, and `normalize_samples`
_SCORE_WEIGHT = 0.01  # of a calibrated model's scores beside the network's cosine, until better weights are found


def import_onnx(
    path: Path, beside: IVectorSystem | None = None, family: str | None = None, sample_rate: int | None = None
) -> IVectorSystem:
    """A system that scores by the network's cosine, alone or as one more view of `beside`. It is not calibrated."""
    network = _read_network(path, family, sample_rate)
    plain = Projection(torch.zeros(network.size).double(), torch.eye(network.size).double())
    view, note = Subsystem(network, Cosine(plain)), f"Imported the network {path.name}."
    if beside is None:
        return IVectorSystem([view], detector=SileroDetector(), info={"notes": [note]})
    if beside.sample_rate != network.sample_rate:
        raise InputError(f"{path}: reads audio at {network.sample_rate} Hz, and the model at {beside.sample_rate} Hz")
    combiner = WeightedSum.of([_SCORE_WEIGHT, 1], parts=[beside.combiner, WeightedSum.of([1])])
    info = beside.info | {"notes": [*beside.info.get("notes", []), note]}
    views = [*beside.subsystems, view.to(beside.device)]
    return beside.replace(subsystems=views, combiner=combiner, calibrated_for="", info=info)


def _read_network(path: Path, family: str | None, sample_rate: int | None) -> Network:
    if not path.is_file():
        raise InputError(f"{path}: no such ONNX file")
    content = torch.from_numpy(np.fromfile(path, np.uint8))
    session = open_network(content, str(path), torch.device("cpu"))
    frontend, normalize_samples = _features_of(session, path, {"framework": family, "sample_rate": sample_rate})
    try:  # Two lengths show that it takes any, and give the size of its vectors.
        trials = (torch.randn(1, frames, frontend.dimension, generator=torch.Generator()) for frames in (50, 75))
        size = min(run_network(session, features).shape[1] for features in trials)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Network(frontend, content, size, normalize_samples)


def _features_of(session: Any, path: Path, keys: dict[str, Any]) -> tuple[FilterBank, bool]:
    """From the file's metadata, then from the user's keys, and then from the family."""
    stated, inputs, outputs = session.get_modelmeta().custom_metadata_map, session.get_inputs(), session.get_outputs()
    for name, value in keys.items():
        if value is not None and stated.setdefault(name, str(value)) != str(value):
            raise InputError(f"{path}: says that its {name} is {stated[name]!r:.60}, and not {value!r}")
    names = tuple(port.name for port in (*inputs, *outputs))
    family, known = stated.get("framework") or _FAMILY_OF_NAMES.get(names), " or ".join(_FEATURES)
    if family is not None and family not in _FEATURES:
        raise InputError(f"{path}: the features of the family {family!r:.60} are unknown; those of {known} are known")
    if (len(inputs), len(outputs)) != (1, 1) or len(inputs[0].shape) != 3 or isinstance(inputs[0].shape[1], int):
        ports = ", ".join(f"{port.name} {port.shape}" for port in (*inputs, *outputs))
        raise InputError(f"{path}: must turn [batch, any number of frames, bands] into [batch, size], and has {ports}")
    if family is None:
        raise InputError(f"{path}: does not say which features {names[0]!r:.60} takes. Give family={known}")
    if (normalization := stated.get("feature_normalize_type") or "global-mean") != "global-mean":
        raise InputError(f"{path}: its feature_normalize_type {normalization!r:.60} is unknown; global-mean is known")
    (window, normalizes), bands = _FEATURES[family], inputs[0].shape[2] if isinstance(inputs[0].shape[2], int) else 80
    try:
        rate, normalizes = int(stated.get("sample_rate", 16000)), int(stated.get("normalize_samples", normalizes))
        keys = {"sample_frequency": rate, "window_type": window, "num_mel_bins": bands, "num_ceps": bands}
        spectra = validate(KaldiMfccOptions, keys | {"use_energy": False})
    except ValueError as error:
        raise InputError(f"{path}: its sample_rate, normalize_samples or bands cannot be used: {error}") from None
    return FilterBank(KaldiFrontendOptions(statics=bands, mfcc=spectra, delta_order=0, cmn_window=0)), bool(normalizes)
