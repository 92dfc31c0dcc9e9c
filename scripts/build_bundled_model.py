"""Train the bundled model again, from your own copies of its three corpora.

    python scripts/build_bundled_model.py LibriSpeech speechocean762 speech_commands_v0.02 OUT [KEY=VALUE ...]

With --keep-extractors it trains only the back ends, the fusion and the ceiling, so enrolled speakers stay valid.

LibriSpeech must hold its dev and test sets and train-clean-100. bundled_speakers.yaml lists the speakers, and how many
utterances of each are used. The keys are those of `train`. To bundle the result, put OUT in the place of
ivector_torch/bundled. Its training audio was cropped and encoded at a low rate, so yours gives a similar model, not the
same one.
"""

import argparse
import itertools
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import yaml

from ivector_torch import InputError, IVectorSystem
from ivector_torch.core.errors import first_few
from ivector_torch.store import models

SPEAKERS = Path(__file__).with_name("bundled_speakers.yaml")
OPTIONS = {"fusion": True, "ubm.components": 256, "tv.rank": 140, "tv.iterations": 2, "augmentation": 5}
MOST_BYTES = 12_000_000
WORDS_EACH = 3  # Speech Commands has single words, which are joined into utterances.
CREDIT = [
    "LibriSpeech, © 2014 Vassil Panayotov; Panayotov, Chen, Povey and Khudanpur, ICASSP 2015. CC BY 4.0.",
    "speechocean762; Zhang, Zhang, Wang, Yan, Song, Huang, Li, Povey and Wang, Interspeech 2021. CC BY 4.0.",
    "Speech Commands v0.02; Warden, 2018. CC BY 4.0.",
]
LEAST_VALUES = 2000  # A smaller tensor is not worth rounding.


def quantized(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """A stored model's description with T in 8 bits and the back ends' matrices in 16. `tensors` changes to match.

    T is estimated far less precisely than that. The space of distances needs no more than 8 bits either. The other
    matrices have a single step, which keeps them symmetric.
    """
    if isinstance(node, list):
        return [quantized(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if (name := node.get("tensor")) is None:
        return {key: quantized(value, tensors) for key, value in node.items()}
    if (values := tensors.get(name)) is not None:  # a shared tensor is met twice
        is_coarse = values.dim() == 3 or ("space.projections" in name and values.dim() == 2)
        if values.numel() < LEAST_VALUES or not (is_coarse or values.dtype == torch.float64):
            return node
        dtype = torch.int8 if is_coarse else torch.int16
        largest = values.abs().amax(-1, keepdim=True) if is_coarse else values.abs().max()
        steps = largest.clamp_min(1e-12) / torch.iinfo(dtype).max
        tensors |= {f"{name}.codes": (tensors.pop(name) / steps).round().to(dtype), f"{name}.steps": steps}
    return {"type": "Quantized", "codes": {"tensor": f"{name}.codes"}, "steps": {"tensor": f"{name}.steps"}}


def save_compact(folder: Path, system: IVectorSystem) -> None:
    tree, tensors = models.take_apart(system)
    tree = quantized(tree | {"info": None}, tensors)
    tree["calibrated_for"] = models.put_together(tree, dict(tensors)).fingerprint() if system.calibrated else ""
    models.write_model(folder, tree, tensors, system.info)


def files_by_speaker(corpus: str, root: Path) -> dict[str, list[Path]]:
    pattern, speaker_of = {
        "librispeech": ("*/*/*/*.flac", lambda path: path.parents[1].name),
        "speechocean762": ("WAVE/SPEAKER*/*.WAV", lambda path: path.parent.name.removeprefix("SPEAKER")),
        "commands": ("*/*_nohash_*.wav", lambda path: path.name.partition("_")[0]),
    }[corpus]
    files = defaultdict(list)
    for path in sorted(root.glob(pattern)):
        files[speaker_of(path)].append(path)
    return files


def utterances(corpus: str, root: Path, counts: dict[str, int]) -> Iterator[tuple[Path, list[Path]]]:
    """Each one's place as speaker/session/name, and its files. They are spread evenly over all that a speaker has."""
    by_speaker, size = files_by_speaker(corpus, root), WORDS_EACH if corpus == "commands" else 1
    if missing := [speaker for speaker in counts if len(by_speaker[speaker]) < size]:
        raise InputError(f"{root}: has too little of {len(missing)} speakers of {corpus}: {first_few(missing)}")
    for speaker, count in counts.items():
        spoken, count = by_speaker[speaker], min(count, len(by_speaker[speaker]) // size)
        chosen = [spoken[index * len(spoken) // (count * size)] for index in range(count * size)]
        for number in range(count):
            files = chosen[number * size : (number + 1) * size]
            session = files[0].parent.name if corpus == "librispeech" else "sitting"
            yield Path(f"{corpus}-{speaker}", session, f"{number}.wav"), files


def build(roots: dict[str, Path], speakers: Path, out: Path, options: dict[str, object], keep: bool) -> None:
    counts = yaml.safe_load(speakers.read_text("utf-8"))
    models.require_replaceable(out)
    listed = list(itertools.chain(*(utterances(corpus, root, counts[corpus]) for corpus, root in roots.items())))
    with tempfile.TemporaryDirectory() as folder:
        for place, files in listed:
            (path := folder / place).parent.mkdir(parents=True, exist_ok=True)
            parts = [soundfile.read(file, dtype="int16") for file in files]
            soundfile.write(path, np.concatenate([samples for samples, _ in parts]), parts[0][1])
        if keep:
            system = IVectorSystem.load().refit(folder, options=options, verbose=True)
        else:
            system = IVectorSystem.fit(folder, options=OPTIONS | options, verbose=True)
    system.info["credit"] = CREDIT
    save_compact(out, system)
    if (size := sum(file.stat().st_size for file in out.iterdir())) > MOST_BYTES:
        raise InputError(f"{out}: has {size:,} bytes, and a bundled model may have {MOST_BYTES:,}")
    print(f"{out}: {size:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    corpora = ("librispeech", "speechocean762", "commands")
    for name in (*corpora, "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--speakers", type=Path, default=SPEAKERS, help="another list like bundled_speakers.yaml")
    parser.add_argument("--keep-extractors", action="store_true", help="those of the present bundled model")
    arguments = parser.parse_args()
    roots = {name: getattr(arguments, name) for name in corpora}
    options = {key: yaml.safe_load(value) for key, _, value in (text.partition("=") for text in arguments.keys)}
    try:
        build(roots, arguments.speakers, arguments.out, options, arguments.keep_extractors)
    except (InputError, OSError, soundfile.LibsndfileError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
