"""Make development tasks from adaptation audio whose speakers are known, so that evaluation trials are only reported.

    python scripts/development_sets.py DATA TRUTH OUT [--channel NAME] [--one-session]

TRUTH has lines `utterance speaker session group`. Trials stay inside a group, and a target trial pairs two sessions
unless --one-session says that each speaker has only one. OUT gets

    all/                     every speaker, with trials: for systems that are not adapted
    fold1/, fold2/           adapt/ (unlabelled) holds half of the speakers, and eval/ the other half

With --channel, the audio first passes through a simulated channel.
"""

import argparse
import io
import itertools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy import signal

from ivector_torch.io.audio.clips import read_audio
from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.io.lists.table import listed, read_table


class Row(NamedTuple):
    utterance: str
    speaker: str
    session: str
    group: str


class Scene(NamedTuple):
    rate: int
    random: np.random.Generator
    other_talker: Callable[[], np.ndarray]


def through_codec(samples: np.ndarray, rate: int, **encoding: object) -> np.ndarray:
    buffer = io.BytesIO()
    soundfile.write(buffer, 0.7 * samples / np.abs(samples).max(), rate, **encoding)
    buffer.seek(0)
    with soundfile.SoundFile(buffer) as file:
        return file.read(len(samples))


def mixed(samples: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    return samples + noise * samples.std() / noise.std() * 10 ** (-snr_db / 20)


def telephone(samples: np.ndarray, scene: Scene) -> np.ndarray:
    """A handset's resonance, the 300 to 3400 Hz band and µ-law, back at the original rate."""
    narrow = signal.resample_poly(samples, 8000, scene.rate)
    narrow += scene.random.uniform(0, 2) * signal.lfilter(
        *signal.iirpeak(scene.random.uniform(800, 3000), 2, 8000), narrow
    )
    narrow = signal.sosfilt(signal.butter(4, [300, 3400], "bandpass", fs=8000, output="sos"), narrow)
    return signal.resample_poly(through_codec(narrow, 8000, format="WAV", subtype="ULAW"), scene.rate, 8000)


def codec(samples: np.ndarray, scene: Scene) -> np.ndarray:
    """GSM 06.10 on the whole band, at 26 kbit/s for 16 kHz audio."""
    return through_codec(samples, scene.rate, format="WAV", subtype="GSM610")


def clipping(samples: np.ndarray, scene: Scene) -> np.ndarray:
    limit = np.quantile(np.abs(samples), scene.random.uniform(0.7, 0.95))
    return samples.clip(-limit, limit)


def babble(samples: np.ndarray, scene: Scene) -> np.ndarray:
    talkers = [np.resize(scene.other_talker(), len(samples)) for _ in range(6)]
    return mixed(samples, sum(talker / talker.std() for talker in talkers), scene.random.uniform(5, 15))


CHANNELS = {function.__name__: function for function in (telephone, codec, clipping, babble)}


def write_directory(folder: Path, rows: list[Row], paths: dict[str, str], trials: bool, one_session: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "wav.scp").write_text("".join(f"{row.utterance} {paths[row.utterance]}\n" for row in rows))
    if not trials:
        return
    (folder / "utt2spk").write_text("".join(f"{row.utterance} {row.speaker}\n" for row in rows))
    with open(folder / "trials", "w") as file:
        for a, b in itertools.combinations(rows, 2):
            same = a.speaker == b.speaker
            if a.group == b.group and (one_session or not same or a.session != b.session):
                file.write(f"{a.utterance} {b.utterance} {'target' if same else 'nontarget'} {a.group}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "truth", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--channel", choices=CHANNELS)
    parser.add_argument("--one-session", action="store_true")
    arguments = parser.parse_args()

    table = read_table(arguments.truth)
    table.require_width(4, 4, "utterance speaker session group")
    rows = [Row(*fields) for fields in zip(*map(table.text, range(4)), strict=True)]
    clips = {listed(u.id): u.source for u in read_corpus(arguments.data, labels=False).utterances}
    (arguments.out / "wav").mkdir(parents=True, exist_ok=True)
    paths = {}
    for number, row in enumerate(rows):
        clip = clips[row.utterance]
        if not arguments.channel and clip.start == 0 and clip.end is None:
            paths[row.utterance] = clip.path
            continue
        audio, rate = read_audio(clip)
        samples, random = audio.double().numpy(), np.random.default_rng(zlib.crc32(row.utterance.encode()))

        def other_talker(random: np.random.Generator = random, speaker: str = row.speaker) -> np.ndarray:
            others = [other.utterance for other in rows if other.speaker != speaker]
            return read_audio(clips[others[random.integers(len(others))]])[0].double().numpy()

        if arguments.channel:
            samples = CHANNELS[arguments.channel](samples, Scene(rate, random, other_talker))
        paths[row.utterance] = str((arguments.out / "wav" / f"{number}.wav").absolute())
        soundfile.write(paths[row.utterance], 0.5 * samples / np.abs(samples).max(), rate, "PCM_16")

    write_directory(arguments.out / "all", rows, paths, True, arguments.one_session)
    speakers = [speaker for _, speaker in sorted({(row.group, row.speaker) for row in rows})]
    for fold in (1, 2):
        tested = set(speakers[fold - 1 :: 2])
        for name, is_eval in (("adapt", False), ("eval", True)):
            half = [row for row in rows if (row.speaker in tested) == is_eval]
            write_directory(arguments.out / f"fold{fold}" / name, half, paths, is_eval, arguments.one_session)


if __name__ == "__main__":
    main()
