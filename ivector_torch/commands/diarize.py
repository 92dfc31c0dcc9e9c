"""Say who spoke when.

ivector-torch diarize data.eval=talk.wav out=turns
ivector-torch diarize data.eval=talks speakers=people max_speakers=2 "export=[srt,csv]" model=run/model out=turns
"""

import json
import re
import zlib
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from ivector_torch.commands.job import AudioData, Job, JobOptions, open_job
from ivector_torch.commands.outputs import METRIC_FILES, SKIPPED, file_checksum, required
from ivector_torch.core.errors import first_few
from ivector_torch.core.options import Count, Fraction, as_tuple, option_set
from ivector_torch.core.trials import Reference, Turn
from ivector_torch.diarization.turns import MOST_SPEAKERS, Diarizer
from ivector_torch.evaluation import der
from ivector_torch.io.lists import rttm
from ivector_torch.io.lists.conversations import RESULT, Conversation, read_conversations
from ivector_torch.io.lists.corpus import Corpus
from ivector_torch.model.recordings import speech_channels
from ivector_torch.model.speakers import Speakers
from ivector_torch.runs.dataset import Dataset

Turns = dict[str, list[Turn]]  # by conversation
ExportForm = Literal["srt", "vtt", "textgrid", "audacity", "csv"]

METRICS, REPORT = METRIC_FILES
_LONGEST_FILE_NAME = 180  # in bytes, which leaves room for a checksum, a suffix and the mark of a partial file


@option_set
class Config(JobOptions):
    data: AudioData = AudioData()
    num_speakers: Count | None = None  # in each recording. None: what the data's lists say, or as many as are found
    min_speakers: Count | None = None  # the fewest speakers that each recording gets
    max_speakers: Count | None = None  # the most speakers that each recording gets
    speakers: str | None = None  # the file of enrolled speakers, whose voices then carry their names
    unknown_prior: Fraction = 0.5  # the probability, before listening, that a voice is none of the enrolled
    export: tuple[ExportForm, ...] | ExportForm = ()  # further formats: a file for each recording, in out/turns
    reference: str | None = None  # an RTTM file or a folder of them. None: those with the data, if any
    uem: str | None = None  # a UEM file or a folder of them: the regions to score. None: those with the data, if any
    collar: Annotated[float, Field(ge=0, le=60)] = der.COLLAR_SECONDS  # seconds forgiven on each side of a boundary


def run(config: Config) -> None:
    data = required(config.data.eval, "data.eval", "the recordings to diarize")
    known, reference, uem = (
        None if (path := getattr(config, key)) is None else required(path, key, "a file")
        for key in ("speakers", "reference", "uem")
    )
    counts = config.num_speakers, config.min_speakers, config.max_speakers
    with open_job(config) as job:
        speakers = Speakers.load(known, job.system) if known else None
        diarizer = Diarizer(job.system, speakers, *counts, config.unknown_prior)
        rttm.require_distinct_fields(speakers.names if speakers else ())
        talks, notes = read_conversations(data, config.data, reference, uem)
        if any(counts) and any(any(talk.counts) for talk in talks.values()):
            notes.append("The numbers of speakers in the data's lists are not used, since the command gives its own")
        job.console.say(*notes)
        dataset = Dataset.of("data.eval", Corpus(data, [talk.utterance for talk in talks.values()]), job.run)
        exports = [_export_name(talk.file_id, form) for talk in talks.values() for form in as_tuple(config.export)]
        parts = [(talk.segments, talk.counts) for talk in talks.values()]
        inputs = dataset.key, parts, known and (file_checksum(known), config.unknown_prior), counts
        files = RESULT, *METRIC_FILES, SKIPPED, *exports
        job.claim_results("diarize", files, *inputs, reads=[data, known, reference, uem])
        dataset.warn_if_narrow(job.system)
        done = dataset.map_utterances("diarization", lambda utterance: _diarize(diarizer, talks[utterance.id]))
        turns = dict(pair for share in job.run.world.gather([(u.id, said) for u, said in done]) for pair in share)
        if not turns:
            dataset.require_all_usable()
        if job.leads:
            _publish(job, dataset, talks, turns, config, notes)


def _diarize(diarizer: Diarizer, talk: Conversation) -> list[Turn]:
    """In the recording's times. Several rows of a manifest may count the same people, or different ones."""
    is_bounded = diarizer.num_speakers or diarizer.min_speakers or diarizer.max_speakers
    if talk.counts and all(talk.counts) and not is_bounded:
        diarizer = replace(diarizer, min_speakers=max(talk.counts), max_speakers=min(sum(talk.counts), MOST_SPEAKERS))
    turns = diarizer(speech_channels(talk.clip), talk.segments)
    return [
        Turn(round(start + talk.clip.start, 3), round(end + talk.clip.start, 3), name) for start, end, name in turns
    ]


def _export_name(file_id: str, form: str) -> str:
    """One name in one folder, whatever the id holds."""
    name = re.sub(r"^\.|[/\\:*?<>|]", lambda match: f"%{ord(match[0]):02X}", file_id)
    if len(encoded := name.encode(errors="backslashreplace")) > _LONGEST_FILE_NAME:
        name = f"{zlib.crc32(encoded):08x}-{encoded[-_LONGEST_FILE_NAME:].decode(errors='ignore')}"
    return f"turns/{name}{rttm.EXPORT_SUFFIXES[form]}"


def _publish(
    job: Job, dataset: Dataset, talks: dict[str, Conversation], turns: Turns, config: Config, notes: list[str]
) -> None:
    """An unusable recording that has a reference counts as missed speech."""
    collar, references = config.collar, {name: talk.reference for name, talk in talks.items() if talk.reference}
    errors = {name: der.diarization_errors(truth, turns.get(name, []), collar) for name, truth in references.items()}
    rates = {name: error.rates() for name, error in errors.items()}
    total = der.DiarizationErrors.total(errors.values()).rates() | {"collar_seconds": collar} if errors else None
    seconds = {
        entry.utterance.id: entry.header.seconds + talks[entry.utterance.id].clip.start for entry in dataset.entries
    }
    shown, lines = [], []
    for name in filter(turns.__contains__, talks):
        truth = references.get(name, Reference([]))
        shown.append(der.Diarized(name, seconds[name], turns[name], truth.turns, rates.get(name)))
        lines.append(rttm.rttm_lines(talks[name].file_id, turns[name], truth.channel))
        for form in dict.fromkeys(as_tuple(config.export)):
            rttm.export_turns(job.out.stage(_export_name(talks[name].file_id, form)), form, turns[name], seconds[name])
    job.out.stage(RESULT).write_text("".join(lines), "utf-8", "backslashreplace", "\n")
    page = der.render_timelines(shown, total, notes, list(map(str, dataset.problems.values())))
    job.out.stage(REPORT).write_text(page, "utf-8", "backslashreplace")
    if total:
        job.out.stage(METRICS).write_text(json.dumps(total | {"recordings": rates}, indent=1) + "\n")
        summary = "DER {der:.1%}: {missed:.1%} missed, {false_alarm:.1%} false speech, {confusion:.1%} confusion"
        job.console.say(summary.format(**total))
    if len(shown) == 1:
        voices = list(dict.fromkeys(turn.speaker for turn in shown[0].turns))
        job.console.say(f"Speakers ({len(voices)}): {first_few(voices, limit=10)}")
    written = [RESULT, REPORT, *[METRICS] * bool(total), *["turns/"] * bool(config.export)]
    job.finish(dataset, f"{', '.join(written)} to {job.out.path}")
