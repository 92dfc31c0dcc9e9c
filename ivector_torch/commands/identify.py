"""Say which enrolled speaker each recording is of, if any.

ivector-torch identify speakers=people test=b.wav
ivector-torch identify speakers=people test=archive model=run/model out=found
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ivector_torch.commands.job import Job, JobOptions, open_job
from ivector_torch.commands.outputs import file_checksum, required
from ivector_torch.commands.verify import QuestionOptions, caution_of_several, file_or_corpus, weak_evidence
from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.options import Count, Fraction, option_set
from ivector_torch.diarization.several import embed_and_check
from ivector_torch.io.audio.encoded import is_audio
from ivector_torch.io.lists.corpus import ReadingOptions, read_corpus
from ivector_torch.io.lists.table import write_csv
from ivector_torch.model.speakers import Speakers
from ivector_torch.runs.console import format_table
from ivector_torch.runs.dataset import Dataset

IDENTIFIED = "identified.csv"
_ONLY_RANKED = "The scores are not calibrated, so the speakers are ranked and nobody is named."


@option_set
class Config(QuestionOptions, JobOptions):
    test: str | None = None  # a recording, or many: a folder, a Kaldi directory, a manifest or embeddings
    top: Count = 5  # how many of the likeliest speakers to list for one recording
    unknown_prior: Fraction = 0.5  # the probability, before listening, that the speaker is none of the enrolled
    self_adapt: bool = True  # adapt the model to many recordings first, where enough people recur in them
    data: ReadingOptions = ReadingOptions()


class Row(NamedTuple):
    """Its fields are the columns of the CSV."""

    id: str  # of the utterance. In a folder, that is the file's relative path
    speaker: str | None = None  # empty if a stranger is likelier, or the recording is unusable
    probability: float | None = None  # that this answer is right, also where the answer is a stranger
    speech_seconds: float | None = None  # how much speech the answer rests on
    cause: str | None = None  # why the recording is unusable
    closest: str | None = None  # the enrolled speaker with the best score, even if a stranger is likelier
    score: float | None = None  # that speaker's log-likelihood ratio
    several_speakers: str | None = None  # `yes` if it seems to hold more than one voice
    caution: str | None = None  # why the answer should not be relied on, if it should not


def run(config: Config) -> None:
    known = required(config.speakers, "speakers", "the file of enrolled speakers")
    test = required(config.test, "test", "the recording, or the folder of recordings")
    if config.channel is not None:
        config = replace(config, data=replace(config.data, channel=config.channel))
    channel = config.data.channel
    if not (isinstance(channel, str) or config.out or test.is_dir() or (test.is_file() and not is_audio(test))):
        with config.loaded_system() as system:
            _identify_one(config, Speakers.load(known, system), test, channel)
    elif config.format == "json":
        raise InputError(f"format=json is for one recording, without out=. The answers for many go to {IDENTIFIED}")
    else:
        _identify_many(config, known, test)


def _identify_one(config: Config, speakers: Speakers, test: Path, channel: int | None) -> None:
    system = speakers.system
    tested, (has_several,) = embed_and_check(system, [test], channel=channel)
    answer = speakers.identify_embedded(tested, config.top, config.unknown_prior)
    cautions = [caution_of_several(config, system, test, test, config.data)] if has_several else []
    cautions += filter(None, weak_evidence(system, tested, [answer.ranking[0].score]))
    rows = [[name, f"{score:.2f}", "" if chance is None else f"{chance:.3f}"] for name, score, chance in answer.ranking]
    table, unknown = format_table([["enrolled", "score", "probability"], *rows]), answer.unknown_probability
    verdict = _ONLY_RANKED if unknown is None else f"The probability that it is none of them is {unknown:.3f}."
    facts = answer._asdict() | {"probability": answer.probability, "ranking": [row._asdict() for row in answer.ranking]}
    facts["speech_seconds"] = round(float(tested.speech_seconds), 2)
    config.print_answer([f"speaker: {answer.speaker or 'unknown'}\n\n{table}\n", verdict], facts, has_several, cautions)


def _identify_many(config: Config, known: Path, test: Path) -> None:
    with open_job(config) as job:
        job.note_extractor(corpus := read_corpus(test, config.data, labels=False, must_exist=False))
        if not len(speakers := Speakers.load(known, job.system)):
            raise InputError(f"{known}: holds no speakers")
        dataset = Dataset.of("test", corpus, job.run)
        inputs = file_checksum(known), dataset.key, config.unknown_prior, config.self_adapt
        job.claim_results("identify", [IDENTIFIED], *inputs, reads=[known, test])
        usable = _rows(job, speakers, dataset, config, test) if dataset.entries else {}
        if not job.leads:
            return
        ids = [utterance.id for utterance in corpus.utterances]
        rows = [usable.get(name) or Row(name, cause=str(dataset.problems[name])) for name in ids]
        write_csv(job.out.stage(IDENTIFIED), Row._fields, rows)
        job.out.commit()
        if causes := [row.cause for row in rows if row.cause]:
            job.console.say(first_few(causes, "\n"))
        named = sum(row.speaker is not None for row in rows)
        counts = f"{named:,} named, {len(usable) - named:,} unknown, {len(causes):,} unusable"
        job.console.say(f"Wrote {len(rows):,} recordings to {job.out.path / IDENTIFIED}: {counts}")


def _rows(job: Job, speakers: Speakers, dataset: Dataset, config: Config, test: Path) -> dict[str, Row]:
    """Of the usable recordings, by id."""
    from ivector_torch.training.archives import identify_archive  # One recording need not wait for this import.

    embedded, flags = job.embed_and_check(dataset)
    if not (len(tests := embedded.embeddings) and job.leads):
        return {}
    with job.console.stage("identifying"):
        answers, system, adapting = identify_archive(speakers, tests, config.unknown_prior, config.self_adapt)
    job.console.say(*adapting)
    cautions, rows = weak_evidence(system, tests, [answer.ranking[0].score for answer in answers]), {}
    for utterance, answer, seconds, has_several, caution in zip(
        embedded.utterances, answers, tests.speech_seconds.tolist(), flags, cautions, strict=True
    ):
        notes = [_ONLY_RANKED if answer.probability is None else caution]
        if has_several:
            notes.append(caution_of_several(config, system, "It", file_or_corpus(utterance, test), config.data))
        rows[utterance.id] = Row(
            id=utterance.id,
            speaker=answer.speaker,
            probability=None if answer.probability is None else round(answer.probability, 4),
            speech_seconds=None if math.isnan(seconds) else round(seconds, 2),
            closest=answer.ranking[0].name,
            score=round(answer.ranking[0].score, 4),
            several_speakers="yes" if has_several else None,
            caution=" ".join(filter(None, notes)),
        )
    return rows
