"""Say whether two recordings are of the same speaker.

ivector-torch verify enroll=A.wav test=B.wav
ivector-torch verify model=RUN/model enroll=A.wav test=B.wav prior=0.1 format=json
ivector-torch verify speakers=FILE enroll=NAME test=B.wav
"""

import math
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from ivector_torch.commands.job import QuestionOptions, print_json, weak_evidence
from ivector_torch.core.errors import InputError, printable
from ivector_torch.core.options import Probability, as_tuple, option_set
from ivector_torch.diarization.several import embed_and_check
from ivector_torch.io.lists.corpus import ReadingOptions
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.scoring import score_one
from ivector_torch.model.speakers import Speakers


@option_set
class Config(QuestionOptions):
    enroll: tuple[str, ...] | str = ()  # one or more recordings of the speaker, or with `speakers` a name
    prior: Probability = 0.5  # the probability, before listening, that the speaker is the same


class Answer(NamedTuple):
    """Its fields are the keys of the JSON."""

    score: float
    same_speaker: bool | None  # None if the scores are not calibrated, as is `probability`
    probability: float | None  # that the speaker is the same
    prior: float
    enrolled_speech_seconds: float | None  # None for enrolments that do not record it
    speech_seconds: float
    several_speakers: bool  # in one of the recordings
    cautions: list[str]


def run(config: Config) -> None:
    enrolled = as_tuple(config.enroll)
    if not enrolled or (config.speakers and len(enrolled) > 1):
        raise InputError(
            "enroll is missing: it names recordings of the speaker, or with speakers= one enrolled speaker"
        )
    test, system = config.test_path, config.load()
    known = Speakers.load(Path(config.speakers).expanduser(), system) if config.speakers else None
    paths = [*(Path(path).expanduser() for path in enrolled if known is None), test]
    embedded, flags = embed_and_check(system, paths, channel=config.channel)
    speaker, tested = embedded[:-1] if known is None else known.embeddings_of(enrolled[0]), embedded[-1:]
    score, reading = score_one(system, speaker, tested), ReadingOptions(channel=config.channel)
    cautions = [
        *(config.several_speakers_caution(system, path, path, reading) for path in compress(paths, flags)),
        *weak_evidence(system, Embeddings.concatenate([speaker, tested]), [score]),
    ]
    log_odds = score - system.threshold(config.prior) if system.calibrated else None
    seconds = [round(float(side.speech_seconds.sum()), 2) for side in (speaker, tested)]
    answer = Answer(
        score=score,
        same_speaker=None if log_odds is None else log_odds >= 0,
        probability=None if log_odds is None else (1 + math.tanh(log_odds / 2)) / 2,
        prior=config.prior,
        enrolled_speech_seconds=None if math.isnan(seconds[0]) else seconds[0],
        speech_seconds=seconds[1],
        several_speakers=any(flags),
        cautions=list(filter(None, cautions)),
    )
    if config.format == "json":
        print_json(answer._asdict())
    else:
        print(printable(_as_text(answer)))


def _as_text(answer: Answer) -> str:
    if answer.probability is None:
        lines = [f"score: {answer.score:.4f}", "The scores are not calibrated, so there is no decision."]
    else:
        decision = "same speaker" if answer.same_speaker else "different speakers"
        chance = f"the same with probability {answer.probability:.3f}, at a prior of {answer.prior:g}"
        lines = [f"log-likelihood ratio: {answer.score:.4f}", f"decision: {decision} ({chance})"]
    enrolled = "" if answer.enrolled_speech_seconds is None else f"{answer.enrolled_speech_seconds:.1f} s enrolled, "
    return "\n".join([*lines, f"speech: {enrolled}{answer.speech_seconds:.1f} s tested", *answer.cautions])
