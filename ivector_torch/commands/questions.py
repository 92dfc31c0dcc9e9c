"""What `verify` and `identify` share: their keys, and the cautions that go with an answer."""

import json
import math
import shlex
from pathlib import Path
from typing import Any, Literal

from ivector_torch.commands.job import chosen_model
from ivector_torch.commands.outputs import required
from ivector_torch.core.memory import choose_device
from ivector_torch.core.options import Natural, option_set
from ivector_torch.io.corpus import ReadingOptions
from ivector_torch.system import IVectorSystem
from ivector_torch.systems.embeddings import Embeddings
from ivector_torch.systems.verifier import Verifier

_WEAK_ODDS, _SHORT_SECONDS = 10, 3.0


@option_set
class QuestionOptions:
    model: str | None = None  # a stored model, such as RUN/model, or `bundled`. None: the bundled one
    speakers: str | None = None  # the file of enrolled speakers
    test: str | None = None  # the recording in question
    channel: Natural | None = None  # of recordings with several, from 0
    format: Literal["text", "json"] = "text"  # of the answer about one recording: text or json
    device: str = "auto"  # auto, cpu, cuda or cuda:N

    @property
    def test_path(self) -> Path:
        return required(self.test, "test", "the recording to test")

    def load(self) -> IVectorSystem:
        return IVectorSystem.load(chosen_model(self.model, self.format == "json"), choose_device(self.device))

    def several_speakers_caution(
        self, system: Verifier, name: str | Path, data: str | Path, reading: ReadingOptions
    ) -> str:
        """About the recording `name`, with the command line that diarizes `data` as it was read here."""
        keys = {"data.eval": data, "model": self.model, "speakers": self.speakers if system.calibrated else None}
        keys |= {f"data.{key}": json.dumps(value) for key, value in vars(reading).items() if value is not False}
        typed = shlex.join(f"{key}={value}" for key, value in keys.items() if value not in (None, "null"))
        return (
            f"{name} seems to hold more than one speaker, so the answer may be about either or neither. "
            f"To see who speaks when: ivector-torch diarize {typed}"
        )


def print_json(answer: dict[str, Any]) -> None:
    """On one line, so that the answers of many commands make a JSON Lines file."""
    print(json.dumps(answer, allow_nan=False))


def weak_evidence(system: Verifier, recordings: Embeddings, scores: list[float]) -> list[str | None]:
    """For each score, why it should not be relied on, if it should not.

    There is a recording for each score, or there is one score that rests on all the recordings.
    """
    bands = recordings.bands.where(system.has_unknown_band(recordings), math.inf).view(len(scores), -1).amin(1)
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
