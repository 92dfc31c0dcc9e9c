"""`embed` of many files, speech detection included, beside Resemblyzer's pretrained network."""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.interfaces import SMALL
from benchmarks.measure import Measurement, duration, isolated, timed
from ivector_torch.runs.console import format_table

_WINDOWS_AT_ONCE = 256


def run(arguments: Namespace, scratch: Path) -> bool:
    isolated("interfaces", "write_audio", arguments.data, scratch)
    files = sorted(scratch.glob(f"audio{SMALL}/*/*.wav"))
    tools = ["ours", "resemblyzer"] if find_spec("resemblyzer") else ["ours"]
    for threads in arguments.threads:
        found = {tool: isolated("embedding", tool, files, arguments, threads=threads).seconds for tool in tools}
        rows = [[tool, duration(seconds), f"{seconds / found['ours']:.1f}x"] for tool, seconds in found.items()]
        print(f"\n{format_table([[f'{len(files)} files of 3 s; threads: {threads}', 'time', 'over ours'], *rows])}")
    return True


def ours(files: list[Path], arguments: Namespace) -> Measurement:
    from ivector_torch import IVectorSystem
    from ivector_torch.core.memory import choose_device

    system = IVectorSystem.load(arguments.model, choose_device(arguments.device))
    return timed(lambda: system.embed(files), enough=10)


def resemblyzer(files: list[Path], arguments: Namespace) -> Measurement:
    """With its own trimming of silences and its usual windows, but those of all the files in large batches."""
    import torch
    from resemblyzer import VoiceEncoder, preprocess_wav, wav_to_mel_spectrogram

    from ivector_torch.core.memory import choose_device

    encoder = VoiceEncoder(choose_device(arguments.device), verbose=False)

    def windows(path: Path) -> np.ndarray:
        samples = preprocess_wav(soundfile.read(path, dtype="float32")[0])
        spans, frames = encoder.compute_partial_slices(len(samples), rate=1.3, min_coverage=0.75)
        spectrogram = wav_to_mel_spectrogram(np.pad(samples, (0, max(0, spans[-1].stop - len(samples)))))
        return np.stack([spectrogram[own] for own in frames])

    @torch.inference_mode()
    def embed() -> torch.Tensor:
        each = [windows(path) for path in files]
        batches = torch.from_numpy(np.concatenate(each)).to(encoder.device).split(_WINDOWS_AT_ONCE)
        vectors = torch.cat([encoder(batch) for batch in batches]).split([len(own) for own in each])
        return torch.stack([own.mean(0) for own in vectors])

    windows(files[0])  # librosa compiles its functions on first use
    return timed(embed, enough=10)
