"""Say whether two recordings are of the same speaker.

ivector-torch verify model=RUN/model enroll=A.wav test=B.wav prior=0.5
ivector-torch verify model=RUN/model speakers=FILE enroll=NAME test=B.wav
"""

import math
from pathlib import Path

from ivector_torch.commands.job import A_MODEL
from ivector_torch.commands.outputs import required
from ivector_torch.core.errors import InputError
from ivector_torch.core.memory import choose_device
from ivector_torch.core.options import Natural, Probability, as_tuple, option_set
from ivector_torch.system import IVectorSystem
from ivector_torch.systems.embeddings import Embeddings
from ivector_torch.systems.speakers import Speakers

_WEAK_ODDS, _SHORT_SECONDS = 10, 3.0


@option_set
class QuestionOptions:
    model: str | None = None  # a stored model, such as RUN/model
    speakers: str | None = None  # the file of enrolled speakers
    test: str | None = None  # the recording in question
    channel: Natural | None = None  # of recordings with several, from 0
    device: str = "auto"  # auto, cpu, cuda or cuda:N

    def load(self) -> tuple[IVectorSystem, Path]:
        model, test = required(self.model, "model", A_MODEL), required(self.test, "test", "the recording to test")
        return IVectorSystem.load(model, choose_device(self.device)), test


@option_set
class Config(QuestionOptions):
    enroll: tuple[str, ...] | str = ()  # one or more recordings of the speaker, or with `speakers` a name
    prior: Probability = 0.5  # the probability, before listening, that the speaker is the same


def run(config: Config) -> None:
    enrolled = as_tuple(config.enroll)
    if not enrolled or (config.speakers and len(enrolled) > 1):
        raise InputError(
            "enroll is missing: it names recordings of the speaker, or with speakers= one enrolled speaker"
        )
    system, test = config.load()
    if config.speakers:
        speaker = Speakers.load(Path(config.speakers).expanduser(), system).embeddings_of(enrolled[0])
        tested = system.embeddings([test], channel=config.channel)
    else:
        both = system.embeddings([*(Path(path).expanduser() for path in enrolled), test], channel=config.channel)
        speaker, tested = both[:-1], both[-1:]
    score = system.score_one(speaker, tested)
    if system.calibrated:
        log_odds = score - system.threshold(config.prior)
        decision, probability = (
            "same speaker" if log_odds >= 0 else "different speakers",
            (1 + math.tanh(log_odds / 2)) / 2,
        )
        print(f"log-likelihood ratio: {score:.4f}")
        print(f"decision: {decision} (the same with probability {probability:.3f}, at a prior of {config.prior:g})")
    else:
        print(f"score: {score:.4f}\nThe scores are not calibrated, so there is no decision.")
    seconds = [float(side.speech_seconds.sum()) for side in (speaker, tested)]
    print(f"speech: {'' if math.isnan(seconds[0]) else f'{seconds[0]:.1f} s enrolled, '}{seconds[1]:.1f} s tested")
    if caution := caution_on(system, Embeddings.concatenate([speaker, tested]), score):
        print(caution)


def caution_on(system: IVectorSystem, recordings: Embeddings, score: float) -> str | None:
    """Why the answer should not be relied on, if it should not."""
    if (is_unknown := system.has_unknown_band(recordings)).any():
        return (
            f"The evidence is weak: the speech ends at {float(recordings.bands[is_unknown].min()):.0f} Hz, and the "
            "model has not seen such a narrow band. Adapt or calibrate it on audio like this."
        )
    if system.calibrated and abs(score) < math.log(_WEAK_ODDS):
        is_short = (recordings.speech_seconds < _SHORT_SECONDS).any()
        return f"The evidence is weak: it is less than {_WEAK_ODDS} to 1.{' More speech would help.' * bool(is_short)}"
    return None
