"""Say who spoke when. It writes DIR/diarization.rttm, and a timeline for each recording in DIR/report.html.

ivector-torch diarize data.eval=TALK.wav out=DIR
ivector-torch diarize data.eval=DATA speakers=FILE num_speakers=2 out=DIR

If DATA has a reference.rttm, DIR/metrics.json gets the diarization error rate.
"""

import json
from dataclasses import field

from ivector_torch.commands.claim import Claim, file_checksum, fingerprint
from ivector_torch.commands.job import Job, JobOptions, chosen_model, open_job
from ivector_torch.commands.outputs import METRIC_FILES, SKIPPED, list_skipped, required
from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.options import Count, option_set
from ivector_torch.core.trials import Turn
from ivector_torch.diarization.turns import diarize, require_diarizable
from ivector_torch.evaluation.der import (
    COLLAR_SECONDS,
    DiarizationErrors,
    Diarized,
    diarization_errors,
    render_timelines,
)
from ivector_torch.io.lists.corpus import Corpus, ReadingOptions, read_corpus
from ivector_torch.io.lists.rttm import read_reference, require_distinct_fields, write_rttm
from ivector_torch.model.extraction import analyzer_of
from ivector_torch.model.speakers import Speakers
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset
from ivector_torch.store import models

RTTM, REFERENCE = "diarization.rttm", "reference.rttm"
METRICS, REPORT = METRIC_FILES

Turns = dict[str, list[Turn]]  # by utterance id


@option_set
class DiarizeData(ReadingOptions):
    eval: str | None = None  # one recording, or many: a folder, a Kaldi directory or a manifest


@option_set
class Config(JobOptions):
    data: DiarizeData = field(default_factory=DiarizeData)
    speakers: str | None = None  # the file of enrolled speakers, whose voices then carry their names
    num_speakers: Count | None = None  # in each recording. None: as many as are found
    overwrite: bool = False  # replace other results in `out`


def run(config: Config) -> None:
    data, model = required(config.data.eval, "data.eval", "the recordings to diarize"), chosen_model(config.model)
    known = None if config.speakers is None else required(config.speakers, "speakers", "the file of enrolled speakers")
    with open_job(config) as job:
        system, stored = job.load(model), models.checksum(model)
        speakers = Speakers.load(known, system) if known else None
        require_diarizable(system, speakers, config.num_speakers)
        corpus = read_corpus(data, config.data, labels=False, must_exist=False)
        if corpus.kind != "audio":
            raise InputError(f"{data}: holds {corpus.kind}, and diarization needs audio")
        require_distinct_fields(utterance.id for utterance in corpus.utterances)
        require_distinct_fields(speakers.names if speakers else ())
        reference, notes = _reference_of(corpus)
        dataset = Dataset.of("data.eval", corpus, job.run)
        inputs = fingerprint("diarize", stored, dataset.key, known and file_checksum(known), config.num_speakers)
        job.claim(Claim("diarize", inputs, (RTTM, *METRIC_FILES, SKIPPED), [model, data, known], stored))
        if job.run.world.leads:
            analyzer_of(system).warn_if_narrow(dataset.rates)
        if not (turns := _diarize_all(system, dataset, speakers, config.num_speakers)):
            dataset.require_all_usable()
        if job.run.world.leads:
            _publish(job, dataset, turns, reference, notes)


def _reference_of(corpus: Corpus) -> tuple[Turns, list[str]]:
    """The true turns, and notes on what they and the corpus do not share."""
    paths = sorted(corpus.folder.glob("".join(f"[{letter}{letter.upper()}]" for letter in REFERENCE)))
    if not paths:
        return {}, []
    path, ids = paths[-1], [utterance.id for utterance in corpus.utterances]
    (reference, others), notes = read_reference(path, ids), []
    if unscored := [name for name in ids if name not in reference]:
        notes.append(f"Not scored, since {path} has no turns for them: {first_few(unscored)}")
    if others and (corpus.path.is_dir() or unscored):  # One file may be a part of the folder that the reference is for.
        notes.append(f"Not scored, since only {path} has them: {first_few(others)}")
    return reference, notes


def _diarize_all(system: IVectorSystem, dataset: Dataset, speakers: Speakers | None, count: int | None) -> Turns:
    """Of the usable recordings, in the corpus's order."""
    done = dataset.map_recordings("diarization", lambda recording: diarize(system, recording, speakers, count))
    shares = dataset.run.world.gather({utterance.id: turns for utterance, turns in done})
    turns = {name: turns for share in shares for name, turns in share.items()}
    return {utterance.id: turns[utterance.id] for utterance in dataset.utterances if utterance.id in turns}


def _publish(job: Job, dataset: Dataset, turns: Turns, reference: Turns, notes: list[str]) -> None:
    """An unusable recording that has a reference counts as missed speech."""
    out, console, problems = job.out, job.run.console, list(map(str, dataset.problems.values()))
    errors = {name: diarization_errors(own, turns.get(name, [])) for name, own in reference.items()}
    rates = {name: own.rates() for name, own in errors.items()}
    total = DiarizationErrors.total(errors.values()).rates() if errors else None
    seconds = {entry.utterance.id: entry.header.seconds for entry in dataset.entries}
    shown = [
        Diarized(name, seconds[name], own, reference.get(name, []), rates.get(name)) for name, own in turns.items()
    ]
    write_rttm(out.stage(RTTM), turns)
    out.stage(REPORT).write_text(render_timelines(shown, total, notes, problems), "utf-8", "backslashreplace")
    list_skipped(out, console, problems)
    for note in notes:
        console.say(note)
    if total:
        metrics = total | {"collar_seconds": COLLAR_SECONDS, "recordings": rates}
        out.stage(METRICS).write_text(json.dumps(metrics, indent=1) + "\n")
        console.say(
            "DER {der:.1%}: {missed:.1%} missed, {false_alarm:.1%} false speech, {confusion:.1%} confusion".format(
                **total
            )
        )
    out.commit()
    if len(turns) == 1:
        voices = list(dict.fromkeys(turn.speaker for own in turns.values() for turn in own))
        console.say(f"Speakers ({len(voices)}): {first_few(voices, limit=10)}")
    console.say(f"Wrote {', '.join([RTTM, REPORT, *[METRICS] * bool(total)])} to {out.path}")
