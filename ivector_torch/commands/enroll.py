"""Add speakers to a file of enrolments, or remove them from it.

ivector-torch enroll data.enroll=DATA speakers=FILE
ivector-torch enroll data.enroll=A.wav name=alice speakers=FILE
ivector-torch enroll remove=alice speakers=FILE
"""

from dataclasses import field
from pathlib import Path

from ivector_torch.commands.job import JobOptions, chosen_model, open_job
from ivector_torch.commands.outputs import required
from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.options import as_tuple, option_set
from ivector_torch.io.atomic import followed, locked, require_outside_models, require_writable
from ivector_torch.io.lists.corpus import ReadingOptions, read_corpus
from ivector_torch.model.extraction import speech_check_of
from ivector_torch.model.speakers import Speakers
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import embed_for


@option_set
class EnrollData(ReadingOptions):
    enroll: str | None = None  # the audio to enrol: a file, a folder with a subfolder per speaker, or any corpus


@option_set
class Config(JobOptions):
    speakers: str | None = None  # the file of enrolments, which is made or extended
    data: EnrollData = field(default_factory=EnrollData)
    name: str | None = None  # the speaker of everything in data.enroll. None: its own labels
    remove: tuple[str, ...] | str = ()  # one or more speakers to take out of the file


def run(config: Config) -> None:
    path = required(config.speakers, "speakers", "the file of enrolled speakers")
    if not config.remove:
        required(config.data.enroll, "data.enroll", "the audio to enrol")
    require_outside_models(path, f"speakers={path}")
    require_writable(path)
    lock = followed(path).with_name(f".{followed(path).name}.lock")  # the same through any link
    with open_job(config) as job:
        system, added = job.load(chosen_model(config.model)), None
        if config.data.enroll:
            corpus = read_corpus(
                Path(config.data.enroll).expanduser(), config.data, not config.name, system.gender_dependent
            )
            names = [config.name or utterance.speaker or "" for utterance in corpus.utterances]
            if unnamed := [u.id for u, name in zip(corpus.utterances, names, strict=True) if not name]:
                raise InputError(f"{corpus.path}: no speaker for {first_few(unnamed)}. If it is one speaker, set name=")
            (embedded,) = embed_for(
                [system], dataset := Dataset.of("data.enroll", corpus, job.run), speech_check_of(system)
            )
            dataset.require_all_usable()
            added = names, embedded.embeddings
        if not job.run.world.leads:
            return
        # Two commands at once must not lose each other's speakers.
        with locked(lock, f"{path}: another command is changing it", patience=60):
            speakers = Speakers.load(path, system) if path.exists() or config.remove else Speakers(system)
            speakers.remove(*as_tuple(config.remove))
            if added:
                speakers.add(*added)
            speakers.save(path, overwrite=True)
        job.run.console.say(f"{path} holds {len(speakers):,} speakers: {first_few(speakers.names)}")
