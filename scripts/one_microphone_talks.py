"""Simulate conversations around one microphone, as development data for diarization.

    python scripts/one_microphone_talks.py DATA TRUTH OUT [--seconds 120] [--count 20] [--speakers 2 2 3 4 1]

DATA holds recordings of one speaker each, and TRUTH has lines `utterance speaker session group`. OUT gets the talks and
their reference.rttm. Each speaker comes from one session, and is filtered to the talk's mean long-term spectrum, which
removes their own microphone along with a part of the voice. The speakers talk unequally much, in one room and noise.

With --as-recorded there is no filter and no room. --each limits the seconds that a speaker has, for crowds.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile
from scipy import ndimage, signal

from ivector_torch.core.trials import Turn
from ivector_torch.io.audio.clips import read_audio
from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.io.lists.rttm import rttm_lines
from ivector_torch.io.lists.table import listed, read_table

MOST_UTTERANCES = 14
LONGEST_TURN = 15  # seconds


def equalised(voices: list[np.ndarray], rate: int) -> list[np.ndarray]:
    """With one smoothed spectrum, and unit variance."""
    powers = [signal.welch(voice[: 30 * rate], nperseg=256)[1] for voice in voices]
    spectra = ndimage.gaussian_filter1d(np.log(np.array(powers) + 1e-12), 5)
    filters = np.fft.fftshift(np.fft.irfft(np.exp((spectra.mean(0) - spectra) / 2)), 1)
    filtered = [signal.oaconvolve(voice, taps, "same") for voice, taps in zip(voices, filters, strict=True)]
    return [voice / voice.std() for voice in filtered]


def converse(
    voices: dict[str, np.ndarray], seconds: int, rate: int, random: np.random.Generator
) -> tuple[np.ndarray, list[Turn]]:
    """Turns of about 3 s, with short pauses and a little overlap."""
    names, shares = list(voices), random.dirichlet([2] * len(voices))
    audio, turns, at = np.zeros((seconds + LONGEST_TURN + 1) * rate), [], rate // 2
    while at < seconds * rate and (chances := shares * [len(voice) > 2 * rate for voice in voices.values()]).any():
        name = names[random.choice(len(names), p=chances / chances.sum())]
        said, voices[name] = np.split(voices[name], [int(rate * np.clip(random.lognormal(1, 0.8), 0.5, LONGEST_TURN))])
        if len(loud := np.flatnonzero(abs(said) > 0.5)) >= rate / 32:
            said = said[loud[0] : loud[-1]]
            audio[at : at + len(said)] += said * 10 ** (random.uniform(-3, 3) / 20)
            turns.append(Turn(at / rate, (at + len(said)) / rate, name))
            at += len(said) + int(rate * random.uniform(-0.2, 0.6))
    return audio[:at], turns


def in_a_room(audio: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """It reverberates for 0.2 to 0.5 s, and has a low noise 15 to 30 dB down."""
    response = random.standard_normal(rate // 2) * 10 ** (-3 * np.arange(rate // 2) / rate / random.uniform(0.2, 0.5))
    response *= 0.5 / np.linalg.norm(response)
    response[0] = 1
    audio = signal.oaconvolve(audio, response)[: len(audio)]
    noise = signal.lfilter([1], [1, -0.9], random.standard_normal(len(audio)))
    return audio + noise / noise.std() * audio.std() * 10 ** (-random.uniform(15, 30) / 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "truth", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--speakers", type=int, nargs="+", default=[2, 2, 3, 4, 1], help="of each talk in turn")
    parser.add_argument("--each", type=int, default=1000)
    parser.add_argument("--as-recorded", action="store_true")
    arguments = parser.parse_args()

    table = read_table(arguments.truth)
    table.require_width(4, 4, "utterance speaker session group")
    clips = {listed(u.id): u.source for u in read_corpus(arguments.data, labels=False).utterances}
    sessions = defaultdict(lambda: defaultdict(list))
    for utterance, speaker, session in zip(*map(table.text, range(3)), strict=True):
        sessions[speaker][session].append(clips[utterance])
    arguments.out.mkdir(parents=True, exist_ok=True)
    reference = {}
    for number, size in zip(range(arguments.count), itertools.cycle(arguments.speakers)):
        random, name = np.random.default_rng([number, arguments.seconds]), f"talk{number:02}"
        present = random.choice(sorted(sessions), size, replace=False).tolist()
        heard = [list(map(read_audio, max(sessions[who].values(), key=len)[:MOST_UTTERANCES])) for who in present]
        if len(rates := {rate for said in heard for _, rate in said}) > 1:
            parser.error(f"{arguments.data}: the recordings need one sample rate")
        (rate,) = rates
        voices = [np.concatenate([samples.double().numpy() for samples, _ in said]) for said in heard]
        voices = [voice / voice.std() for voice in voices] if arguments.as_recorded else equalised(voices, rate)
        limited = {who: voice[: arguments.each * rate] for who, voice in zip(present, voices, strict=True)}
        audio, reference[name] = converse(limited, arguments.seconds, rate, random)
        audio = audio if arguments.as_recorded else in_a_room(audio, rate, random)
        soundfile.write(arguments.out / f"{name}.wav", 0.8 * audio / abs(audio).max(), rate)
    (arguments.out / "reference.rttm").write_text("".join(map(rttm_lines, reference, reference.values())), "utf-8")


if __name__ == "__main__":
    main()
