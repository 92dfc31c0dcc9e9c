"""Say which enrolled speaker a recording is of, if any.

ivector-torch identify model=RUN/model speakers=FILE test=B.wav
"""

from ivector_torch.commands.outputs import required
from ivector_torch.commands.verify import QuestionOptions, caution_on
from ivector_torch.core.options import Count, Fraction, option_set
from ivector_torch.runs.console import Console, format_table
from ivector_torch.systems.speakers import Speakers


@option_set
class Config(QuestionOptions):
    top: Count = 5  # how many of the likeliest speakers to list
    unknown_prior: Fraction = 0.5  # the probability, before listening, that the speaker is none of the enrolled


def run(config: Config) -> None:
    path = required(config.speakers, "speakers", "the file of enrolled speakers")
    system, test = config.load()
    speakers, tested = Speakers.load(path, system), system.embeddings([test], channel=config.channel)
    found = speakers.identify_embedded(tested, config.top, config.unknown_prior)
    rows = [
        [one.name, f"{one.score:.2f}", "" if one.probability is None else f"{one.probability:.3f}"]
        for one in found.ranking
    ]
    if found.unknown_probability is None:
        verdict = "The scores are not calibrated, so this is only the closest speaker."
    else:
        verdict = f"None of them, with probability {found.unknown_probability:.3f}."
    if caution := caution_on(system, tested, found.ranking[0].score):
        verdict += f"\n{caution}"
    table = format_table([["enrolled", "score", "probability"], *rows])
    Console().say(f"speaker: {found.speaker or 'unknown'}\n\n{table}\n\n{verdict}")
