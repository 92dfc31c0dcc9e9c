"""Say which enrolled speaker a recording is of, if any. For many recordings it writes DIR/identified.csv.

ivector-torch identify speakers=FILE test=B.wav
ivector-torch identify model=RUN/model speakers=FILE test=DATA out=DIR
"""

import dataclasses
import math
from dataclasses import field
from pathlib import Path
from typing import NamedTuple

from ivector_torch.commands.claim import Claim, file_checksum, fingerprint
from ivector_torch.commands.job import JobOptions, QuestionOptions, chosen_model, open_job, print_json, weak_evidence
from ivector_torch.commands.outputs import required
from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.options import Count, Fraction, option_set
from ivector_torch.diarization.several import SeveralSpeakers, embed_and_check
from ivector_torch.io.audio.encoded import is_audio
from ivector_torch.io.lists.corpus import ReadingOptions, read_corpus
from ivector_torch.io.lists.table import write_csv
from ivector_torch.model.extraction import analyzer_of, embeddings_from, measures_of, speech_check_of
from ivector_torch.model.speakers import Identification, Speakers
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.console import Console, format_table
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import EmbeddedCorpus, embed_dataset, embed_for
from ivector_torch.store import models

IDENTIFIED = "identified.csv"
_ONLY_CLOSEST = "The scores are not calibrated, so this is only the closest speaker."


@option_set
class Config(QuestionOptions, JobOptions):
    test: str | None = None  # a recording, or many: a folder, a Kaldi directory, a manifest or embeddings
    top: Count = 5  # how many of the likeliest speakers to list for one recording
    unknown_prior: Fraction = 0.5  # the probability, before listening, that the speaker is none of the enrolled
    data: ReadingOptions = field(default_factory=ReadingOptions)
    overwrite: bool = False  # replace another identified.csv in `out`


class Row(NamedTuple):
    """Its fields are the columns of the CSV."""

    id: str
    speaker: str | None = None  # None: unknown, or the recording is unusable
    probability: float | None = None  # of that speaker, or of an unknown one
    speech_seconds: float | None = None
    cause: str | None = None  # why the recording is unusable
    closest: str | None = None  # the enrolled speaker with the best score, even if a stranger is likelier
    score: float | None = None
    several_speakers: str | None = None
    caution: str | None = None


def run(config: Config) -> None:
    known, test = required(config.speakers, "speakers", "the file of enrolled speakers"), config.test_path
    reading = config.data if config.channel is None else dataclasses.replace(config.data, channel=config.channel)
    if not (config.out or test.is_dir() or (test.is_file() and not is_audio(test))):
        _identify_one(config, known, reading)
    elif config.format == "json":
        raise InputError(f"format=json is for one recording, without out=. The answers for many go to {IDENTIFIED}")
    else:
        _identify_many(config, known, reading)


def _identify_one(config: Config, known: Path, reading: ReadingOptions) -> None:
    system, test = config.load(), config.test_path
    speakers = Speakers.load(known, system)
    tested, (has_several,) = embed_and_check(system, [test], channel=reading.channel)
    found = speakers.identify_embedded(tested, config.top, config.unknown_prior)
    cautions = [config.several_speakers_caution(system, test, test, reading)] if has_several else []
    cautions += filter(None, weak_evidence(system, tested, [found.ranking[0].score]))
    if config.format == "text":
        Console().say("\n".join([_as_text(found), *cautions]))
        return
    print_json(
        {
            "speaker": found.speaker,
            "probability": found.probability,
            "unknown_probability": found.unknown_probability,
            "ranking": [candidate._asdict() for candidate in found.ranking],
            "speech_seconds": round(float(tested.speech_seconds), 2),
            "several_speakers": has_several,
            "cautions": cautions,
        }
    )


def _as_text(found: Identification) -> str:
    rows = [
        [one.name, f"{one.score:.2f}", "" if one.probability is None else f"{one.probability:.3f}"]
        for one in found.ranking
    ]
    table, unknown = format_table([["enrolled", "score", "probability"], *rows]), found.unknown_probability
    verdict = _ONLY_CLOSEST if unknown is None else f"None of them, with probability {unknown:.3f}."
    return f"speaker: {found.speaker or 'unknown'}\n\n{table}\n\n{verdict}"


def _identify_many(config: Config, known: Path, reading: ReadingOptions) -> None:
    model = chosen_model(config.model)
    with open_job(config) as job:
        system, out, console = job.load(model), job.out, job.run.console
        if not len(speakers := Speakers.load(known, system)):
            raise InputError(f"{known}: holds no speakers")
        corpus, stored = read_corpus(config.test_path, reading, labels=False, must_exist=False), models.checksum(model)
        dataset = Dataset.of("test", corpus, job.run, forgives=True)
        inputs = fingerprint("identify", stored, file_checksum(known), dataset.key, config.unknown_prior)
        job.claim(Claim("identify", inputs, [IDENTIFIED], [model, known, config.test_path], stored))
        found = _rows(speakers, dataset, config, reading) if dataset.entries else {}
        if not job.run.world.leads:
            return
        rows = [found.get(one.id) or Row(one.id, cause=dataset.problems[one.id]) for one in corpus.utterances]
        write_csv(out.stage(IDENTIFIED), Row._fields, rows)
        out.commit()
        if causes := [row.cause for row in rows if row.cause]:
            console.say(first_few(causes, "\n"))
        named = sum(row.speaker is not None for row in rows)
        counts = f"{named:,} named, {len(found) - named:,} unknown, {len(causes):,} unusable"
        console.say(f"Wrote {len(rows):,} recordings to {out.path / IDENTIFIED}: {counts}")


def _embed_and_check_all(system: IVectorSystem, dataset: Dataset) -> tuple[EmbeddedCorpus, list[bool]]:
    """The usable recordings, and whether each seems to hold several speakers, from one pass."""
    if dataset.kind == "embeddings" or not (check := SeveralSpeakers.of(system)):
        (found,) = embed_for([system], dataset, speech_check_of(system))
        return found, [False] * len(found.utterances)
    if dataset.run.world.leads:
        analyzer_of(system).warn_if_narrow(dataset.rates)
    found = embed_dataset(dataset, measures_of(system) + check, system.detector, guard=speech_check_of(system))
    *items, flags = found.embeddings.items
    return found._replace(embeddings=embeddings_from(system, items, found.embeddings.conditions)), flags[
        :, 0
    ].bool().tolist()


def _rows(speakers: Speakers, dataset: Dataset, config: Config, reading: ReadingOptions) -> dict[str, Row]:
    """Of the usable recordings, by id."""
    embedded, flags = _embed_and_check_all(speakers.system, dataset)
    if not len(tests := embedded.embeddings):
        return {}
    answers, rows = speakers.identify_each(tests, 1, config.unknown_prior), {}
    cautions = weak_evidence(speakers.system, tests, [found.ranking[0].score for found in answers])
    for utterance, found, seconds, has_several, caution in zip(
        embedded.utterances, answers, tests.speech_seconds.tolist(), flags, cautions, strict=True
    ):
        notes = [_ONLY_CLOSEST if found.probability is None else caution]
        if has_several:
            own_file = config.test_path / utterance.id  # In a folder of audio, the one file can be diarized alone.
            data = config.test_path if utterance.origin or not own_file.is_file() else own_file
            notes.append(config.several_speakers_caution(speakers.system, "It", data, reading))
        rows[utterance.id] = Row(
            id=utterance.id,
            speaker=found.speaker,
            probability=None if found.probability is None else round(found.probability, 4),
            speech_seconds=None if math.isnan(seconds) else round(seconds, 2),
            closest=found.ranking[0].name,
            score=round(found.ranking[0].score, 4),
            several_speakers="yes" if has_several else None,
            caution=" ".join(filter(None, notes)),
        )
    return rows
