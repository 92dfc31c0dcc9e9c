"""Add speakers to a file of enrolments, or remove them from it.

ivector-torch enroll data.enroll=known speakers=people
ivector-torch enroll data.enroll=a.wav name=alice speakers=people model=run/model
ivector-torch enroll remove=alice speakers=people
"""

from itertools import compress
from pathlib import Path
from typing import Literal

from ivector_torch.commands.job import Job, JobOptions, open_job
from ivector_torch.commands.outputs import required
from ivector_torch.commands.verify import caution_of_several, file_or_corpus
from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.options import as_tuple, option_set
from ivector_torch.io.atomic import followed, locked, require_outside_models, require_writable
from ivector_torch.io.lists.corpus import ReadingOptions, read_corpus
from ivector_torch.model.embedders import Embeddings
from ivector_torch.model.speakers import Speakers
from ivector_torch.runs.dataset import Dataset


@option_set
class EnrollData(ReadingOptions):
    enroll: str | None = None  # the audio to enrol: a file, a folder with a subfolder per speaker, or any corpus


@option_set
class Config(JobOptions):
    speakers: str | None = None  # the file of enrolments, which is made or extended
    data: EnrollData = EnrollData()
    name: str | None = None  # the speaker of everything in data.enroll. None: its own labels
    remove: tuple[str, ...] | str = ()  # one or more speakers to take out of the file
    overwrite: Literal[False] = False  # the file is only ever extended, and `remove` takes speakers out


def run(config: Config) -> None:
    path = required(config.speakers, "speakers", "the file of enrolled speakers")
    only_removes = config.remove and not config.data.enroll
    data = None if only_removes else required(config.data.enroll, "data.enroll", "the audio to enrol")
    require_outside_models(path, f"speakers={path}")
    require_writable(path)
    lock = followed(path).with_name(f".{followed(path).name}.lock")  # the same through any link
    with open_job(config) as job:
        added = _embed(job, config, data) if data else None
        if not job.leads:
            return
        # Two commands at once must not lose each other's speakers.
        with locked(lock, f"{path}: another command is changing it", patience=60):
            speakers = Speakers.load(path, job.system) if path.exists() or config.remove else Speakers(job.system)
            speakers.remove(*as_tuple(config.remove))
            if added:
                speakers.add(*added)
            speakers.save(path, overwrite=True)
        job.console.say(f"{path} holds {len(speakers):,} speakers: {first_few(speakers.names)}")


def _embed(job: Job, config: Config, data: Path) -> tuple[list[str], Embeddings]:
    """Each recording's speaker, and the embeddings."""
    corpus = read_corpus(data, config.data, not config.name, job.system.gender_dependent)
    if unnamed := [utterance.id for utterance in corpus.utterances if not (config.name or utterance.speaker)]:
        raise InputError(f"no speaker is named for {first_few(unnamed)}: set name=, or give each person a subfolder")
    job.note_extractor(corpus)
    embedded, flags = job.embed_and_check(dataset := Dataset.of("data.enroll", corpus, job.run))
    dataset.require_all_usable()
    for utterance in compress(embedded.utterances, flags):
        audio = file_or_corpus(utterance, data)
        job.console.say(caution_of_several(config, job.system, utterance.id, audio, config.data))
    return [config.name or utterance.speaker or "" for utterance in embedded.utterances], embedded.embeddings
