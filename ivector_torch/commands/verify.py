"""Say whether two recordings are of the same speaker.

ivector-torch verify enroll=a.wav test=b.wav
ivector-torch verify model=run/model enroll=a.wav test=b.wav prior=0.1 format=json
ivector-torch verify speakers=people enroll=alice test=b.wav
"""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from itertools import compress
from pathlib import Path
from typing import Any, Literal

from ivector_torch.commands.job import ModelOptions, chosen_model
from ivector_torch.commands.outputs import required
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import Natural, Probability, as_tuple, option_set
from ivector_torch.diarization.several import embed_and_check
from ivector_torch.io.lists.corpus import ReadingOptions, Utterance
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.scoring import has_unknown_band, score_one
from ivector_torch.model.speakers import Speakers
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.console import Console
from ivector_torch.runs.run import start_run

_WEAK_ODDS, _SHORT_SECONDS = 10, 3.0


@option_set
class QuestionOptions(ModelOptions):
    """The keys that `identify` shares."""

    speakers: str | None = None  # the file of enrolled speakers
    test: str | None = None  # the recording in question
    channel: Natural | None = None  # of recordings with several, from 0
    format: Literal["text", "json"] = "text"  # of the answer about one recording: text or json

    @contextmanager
    def loaded_system(self) -> Iterator[IVectorSystem]:
        with start_run(self, None, verbose=False) as run:
            yield IVectorSystem.load(chosen_model(self.model, self.format == "json"), run.device)

    def print_answer(self, lines: list[str], facts: Mapping[str, Any], has_several: bool, cautions: list[str]) -> None:
        """JSON is on one line, so that the answers of many commands make a JSON Lines file."""
        if self.format == "json":
            print(json.dumps({**facts, "several_speakers": has_several, "cautions": cautions}, allow_nan=False))
        else:
            Console().say(*lines, *cautions)


@option_set
class Config(QuestionOptions):
    enroll: tuple[str, ...] | str = ()  # one or more recordings of the speaker, or with `speakers` a name
    prior: Probability = 0.5  # the probability, before listening, that the speaker is the same


def run(config: Config) -> None:
    enrolled = as_tuple(config.enroll)
    if not enrolled or (config.speakers and len(enrolled) > 1):
        raise InputError("enroll is missing: it names the speaker's recordings, or with speakers= one enrolled speaker")
    test = required(config.test, "test", "the recording to test")
    with config.loaded_system() as system:
        known = Speakers.load(Path(config.speakers).expanduser(), system) if config.speakers else None
        paths = [*(Path(path).expanduser() for path in enrolled if known is None), test]
        embedded, flags = embed_and_check(system, paths, channel=config.channel)
        speaker, tested = embedded[:-1] if known is None else known.embeddings_of(enrolled[0]), embedded[-1:]
        score, reading = score_one(system, speaker, tested), ReadingOptions(channel=config.channel)
    cautions = [caution_of_several(config, system, path, path, reading) for path in compress(paths, flags)]
    cautions += filter(None, weak_evidence(system, Embeddings.concatenate([speaker, tested]), [score]))
    enrolled_seconds, seconds = (round(float(side.speech_seconds.sum()), 2) for side in (speaker, tested))
    is_same, probability = None, None
    lines = [f"score: {score:.4f}", "The scores are not calibrated, so there is no decision."]
    if system.calibrated:
        log_odds = score - system.threshold(config.prior)
        is_same, probability = log_odds >= 0, (1 + math.tanh(log_odds / 2)) / 2
        decision = "same speaker" if is_same else "different speakers"
        chance = f"the same with probability {probability:.3f}, at a prior of {config.prior:g}"
        lines = [f"log-likelihood ratio: {score:.4f}", f"decision: {decision} ({chance})"]
    is_timed = not math.isnan(enrolled_seconds)  # Enrolments from vectors, or from an old file, are not.
    lines.append(f"speech: {f'{enrolled_seconds:.1f} s enrolled, ' * is_timed}{seconds:.1f} s tested")
    facts = {"score": score, "same_speaker": is_same, "probability": probability, "prior": config.prior}
    facts |= {"enrolled_speech_seconds": enrolled_seconds if is_timed else None, "speech_seconds": seconds}
    config.print_answer(lines, facts, any(flags), cautions)


def caution_of_several(
    config: Any, system: IVectorSystem, name: str | Path, data: Path, reading: ReadingOptions
) -> str:
    """About the recording `name`, with the command line that diarizes `data` as it was read here."""
    keys = {"data.eval": data, "model": config.model, "speakers": config.speakers if system.calibrated else None}
    keys |= {f"data.{key.name}": json.dumps(getattr(reading, key.name)) for key in fields(ReadingOptions)}
    typed = shlex.join(f"{key}={value}" for key, value in keys.items() if value not in (None, "null", "false"))
    return (
        f"{name} seems to hold more than one speaker, so an answer may be about either or neither. "
        f"To see who speaks when: ivector-torch diarize {typed}"
    )


def file_or_corpus(utterance: Utterance, corpus: Path) -> Path:
    """What to diarize in order to hear an utterance. In a folder of audio, that is the one file."""
    return corpus / utterance.id if not utterance.origin and (corpus / utterance.id).is_file() else corpus


def weak_evidence(system: IVectorSystem, recordings: Embeddings, scores: list[float]) -> list[str | None]:
    """For each score, why it should not be relied on, if it should not.

    There is a recording for each score, or there is one score that rests on all the recordings.
    """
    bands = recordings.bands.where(has_unknown_band(system, recordings), math.inf).view(len(scores), -1).amin(1)
    are_short = (recordings.speech_seconds < _SHORT_SECONDS).view(len(scores), -1).any(1)
    is_calibrated = system.calibrated

    def caution(score: float, unknown_band: float, is_short: bool) -> str | None:
        if math.isfinite(unknown_band):
            return (
                f"The evidence is weak: the speech ends at {unknown_band:.0f} Hz, and the model has not seen such a "
                "narrow band. Adapt or calibrate it on audio like this."
            )
        if is_calibrated and abs(score) < math.log(_WEAK_ODDS):
            return f"The evidence is weak: it is less than {_WEAK_ODDS} to 1.{' More speech would help.' * is_short}"
        return None

    return list(map(caution, scores, bands.tolist(), are_short.tolist()))
