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
from ivector_torch.systems.speakers import Speakers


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
        score = Speakers.load(Path(config.speakers).expanduser(), system).verify(
            enrolled[0], test, channel=config.channel
        )
    else:
        score = system.verify([Path(path).expanduser() for path in enrolled], test, channel=config.channel)
    if not system.calibrated:
        print(f"score: {score:.4f}\nThe scores are not calibrated, so there is no decision.")
        return
    log_odds = score - system.threshold(config.prior)
    decision, probability = "same speaker" if log_odds >= 0 else "different speakers", (1 + math.tanh(log_odds / 2)) / 2
    print(f"log-likelihood ratio: {score:.4f}")
    print(f"decision: {decision} (the same with probability {probability:.3f}, at a prior of {config.prior:g})")
